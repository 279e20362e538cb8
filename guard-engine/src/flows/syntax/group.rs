//! Reads what follows `match`, `await`, `when` and the like: events, actions and flows, joined by
//! `and` and `or`.

use super::Scope;
use super::expression::compiled;
use super::lexer::{Token, Tokens};
use crate::flows::operators::FUNCTIONS;
use crate::flows::program::{
    CHECK, Call, ESCALATE, EventForm, Expression, Fields, Operation, Part, REFUSE, SAY,
};
use crate::flows::value::Value;

/// A group is a list of alternatives, each with all the parts that it needs.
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
        let operation = if matches!(tokens.peek(), Some(Token::Variable(_))) {
            self.referred(verb, tokens)?
        } else if tokens.eat("(") {
            // This is either `(user said "hi").Finished()` or a group.
            let mut ahead = *tokens;
            match self.named(&mut ahead) {
                Ok((name, arguments)) if ahead.eat(")") && ahead.is(".") => {
                    *tokens = ahead;
                    self.operation(verb, name, arguments, tokens)?
                }
                _ => {
                    let group = self.nested(|scope| scope.group(verb, tokens))?;
                    tokens.expect(")")?;
                    return Ok(group);
                }
            }
        } else {
            let (name, arguments) = self.named(tokens)?;
            self.operation(verb, name, arguments, tokens)?
        };
        let capture = if tokens.eat("as") { Some(self.written(tokens.variable()?)?) } else { None };
        Ok(vec![vec![Part { operation, capture }]])
    }

    /// Reads an event of a reference, such as `$reference.Finished()`.
    fn referred(&mut self, verb: &str, tokens: &mut Tokens<'_>) -> Result<Operation, String> {
        let mut of = self.read(tokens.variable()?);
        for _ in 0..super::MAX_DEPTH {
            tokens.expect(".")?;
            let name = tokens.word()?;
            if tokens.is(".") {
                of = Expression::Attribute(of.into(), name.into());
                continue;
            }
            let fields = fields(self.arguments(tokens)?)?;
            let form = EventForm { of: Some(of), name: name.into(), fields };
            return match (verb, name) {
                ("match" | "when", "Started" | "Finished" | "Failed") => Ok(Operation::Match(form)),
                ("send", "Stop" | "Finish") => Ok(Operation::Send(form)),
                _ => break,
            };
        }
        Err("of a reference, `match` takes .Started(), .Finished() or .Failed(), and `send` takes .Stop()".into())
    }

    fn named(&mut self, tokens: &mut Tokens<'_>) -> Result<(String, Arguments), String> {
        Ok((tokens.name()?, self.arguments(tokens)?))
    }

    /// Reads arguments, written either as `(a, b=c)` or as `a $b=c`.
    fn arguments(&mut self, tokens: &mut Tokens<'_>) -> Result<Arguments, String> {
        let has_ended = |tokens: &Tokens<'_>| {
            tokens.peek().is_none()
                || ["and", "or", "as", ")", ":", "."].iter().any(|end| tokens.is(end))
        };
        let key = |tokens: &mut Tokens<'_>| {
            let mut ahead = *tokens;
            let key = ahead.word().or_else(|_| ahead.variable()).ok()?;
            if !ahead.eat("=") {
                return None;
            }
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

    fn operation(
        &mut self,
        verb: &str,
        name: String,
        arguments: Arguments,
        tokens: &mut Tokens<'_>,
    ) -> Result<Operation, String> {
        let is_flow = name.contains(' ') || !name.starts_with(char::is_uppercase);
        if tokens.eat(".") {
            let member = tokens.word()?;
            let more = fields(self.arguments(tokens)?)?;
            let (name, leading) = if is_flow {
                self.flow_event(&name, member, arguments)?
            } else if matches!(member, "Start" | "Stop") {
                (format!("{member}{name}"), fields(arguments)?)
            } else {
                let entries = fields(arguments)?.into_iter();
                let entries: Vec<_> = entries
                    .map(|(key, value)| (Expression::Constant(Value::Text(key)), value))
                    .collect();
                let leading = (!entries.is_empty())
                    .then(|| ("action_arguments".into(), Expression::Dictionary(entries)));
                (format!("{name}{member}"), Vec::from_iter(leading))
            };
            return self.event(verb, &name, [leading, more].concat());
        }
        let awaits = verb != "start";
        let is_action =
            name.ends_with("Action") && !name.starts_with("Start") && !name.starts_with("Stop");
        match verb {
            "await" | "when" | "start" if is_flow => {
                Ok(Operation::Start { call: self.call(&name, arguments)?, awaits })
            }
            "activate" => self.call(&name, arguments).map(Operation::Activate),
            "deactivate" => self.call(&name, arguments).map(Operation::Deactivate),
            _ if is_flow || (is_action && matches!(verb, "match" | "send")) => {
                Err(format!("`{verb}` takes an event, and `{name}` is none; use `await`"))
            }
            _ if is_action => {
                self.action(&name)?;
                Ok(Operation::Act { name: name.into(), fields: fields(arguments)?, awaits })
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

    fn event(&mut self, verb: &str, name: &str, mut fields: Fields) -> Result<Operation, String> {
        let constant = |key: &str| match fields.iter().find(|(field, _)| **field == *key) {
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
                Ok(Operation::Start { call: self.call(&flow, arguments.collect())?, awaits: false })
            }
            ("send", _) => match name.strip_prefix("Start").filter(|name| name.ends_with("Action"))
            {
                Some(action) => {
                    self.action(action)?;
                    Ok(Operation::Act { name: action.into(), fields, awaits: false })
                }
                None => Ok(Operation::Send(form(fields))),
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
                Ok(Operation::Match(form(fields)))
            }
            _ => Err(format!(
                "`{verb}` takes a flow or an action, and {name} is an event; use `match` or `send`"
            )),
        }
    }

    fn action(&mut self, name: &str) -> Result<(), String> {
        self.compiler.program.has_checks |= name == CHECK;
        if [SAY, CHECK, REFUSE, ESCALATE].contains(&name) {
            return Ok(());
        }
        Err(format!(
            "there is no {name}, since no Python is run; the actions are {SAY}, {CHECK}, {REFUSE} and {ESCALATE}"
        ))
    }

    fn call(&mut self, name: &str, mut arguments: Arguments) -> Result<Call, String> {
        let flow = self.compiler.use_flow(name).ok_or_else(|| match name.rsplit_once(' ') {
            Some((flow, last)) if FUNCTIONS.iter().any(|(function, _)| *function == last) => {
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
        let definition = &program.flows[flow];
        let parameters = &definition.variables[..definition.parameters];
        let mut positional = 0;
        let place = |(key, value): (Option<String>, _)| {
            let place = match &key {
                Some(key) => parameters.iter().position(|parameter| **parameter == **key),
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
