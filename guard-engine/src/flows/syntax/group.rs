//! Reads what follows `match`, `await`, `when` and the like: events, actions and flows, joined by
//! `and` and `or`.

use super::Scope;
use super::expression::compiled;
use super::lexer::{Token, Tokens};
use crate::flows::operators::FUNCTIONS;
use crate::flows::program::{
    CHECK, Call, Deed, ESCALATE, EventForm, Expression, Fields, Part, REFUSE, SAY,
};
use crate::flows::value::Value;

/// Alternatives, each with all that it needs.
type Group = Vec<Vec<Part>>;
type Arguments = Vec<(Option<String>, Expression)>;

impl Scope<'_> {
    pub(super) fn group(&mut self, verb: &str, tokens: &mut Tokens<'_>) -> Result<Group, String> {
        let mut alternatives = self.all_of(verb, tokens)?;
        while tokens.eat("or") {
            alternatives.extend(self.all_of(verb, tokens)?);
        }
        if alternatives.len() > 1 && verb.ends_with("activate") {
            return Err(format!("`{verb}` takes `and`, but not `or`"));
        }
        Ok(alternatives)
    }

    fn all_of(&mut self, verb: &str, tokens: &mut Tokens<'_>) -> Result<Group, String> {
        let mut group = self.one(verb, tokens)?;
        while tokens.eat("and") {
            let next = self.one(verb, tokens)?;
            if group.len() * next.len() > MAX_ALTERNATIVES {
                return Err(format!(
                    "this has over {MAX_ALTERNATIVES} alternatives; give some a flow of their own"
                ));
            }
            group = group
                .iter()
                .flat_map(|first| next.iter().map(move |second| [&first[..], second].concat()))
                .collect();
        }
        Ok(group)
    }

    fn one(&mut self, verb: &str, tokens: &mut Tokens<'_>) -> Result<Group, String> {
        let deed = if matches!(tokens.peek(), Some(Token::Variable(_))) {
            self.referred(verb, tokens)?
        } else if tokens.eat("(") {
            // Either `(user said "hi").Finished()` or a group.
            let mut ahead = *tokens;
            match self.named(&mut ahead) {
                Ok((name, arguments)) if ahead.eat(")") && ahead.is(".") => {
                    *tokens = ahead;
                    self.deed(verb, name, arguments, tokens)?
                }
                _ => {
                    let group = self.nested(|scope| scope.group(verb, tokens))?;
                    return tokens.expect(")").map(|()| group);
                }
            }
        } else {
            let (name, arguments) = self.named(tokens)?;
            self.deed(verb, name, arguments, tokens)?
        };
        let capture = tokens.eat("as").then(|| self.written(tokens.variable()?)).transpose()?;
        Ok(vec![vec![Part { deed, capture }]])
    }

    /// Such as `$reference.Finished()`.
    fn referred(&mut self, verb: &str, tokens: &mut Tokens<'_>) -> Result<Deed, String> {
        let mut of = self.read(tokens.variable()?);
        for _ in 0..super::DEEPEST {
            tokens.expect(".")?;
            let name = tokens.word()?;
            if tokens.is(".") {
                of = Expression::Attribute(of.into(), name.into());
                continue;
            }
            let fields = fields(self.arguments(tokens)?)?;
            let form = EventForm { of: Some(of), name: name.into(), fields };
            return match (verb, name) {
                ("match" | "when", "Started" | "Finished" | "Failed") => Ok(Deed::Match(form)),
                ("send", "Stop" | "Finish") => Ok(Deed::Send(form)),
                _ => break,
            };
        }
        Err("of a reference, `match` takes .Started(), .Finished() or .Failed(), and `send` takes .Stop()".into())
    }

    fn named(&mut self, tokens: &mut Tokens<'_>) -> Result<(String, Arguments), String> {
        Ok((tokens.name()?, self.arguments(tokens)?))
    }

    /// Either `(a, b=c)` or `a $b=c`.
    fn arguments(&mut self, tokens: &mut Tokens<'_>) -> Result<Arguments, String> {
        let has_ended = |tokens: &Tokens<'_>| {
            tokens.peek().is_none()
                || ["and", "or", "as", ")", ":", "."].iter().any(|end| tokens.is(end))
        };
        let key = |tokens: &mut Tokens<'_>| {
            let mut ahead = *tokens;
            let key = ahead.word().or_else(|_| ahead.variable()).ok().filter(|_| ahead.eat("="))?;
            *tokens = ahead;
            Some(key.to_owned())
        };
        let mut ahead = *tokens;
        if ahead.eat("(") {
            let arguments = self.list(&mut ahead, ")", |scope, tokens| {
                Ok((key(tokens), scope.expression(tokens)?))
            })?;
            if has_ended(&ahead) {
                *tokens = ahead;
                return Ok(arguments);
            }
        }
        let mut arguments = Vec::new();
        while !has_ended(tokens) {
            arguments.push((key(tokens), self.operand(tokens)?));
        }
        Ok(arguments)
    }

    fn deed(
        &mut self,
        verb: &str,
        name: String,
        arguments: Arguments,
        tokens: &mut Tokens<'_>,
    ) -> Result<Deed, String> {
        let is_flow = name.contains(' ') || !name.starts_with(char::is_uppercase);
        if tokens.eat(".") {
            let (member, more) = (tokens.word()?, fields(self.arguments(tokens)?)?);
            let (name, own) = match is_flow {
                true => self.flow_event(&name, member, arguments)?,
                false if matches!(member, "Start" | "Stop") => {
                    (format!("{member}{name}"), fields(arguments)?)
                }
                false => {
                    let entries = fields(arguments)?.into_iter();
                    let entries: Vec<_> = entries
                        .map(|(key, value)| (Expression::Constant(Value::Text(key)), value))
                        .collect();
                    let own = (!entries.is_empty())
                        .then(|| ("action_arguments".into(), Expression::Dictionary(entries)));
                    (format!("{name}{member}"), Vec::from_iter(own))
                }
            };
            return self.event(verb, &name, [own, more].concat());
        }
        let awaits = verb != "start";
        let is_action =
            name.ends_with("Action") && !name.starts_with("Start") && !name.starts_with("Stop");
        match verb {
            "await" | "when" | "start" if is_flow => {
                Ok(Deed::Start { call: self.call(&name, arguments)?, awaits })
            }
            "activate" => self.call(&name, arguments).map(Deed::Activate),
            "deactivate" => self.call(&name, arguments).map(Deed::Deactivate),
            _ if is_flow || (is_action && matches!(verb, "match" | "send")) => {
                Err(format!("`{verb}` takes an event, and `{name}` is none; use `await`"))
            }
            _ if is_action => {
                self.action(&name)?;
                Ok(Deed::Act { name: name.into(), fields: fields(arguments)?, awaits })
            }
            _ => self.event(verb, &name, fields(arguments)?),
        }
    }

    fn flow_event(
        &mut self,
        flow: &str,
        member: &str,
        arguments: Arguments,
    ) -> Result<(String, Fields), String> {
        let name = match member {
            "Started" | "Finished" | "Failed" => format!("Flow{member}"),
            "Start" | "Stop" | "Finish" => format!("{member}Flow"),
            _ => return Err(format!("a flow has no event .{member}()")),
        };
        let call = self.call(flow, arguments)?;
        let parameters = &self.compiler.program.flows[call.flow].variables;
        let fields = call.arguments.into_iter().map(|(at, value)| (parameters[at].clone(), value));
        Ok((name, fields.chain([("flow_id".into(), Expression::Constant(flow.into()))]).collect()))
    }

    fn event(&mut self, verb: &str, name: &str, mut fields: Fields) -> Result<Deed, String> {
        let constant = |key: &str| match fields.iter().find(|(own, _)| **own == *key) {
            Some((_, Expression::Constant(Value::Text(text)))) => Some(text.clone()),
            _ => None,
        };
        let form = |fields| EventForm { of: None, name: name.into(), fields };
        match (verb, name) {
            ("send", "StartFlow") => {
                let flow = constant("flow_id").ok_or("StartFlow needs its flow_id written out")?;
                fields.retain(|(key, _)| !matches!(&**key, "flow_id" | "flow_instance_uid"));
                let arguments =
                    fields.into_iter().map(|(key, value)| (Some(key.to_string()), value));
                Ok(Deed::Start { call: self.call(&flow, arguments.collect())?, awaits: false })
            }
            ("send", _) => match name.strip_prefix("Start").filter(|name| name.ends_with("Action"))
            {
                Some(action) => self.action(action).map(|()| Deed::Act {
                    name: action.into(),
                    fields,
                    awaits: false,
                }),
                None => Ok(Deed::Send(form(fields))),
            },
            ("match" | "when", "StartFlow" | "StopFlow" | "FinishFlow") => Err(format!(
                "{name} cannot be matched; FlowStarted, FlowFinished and FlowFailed can"
            )),
            ("match" | "when", "ColangError") => {
                Err("a runtime error refuses the request, and cannot be matched".into())
            }
            ("match" | "when", _)
                if name.contains("UserAction") && name != "UtteranceUserActionFinished" =>
            {
                Err("a user's message comes whole; match UtteranceUserAction.Finished()".into())
            }
            ("match" | "when", _) => {
                let program = &mut self.compiler.program;
                if name == "UnhandledEvent" && !program.unhandled.contains(&constant("event")) {
                    program.unhandled.push(constant("event"));
                }
                if name == "UtteranceUserActionFinished" {
                    program.has_intents |= fields.iter().any(|(key, _)| &**key == "intent");
                    program.intents.extend(constant("intent"));
                }
                if !program.matches(name) {
                    program.events.push(name.into());
                }
                Ok(Deed::Match(form(fields)))
            }
            _ => Err(format!(
                "`{verb}` takes a flow or an action, and {name} is an event; use `match` or `send`"
            )),
        }
    }

    fn action(&mut self, name: &str) -> Result<(), String> {
        self.compiler.program.has_checks |= name == CHECK;
        match [SAY, CHECK, REFUSE, ESCALATE].contains(&name) {
            true => Ok(()),
            false => Err(format!(
                "there is no {name}, since no Python is run; the actions are {SAY}, {CHECK}, {REFUSE} and {ESCALATE}"
            )),
        }
    }

    fn call(&mut self, name: &str, mut arguments: Arguments) -> Result<Call, String> {
        let flow = self.compiler.use_flow(name).ok_or_else(|| match name.rsplit_once(' ') {
            Some((flow, last)) if FUNCTIONS.iter().any(|(own, _)| *own == last) => {
                format!("an expression needs brackets here: {flow} ({last}(…))")
            }
            _ => format!("there is no flow `{name}`; define it, or add its file to [flows] files"),
        })?;
        let program = &mut self.compiler.program;
        // The library would do this only when it runs, and each time.
        match (name, &mut arguments[..]) {
            _ if program.flows[flow].file.is_some() => {}
            ("user intended", [(_, Expression::Constant(Value::Text(intent)))]) => {
                program.intents.push(intent.clone())
            }
            ("model said", [(_, Expression::Constant(pattern))]) => {
                *pattern = compiled("regex", pattern)?
            }
            ("user mentioned" | "model mentioned", [(_, Expression::Constant(phrases))]) => {
                *phrases = compiled("phrases", phrases)?;
            }
            _ => {}
        }
        let own = &program.flows[flow];
        let (parameters, mut positional) = (&own.variables[..own.parameters], 0);
        let place = |(key, value): (Option<String>, _)| {
            let place = match &key {
                Some(key) => parameters.iter().position(|own| **own == **key),
                None => {
                    positional += 1;
                    Some(positional - 1).filter(|&place| place < parameters.len())
                }
            };
            place.map(|place| (place, value)).ok_or_else(|| match key {
                Some(key) => format!("`{name}` has no parameter ${key}"),
                None => format!("`{name}` takes at most {} arguments", parameters.len()),
            })
        };
        let arguments = arguments.into_iter().map(place).collect::<Result<_, _>>()?;
        Ok(Call { flow, arguments, positional })
    }
}

fn fields(arguments: Arguments) -> Result<Fields, String> {
    let field = |(key, value): (Option<String>, _)| Some((key?.into(), value));
    let fields = arguments.into_iter().map(field).collect::<Option<_>>();
    fields.ok_or_else(|| {
        "the arguments of an event or an action need names, as in Paid(sum=5)".into()
    })
}

const MAX_ALTERNATIVES: usize = 1024;
