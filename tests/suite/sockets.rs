//! WebSocket sessions.

use guard_engine::ServerEnd;
use guard_tests::guard::{Guard, on_both_drivers};
use guard_tests::memory::{Link, host, policy};
use guard_tests::upstream::Upstream;
use guard_tests::websocket::{self, CLOSE, PING, TEXT, frame, frames, masked_frame, texts};
use guard_tests::{ABORT_CANARY, CANARY, CHECK_OFF, MASK_CANARY, python};
use serde_json::json;

fn open(source: &str) -> Link {
    let mut link = Link::asked(&policy(source), websocket::REQUEST.as_bytes());
    link.server_sends(websocket::accept(""));
    link
}

fn delta(text: &str) -> String {
    json!({"type": "response.output_text.delta", "event_id": "e", "item_id": "m", "delta": text})
        .to_string()
}

#[test]
fn a_real_client_gets_clean_masked_and_aborted_replies() {
    let server = Upstream::start(|request, peer| {
        assert_eq!(request.header("sec-websocket-extensions"), None);
        peer.send(websocket::accept(request.header("sec-websocket-key").unwrap()));
        let event = |kind, status| json!({"type": kind, "event_id": "e", "response": {"id": "r", "status": status}});
        let mut events = vec![event("response.created", "in_progress").to_string()];
        events.extend(["say ", "DEMO_CAN", "ARY_7Q9", " now"].map(delta));
        events.push(event("response.done", "completed").to_string());
        peer.read(guard_tests::PATIENCE);
        let wire: Vec<u8> = events.iter().flat_map(|event| websocket::fragmented(event)).collect();
        peer.send([wire, frame(CLOSE, 1000_u16.to_be_bytes())].concat());
        while peer.end.is_none() && !peer.received.contains(&CLOSE) {
            peer.read(guard_tests::PATIENCE);
        }
        let _ = peer.stream.shutdown(std::net::Shutdown::Both);
    });
    on_both_drivers(|driver| {
        for (source, text, ending) in [
            ("", "say DEMO_CANARY_7Q9 now", "completed"),
            (MASK_CANARY, "say [REDACTED] now", "completed"),
            (ABORT_CANARY, "say ", "incomplete"),
        ] {
            let guard = Guard::proxy(driver, source, server.address);
            let url = format!("ws://{}", guard.address());
            let Some(mut client) = python::client(&url, "hello", &["realtime"]) else { return };
            let [reply] = python::replies(&mut client);
            assert_eq!((reply.text.as_str(), reply.ending.as_str()), (text, ending));
        }
    });
}

#[test]
fn a_ping_overtakes_held_text_and_a_close_reason_is_scanned() {
    let mut link = open(MASK_CANARY);
    link.server_sends([frame(TEXT, delta("DEMO_")), frame(PING, "p")].concat());
    assert_eq!(frames(&link.at_client), [(PING, b"p".to_vec())]);

    let close = frame(CLOSE, [&[3, 243], CANARY.as_bytes()].concat());
    assert_eq!(frames(&open(MASK_CANARY).server_sends(&close).at_client), [(CLOSE, vec![3, 243])]);
    assert!(open(CHECK_OFF).server_sends(&close).at_client.ends_with(CANARY.as_bytes()));
}

#[test]
fn when_the_server_dies_the_held_tail_is_dropped() {
    let mut link = open(MASK_CANARY);
    link.server_sends(frame(TEXT, delta("DEMO_"))).server_ends(ServerEnd::Closed);
    assert!(!texts(&link.at_client).concat().contains("DEMO"));
    assert_eq!(frames(&link.at_client).pop(), Some((CLOSE, 1011_u16.to_be_bytes().into())));
}

#[test]
fn a_clients_message_is_masked_or_refused_alone() {
    let message = |text| masked_frame(TEXT, json!({"item": {"text": text}}).to_string());
    let messages = [message(CANARY), message("fine")].concat();
    let at_server = |link: &Link| texts(&link.at_server).concat();
    assert!(at_server(open(CHECK_OFF).client_sends(&messages)).contains(CANARY));
    let masked = at_server(open(&format!("{MASK_CANARY}on = 'request'")).client_sends(&messages));
    assert_eq!(masked, r#"{"item":{"text":"[REDACTED]"}}{"item":{"text":"fine"}}"#);

    let mut link = open(&format!("{ABORT_CANARY}on = 'request'"));
    assert_eq!(at_server(link.client_sends(&messages)), r#"{"item":{"text":"fine"}}"#);
    assert!(texts(&link.at_client)[0].contains("content policy"));
    assert!(link.log.contains("aborted the request"), "{}", link.log);
}

#[test]
fn limits_are_for_one_message() {
    let limits = "[limits]\nrequest_bytes = 200\nresponse_bytes = 200";
    let mut link = open(limits);
    for _ in 0..100 {
        link.client_sends(masked_frame(TEXT, "{}")).server_sends(frame(TEXT, delta("word, ")));
    }
    assert_eq!((texts(&link.at_server).len(), texts(&link.at_client).len()), (100, 100));
    link.client_sends(masked_frame(TEXT, [b' '; 201]));
    assert_eq!(frames(&link.at_client).pop(), Some((CLOSE, 1009_u16.to_be_bytes().into())));

    let mut link = open(limits);
    link.server_sends(frame(TEXT, delta(&"a".repeat(200))));
    assert!(link.log.contains("limit of 200 bytes (limits.response_bytes)"), "{}", link.log);
}

#[test]
fn a_compressed_frame_is_not_passed_on() {
    let mut link = open("");
    link.server_sends(frame(TEXT | 0x40, delta("hello")));
    assert!(!texts(&link.at_client).concat().contains("hello") && link.log.contains("malformed"));
}

#[test]
fn a_relaxed_policy_applies_between_replies_and_never_within_one() {
    let event = |kind: &str| json!({"type": kind}).to_string();
    let created = event("response.created");
    let done = event("response.done");
    for (before, is_masked) in [
        (vec![event("session.created")], false),
        (vec![created.clone(), delta("Well. "), done], false),
        (vec![created], true),
        (vec![delta("Well. ")], true),
        (vec![delta("DEMO_")], true),
    ] {
        for contract in ["stream", "sentence"] {
            let source = format!("release.contract = '{contract}'\n{MASK_CANARY}");
            let host = host(&source);
            let mut link = Link::to(&host);
            link.client_sends(websocket::REQUEST).server_sends(websocket::accept(""));
            for event in before.iter() {
                link.server_sends(frame(TEXT, event));
            }
            host.reload(policy(CHECK_OFF));
            link.wake().server_sends(frame(TEXT, delta(&format!(" {CANARY}. "))));
            let received = texts(&link.at_client).concat();
            assert_eq!(received.contains(CANARY), !is_masked, "{contract} {before:?}");
            assert_eq!(received.contains("REDACTED"), is_masked, "{contract} {before:?}");
        }
    }
}

#[test]
fn audio_goes_silent_after_a_mask_and_text_cannot_pass_for_it() {
    let audio = |data: &str| {
        json!({"type": "response.output_audio.delta", "delta": data, "a": 1}).to_string()
    };
    let sound = "AAAA".repeat(100);
    let mut link = open(MASK_CANARY);
    for event in [audio(&sound), audio(&format!("Say {CANARY}")), audio(&sound)] {
        link.server_sends(frame(TEXT, event));
    }
    assert_eq!(texts(&link.at_client), [&*sound, "Say [REDACTED]", ""].map(audio));
}
