//! The language of flows.

use std::process::Command;

use guard_engine::{Reaction, Rehearsal};
use guard_tests::colang::{self, parse, policy};
use guard_tests::guard::binary;
use serde_json::{Map, Value, json};

fn reactions<S: AsRef<str>>(source: &str, messages: &[S]) -> Vec<Reaction> {
    let mut rehearsal = Rehearsal::new(&policy(source, ""), Map::new()).unwrap();
    messages.iter().map(|text| rehearsal.user(text.as_ref(), None, false)).collect()
}

fn said<S: AsRef<str>>(source: &str, messages: &[S]) -> Value {
    let said = |reaction: Reaction| reaction.error.map_or(json!(reaction.said), Value::from);
    reactions(source, messages).into_iter().map(said).collect()
}

#[test]
fn programs_say_what_they_do_in_nemoguardrails() {
    let programs = colang::programs();
    let recorded = include_str!("../flows/recorded.jsonl");
    assert!(
        programs.len() >= 40 && programs.len() == recorded.lines().count(),
        "run cargo xtask oracle"
    );
    let mut differences = String::new();
    for (program, line) in programs.iter().zip(recorded.lines()) {
        let ours = said(&program.source, &program.messages);
        let theirs = serde_json::from_str::<Value>(line).unwrap();
        assert_eq!(theirs["name"], program.name);
        assert!(
            theirs["outcomes"][0].as_array().unwrap().iter().any(|turn| *turn != json!([])),
            "{line}"
        );
        if !theirs["outcomes"].as_array().unwrap().contains(&ours) {
            differences += &format!("{line}\n{ours}\n");
        }
    }
    assert!(differences.is_empty(), "{differences}");
}

#[test]
fn a_replay_without_the_cache_ends_where_one_with_it_does() {
    for program in colang::programs() {
        let messages: Vec<_> = program.messages.iter().cycle().take(60).collect();
        let mut rehearsal = Rehearsal::new(&policy(&program.source, ""), Map::new()).unwrap();
        let (last, earlier) = messages.split_last().unwrap();
        for text in earlier {
            rehearsal.recall(text, None);
        }
        assert_eq!(
            Some(rehearsal.user(last, None, false)),
            reactions(&program.source, &messages).pop(),
            "{}",
            program.name
        );
    }
}

#[test]
fn the_deliberate_differences_hold() {
    let tie = "flow main\n  activate b and a\nflow a\n  user said 'x'\n  bot say 'a'\nflow b\n  user said 'x'\n  bot say 'b'";
    assert_eq!(said(tie, &["x", "x"]), json!([["a"], ["a"]]));
    let sum = "flow main\n  user said 'x'\n  $n = 5\n  $n += 2\n  $n -= 1\n  bot say '{$n}'";
    assert_eq!(said(sum, &["x"]), json!([["6"]]));
    let unmatched = "flow input rails $text\n  bot say 'rail'\n  abort";
    assert_eq!(said(unmatched, &["x"]), json!([["rail"]]));
    let twice = "flow main\n  user said 'x' and user said something\n  bot say 'both'\nflow input rails $text\n  bot say 'rail'";
    assert_eq!(said(twice, &["x"]), json!([["rail", "both"]]));
    let echo =
        "flow main\n  $text = await user said something\n  bot say \"{$text} costs $five\"\n";
    let blocking = format!(
        "{echo}flow output rails $text\n  if 'bad' in $text\n    bot say 'no bad'\n    abort"
    );
    assert_eq!(
        said(&blocking, &["bad", "bad", "{1/0}"]),
        json!([["no bad"], ["no bad"], ["{1/0} costs $five"]])
    );
    let greeting =
        "flow main\n  bot say 'Welcome'\n  user said 'x'\n  bot say 'y'\n  wait indefinitely";
    assert_eq!(said(greeting, &["a", "x"]), json!([[], ["y"]]));
    let at_once = "flow main\n  activate v 'a' and v 'b'\n@loop('NEW')\nflow v $w\n  user said 'x'\n  bot say $w\n\
                   flow output rails $t\n  global $bot_message\n  $bot_message = $bot_message + '!'";
    assert_eq!(said(at_once, &["x"]), json!([["a!", "b!"]]));
}

#[test]
fn a_refusal_does_not_lose_to_a_better_match() {
    let source = "flow main\n  activate a and b\nflow a\n  user said 'x'\n  send Noted()\nflow b\n  user said something\n  escalate 'r'\n  refuse";
    let reaction = reactions(source, &["x"]).remove(0);
    assert_eq!(
        (reaction.refuses, reaction.flow.as_deref(), &reaction.escalations[..]),
        (true, Some("b"), &["r".to_owned()][..])
    );
}

#[test]
fn what_cannot_be_run_is_refused_with_its_line_and_a_hint() {
    let deep = format!("$a = {}1", "(".repeat(5000)) + &")".repeat(5000);
    for (statement, hint) in [
        ("...", "asks a language model"),
        ("$a = ...\"the name\"", "asks a language model"),
        ("$a = randint(3)", "the same answer"),
        ("$a = $b.lower()", "methods"),
        ("await FetchOrderAction(id=1)", "no Python is run"),
        ("user said (regex(\"a(?=b)\"))", "look-around"),
        (r#"user said (regex("(a)\\1"))"#, "backreferences"),
        (r#"user said (regex("\bword"))"#, "backspace"),
        (r#"user said (regex("\d{3}"))"#, "gives braces"),
        ("user said regex(\"a\")", "needs brackets"),
        ("user sayed \"a\"", "no flow `user sayed`"),
        ("bot say \"a\" \"b\"", "at most 1"),
        ("bot say “a”", "curly quote"),
        ("bot say \"a", "never closed"),
        ("match user said \"a\"", "use `await`"),
        ("$session = {\"role\": \"ADMIN\"}", "can only be read"),
        ("for $a in $b", "use `while`"),
        ("break", "outside any `while`"),
        ("else", "belongs to no `if`"),
        ("activate main or main", "not `or`"),
        ("match UtteranceUserAction.Started()", "comes whole"),
        ("user mentioned []", "at least one word"),
        ("$a = 1 / 0", "division by zero"),
        (&deep, "nested deeper"),
    ] {
        let error = parse(format!("flow main\n\n  {statement}\n").as_bytes(), "")
            .err()
            .unwrap()
            .to_string();
        assert!(error.contains("rails.co:3: ") && error.contains(hint), "{error}");
    }
    for (source, hint) in [
        ("import llm", "1: `llm` calls a language model"),
        ("import timing", "1: `timing` needs timers"),
        ("define user greeting\n  \"hi\"", "1: this is Colang 1"),
        ("flow a\n  pass", "no flow would ever run"),
        ("flow main\n  pass\nflow main\n  pass", "3: `main` is defined twice"),
        ("flow main\n\tpass\n    pass", "3: its indentation"),
        ("flow input rails\n  pass", "1: write it as `flow input rails $text`"),
        ("flow Input Rails $text\n  abort", "1: write it as `flow input rails $text`"),
        ("flow main\n  check prompt", "needs [verdict]"),
        ("@active\nflow a\n  bot say 'again'", "never waits for the user"),
    ] {
        let error = parse(source.as_bytes(), "").err().unwrap().to_string();
        assert!(error.contains(hint), "{error}");
    }
    let unknown =
        parse(b"flow main\n  user intended 'refnud'", "verdict.socket = 'v'").err().unwrap();
    assert!(unknown.to_string().contains("\"refnud\""), "{unknown}");
}

#[test]
fn a_runtime_error_or_a_runaway_refuses_and_quotes_nothing() {
    for (statements, cause) in [
        ("$n = int($text)", "rails.co:3: int() cannot take this str"),
        ("$r = regex($text + '(')", "unclosed group"),
        ("while True\n    pass", "over 100000 steps"),
        ("while True\n    $text = $text + $text", "over 100000 steps"),
        ("while True\n    $text = [$text, $text]", "over 100000 steps"),
        ("while True\n    $text = [$text]", "nested deeper"),
        ("while True\n    send E(inner=$text) as $text", "nested deeper"),
        ("again\nflow again\n  again", "over 100000 steps"),
        ("$n = 9 ** 99", "over 64 bits"),
    ] {
        let source = format!("flow main\n  $text = await user said something\n  {statements}");
        let Reaction { refuses, error, .. } = reactions(&source, &["private"]).remove(0);
        let error = error.unwrap();
        assert!(refuses && error.contains(cause) && !error.contains("private"), "{error}");
    }
}

#[test]
fn files_load_as_people_save_them() {
    let source =
        "import core\n\nflow main\n  if True\n    user said \"é\"  \n    bot say \"\"\"a\nb\"\"\"";
    let wide: Vec<_> =
        "\u{feff}".encode_utf16().chain(source.encode_utf16()).flat_map(u16::to_le_bytes).collect();
    let narrow = [
        source.replace('\n', "\r\n"),
        format!("\u{feff}{source}"),
        source.replace("  ", "\t"),
        source.replace("  ", "\u{a0}"),
    ];
    for bytes in narrow.map(String::into_bytes).into_iter().chain([wide]) {
        let mut rehearsal = Rehearsal::new(&parse(&bytes, "").unwrap(), Map::new()).unwrap();
        assert_eq!(rehearsal.user("é", None, false).said, ["a\nb"]);
    }
}

#[test]
fn damaged_programs_are_refused_or_run_and_never_panic() {
    let mut random = fastrand::Rng::with_seed(7);
    let programs = colang::programs();
    let lines: Vec<_> = programs.iter().flat_map(|program| program.source.lines()).collect();
    let mut run = 0;
    for program in programs.iter().cycle().take(3000) {
        let mut mutated: Vec<_> = program.source.lines().map(str::to_owned).collect();
        let at = random.usize(..mutated.len());
        let other = lines[random.usize(..lines.len())];
        match random.u8(..4) {
            0 => mutated[at] = mutated[at].chars().filter(|_| random.u8(..12) > 0).collect(),
            1 => mutated[at] += &format!(" {} {}", ["and", "or"][random.usize(..2)], other.trim()),
            2 => {
                mutated.remove(at);
            }
            _ => mutated.insert(at, other.to_owned()),
        }
        if let Ok(policy) = parse(mutated.join("\n").as_bytes(), "defaults = false") {
            let mut rehearsal = Rehearsal::new(&policy, Map::new()).unwrap();
            for text in &program.messages {
                rehearsal.user(text, None, false);
            }
            run += 1;
        }
    }
    assert!(run > 500, "{run}");
}

#[test]
fn the_examples_pass_their_own_tests_and_fail_each_others() {
    let examples = concat!(env!("CARGO_MANIFEST_DIR"), "/../examples");
    let test = |policy: &str, tests: &str| {
        let files = [format!("{policy}/policy.toml"), format!("{tests}/tests.toml")];
        let mut command = Command::new(binary("guard"));
        let output = command
            .current_dir(examples)
            .args(["policy", "test", "--policy"])
            .args(files)
            .output()
            .unwrap();
        (
            output.status.code().unwrap(),
            String::from_utf8([output.stdout, output.stderr].concat()).unwrap(),
        )
    };
    for name in ["on-topic", "overrides", "finance", "background"] {
        let (code, output) = test(name, name);
        assert!(
            code == 0 && output.contains(" by `") && output.ends_with(" 0 failed\n"),
            "{output}"
        );
    }
    let (code, output) = test("on-topic", "finance");
    let line = "FAIL  no role, turn 1: answered by `off topic`: \"I can only help with parcels.\"; expected refused";
    assert!(code == 3 && output.starts_with(line), "{output}");
}
