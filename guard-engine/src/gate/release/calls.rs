//! Holds each tool call until it is whole, and judges it.

use std::collections::HashSet;

use serde_json::Value;

use crate::dialect::Form;
use crate::error::{Breach, Interrupt, ServerFault};
use crate::gate::ReplyContext;
use crate::gate::piece::{Call, Key};
use crate::policy::Tools;
use crate::schema::Schema;
use crate::wire::strict::JsonPrefix;
use crate::wire::value;

#[derive(Default)]
pub(super) struct Calls {
    open: Vec<Open>,
    /// With their ids. Nothing may be added to these.
    closed: Vec<(Key, String)>,
    judged: usize,
    /// For flows and operators to see.
    passed: Vec<Passed>,
    /// The id, name and arguments of those that they have seen.
    seen: HashSet<(String, String, Value)>,
}

/// A whole call that the policy's lists and schemas allow.
pub(super) struct Passed {
    pub(super) id: String,
    pub(super) name: String,
    pub(super) arguments: Value,
    /// The number of its first event.
    pub(super) since: u64,
}

struct Open {
    key: Key,
    id: String,
    namespace: String,
    name: String,
    arguments: String,
    form: Form,
    syntax: JsonPrefix,
    /// The number of its first event.
    since: u64,
}

impl Calls {
    pub(super) fn append(
        &mut self,
        context: &ReplyContext,
        key: Key,
        more: &Call<&str>,
        event: u64,
    ) -> Result<(), Interrupt> {
        if context.profile.tools.is_none() {
            return Ok(());
        }
        if more.is_ambiguous {
            return Err(Breach::CallSyntax.into());
        }
        // Some servers give every call the same index, and tell them apart by id.
        let continues = |own: Key, id: &str| {
            own == key && (more.id.is_empty() || more.id == id || more.name.is_empty())
        };
        let place = match self.open.iter().rposition(|call| continues(call.key, &call.id)) {
            Some(place) => place,
            None if more.name.is_empty()
                && more.arguments.trim().is_empty()
                && more.id.is_empty() =>
            {
                return Ok(());
            }
            None if self.closed.iter().any(|(own, id)| continues(*own, id)) => {
                return Err(Breach::CallSyntax.into());
            }
            None => self.begin(context, key, more, event)?,
        };
        let call = &mut self.open[place];
        if call.name != more.name {
            call.name += more.name;
        }
        call.arguments += more.arguments;
        let limit = context.policy.limits.held_text;
        if call.name.len() + call.arguments.len() > limit {
            return Err(ServerFault::HeldTooMuch(limit).into());
        }
        if call.form == Form::Function {
            call.syntax
                .push(more.arguments.as_bytes())
                .map_err(|error| Breach::CallSyntax.unless_deep(error))?;
        }
        Ok(())
    }

    pub(super) fn whole(
        &mut self,
        context: &ReplyContext,
        call: &Call<&str>,
        event: u64,
    ) -> Result<(), Interrupt> {
        let Some(tools) = &context.profile.tools else { return Ok(()) };
        let announced = self.open.iter().find(|open| open.name == call.name && open.id == call.id);
        let since = announced.map_or(event, |open| open.since);
        // A server may announce a call, and give its arguments only at the end.
        self.open.retain(|open| {
            !(open.arguments.is_empty() && open.name == call.name && open.id == call.id)
        });
        self.judged += 1;
        let arguments = judge(context, tools, call)?;
        self.passed.push(Passed {
            id: call.id.to_owned(),
            name: call.name.to_owned(),
            arguments,
            since,
        });
        Ok(())
    }

    /// Judges the open calls that have ended.
    pub(super) fn close(
        &mut self,
        context: &ReplyContext,
        has_ended: impl Fn(Key) -> bool,
    ) -> Result<(), Interrupt> {
        self.close_where(context, |call| has_ended(call.key))
    }

    pub(super) fn barrier(&self) -> Option<u64> {
        self.open.first().map(|call| call.since)
    }

    /// Each once, though the Responses API sends it three times.
    pub(super) fn take_passed(&mut self) -> Vec<Passed> {
        let is_new = |Passed { id, name, arguments, .. }: &Passed| {
            id.is_empty() || self.seen.insert((id.clone(), name.clone(), arguments.clone()))
        };
        self.passed.drain(..).filter(is_new).collect()
    }

    pub(super) fn has_passed(&self) -> bool {
        !self.passed.is_empty()
    }

    pub(super) fn judged(&self) -> usize {
        self.judged
    }

    /// Calls may interleave, so an earlier one ends here only if its JSON has.
    fn begin(
        &mut self,
        context: &ReplyContext,
        key: Key,
        call: &Call<&str>,
        since: u64,
    ) -> Result<usize, Interrupt> {
        self.close_where(context, |open| {
            open.key.choice == key.choice && open.syntax.is_complete()
        })?;
        if self.open.len() + self.closed.len() == MAX_CALLS {
            return Err(ServerFault::TooManyChannels(MAX_CALLS).into());
        }
        let (name, arguments, syntax) = Default::default();
        self.open.push(Open {
            key,
            id: call.id.to_owned(),
            namespace: call.namespace.to_owned(),
            name,
            arguments,
            form: call.form,
            syntax,
            since,
        });
        Ok(self.open.len() - 1)
    }

    fn close_where(
        &mut self,
        context: &ReplyContext,
        has_ended: impl Fn(&Open) -> bool,
    ) -> Result<(), Interrupt> {
        let Some(tools) = &context.profile.tools else { return Ok(()) };
        while let Some(place) = self.open.iter().position(&has_ended) {
            let Open { id, namespace, name, arguments, form, .. } = &self.open[place];
            self.judged += 1;
            // It stays open if it fails, so that its events still cannot leave.
            let arguments = judge(
                context,
                tools,
                &Call { id, namespace, name, arguments, form: *form, is_ambiguous: false },
            )?;
            let Open { key, id, name, since, .. } = self.open.remove(place);
            self.passed.push(Passed { id: id.clone(), name, arguments, since });
            self.closed.push((key, id));
        }
        Ok(())
    }
}

/// Gives the arguments of one that passes.
fn judge(context: &ReplyContext, tools: &Tools, call: &Call<&str>) -> Result<Value, Interrupt> {
    let limit = context.policy.limits.held_text;
    if call.arguments.len() > limit {
        return Err(ServerFault::HeldTooMuch(limit).into());
    }
    if call.is_ambiguous {
        return Err(Breach::CallSyntax.into());
    }
    if call.name.is_empty() || !tools.allows(call.name) {
        return Err(Breach::CallForbidden.into());
    }
    let arguments = match call.form {
        Form::Function => parse(call.arguments)?,
        Form::Custom => call.arguments.into(),
        Form::Builtin => parse(call.arguments).unwrap_or_default(),
    };
    if tools.validates && call.form != Form::Builtin && context.conversation.is_known {
        let schema =
            context.conversation.tool(call.namespace, call.name).ok_or(Breach::CallUndeclared)?;
        if !Schema::new(schema).map_err(|_| Breach::BadSchema)?.allows(&arguments) {
            return Err(Breach::CallSchema.into());
        }
    }
    match tools.schema(call.name) {
        Some(schema) if !schema.allows(&arguments) => Err(Breach::CallSchema.into()),
        _ => Ok(arguments),
    }
}

/// A repeated key is refused, since the agent may take the value that was not validated.
fn parse(arguments: &str) -> Result<Value, Interrupt> {
    let json = if arguments.trim().is_empty() { b"{}" } else { arguments.as_bytes() };
    JsonPrefix::default().push(json).map_err(|error| Breach::CallSyntax.unless_deep(error))?;
    let parsed = value::parse(json).ok().filter(|parsed| !parsed.repeats_a_key);
    Ok(parsed.ok_or(Breach::CallSyntax)?.value)
}

const MAX_CALLS: usize = 4096;
