//! Flows are refused with their file's name, or run; and a turn is the same with a cold cache.

use guard_engine::{Policy, Rehearsal};

/// The input is a file of flows, and then the user's messages, each after `\n> `.
pub fn colang(data: &[u8]) {
    let Ok(text) = str::from_utf8(data) else { return };
    let (source, messages) = text.split_once("\n> ").unwrap_or((text, "hi"));
    let read = |_: &str| Ok(format!("import core\n{source}\n").into_bytes());
    let policy = match Policy::parse("defaults = false\nflows.files = 'rails.co'", read) {
        Ok(policy) => policy,
        Err(error) => return assert!(error.to_string().contains("rails.co")),
    };
    policy.warnings();
    let rehearsal = || Rehearsal::new(&policy, serde_json::Map::new()).unwrap();
    let messages: Vec<_> = messages.split("\n> ").take(4).collect();
    let (last, earlier) = messages.split_last().unwrap();
    let mut warm = rehearsal();
    let mut cold = rehearsal();
    for message in earlier {
        warm.user(message, None, false);
        cold.recall(message, None);
    }
    assert_eq!(warm.user(last, None, false), cold.user(last, None, false));
    warm.call("tool", serde_json::json!({"text": last}));
    warm.reply(last);
}
