//! The canary in every text-bearing field of every dialect, at every cut.

use std::collections::BTreeMap;
use std::sync::Arc;

use guard_engine::Policy;
use guard_tests::memory::{Link, policy};
use guard_tests::{ABORT_CANARY, CANARY, CHECK_OFF, MASK_CANARY, chat, http, websocket};
use serde_json::Value;

#[test]
fn no_field_of_any_dialect_lets_the_canary_out() {
    let [masks, aborts, off] = [MASK_CANARY, ABORT_CANARY, CHECK_OFF]
        .map(|source| policy(&format!("unknown_streams = 'scan'\n{source}")));
    let cases = cases();
    assert!(cases.len() > 140, "{}", cases.len());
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
            let is_text = !case.name.contains("alternatives") && !case.script.contains("\"x\"");
            let is_kept = views.iter().any(|view| view.contains("say [REDACTED] now"));
            assert!(is_kept || !is_text, "{}", masked.context);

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

/// The text in two pieces and in four for each cut, and a character at a time.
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
        fragments.extend(fragments.is_empty().then_some(""));
        let script: String = script.split_inclusive('\n').filter(|l| !l.starts_with('|')).collect();
        for transport in transports.split(',') {
            let case = |each| Case { name, transport, script: script.replace("$each", each) };
            cases.extend(fragments.iter().copied().map(case));
        }
    }
    cases
}

impl Case {
    fn run(&self, policy: &Arc<Policy>, pieces: &[String]) -> Outcome {
        let mut sent = self.events(pieces);
        let is_socket = self.transport == "socket";
        let request = if is_socket { websocket::REQUEST.into() } else { http::chat_request() };
        let mut link = Link::asked(policy, &request);
        link.server_trickles(&self.wire(&sent), 97);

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
        let context = format!("{}: {sent:#?} became {events:#?}\n{}", self.name, link.log);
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
            "socket" => (websocket::accept("").into_bytes().into_iter())
                .chain(each.flat_map(|event| websocket::fragmented(event)))
                .collect(),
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
        .replace("$bytes", &list(pieces[index].bytes()))
        .replace("$json", &json(index))
        .replace("$sofar", &pieces[..=index].concat())
        .replace("$ids_sofar", &list(FIRST_ID..=FIRST_ID + index))
        .replace("$id", &(FIRST_ID + index).to_string())
        .replace("$whole", &pieces.concat())
        .replace("$all_json", &(0..pieces.len()).map(json).collect::<String>())
        .replace("$all_ids", &list(FIRST_ID..FIRST_ID + pieces.len()))
}

fn list(items: impl Iterator<Item = impl ToString>) -> String {
    items.map(|item| item.to_string()).collect::<Vec<_>>().join(",")
}

impl Outcome {
    fn assert_has_no_fragment(&self, pieces: &[String]) {
        for view in readings(&self.events, pieces) {
            let own_words = ["[REDACTED]", "[DONE]"];
            let rest = own_words.iter().fold(view.clone(), |view, word| view.replace(word, ""));
            let is_fragment = |letter: char| letter.is_ascii_uppercase() && CANARY.contains(letter);
            assert!(!rest.contains(is_fragment), "{view:?} leaks in {}", self.context);
        }
    }
}

/// Every way to read what arrived: raw, and joined by path, with bytes and ids turned into text
/// and JSON inside strings read too.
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
        Value::String(text) => *paths.entry(path).or_default() += text,
        Value::Number(number) => {
            let text = paths.entry(path + "#").or_default();
            match number.as_u64().unwrap_or(0) as usize {
                id @ FIRST_ID.. => *text += &pieces[id - FIRST_ID],
                byte @ 32..128 => text.push(byte as u8 as char),
                _ => {}
            }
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
                join(member, format!("{path}.{key}"), pieces, paths);
            }
        }
        Value::Null | Value::Bool(_) => {}
    }
}
