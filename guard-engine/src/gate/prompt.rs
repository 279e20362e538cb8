//! Judges a request's body before the server sees it.

use std::borrow::Cow;
use std::sync::Arc;

use super::Finding;
use super::inspector::Inspector;
use super::part::Part;
use crate::detect::{Redactor, RedactorError, Syntax};
use crate::dialect::{Asked, Field, Meaning, REQUEST, Walker};
use crate::error::ClientFault;
use crate::policy::{Caller, Policy, Profile};
use crate::wire::json::JsonError;
use crate::wire::sse::BOM;
use crate::wire::value;

/// What has been learnt from a request.
#[derive(Clone)]
pub(crate) struct Prompt {
    pub(crate) model: Option<String>,
    pub(crate) profile: Arc<Profile>,
    pub(crate) asked: Arc<Asked>,
    /// Whether the last body added anything to `asked`.
    pub(crate) is_new: bool,
    /// The body after masking, until flows have taken it.
    pub(crate) parsed: Option<Arc<serde_json::Value>>,
    pub(crate) findings: Vec<Finding>,
    pub(crate) stop_length: usize,
}

impl Prompt {
    pub(crate) fn new(profile: Arc<Profile>, model: Option<String>) -> Self {
        Self {
            model,
            profile,
            asked: Arc::default(),
            is_new: false,
            parsed: None,
            findings: Vec::new(),
            stop_length: 0,
        }
    }

    /// Returns the body for the server. Servers read JSON whatever the content type says.
    pub(crate) fn judge<'a>(
        &mut self,
        policy: &Policy,
        (caller, route): (&Caller, &str),
        body: &'a [u8],
    ) -> Result<Cow<'a, [u8]>, ClientFault> {
        let start = if body.starts_with(BOM) { BOM.len() } else { 0 };
        if is_wide_json(body) {
            return Err(ClientFault::WideText);
        }
        let is_json = matches!(body[start..].trim_ascii_start().first(), Some(b'{' | b'[' | b'"'));
        let mut walker = Walker::for_request((policy.limits.request / 16).max(1 << 21) as usize);
        walker.begin(start);
        let walked = if is_json { walker.walk(&REQUEST, body, true) } else { Ok(()) };
        self.read_model(policy, body, &walker.fields)?;
        self.profile = policy.profile(caller, route, self.model.as_deref());
        self.is_new = false;

        let has_rules = !self.profile.requests.is_empty();
        let is_read = self.profile.has_units() || self.profile.flows.is_some();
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
                let body = if has_rules { self.judge_bytes(body)?.into() } else { Cow::from(body) };
                if self.profile.flows.is_some() && !body.is_empty() && may_have_text(route) {
                    let text = str::from_utf8(&body).unwrap_or_default();
                    self.parsed = Some(Arc::new(serde_json::json!({"prompt": text})));
                }
                return Ok(body);
            }
            _ => {}
        }
        let masked = self.judge_fields(policy, body, &walker.fields)?;
        let has_format =
            walked.is_ok() && walker.fields.iter().any(|field| field.meaning == Meaning::Format);
        if (has_format || is_read) && may_have_text(route) {
            let request = value::parse(&masked[start..]).map_err(ClientFault::Json)?;
            self.is_new = Arc::make_mut(&mut self.asked).read(&request.value);
            match self.profile.flows {
                Some(_) if request.repeats_a_key => return Err(ClientFault::RepeatedKey),
                Some(_) => self.parsed = Some(Arc::new(request.value)),
                None => {}
            }
        }
        Ok(masked)
    }

    fn read_model(
        &mut self,
        policy: &Policy,
        body: &[u8],
        fields: &[Field],
    ) -> Result<(), ClientFault> {
        let mut scratch = Vec::new();
        let mut models =
            fields.iter().filter(|field| field.meaning == Meaning::Model).map(|field| {
                String::from_utf8_lossy(
                    field.spelling.decode(&body[field.span.clone()], &mut scratch),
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

    fn judge_fields<'a>(
        &mut self,
        policy: &Policy,
        body: &'a [u8],
        fields: &[Field],
    ) -> Result<Cow<'a, [u8]>, ClientFault> {
        let mut parts = Vec::new();
        for field in fields {
            match field.meaning {
                Meaning::Stop => self.stop_length = self.stop_length.max(field.span.len()),
                // A reply in the background would go on after its connection is reset.
                Meaning::Background => {
                    parts.push(Part::Replace { span: field.span.clone(), with: b"false".to_vec() })
                }
                Meaning::TokenPrompt
                    if policy.refuses_token_ids() && self.profile.withholds_prompts() =>
                {
                    return Err(ClientFault::TokenPrompt);
                }
                Meaning::TokenReply
                    if policy.refuses_token_ids() && self.profile.withholds_replies() =>
                {
                    return Err(ClientFault::TokenReply);
                }
                _ => {}
            }
        }
        if self.profile.requests.is_empty() && parts.is_empty() {
            return Ok(body.into());
        }
        let mut inspector = Inspector::for_requests(self.profile.requests.clone());
        let verdict = inspector.inspect_document(body, fields, &mut parts);
        self.note(inspector.matched().iter().copied());
        let masked = verdict
            .and_then(|()| inspector.render(body, &parts))
            .map_err(|_| ClientFault::Filtered)?;
        Ok(if parts.is_empty() { body.into() } else { masked.to_vec().into() })
    }

    /// For forms and plain text.
    fn judge_bytes(&mut self, body: &[u8]) -> Result<Vec<u8>, ClientFault> {
        let (mut redactor, mut masked) =
            (Redactor::new(self.profile.requests.clone(), Syntax::Plain, usize::MAX), Vec::new());
        let verdict = redactor.push(body, &mut masked).and_then(|()| redactor.finish(&mut masked));
        self.note(redactor.drain_rules());
        verdict.map(|()| masked).map_err(|_: RedactorError| ClientFault::Filtered)
    }

    fn note(&mut self, rules: impl Iterator<Item = usize>) {
        for finding in rules.map(|rule| Finding::of(self.profile.requests.rule(rule), "request")) {
            if !self.findings.contains(&finding) {
                self.findings.push(finding);
            }
        }
    }
}

/// Whether a model may write text on this route. Others are masked, but have no units or checks.
pub(crate) fn may_have_text(route: &str) -> bool {
    const WITHOUT: &str = "embed embedding embeddings rerank reranking score classify pooling tokenize \
                           count_tokens create pull push show";
    let last = route.trim_end_matches('/').rsplit('/').next().unwrap_or_default();
    !WITHOUT.split(' ').any(|name| name == last)
}

/// Python's JSON reader takes UTF-16 and UTF-32, in which no pattern would match.
fn is_wide_json(body: &[u8]) -> bool {
    let is_filler = |byte: &&u8| matches!(byte, 0 | 0xfe | 0xff);
    let mut characters = body.iter().filter(|byte| !is_filler(byte) && !byte.is_ascii_whitespace());
    body.iter().take(4).any(|byte| is_filler(&byte))
        && matches!((characters.next(), characters.next()), (Some(b'{' | b'['), Some(b'"'..=b'}')))
}
