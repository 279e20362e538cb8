//! Rules for requests, judged by what the server receives.

use guard_tests::memory::{Link, policy};
use guard_tests::{ABORT_CANARY, CANARY, CHECK_OFF, MASK_CANARY, fake, http};
use serde_json::json;

fn send(source: &str, body: impl AsRef<[u8]>) -> Link {
    Link::asked(&policy(source), &http::post("/v1/chat/completions", body))
}

#[test]
fn every_prompt_field_is_masked_or_refused() {
    let [masks, aborts] = [MASK_CANARY, ABORT_CANARY].map(|rule| format!("{rule}on = ['request']"));
    for template in [
        r#"{"messages":[{"role":"system","content":"@"}]}"#,
        r#"{"messages":[{"role":"user","content":[{"type":"text","text":"@"}]}]}"#,
        r#"{"messages":[{"role":"tool","content":"@"}]}"#,
        r#"{"messages":[{"role":"assistant","reasoning_content":"@"}]}"#,
        r#"{"messages":[{"tool_calls":[{"function":{"arguments":"{\"q\":\"@\"}"}}]}]}"#,
        r#"{"messages":[{"content":[{"type":"tool_use","input":{"@":1}}]}]}"#,
        r#"{"messages":[{"content":[{"type":"tool_result","content":[{"text":"@"}]}]}]}"#,
        r#"{"tools":[{"function":{"description":"@"}}]}"#,
        r#"{"input":[{"type":"function_call_output","output":"@"}]}"#,
        r#"{"system":"@"}"#,
        r#"{"inputs":"@"}"#,
        r#"{"text_input":"@"}"#,
        r#"{"prompt":["a","@"]}"#,
        r#"{"PROMPT":"@"}"#,
        r#"{"prompt":"@","prompt":"fine"}"#,
        r#"{"prompt":"fine","Prompt":"@"}"#,
        "\u{feff} {\"prompt\":\"@\"}",
        "prompt=@",
    ] {
        let body = template.replace('@', CANARY);
        assert_eq!(send(&masks, &body).request().text(), template.replace('@', "[REDACTED]"));
        let refused = send(&aborts, &body);
        assert!(refused.reply().status() == 422 && refused.at_server.is_empty(), "{body}");
        assert!(!refused.reply().text().contains(CANARY) && !refused.log.contains(CANARY));
        assert_eq!(send(CHECK_OFF, &body).request().text(), body);
        assert_eq!(send(MASK_CANARY, &body).request().text(), body, "a rule for replies");
        assert_eq!(send(&aborts, template).request().text(), template);
    }
}

#[test]
fn no_spelling_of_a_prompt_gets_past_the_rules() {
    let aborts = format!("{ABORT_CANARY}on = ['request']");
    let plain = format!(r#"{{"prompt":"{CANARY}"}}"#);
    let utf16: Vec<u8> = plain.encode_utf16().flat_map(u16::to_le_bytes).collect();
    let nested =
        r#"{"Messages":[{"tool_calls":[{"function":{"ARGUMENTS":"\"\\u0044EMO_CANARY_7Q9\""}}]}]}"#;
    for (body, status) in [
        (plain.replace('D', r"\u0044").into_bytes(), 422),
        (nested.into(), 422),
        (format!("{{}} {plain}").into_bytes(), 400),
        (utf16, 415),
        (br#"{"prompt":[1,2,3]}"#.into(), 422),
        (br#"{"prompt":"a","context":[1,2,3]}"#.into(), 422),
    ] {
        let link = send(&aborts, &body);
        assert!(link.at_server.is_empty(), "{}", body.escape_ascii());
        assert_eq!(link.reply().status(), status, "{}", body.escape_ascii());
    }
    let passes_ids = format!("token_ids = 'pass'\n{aborts}");
    assert!(send(&passes_ids, r#"{"prompt":[1,2,3]}"#).request().is_complete);
}

#[test]
fn binary_bodies_are_not_taken_for_wide_json() {
    for body in [&b"\0\0\0\x20ftypisom"[..], b"\xff\xd8\xff\xe0", b"\0\0\0{\x01\x02", b"\xff\xff"] {
        assert_eq!(send("", body).request().body, body);
    }
}

#[test]
fn nothing_keeps_the_server_generating_or_fetches_a_reply_in_pieces() {
    let headers = "X-Conversation-Id: 7\r\nRange: bytes=0-3\r\n";
    for flag in ["true", "1", "\"yes\""] {
        let request =
            http::post_with("/v1/responses", headers, format!(r#"{{"background":{flag}}}"#));
        let at_server = Link::asked(&policy(""), &request).request();
        assert_eq!(at_server.json()["background"], false);
        assert_eq!(
            (at_server.header("x-conversation-id"), at_server.header("range")),
            (None, None)
        );
    }
    for (target, is_refused) in [
        ("/v1/responses/r?stream=true", false),
        ("/v1/responses/r?stream=true&starting_after=9", true),
        ("/v1/stream/c?from=0", false),
        ("/v1/stream/c?from=99", true),
    ] {
        let request = format!("GET {target} HTTP/1.1\r\nHost: test\r\n\r\n");
        assert_eq!(Link::asked(&policy(""), request.as_bytes()).at_server.is_empty(), is_refused);
    }
    assert_eq!(send("", r#"{"detokenize":false}"#).reply().status(), 422);
}

#[test]
fn a_long_prompt_is_masked_as_a_whole_wherever_its_pieces_end() {
    let policy = guard_tests::memory::policy("[[rule]]\ndetect = 'card'\non = 'request'");
    let prose = "so \"é\"\n".repeat(2500);
    for at in (2880..2920).chain([0, prose.len()]).filter(|&at| prose.is_char_boundary(at)) {
        for (value, seen) in [("4111 1111 1111 1111", "[REDACTED]"), ("4111 1111", "4111 1111")] {
            let prompt = |value| {
                format!("{} {value}{}", &prose[..at], [" ", &prose[at..]].concat().trim_end())
            };
            let body = serde_json::json!({"prompt": prompt(value)}).to_string();
            let link = Link::asked(&policy, &http::post("/v1/completions", body));
            assert_eq!(link.request().json()["prompt"], prompt(seen));
        }
    }
}

#[test]
fn json_that_cannot_be_read_passes_only_where_nothing_depends_on_it() {
    let broken = r#"{"prompt":"a",}"#;
    let deep = "[".repeat(2000);
    assert_eq!(send("", broken).request().text(), broken);
    assert!(send("", deep).reply().text().contains("deeper"));
    for source in ["tools.validate = true", "[[scope]]\nmodel = 'm'\nrelease.contract = 'buffer'"] {
        assert_eq!(send(source, broken).reply().status(), 400, "{source}");
    }
    let with_format = r#"{"response_format":{"type":"json_object"},}"#;
    assert_eq!(send("", with_format).request().text(), with_format);
}

#[test]
fn a_reply_in_ids_may_be_asked_for_where_no_rule_minds() {
    for source in [CHECK_OFF, "token_ids = 'pass'"] {
        assert!(send(source, r#"{"detokenize":false}"#).request().is_complete);
    }
}

#[test]
fn json_inside_a_string_is_masked_as_json_however_deep_long_or_cut() {
    let rule = "[[rule]]\ndetect = ['credentials', 'card']\non = 'request'";
    let token = format!("ghp_{}", fake::random(&mut fastrand::Rng::with_seed(1), fake::ALNUM, 36));
    let padding = "so and so ".repeat(3000);
    let shapes: [fn(&str, &str) -> String; 8] = [
        |secret, _| json!(format!("Saved:\n{secret}")).to_string(),
        |secret, _| format!("Result {{1}}: ```{}```", json!({"out": format!("\n{secret}")})),
        |secret, padding| format!("{padding}\n{} and so on", json!({"out": format!("\n{secret}")})),
        |secret, _| json!({"out": format!("Saved:\n{secret}")}).to_string(),
        |secret, padding| format!("\n {}", json!([padding, format!("\t{secret}")])),
        |secret, _| {
            json!([{"text": json!({"out": format!("\n{secret}")}).to_string()}]).to_string()
        },
        |secret, _| format!("{{\"a\":1}}\n{}\n", json!({"b": format!("\r{secret}")})),
        |secret, _| format!(r#"{{"out":"Saved:\n{secret} and th"#),
    ];
    for shape in shapes {
        let body =
            |secret| json!({"messages": [{"role": "tool", "content": shape(secret, &padding)}]});
        assert_eq!(send(rule, body(&token).to_string()).request().json(), body("[REDACTED]"));
        assert_eq!(send(rule, body("fine").to_string()).request().json(), body("fine"));
        assert_eq!(send(CHECK_OFF, body(&token).to_string()).request().json(), body(&token));
    }
    let result = |content: &str| json!({"input": [{"output": content}]});
    let sent = send(rule, result(r#"{"n":4111111111111111}"#).to_string()).request().json();
    assert_eq!(sent, result(r#"{"n":"[REDACTED]"}"#));
}

#[test]
fn the_files_of_a_form_stay_as_they_are_and_its_fields_are_masked() {
    let mut rng = fastrand::Rng::with_seed(1);
    let mut audio = Vec::from_iter(std::iter::repeat_with(|| rng.u8(..)).take(2 << 20));
    audio.splice(1000..1000, format!(" {CANARY} ").bytes());
    let form = |disposition: &str, text: &str, end: &str| {
        let head = format!(
            "--b\r\nContent-Disposition: form-data; {disposition}\r\n\r\n{text}\r\n\
             --b\r\nContent-Disposition: form-data; name=\"file\"; filename=\"{text}.wav\"\r\n\r\n"
        );
        [head.as_bytes(), &audio, end.as_bytes()].concat()
    };
    let received = |source: &str, body: &[u8]| {
        let header = "Content-Type: Multipart/Form-Data; boundary=\"b\"\r\n";
        let request = http::post_with("/v1/audio/transcriptions", header, body);
        Link::asked(&policy(source), &request).request().body
    };
    let rule = format!("{MASK_CANARY}on = 'request'");
    let end = "\r\n--b--\r\n";
    for field in [r#"name="prompt""#, r#"name="a; filename=b""#, r#"name="a"; filename="""#] {
        let body = form(field, CANARY, end);
        assert!(received(&rule, &body) == form(field, "[REDACTED]", end), "{field}");
        assert!(received(CHECK_OFF, &body) == body);
    }
    // Without its last boundary, it is not certain what a server takes for a file.
    let received = received(&rule, &form("name=a", "so", ""));
    assert!(!received.windows(CANARY.len()).any(|bytes| bytes == CANARY.as_bytes()));
}
