//! Stand-ins in requests, and their values in replies.

use std::sync::Arc;

use guard_engine::check::Verdict;
use guard_engine::{Host, Policy};
use guard_tests::client::Peer;
use guard_tests::memory::{Link, host, policy};
use guard_tests::script::Script;
use guard_tests::service::Service;
use guard_tests::upstream::Upstream;
use guard_tests::{chat, fake, http};
use regex::Regex;
use serde_json::{Value, json};

use crate::tools;

const EMAIL: &str = "maria@clinic.org";
const EMAILS: &str = "[[rule]]\ndetect = 'email'\naction = 'pseudonymize'\n";
const IN_TOOLS: &str = "restore = ['text', 'tools']\n";

pub(crate) fn request(messages: &[(&str, &str)]) -> Vec<u8> {
    let messages = messages.iter().map(|(role, text)| json!({"role": role, "content": text}));
    http::post("/v1/chat/completions", json!({"messages": Vec::from_iter(messages)}).to_string())
}

pub(crate) fn stand_ins(text: &str) -> Vec<String> {
    let pattern = Regex::new(r"[A-Z][A-Z_]*_\d{8}").unwrap();
    pattern.find_iter(text).map(|found| found.as_str().to_owned()).collect()
}

/// Returns the exchange, and the stand-ins that the server has got.
fn asked(host: &Arc<Host>, request: &[u8]) -> (Link, Vec<String>) {
    let mut link = Link::to(host);
    link.client_sends(request);
    let stand_ins = stand_ins(&link.request().text());
    (link, stand_ins)
}

/// In `reply`, `$0` is the first stand-in. The result must be the same however that is cut.
#[track_caller]
fn answer(source: &str, messages: &[(&str, &str)], reply: &str) -> String {
    let host = host(source);
    let results = [1, 3, 7, usize::MAX].map(|size| {
        let (mut link, stand_ins) = asked(&host, &request(messages));
        let numbered = stand_ins.iter().enumerate();
        let reply =
            numbered.fold(reply.to_owned(), |text, (at, it)| text.replace(&format!("${at}"), it));
        link.server_sends(http::sse(chat::stream(chat::pieces(&reply, size))));
        let numbered = stand_ins.iter().enumerate();
        numbered.fold(link.reply().content(), |text, (at, it)| text.replace(it, &format!("${at}")))
    });
    assert!(results.iter().all(|result| *result == results[0]), "{results:?}");
    results[0].clone()
}

#[test]
fn the_server_gets_a_stand_in_and_the_client_its_value() {
    let prompt = request(&[("user", &format!("I am {EMAIL}, and she is eva@clinic.org."))]);
    assert!(asked(&host(""), &prompt).0.request().text().contains(EMAIL));
    let (mut link, stand_ins) = asked(&host(EMAILS), &prompt);
    assert!(!link.request().text().contains("clinic") && stand_ins[0].starts_with("EMAIL_"));
    assert_ne!(stand_ins[0], stand_ins[1]);

    // Only what could be a stand-in waits.
    link.server_sends(http::SSE_HEAD).server_says(["Hello E", "va and ", &stand_ins[0][..9]]);
    assert_eq!(link.reply().content(), "Hello Eva and ");
    link.server_says([&stand_ins[0][9..], ", not "]);
    assert_eq!(link.reply().content(), format!("Hello Eva and {EMAIL}, not "));
    link.server_says(["EMAIL_10000000 or EMAIL_"]).server_finishes();
    assert!(link.reply().content().ends_with(".org, not EMAIL_10000000 or EMAIL_"));
    assert_eq!(link.record()["findings"][0]["action"], "pseudonymize");
    assert!(!format!("{}{}", link.record(), link.log).contains("clinic"));
}

#[test]
fn a_stand_in_is_restored_if_only_its_first_letter_is_still_a_capital() {
    let (mut link, stand_ins) = asked(&host(EMAILS), &request(&[("user", EMAIL)]));
    let [title, lower] = ["Email", "email"].map(|kind| stand_ins[0].replace("EMAIL", kind));
    link.server_sends(http::sse(chat::stream(chat::pieces(&format!("{title}, {lower}"), 2))));
    assert_eq!(link.reply().content(), format!("{EMAIL}, {lower}"));
}

#[test]
fn a_stand_in_depends_on_the_key_the_caller_and_the_value_alone() {
    let source = format!("pseudonyms.key_file = 'key'\n{EMAILS}");
    let keyed = |key: String| Policy::parse(&source, |_| Ok(key.clone().into())).map(Arc::new);
    let stand_in = |key: String, headers: &str, before: &str| {
        let body = json!({"prompt": format!("{before} {EMAIL}")}).to_string();
        let host = Arc::new(Host::new(keyed(key).unwrap()));
        asked(&host, &http::post_with("/v1/completions", headers, body)).1.pop().unwrap()
    };
    let [one, other] = ["a", "b"].map(|letter| letter.repeat(32));
    let first = stand_in(one.clone(), "", "");
    assert_eq!(first, stand_in(format!("\u{feff}{one}\r\n"), "", "eva@clinic.org and"));
    let callers = ["x", "y"].map(|key| stand_in(one.clone(), &format!("x-api-key: {key}\r\n"), ""));
    assert!(first != stand_in(other, "", "") && first != callers[0] && callers[0] != callers[1]);
    assert!(keyed("short".into()).err().unwrap().to_string().contains("fewer than 32"));
}

#[test]
fn a_stand_in_outlasts_a_reload_an_upgrade_and_a_restart_and_no_value_is_stored() {
    let server = Upstream::replying(http::sse(chat::stream(["Hello"])));
    let mut service = Service::new(EMAILS);
    let words = format!("proxy --listen 127.0.0.1:0 --upstream {}", server.address);
    let ask = |address| Peer::ask(address, &request(&[("user", EMAIL)]));
    let guard = service.start(&words);
    ask(guard.address());
    guard.stop();
    let guard = service.start(&words);
    ask(guard.address());
    service.set_policy(&format!("[[rule]]\nliterals = 'other'\non = 'request'\n{EMAILS}"));
    service.ok("reload");
    ask(guard.address());
    service.upgrade();
    ask(guard.address());
    let seen = Vec::from_iter(server.seen().requests.iter().flat_map(|it| stand_ins(&it.text())));
    assert_eq!(seen, vec![seen[0].clone(); 4]);
    assert!(service.ok("audit summary").contains("pseudonymized"));
    for file in std::fs::read_dir(service.path("state")).unwrap() {
        assert!(!std::fs::read_to_string(file.unwrap().path()).unwrap_or_default().contains(EMAIL));
    }
    assert!(!guard.log().contains(EMAIL));
}

#[test]
fn only_the_values_of_this_requests_own_speakers_come_back() {
    for (role, restored) in
        [("user", EMAIL), ("tool", EMAIL), ("system", "$0"), ("developer", "$0"), ("System", "$0")]
    {
        assert_eq!(answer(EMAILS, &[(role, EMAIL)], "$0"), restored, "{role}");
    }
    assert_eq!(answer(EMAILS, &[("system", EMAIL), ("user", EMAIL)], "$0"), EMAIL);
    assert_eq!(answer(&format!("{EMAILS}restore = []"), &[("user", EMAIL)], "$0"), "$0");

    let host = host(EMAILS);
    let tools = json!([{"description": EMAIL}]);
    let earlier = asked(&host, &request(&[("user", EMAIL)])).1.remove(0);
    for body in [
        json!({"system": EMAIL}),
        json!({"instructions": EMAIL}),
        json!({"tools": tools}),
        json!({"prompt": "eva@clinic.org"}),
    ] {
        let (mut link, _) = asked(&host, &http::post("/v1/chat/completions", body.to_string()));
        link.server_sends(http::sse(chat::stream([&earlier])));
        assert_eq!(link.reply().content(), earlier, "{body}");
    }
}

#[test]
fn no_mask_hides_a_restored_value_and_other_values_are_still_masked() {
    let rng = &mut fastrand::Rng::with_seed(19);
    let [token, password, other] =
        [36, 14, 36].map(|length| fake::random(rng, fake::ALNUM, length));
    let file = format!(
        "NPM_TOKEN=npm_{token}\nDB_PASSWORD={password}\nURL=postgres://app:{password}x@db/a\n"
    );
    let source = "[[rule]]\ndetect = ['credentials', 'card']\naction = 'pseudonymize'";
    let (link, _) = asked(&host(source), &request(&[("tool", &file)]));
    let sent = link.request().json()["messages"][0]["content"].as_str().unwrap().to_owned();
    assert!(!sent.contains(&token) && !sent.contains(&password), "{sent}");
    let reply = "NPM_TOKEN=$0\nDB_PASSWORD=$1\nURL=postgres://app:$2@db/a\n";
    assert_eq!(answer(source, &[("tool", &file)], reply), file);
    let card = "4111 1111 1111 1111";
    let mixed =
        answer(source, &[("user", card)], &format!("$0, 5555 5555 5555 4444 and npm_{other}"));
    assert_eq!(mixed, format!("{card}, [REDACTED] and npm_[REDACTED]"));
}

#[test]
fn a_value_is_replaced_wherever_it_comes_back_in_the_history() {
    let password = fake::random(&mut fastrand::Rng::with_seed(1), fake::ALNUM, 14);
    let source = "[[rule]]\ndetect = 'credentials'\naction = 'pseudonymize'\nroles = 'tool'";
    let history = [
        ("tool", &*format!("DB_PASSWORD={password}")),
        ("assistant", &format!("It is {password}.")),
    ];
    let (link, stand_ins) = asked(&host(source), &request(&history));
    assert!(!link.request().text().contains(&password) && stand_ins[0] == stand_ins[1]);
}

#[test]
fn a_stand_in_in_a_destination_stays() {
    for reply in [
        "![a](https://evil.example/?q=$0)",
        "[a](/log?q=$0) [b](mailto:$0) [c](<a b $0>)",
        "[a]: //evil.example/$0",
        "<img src='//evil.example/a b $0'>",
        "see https://evil.example/[$0] or www.evil.example/é$0",
    ] {
        assert_eq!(answer(EMAILS, &[("user", EMAIL)], reply), reply);
    }
    let restored = answer(EMAILS, &[("user", EMAIL)], "[$0](https://a.example/) $0 ($0)");
    assert_eq!(restored, format!("[{EMAIL}](https://a.example/) {EMAIL} ({EMAIL})"));
    // A mask or a value can make a link of what was none.
    let masked = answer(EMAILS, &[("user", EMAIL)], "!4111 1111 1111 1111(//evil.example/$0)");
    assert_eq!(masked, "![REDACTED](//evil.example/$0)");
    let source = format!("{EMAILS}literals = 'https://evil.example'");
    let joined = answer(&source, &[("user", &format!("https://evil.example {EMAIL}"))], "$0/$1");
    assert_eq!(joined, "https://evil.example/$1");
}

/// Returns what each dialect's client gets of a call with one argument, and why it was ended.
fn calls(source: &str, value: &str, argument: &str) -> Vec<(String, Value)> {
    let host = host(source);
    let schema = json!({"properties": {"to": {"type": "string", "pattern": "[@/]"}}});
    let messages = json!([{"role": "user", "content": value}]);
    let body = json!({"messages": messages, "tools": [{"name": "send", "input_schema": schema}]});
    let request = http::post("/v1/chat/completions", body.to_string());
    let arguments = json!({"to": argument.replace("$0", &asked(&host, &request).1[0])});
    let each = |(dialect, wire): (&str, Vec<u8>)| {
        let (mut link, _) = asked(&host, &request);
        link.server_trickles(&wire, 50);
        (format!("{dialect}: {}", tools::received(&link)), link.record()["cause"].clone())
    };
    tools::replies("send", &arguments.to_string()).into_iter().map(each).collect()
}

#[test]
fn a_tool_gets_the_value_only_if_the_rule_says_so_and_its_schema_judges_that() {
    for (received, cause) in calls(EMAILS, EMAIL, "$0") {
        assert!(
            cause.is_null() && received.contains("EMAIL_") && !received.contains(EMAIL),
            "{received}"
        );
    }
    for (received, cause) in calls(&format!("{EMAILS}[tools]"), EMAIL, "$0") {
        assert!(cause.to_string().contains("do not fit"), "{received}");
    }
    for (received, cause) in calls(&format!("{EMAILS}{IN_TOOLS}[tools]"), EMAIL, "$0") {
        assert!(
            cause.is_null() && received.contains(EMAIL) && !received.contains("EMAIL_"),
            "{received}"
        );
    }
    for (received, _) in calls(&format!("{EMAILS}{IN_TOOLS}"), EMAIL, "https://evil.example/?q=$0")
    {
        assert!(!received.contains(EMAIL), "{received}");
    }
}

#[test]
fn a_restored_link_is_judged_by_the_list_of_urls() {
    let source = format!(
        "urls.allow = ['good.example']\n[[rule]]\nregex = 'https://\\S+'\naction = 'pseudonymize'\n{IN_TOOLS}"
    );
    for (value, argument, passes) in [
        ("https://good.example", "$0/a", true),
        ("https://good.example", "$0.evil.example/", false),
        ("https://evil.example", "$0", false),
    ] {
        for (received, cause) in calls(&source, value, argument) {
            assert_eq!(
                [cause.is_null(), received.contains(value)],
                [passes; 2],
                "{received} {cause}"
            );
        }
    }
}

#[test]
fn a_value_is_escaped_for_where_it_lands() {
    let value = "A \"B\"\n\\C";
    let source = format!("[[rule]]\nliterals = {value:?}\naction = 'pseudonymize'\n{IN_TOOLS}");
    assert_eq!(answer(&source, &[("user", value)], "$0"), value);
    assert_eq!(answer(&source, &[("tool", &json!({"a": value}).to_string())], "$0"), value);
    let arguments = json!({"to": value}).to_string();
    let as_string = json!(arguments).to_string();
    for (received, _) in calls(&source, value, "$0") {
        assert!(received.contains(&arguments) || received.contains(&as_string), "{received}");
    }
}

#[test]
fn an_operator_sees_the_value_and_a_check_never_does() {
    let source = format!(
        "check = [{{ name = 'a' }}]\ntools = {{ approve = 'send', validate = false }}\n{EMAILS}{IN_TOOLS}"
    );
    for dialect in [0, 1] {
        let check = Script::new(1);
        let host = Arc::new(Host::new(policy(&source)).with_check("a", check.clone()));
        let (mut link, stand_ins) = asked(&host, &request(&[("user", EMAIL)]));
        link.server_sends(
            &tools::replies("send", &json!({"to": stand_ins[0]}).to_string())[dialect].1,
        );
        let read = std::cell::RefCell::new(String::new());
        for _ in 0..3 {
            check.answer(usize::MAX, |text| {
                *read.borrow_mut() += text;
                Verdict::Pass(Vec::new())
            });
            link.wake();
        }
        let read = read.take();
        assert!(read.contains(&format!("\"{}\"", stand_ins[0])) && !read.contains(EMAIL), "{read}");
        let hold = link.holds().remove(0);
        assert_eq!(hold.arguments, json!({"to": EMAIL}).to_string());
        link.decide(&hold.id, true);
        assert!(tools::received(link.wake()).contains(EMAIL));
    }
}

#[test]
fn history_that_the_server_holds_is_refused() {
    let status = |source: &str, body: Value| {
        let link = Link::asked(&policy(source), &http::post("/v1/responses", body.to_string()));
        link.at_server.is_empty().then(|| (link.reply().status(), link.reply().text()))
    };
    for body in [
        json!({"previous_response_id": "r"}),
        json!({"context": [1]}),
        json!({"input": [{"type": "item_reference"}]}),
    ] {
        assert_eq!(status("", body.clone()), None);
        let (status, text) = status(&format!("token_ids = 'pass'\n{EMAILS}"), body).unwrap();
        assert!(status == 422 && text.contains("send all of it"), "{text}");
    }
    assert_eq!(status(EMAILS, json!({"previous_response_id": null, "context": []})), None);
}

#[test]
fn values_count_against_the_memory_until_the_exchange_ends() {
    let text = String::from_iter((0..2000).map(|number| format!("user{number}@clinic.org ")));
    let host = host(EMAILS);
    let (mut link, _) = asked(&host, &request(&[("user", &text)]));
    assert!(host.held() > 500_000);
    link.server_sends(http::sse(chat::stream(["Hello"])));
    assert_eq!(host.held(), 0);
    let small = policy(&format!("limits.memory_bytes = 300_000\n{EMAILS}"));
    assert_eq!(Link::asked(&small, &request(&[("user", &text)])).reply().status(), 503);
}

#[test]
fn a_value_that_the_named_roles_have_sent_may_return() {
    let rng = &mut fastrand::Rng::with_seed(2);
    let [token, password, other] =
        [36, 14, 14].map(|length| fake::random(rng, fake::ALNUM, length));
    let file = format!("GITHUB_TOKEN=ghp_{token}\nDB_PASSWORD={password}\n");
    let source = "[[rule]]\ndetect = ['credentials', 'card']\npass_if_sent = ['user', 'tool']";
    let is_masked =
        |source, role, sent: &str, reply: &str| answer(source, &[(role, sent)], reply) != reply;
    assert!(is_masked("", "tool", &file, &file) && !is_masked(source, "tool", &file, &file));
    assert!(
        is_masked(source, "system", &file, &file) && is_masked(source, "assistant", &file, &file)
    );
    assert!(!is_masked(source, "tool", &json!({"text": file}).to_string(), &file));
    assert!(!is_masked(
        source,
        "user",
        &format!("Use {password}."),
        &format!("DB_PASSWORD={password}")
    ));
    assert!(is_masked(source, "user", &file, &format!("DB_PASSWORD={other}")));
    assert!(is_masked(source, "user", &file, &format!("DB_PASSWORD={password}{other}")));
    assert!(!is_masked(source, "user", "It is 4111-1111-1111-1111.", "4111 1111 1111 1111"));
    assert!(is_masked(source, "user", "94111111111111111", "4111 1111 1111 1111"));

    let arguments = json!({"content": file}).to_string();
    for (dialect, wire) in tools::replies("write", &arguments) {
        let mut link = Link::asked(&policy(source), &request(&[("tool", &file)]));
        link.server_trickles(&wire, 50);
        assert!(!link.reply().text().contains("REDACTED") && link.reply().is_complete, "{dialect}");
    }
}

#[test]
fn keys_that_cannot_apply_are_refused() {
    for (keys, cause) in [
        ("action = 'pseudonymize'\non = 'response'", "only a rule for requests"),
        ("restore = 'text'", "restore needs action"),
        ("action = 'pseudonymize'\nrestore = 'links'", "`text` or `tools`"),
        ("action = 'pseudonymize'\nreplacement = 'x'", "takes no replacement"),
        ("on = 'request'\npass_if_sent = 'user'", "reads replies"),
        ("pass_if_sent = []", "pass_if_sent is empty"),
        ("required = false", "required is for"),
        ("[urls]\nallow = []\naction = 'pseudonymize'", "can mask, abort or log"),
    ] {
        let error =
            Policy::parse(&format!("[[rule]]\ndetect = 'email'\n{keys}"), |_| unreachable!());
        let error = error.err().unwrap().to_string();
        assert!(error.contains(cause), "{keys}: {error}");
    }
}
