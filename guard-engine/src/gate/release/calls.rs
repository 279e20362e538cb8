//! Puts each tool call together, and holds it until it has been judged.

use std::collections::VecDeque;

use rustc_hash::FxHashSet;

use super::BegunCalls;
use super::judge::{self, Judgement, Passed};
use crate::dialect::Form;
use crate::error::{Breach, Interrupt, RefusedCall, ServerFault};
use crate::gate::ReplyContext;
use crate::gate::piece::{Call, Key};
use crate::wire::strict::JsonPrefix;

#[derive(Default)]
pub(super) struct Calls {
    /// An earlier policy judges these.
    inherited: BegunCalls,
    open: Vec<Open>,
    /// Nothing may be added to the calls with these keys and ids.
    closed: Vec<(Key, String)>,
    /// Each has the number of its call's first event.
    judging: VecDeque<(u64, Judgement<Passed>)>,
    judged: usize,
    unseen: Judged,
    /// The fingerprints of the calls that flows and operators have seen.
    seen: FxHashSet<u64>,
    /// The ids of the calls that had begun at a reload. A repeat of one may be masked differently.
    remasked: FxHashSet<String>,
}

#[derive(Default)]
pub(super) struct Judged {
    pub(super) passed: Vec<Passed>,
    pub(super) dropped: Vec<RefusedCall>,
}

struct Open {
    key: Key,
    id: String,
    namespace: String,
    name: String,
    arguments: String,
    form: Form,
    syntax: JsonPrefix,
    is_masked: bool,
    /// The number of its first event.
    since: u64,
}

impl Calls {
    pub(super) fn new(inherited: BegunCalls) -> Self {
        Self { inherited, ..Self::default() }
    }

    pub(super) fn append(
        &mut self,
        context: &ReplyContext,
        key: Key,
        more: &Call<&str>,
        event: u64,
    ) -> Result<(), Interrupt> {
        if context.profile.tools.is_none() || self.inherited.is_continued_by(key, more, event) {
            return Ok(());
        }
        let bad_syntax = || Interrupt::from(Breach::CallSyntax).in_call(more.name, more.id, event);
        if more.is_ambiguous {
            return Err(bad_syntax());
        }
        // Some servers give every call the same index, and tell them apart by id.
        let continues = |known: Key, id: &str| {
            known == key && (more.id.is_empty() || more.id == id || more.name.is_empty())
        };
        let place = match self.open.iter().rposition(|call| continues(call.key, &call.id)) {
            Some(place) => place,
            None if more.name.is_empty()
                && more.arguments.trim().is_empty()
                && more.id.is_empty() =>
            {
                return Ok(());
            }
            None if self.closed.iter().any(|(known, id)| continues(*known, id)) => {
                return Err(bad_syntax());
            }
            None => self.begin(context, key, more, event)?,
        };
        let call = &mut self.open[place];
        if call.name != more.name {
            call.name += more.name;
        }
        call.arguments += more.arguments;
        call.is_masked |= more.is_masked;
        let limit = context.policy.limits.held_text;
        if call.name.len() + call.arguments.len() > limit {
            return Err(ServerFault::HeldTooMuch(limit).into());
        }
        if call.form == Form::Function {
            call.syntax.push(more.arguments.as_bytes()).map_err(|error| {
                Breach::CallSyntax.unless_deep(error).in_call(&call.name, &call.id, call.since)
            })?;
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
        if self.inherited.is_repeated_by(call, event) {
            return Ok(());
        }
        let announced = self.open.iter().find(|open| open.name == call.name && open.id == call.id);
        let since = announced.map_or(event, |open| open.since);
        // A server may announce a call, and give its arguments only at the end.
        self.open.retain(|open| {
            !(open.arguments.is_empty() && open.name == call.name && open.id == call.id)
        });
        self.judging.push_back((since, judge::call(context, tools, call, since)?));
        self.judged += 1;
        self.poll(context)
    }

    /// Judges the open calls that have ended.
    pub(super) fn close(
        &mut self,
        context: &ReplyContext,
        has_ended: impl Fn(Key) -> bool,
    ) -> Result<(), Interrupt> {
        self.close_where(context, |call| has_ended(call.key))
    }

    /// Takes the judgements that have come, in the order of their calls.
    #[inline]
    pub(super) fn poll(&mut self, context: &ReplyContext) -> Result<(), Interrupt> {
        while let Some((_, judgement)) = self.judging.front_mut()
            && let Some(result) = judgement.poll()?
        {
            let drops = context.profile.tools.as_ref().is_some_and(|tools| tools.drops);
            let call = match result {
                Err(Interrupt::Call(call)) if drops => {
                    self.judging.pop_front();
                    self.unseen.dropped.push(*call);
                    continue;
                }
                result => result?,
            };
            self.judging.pop_front();
            // The Responses API sends each call three times.
            let identity = (&call.id, &call.name);
            let is_new = self.seen.insert(context.host.fingerprint(identity));
            let has_changed = self.seen.insert(context.host.fingerprint((identity, &call.json)));
            if call.id.is_empty() || is_new || (has_changed && !self.remasked.contains(&call.id)) {
                self.unseen.passed.push(call);
            }
        }
        Ok(())
    }

    #[inline]
    pub(super) fn barrier(&self) -> Option<u64> {
        let judging = self.judging.iter().map(|(since, _)| *since);
        judging.chain(self.open.first().map(|call| call.since)).min()
    }

    #[inline]
    pub(super) fn awaits_worker(&self) -> bool {
        !self.judging.is_empty()
    }

    #[inline]
    pub(super) fn take_judged(&mut self) -> Judged {
        std::mem::take(&mut self.unseen)
    }

    pub(super) fn note_reload(&mut self) {
        let open = self.open.iter().map(|call| &call.id);
        self.remasked = open.chain(self.closed.iter().map(|(_, id)| id)).cloned().collect();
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
        self.remasked.remove(call.id);
        self.open.push(Open {
            key,
            id: call.id.to_owned(),
            namespace: call.namespace.to_owned(),
            name: String::new(),
            arguments: String::new(),
            form: call.form,
            syntax: JsonPrefix::default(),
            is_masked: false,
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
            let Open { id, namespace, name, arguments, form, since, is_masked, .. } =
                &self.open[place];
            let call = Call {
                id: &**id,
                namespace,
                name,
                arguments,
                form: *form,
                is_ambiguous: false,
                is_masked: *is_masked,
            };
            // It stays open if it fails, so that its events still cannot leave.
            self.judging.push_back((*since, judge::call(context, tools, &call, *since)?));
            self.judged += 1;
            let Open { key, id, .. } = self.open.remove(place);
            self.closed.push((key, id));
            self.poll(context)?;
        }
        Ok(())
    }
}

pub(super) const MAX_CALLS: usize = 4096;
