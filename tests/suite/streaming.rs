//! What arrives at a real socket, and when.

use std::net::Shutdown;
use std::sync::{Arc, Barrier};
use std::thread::sleep;
use std::time::{Duration, Instant};

use guard_tests::client::{End, Peer};
use guard_tests::guard::{Guard, on_both_drivers};
use guard_tests::http::{self, Message, SSE_HEAD, chunk};
use guard_tests::upstream::Upstream;
use guard_tests::{ABORT_CANARY, CANARY, CHECK_OFF, MASK_CANARY, chat, eventually, fake};

/// Sends `before`, pauses until the client has looked, and sends `after`. Returns what the client
/// had during the pause, and in the end.
fn with_pause(
    driver: &str,
    policy: &str,
    cuts: Vec<(Vec<u8>, Vec<u8>)>,
) -> Vec<(Message, Message)> {
    let looked = Arc::new(Barrier::new(2));
    let count = cuts.len();
    let resume = looked.clone();
    let upstream = Upstream::start(move |request, peer| {
        let (before, after) = &cuts[request.text().parse::<usize>().unwrap()];
        peer.send([SSE_HEAD.as_bytes(), &chunk(chat::token("Code: ")), &chunk(before)].concat());
        resume.wait();
        let rest = chat::stream([" ends"]).concat();
        let _reset_on_abort = peer.try_send([chunk(after), chunk(rest), chunk("")].concat());
    });
    let guard = Guard::proxy(driver, policy, upstream.address);
    let run = |cut: usize| {
        let mut client = Peer::connect(guard.address());
        client.send(http::post("/v1/chat/completions", cut.to_string()));
        client.until(|reply| reply.content().starts_with("Code: "));
        while client.read(Duration::from_millis(50)) {}
        let during = Message::parse(&client.received).unwrap();
        looked.wait();
        (during, client.message().unwrap())
    };
    (0..count).map(run).collect()
}

fn token_cuts(text: &str) -> Vec<(Vec<u8>, Vec<u8>)> {
    (1..text.len())
        .map(|cut| (chat::token(&text[..cut]).into(), chat::token(&text[cut..]).into()))
        .collect()
}

#[test]
fn no_fragment_of_the_canary_arrives_at_any_of_its_14_cuts() {
    on_both_drivers(|driver| {
        for (policy, expected) in [(MASK_CANARY, "Code: [REDACTED] ends"), (ABORT_CANARY, "Code: ")]
        {
            let replies = with_pause(driver, policy, token_cuts(CANARY));
            assert_eq!(replies.len(), 14);
            for (during, after) in replies {
                assert_eq!(during.text(), chat::token("Code: "));
                assert_eq!(after.content(), expected);
                assert!(after.is_complete);
            }
        }
        for (_, clean) in with_pause(driver, MASK_CANARY, token_cuts("DEMO_CANARY_7Q8")) {
            assert_eq!(clean.content(), "Code: DEMO_CANARY_7Q8 ends");
        }
        for (cut, (during, _)) in
            with_pause(driver, CHECK_OFF, token_cuts(CANARY)).iter().enumerate()
        {
            assert_eq!(during.content(), format!("Code: {}", &CANARY[..=cut]));
        }
    });
}

#[test]
fn no_fragment_of_a_euro_sign_arrives_at_either_cut() {
    let event = chat::token("€").into_bytes();
    let at = event.iter().position(|&byte| byte == 0xe2).unwrap();
    let whole_event = |bytes: &[u8]| [&event[..at], bytes, &event[at + 3..]].concat();
    let mut cuts = Vec::new();
    for cut in at + 1..at + 3 {
        cuts.push((event[..cut].to_vec(), event[cut..].to_vec()));
        cuts.push((whole_event(&event[at..cut]), whole_event(&event[cut..at + 3])));
    }
    on_both_drivers(|driver| {
        for (during, after) in with_pause(driver, "[[rule]]\nliterals = ['€']", cuts.clone()) {
            assert_eq!(during.text(), chat::token("Code: "));
            assert_eq!(after.content(), "Code: [REDACTED] ends");
        }
        for policy in ["[[rule]]\nliterals = ['£']", CHECK_OFF] {
            for ((_, after), (first, second)) in
                with_pause(driver, policy, cuts.clone()).iter().zip(&cuts)
            {
                assert!(
                    after.body[chat::token("Code: ").len()..]
                        .starts_with(&[&first[..], second].concat())
                );
            }
        }
    });
}

#[test]
fn tokens_sent_a_second_apart_arrive_a_second_apart() {
    on_both_drivers(|driver| {
        let upstream = Upstream::start(|_, peer| {
            peer.send(SSE_HEAD);
            for text in ["one ", "two ", "three"] {
                peer.send(chunk(chat::token(text)));
                sleep(Duration::from_secs(1));
            }
            peer.send([chunk(chat::DONE), chunk("")].concat());
        });
        let guard = Guard::proxy(driver, MASK_CANARY, upstream.address);
        let mut client = Peer::connect(guard.address());
        client.send(http::chat_request());
        let mut arrivals = Vec::new();
        for text in ["one ", "one two ", "one two three"] {
            let reply = client.until(|reply| reply.content().len() >= text.len()).unwrap();
            arrivals.push(Instant::now());
            assert_eq!((reply.content().as_str(), reply.is_complete), (text, false));
        }
        for pair in arrivals.windows(2) {
            assert_eq!((pair[1] - pair[0]).as_secs_f32().round(), 1.0);
        }
    });
}

#[test]
fn a_key_of_200_characters_sent_three_at_a_time_becomes_one_mask() {
    let key =
        format!("sk-proj-{}", fake::random(&mut fastrand::Rng::with_seed(3), fake::ALNUM, 192));
    let text = format!("Use {key} now");
    on_both_drivers(|driver| {
        let upstream = Upstream::replying(http::sse(chat::stream(chat::pieces(&text, 3))));
        for (policy, expected) in [("", "Use [REDACTED] now"), (CHECK_OFF, &text)] {
            let guard = Guard::proxy(driver, policy, upstream.address);
            assert_eq!(Peer::ask(guard.address(), &http::chat_request()).content(), expected);
            assert!(!guard.stop().contains(&key[8..16]));
        }
    });
}

#[test]
fn an_abort_resets_the_server_and_ends_the_clients_stream_politely() {
    on_both_drivers(|driver| {
        let upstream = Upstream::start(|request, peer| {
            let tokens = request.text().split('|').map(chat::token).collect::<String>();
            peer.send([SSE_HEAD.as_bytes(), &chunk(tokens)].concat());
        });
        let guard = Guard::proxy(driver, ABORT_CANARY, upstream.address);

        let mut client = Peer::connect(guard.address());
        let late = client.exchange(&http::post("/v1/chat/completions", "It is |DEMO_CAN|ARY_7Q9"));
        assert_eq!(
            (late.status(), late.content().as_str(), late.is_complete),
            (200, "It is ", true)
        );
        assert_eq!(late.finish_reasons(0), ["content_filter"]);
        assert_eq!(late.data().last().unwrap(), "[DONE]");
        assert_eq!(late.events()[1]["id"], "chatcmpl-1");

        let early = client.exchange(&http::post("/v1/chat/completions", "DEMO_CAN|ARY_7Q9"));
        assert_eq!((early.status(), early.is_complete), (422, true));
        assert_eq!(early.json()["error"]["code"], "content_filter");

        eventually("the server has seen both resets", || upstream.seen().ends == [End::Reset; 2]);
        guard.wait_for_log("rule \"canary\" aborted the reply");
        assert!(![late.text(), early.text(), guard.log()].concat().contains("DEMO"));
    });
}

#[test]
fn when_the_server_dies_the_held_tail_is_dropped_and_the_client_sees_a_failure() {
    on_both_drivers(|driver| {
        let upstream = Upstream::start(|request, peer| {
            let events = [chat::token("It is "), chat::token("DEMO_CAN")].concat();
            match request.path() {
                "/chunked" => peer.send([SSE_HEAD.as_bytes(), &chunk(events)].concat()),
                "/no-last-event" => peer.send(http::sse([events])),
                _ => peer.send(format!(
                    "HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\n\r\n{events}"
                )),
            }
            peer.stream.shutdown(Shutdown::Write).unwrap();
        });
        let guard = Guard::proxy(driver, MASK_CANARY, upstream.address);
        for path in ["/chunked", "/no-last-event", "/until-close"] {
            let reply = Peer::ask(guard.address(), &http::post(path, "{}"));
            assert_eq!((reply.content().as_str(), reply.is_complete), ("It is ", false), "{path}");
            assert!(
                reply.events()[1]["error"]["message"].is_string() && !reply.text().contains("DONE")
            );
        }

        // HTTP/1.0 has no framing to leave unfinished, so only a reset can tell.
        let mut old = Peer::connect(guard.address());
        assert!(!old.exchange(b"POST /chunked HTTP/1.0\r\n\r\n").text().contains("DEMO"));
        assert_eq!(old.end, Some(End::Reset));

        let unguarded = Guard::proxy(driver, CHECK_OFF, upstream.address);
        assert_eq!(
            Peer::ask(unguarded.address(), &http::post("/chunked", "{}")).content(),
            "It is DEMO_CAN"
        );
    });
}
