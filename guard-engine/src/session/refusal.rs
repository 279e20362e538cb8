//! The guard's own replies: its errors, and what a flow says in the model's place.

use serde_json::json;

use super::ID_HEADER;
use super::context::Context;
use super::delivery::{Ending, end_head};
use super::summary::Summary;
use crate::error::{Status, Stop};
use crate::wire::body::BodyLength;
use crate::wire::frames::Framing;

/// Gives the status that it has written.
pub(super) fn write(
    context: &Context,
    request: &Summary,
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
    write_error(request, status, &message, out)
}

/// The server's error keeps its status, by which clients decide whether to try again.
pub(super) fn reword(
    request: &Summary,
    code: u16,
    message: &str,
    out: &mut Vec<u8>,
) -> (u16, Ending) {
    write_error(request, Status(code, "Error", "server_error"), message, out)
}

fn write_error(
    request: &Summary,
    Status(code, reason, name): Status,
    message: &str,
    out: &mut Vec<u8>,
) -> (u16, Ending) {
    // Ollama's clients want a string; OpenAI's and Anthropic's both read the object.
    let body = match request.path.starts_with("/api/") {
        true => json!({"error": message}),
        false => {
            json!({"type": "error", "error": {"message": message, "type": name, "code": name}})
        }
    };
    let body = body.to_string();
    let head = format!(
        "HTTP/1.1 {code} {reason}\r\nContent-Type: application/json\r\nContent-Length: {}\r\n\
         {ID_HEADER}: {}\r\nConnection: close\r\n\r\n",
        body.len(),
        request.id()
    );
    out.extend_from_slice(head.as_bytes());
    if request.method != "HEAD" {
        out.extend_from_slice(body.as_bytes());
    }
    (code, Ending::Close)
}

/// On a route whose dialect is not known, the words are the message of an error instead.
fn speak(
    context: &Context,
    request: &Summary,
    text: Option<&str>,
    out: &mut Vec<u8>,
) -> Option<Ending> {
    let (voice, id) = (request.voice.as_ref().filter(|_| request.method == "POST")?, request.id());
    let time = context.host.date(request.began).and_then(|time| time.try_into().ok());
    let events = voice.say(text?, &id, time.unwrap_or_default());
    let body: String = events.iter().map(|event| event.framed(voice.framing())).collect();
    let kind = match voice.framing() {
        Some(Framing::Sse) => "text/event-stream",
        Some(_) => "application/x-ndjson",
        None => "application/json",
    };
    out.extend_from_slice(
        format!("HTTP/1.1 200 OK\r\nContent-Type: {kind}\r\n{ID_HEADER}: {id}\r\n").as_bytes(),
    );
    end_head(request, Some(BodyLength::Exactly(body.len() as u64)), out);
    out.extend_from_slice(body.as_bytes());
    // The answers to pipelined requests would pile up unread.
    Some(if request.keeps_alive && out.len() < super::HIGH_WATER {
        Ending::KeepAlive
    } else {
        Ending::Close
    })
}
