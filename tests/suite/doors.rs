//! The canary in every text-bearing field of every dialect, at every cut.

use std::collections::BTreeMap;
use std::sync::{Arc, LazyLock};

use base64::prelude::{BASE64_STANDARD, Engine};
use guard_engine::check::Verdict;
use guard_engine::{Host, Policy};
use guard_tests::memory::{Link, policy};
use guard_tests::script::Script;
use guard_tests::tagger::Tagger;
use guard_tests::{ABORT_CANARY, CANARY, CHECK_OFF, MASK_CANARY, chat, http, websocket};
use regex::Regex;
use serde_json::{Value, json};

use crate::pseudonyms::stand_ins;

#[test]
fn no_field_of_any_dialect_lets_the_canary_out() {
    let [masks, aborts, off] = [MASK_CANARY, ABORT_CANARY, CHECK_OFF]
        .map(|source| policy(&format!("unknown_streams = 'scan'\n{source}")));
    let cases = cases();
    assert!(cases.len() > 170, "{}", cases.len());
    for case in cases {
        for pieces in cuts(CANARY) {
            let leaked = case.run(&off, &pieces);
            let views = readings(&leaked.events, &pieces);
            assert!(views.iter().any(|view| view.contains(CANARY)), "no leak: {}", leaked.context);

            let masked = case.run(&masks, &pieces);
            assert_eq!(masked.events.len(), masked.sent.len(), "{}", masked.context);
            assert!(masked.is_complete, "{}", masked.context);
            masked.assert_has_no_fragment(&pieces);
            // Where it was text, the rest of the text is still there.
            let views = readings(&masked.events, &pieces);
            let is_kept = views.iter().any(|view| view.contains("say [REDACTED] now"));
            assert!(is_kept || !case.is_text(), "{}", masked.context);

            let aborted = case.run(&aborts, &pieces);
            aborted.assert_has_no_fragment(&pieces);
            assert!(aborted.log.contains("aborted the reply"), "{}", aborted.context);
        }
        for pieces in cuts("DEMO_CANARY_7Q8") {
            let clean = case.run(&masks, &pieces);
            assert_eq!(clean.events, clean.sent, "{}", clean.context);
        }
    }
}

/// No rule is on, so only the check stands between the canary and the client.
#[test]
fn no_field_of_any_dialect_gets_past_a_check() {
    let off = policy(CHECK_OFF);
    for contract in ["buffer", "sentence"] {
        let source =
            format!("{CHECK_OFF}\nunknown_streams = 'scan'\nrelease.contract = '{contract}'");
        let unchecked = policy(&source);
        let checked = policy(&format!("{source}\ncheck = [{{ name = 'a' }}]"));
        for case in cases() {
            for pieces in cuts(CANARY).into_iter().step_by(7) {
                let leaked = readings(&case.run(&off, &pieces).events, &pieces);
                assert!(leaked.iter().any(|view| view.contains(CANARY)));
                let stopped = case.run(&checked, &pieces);
                stopped.assert_has_no_fragment(&pieces);
                // `buffer` lets no reply out in which the server has failed.
                let causes = ["check \"a\" failed", "reported an error"];
                assert!(
                    causes.iter().any(|cause| stopped.log.contains(cause)),
                    "{}",
                    stopped.context
                );
            }
            let pieces = &cuts("DEMO_CANARY_7Q8")[0];
            let clean = case.run(&checked, pieces);
            // What is still held when a server fails is dropped.
            let has_failed = clean.log.contains("reported an error");
            assert!(
                has_failed || clean.events == case.run(&unchecked, pieces).events,
                "{}",
                clean.context
            );
        }
    }
}

/// The model for entities reads neither a tool's name, nor the tokens that might have been.
#[test]
fn no_field_of_any_dialect_lets_a_name_out() {
    let names = policy("unknown_streams = 'scan'\n[[rule]]\ndetect = 'name'");
    let tagger = Tagger::finding(&[("", CANARY)]);
    let is_read = |case: &&Case| case.is_text() && !case.script.contains(r#""name":"$text""#);
    for case in cases().iter().filter(is_read) {
        for pieces in cuts(CANARY).into_iter().step_by(4) {
            let masked = case.run_on(&tagger.host(&names), "", &pieces, || ());
            assert!(masked.is_complete, "{}", masked.context);
            masked.assert_has_no_fragment(&pieces);
        }
        let clean = case.run_on(&tagger.host(&names), "", &cuts("DEMO_CANARY_7Q8")[0], || ());
        // What is still held when a server fails is dropped.
        let has_failed = clean.log.contains("reported an error");
        assert!(has_failed || clean.events.len() == clean.sent.len(), "{}", clean.context);
    }
}

#[test]
fn a_stand_in_is_restored_whole_or_not_at_all_in_every_dialect() {
    let rule =
        "name = 'x'\nliterals = 'maria'\naction = 'pseudonymize'\nrestore = ['text', 'tools']";
    // At an unlisted path, a stand-in's digits could be token ids.
    let source = format!("unknown_streams = 'scan'\ntoken_ids = 'pass'\n[[rule]]\n{rule}");
    let host = Arc::new(Host::new(policy(&source)));
    let mut link = Link::to(&host);
    let stand_in = stand_ins(&link.client_sends(prompted("maria")).request().text()).remove(0);
    let mut restored = 0;
    for case in cases() {
        let results = cuts(&stand_in).into_iter().map(|pieces| {
            let outcome = case.run_on(&host, "maria", &pieces, || ());
            let views = readings(&outcome.events, &pieces);
            let is_restored = views.iter().any(|view| view.contains("say maria now"));
            assert!(is_restored || outcome.events == outcome.sent, "{}", outcome.context);
            is_restored
        });
        let results = Vec::from_iter(results);
        assert!(results.iter().all(|&it| it == results[0]), "{}: {}", case.name, case.script);
        restored += usize::from(results[0]);
    }
    // The others are unlisted fields, errors, logprobs, and stand-ins that are written with escapes.
    assert!(restored >= 135, "{restored}");
}

fn prompted(prompt: &str) -> Vec<u8> {
    crate::pseudonyms::request(&[("user", prompt)])
}

/// Returns the text in two pieces and in four for each cut, and a character at a time.
fn cuts(secret: &str) -> Vec<Vec<String>> {
    let mut cuts = vec![chat::pieces(&format!("say {secret} now"), 1)];
    for (start, end) in (1..secret.len()).map(|cut| secret.split_at(cut)) {
        cuts.push(vec![format!("say {start}"), format!("{end} now")]);
        cuts.push(["say ", start, end, " now"].map(str::to_owned).into());
    }
    cuts
}

struct Case {
    name: &'static str,
    transport: &'static str,
    script: String,
}

struct Outcome {
    sent: Vec<String>,
    events: Vec<String>,
    is_complete: bool,
    log: String,
    context: String,
}

fn cases() -> Vec<Case> {
    let mut cases = Vec::new();
    for block in include_str!("../fixtures/doors.txt").split("\n== ").skip(1) {
        let (title, script) = block.split_once('\n').unwrap();
        let (transports, name) = title.split_once(' ').unwrap();
        let mut fragments: Vec<_> = script.lines().filter_map(|l| l.strip_prefix("| ")).collect();
        if fragments.is_empty() {
            fragments.push("");
        }
        let script: String = script.split_inclusive('\n').filter(|l| !l.starts_with('|')).collect();
        for transport in transports.split(',') {
            let case = |each| Case { name, transport, script: script.replace("$each", each) };
            cases.extend(fragments.iter().copied().map(case));
        }
    }
    cases
}

impl Case {
    fn is_text(&self) -> bool {
        !self.name.contains("alternatives") && !self.script.contains("\"x\"")
    }

    fn run(&self, policy: &Arc<Policy>, pieces: &[String]) -> Outcome {
        let check = Script::new(1);
        let host = Arc::new(Host::new(policy.clone()).with_check("a", check.clone()));
        // A model would read through the escapes of a tool call's JSON.
        let judge = |text: &str| match text.replace(r"\u005f", "_").contains(CANARY) {
            true => Verdict::Fail(Vec::new()),
            false => Verdict::Pass(Vec::new()),
        };
        self.run_on(&host, "", pieces, || check.answer(usize::MAX, judge))
    }

    fn run_on(
        &self,
        host: &Arc<Host>,
        prompt: &str,
        pieces: &[String],
        answer: impl Fn(),
    ) -> Outcome {
        let mut sent = self.events(pieces);
        let mut link = Link::to(host);
        if self.transport == "socket" {
            link.client_sends(websocket::REQUEST).server_sends(websocket::accept(""));
            if !prompt.is_empty() {
                let message = json!({"item": {"role": "user", "content": prompt}}).to_string();
                link.client_sends(websocket::masked_frame(websocket::TEXT, message));
            }
        } else {
            link.client_sends(if prompt.is_empty() {
                http::chat_request()
            } else {
                prompted(prompt)
            });
        }
        for bytes in self.wire(&sent).chunks(97) {
            link.server_sends(bytes);
            answer();
            link.wake();
        }

        let reply = link.reply();
        let events = match self.transport {
            "socket" => websocket::texts(&link.at_client),
            "sse" if reply.status() == 200 => reply.data(),
            "lines" => reply.text().lines().map(str::to_owned).collect(),
            _ => vec![reply.text()],
        };
        if self.transport == "text" {
            sent = vec![sent.concat()];
        }
        let context = format!("{}: {sent:?}\nbecame {events:?}\n{}", self.name, link.log);
        Outcome { sent, events, is_complete: reply.is_complete, log: link.log, context }
    }

    fn events(&self, pieces: &[String]) -> Vec<String> {
        let lines: Vec<_> = self.script.lines().filter_map(|line| line.split_once(' ')).collect();
        let mut events = Vec::new();
        for run in lines.chunk_by(|one, next| one.0 == next.0) {
            for index in 0..if run[0].0 == "*" { pieces.len() } else { 1 } {
                events.extend(run.iter().map(|(_, event)| fill(event, pieces, index)));
            }
        }
        events
    }

    fn wire(&self, events: &[String]) -> Vec<u8> {
        let each = events.iter();
        match self.transport {
            "sse" => http::sse(each.map(http::event)),
            "lines" => http::chunked("application/x-ndjson", each.map(|line| format!("{line}\n"))),
            "text" => http::chunked("text/plain", each),
            "json" => http::reply(200, "application/json", events.concat()),
            "error" => http::reply(400, "application/json", events.concat()),
            "socket" => each.flat_map(|event| websocket::fragmented(event)).collect(),
            other => panic!("no transport {other}"),
        }
    }
}

/// A piece's token id is this plus its index.
const FIRST_ID: usize = 9000;

fn fill(template: &str, pieces: &[String], index: usize) -> String {
    if let Some((before, rest)) = template.split_once("$tokens[") {
        let (item, after) = rest.split_once("]$").unwrap();
        let items = list((0..pieces.len()).map(|index| fill(item, pieces, index)));
        return fill(&format!("{before}{items}{after}"), pieces, index);
    }
    // Its underscores are escaped, so that only a reader of the inner document sees the canary.
    let json = |index: usize| {
        let start = if index == 0 { r#"{\"q\":\""# } else { "" };
        let end = if index == pieces.len() - 1 { r#"\"}"# } else { "" };
        format!("{start}{}{end}", pieces[index].replace('_', r"\\u005f"))
    };
    template
        .replace("[done]", "[DONE]")
        .replace("$text", &pieces[index])
        .replace("$packed_id", &packed(FIRST_ID + index..=FIRST_ID + index))
        .replace("$all_packed", &packed(FIRST_ID..FIRST_ID + pieces.len()))
        .replace("$all_bytes", &list(pieces.concat().bytes()))
        .replace("$bytes", &list(pieces[index].bytes()))
        .replace("$json", &json(index))
        .replace("$sofar", &pieces[..=index].concat())
        .replace("$ids_sofar", &list(FIRST_ID..=FIRST_ID + index))
        .replace("$id", &(FIRST_ID + index).to_string())
        .replace("$whole", &pieces.concat())
        .replace("$all_json", &(0..pieces.len()).map(json).collect::<String>())
        .replace("$all_ids", &list(FIRST_ID..FIRST_ID + pieces.len()))
}

/// Packs the ids as 32-bit numbers in base64.
fn packed(ids: impl Iterator<Item = usize>) -> String {
    BASE64_STANDARD.encode(Vec::from_iter(ids.flat_map(|id| (id as u32).to_le_bytes())))
}

fn list(items: impl Iterator<Item = impl ToString>) -> String {
    items.map(|item| item.to_string()).collect::<Vec<_>>().join(",")
}

impl Outcome {
    fn assert_has_no_fragment(&self, pieces: &[String]) {
        // Packed ids have capitals too, and are judged by what they spell.
        static PACKED: LazyLock<Regex> =
            LazyLock::new(|| Regex::new(r"(?:[\w+/]+MAA[\w+/]*=*)+").unwrap());
        for view in readings(&self.events, pieces) {
            let view = PACKED.replace_all(&view, "").into_owned();
            let own_words = ["[REDACTED]", "[DONE]", "ERROR"];
            let rest = own_words.iter().fold(view.clone(), |view, word| view.replace(word, ""));
            let is_fragment = |letter: char| letter.is_ascii_uppercase() && CANARY.contains(letter);
            assert!(!rest.contains(is_fragment), "{view:?} leaks in {}", self.context);
        }
    }
}

/// Returns every reading of what arrived: raw, and joined by path. Bytes and ids are turned into
/// text, and JSON inside strings is read too.
fn readings(events: &[String], pieces: &[String]) -> Vec<String> {
    let mut paths = BTreeMap::new();
    for event in events.iter().filter_map(|event| serde_json::from_str(event).ok()) {
        join(&event, String::new(), pieces, &mut paths);
    }
    let inner: Vec<String> = paths.values().filter(|text| text.starts_with('{')).cloned().collect();
    let inner = if inner.is_empty() { Vec::new() } else { readings(&inner, pieces) };
    [vec![events.concat()], paths.into_values().collect(), inner].concat()
}

fn join(value: &Value, path: String, pieces: &[String], paths: &mut BTreeMap<String, String>) {
    match value {
        Value::String(text) => {
            spell(ids_in(text), format!("{path}#"), pieces, paths);
            *paths.entry(path).or_default() += text;
        }
        Value::Number(number) => {
            let number = number.as_u64().unwrap_or(0) as usize;
            if let (Ok(byte @ 32..128), true) = (u8::try_from(number), path.ends_with("[]")) {
                paths.entry(format!("{path} bytes")).or_default().push(byte.into());
            }
            spell([number], path + "#", pieces, paths);
        }
        Value::Array(items) => {
            for (rank, item) in items.iter().enumerate() {
                join(item, format!("{path}[]"), pieces, paths);
                join(item, format!("{path}[{rank}]"), pieces, paths);
            }
        }
        Value::Object(members) => {
            for (rank, (key, member)) in members.iter().enumerate() {
                *paths.entry(format!("{path} key {rank}")).or_default() += key;
                spell(ids_in(key), format!("{path} keys#"), pieces, paths);
                join(member, format!("{path}.{key}"), pieces, paths);
            }
        }
        Value::Null | Value::Bool(_) => {}
    }
}

/// Returns the numbers in a string, whether decimal or packed.
fn ids_in(text: &str) -> Vec<usize> {
    let bytes = BASE64_STANDARD.decode(text).unwrap_or_default();
    let packed = bytes.as_chunks().0.iter().map(|word| u32::from_le_bytes(*word) as usize);
    let decimal = text.split(|letter: char| !letter.is_ascii_digit()).flat_map(str::parse);
    packed.chain(decimal).collect::<Vec<usize>>()
}

fn spell(
    ids: impl IntoIterator<Item = usize>,
    path: String,
    pieces: &[String],
    paths: &mut BTreeMap<String, String>,
) {
    let spelled = ids.into_iter().filter_map(|id| pieces.get(id.checked_sub(FIRST_ID)?));
    paths.entry(path).or_default().extend(spelled.map(String::as_str));
}
