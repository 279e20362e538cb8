//! A call's status and metadata: the guard's own refusals, and what the server says in them.

use std::borrow::Cow;
use std::sync::Arc;

use http::header::{CONTENT_TYPE, Entry, HeaderMap, HeaderName, HeaderValue};
use percent_encoding::{AsciiSet, CONTROLS, percent_decode, percent_encode};

use super::GRPC;
use crate::dialect::decode_base64;
use crate::error::{ClientFault, Retry, Status, Stop};
use crate::exchange::Exchange;
use crate::policy::Profile;
use crate::session::http2::messages::{End, Head, Outgoing};

/// Ends a call with the status that says why `exchange` has been stopped.
pub(in crate::session::http2) fn refuse(
    exchange: &Exchange,
    stop: &Stop,
    has_replied: bool,
    reply: &mut Outgoing,
) {
    let mut message = stop.message(exchange.profile());
    if matches!(stop, Stop::Refused(ClientFault::GrpcMethod)) {
        message = format!("{message}: {:.200}", exchange.path());
    }
    let mut trailers = HeaderMap::new();
    trailers.insert(STATUS, code_of(stop).into());
    trailers.extend(encode(message.as_bytes()).map(|message| (MESSAGE, message)));
    trailers.extend(id_header(exchange));
    finish(trailers, has_replied, reply);
}

/// A call that has had no head ends with a single one, which holds its trailers.
pub(super) fn finish(mut trailers: HeaderMap, has_replied: bool, reply: &mut Outgoing) {
    if has_replied {
        reply.end = Some(End::Complete(Some(trailers)));
    } else {
        trailers.entry(CONTENT_TYPE).or_insert(HeaderValue::from_static(GRPC));
        reply.head = Some(Head { headers: trailers, ..Head::default() });
        reply.end = Some(End::Complete(None));
    }
}

pub(super) fn id_header(exchange: &Exchange) -> Option<(HeaderName, HeaderValue)> {
    Some((HeaderName::from_static("x-streamguard-id"), exchange.id().try_into().ok()?))
}

/// Masks the status's message, and drops any other header in which a rule matches.
pub(in crate::session::http2) fn mask_metadata(headers: &mut HeaderMap, profiles: &[Arc<Profile>]) {
    if profiles.iter().all(|profile| profile.is_monitored) {
        return;
    }
    let is_changed = |text: &[u8]| profiles.iter().any(|profile| profile.would_change(text));
    let is_hidden = |(name, value): &(&HeaderName, &HeaderValue)| match name.as_str() {
        "content-type" | "grpc-status" | "grpc-message" | "grpc-encoding" => false,
        "grpc-status-details-bin" if seeks_entities(profiles) => true,
        name if name.ends_with("-bin") => {
            let mut values = value.as_bytes().split(|&byte| byte == b',');
            values.any(|value| decode_base64(value.trim_ascii()).is_none_or(|it| is_changed(&it)))
        }
        _ => is_changed(value.as_bytes()),
    };
    let hidden = Vec::from_iter(headers.iter().filter(is_hidden).map(|(name, _)| name.clone()));
    for name in hidden {
        headers.remove(name);
    }
    if let Entry::Occupied(mut entry) = headers.entry(MESSAGE) {
        let sent = entry.get().clone();
        let text = Cow::from(percent_decode(sent.as_bytes()));
        let masked = mask(&text, profiles);
        entry.insert(encode(&masked).filter(|_| masked != *text).unwrap_or(sent));
    }
}

/// Masks an error that no exchange reads. Only an exchange can ask the model for names, so under
/// such a rule none of it is left.
pub(super) fn mask(text: &[u8], profiles: &[Arc<Profile>]) -> Vec<u8> {
    let mut enforced = profiles.iter().filter(|profile| !profile.is_monitored);
    let masked = enforced.try_fold(text.to_vec(), |text, profile| profile.mask(&text));
    let is_unread = seeks_entities(profiles) && !text.is_empty();
    masked.filter(|_| !is_unread).unwrap_or_else(|| b"[REDACTED]".to_vec())
}

pub(super) fn is_ok(trailers: &HeaderMap) -> bool {
    trailers.get(STATUS).is_some_and(|code| code == "0")
}

fn seeks_entities(profiles: &[Arc<Profile>]) -> bool {
    profiles.iter().any(|profile| profile.replies.seeks_entities() && !profile.is_monitored)
}

/// Clients repeat a call that is `UNAVAILABLE`, so only what may pass at a second try gets that.
fn code_of(stop: &Stop) -> u16 {
    const INVALID_ARGUMENT: u16 = 3;
    const DEADLINE_EXCEEDED: u16 = 4;
    const PERMISSION_DENIED: u16 = 7;
    const RESOURCE_EXHAUSTED: u16 = 8;
    const FAILED_PRECONDITION: u16 = 9;
    const UNIMPLEMENTED: u16 = 12;
    const INTERNAL: u16 = 13;
    const UNAVAILABLE: u16 = 14;
    match (stop.status(), stop.retry()) {
        (Status(408, ..), _) => DEADLINE_EXCEEDED,
        (_, Retry::Soon | Retry::ByStatus) => UNAVAILABLE,
        (Status(400, ..), _) => INVALID_ARGUMENT,
        (Status(403, ..) | Status(422, _, "content_filter"), _) => PERMISSION_DENIED,
        (Status(413 | 431, ..), _) => RESOURCE_EXHAUSTED,
        (Status(422, ..), _) => FAILED_PRECONDITION,
        (Status(405 | 415 | 501, ..), _) => UNIMPLEMENTED,
        _ => INTERNAL,
    }
}

fn encode(message: &[u8]) -> Option<HeaderValue> {
    const ESCAPED: &AsciiSet = &CONTROLS.add(b'%');
    percent_encode(message.trim_ascii(), ESCAPED).to_string().try_into().ok()
}

const STATUS: HeaderName = HeaderName::from_static("grpc-status");
const MESSAGE: HeaderName = HeaderName::from_static("grpc-message");
