//! Runs the whole engine on any request and reply. It must not panic, or let the canary out in a
//! text.

use std::sync::{Arc, LazyLock};
use std::task::Waker;
use std::time::Instant;

use guard_engine::{Host, Origin, Policy, ServerEnd, Session};

use crate::cut;

/// The input is the client's bytes, `\n<<\n`, and the server's. The first byte also picks the
/// policy.
pub fn session(data: &[u8]) {
    let (step, input) = cut(data);
    let now = Instant::now();
    let Some((client, server)) = halves(input) else { return };
    let origin = Origin { client: [192, 0, 2, 7].into(), port: 8000 };
    let mut session =
        Session::new(Arc::new(Host::new(policy(data))), origin, Waker::noop().clone(), now);
    for piece in client.chunks(step) {
        session.handle_client(piece, now);
    }
    for piece in server.chunks(step) {
        session.handle_server(piece, now);
    }
    session.handle_server_end(ServerEnd::Closed, now);
    let mut received = Vec::new();
    session.poll_client(&mut received, now);
    check_records(session, now);

    let received = String::from_utf8_lossy(&received);
    let Some((head, body)) = received.split_once("\r\n\r\n") else { return };
    // Media and pages pass unread, and so do the heads of further replies.
    if head.contains("Content-Type: text/event-stream")
        && head.to_ascii_lowercase().matches("content-type").count() == 1
    {
        let events = body.split("HTTP/1.1 ").next().unwrap_or_default().lines();
        let texts = events.filter_map(|line| {
            let event: serde_json::Value =
                serde_json::from_str(line.strip_prefix("data: ")?).ok()?;
            Some(event.pointer("/choices/0/delta/content")?.as_str()?.contains(CANARY))
        });
        assert!(!Vec::from_iter(texts).contains(&true), "{received}");
    }
}

pub(crate) fn halves(input: &[u8]) -> Option<(&[u8], &[u8])> {
    let middle = memchr::memmem::find(input, b"\n<<\n")?;
    Some((&input[..middle], &input[middle + 4..]))
}

pub(crate) fn policy(data: &[u8]) -> Arc<Policy> {
    POLICIES[usize::from(data[0] >> 6)].clone()
}

/// Ends the session.
pub(crate) fn check_records(mut session: Session, now: Instant) {
    session.handle_client_end(now);
    while let Some(record) = session.poll_record() {
        let text = serde_json::to_string(&record).unwrap() + &record.to_string();
        assert!(!text.contains(CANARY) && !record.to_string().contains(char::is_control));
    }
}

pub(crate) const CANARY: &str = "A CANARY";

static POLICIES: LazyLock<[Arc<Policy>; 4]> = LazyLock::new(|| {
    [
        "unknown_streams = 'scan'",
        "release = { contract = 'window', enforce_json = true }\ntools.validate = true",
        "release.contract = 'sentence'\nurls.allow = ['example.com']",
        "[[rule]]\ndetect = ['email', 'system_prompt']\nreplacement = '{last4}'",
    ]
    .map(|settings| {
        let rule = format!("[[rule]]\nliterals = '{CANARY}'\non = ['request', 'response']");
        Arc::new(Policy::parse(&format!("{settings}\n{rule}"), |_| unreachable!()).unwrap())
    })
});
