//! The quick set of schedules. `cargo xtask simulate` runs a million.

use guard_tests::memory::{Link, host, policy};
use guard_tests::{CANARY, MASK_CANARY, chat, http};
use serde_json::json;

/// Each must occur in several of the schedules that pass, or the simulation has stopped testing it.
const CASES: &[&str] = &[
    "schedule: Calm",
    "schedule: Rough",
    "schedule: ReloadAtEveryEvent",
    "schedule: Sweep",
    "reload: Unrelated",
    "reload: NewRule",
    "reload: NewTools",
    "reload: Mode",
    "contract: stream",
    "contract: window",
    "contract: sentence",
    "contract: buffer",
    "flows: ModelSaid",
    "flows: OutputRail",
    "flows: tool rail",
    "enforce: completed",
    "enforce: partially_delivered",
    "enforce: withheld",
    "enforce: unresolved",
    "monitor: completed",
    "monitor: partially_delivered",
    "monitor: withheld",
    "monitor: unresolved",
    "operator: Approve",
    "operator: Deny",
    "operator: Silence",
    "ended by: input rail",
    "ended by: abort rule",
    "ended by: check",
    "ended by: flow on the answer",
    "ended by: refused call",
    "ended by: unapproved call",
    "finished: Chat",
    "finished: Logprobs",
    "finished: Ollama",
    "finished: Messages",
    "finished: Document",
    "finished: Realtime",
    "finished: a later request",
    "finished: a pipelined request",
    "finished: a later turn on a WebSocket",
    "finished: a request after a monitored one",
    "finished: masked arguments",
    "finished: a secret of the new rule",
    "finished: after 30 reloads or more",
    "finished: in an upgrade",
    "finished: in HTTP/2",
    "finished: in HTTP/2 and an upgrade",
    "finished: beside a stream that was stopped",
    "finished with a call: Chat",
    "finished with a call: Messages",
    "finished with a call: Document",
    "finished with a call: Realtime",
];

#[test]
fn the_promises_hold_after_every_step() {
    let report = guard_tests::simulation::run(0..1500);
    assert!(report.has_passed(), "{report}");
    for case in CASES {
        assert!(report.count(case) >= 3, "too few schedules have {case:?}:\n{report}");
    }
}

/// Each has a case that is too rare for the quick set.
#[test]
fn the_promises_hold_in_rare_schedules() {
    let reload_within_an_escape = [1797, 7874];
    let full_socket_in_http2 = [3135, 7759];
    let reload_while_logprobs_wait = [10217];
    let reload_before_the_end_of_a_turn = [12685, 18980];
    let seeds = [
        &reload_within_an_escape[..],
        &full_socket_in_http2,
        &reload_while_logprobs_wait,
        &reload_before_the_end_of_a_turn,
    ];
    for seed in seeds.concat() {
        let report = guard_tests::simulation::run(seed..seed + 1);
        assert!(report.has_passed(), "{report}");
    }
}

/// The simulation finds this too seldom for the quick set.
#[test]
fn after_a_reload_no_text_waits_for_logprobs_that_a_mask_has_stripped() {
    let event = |token: &str| {
        let logprobs = json!({"content": [{"token": token, "logprob": -0.5}]});
        chat::chunk(json!({"index": 0, "delta": {"content": token}, "logprobs": logprobs}))
    };
    for size in 1..12 {
        for indent in 0..size {
            let start = format!("{} DEMO_CAN on", " ".repeat(indent));
            let host = host(MASK_CANARY);
            let mut link = Link::begun(&host, "text/event-stream");
            link.server_sends(http::chunk(event("So")));
            host.reload(policy(&format!("{MASK_CANARY}# A comment.")));
            for token in chat::pieces(&format!("{start} {CANARY} it is, "), size) {
                link.server_sends(http::chunk(event(&token)));
            }
            assert_eq!(link.reply().content(), format!("So{start} [REDACTED] it is, "));
        }
    }
}
