//! gRPC calls through a session with no sockets.

use std::io::Write;
use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD_NO_PAD, Engine};
use guard_engine::{Host, Policy};
use guard_tests::http2::Connection;
use guard_tests::kserve::{self, *};
use guard_tests::memory::{Link, host, policy};
use guard_tests::script::Script;
use guard_tests::{ABORT_CANARY, CANARY, CHECK_OFF, MASK_CANARY, chat, http};
use h2::Reason;

const GRPC: (&str, &str) = ("content-type", "application/grpc");
const OK: [(&str, &str); 1] = [("grpc-status", "0")];

/// One call, which is stream 0 on both sides.
struct Call(Connection);

impl Call {
    fn open(host: &Arc<Host>, path: &str, headers: &[(&str, &str)]) -> Self {
        let mut connection = Connection::to(host);
        connection.client.open("POST", path, &[&[GRPC, ("te", "trailers")], headers].concat());
        connection.settle();
        Self(connection)
    }

    /// Sends the one request of `ModelInfer`.
    fn unary(host: &Arc<Host>, request: &Request) -> Self {
        let mut call = Self::open(host, INFER, &[]);
        call.ask(request).close();
        call
    }

    /// Sends a request for each id, and the server's head.
    fn streaming(host: &Arc<Host>, ids: &[&str]) -> Self {
        let mut call = Self::open(host, STREAM_INFER, &[]);
        call.begin();
        for id in ids {
            call.ask(&Request::saying(id, "go on"));
        }
        call
    }

    fn ask(&mut self, request: &Request) -> &mut Self {
        self.client_sends(&kserve::frame(request))
    }

    fn client_sends(&mut self, bytes: &[u8]) -> &mut Self {
        self.0.client.streams[0].send(bytes);
        self.0.settle();
        self
    }

    fn close(&mut self) -> &mut Self {
        self.0.client.streams[0].finish(&[]);
        self.0.settle();
        self
    }

    fn begin(&mut self) -> &mut Self {
        self.0.server.streams[0].respond(200, &[GRPC], false);
        self.0.settle();
        self
    }

    fn answer(&mut self, reply: &impl prost::Message) -> &mut Self {
        self.0.server_sends(0, kserve::frame(reply));
        self
    }

    fn say(&mut self, id: &str, token: &str) -> &mut Self {
        self.answer(&Reply::saying(id, token).streamed(false))
    }

    fn end(&mut self, trailers: &[(&str, &str)]) -> &mut Self {
        self.0.server.streams[0].finish(trailers);
        self.0.settle();
        self
    }

    fn requests(&self) -> Vec<Request> {
        self.0.server.streams.first().map_or(Vec::new(), |it| messages(&it.message.body))
    }

    fn replies(&self) -> Vec<StreamReply> {
        messages(&self.0.received(0).body)
    }

    fn text(&self, id: &str) -> String {
        let replies = self.replies().into_iter().filter_map(|reply| reply.infer_response);
        replies.filter(|reply| reply.id == id).map(|reply| reply.text()).collect()
    }

    /// Gives the code, and the message.
    fn status(&self) -> (&str, &str) {
        let trailer = |name| self.0.client.streams[0].trailer(name).unwrap_or_default();
        (trailer("grpc-status"), trailer("grpc-message"))
    }

    fn has_canary(&self) -> bool {
        let stream = &self.0.client.streams[0];
        format!("{}{}{:?}", stream.message.head, stream.message.text(), stream.trailers)
            .contains(CANARY)
    }
}

fn unmarked(id: &str, token: &str) -> StreamReply {
    StreamReply { infer_response: Some(Reply::saying(id, token)), ..StreamReply::default() }
}

fn with_ids(mut reply: Reply, name: &str, ids: &[u32]) -> Reply {
    reply.outputs.push(tensor(name, "INT32", ids.len()));
    reply.raw_output_contents.push(ids.iter().flat_map(|id| id.to_le_bytes()).collect());
    reply
}

#[test]
fn a_whole_reply_is_masked_in_each_place_and_a_clean_one_keeps_its_bytes() {
    let replies = |text: &str| {
        let plain = Reply::saying("a", "so");
        let mut in_tensor = plain.clone();
        in_tensor.outputs[0].parameters.insert("note".into(), word(text));
        [
            with_ids(Reply::saying("a", text), "output_ids", &[7, 8, 9]),
            Reply::saying("a", text).typed(),
            Reply::saying("a", [b"\xff ", text.as_bytes()].concat()),
            Reply { parameters: [("note".into(), word(text))].into(), ..plain },
            in_tensor,
        ]
    };
    let relay = |source, reply: &Reply| {
        let mut call = Call::unary(&host(source), &Request::saying("a", "go on"));
        call.begin().answer(reply).end(&OK);
        assert_eq!(call.status(), ("0", ""));
        assert_eq!(call.0.records("model"), ["m"]);
        call
    };
    for (secret, clean) in replies(&format!("so {CANARY}")).iter().zip(replies("so DEMO")) {
        assert!(relay(CHECK_OFF, secret).has_canary());
        let call = relay(MASK_CANARY, secret);
        let [masked] = &messages::<Reply>(&call.0.received(0).body)[..] else { panic!() };
        assert!(!call.has_canary() && call.0.received(0).text().contains("so [REDACTED]"));
        assert_eq!(masked.text(), secret.text().replace(CANARY, "[REDACTED]"));
        assert!(masked.raw_output_contents.get(1).is_none_or(Vec::is_empty));
        assert_eq!(relay(MASK_CANARY, &clean).0.received(0).body, kserve::frame(&clean));
    }
}

#[test]
fn a_field_that_the_guard_does_not_know_is_left_out_both_ways() {
    let request = Request { from_the_future: CANARY.into(), ..Request::saying("a", "go on") };
    let mut call = Call::unary(&host(MASK_CANARY), &request);
    assert_eq!(call.requests(), [Request::saying("a", "go on")]);
    call.begin()
        .answer(&Reply { from_the_future: CANARY.into(), ..Reply::saying("a", "so") })
        .end(&OK);
    assert_eq!(messages::<Reply>(&call.0.received(0).body), [Reply::saying("a", "so")]);
}

#[test]
fn a_secret_is_masked_across_messages_in_a_tensor_of_any_name_and_its_ids_are_emptied() {
    type Shape = fn(&str) -> Reply;
    let shapes: [Shape; 4] = [
        |token| Reply::saying("a", token),
        |token| Reply::saying("a", token).typed(),
        |token| with_ids(Reply::saying("a", token), "output_ids", &[9000]),
        |token| Reply { outputs: vec![tensor("OUTPUT0", "BYTES", 1)], ..Reply::saying("a", token) },
    ];
    let relay = |source, shape: Shape, text: &str, size| {
        let mut call = Call::streaming(&host(source), &["a"]);
        let replies =
            chat::pieces(text, size).into_iter().map(|token| shape(&token).streamed(false));
        let wire = Vec::from_iter(replies.flat_map(|reply| kserve::frame(&reply)));
        wire.chunks(11).fold(&mut call.0, |connection, piece| connection.server_sends(0, piece));
        call.answer(&StreamReply::last("a"));
        (call, wire)
    };
    let secret = format!("say {CANARY} now");
    for shape in shapes {
        for size in [1, 2, 3, 5, 100] {
            assert_eq!(relay(CHECK_OFF, shape, &secret, size).0.text("a"), secret);
            let (call, _) = relay(MASK_CANARY, shape, &secret, size);
            assert_eq!(call.text("a"), "say [REDACTED] now");
            let mut replies = call.replies().into_iter().filter_map(|it| it.infer_response).rev();
            assert!(replies.next().unwrap().raw_output_contents.get(1).is_none_or(Vec::is_empty));
            let (clean, wire) = relay(MASK_CANARY, shape, "say DEMO_CAN", size);
            assert_eq!(clean.0.received(0).body, wire);
        }
    }
}

#[test]
fn requests_on_one_stream_are_kept_apart_even_under_one_id() {
    for ids in [["a", "b"], ["a", "a"], ["", ""]] {
        let mut call = Call::streaming(&host(MASK_CANARY), &ids);
        let [first, second] = &call.requests()[..] else { panic!() };
        assert!(first.id == ids[0] && second.id != first.id);
        for token in chat::pieces(CANARY, 3) {
            call.say(&first.id, &token).say(&second.id, "x");
        }
        call.answer(&StreamReply::last(&second.id)).answer(&StreamReply::last(&first.id));
        let all =
            if ids[0] == ids[1] { call.text(ids[0]) } else { call.text("a") + &call.text("b") };
        assert_eq!((all.replace('x', "").as_str(), all.matches('x').count()), ("[REDACTED]", 5));
        assert_eq!(call.0.records("rule"), [None, Some("canary")].map(serde_json::Value::from));
        assert_eq!(call.close().end(&OK).status().0, "0");
    }
}

#[test]
fn the_end_of_a_request_releases_its_tail_and_is_shown_only_to_a_client_that_has_asked() {
    for asks in [false, true] {
        let mut call = Call::streaming(&host(MASK_CANARY), &[]);
        let mut request = Request::saying("a", "go on");
        request.parameters.extend(asks.then(|| (WANTS_FINAL.to_owned(), flag(true))));
        assert_eq!(call.ask(&request).requests()[0].parameters[WANTS_FINAL], flag(true));
        assert_eq!(call.say("a", "DEMO").text("a"), "");
        assert_eq!(call.answer(&StreamReply::last("a")).text("a"), "DEMO");
        assert_eq!(call.replies().len(), 1 + usize::from(asks));
    }
}

#[test]
fn a_server_that_marks_no_ends_is_served_past_the_limit_of_open_requests() {
    let mut call = Call::streaming(&host("limits.streams = 2"), &[]);
    for id in ["a", "b", "c", "d"] {
        let sent = call.ask(&Request::saying(id, "go on")).requests().pop().unwrap();
        assert_eq!(call.answer(&unmarked(&sent.id, "so.")).text(id), "so.");
    }
    assert_eq!(call.close().end(&OK).status().0, "0");
    assert_eq!(call.0.records("outcome"), ["completed"; 4]);
}

#[test]
fn a_request_that_has_lost_its_place_does_not_go_on_in_another() {
    let mut call =
        Call::streaming(&host(&format!("limits.streams = 2\n{MASK_CANARY}")), &["a", "b"]);
    call.answer(&unmarked("a", &CANARY[..5])).ask(&Request::saying("a", "go on"));
    call.0.link.wake();
    call.0.settle();
    assert_eq!(call.requests().len(), 3);
    call.answer(&unmarked("a", &CANARY[5..]));
    assert!(call.status().1.contains("no open request") && !call.text("a").contains(CANARY));
}

#[test]
fn an_error_without_an_id_does_not_end_the_request_without_one() {
    let mut call = Call::streaming(&host(MASK_CANARY), &["", "b"]);
    let error = StreamReply { error_message: "no".into(), infer_response: None };
    call.say("", &CANARY[..5]).answer(&error).say("", &CANARY[5..]).answer(&StreamReply::last(""));
    assert_eq!((call.text("").as_str(), call.text("b").as_str()), ("[REDACTED]", ""));
}

#[test]
fn the_outputs_that_a_request_asks_for_are_read_too() {
    let asking = |text: &str| Request {
        outputs: vec![Output {
            name: "text_output".into(),
            parameters: [("note".into(), word(text))].into(),
        }],
        ..Request::saying("a", "go on")
    };
    let masks = format!("{MASK_CANARY}on = 'request'");
    for (source, sent, received) in
        [(CHECK_OFF, CANARY, CANARY), (&masks, CANARY, "[REDACTED]"), (&masks, "so", "so")]
    {
        assert_eq!(Call::unary(&host(source), &asking(sent)).requests(), [asking(received)]);
    }
}

#[test]
fn a_reload_reaches_an_open_call() {
    let host = host("grpc.pass = 'acme.Chat/Say'");
    let mut passed = Call::open(&host, "/acme.Chat/Say", &[]);
    passed.begin().client_sends(b"\0\0\0\0\x01a");
    let mut inspected = Call::streaming(&host, &["a"]);
    host.reload(policy(MASK_CANARY));
    assert_eq!(passed.client_sends(b"\0\0\0\0\x01b").status().0, "12");
    assert_eq!(passed.0.server.streams[0].message.body, b"\0\0\0\0\x01a");
    inspected.end(&[("grpc-status", "13"), ("grpc-message", CANARY)]);
    assert_eq!(inspected.status(), ("13", "[REDACTED]"));
}

#[test]
fn an_abort_cancels_the_call_and_is_a_status() {
    for client in ["polite", "reset"] {
        let host = host(&format!("abort.client = '{client}'\n{ABORT_CANARY}"));
        let mut call = Call::streaming(&host, &["a", "b"]);
        call.say("a", "so ").say("a", &CANARY[..5]).say("a", &CANARY[5..]);
        assert_eq!(call.0.server.streams[0].reset, Some(Reason::CANCEL));
        assert_eq!(call.text("a"), "so ");
        assert_eq!(call.0.records("outcome"), ["partially_delivered", "withheld"]);
        match client {
            "reset" => assert_eq!(call.0.client.streams[0].reset, Some(Reason::CANCEL)),
            _ => assert_eq!(
                call.status(),
                ("7", "The reply was stopped by the host's content policy.")
            ),
        }
    }
}

#[test]
fn the_last_reply_waits_for_the_last_verdict_and_replies_keep_their_order() {
    for (text, code, count) in [("fine", "", 2), ("BAD", "7", 0)] {
        let check = Script::new(9);
        let host =
            Arc::new(Host::new(policy("[[check]]\nname = 'a'")).with_check("a", check.clone()));
        let mut call = Call::streaming(&host, &["a", "b"]);
        call.answer(&Reply::saying("a", text).streamed(true))
            .answer(&Reply::saying("b", "so").streamed(true));
        assert_eq!(call.replies(), []);
        for _ in 0..3 {
            check.judge();
            call.0.link.wake();
        }
        call.0.settle();
        let ids = call.replies().into_iter().map(|reply| reply.infer_response.unwrap().id);
        assert_eq!(
            (call.status().0, Vec::from_iter(ids)),
            (code, ["a", "b"].map(String::from)[..count].to_vec())
        );
    }
}

#[test]
fn requests_are_masked_refused_and_pseudonymized_also_when_compressed() {
    let compressed = |request: &Request| {
        let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
        encoder.write_all(&kserve::frame(request)[5..]).unwrap();
        let payload = encoder.finish().unwrap();
        [&[1][..], &(payload.len() as u32).to_be_bytes(), &payload].concat()
    };
    let ask = |source: &str, text: &str| {
        let mut call = Call::open(&host(source), STREAM_INFER, &[("grpc-encoding", "gzip")]);
        call.begin().client_sends(&compressed(&Request::saying("a", text)));
        call
    };
    assert_eq!(ask(CHECK_OFF, CANARY).requests()[0].text(), CANARY);
    assert_eq!(
        ask(&format!("{MASK_CANARY}on = 'request'"), CANARY).requests()[0].text(),
        "[REDACTED]"
    );
    let refused = ask(&format!("{ABORT_CANARY}on = 'request'"), CANARY);
    assert!(refused.requests().is_empty() && refused.status().0 == "7");
    let bomb = ask("limits.request_bytes = 100000", &" ".repeat(200_000));
    assert!(bomb.status().0 == "8" && bomb.status().1.contains("limits.request_bytes"));

    let mut call =
        ask("[[rule]]\ndetect = 'email'\naction = 'pseudonymize'", "I am ada@clinic.org");
    let hidden = call.requests()[0].text();
    assert!(hidden.starts_with("I am EMAIL_"));
    for token in chat::pieces(&hidden, 3) {
        call.say("a", &token);
    }
    assert_eq!(call.answer(&StreamReply::last("a")).text("a"), "I am ada@clinic.org");
}

#[test]
fn a_request_that_cannot_be_read_never_reaches_the_server() {
    let unmatched =
        Request { raw_input_contents: vec![raw("a"), raw("b")], ..Request::saying("", "") };
    let crowded = Request { inputs: vec![Tensor::default(); 20_000], ..Request::default() };
    let holding = |tensor| kserve::frame(&Request { inputs: vec![tensor], ..Request::default() });
    let zeros = Contents { int_contents: vec![0; 3_000_000], ..Contents::default() };
    let ids =
        Request { inputs: vec![tensor("input_ids", "INT32", 2)], ..Request::saying("", "abcd") };
    for (bytes, code, cause) in [
        (b"\0\0\0\0\x02\x0a\x09".to_vec(), "3", "not valid protobuf"),
        (b"\0\0\0\0\x09\x0a".to_vec(), "3", "cut short"),
        (Vec::new(), "3", "is missing"),
        (b"\0\x7f\0\0\0".to_vec(), "8", "limits.request_bytes"),
        (b"\x01\0\0\0\x01a".to_vec(), "12", "Content-Encoding"),
        (kserve::frame(&unmatched), "3", "do not match"),
        (kserve::frame(&crowded), "3", "over 16384 tensors"),
        (holding(Tensor { shape: vec![0; 20_000], ..Tensor::default() }), "3", "over 16384"),
        (holding(Tensor { contents: Some(zeros), ..Tensor::default() }), "3", "values in lists"),
        (kserve::frame(&Request::saying(&"a".repeat(2000), "")), "3", "its id is longer"),
        (kserve::frame(&ids), "9", "token_ids"),
    ] {
        let mut call = Call::open(&host(&format!("{ABORT_CANARY}on = 'request'")), INFER, &[]);
        let (found, message) = call.client_sends(&bytes).close().status();
        assert!(found == code && message.contains(cause), "{cause}: {found} {message}");
        assert!(call.0.server.streams.is_empty() && call.0.link.records.len() == 1);
    }
}

#[test]
fn the_server_s_errors_are_masked_and_drop_what_is_held() {
    let words = format!("100%25 of {CANARY}");
    let details = BASE64_STANDARD_NO_PAD.encode(format!("\x08\x0d\x12\x0f{CANARY}"));
    let failed =
        [("grpc-status", "13"), ("grpc-message", &words), ("grpc-status-details-bin", &details)];
    for (source, message) in [(MASK_CANARY, "100%25 of [REDACTED]"), (CHECK_OFF, &words)] {
        let has_details = |call: &Call| call.0.client.streams[0].trailer(failed[2].0).is_some();
        let mut call = Call::streaming(&host(source), &["a"]);
        assert_eq!(call.say("a", "DEMO_CAN").end(&failed).status(), ("13", message));
        assert_eq!(
            (call.text("a").is_empty(), !has_details(&call)),
            (source == MASK_CANARY, source == MASK_CANARY)
        );

        for path in [INFER, "/grpc.health.v1.Health/Check"] {
            let mut call = Call::open(&host(source), path, &[]);
            call.ask(&Request::saying("a", "go on")).close();
            call.0.server.streams[0].respond(200, &[&[GRPC], &failed[..]].concat(), true);
            call.0.settle();
            assert_eq!(call.status(), ("13", message));
            assert!(call.0.received(0).is_complete && call.0.client.streams[0].trailers.is_empty());
        }
    }
    // The first error names its request, and the second names none.
    for id in ["a", "?"] {
        let mut call = Call::streaming(&host(MASK_CANARY), &["a", "b"]);
        let infer_response = Some(Reply { id: id.into(), ..Reply::default() });
        call.say("a", "DEMO_CAN")
            .answer(&StreamReply { error_message: format!("no {CANARY}"), infer_response });
        call.say("b", "so.").answer(&StreamReply::last("b")).close().end(&OK);
        assert_eq!(call.replies()[0].error_message, "no [REDACTED]");
        assert_eq!((call.text("a").as_str(), call.text("b").as_str()), ("", "so."));
    }
}

#[test]
fn a_reply_that_cannot_be_read_ends_the_call() {
    let ids_alone = with_ids(Reply { id: "a".into(), ..Reply::default() }, "output_ids", &[7; 9]);
    for (bytes, code, cause) in [
        (kserve::frame(&Reply::saying("z", CANARY).streamed(false)), "13", "no open request"),
        (b"\0\0\0\0\x02\x0a\x09".to_vec(), "13", "not valid protobuf"),
        (b"\0\x7f\0\0\0".to_vec(), "13", "limits.event_bytes"),
        (kserve::frame(&ids_alone.streamed(true)), "9", "token_ids"),
    ] {
        let mut call = Call::streaming(&host(MASK_CANARY), &["a"]);
        call.0.server_sends(0, bytes);
        let (found, message) = call.status();
        assert!(found == code && message.contains(cause), "{cause}: {found} {message}");
        assert!(call.replies().is_empty() && call.0.server.streams[0].reset.is_some());
    }
}

#[test]
fn only_listed_methods_pass() {
    let generate = "/vllm.grpc.engine.VllmEngine/Generate";
    for (source, path, code) in [
        ("", "/grpc.health.v1.Health/Watch", "0"),
        ("", "/grpc.reflection.v1.ServerReflection/ServerReflectionInfo", "0"),
        ("", "/inference.GRPCInferenceService/ModelMetadata", "0"),
        ("", "/inference.GRPCInferenceService/RepositoryModelLoad", "12"),
        ("", "/acme.Chat/Say", "12"),
        ("grpc.pass = 'acme.Chat/Say'", "/acme.Chat/Say", "0"),
        ("grpc.pass = ['/acme.Chat/*']", "/acme.Chat/Say", "0"),
        ("grpc.pass = 'acme.Chat/*'", "/acme.Chat/../acme.Other/Say", "12"),
        ("grpc.pass = '*'", "/acme.Chat/Say", "0"),
        ("grpc.pass = '*'", "/v1/completions", "12"),
        ("grpc.pass = 'Chat/*'", "/Chat/Say", "0"),
        ("grpc.pass = '*'", generate, "9"),
        ("token_ids = 'pass'", generate, "0"),
    ] {
        let mut call = Call::open(&host(source), path, &[]);
        if code == "0" {
            // Each side hears the other before its own end.
            assert_eq!(call.begin().0.received(0).status(), 200);
            call.client_sends(b"\0\0\0\0\x01a").0.server_sends(0, b"\0\0\0\0\x01b");
            assert_eq!(call.0.server.streams[0].message.body, b"\0\0\0\0\x01a");
            assert_eq!(call.0.server.streams[0].message.header("te"), Some("trailers"));
            assert_eq!(call.0.received(0).body, b"\0\0\0\0\x01b");
            call.close().end(&OK);
        }
        assert_eq!(call.status().0, code, "{path}");
        assert!(
            code != "12" || call.status().1.ends_with(path) && call.0.server.streams.is_empty()
        );
        assert_eq!(call.0.records("route"), [path]);
    }
    let error = Policy::parse("grpc.pass = 'Say'", |_| unreachable!()).err().unwrap();
    assert!(error.to_string().contains("expected a method"));
}

#[test]
fn another_content_type_is_no_way_round() {
    let mut connection = Connection::to(&host(&format!("{ABORT_CANARY}on = 'request'")));
    connection.ask(&http::post(INFER, kserve::frame(&Request::saying("a", CANARY))));
    assert_eq!(connection.client.streams[0].trailer("grpc-status"), Some("7"));
    connection.ask(&http::post("/acme.Admin/Reload", "a"));
    assert_eq!(connection.client.streams[1].trailer("grpc-status"), Some("12"));

    let reply =
        http::reply(200, "application/grpc-web+proto", kserve::frame(&Reply::saying("a", CANARY)));
    for (source, status) in [(MASK_CANARY, 502), (CHECK_OFF, 200)] {
        let mut link = Link::asked(&policy(source), &http::post("/acme.Chat/Say", "a"));
        assert_eq!(link.server_sends(&reply).reply().status(), status);
    }
}

#[test]
fn monitor_mode_changes_no_message_and_enforcement_ends_such_a_stream() {
    let host = host(&format!("mode = 'monitor'\n{MASK_CANARY}"));
    let mut call = Call::streaming(&host, &["a"]);
    assert_eq!(call.requests(), [Request::saying("a", "go on")]);
    call.say("a", &CANARY[..5]).answer(&Reply::saying("a", &CANARY[5..]).streamed(true));
    assert_eq!(call.text("a"), CANARY);
    assert_eq!(call.0.records("rule"), ["canary"]);
    host.reload(policy(MASK_CANARY));
    assert_eq!(call.ask(&Request::saying("b", "go on")).requests().len(), 1);
    assert_eq!(call.0.client.streams[0].reset, Some(Reason::CANCEL));
}
