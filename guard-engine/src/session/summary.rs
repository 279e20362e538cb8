//! What a request says of itself: who asks, for what, and how it wants the reply.

use std::sync::Arc;
use std::time::Instant;

use percent_encoding::percent_decode_str;

use super::context::Context;
use crate::caller::Caller;
use crate::dialect::SyntheticReply;
use crate::gate::{FlowState, Prompt};
use crate::policy::Limits;
use crate::quarantine::Attempt;
use crate::wire::http::Headers;
use crate::wire::multipart;

/// What the reply depends on.
#[derive(Clone)]
pub(super) struct RequestInfo {
    id: u128,
    pub(super) began: Instant,
    pub(super) caller: Caller,
    pub(super) method: String,
    /// Decoded, and without its query.
    pub(super) path: String,
    pub(super) is_http_11: bool,
    pub(super) keeps_alive: bool,
    pub(super) wants_websocket: bool,
    pub(super) wants_rollback: bool,
    pub(super) limits: Limits,
    pub(super) prompt: Prompt,
    /// The headers that may carry a session.
    pub(super) tokens: Vec<(String, Vec<u8>)>,
    pub(super) token_flaw: Option<&'static str>,
    /// The `Origin` of a browser's request.
    pub(super) origin: Option<Vec<u8>>,
    /// Present if an SDK has sent it, and says which try of its call this is.
    pub(super) attempt: Option<Attempt>,
    pub(super) synthetic: Option<SyntheticReply>,
    pub(super) flow_state: Option<Arc<FlowState>>,
}

impl RequestInfo {
    pub(super) fn new(
        context: &Context,
        (method, target): (&str, &str),
        headers: Headers<'_>,
        is_http_11: bool,
        now: Instant,
    ) -> Self {
        let (policy, path) = (&context.policy, path_of(target));
        let (caller, model) = (caller(context, headers), parameters(target, "model").last());
        let token = |name: &str| Some((name.to_owned(), headers.first(name)?.to_vec()));
        let retries =
            headers.first(RETRY_HEADER).and_then(|count| str::from_utf8(count).ok()?.parse().ok());
        let mut prompt =
            Prompt::new(policy.profile(&caller, &path, model.as_deref()), &path, model);
        prompt.boundary = headers.first("content-type").and_then(multipart::boundary);
        Self {
            tokens: policy.token_headers().filter_map(token).collect(),
            token_flaw: None,
            origin: headers.first("origin").map(<[u8]>::to_vec),
            attempt: retries.map(|retries| Attempt { body: 0, retries }),
            synthetic: None,
            flow_state: None,
            id: context.host.next_id(),
            began: now,
            prompt,
            caller,
            wants_rollback: headers
                .first(ROLLBACK_HEADER)
                .is_some_and(|value| !matches!(value, b"0" | b"false")),
            method: method.to_owned(),
            limits: policy.limits_for(&path),
            path,
            is_http_11,
            keeps_alive: headers.keeps_alive(is_http_11) && !context.is_draining(),
            wants_websocket: is_http_11 && method == "GET" && headers.lists("upgrade", "websocket"),
        }
    }

    /// For a request whose head could not be read.
    pub(super) fn unread(context: &Context, now: Instant) -> Self {
        let policy = &context.policy;
        Self {
            id: context.host.next_id(),
            began: now,
            caller: context.caller(),
            wants_rollback: false,
            method: String::new(),
            path: String::new(),
            is_http_11: true,
            keeps_alive: false,
            wants_websocket: false,
            limits: policy.limits,
            prompt: Prompt::new(policy.base.clone(), "", None),
            tokens: Vec::new(),
            token_flaw: None,
            origin: None,
            attempt: None,
            synthetic: None,
            flow_state: None,
        }
    }

    /// Of its record.
    pub(super) fn id(&self) -> String {
        format!("{:032x}", self.id)
    }
}

/// Whether it asks for a stored stream from the middle on, which may be the middle of a secret.
pub(super) fn resumes_a_stream(target: &str) -> bool {
    parameters(target, "starting_after").next().is_some()
        || (parameters(target, "from").any(|from| from != "0")
            && path_of(target).contains("/stream"))
}

fn path_of(target: &str) -> String {
    let target = target.split(['?', '#']).next().unwrap_or_default();
    let path = match target.split_once("://") {
        Some((_, rest)) if !target.starts_with('/') => rest.find('/').map_or("/", |at| &rest[at..]),
        _ => target,
    };
    percent_decode_str(path).decode_utf8_lossy().into_owned()
}

/// With every key that a server might take, as a browser's WebSocket sends it too.
fn caller(context: &Context, headers: Headers<'_>) -> Caller {
    let mut caller = context.caller();
    let bearers = headers
        .values("authorization")
        .filter_map(|value| value.rsplit(u8::is_ascii_whitespace).next());
    let protocols = headers
        .items("sec-websocket-protocol")
        .filter_map(|own| own.strip_prefix(b"openai-insecure-api-key."));
    let keys = headers
        .values("x-api-key")
        .chain(headers.values("api-key"))
        .map(|key| key.strip_prefix(b"Bearer ").unwrap_or(key));
    bearers.chain(keys).chain(protocols).for_each(|key| caller.add_key(key));
    caller
}

/// The decoded values of a key of the query.
fn parameters(target: &str, name: &str) -> impl Iterator<Item = String> {
    let decode = |text| percent_decode_str(text).decode_utf8_lossy();
    let pairs = target
        .split_once('?')
        .unwrap_or_default()
        .1
        .split(['&', ';'])
        .filter_map(|pair| pair.split_once('='));
    pairs
        .filter(move |(key, _)| decode(key) == name)
        .map(move |(_, value)| decode(value).into_owned())
}

pub(super) const ROLLBACK_HEADER: &str = "x-streamguard-rollback";
/// The SDKs of OpenAI and Anthropic count the tries of one call in it.
const RETRY_HEADER: &str = "x-stainless-retry-count";
