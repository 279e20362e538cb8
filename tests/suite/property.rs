//! For any text, rules and cuts, the client gets what masking the whole text would give.

use fastrand::Rng;
use guard_tests::memory::{self, Link};
use guard_tests::{chat, fake, http};
use regex::Regex;
use serde_json::json;

#[test]
fn streams_equal_the_union_of_regex_matches_from_every_start() {
    let mut masked = 0;
    let mut clean = 0;
    for seed in 0..300 {
        let rng = &mut Rng::with_seed(seed);
        let (source, regexes) = rules(rng);
        let policy = memory::policy(&source);
        for _ in 0..10 {
            let texts: Vec<String> = (0..rng.usize(1..4)).map(|_| text(rng)).collect();
            let expected: Vec<String> =
                texts.iter().map(|text| reference(&regexes, text)).collect();
            let context = format!("seed {seed}, texts {texts:?}, policy:\n{source}");
            check(
                rng,
                &mut Link::asked(&policy, &http::chat_request()),
                &texts,
                &expected,
                &context,
            );
            *if texts == expected { &mut clean } else { &mut masked } += 1;
        }
    }
    assert!(masked > 500 && clean > 500, "{masked} masked and {clean} clean is too lopsided");
}

#[test]
fn built_in_detectors_do_not_depend_on_cuts() {
    let deferred = "[[rule]]\ndetect = ['card', 'email', 'phone']\nreplacement = '{rule}{last4}'\nexcept = 'a@b.org'";
    let policies = ["", deferred].map(memory::policy);
    let mut masked = 0;
    for seed in 0..2000 {
        let policy = &policies[seed as usize % 2];
        let rng = &mut Rng::with_seed(seed);
        let parts = [
            fake::card(rng, "4", 16),
            chat::pieces(&fake::card(rng, "51", 16), 4).join(" "),
            format!("sk-{}", fake::random(rng, fake::ALNUM, 48)),
            fake::random(rng, "0123456789", 3),
            "219-09-9999".to_owned(),
        ];
        let parts: Vec<&str> = parts
            .iter()
            .map(String::as_str)
            .chain([" ", " ", "-", ".", "a", "é", "字", "**", "\u{200b}", "１", "@b.org"])
            .collect();
        let texts = [(0..rng.usize(..8))
            .filter_map(|_| rng.choice(parts.iter().copied()))
            .collect::<String>()];
        let expected = [memory::mask(policy, &texts[0])];
        check(
            rng,
            &mut Link::asked(policy, &http::chat_request()),
            &texts,
            &expected,
            &format!("seed {seed}: {texts:?}"),
        );
        masked += usize::from(texts != expected);
    }
    assert!(masked > 200, "{masked}");
}

/// Streams `texts` as interleaved choices, cut at random into tokens, chunks and packets.
fn check(rng: &mut Rng, link: &mut Link, texts: &[String], expected: &[String], context: &str) {
    let body = events(rng, texts).concat();
    let wire = http::sse(cut(rng, body.as_bytes(), 400));
    for packet in cut(rng, &wire, 500) {
        link.server_sends(packet);
    }

    let reply = link.reply();
    assert!(reply.is_complete, "{context}");
    for (index, expected) in expected.iter().enumerate() {
        assert_eq!(reply.content_of(index), *expected, "{context}");
        assert_eq!(reply.finish_reasons(index), ["stop"], "{context}");
    }
    let sent = http::Message::parse(&wire).unwrap();
    let kinds = |message: &http::Message| -> Vec<_> {
        let kind = |data: &String| {
            ["\"stop\"", "usage", "[DONE]", ""].into_iter().find(|kind| data.contains(kind))
        };
        message.data().iter().map(kind).collect()
    };
    assert_eq!(kinds(&reply), kinds(&sent), "{context}");
    if texts == expected {
        assert_eq!(reply.text(), body, "{context}");
    }
}

fn reference(regexes: &[Regex], text: &str) -> String {
    let mut hidden = vec![false; text.len()];
    for (start, _) in text.char_indices() {
        let matches = regexes.iter().filter_map(|regex| regex.find_at(text, start));
        for found in matches.filter(|found| found.start() == start) {
            hidden[found.range()].fill(true);
        }
    }
    let show = |(at, character): (usize, char)| {
        if !hidden[at] {
            character.to_string()
        } else if at > 0 && hidden[at - 1] {
            String::new()
        } else {
            "[REDACTED]".to_owned()
        }
    };
    text.char_indices().map(show).collect()
}

const ALPHABET: &str = "aaabbbc11 \n\"\\€😀";

fn text(rng: &mut Rng) -> String {
    let length = if rng.u8(..10) == 0 { rng.usize(..120) } else { rng.usize(..20) };
    let alphabet = if rng.u8(..8) == 0 { "aaaaaab" } else { ALPHABET };
    fake::random(rng, alphabet, length)
}

fn rules(rng: &mut Rng) -> (String, Vec<Regex>) {
    let mut source = "defaults = false\n".to_owned();
    let mut regexes = Vec::new();
    for _ in 0..rng.usize(1..4) {
        let (key, pattern, regex) = if rng.bool() {
            let length = rng.usize(2..5);
            let literal = fake::random(rng, "aabbc1\"\\€😀", length);
            ("literals", literal.clone(), regex::escape(&literal))
        } else {
            let regex = regex(rng);
            ("regex", regex.clone(), regex)
        };
        let action = if rng.u8(..6) == 0 { "log" } else { "mask" };
        source += &format!("[[rule]]\n{key} = [{}]\naction = '{action}'\n", json!(pattern));
        if action == "mask" {
            regexes.push(Regex::new(&regex).unwrap());
        }
    }
    (source, regexes)
}

fn regex(rng: &mut Rng) -> String {
    let atoms =
        ["a", "b", "c", "1", "€", "😀", "[ab]", "[^a]", ".", r"\s", "(a|ab)", "(ab|a)", "(b1|c)"];
    let repeats = ["", "", "", "+", "*", "?", "+?", "*?", "{2}", "{1,3}"];
    let mut regex = rng.choice(["", "", "", "", "^", "(?m)^", r"(?-u:\b)"]).unwrap().to_owned();
    let required = rng.usize(..2);
    for place in 0..rng.usize(2..4) {
        regex += rng.choice(atoms).unwrap();
        regex += if place == required { "" } else { rng.choice(repeats).unwrap() };
    }
    regex + rng.choice(["", "", "", "", "$", "(?m)$", r"(?-u:\b)"]).unwrap()
}

fn events(rng: &mut Rng, texts: &[String]) -> Vec<String> {
    let mut queues: Vec<Vec<String>> = Vec::new();
    for (index, text) in texts.iter().enumerate() {
        let mut events = vec![chat::finish(index)];
        let mut characters: Vec<char> = text.chars().collect();
        while !characters.is_empty() {
            let token: String = characters
                .split_off(characters.len().saturating_sub(rng.usize(..5)))
                .into_iter()
                .collect();
            let escaped: String =
                token.encode_utf16().map(|unit| format!("\\u{unit:04x}")).collect();
            events.push(match rng.u8(..4) {
                0 => chat::token_of(index, "@").replace('@', &escaped),
                1 => chat::chunk(json!({"delta": {"content": token}, "index": index})),
                _ => chat::token_of(index, &token),
            });
        }
        queues.push(events);
    }
    let mut events = Vec::new();
    while !queues.is_empty() {
        let pick = rng.usize(..queues.len());
        events.extend(queues[pick].pop());
        if rng.u8(..20) == 0 {
            events.push(": ping\n\n".to_owned());
        }
        queues.retain(|queue| !queue.is_empty());
    }
    events.extend([chat::usage(), chat::DONE.to_owned()]);
    let line_end = rng.choice(["\n", "\n", "\r\n", "\r"]).unwrap();
    events.iter().map(|event| event.replace('\n', line_end)).collect()
}

fn cut<'a>(rng: &mut Rng, mut bytes: &'a [u8], max_length: usize) -> Vec<&'a [u8]> {
    let mut pieces = Vec::new();
    while !bytes.is_empty() {
        let length = if rng.u8(..4) == 0 { 1 } else { rng.usize(1..max_length) };
        pieces.extend(bytes.split_off(..length.min(bytes.len())));
    }
    pieces
}
