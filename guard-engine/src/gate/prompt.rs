//! Judges a request's body before the server sees it.

use std::borrow::Cow;
use std::sync::Arc;

use super::inspector::Inspector;
use super::{Finding, SentPrompt};
use crate::caller::Caller;
use crate::detect::Syntax;
use crate::dialect::{
    Conversation, Dialect, Field, FieldKind, Kind, REQUEST, Switch, Tensors, Walker,
};
use crate::dialect::{gives_ids_by_default, is_prompt_key, may_have_text};
use crate::error::ClientFault;
use crate::policy::{Policy, Profile};
use crate::wire::edits::Edits;
use crate::wire::json::JsonError;
use crate::wire::sse::BOM;
use crate::wire::{multipart, value};

/// What has been learnt from a request.
#[derive(Clone)]
pub(crate) struct Prompt {
    pub(crate) model: Option<String>,
    pub(crate) profile: Arc<Profile>,
    /// The one in which the guard answers this request itself.
    pub(crate) dialect: &'static Dialect,
    pub(crate) conversation: Arc<Conversation>,
    pub(crate) sent: Arc<SentPrompt>,
    /// Whether the last body added anything to `conversation`.
    pub(crate) is_new: bool,
    /// The body after masking, until flows have taken it.
    pub(crate) parsed: Option<Arc<serde_json::Value>>,
    /// What separates the parts of the body, if it is a form.
    pub(crate) boundary: Option<String>,
    /// How much of the body for the server is binary tensors.
    pub(crate) binary_length: usize,
    pub(crate) findings: Vec<Finding>,
    pub(crate) stop_length: usize,
    pub(crate) wants_usage: bool,
}

impl Prompt {
    pub(crate) fn new(profile: Arc<Profile>, route: &str, model: Option<String>) -> Self {
        Self {
            model,
            profile,
            dialect: Dialect::expected(route, b""),
            conversation: Arc::default(),
            sent: Arc::default(),
            is_new: false,
            parsed: None,
            boundary: None,
            binary_length: 0,
            findings: Vec::new(),
            stop_length: 0,
            wants_usage: false,
        }
    }

    /// Returns the body for the server. Servers read JSON whatever the content type says.
    pub(crate) fn judge<'a>(
        &mut self,
        policy: &Policy,
        (caller, route): (&Caller, &str),
        body: &'a [u8],
    ) -> Result<Cow<'a, [u8]>, ClientFault> {
        self.dialect = Dialect::expected(route, body);
        let start = if body.starts_with(BOM) { BOM.len() } else { 0 };
        if is_wide_json(body) {
            return Err(ClientFault::WideText);
        }
        let is_json = matches!(body[start..].trim_ascii_start().first(), Some(b'{' | b'[' | b'"'));
        let mut walker = Walker::for_request((policy.limits.request / 16).max(1 << 21) as usize);
        walker.begin(start);
        let walked = if is_json { walker.walk(&REQUEST, body, true) } else { Ok(()) };
        let walked = Tensors::of_request(body, &mut walker, walked);
        self.read_model(policy, body, &walker.fields)?;
        self.profile = policy.profile(caller, route, self.model.as_deref());
        self.is_new = false;

        let has_rules = !self.profile.requests.is_empty();
        let is_read = self.profile.needs_release_stage() || self.profile.flows.is_some();
        match walked {
            // It may be valid, and ask further on for what could not be inspected.
            Err(error @ (JsonError::TooDeep | JsonError::TooMany(_))) => {
                return Err(ClientFault::Json(error));
            }
            // A lenient server might find a prompt or a model in it all the same.
            Err(error) if has_rules || is_read || policy.has_model_scopes() => {
                return Err(ClientFault::Json(error));
            }
            _ if !is_json => {
                self.read_switches(policy, route, &[])?;
                return self.judge_form(route, body);
            }
            _ => {}
        }
        let mut edits = self.read_switches(policy, route, &walker.fields)?;
        if has_rules {
            edits.append(self.scan(body, &walker.fields)?);
        }
        edits.settle();
        let is_valid = walked.is_ok();
        let tensors = walked.unwrap_or_default();
        let packed_text = tensors.packed_text(body, &edits);
        self.binary_length = tensors.resize(body, &mut edits);
        let masked = edits.applied(body);

        let has_format =
            is_valid && walker.fields.iter().any(|field| field.meaning == FieldKind::Format);
        if (has_format || is_read) && may_have_text(route) {
            self.read_conversation(&masked[start..masked.len() - self.binary_length], packed_text)?;
        }
        Ok(masked)
    }

    fn read_conversation(&mut self, json: &[u8], packed_text: String) -> Result<(), ClientFault> {
        let mut request = value::parse(json).map_err(ClientFault::Json)?;
        let has_flows = self.profile.flows.is_some();
        if has_flows && request.repeats_a_key {
            return Err(ClientFault::RepeatedKey);
        }
        if let Some(members) = request.value.as_object_mut().filter(|_| !packed_text.is_empty()) {
            // Spelled as a repeated key is, so that it replaces nothing.
            members.insert(format!("inputs{}", value::OVERRIDDEN), packed_text.into());
        }
        self.is_new = Arc::make_mut(&mut self.conversation).read(&request.value, has_flows);
        self.parsed = has_flows.then(|| Arc::new(request.value));
        Ok(())
    }

    fn read_model(
        &mut self,
        policy: &Policy,
        body: &[u8],
        fields: &[Field],
    ) -> Result<(), ClientFault> {
        let mut scratch = Vec::new();
        let mut models =
            fields.iter().filter(|field| field.meaning == FieldKind::Model).map(|field| {
                String::from_utf8_lossy(
                    field.encoding.decode(&body[field.span.clone()], &mut scratch),
                )
                .into_owned()
            });
        let Some(model) = models.next() else { return Ok(()) };
        if policy.has_model_scopes() && models.any(|other| other != model) {
            return Err(ClientFault::TwoModels);
        }
        self.model = Some(model);
        Ok(())
    }

    /// Refuses what asks for a way around the guard, and gives the edits that close the others.
    fn read_switches(
        &mut self,
        policy: &Policy,
        route: &str,
        fields: &[Field],
    ) -> Result<Edits, ClientFault> {
        let (mut edits, mut wants_text, mut wants_ids) = (Edits::default(), false, false);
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

    /// For a body that is no JSON. The files of a form stay as they are; all else is plain text.
    fn judge_form<'a>(
        &mut self,
        route: &str,
        body: &'a [u8],
    ) -> Result<Cow<'a, [u8]>, ClientFault> {
        let parts = self.boundary.as_deref().and_then(|boundary| multipart::parts(body, boundary));
        let mut edits = Edits::default();
        if !self.profile.requests.is_empty() {
            let contents = parts.iter().flatten().map(|part| (part.content.clone(), part.is_file));
            let (mut fields, mut at) = (Vec::new(), 0);
            for (content, is_file) in contents.chain([(body.len()..body.len(), true)]) {
                // The headers between the parts have text too, such as a file's name.
                let spans = [Some(at..content.start), (!is_file).then(|| content.clone())];
                let text = |span| Field::raw(span, FieldKind::Whole(Syntax::Plain, Kind::Echo));
                fields.extend(spans.into_iter().flatten().map(text));
                at = content.end;
            }
            edits = self.scan(body, &fields)?;
        }
        if self.profile.flows.is_some() && !body.is_empty() && may_have_text(route) {
            let mut text = Vec::new();
            for part in
                parts.iter().flatten().filter(|part| !part.is_file && is_prompt_key(&part.name))
            {
                edits.apply(body, part.content.clone(), &mut text);
            }
            if parts.is_none() {
                edits.apply(body, 0..body.len(), &mut text);
            }
            let request = serde_json::json!({"prompt": str::from_utf8(&text).unwrap_or_default()});
            Arc::make_mut(&mut self.conversation).read(&request, true);
            self.parsed = Some(Arc::new(request));
        }
        Ok(edits.applied(body))
    }

    /// Applies the rules for requests, and gives their masks.
    fn scan(&mut self, body: &[u8], fields: &[Field]) -> Result<Edits, ClientFault> {
        let (mut inspector, mut parts) =
            (Inspector::for_requests(self.profile.requests.clone()), Vec::new());
        let verdict = inspector.inspect_document(body, fields, &mut parts);
        self.note(inspector.matched().iter().copied());
        verdict.and_then(|()| inspector.edit(body, &parts)).map_err(|_| ClientFault::Filtered)?;
        Ok(inspector.edits)
    }

    fn note(&mut self, rules: impl Iterator<Item = usize>) {
        for finding in rules.map(|rule| Finding::of(self.profile.requests.rule(rule), "request")) {
            if !self.findings.contains(&finding) {
                self.findings.push(finding);
            }
        }
    }
}

/// Python's JSON reader takes UTF-16 and UTF-32, in which no pattern would match.
fn is_wide_json(body: &[u8]) -> bool {
    let is_filler = |byte: &&u8| matches!(byte, 0 | 0xfe | 0xff);
    let mut characters = body.iter().filter(|byte| !is_filler(byte) && !byte.is_ascii_whitespace());
    body.iter().take(4).any(|byte| is_filler(&byte))
        && matches!((characters.next(), characters.next()), (Some(b'{' | b'['), Some(b'"'..=b'}')))
}
