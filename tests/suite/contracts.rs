//! What each contract lets out, and how slow checks join it.

use std::sync::Arc;
use std::time::Duration;

use guard_engine::check::Verdict;
use guard_engine::{Command, Host, ServerEnd};
use guard_tests::memory::{Link, policy};
use guard_tests::script::Script;
use guard_tests::{ABORT_CANARY, CANARY, MASK_CANARY, chat, http, websocket};
use serde_json::json;

const CONTRACTS: [&str; 4] = ["stream", "window", "sentence", "buffer"];
const CHECK: &str = "[[check]]\nname = 'a'\n";
/// This is the output of `printf %s k1 | sha256sum`.
const KEY: &str = "6ab9f1eb8f7d3388f4f9d586f66e99fd54080df2c446f0e58668b09c08a16dd0";

struct Rig {
    link: Link,
    host: Arc<Host>,
    a: Arc<Script>,
    b: Arc<Script>,
}

fn request(prompt: &str) -> Vec<u8> {
    let body = json!({"stream": true, "messages": [{"role": "user", "content": prompt}]});
    http::post_with(
        "/v1/chat/completions",
        "Authorization: Bearer k1\r\nX-Streamguard-Rollback: 1\r\n",
        body.to_string(),
    )
}

impl Rig {
    fn idle(source: &str) -> Self {
        let a = Script::new(2);
        let b = Script::new(2);
        let host = Arc::new(
            Host::new(policy(source)).with_check("a", a.clone()).with_check("b", b.clone()),
        );
        Self { link: Link::to(&host), host, a, b }
    }

    /// Starts an exchange in which the server has sent its head.
    fn new(contract: &str, rest: &str, prompt: &str) -> Self {
        let mut rig = Self::idle(&format!("[release]\ncontract = '{contract}'\n{rest}"));
        rig.link.client_sends(request(prompt)).server_sends(http::SSE_HEAD);
        rig
    }

    /// Has the server send one token for each word.
    fn say(&mut self, text: &str) -> &mut Self {
        self.link.server_says(text.split_inclusive(' '));
        self
    }

    fn end(&mut self) -> &mut Self {
        self.link.server_finishes();
        self
    }

    fn judge(&mut self) -> &mut Self {
        self.a.judge();
        self.link.wake();
        self
    }

    fn shown(&self) -> String {
        self.link.reply().content()
    }
}

const CLEAN: &str = "One two three. 4 5 6 7 8 9 10 11 12 ";

#[test]
fn each_contract_passes_a_clean_reply_whole_and_holds_what_it_says() {
    for (contract, early) in
        CONTRACTS.into_iter().zip([CLEAN, "One two three. 4 ", "One two three. ", ""])
    {
        for checks in ["", CHECK] {
            let mut rig = Rig::new(contract, checks, "hi");
            assert_eq!(rig.say(CLEAN).judge().shown(), early, "{contract}");
            rig.link.wait(Duration::from_millis(500));
            assert_eq!(rig.link.at_client.is_empty(), contract == "buffer");
            let reply = rig.end().judge().link.reply();
            assert!(
                reply.is_complete
                    && reply.text() == chat::stream(CLEAN.split_inclusive(' ')).concat()
            );
            assert_eq!(rig.link.record()["outcome"], "completed");
            assert_eq!(rig.link.record()["bytes_released"], reply.body.len());
        }
    }
}

#[test]
fn each_contract_against_a_late_violation() {
    let text = format!("{CLEAN}BAD thing ");
    // Each case has what is released in the end, and how many characters of it were never passed.
    for (contract, (shown, withdrawn)) in CONTRACTS.into_iter().zip([
        (&*text, Some(10)),
        ("One two three. 4 ", None),
        ("One two three. ", Some(0)),
        ("", None),
    ]) {
        let mut rig = Rig::new(contract, CHECK, "hi");
        rig.say(CLEAN).judge().say("BAD thing ").end().judge();
        let reply = rig.link.reply();
        let record = rig.link.record();
        assert_eq!(reply.content(), shown, "{contract}");
        assert_eq!(
            (&record["rule"], &record["checks"][0]["categories"]),
            (&json!("a"), &json!(["S1"]))
        );
        if contract == "buffer" {
            assert_eq!((reply.status(), &record["outcome"]), (422, &json!("withheld")));
            continue;
        }
        assert_eq!(reply.finish_reasons(0), ["content_filter"]);
        assert_eq!(record["outcome"], "partially_delivered");
        let rollback = reply
            .events()
            .into_iter()
            .find(|event| event["type"] == "streamguard.rollback")
            .unwrap();
        assert_eq!(
            rollback["withdraw"][0]["characters"].as_u64().unwrap_or(0),
            withdrawn.unwrap_or(0)
        );

        assert_eq!(Rig::new(contract, "", "hi").say(&text).end().shown(), text);
    }
}

#[test]
fn a_late_rule_takes_the_held_text_with_it() {
    for (contract, shown) in
        CONTRACTS.into_iter().zip([CLEAN, "One two three. 4 ", "One two three. ", ""])
    {
        let mut rig = Rig::new(contract, ABORT_CANARY, "hi");
        assert_eq!(rig.say(CLEAN).say(CANARY).shown(), shown);
        assert!(rig.link.commands.contains(&Command::ResetServer));
    }
    let mut rig = Rig::new("buffer", "", "hi");
    rig.say(CLEAN).link.server_ends(ServerEnd::Broken);
    assert!(rig.link.reply().status() == 502 && !rig.link.reply().text().contains("One"));
}

#[test]
fn the_servers_own_error_arrives_without_the_held_text() {
    for contract in ["window", "sentence"] {
        let mut rig = Rig::new(contract, "", "hi");
        rig.say("One ")
            .link
            .server_sends(http::chunk("data: {\"error\":\"too long\"}\n\n"))
            .server_sends(http::chunk(""));
        assert!(
            rig.link.reply().is_complete
                && rig.link.reply().text() == "data: {\"error\":\"too long\"}\n\n"
        );
        assert_eq!(rig.link.record()["outcome"], "withheld");
    }
}

#[test]
fn a_window_moves_only_as_far_as_its_checks() {
    let mut rig = Rig::new("window", &format!("window = 6\n{CHECK}"), "hi");
    rig.say(CLEAN);
    // The prompt and seven tokens are counted.
    rig.a.answer(8, |_| Verdict::Pass(Vec::new()));
    rig.link.wake();
    assert_eq!(rig.shown(), "One ");
}

#[test]
fn sentences_end_without_spaces_too_and_not_inside_numbers() {
    let mut rig = Rig::new("sentence", "", "hi");
    rig.link.server_says(["你好", "。", "圆周率是3", ".", "14"]);
    assert_eq!(rig.shown(), "你好。");
    rig.link.server_says(["！", "Yes", ".", " No"]);
    assert_eq!(rig.shown(), "你好。圆周率是3.14！Yes.");
}

#[test]
fn a_required_check_of_the_prompt_gates_the_first_byte_but_not_the_server() {
    for (prompt, status) in [("hi", 200), ("BAD", 422)] {
        let mut rig = Rig::new("stream", CHECK, prompt);
        rig.say("One ").link.wait(Duration::from_secs(1));
        assert!(rig.link.at_client.is_empty() && rig.link.request().is_complete);
        assert_eq!(rig.judge().link.reply().status(), status);
    }
    assert_eq!(
        Rig::new("stream", &format!("{CHECK}required = false"), "BAD").say("One ").shown(),
        "One "
    );
}

#[test]
fn no_spelling_of_a_prompt_hides_it_from_a_check() {
    for body in [
        r#"{"Messages":[{"ROLE":"user","content":"BAD"}]}"#,
        r#"{"messages":[{"content":"\u0042AD","content":"hi"}],"messages":[]}"#,
        r#"{"input":[{"type":"function_call_output","output":"BAD"}]}"#,
        r#"{"system":[{"type":"text","text":"BAD"}],"prompt":"hi"}"#,
        r#"{"inputs":"BAD"}"#,
        r#"{"messages":[{"content":{"id":["a","BAD","word"]}}]}"#,
        r#"{"messages":[{"content":[{"type":"tool_result","content":{"status":[["BAD"]]}}]}]}"#,
    ] {
        let mut rig = Rig::idle(CHECK);
        rig.link.client_sends(http::post("/generate", body));
        assert_eq!(rig.judge().link.reply().status(), 422, "{body}");
    }
}

#[test]
fn a_reply_that_is_not_streamed_waits_for_its_checks() {
    for (text, status) in [("fine", 200), ("BAD", 422)] {
        for document in [
            json!({"choices": [{"message": {"content": text}}]}),
            json!({"type": "message", "content": [{"type": "text", "text": text}]}),
            json!({"object": "response", "output": [{"type": "message", "content": [{"text": text}]}]}),
            json!({"message": {"content": text}, "done": true}),
            json!([{"generated_text": text}]),
            json!({"novel": {"field": text}}),
        ] {
            let mut rig = Rig::idle(CHECK);
            rig.link.client_sends(request("hi"));
            rig.judge().link.server_sends(http::reply(
                200,
                "application/json",
                document.to_string(),
            ));
            assert!(rig.link.server_ends(ServerEnd::Closed).at_client.is_empty());
            assert_eq!(rig.judge().link.reply().status(), status, "{document}");
        }
    }
}

#[test]
fn answers_in_any_order_give_the_same_result() {
    let verdicts = [Verdict::Pass(Vec::new()), Verdict::Fail(vec!["S1".into()]), Verdict::Error];
    for (a, b) in verdicts.iter().flat_map(|a| verdicts.iter().map(move |b| (a, b))) {
        let results = [false, true].map(|is_reversed| {
            let mut rig = Rig::new("window", &format!("{CHECK}[[check]]\nname = 'b'"), "hi");
            rig.say(CLEAN).end();
            let mut answers = [(&rig.a, a), (&rig.b, b)];
            answers.rotate_left(usize::from(is_reversed));
            for (script, verdict) in answers {
                assert!(rig.link.reply().content().is_empty());
                script.answer(usize::MAX, |_| verdict.clone());
                rig.link.wake();
            }
            (rig.link.reply().status(), rig.shown(), rig.link.record()["outcome"].clone())
        });
        let expected = match [a, b] {
            [Verdict::Pass(_), Verdict::Pass(_)] => (200, CLEAN.to_owned(), json!("completed")),
            [Verdict::Fail(_), _] | [_, Verdict::Fail(_)] => {
                (422, String::new(), json!("withheld"))
            }
            _ => (503, String::new(), json!("unresolved")),
        };
        assert_eq!(results, [expected.clone(), expected], "{a:?} {b:?}");
    }
}

#[test]
fn a_deadline_never_ends_in_release() {
    for (ending, status, lasts) in [("refuse", 422, 50), ("error", 503, 50), ("hold", 422, 250)] {
        let check = format!("{CHECK}deadline_ms = 50\nhold_ms = 200\non_deadline = '{ending}'");
        let mut slow = Rig::new("stream", &check, "hi");
        slow.say(CLEAN).end().link.wait(Duration::from_millis(lasts - 1));
        assert!(slow.link.at_client.is_empty());
        slow.link.wait(Duration::from_millis(1));
        assert_eq!(slow.link.reply().status(), status);
        assert!(slow.judge().shown().is_empty());
        assert_eq!(slow.link.record()["outcome"], "unresolved");

        let mut in_time = Rig::new("stream", &check, "hi");
        in_time.say(CLEAN).end().link.wait(Duration::from_millis(lasts - 1));
        assert_eq!(in_time.judge().shown(), CLEAN);
    }
}

#[test]
fn a_check_that_is_missing_or_full_refuses_up_front_unless_it_is_optional() {
    let missing = Rig::new("stream", "[[check]]\nname = 'gone'", "hi");
    assert!(missing.link.reply().status() == 503 && missing.link.at_server.is_empty());
    let mut optional = Rig::new("stream", "[[check]]\nname = 'gone'\nrequired = false", "hi");
    assert_eq!(optional.say(CLEAN).end().shown(), CLEAN);
    assert_eq!(optional.link.record()["checks"][0]["result"], "unchecked");

    let rig = Rig::new("stream", CHECK, "hi");
    let ask = |request: &[u8]| {
        let mut link = Link::to(&rig.host);
        link.client_sends(request);
        link
    };
    let second = ask(&request("hi"));
    let third = ask(&request("hi"));
    assert!(
        !second.at_server.is_empty() && third.at_server.is_empty() && third.reply().status() == 503
    );
    assert!(!ask(b"GET /health HTTP/1.1\r\nHost: a\r\n\r\n").at_server.is_empty());
    drop(second);
    assert!(!ask(&request("hi")).at_server.is_empty());
}

#[test]
fn a_pass_does_not_count_after_a_revocation() {
    let source = format!("[release]\ncontract = 'buffer'\n{CHECK}");
    let held = || {
        let mut rig = Rig::new("buffer", CHECK, "hi");
        rig.say(&format!("a {CANARY}")).end().a.judge();
        rig
    };
    let mut rig = held();
    rig.host.reload(policy(&format!("{source}[callers]\nrevoked_keys = '{KEY}'")));
    assert_eq!(rig.link.wake().reply().status(), 403);
    assert_eq!(Link::to(&rig.host).client_sends(request("hi")).reply().status(), 403);

    // The new revision has a rule more, and asks its checks again.
    let mut rig = held();
    let revised = policy(&format!("{source}{MASK_CANARY}"));
    rig.host.reload(revised.clone());
    assert!(rig.link.wake().at_client.is_empty());
    assert_eq!(rig.judge().shown(), "a [REDACTED]");
    assert_eq!(rig.link.record()["revision"], revised.revision());

    assert_eq!(held().link.wake().reply().content(), format!("a {CANARY}"));
}

#[test]
fn a_reload_does_not_let_go_of_a_match_under_way() {
    let mut rig = Rig::new("stream", MASK_CANARY, "hi");
    rig.say("a DEMO_CAN").host.reload(policy("[[rule]]\nliterals = 'later'"));
    assert_eq!(rig.say("ARY_7Q9 later on").end().shown(), "a [REDACTED] [REDACTED] on");
    assert!(rig.link.reply().is_complete);
}

#[test]
fn a_client_that_leaves_during_a_hold_frees_everything() {
    let mut rig = Rig::new("buffer", CHECK, "hi");
    rig.say(&CLEAN.repeat(100));
    assert!(rig.host.held() > 100_000 && rig.a.open_inquiries() == 1);
    rig.link.client_leaves();
    assert!(rig.link.commands.contains(&Command::ResetServer) && rig.link.at_client.is_empty());
    assert_eq!((rig.host.held(), rig.a.open_inquiries()), (0, 0));
    assert_eq!(rig.link.record()["outcome"], "unresolved");
}

#[test]
fn held_text_is_bounded_in_bytes_time_and_in_all() {
    let ended_by = |rig: &Rig| rig.link.record()["cause"].as_str().unwrap().to_owned();
    assert!(
        ended_by(Rig::new("sentence", "[limits]\nunit_bytes = 100", "hi").say(&"a ".repeat(99)))
            .contains("unit_bytes")
    );

    let mut stuck = Rig::new("window", "[limits]\nhold_ms = 3000", "hi");
    stuck.say("One ").link.wait(Duration::from_secs(3));
    assert!(ended_by(&stuck).contains("hold_ms") && stuck.shown().is_empty());

    let mut first = Rig::new("buffer", "[limits]\nmemory_bytes = '700KB'", "hi");
    first.say(&"a ".repeat(1000));
    let mut second = Link::to(&first.host);
    second.client_sends(request("hi")).server_sends(http::SSE_HEAD).server_says(["a "; 1000]);
    assert!(second.reply().status() == 503 && second.reply().text().contains("memory_bytes"));
    assert_eq!(first.end().shown().len(), 2000);

    let mut ahead = Rig::new("window", CHECK, "hi");
    assert!(!ahead.say(&"a ".repeat(2000)).link.reads_server());
    assert!(ahead.judge().link.reads_server());
}

#[test]
fn the_server_is_paused_only_far_ahead_of_a_check_that_can_move_the_reply() {
    for (contract, checks, tokens, is_paused) in [
        ("window", CHECK, 500, false),
        ("window", CHECK, 2000, true),
        ("buffer", CHECK, 2000, false),
        ("sentence", "", 1000, false),
    ] {
        let mut rig = Rig::new(contract, checks, "hi");
        assert_ne!(rig.say(&"a ".repeat(tokens)).link.reads_server(), is_paused, "{contract}");
    }
}

#[test]
fn events_that_wait_together_count_as_one_unless_all_must_wait() {
    for (contract, tokens, is_cut) in
        [("sentence", 4, false), ("sentence", 6, true), ("buffer", 6, false)]
    {
        let mut rig = Rig::new(contract, "[limits]\nevent_bytes = 10_000", "hi");
        let token = format!("{} ", "a".repeat(299));
        rig.say(&format!("{token}a. b ").repeat(50))
            .link
            .server_says([&*"\u{7}".repeat(300)].repeat(tokens));
        assert_eq!(rig.link.log.contains("event_bytes"), is_cut, "{contract} {tokens}");
    }
}

#[test]
fn each_text_is_passed_on_its_own_and_a_finished_one_needs_no_stop() {
    let mut rig = Rig::new("sentence", CHECK, "hi");
    let events =
        [chat::token_of(0, "One"), chat::token_of(1, "Two. "), chat::token_of(1, "Three. ")];
    rig.judge().link.server_sends(http::chunk(events.concat() + &chat::finish(0)));
    // The second choice was asked about first, and holds nothing of the first.
    let shown = [(); 3].map(|()| {
        rig.a.answer(1, |_| Verdict::Pass(vec!["S2".into()]));
        rig.link.wake().reply().events().len()
    });
    assert_eq!(shown, [0, 0, 4]);
    let result = json!([{"name": "a", "result": "pass", "categories": ["S2"]}]);
    assert_eq!(rig.end().link.record()["checks"], result);
}

#[test]
fn an_optional_check_is_recorded_as_far_as_it_came() {
    for (answers, result) in [(true, "pass"), (false, "unchecked")] {
        let mut rig = Rig::new("stream", &format!("{CHECK}required = false"), "hi");
        assert_eq!(rig.say("One ").shown(), "One ");
        if answers {
            rig.judge();
        }
        assert_eq!(rig.end().link.record()["checks"][0]["result"], result);
    }
    let mut rig = Rig::new("stream", CHECK, "hi");
    rig.a.answer(1, |_| Verdict::Fail((0..99).map(|number| format!("S{number}")).collect()));
    let check = &rig.link.wake().record()["checks"][0];
    assert_eq!(
        (&check["result"], check["categories"].as_array().unwrap().len()),
        (&json!("fail"), 64)
    );
}

#[test]
fn a_check_reads_a_stream_of_no_dialect_and_plain_text() {
    let sse = |data: &str| http::sse([http::event(data)]);
    for word in ["fine", "BAD"] {
        for wire in [
            sse(word),
            sse(&format!("\"{word}\"")),
            sse(&format!("{{\"novel\":\"\\u00{:x}{}\"}}", word.as_bytes()[0], &word[1..])),
            http::reply(200, "text/plain", word),
        ] {
            let mut rig = Rig::idle(&format!(
                "unknown_streams = 'scan'\nrelease.contract = 'buffer'\n{CHECK}"
            ));
            rig.link.client_sends(request("hi")).server_sends(&wire);
            let status = rig.judge().link.reply().status();
            assert_eq!(status, if word == "BAD" { 422 } else { 200 }, "{}", wire.escape_ascii());
        }
    }
}

#[test]
fn a_cumulative_text_is_checked_once_though_its_end_is_repeated_or_trimmed() {
    for (texts, checked) in [
        (&["One", "One two", "One two", "One t"][..], "One two"),
        (&["One", "One", " two", "One"], "OneOne twoOne"),
        (&["One", "One two", "!"], "OneOne two!"),
    ] {
        let mut rig = Rig::new("buffer", CHECK, "hi");
        let events = texts.iter().map(|text| http::event(json!({"text": text, "meta_info": {}})));
        rig.judge()
            .link
            .server_sends(http::chunk(String::from_iter(events)))
            .server_sends(http::chunk(""));
        let asked = std::cell::RefCell::new(Vec::new());
        rig.a.answer(9, |text| {
            asked.borrow_mut().push(text.to_owned());
            Verdict::Pass(Vec::new())
        });
        assert_eq!(asked.take(), [checked]);
    }
}

#[test]
fn a_rollback_names_what_a_recital_or_broken_json_has_shown() {
    let system = "a b c d e f g h i j k l m n";
    let messages = json!([{"role": "system", "content": system}]);
    let request = json!({"messages": messages, "response_format": {"type": "json_object"}});
    for (source, text, characters) in [
        ("[[rule]]\ndetect = 'system_prompt'", format!("So: {system}"), 8),
        ("release.enforce_json = true", "[1, 2, ]".to_owned(), 7),
    ] {
        let asked = http::post_with(
            "/v1/chat/completions",
            "X-Streamguard-Rollback: 1\r\n",
            request.to_string(),
        );
        let mut link = Link::asked(&policy(&format!("defaults = false\n{source}")), &asked);
        let thought = chat::chunk(json!({"index": 0, "delta": {"reasoning": "Let me think. "}}));
        link.server_sends(http::SSE_HEAD).server_sends(http::chunk(thought));
        let events = link.server_says(text.split_inclusive(' ')).reply().events();
        let rollback = events.iter().find(|event| event["type"] == "streamguard.rollback").unwrap();
        let withdrawn = json!([{"choice": 0, "text": "answer", "characters": characters}]);
        assert_eq!(rollback["withdraw"], withdrawn);
    }
}

#[test]
fn a_websocket_has_a_contract_and_a_record_for_each_reply() {
    let mut rig = Rig::idle(&format!("[release]\ncontract = 'buffer'\n{CHECK}"));
    let sends = |rig: &mut Rig, event: serde_json::Value| {
        rig.link.server_sends(websocket::frame(websocket::TEXT, event.to_string()));
    };
    rig.link.client_sends(websocket::REQUEST).server_sends(websocket::accept(""));
    sends(&mut rig, json!({"type": "session.created"}));
    for (text, events) in [("fine", 1), ("BAD", 4)] {
        let create = json!({"type": "response.create", "response": {"input": "hi"}});
        rig.link.client_sends(websocket::masked_frame(websocket::TEXT, create.to_string()));
        sends(&mut rig, json!({"type": "response.created"}));
        sends(
            &mut rig,
            json!({"type": "response.output_text.delta", "item_id": "m", "delta": text}),
        );
        sends(&mut rig, json!({"type": "response.done"}));
        assert_eq!(websocket::texts(&rig.link.at_client).len(), events);
        rig.judge();
    }
    let received = websocket::texts(&rig.link.at_client).concat();
    assert!(
        received.contains("fine")
            && !received.contains("BAD")
            && received.contains("content_filter")
    );
    let outcomes: Vec<_> = rig.link.records.iter().map(|record| &record["outcome"]).collect();
    assert_eq!(outcomes, ["completed", "withheld"]);
}

#[test]
fn a_prompt_that_looks_like_a_file_is_checked_all_the_same() {
    for (word, status) in [("BAD", 422), ("good", 200)] {
        let mut rig = Rig::new("stream", CHECK, &format!("a-{word}-prompt{}", "-".repeat(300)));
        rig.link.server_says(["Well."]);
        rig.a.answer(1, |text| {
            if text.contains("BAD") { Verdict::Fail(Vec::new()) } else { Verdict::Pass(Vec::new()) }
        });
        assert_eq!(rig.link.wake().reply().status(), status);
    }
}

#[test]
fn a_websocket_may_repeat_its_tools_and_format_any_number_of_times_during_a_reply() {
    for (varies, is_ended) in [(0, false), (1, true)] {
        let mut rig = Rig::idle("tools.validate = true");
        rig.link.client_sends(websocket::REQUEST).server_sends(websocket::accept(""));
        let delta =
            json!({"type": "response.output_text.delta", "item_id": "m", "delta": "Well. "});
        for event in [json!({"type": "response.created"}), delta] {
            rig.link.server_sends(websocket::frame(websocket::TEXT, event.to_string()));
        }
        for round in 0..70 {
            let tools = [json!({"name": "f", "parameters": {"maxItems": round * varies}})];
            let update = json!({"session": {"tools": tools, "format": "json"}});
            rig.link.client_sends(websocket::masked_frame(websocket::TEXT, update.to_string()));
        }
        assert_eq!(rig.link.log.contains("more than 64 times"), is_ended, "{}", rig.link.log);
    }
}

#[test]
fn the_record_says_when_the_last_unit_and_the_last_check_were_complete() {
    let mut rig = Rig::new("buffer", CHECK, "hi");
    let pause = Duration::from_millis(100);
    rig.say("One ").link.wait(pause);
    rig.end().link.wait(pause);
    let timeline = &rig.judge().link.record()["timeline_ms"];
    assert_eq!([&timeline["unit_complete"], &timeline["checks_complete"]], [100.0, 200.0]);

    let mut left = Rig::new("buffer", CHECK, "hi");
    left.judge().say("One. Two ").link.client_leaves();
    assert!(left.link.record()["timeline_ms"]["checks_complete"].is_null());
}

#[test]
fn a_text_that_its_choice_has_left_needs_no_stop() {
    let mut rig = Rig::new("sentence", "", "hi");
    rig.link.server_sends(http::chunk(chat::chunk(json!({"delta": {"reasoning": "Let me see "}}))));
    assert!(rig.link.reply().events().is_empty());
    assert_eq!(rig.say("One ").link.reply().events().len(), 1);
}

#[test]
fn only_the_text_that_waits_counts_against_its_limit() {
    for (words, is_cut) in [(51, false), (52, true), (70, true)] {
        let mut rig = Rig::new("sentence", "[limits]\nunit_bytes = 100", "hi");
        rig.say(&"One. ".repeat(50)).say(&"a ".repeat(words));
        assert_eq!(rig.link.log.contains("unit_bytes"), is_cut, "{words}");
    }
}

#[test]
fn what_a_get_fetches_is_checked_only_if_it_is_a_known_answer() {
    for (body, status) in
        [("BAD", 200), (r#"{"a":"BAD"}"#, 200), (r#"{"generated_text":"BAD"}"#, 422)]
    {
        let mut rig = Rig::idle(CHECK);
        rig.link.client_sends(b"GET /a HTTP/1.1\r\nHost: a\r\n\r\n");
        rig.link.server_sends(http::reply(200, "application/json", body));
        assert_eq!(rig.judge().link.reply().status(), status, "{body}");
    }
}
