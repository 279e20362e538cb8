//! What a request says of itself: who asks, for what, and how it wants the reply.

use std::sync::Arc;
use std::time::{Duration, Instant};

use percent_encoding::percent_decode_str;

use crate::caller::Caller;
use crate::detect::ExchangeValues;
use crate::dialect::{Conversation, Dialect, SyntheticReply};
use crate::entities::EntityLookup;
use crate::gate::{Finding, FlowState, SentPrompt};
use crate::host::Host;
use crate::policy::{Limits, Policy, Profile};
use crate::quarantine::Attempt;
use crate::wire::http::Headers;
use crate::wire::multipart;

/// All that the reply depends on.
#[derive(Clone)]
pub(crate) struct RequestInfo {
    id: u128,
    pub(crate) began: Instant,
    pub(crate) caller: Caller,
    pub(crate) method: String,
    /// The path is decoded, and has no query.
    pub(crate) path: String,
    pub(crate) carrier: Carrier,
    pub(crate) wants_rollback: bool,
    pub(crate) limits: Limits,
    pub(crate) inspected: InspectedRequest,
    /// The headers that may carry a signed session token, and why the token was ignored.
    tokens: Vec<(String, Vec<u8>)>,
    pub(crate) token_flaw: Option<&'static str>,
    /// A gateway's `X-Request-Id`, and the trace's id in `traceparent`.
    pub(crate) request_id: Option<String>,
    pub(crate) trace_id: Option<String>,
    /// The `Origin` of a browser's request.
    pub(crate) origin: Option<Vec<u8>>,
    /// Present if an SDK has said which try of its call this is.
    pub(crate) attempt: Option<Attempt>,
    pub(crate) synthetic: Option<SyntheticReply>,
    pub(crate) flow_state: Option<Arc<FlowState>>,
}

/// What a front carries a request in, as far as that changes its exchange.
#[derive(Clone, Copy, Eq, PartialEq)]
pub(crate) enum Carrier {
    Http,
    /// The request asks for a WebSocket, and its front can carry one.
    WebSocket,
    /// The request is one message of a gRPC call, which its front shows as JSON.
    GrpcMessage,
    /// The request is a whole gRPC call, whose messages pass unread.
    GrpcCall,
}

/// What has been learnt from a request's body.
#[derive(Clone)]
pub(crate) struct InspectedRequest {
    pub(crate) model: Option<String>,
    /// The keyed hash of the user whom the application has named.
    pub(crate) user: Option<String>,
    pub(crate) profile: Arc<Profile>,
    /// The guard's own answers to this request are in this dialect.
    pub(crate) dialect: &'static Dialect,
    pub(crate) conversation: Arc<Conversation>,
    pub(crate) sent: Arc<SentPrompt>,
    /// These are present if the profile has a use for them. A WebSocket's messages share them.
    pub(crate) values: Option<Arc<ExchangeValues>>,
    pub(crate) entities: Option<Arc<EntityLookup>>,
    /// What separates the parts of the body, if it is a form.
    pub(super) boundary: Option<String>,
    /// How much of the body for the server is binary tensors.
    pub(crate) binary_length: usize,
    /// Whether the server gets another body than the client has sent.
    pub(crate) is_rewritten: bool,
    pub(crate) findings: Vec<Finding>,
    pub(crate) stop_length: usize,
    pub(crate) wants_usage: bool,
}

impl RequestInfo {
    /// `caller` has no keys yet.
    pub(crate) fn new(
        host: &Host,
        policy: &Policy,
        mut caller: Caller,
        (method, target): (&str, &str),
        headers: Headers<'_>,
        now: Instant,
    ) -> Self {
        add_keys(&mut caller, headers);
        let path = path_of(target);
        let model = parameters(target, "model").last();
        let token = |name: &str| Some((name.to_owned(), headers.first(name)?.to_vec()));
        let retries =
            headers.first(RETRY_HEADER).and_then(|count| str::from_utf8(count).ok()?.parse().ok());
        let inspected = InspectedRequest {
            // A head that could not be read belongs to no scope.
            profile: if method.is_empty() {
                policy.base.clone()
            } else {
                policy.profile(&caller, &path, model.as_deref())
            },
            model,
            user: None,
            dialect: Dialect::expected(&path, b""),
            conversation: Arc::default(),
            sent: Arc::default(),
            values: None,
            entities: None,
            boundary: headers.first("content-type").and_then(multipart::boundary),
            binary_length: 0,
            is_rewritten: false,
            findings: Vec::new(),
            stop_length: 0,
            wants_usage: false,
        };
        Self {
            tokens: policy.token_headers().filter_map(token).collect(),
            token_flaw: None,
            request_id: headers.first("x-request-id").map(|id| String::from_utf8_lossy(id).into()),
            trace_id: headers.first("traceparent").and_then(trace_id),
            origin: headers.first("origin").map(<[u8]>::to_vec),
            attempt: retries.map(|retries| Attempt { body: 0, retries }),
            synthetic: None,
            flow_state: None,
            id: host.next_id(),
            began: now,
            inspected,
            caller,
            wants_rollback: headers
                .first(ROLLBACK_HEADER)
                .is_some_and(|value| !matches!(value, b"0" | b"false")),
            method: method.to_owned(),
            limits: policy.limits_for(&path),
            path,
            carrier: Carrier::Http,
        }
    }

    pub(crate) fn wants_websocket(&self) -> bool {
        self.carrier == Carrier::WebSocket
    }

    pub(crate) fn is_grpc(&self) -> bool {
        matches!(self.carrier, Carrier::GrpcMessage | Carrier::GrpcCall)
    }

    /// The id of its record.
    pub(crate) fn id(&self) -> String {
        format!("{:032x}", self.id)
    }

    /// Gives the claims of its session token, and how long after the request's start they hold.
    /// Why a token is ignored is kept for the record.
    pub(crate) fn verify_token(&mut self, host: &Host) -> Option<(serde_json::Value, Duration)> {
        let verifier = self.inspected.profile.flows.as_ref()?.verifier.as_ref()?;
        let (_, token) = self.tokens.iter().find(|(header, _)| *header == verifier.header)?;
        match verifier.verify(token, host.date(self.began)?) {
            Ok(verified) => Some(verified),
            Err(flaw) => {
                self.token_flaw = Some(flaw);
                None
            }
        }
    }

    pub(super) fn has_token(&self) -> bool {
        !self.tokens.is_empty()
    }
}

/// Whether it asks for a stored stream from the middle on, which may be the middle of a secret.
pub(crate) fn resumes_a_stream(target: &str) -> bool {
    parameters(target, "starting_after").next().is_some()
        || (parameters(target, "from").any(|from| from != "0")
            && path_of(target).contains("/stream"))
}

/// See W3C's Trace Context, section 3.2.
fn trace_id(traceparent: &[u8]) -> Option<String> {
    let id = str::from_utf8(traceparent).ok()?.split('-').nth(1)?;
    let is_valid = id.len() == 32 && id.bytes().all(|digit| digit.is_ascii_hexdigit());
    (is_valid && id.bytes().any(|digit| digit != b'0')).then(|| id.to_lowercase())
}

fn path_of(target: &str) -> String {
    let target = target.split(['?', '#']).next().unwrap_or_default();
    let path = match target.split_once("://") {
        Some((_, rest)) if !target.starts_with('/') => rest.find('/').map_or("/", |at| &rest[at..]),
        _ => target,
    };
    percent_decode_str(path).decode_utf8_lossy().into_owned()
}

/// Adds every key that a server might take, also as a browser's WebSocket sends it.
fn add_keys(caller: &mut Caller, headers: Headers<'_>) {
    let bearers = headers
        .values("authorization")
        .filter_map(|value| value.rsplit(u8::is_ascii_whitespace).next());
    let protocols = headers
        .items("sec-websocket-protocol")
        .filter_map(|protocol| protocol.strip_prefix(b"openai-insecure-api-key."));
    let keys = headers
        .values("x-api-key")
        .chain(headers.values("api-key"))
        .map(|key| key.strip_prefix(b"Bearer ").unwrap_or(key));
    for key in bearers.chain(keys).chain(protocols) {
        caller.add_key(key);
    }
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

pub(crate) const ROLLBACK_HEADER: &str = "x-streamguard-rollback";
/// The SDKs of OpenAI and Anthropic count the tries of one call in it.
const RETRY_HEADER: &str = "x-stainless-retry-count";
