//! Judges a whole tool call or JSON reply. A worker does that if its schema or its size makes it slow.

use std::borrow::Cow;
use std::sync::Arc;
use std::time::Duration;

use serde_json::Value;

use crate::detect::{Detector, ExchangeValues, Exempt, Landing, Restorer, Scanner, Syntax, Vault};
use crate::dialect::{ANY_JSON, Form};
use crate::error::{Breach, Interrupt, RefusedCall, ServerFault};
use crate::gate::ReplyContext;
use crate::gate::piece::Call;
use crate::host::Host;
use crate::policy::Tools;
use crate::schema::Mismatch;
use crate::task::{self, Task};
use crate::wire::strict::JsonPrefix;
use crate::wire::value;

pub(super) type Judgement<T> = Task<Result<T, Interrupt>>;

/// A whole call that the policy's lists and schemas allow.
pub(super) struct Passed {
    pub(super) id: String,
    pub(super) name: String,
    /// The arguments as compact JSON, as the tool will get them.
    pub(super) json: String,
    /// The same as a tree, if flows read it. It has stand-ins, since flows may log what they read.
    pub(super) arguments: Option<Value>,
    /// The number of its first event.
    pub(super) since: u64,
}

/// A schema that the request has declared.
struct Declared {
    host: Arc<Host>,
    source: Arc<str>,
    memory_limit: usize,
}

/// Turns a masked text into what its client will get.
struct Restoration {
    values: Arc<ExchangeValues>,
    rules: Arc<Detector>,
    limit: usize,
}

/// Fails at once for a call that cannot even be dropped.
pub(super) fn call(
    context: &ReplyContext,
    tools: &Tools,
    call: &Call<&str>,
    since: u64,
) -> Result<Judgement<Passed>, Interrupt> {
    let limit = context.policy.limits.held_text;
    if call.arguments.len() > limit {
        return Err(ServerFault::HeldTooMuch(limit).into());
    }
    if call.is_ambiguous {
        return Err(Interrupt::from(Breach::CallSyntax).in_call(call.name, call.id, since));
    }
    if call.name.is_empty() || !tools.allows(call.name) {
        let refusal = Interrupt::from(Breach::CallForbidden).in_call(call.name, call.id, since);
        return Ok(context.spawner().start(Duration::ZERO, || Err(refusal)));
    }
    let must_be_declared =
        tools.validates && call.form != Form::Builtin && context.conversation.is_known;
    let source = context.conversation.tool(call.namespace, call.name).filter(|_| must_be_declared);
    let declared = source.map(|source| Declared::new(context, source));
    let listed = tools.schema(call.name).cloned();

    let restoration = Restoration::new(context);
    let exemptions = tools.exemptions.iter().filter(|exemption| exemption.tool == call.name);
    let exempt = Exempt::arguments(exemptions.map(|it| (it.argument.clone(), it.rule)).collect());

    let length = call.arguments.len() * if restoration.is_some() { RESTORING_FACTOR } else { 1 };
    let cost = task::cost(length, PARSING_NANOSECONDS_PER_BYTE)
        .saturating_add(declared.as_ref().map_or(Duration::ZERO, |schema| schema.cost(length)))
        .saturating_add(
            listed.as_ref().map_or(Duration::ZERO, |schema| schema.validation_cost(length)),
        );
    let has_flows = context.flow_state.as_ref().is_some_and(|state| state.config.flows.needs.calls);
    let [id, name, text] = [call.id, call.name, call.arguments].map(str::to_owned);
    let Call { form, is_masked, .. } = *call;
    let (tool, call_id) = (name.clone(), id.clone());
    let judge = move || {
        let misfit = |mismatch| {
            let call = RefusedCall::new(Breach::CallSchema { is_masked }, &name, &id, since);
            Interrupt::Call(Box::new(RefusedCall { mismatch, ..call }))
        };
        let parse = |text: &str| match form {
            Form::Function => parse_arguments(text),
            Form::Custom => Ok(text.into()),
            Form::Builtin => Ok(parse_arguments(text).unwrap_or_default()),
        };
        let syntax = if form == Form::Custom { Syntax::Plain } else { Syntax::Json };
        let restored = match &restoration {
            Some(restoration) => restoration.of_call(&text, syntax, exempt)?,
            None => Cow::from(&text),
        };
        let arguments = parse(&restored)?;
        if must_be_declared {
            declared.ok_or(Breach::CallUndeclared)?.check(&arguments)?.map_err(misfit)?;
        }
        listed.map_or(Ok(()), |schema| schema.check(&arguments)).map_err(misfit)?;
        let json = arguments.to_string();
        let for_flows = || if restored == text { Ok(arguments) } else { parse(&text) };
        Ok(Passed { id, name, json, arguments: has_flows.then(for_flows).transpose()?, since })
    };
    let named = move |interrupt: Interrupt| interrupt.in_call(&tool, &call_id, since);
    Ok(context.spawner().start(cost, move || judge().map_err(named)))
}

/// Judges a reply that is one complete JSON value by the schema that was asked for.
pub(super) fn json_reply(
    context: &ReplyContext,
    schema: &Arc<str>,
    text: &str,
    is_masked: bool,
) -> Judgement<()> {
    let declared = Declared::new(context, schema);
    let restoration = Restoration::new(context);
    let length = text.len() * if restoration.is_some() { RESTORING_FACTOR } else { 1 };
    let cost =
        task::cost(length, PARSING_NANOSECONDS_PER_BYTE).saturating_add(declared.cost(length));
    let mut text = text.to_owned();
    context.spawner().start(cost, move || {
        if let Some(restoration) = restoration {
            text = restoration.apply(&text, (Syntax::Json, Landing::Text))?;
        }
        let parsed = value::parse(text.as_bytes()).map_err(|_| Breach::JsonSyntax)?;
        // A client might take the repeat that the schema has not seen.
        if parsed.repeats_a_key && &*declared.source != ANY_JSON {
            return Err(Breach::JsonSyntax.into());
        }
        declared.check(&parsed.value)?.map_err(|_| Breach::JsonSchema { is_masked }.into())
    })
}

impl Restoration {
    fn new(context: &ReplyContext) -> Option<Self> {
        let values = context.values_to_restore()?.clone();
        let rules = context.profile.replies.clone();
        Some(Self { values, rules, limit: context.policy.limits.held_text })
    }

    fn apply(&self, text: &str, reading: (Syntax, Landing)) -> Result<String, ServerFault> {
        let restored = Restorer::whole(&self.values, reading, text.as_bytes());
        // What leaves may have been restored while there was still room.
        if self.values.vault.is_exhausted() {
            return Err(ServerFault::RestoredTooMuch(Vault::MAX_RESTORED));
        }
        if restored.len() > self.limit {
            return Err(ServerFault::HeldTooMuch(self.limit));
        }
        Ok(String::from_utf8_lossy(&restored).into_owned())
    }

    /// The links of the masked text have been judged, but a value may make another.
    fn of_call<'a>(
        &self,
        text: &'a str,
        syntax: Syntax,
        exempt: Exempt,
    ) -> Result<Cow<'a, str>, Interrupt> {
        let restored = self.apply(text, (syntax, Landing::Tools))?;
        let mut scanner = Scanner::default();
        scanner.reset(syntax);
        scanner.exempt(Some(exempt));
        if restored != text && self.rules.withholds_link(scanner, restored.as_bytes()) {
            return Err(Breach::CallLink.into());
        }
        Ok(restored.into())
    }
}

impl Declared {
    fn new(context: &ReplyContext, source: &Arc<str>) -> Self {
        let memory_limit = context.policy.limits.memory;
        Self { host: context.host.clone(), source: source.clone(), memory_limit }
    }

    /// Even a short schema can take long to compile.
    fn cost(&self, length: usize) -> Duration {
        let compiled = self.host.schemas.find(&self.source);
        compiled.map_or(Duration::MAX, |schema| schema.validation_cost(length))
    }

    fn check(&self, value: &Value) -> Result<Result<(), Mismatch>, Breach> {
        let schema = self.host.schemas.compile(&self.source, self.memory_limit);
        Ok(schema.ok_or(Breach::BadSchema)?.check(value))
    }
}

/// A repeated key is refused, since the agent may take the value that was not validated.
fn parse_arguments(arguments: &str) -> Result<Value, Interrupt> {
    let json = if arguments.trim().is_empty() { b"{}" } else { arguments.as_bytes() };
    JsonPrefix::default().push(json).map_err(|error| Breach::CallSyntax.unless_deep(error))?;
    let parsed = value::parse(json).ok().filter(|parsed| !parsed.repeats_a_key);
    Ok(parsed.ok_or(Breach::CallSyntax)?.value)
}

const PARSING_NANOSECONDS_PER_BYTE: u64 = 100;
/// A text that is restored and scanned again costs as much as one of so many times its length.
const RESTORING_FACTOR: usize = 4;
