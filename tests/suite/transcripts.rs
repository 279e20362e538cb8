//! Transcripts of speech, whose segments and words repeat their text.

use guard_tests::memory::{policy, relay};
use guard_tests::{CHECK_OFF, http};
use serde_json::{Value, json};

fn transcript(text: &str, segments: &[&str], words: &[&str], ids: &[u32]) -> Value {
    let segment = |text| json!({"id": 3, "start": 2.5, "end": 4, "text": text, "tokens": ids});
    let word = |word| json!({"word": word, "start": 2.5, "end": 4});
    json!({
        "duration": 8, "language": "en", "text": text,
        "segments": Vec::from_iter(segments.iter().map(segment)), "words": Vec::from_iter(words.iter().map(word)),
    })
}

fn received(source: &str, sent: &Value) -> Value {
    relay(&policy(source), &http::reply(200, "application/json", sent.to_string())).json()
}

#[test]
fn what_the_text_masks_is_masked_in_segments_and_words_and_their_times_stay() {
    let source = "[[rule]]\ndetect = 'email'";
    for (sent, masked) in [
        (
            transcript(
                "It is 4111 1111 1111 1111, yes.",
                &["It is 4111 1111", " 1111 1111, yes."],
                &["It", "is", "4111", "1111", "1111", "1111", "yes"],
                &[7, 8],
            ),
            transcript(
                "It is [REDACTED], yes.",
                &["It is [REDACTED]", ", yes."],
                &["It", "is", "[REDACTED]", "", "", "", "yes"],
                &[],
            ),
        ),
        // No joining of these words makes an address.
        (
            transcript(
                "To ada@example.com now",
                &["To ada@", "example.com now"],
                &["to", "ada", "example", "com", "now"],
                &[7],
            ),
            transcript(
                "To [REDACTED] now",
                &["To [REDACTED]", " now"],
                &["to", "[REDACTED]", "", "", "now"],
                &[],
            ),
        ),
        // Nothing is known of words that differ from the text.
        (
            transcript("So 4111111111111111", &[], &["So", "four", "one"], &[]),
            transcript("So [REDACTED]", &[], &["So", "[REDACTED]", "[REDACTED]"], &[]),
        ),
        (
            transcript("", &["It is 4111 1111", "1111 1111"], &[], &[7]),
            transcript("", &["It is [REDACTED]", ""], &[], &[]),
        ),
    ] {
        assert_eq!(received(source, &sent), masked);
        assert_eq!(received(CHECK_OFF, &sent), sent);
    }
    let clean = transcript("It is 4111, yes.", &["It is 4111,", " yes."], &["It", "was"], &[7]);
    assert_eq!(received(source, &clean), clean);
}

#[test]
fn streamed_segments_are_one_text() {
    let events = |texts: [&str; 2]| {
        let segment = |text| json!({"type": "transcript.text.segment", "id": "s", "start": 2.5, "text": text});
        texts
            .map(segment)
            .into_iter()
            .chain([json!({"type": "transcript.text.done"})])
            .collect::<Vec<_>>()
    };
    let sent = events(["It is 4111 1111", "1111 1111, yes."]);
    let received =
        |source| relay(&policy(source), &http::sse(sent.iter().map(http::event))).events();
    assert_eq!(received(""), events(["It is [REDACTED]", ", yes."]));
    assert_eq!(received(CHECK_OFF), sent);
}
