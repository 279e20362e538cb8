//! How long ordinary tokens wait, and what a long list of literals costs.

use std::sync::Arc;
use std::task::Waker;
use std::time::Instant;

use anyhow::{Result, ensure};
use fastrand::Rng;
use guard_engine::{Host, Origin, Policy, Session};
use guard_tests::{chat, fake, http};

use crate::{Options, detecting, peers, policy, table};

pub(crate) const DISGUISES: &str =
    "[[rule]]\ndetect = ['credentials', 'card', 'ssn', 'iban']\ndisguises = true";

pub(crate) fn report(options: &Options) -> Result<()> {
    let answers = &options.texts("benign-answers.jsonl")?;
    let tokens: Vec<Vec<usize>> = peers::ask("tokens", answers)?;
    table(&["Rules", "Tokens that leave at once", "p99 wait", "Longest wait"]);
    for (name, source) in [("default", ""), ("default, with `disguises`", DISGUISES)] {
        println!("| {name} | {} |", hold_back(&policy(source)?, answers, &tokens)?);
    }
    for name in
        ["password", "national_id", "crypto", "mac_address", "phone", "ip", "shell", "email"]
    {
        println!("| {name} | {} |", hold_back(&detecting(&[name])?, answers, &tokens)?);
    }
    let replies = answers.iter().zip(&tokens).map(|(text, tokens)| events(text, tokens));
    more_rules(&Vec::from_iter(replies))
}

/// Returns a policy with 400 more kinds of key, each with a prefix of its own.
pub(crate) fn many_regexes() -> String {
    let rng = &mut Rng::with_seed(4);
    let rule = |_| {
        let length = rng.usize(3..=6);
        let prefix = fake::random(rng, &fake::ALNUM[26..52], length);
        format!("[[rule]]\nregex = '{prefix}_[A-Za-z0-9]{{{}}}'\n", rng.usize(20..=40))
    };
    (0..400).map(rule).collect()
}

/// A token waits until all of its bytes are settled; the wait counts the tokens that came since.
fn hold_back(policy: &Policy, answers: &[String], tokens: &[Vec<usize>]) -> Result<String> {
    let mut waits = Vec::new();
    for (text, lengths) in answers.iter().zip(tokens) {
        ensure!(lengths.iter().sum::<usize>() == text.len(), "the tokens do not spell the text");
        let mut redactor = policy.redactor();
        let mut ends = Vec::new();
        let mut left = 0;
        for (index, length) in lengths.iter().enumerate() {
            let start = ends.last().copied().unwrap_or(0);
            ends.push(start + length);
            redactor.push(&text.as_bytes()[start..start + length], &mut Vec::new())?;
            // Servers send whole characters, so the guard never sees the part of one.
            let read = text.floor_char_boundary(start + length);
            let settled = start + length - redactor.held();
            let leaving = if settled >= read {
                ends.len()
            } else {
                ends.partition_point(|&end| end <= settled)
            };
            waits.extend((left..leaving).map(|token| index - token));
            left = left.max(leaving);
        }
        waits.extend((left..ends.len()).map(|token| ends.len() - token));
    }
    waits.sort_unstable();
    let at_once = 100.0 * waits.partition_point(|&wait| wait == 0) as f64 / waits.len() as f64;
    Ok(format!("{at_once:.1}% | {} | {}", waits[waits.len() * 99 / 100], waits[waits.len() - 1]))
}

fn more_rules(replies: &[Vec<Vec<u8>>]) -> Result<()> {
    table(&["Added to the default policy", "Load", "Time per event", "× the default policy"]);
    let default = Arc::new(policy("")?);
    let row = |name: &str, source: &str, list: &str| -> Result<()> {
        let start = Instant::now();
        let longer = Arc::new(Policy::parse(source, |_| Ok(list.into()))?);
        let load = start.elapsed().as_secs_f64();
        let mut turns: Vec<_> = (0..9)
            .map(|_| [&longer, &default].map(|policy| time_per_event(policy, replies)))
            .map(|[longer, default]| (longer / default, longer))
            .collect();
        turns.sort_by(|a, b| a.0.total_cmp(&b.0));
        let (ratio, time) = turns[turns.len() / 2];
        println!("| {name} | {load:.2} s | {time:.0} ns | {ratio:.2} |");
        Ok(())
    };
    row("400 regexes", &many_regexes(), "")?;
    row("`national_id`", "[[rule]]\ndetect = 'national_id'", "")?;
    row("`disguises`", DISGUISES, "")?;
    let rng = &mut Rng::with_seed(2);
    for (name, prefix, alphabet, options) in [
        ("`CUST-` and 12 digits", "CUST-", "0123456789", ""),
        ("12 letters and digits", "", fake::ALNUM, ""),
        ("12 small letters", "", &fake::ALNUM[26..52], ""),
        (
            "the same, `ignore_case`, `whole_word`",
            "",
            &fake::ALNUM[26..52],
            "ignore_case = true\nwhole_word = true",
        ),
    ] {
        let list: String = (0..100_000)
            .map(|_| format!("{prefix}{}\n", fake::random(rng, alphabet, 12)))
            .collect();
        let source = format!("[[rule]]\nliterals_file = 'list'\n{options}");
        row(&format!("100,000 literals: {name}"), &source, &list)?;
    }
    Ok(())
}

/// Returns the nanoseconds that an event takes from the server's bytes to the client's.
fn time_per_event(policy: &Arc<Policy>, replies: &[Vec<Vec<u8>>]) -> f64 {
    let start = Instant::now();
    let request = http::chat_request();
    let mut out = Vec::new();
    let host = Arc::new(Host::new(policy.clone()));
    let origin = Origin { client: [127, 0, 0, 1].into(), port: 80 };
    for reply in replies {
        let mut session = Session::new(host.clone(), origin, Waker::noop().clone(), start);
        session.handle_client(&request, start);
        session.poll_server(&mut out);
        for event in reply {
            session.handle_server(event, start);
            session.poll_client(&mut out, start);
        }
    }
    start.elapsed().as_secs_f64() * 1e9 / replies.iter().map(Vec::len).sum::<usize>() as f64
}

/// Returns a reply as it comes from the server, with one item for each packet.
fn events(text: &str, lengths: &[usize]) -> Vec<Vec<u8>> {
    let head =
        "HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n";
    let mut tokens = Vec::new();
    let mut start = 0;
    let mut end = 0;
    for length in lengths {
        end += length;
        if let Some(token) = text.get(start..end) {
            tokens.push(token);
            start = end;
        }
    }
    [head.into()].into_iter().chain(chat::stream(tokens).into_iter().map(http::chunk)).collect()
}
