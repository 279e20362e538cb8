//! The tool calls that a reply goes on without.

use serde_json::Value;

use crate::dialect::{CallFilter, Event, Unwanted, is_label};
use crate::error::{Interrupt, RefusedCall};
use crate::schema::Mismatch;
use crate::wire::frames::Framing;
use crate::wire::{sse, value};

#[derive(Default)]
pub(super) struct DroppedCalls {
    /// The Responses API sends each call three times, and it is here once.
    pub(super) calls: Vec<RefusedCall>,
    /// A call could not be taken out, which has ended the reply.
    pub(super) has_failed: bool,
    added: usize,
    filter: CallFilter,
}

impl DroppedCalls {
    pub(super) fn add(&mut self, call: RefusedCall) -> Result<(), Interrupt> {
        self.added += 1;
        if self.added > MAX_DROPPED {
            self.has_failed = true;
            return Err(Interrupt::Call(Box::new(call)));
        }
        self.filter.add(Unwanted {
            id: call.id.clone(),
            tool: call.tool.clone(),
            first_event: call.since,
            note: note(&call),
        });
        if call.id.is_empty() || self.calls.iter().all(|known| known.id != call.id) {
            self.calls.push(call);
        }
        Ok(())
    }

    /// Gives what leaves in the place of an event or, without a framing, of a document.
    #[cold]
    pub(super) fn filter(
        &mut self,
        number: u64,
        bytes: &[u8],
        framing: Option<Framing>,
        has_other_calls: bool,
    ) -> Result<Vec<u8>, Interrupt> {
        self.filter.has_other_calls = has_other_calls;
        let parsed = parse(bytes, framing);
        let kept = parsed.clone().and_then(|event| self.filter.apply(number, event));
        match (kept, self.calls.last()) {
            (Some(kept), _) if kept == parsed.as_slice() => Ok(bytes.to_vec()),
            (Some(kept), _) => {
                let framed = kept.into_iter().map(|event| Event::typed(event).framed(framing));
                Ok(String::from_iter(framed).into())
            }
            (None, call) => {
                self.has_failed = true;
                Err(call
                    .map_or(Interrupt::Rule(None), |call| Interrupt::Call(Box::new(call.clone()))))
            }
        }
    }
}

/// Gives null for an event that has no JSON, and `None` for one that clients may read differently.
fn parse(bytes: &[u8], framing: Option<Framing>) -> Option<Value> {
    let data = |line| if let sse::Line::Data(value) = line { Some(&bytes[value]) } else { None };
    let json = match framing {
        Some(Framing::Message) => return None,
        Some(Framing::Sse) => Vec::from_iter(sse::lines(bytes, true).filter_map(data)).join(&b'\n'),
        Some(Framing::Lines) | None => bytes.to_vec(),
    };
    if matches!(json.trim_ascii(), b"" | b"[DONE]") {
        return Some(Value::Null);
    }
    value::parse(&json).ok().filter(|parsed| !parsed.repeats_a_key).map(|parsed| parsed.value)
}

/// The model reads this in its next turn, so it says what to do differently.
fn note(RefusedCall { breach, mismatch, tool, .. }: &RefusedCall) -> String {
    let tool = if is_label(tool.as_bytes()) && !tool.is_empty() { tool } else { "a tool" };
    let place = match mismatch {
        Mismatch { path: Some(path), keyword: Some(keyword) } if !path.is_empty() => {
            format!(" ({keyword} at {path})")
        }
        _ => String::new(),
    };
    format!("[streamguard dropped a call to {tool}: {breach}{place}]\n")
}

/// One more ends the reply. A call counts as often as its dialect sends it.
const MAX_DROPPED: usize = 256;
