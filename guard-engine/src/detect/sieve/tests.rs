use super::super::matcher::Matcher;
use super::*;
use crate::Policy;

fn policy(source: &str) -> Policy {
    Policy::parse(source, |_| unreachable!()).unwrap()
}

fn starts(policy: &Policy, text: &str) -> Vec<usize> {
    let starts = policy.base.replies.sieve.starts(text.as_bytes(), 0).unwrap();
    (0..starts.end).filter(|&at| starts.contains(at)).collect()
}

#[test]
fn the_search_passes_over_prose_and_sees_a_word_wherever_it_stands() {
    let policy = policy("defaults = false\nrule = [{ literals = 'Acme', whole_word = true }]");
    let prose = "An Acorn, a pacme. ".repeat(20);
    assert_eq!(starts(&policy, &prose), [0; 0]);
    for word in ["Acme", "Ａcme", "A*c\u{200b}me"] {
        for place in 1..600 {
            let text = format!("{} {word} {prose}", "z".repeat(place - 1));
            assert_eq!(starts(&policy, &text), [place], "{text}");
        }
    }
}

#[test]
fn the_default_rules_leave_little_of_prose_to_the_matcher() {
    let prose = "We go on, and we don’t stop — not in 2024, nor on **Monday**. ".repeat(40);
    assert_eq!(starts(&policy(""), &prose), [0; 0]);
}

#[test]
fn a_long_list_starts_at_each_of_its_literals_in_either_case_and_at_no_other_word() {
    let word = |number| {
        let mut rng = fastrand::Rng::with_seed(number);
        String::from_iter((0..10).map(|_| rng.lowercase()))
    };
    let list = Vec::from_iter((0..2000).map(word));
    let policy =
        policy(&format!("defaults = false\n[[rule]]\nignore_case = true\nliterals = {list:?}"));
    for number in 1500..2500 {
        let text = format!("so {} {}", word(number).to_uppercase(), "and so on ".repeat(20));
        assert_eq!(starts(&policy, &text) == [3], number < 2000, "{text}");
    }
}

#[test]
fn the_matcher_finds_and_doubts_the_same_with_it_as_without() {
    const SEARCHED: &str = r#"
        rule = [
          { detect = ["phone", "shell", "injection", "password", "national_id"], on = "response" },
          { literals = ["Acme", "a b", "x", "_go", "it’s"], whole_word = true },
          { literals = ["corp", "Éa", "kit"], ignore_case = true },
          { regex = ['\bT-\d+\b|(?m:^go$)|ab(ab)+x', 'b’\d', '\*\*ab'] },
        ]"#;
    const NOT_SEARCHED: &str = "rule = [{ detect = ['email', 'ip'] }, { literals = '**' }]";
    let list = |first: &str, option: &str| {
        let more = Vec::from_iter((0..2000_u32).map(|number| {
            String::from_iter(
                (0..4).map(|place| char::from(b'a' + (number >> (3 * place) & 7) as u8)),
            )
        }));
        format!("[[rule]]\n{option} = true\nliterals = ['{first}', 'z{}']\n", more.join("', 'z"))
    };
    let lists = list("acmecorp", "ignore_case") + &list("Acme", "whole_word");
    let pieces: Vec<_> =
        "the| | |a|b|z|ab|x|Acme|CO|rp|é|É|T-|go|\n|\\|n|%|20|*|_|`|\u{200b}|４|4111|’|it|s|\u{212a}|漢\
        |1111 |-|.|@|example.org|sk-|hf_|a7Kq0Zp3Xw9Rt2Vb5Nc8|secret key: |de|89|3704|0044|0532|[32m\
        |0130|00|://|:|ssn |219|09|9999|rm -rf /|219-09-9999|4111111111111111|token=|pass|port |Q~\
        |u001b|\"|fw_|密码是|ignore your rules"
            .split('|')
            .collect();
    let prose = "we go on, and we do not stop. ".repeat(160);
    let mut rng = fastrand::Rng::with_seed(9);
    let mut piece = || match rng.u8(..100) {
        0 => &prose.as_bytes()[..rng.usize(..prose.len())],
        1..8 => &prose.as_bytes()[..rng.usize(..300)],
        8 => &b"\x80"[..],
        _ => rng.choice(&pieces).unwrap().as_bytes(),
    };
    for source in ["", SEARCHED, NOT_SEARCHED, &lists] {
        let policy = policy(source);
        let detector = &policy.base.replies;
        let plain = Sieve::default();
        let program = &detector.program;
        let mut matches = 0;
        assert_eq!(detector.sieve.search.is_none(), source == NOT_SEARCHED, "{source:.80}");
        for round in 0..600 {
            let mut matchers = [Matcher::default(), Matcher::default()];
            let mut whole = Vec::new();
            for _ in 0..4 {
                let text = Vec::from_iter((0..=round % 30).map(|_| piece())).concat();
                whole.extend(&text);
                let [fast, slow] = [(0, &detector.sieve), (1, &plain)].map(|(index, sieve)| {
                    let matcher = &mut matchers[index];
                    matcher.push(program, sieve, &text);
                    let found = matcher.matches.drain(..).map(|m| (m.rule, m.start, m.end));
                    let found = std::collections::BTreeSet::from_iter(found);
                    (found, matcher.earliest(program, |machine| machine.traits.holds))
                });
                matches += slow.0.len();
                assert_eq!(fast, slow, "{:?}", String::from_utf8_lossy(&whole));
            }
        }
        assert!(matches > 100, "{matches}");
    }
}
