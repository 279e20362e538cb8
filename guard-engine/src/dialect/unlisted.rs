//! Shows what a server sends that the tables do not list.

use std::ops::Range;

use super::{DOCUMENT, Dialect, Recognition, Tensors, UNKNOWN, Walker};

/// Where the JSON of a reply has strings or numbers that no dialect lists.
///
/// The guard takes those for generated text and for token ids, so they are safe, but they may
/// wait or be emptied without need. `first_event` is the JSON of a stream's first event, which
/// tells its dialect; without it, `json` is read as a whole reply.
///
/// ```
/// let reply = br#"{"choices": [{"text": "Hi", "mood": "glad"}], "usage": {"total_tokens": 9}}"#;
/// let unlisted = guard_engine::unlisted_fields(reply, None);
/// assert_eq!(unlisted.into_iter().map(|span| &reply[span]).collect::<Vec<_>>(), [b"glad"]);
/// ```
pub fn unlisted_fields(json: &[u8], first_event: Option<&[u8]>) -> Vec<Range<usize>> {
    let table = match first_event.map(Dialect::recognise) {
        None => &*DOCUMENT,
        Some(Ok(Recognition::Known(compiled))) => &compiled.table,
        Some(_) => &UNKNOWN.table,
    };
    let mut walker = Walker::default();
    walker.lists_flags = true;
    let walked = walker.walk(table, json, true);
    if Tensors::of_reply(json, &mut walker, walked).is_err() {
        return Vec::from([Range { start: 0, end: json.len() }]);
    }
    let mut spans: Vec<Range<usize>> = Vec::new();
    for field in walker.fields.iter().filter(|field| field.meaning.is_unlisted()) {
        // A packed string is both a token echo and a text.
        spans.pop_if(|last| last.contains(&field.span.start));
        spans.push(field.span.clone());
    }
    spans
}
