//! Why an exchange ends early, by who is at fault. No message repeats a peer's text.

use std::sync::Arc;
use std::time::Duration;

use crate::caller::MAX_KEYS;
use crate::dialect::{FILTERED, ProtobufError};
use crate::flows::{Decision, RunError};
use crate::policy::{Policy, Profile};
use crate::schema::{MAX_LINKS, MAX_PATTERNS, Mismatch};
use crate::task::Overloaded;
use crate::wire::body::MAX_OVERHEAD;
use crate::wire::http::{MAX_HEAD, MAX_HEADERS};
use crate::wire::json::JsonError;
use crate::wire::strict::MAX_STRUCTURE_DEPTH;

/// The request is refused.
#[derive(Clone, Debug, thiserror::Error)]
pub(crate) enum ClientFault {
    #[error("the client speaks TLS, and the policy has no certificate for this port")]
    Tls,
    #[error("the client speaks HTTP/2, and the server does not")]
    Http2,
    #[error("the client has broken the rules of HTTP/2: {0}")]
    Http2Protocol(&'static str),
    #[error("the client resets over {0} streams a second (limits.resets_per_second)")]
    TooManyResets(u64),
    #[error("this gRPC method cannot be inspected (see grpc.pass in the policy)")]
    GrpcMethod,
    #[error("a gRPC message of the request cannot be inspected: {0}")]
    Protobuf(ProtobufError),
    #[error("another request has ended the gRPC stream that this one was on")]
    CallEnded,
    #[error("the request is not HTTP/1.x: {0}")]
    Malformed(httparse::Error),
    #[error("the request's framing is ambiguous: {0}")]
    Framing(&'static str),
    #[error("the request's head is over {MAX_HEAD} bytes or {MAX_HEADERS} headers")]
    HeadTooLarge,
    #[error("a chunk of the request is malformed, or has over {MAX_OVERHEAD} bytes of framing")]
    Chunk,
    #[error("the request is over its limit of {0} bytes (limits.request_bytes)")]
    TooLarge(u64),
    #[error("the request's head took over 60 s, or its body paused for that long")]
    Stalled,
    #[error("the only Expect that is understood is 100-continue")]
    Expectation,
    #[error("a CONNECT tunnel cannot be inspected")]
    Tunnel,
    #[error(
        "the request's Content-Encoding is damaged, or not gzip, deflate or zstd with a window of up to 8 MiB"
    )]
    Encoding,
    #[error("the request is JSON in UTF-16 or UTF-32; send UTF-8")]
    WideText,
    #[error("the request cannot be inspected: {0}")]
    Json(JsonError),
    #[error("a prompt in token ids or vectors cannot be inspected (see token_ids in the policy)")]
    TokenPrompt,
    #[error("a reply in token ids alone cannot be inspected (see token_ids in the policy)")]
    TokenReply,
    #[error("a stream cannot be inspected from its middle on; ask for it from the start")]
    Resumes,
    /// It has the rule's own message, if there is one.
    #[error("the request was refused by the host's content policy")]
    Filtered(Option<Arc<str>>),
    #[error("this WebSocket began in monitor mode, and is now to be guarded; connect again")]
    LeavesMonitorMode,
    #[error("flows cannot follow a WebSocket; use HTTP")]
    FlowsOnSocket,
    #[error("flows need the whole conversation in each request (see server_history in the policy)")]
    PartialHistory,
    #[error(
        "pseudonyms cannot be restored in a conversation that the server holds; send all of it in \
         each request, without previous_response_id, conversation, item_reference or context"
    )]
    StoredHistory,
    #[error("the request repeats a key, so flows cannot tell what it asks")]
    RepeatedKey,
    #[error("the request shows more than {MAX_KEYS} API keys")]
    TooManyKeys,
    #[error("the request names more than one model")]
    TwoModels,
    #[error("this caller's access has been revoked")]
    Revoked,
    #[error("this caller is shut out for a while")]
    Quarantined,
    #[error("the audit log cannot be written (audit.when_full); try again")]
    Unrecorded,
    #[error("the guard holds all the memory that it may (limits.memory_bytes); try again")]
    OutOfMemory,
    #[error("too much slow work waits for the guard's workers; try again")]
    Overloaded,
}

impl ClientFault {
    /// What the client is told.
    pub(crate) fn message(&self, profile: &Profile) -> String {
        self.wording(profile).map_or_else(|| format!("streamguard: {self}"), str::to_owned)
    }

    fn wording<'a>(&'a self, profile: &'a Profile) -> Option<&'a str> {
        let Self::Filtered(message) = self else { return None };
        message.as_deref().or(profile.abort_message.as_deref())
    }

    pub(crate) fn status(&self) -> Status {
        match self {
            Self::Tls
            | Self::Malformed(_)
            | Self::Framing(_)
            | Self::Chunk
            | Self::Json(_)
            | Self::Http2Protocol(_)
            | Self::Protobuf(_)
            | Self::CallEnded
            | Self::LeavesMonitorMode
            | Self::TwoModels
            | Self::TooManyKeys
            | Self::RepeatedKey => Status(400, "Bad Request", "bad_request"),
            Self::Revoked | Self::Quarantined => Status::REVOKED,
            Self::OutOfMemory | Self::Overloaded | Self::Unrecorded => Status::UNAVAILABLE,
            Self::Tunnel => Status(405, "Method Not Allowed", "bad_request"),
            Self::Stalled => Status(408, "Request Timeout", "request_timeout"),
            Self::TooLarge(_) => Status(413, "Content Too Large", "request_too_large"),
            Self::Encoding | Self::WideText => Status(415, "Unsupported Media Type", "bad_request"),
            Self::TokenPrompt
            | Self::TokenReply
            | Self::Resumes
            | Self::FlowsOnSocket
            | Self::StoredHistory
            | Self::PartialHistory => Status::NOT_INSPECTABLE,
            Self::Filtered(_) => Status::FILTERED,
            Self::Expectation => Status(417, "Expectation Failed", "bad_request"),
            Self::HeadTooLarge => {
                Status(431, "Request Header Fields Too Large", "request_too_large")
            }
            Self::TooManyResets(_) => Status(429, "Too Many Requests", "bad_request"),
            Self::GrpcMethod => Status(501, "Not Implemented", "not_inspectable"),
            Self::Http2 => Status(505, "HTTP Version Not Supported", "bad_request"),
        }
    }
}

/// The reply fails.
#[derive(Clone, Debug, thiserror::Error)]
pub(crate) enum ServerFault {
    #[error("the server cannot be reached: {0}")]
    Unreachable(std::io::ErrorKind),
    #[error("the guard is out of file descriptors; try again")]
    OutOfDescriptors,
    #[error("the reply's head is over {MAX_HEAD} bytes or {MAX_HEADERS} headers")]
    HeadTooLarge,
    #[error("a chunk of the reply is malformed, or has over {MAX_OVERHEAD} bytes of framing")]
    Chunk,
    #[error("the server ended the reply before it was complete")]
    Died,
    #[error("the server reported an error in the middle of its reply")]
    Reported,
    #[error("the server's reply is not valid HTTP: {0}")]
    Malformed(&'static str),
    #[error("the reply is over its limit of {0} bytes (limits.response_bytes)")]
    TooLarge(u64),
    #[error("one event, or all that wait, is over the limit of {0} bytes (limits.event_bytes)")]
    EventTooLarge(usize),
    #[error(
        "more than {0} bytes of text are held as one match, sentence or tool call (limits.unit_bytes)"
    )]
    HeldTooMuch(usize),
    #[error("text has been held for {} ms (limits.hold_ms)", .0.as_millis())]
    HeldTooLong(Duration),
    #[error("a tool call or a JSON reply is nested deeper than {MAX_STRUCTURE_DEPTH} levels")]
    StructureTooDeep,
    #[error("the guard holds all the memory that it may (limits.memory_bytes)")]
    OutOfMemory,
    #[error("{}", ClientFault::Overloaded)]
    Overloaded,
    #[error("the server has been silent for {} ms (limits.server_idle_ms)", .0.as_millis())]
    Silent(Duration),
    #[error("the policy or the prompt has changed more than {0} times during one reply")]
    TooManyRevisions(usize),
    #[error("the reply has more than {0} separate texts")]
    TooManyChannels(usize),
    #[error("the exchange has more than {0} different names, addresses, places and organizations")]
    TooManyEntities(usize),
    #[error("more than {0} bytes of values would be restored")]
    RestoredTooMuch(usize),
    #[error("the reply cannot be inspected: {0}")]
    Json(#[from] JsonError),
    #[error("the reply cannot be inspected: its cumulative text changed what it had already sent")]
    Rewritten,
    #[error("the reply cannot be inspected: its Content-Encoding is unknown or damaged")]
    Encoding,
    #[error("the reply cannot be inspected: it is in UTF-16 or UTF-32")]
    WideText,
    #[error("a gRPC message of the reply cannot be inspected: {0}")]
    Protobuf(#[from] ProtobufError),
    #[error("the server has answered a gRPC call with HTTP status {0}, and not in gRPC")]
    NoGrpc(u16),
    #[error("a gRPC message of the reply has the id of no open request")]
    UnknownId,
    #[error(
        "the reply cannot be inspected: it is gRPC or gRPC-Web, and its request was no gRPC call"
    )]
    UnaskedGrpc,
    #[error("the reply is a stream in an unknown format (see unknown_streams in the policy)")]
    UnknownStream,
    #[error("{}", ClientFault::TokenReply)]
    IdsWithoutText,
}

/// The model has written a tool call, JSON or text that may not leave.
#[derive(Clone, Copy, Debug, thiserror::Error)]
pub(crate) enum Breach {
    #[error("a tool call names a tool that the policy does not allow")]
    CallForbidden,
    #[error("a tool call names a tool that the request does not declare")]
    CallUndeclared,
    #[error(
        "a tool call's arguments are not one JSON value with distinct keys, or max_tokens cut them short"
    )]
    CallSyntax,
    #[error("a tool call's arguments{} do not fit their schema", after_masking(*.is_masked))]
    CallSchema { is_masked: bool },
    #[error("an operator has denied a tool call")]
    CallDenied,
    #[error("no operator has approved a tool call in time")]
    CallUnapproved,
    #[error("masking would alter a tool call's arguments")]
    CallMasked,
    #[error("a restored value gives a tool call a link that the policy does not allow")]
    CallLink,
    #[error("the reply was asked for as JSON, and is not, or repeats a key")]
    JsonSyntax,
    #[error("the reply{} does not fit the schema that was asked for", after_masking(*.is_masked))]
    JsonSchema { is_masked: bool },
    #[error(
        "a schema in the request is invalid, refers to something outside itself, or has over \
         {MAX_STRUCTURE_DEPTH} levels, {MAX_LINKS} references and combinations, or {MAX_PATTERNS} \
         patterns or 32 MiB of them compiled"
    )]
    BadSchema,
    #[error("the reply recites its system prompt")]
    PromptLeak,
}

fn after_masking(is_masked: bool) -> &'static str {
    if is_masked { ", after masking," } else { "" }
}

/// A breach by one tool call.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{breach}")]
pub(crate) struct RefusedCall {
    pub(crate) breach: Breach,
    pub(crate) mismatch: Mismatch,
    pub(crate) tool: String,
    pub(crate) id: String,
    /// The number of its first event.
    pub(crate) since: u64,
}

impl RefusedCall {
    pub(crate) fn new(breach: Breach, tool: &str, id: &str, since: u64) -> Self {
        Self { breach, mismatch: Mismatch::default(), tool: tool.into(), id: id.into(), since }
    }
}

impl Breach {
    /// Nesting is a limit of ours, and no fault of the text.
    pub(crate) fn unless_deep(self, error: JsonError) -> Interrupt {
        if error == JsonError::TooDeep { ServerFault::StructureTooDeep.into() } else { self.into() }
    }
}

/// Why the gate ends a reply.
#[derive(Clone, Debug, thiserror::Error)]
pub(crate) enum Interrupt {
    /// It has the rule's own message, if there is one.
    #[error("a rule aborted the reply")]
    Rule(Option<Arc<str>>),
    #[error(transparent)]
    Call(Box<RefusedCall>),
    #[error(transparent)]
    Breach(#[from] Breach),
    #[error("the check {0:?} failed")]
    Check(String),
    /// Unless it `refuses`, this is an error of the service.
    #[error("the required check {check:?} is missing, has no capacity, or did not answer in time")]
    Unanswered { check: String, refuses: bool },
    #[error("{}", ClientFault::Revoked)]
    Revoked,
    #[error("an operator has ended the reply")]
    Killed,
    #[error("the session's token has expired, or is no longer accepted")]
    Expired,
    /// What it has said is masked.
    #[error("a flow has {}", if .0.refuses { "refused" } else { "answered" })]
    Decided(Box<Decision>),
    #[error("a flow has failed: {0}")]
    Flows(RunError),
    #[error(transparent)]
    Fault(ServerFault),
}

/// Why a request or a message goes no further.
#[derive(Clone, Debug)]
pub(crate) enum Stop {
    Refused(ClientFault),
    Interrupted(Interrupt),
}

/// Whether a client should send a failed request again.
#[derive(Clone, Copy)]
pub(crate) enum Retry {
    /// It would be generated again, and fail again.
    Never,
    /// The guard is short of something for now.
    Soon,
    /// The client decides by the status, as it would without a guard.
    ByStatus,
}

impl Stop {
    pub(crate) fn status(&self) -> Status {
        match self {
            Self::Refused(fault) => fault.status(),
            Self::Interrupted(interrupt) => interrupt.status(),
        }
    }

    /// What the client is told.
    pub(crate) fn message(&self, profile: &Profile) -> String {
        match self {
            Self::Refused(fault) => fault.message(profile),
            Self::Interrupted(interrupt) => interrupt.message(profile),
        }
    }

    /// The same, if the words are the operator's.
    pub(crate) fn wording<'a>(&'a self, profile: &'a Profile) -> Option<&'a str> {
        match self {
            Self::Refused(fault) => fault.wording(profile),
            Self::Interrupted(interrupt) => interrupt.wording(profile),
        }
    }

    /// Whether monitor mode only records it. The rest leave in doubt which scope a request is in, or
    /// hold for every scope.
    pub(crate) fn is_of_scope(&self) -> bool {
        use ClientFault::*;
        match self {
            Self::Refused(fault) => matches!(
                fault,
                Filtered(_)
                    | TokenPrompt
                    | TokenReply
                    | FlowsOnSocket
                    | PartialHistory
                    | StoredHistory
            ),
            Self::Interrupted(interrupt) => {
                !matches!(interrupt, Interrupt::Revoked | Interrupt::Killed)
            }
        }
    }

    pub(crate) fn retry(&self) -> Retry {
        use ServerFault::*;
        match self {
            Self::Refused(ClientFault::Stalled)
            | Self::Interrupted(Interrupt::Fault(
                Unreachable(_) | NoGrpc(502..=504) | Died | Reported | Silent(_)
                | TooManyRevisions(_),
            )) => Retry::ByStatus,
            _ if self.status().0 == Status::UNAVAILABLE.0 => Retry::Soon,
            _ => Retry::Never,
        }
    }
}

impl Interrupt {
    /// Fails if flows have spoken or refused. Their words may repeat a prompt or a claim, so the
    /// rules for replies apply.
    pub(crate) fn by_flows(decision: &Decision, profile: &Profile) -> Result<(), Self> {
        if !decision.intervenes() {
            return Ok(());
        }
        let masked = decision.text().and_then(|text| profile.mask(text.as_bytes()));
        let said = Vec::from_iter(masked.map(|text| String::from_utf8_lossy(&text).into_owned()));
        let refuses = decision.refuses || said.is_empty();
        Err(Self::Decided(Box::new(Decision { said, refuses, ..decision.clone() })))
    }

    /// What a flow has said in the model's place.
    pub(crate) fn speech(&self) -> Option<&str> {
        let Self::Decided(decision) = self else { return None };
        decision.said.first().map(String::as_str)
    }

    /// What the client is told, if the words are the operator's: a flow's, a rule's or the scope's.
    pub(crate) fn wording<'a>(&'a self, profile: &'a Profile) -> Option<&'a str> {
        let own = match self {
            Self::Rule(message) => message.as_deref(),
            Self::Breach(Breach::PromptLeak) => {
                profile.prompt_leak.as_ref().and_then(|rule| rule.message.as_deref())
            }
            _ => self.speech(),
        };
        own.or(profile.abort_message.as_deref().filter(|_| self.is_refusal()))
    }

    /// Names the call that a breach is about.
    pub(crate) fn in_call(self, tool: &str, id: &str, since: u64) -> Self {
        let Self::Breach(breach) = self else { return self };
        Self::Call(Box::new(RefusedCall::new(breach, tool, id, since)))
    }

    /// Whether a schema of the request is at fault, and not the reply.
    pub(crate) fn blames_schema(&self) -> bool {
        match self {
            Self::Call(call) => matches!(call.breach, Breach::BadSchema),
            _ => matches!(self, Self::Breach(Breach::BadSchema)),
        }
    }

    /// Whether the client is to be told by a reset.
    pub(crate) fn resets(&self, policy: &Policy) -> bool {
        policy.resets_clients && self.is_refusal() && self.speech().is_none()
    }

    /// Whether the policy has decided it, so that the client gets a "filtered" ending.
    pub(crate) fn is_refusal(&self) -> bool {
        !matches!(self, Self::Fault(_) | Self::Flows(_) | Self::Unanswered { refuses: false, .. })
    }

    /// What the client is told. It learns nothing of rules and checks that it could probe.
    pub(crate) fn message(&self, profile: &Profile) -> String {
        match (self, self.wording(profile)) {
            (Self::Flows(_), _) => {
                "streamguard: a flow has failed; the audit log says why".to_owned()
            }
            _ if matches!(self, Self::Revoked | Self::Expired) || self.blames_schema() => {
                format!("streamguard: {self}")
            }
            (_, Some(wording)) => wording.to_owned(),
            (
                Self::Rule(_)
                | Self::Check(_)
                | Self::Decided(_)
                | Self::Breach(Breach::PromptLeak),
                _,
            ) => FILTERED.to_owned(),
            _ => format!("streamguard: {self}"),
        }
    }

    pub(crate) fn status(&self) -> Status {
        match self {
            Self::Revoked | Self::Expired => Status::REVOKED,
            Self::Flows(_) => Status(500, "Internal Server Error", "flow_error"),
            _ if self.is_refusal() => Status::FILTERED,
            Self::Unanswered { .. }
            | Self::Fault(
                ServerFault::OutOfMemory | ServerFault::Overloaded | ServerFault::OutOfDescriptors,
            ) => Status::UNAVAILABLE,
            Self::Fault(ServerFault::IdsWithoutText) => Status::NOT_INSPECTABLE,
            _ => Status(502, "Bad Gateway", "bad_gateway"),
        }
    }
}

impl<T: Into<ServerFault>> From<T> for Interrupt {
    fn from(fault: T) -> Self {
        Self::Fault(fault.into())
    }
}

impl From<Overloaded> for ServerFault {
    fn from(_: Overloaded) -> Self {
        Self::Overloaded
    }
}

impl From<Overloaded> for Stop {
    fn from(_: Overloaded) -> Self {
        ClientFault::Overloaded.into()
    }
}

impl From<ClientFault> for Stop {
    fn from(fault: ClientFault) -> Self {
        Self::Refused(fault)
    }
}

impl From<Interrupt> for Stop {
    fn from(interrupt: Interrupt) -> Self {
        Self::Interrupted(interrupt)
    }
}

/// An HTTP status, its reason phrase, and the `code` of the error body.
#[derive(Clone, Copy)]
pub(crate) struct Status(pub(crate) u16, pub(crate) &'static str, pub(crate) &'static str);

impl Status {
    pub(crate) const FILTERED: Self = Self(422, "Unprocessable Content", "content_filter");
    const NOT_INSPECTABLE: Self = Self(422, "Unprocessable Content", "not_inspectable");
    const REVOKED: Self = Self(403, "Forbidden", "permission_denied");
    const UNAVAILABLE: Self = Self(503, "Service Unavailable", "service_unavailable");
}
