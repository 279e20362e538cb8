//! The guard's own replies: its errors, and what a flow says in the model's place.

use super::ID_HEADER;
use super::context::Context;
use super::delivery::{Ending, end_head};
use super::summary::RequestInfo;
use crate::error::{Retry, Status, Stop};
use crate::wire::body::BodyLength;
use crate::wire::frames::Framing;
use crate::wire::http;

/// Gives the status that it has written.
pub(super) fn write(
    context: &Context,
    request: &RequestInfo,
    stop: &Stop,
    out: &mut Vec<u8>,
) -> (u16, Ending) {
    let (status, message) = match stop {
        Stop::Interrupted(interrupt)
            if let Some(ending) = speak(context, request, interrupt.speech(), out) =>
        {
            return (200, ending);
        }
        Stop::Interrupted(interrupt) => (interrupt.status(), interrupt.message(&context.policy)),
        Stop::Refused(fault) => (fault.status(), fault.message(&context.policy)),
    };
    write_error(context, request, (status, stop.retry()), &message, out)
}

/// The server's error keeps its status, by which clients decide whether to try again.
pub(super) fn reword(
    context: &Context,
    request: &RequestInfo,
    code: u16,
    message: &str,
    out: &mut Vec<u8>,
) -> (u16, Ending) {
    let status = Status(code, "Error", "server_error");
    write_error(context, request, (status, Retry::ByStatus), message, out)
}

fn write_error(
    context: &Context,
    request: &RequestInfo,
    (Status(code, reason, name), retry): (Status, Retry),
    message: &str,
    out: &mut Vec<u8>,
) -> (u16, Ending) {
    let body = (request.prompt.dialect.error_body)(name, message).to_string();
    begin_head(context, request, (code, reason), "application/json", out);
    match retry {
        // The SDKs of OpenAI and Anthropic would otherwise repeat a 5xx twice.
        Retry::Never => http::write_header("X-Should-Retry", "false", out),
        Retry::Soon => http::write_header("Retry-After", "1", out),
        Retry::ByStatus => {}
    }
    http::write_body_length(BodyLength::Exactly(body.len() as u64), out);
    out.extend_from_slice(b"Connection: close\r\n\r\n");
    if request.method != "HEAD" {
        out.extend_from_slice(body.as_bytes());
    }
    (code, Ending::Close)
}

/// On a route whose dialect is not known, the words are the message of an error instead.
fn speak(
    context: &Context,
    request: &RequestInfo,
    text: Option<&str>,
    out: &mut Vec<u8>,
) -> Option<Ending> {
    let reply = request.synthetic.as_ref().filter(|_| request.method == "POST")?;
    let (framing, events) = reply.render(request.prompt.dialect, text?)?;
    let body: String = events.iter().map(|event| event.framed(framing)).collect();
    let content_type = match framing {
        Some(Framing::Sse) => "text/event-stream",
        Some(_) => "application/x-ndjson",
        None => "application/json",
    };
    begin_head(context, request, (200, "OK"), content_type, out);
    end_head(request, Some(BodyLength::Exactly(body.len() as u64)), out);
    out.extend_from_slice(body.as_bytes());
    // The answers to pipelined requests would pile up unread.
    Some(if request.keeps_alive && out.len() < super::HIGH_WATER {
        Ending::KeepAlive
    } else {
        Ending::Close
    })
}

fn begin_head(
    context: &Context,
    request: &RequestInfo,
    (code, reason): (u16, &str),
    content_type: &str,
    out: &mut Vec<u8>,
) {
    out.extend_from_slice(format!("HTTP/1.1 {code} {reason}\r\n").as_bytes());
    http::write_header("Content-Type", content_type, out);
    http::write_header(ID_HEADER, request.id(), out);
    if let Some(origin) = &request.origin {
        context.host.cors.write(request.caller.port, origin, out);
    }
}
