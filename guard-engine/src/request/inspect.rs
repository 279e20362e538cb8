//! Reads a request's body as it arrives, and applies the rules for requests to it.

use std::borrow::Cow;
use std::sync::Arc;
use std::time::Duration;

use super::prescan::Prescan;
use super::{Draft, InspectedRequest};
use crate::dialect::{Conversation, Dialect, Field, FieldKind, REQUEST, Switch, Tensors, Walker};
use crate::dialect::{Speakers, gives_ids_by_default, may_have_text};
use crate::error::ClientFault;
use crate::gate::SentPrompt;
use crate::policy::Policy;
use crate::task;
use crate::wire::compress::Decompressor;
use crate::wire::edits::Edits;
use crate::wire::json::JsonError;
use crate::wire::sse::BOM;
use crate::wire::value;

/// How far a body has been read.
pub(super) struct BodyInspector {
    decompressor: Option<Decompressor>,
    walker: Walker,
    /// The bytes that the walker has been given, and the error that has stopped it.
    read: usize,
    error: Option<JsonError>,
    prescan: Prescan,
}

impl BodyInspector {
    pub(super) fn new(policy: &Policy, decompressor: Option<Decompressor>) -> Self {
        let max_tokens = (policy.limits.request / 16).max(1 << 21) as usize;
        let walker = Walker::for_request(max_tokens);
        Self { decompressor, walker, read: 0, error: None, prescan: Prescan::default() }
    }

    pub(super) fn is_compressed(&self) -> bool {
        self.decompressor.is_some()
    }
}

impl Draft {
    /// Whether enough of an unfinished body has come to start on it.
    pub(super) fn is_worth_reading(&self, arrived: usize) -> bool {
        if self.inspector.is_compressed() {
            return arrived > 0;
        }
        let profile = &self.info.inspected.profile;
        let has_rules = !profile.requests.is_empty() && !profile.keeps_values();
        has_rules && self.body.len() + arrived - self.inspector.read >= INSTALMENT
    }

    pub(super) fn inspection_cost(&self, arrived: usize) -> Duration {
        // Values of its own give a request a detector of its own, which takes long to build.
        if self.inspector.is_compressed() || self.policy.builds_detectors() {
            return Duration::MAX;
        }
        // The body may name a model that has another profile, or ask for a format.
        let length = self.body.len() + arrived;
        let is_plain = !self.policy.reads_requests()
            && !self.info.wants_websocket()
            && length <= self.room_to_keep();
        task::cost(length, if is_plain { 25 } else { 150 })
    }

    /// Adds `arrived` to the body. Servers read JSON whatever the content type says.
    pub(super) fn inspect(&mut self, arrived: &[u8], is_whole: bool) -> Result<(), ClientFault> {
        self.append(arrived, is_whole)?;
        let is_json = self.walk(is_whole)?;
        if !is_whole {
            let InspectedRequest { model, .. } = &self.info.inspected;
            let BodyInspector { walker, prescan, .. } = &mut self.inspector;
            let model = models(&self.body, &walker.fields).next().or(model.clone());
            let profile = self.policy.profile(&self.info.caller, &self.info.path, model.as_deref());
            prescan.advance(&profile.requests, &self.body, walker);
            return Ok(());
        }
        if let Some(attempt) = self.info.attempt.as_mut().filter(|_| self.policy.resets_clients) {
            attempt.body = self.host.fingerprint(&self.body);
        }
        self.judge(is_json)?;
        if !self.has_flows() && !self.awaits_entities {
            self.tree = None;
            self.remember_prompt();
        }
        Ok(())
    }

    /// Counts the body, what has been read from it, and `extra` against `memory_bytes`.
    pub(super) fn reserve(&mut self, extra: usize) -> Result<(), ClientFault> {
        let values = self.info.inspected.values.as_ref().map_or(0, |values| values.memory());
        let fields = size_of_val(&self.inspector.walker.fields[..]);
        let bytes =
            self.body.len() + self.unedited.as_ref().map_or(0, Vec::len) + fields + values + extra;
        if self.memory.try_resize(bytes, self.policy.limits.memory) {
            Ok(())
        } else {
            Err(ClientFault::OutOfMemory)
        }
    }

    /// The reply may have the prompt's token ids. A prompt is not kept at the cost of others.
    pub(super) fn remember_prompt(&mut self) {
        let is_kept = !self.info.wants_websocket() && self.body.len() <= self.room_to_keep();
        let inspected = &mut self.info.inspected;
        // A form holds files, and no server returns the ids of its fields.
        let is_form = inspected.boundary.is_some() && self.body.starts_with(b"--");
        if is_form || !may_have_text(&self.info.path) {
            return;
        }
        if is_kept {
            inspected.sent = Arc::new(SentPrompt::keep(&self.body));
        } else {
            inspected.sent.scan(&self.body, &inspected.profile.replies);
        }
    }

    /// Gives the masks and stand-ins of a JSON body.
    fn scan_json(&mut self, mut fields: Vec<Field>) -> Result<Edits, ClientFault> {
        let profile = self.info.inspected.profile.clone();
        if !profile.keeps_values() {
            self.inspector.prescan.drop_clean(&profile.requests, &self.body, &mut fields);
            if profile.requests_by_speaker.is_empty() {
                return self.apply_rules(fields, None);
            }
        }
        self.reserve(
            Speakers::max_size(self.inspector.walker.tokens()) + size_of_val(&fields[..]),
        )?;
        let speakers = Speakers::of(&self.body, json_start(&self.body));
        if speakers.has_stored_history && profile.restores() {
            return Err(ClientFault::StoredHistory);
        }
        self.apply_rules(fields, Some(&speakers))
    }

    pub(super) fn apply(&mut self, edits: &Edits) {
        if let Cow::Owned(masked) = edits.applied(&self.body) {
            self.body = masked;
            self.info.inspected.is_rewritten = true;
        }
    }

    fn room_to_keep(&self) -> usize {
        SentPrompt::MAX_KEPT.min((self.policy.limits.memory / 2).saturating_sub(self.host.held()))
    }

    fn append(&mut self, mut arrived: &[u8], is_whole: bool) -> Result<(), ClientFault> {
        let Some(mut decompressor) = self.inspector.decompressor.take() else {
            self.body.extend_from_slice(arrived);
            return self.reserve(0);
        };
        let limit = self.info.limits.request;
        while let Some(block) =
            decompressor.next(&mut arrived).map_err(|_| ClientFault::Encoding)?
        {
            if (self.body.len() + block.len()) as u64 > limit {
                return Err(ClientFault::TooLarge(limit));
            }
            self.body.extend_from_slice(block);
            self.reserve(0)?;
        }
        if is_whole {
            return decompressor.finish().map_err(|_| ClientFault::Encoding);
        }
        self.inspector.decompressor = Some(decompressor);
        Ok(())
    }

    /// Returns whether the body starts like JSON. It is walked in slices, since its fields can
    /// take many times its size and must stop at the budget.
    fn walk(&mut self, is_whole: bool) -> Result<bool, ClientFault> {
        let start = json_start(&self.body);
        let is_json =
            matches!(self.body[start..].trim_ascii_start().first(), Some(b'{' | b'[' | b'"'));
        if self.inspector.walker.tokens() == 0 && self.inspector.walker.position() < start {
            self.inspector.walker.begin(start);
        }
        while is_json && self.inspector.error.is_none() {
            let inspector = &mut self.inspector;
            inspector.read = self.body.len().min(inspector.read + SLICE);
            let is_last = inspector.read == self.body.len();
            inspector.error = inspector
                .walker
                .walk(&REQUEST, &self.body[..inspector.read], is_last && is_whole)
                .err();
            self.reserve(0)?;
            if is_last {
                break;
            }
        }
        self.inspector.read = self.body.len();
        Ok(is_json)
    }

    fn judge(&mut self, is_json: bool) -> Result<(), ClientFault> {
        self.info.inspected.dialect = Dialect::expected(&self.info.path, &self.body);
        if is_wide_json(&self.body) {
            return Err(ClientFault::WideText);
        }
        let walked = self.inspector.error.map_or(Ok(()), Err);
        let walked = Tensors::of_request(&self.body, &mut self.inspector.walker, walked);
        let mut fields = std::mem::take(&mut self.inspector.walker.fields);
        self.choose_profile(&fields)?;
        self.prepare_values();
        let user = strings(&self.body, &fields, FieldKind::User).last();
        self.info.inspected.user =
            user.map(|user| self.host.user_hash(&user)).or(self.info.inspected.user.take());
        if self.info.inspected.profile.is_monitored {
            self.unedited.get_or_insert_with(|| self.body.clone());
        }

        let profile = self.info.inspected.profile.clone();
        let has_rules = !profile.requests.is_empty();
        let is_read = profile.needs_release_stage() || profile.flows.is_some();
        match walked {
            // It may be valid, and ask further on for what could not be inspected.
            Err(error @ (JsonError::TooDeep | JsonError::TooMany(_))) => {
                return Err(ClientFault::Json(error));
            }
            // A lenient server might find a prompt or a model in it all the same.
            Err(error) if has_rules || is_read || self.policy.has_model_scopes() => {
                return Err(ClientFault::Json(error));
            }
            _ => {}
        }
        let mut edits =
            self.info.inspected.read_switches(&self.policy, &self.info.path, &fields)?;
        if !is_json {
            return self.judge_form();
        }
        let has_format =
            walked.is_ok() && fields.iter().any(|field| field.meaning == FieldKind::Format);
        if has_rules || (profile.keeps_values() && walked.is_ok()) {
            edits.append(self.scan_json(std::mem::take(&mut fields))?);
        }
        if self.awaits_entities {
            return Ok(());
        }
        drop(fields);
        edits.settle();
        let tensors = walked.unwrap_or_default();
        let packed_text = tensors.packed_text(&self.body, &edits);
        self.info.inspected.binary_length = tensors.resize(&self.body, &mut edits);
        self.apply(&edits);
        if (has_format || is_read) && may_have_text(&self.info.path) {
            self.read_conversation(packed_text)?;
        }
        Ok(())
    }

    fn choose_profile(&mut self, fields: &[Field]) -> Result<(), ClientFault> {
        let inspected = &mut self.info.inspected;
        let mut models = models(&self.body, fields);
        if let Some(model) = models.next() {
            if self.policy.has_model_scopes() && models.any(|other| other != model) {
                return Err(ClientFault::TwoModels);
            }
            inspected.model = Some(model);
        }
        inspected.profile =
            self.policy.profile(&self.info.caller, &self.info.path, inspected.model.as_deref());
        Ok(())
    }

    fn read_conversation(&mut self, packed_text: String) -> Result<(), ClientFault> {
        // The conversation has each text once more, and twice for flows.
        let has_flows = self.info.inspected.profile.flows.is_some();
        let copies = self.body.len() * (1 + usize::from(has_flows));
        self.reserve(value::max_size(self.body.len(), self.inspector.walker.tokens()) + copies)?;
        let json =
            &self.body[json_start(&self.body)..self.body.len() - self.info.inspected.binary_length];
        let mut request = value::parse(json).map_err(ClientFault::Json)?;
        if has_flows && request.repeats_a_key {
            return Err(ClientFault::RepeatedKey);
        }
        if let Some(members) = request.value.as_object_mut().filter(|_| !packed_text.is_empty()) {
            // It is spelled as a repeated key is, so that it replaces nothing.
            members.insert(format!("inputs{}", value::OVERRIDDEN), packed_text.into());
        }
        self.info.inspected.conversation = Arc::new(Conversation::of(&request.value, has_flows));
        self.tree = Some(request.value);
        Ok(())
    }
}

impl InspectedRequest {
    /// Refuses what asks for a way around the guard, and gives the edits that close the others.
    fn read_switches(
        &mut self,
        policy: &Policy,
        route: &str,
        fields: &[Field],
    ) -> Result<Edits, ClientFault> {
        let mut edits = Edits::default();
        let mut wants_text = false;
        let mut wants_ids = false;
        for field in fields {
            match field.meaning {
                FieldKind::Stop => self.stop_length = self.stop_length.max(field.span.len()),
                // A reply in the background would go on after its connection is reset.
                FieldKind::Switch(Switch::Background, true) => {
                    edits.push(field.span.clone(), b"false".to_vec())
                }
                FieldKind::Switch(Switch::Usage, is_on) => self.wants_usage = is_on,
                FieldKind::Switch(Switch::Detokenize, false) => wants_ids = true,
                FieldKind::Switch(Switch::OutputMode, is_text) => wants_text = is_text,
                FieldKind::TokenPrompt
                    if policy.refuses_token_ids() && self.profile.withholds_prompts() =>
                {
                    return Err(ClientFault::TokenPrompt);
                }
                _ => {}
            }
        }
        // The reply would be refused too, but only after it had been generated.
        wants_ids |= !wants_text && gives_ids_by_default(route);
        if wants_ids && policy.refuses_token_ids() && self.profile.withholds_replies() {
            return Err(ClientFault::TokenReply);
        }
        Ok(edits)
    }
}

fn models(body: &[u8], fields: &[Field]) -> impl Iterator<Item = String> {
    strings(body, fields, FieldKind::Model)
}

fn strings(body: &[u8], fields: &[Field], meaning: FieldKind) -> impl Iterator<Item = String> {
    fields.iter().filter(move |field| field.meaning == meaning).map(|field| {
        String::from_utf8_lossy(field.encoding.decode(&body[field.span.clone()], &mut Vec::new()))
            .into_owned()
    })
}

pub(super) fn json_start(body: &[u8]) -> usize {
    if body.starts_with(BOM) { BOM.len() } else { 0 }
}

/// Python's JSON reader takes UTF-16 and UTF-32, in which no pattern would match.
fn is_wide_json(body: &[u8]) -> bool {
    let is_filler = |byte: &&u8| matches!(byte, 0 | 0xfe | 0xff);
    let mut characters = body.iter().filter(|byte| !is_filler(byte) && !byte.is_ascii_whitespace());
    body.iter().take(4).any(|byte| is_filler(&byte))
        && matches!((characters.next(), characters.next()), (Some(b'{' | b'['), Some(b'"'..=b'}')))
}

/// An unfinished body is scanned whenever this much more of it has come.
const INSTALMENT: usize = 128 * 1024;
const SLICE: usize = 32 * 1024;
