//! Names places in a request for its record, such as `messages[2].content`.

use crate::wire::json::{Token, Tokenizer};

enum Step<'a> {
    Key(&'a [u8]),
    /// So many elements have begun.
    Element(usize),
}

/// Gives the path of the value at each of the sorted `offsets`, or `body` where there is no JSON.
pub(crate) fn paths_at(body: &[u8], start: usize, offsets: &[usize]) -> Vec<String> {
    let mut tokenizer = Tokenizer::default();
    tokenizer.reset(start);
    let mut steps = Vec::new();
    let mut paths = Vec::new();
    while paths.len() < offsets.len()
        && let Ok(Some(token)) = tokenizer.next(body, true)
    {
        if let Some(Step::Element(count)) = steps.last_mut() {
            *count += 1;
        }
        let end = match token {
            Token::Open(at) => {
                steps.push(if body[at] == b'[' { Step::Element(0) } else { Step::Key(b"") });
                continue;
            }
            Token::Close(_) => {
                steps.pop();
                continue;
            }
            Token::Key(key) => {
                steps.pop();
                // A key in which a rule has matched is not spelled.
                let has_match = offsets[paths.len()] < key.span.end;
                steps.push(Step::Key(if has_match { b"*" } else { &body[key.span.clone()] }));
                key.span.end
            }
            Token::String(text) => text.span.end,
            Token::Scalar(span) => span.end,
        };
        while offsets.get(paths.len()).is_some_and(|&offset| offset < end) {
            paths.push(spell(&steps));
        }
    }
    paths.resize(offsets.len(), "body".to_owned());
    paths
}

/// A client may put anything in a key, so only those that look like an API's are spelled.
fn spell(steps: &[Step<'_>]) -> String {
    let is_word =
        |key: &[u8]| key.len() <= 24 && key.iter().all(|it| matches!(it, b'a'..=b'z' | b'_'));
    let step = |step: &Step<'_>| match *step {
        Step::Key(key) if is_word(key) => format!(".{}", key.escape_ascii()),
        Step::Key(_) => ".*".to_owned(),
        Step::Element(count) => format!("[{}]", count.saturating_sub(1)),
    };
    String::from_iter(steps.iter().take(MAX_STEPS).map(step)).trim_start_matches('.').to_owned()
}

const MAX_STEPS: usize = 6;
