//! Replays what real servers have sent. `cargo xtask servers --record` makes the recordings.

use guard_tests::memory::{Link, policy};
use guard_tests::oracle::Readings;
use guard_tests::recording::{CARD, Outcome, Recording};
use guard_tests::{CHECK_OFF, http};

/// This policy holds the card's first digits back, and then lets them go.
const NEAR_MISS: &str = "defaults = false\n[[rule]]\nliterals = '4111 1111 2'\n";
const ABORT_CARDS: &str = "[[rule]]\ndetect = 'card'\naction = 'abort'";
const HOLDING: &str = "release.contract = 'window'\ntools.validate = true\n";

#[test]
fn vllm() {
    replay("vllm");
}

#[test]
fn sglang() {
    replay("sglang");
}

#[test]
fn triton() {
    replay("triton");
}

fn replay(server: &str) {
    let Recording { vocabulary, exchanges } = Recording::load(server).unwrap();
    assert!(exchanges.len() >= 8, "{}", exchanges.len());
    for exchange in exchanges {
        let name = &exchange.name;
        let request = exchange.request();
        let wire = exchange.reply();
        let received = |source: &str, step: usize| {
            let mut link = Link::asked(&policy(source), &request);
            if !link.at_server.is_empty() {
                link.server_trickles(&wire, step);
            }
            link.reply()
        };
        let leaks = |reply: &http::Message| Readings::of(reply).find(CARD, &vocabulary).len();
        assert!(leaks(&received(CHECK_OFF, usize::MAX)) > 0, "{name}");
        let masked = received("", usize::MAX);
        assert_eq!(exchange.outcome.fault(&masked, &vocabulary), None, "{name}");
        let held = received(HOLDING, 97);
        assert_eq!(exchange.outcome.fault(&held, &vocabulary), None, "{name}");
        assert!(Readings::of(&held).is_same_but_for_token_echoes(&Readings::of(&masked)), "{name}");
        // One byte at a time is every cut at once.
        for step in [1, 2, 3, 7, 64, 1000] {
            assert!(received("", step).body == masked.body, "{name} in pieces of {step}");
        }
        if exchange.outcome == Outcome::Masked {
            assert_eq!(leaks(&received(ABORT_CARDS, 1)), 0, "{name}");
        }
        if exchange.outcome != Outcome::Refused {
            assert!(received(NEAR_MISS, 1).body == exchange.direct().body, "{name}");
        }
    }
}
