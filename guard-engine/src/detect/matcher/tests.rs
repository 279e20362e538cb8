use std::collections::BTreeSet;

use super::judge::MAX_LINKS;
use super::*;
use crate::Policy;

#[test]
fn attempts_stay_few_however_long_a_match_is_nearly_alive() {
    let source = "rule = [{ regex = '(aa)+b' }]\nurls.allow = 'example.com'";
    let policy = Policy::parse(source, |_| unreachable!()).unwrap();
    for unit in ["a", "ａ", "a*", "[a](", "key=", "token:", "password='"] {
        let mut matcher = Matcher::default();
        for _ in 0..300 {
            matcher.push(&policy.base.replies.program, &Sieve::default(), unit.as_bytes());
            assert!(matcher.attempts.len() <= 3 * MAX_LINKS, "{unit}");
        }
    }
}

#[test]
fn merging_changes_nothing_that_is_masked() {
    let source = "defaults = false\nrule = [{ regex = '(aa)+b' }, { regex = 'a[a*]*$' }, \
                  { regex = 'a+', whole_word = true }, { detect = ['card', 'ip'] }]";
    let policy = Policy::parse(source, |_| unreachable!()).unwrap();
    let pieces = ["a", "aa", "ａ", "b", "*", "_", "\u{200b}", " ", "4111 ", "1111 ", "1.", "::"];
    let program = &policy.base.replies.program;
    let mut rng = fastrand::Rng::with_seed(3);
    let mut masked_bytes = 0;
    for round in 0..3000 {
        let pieces = &pieces[round % 2 * 7..][..8 - round % 2 * 3];
        let text: Vec<_> = (0..12).map(|_| *rng.choice(pieces).unwrap()).collect();
        let [merged, apart] = [true, false].map(|merges| {
            let mut matcher = Matcher { merge_at: usize::MAX, ..Matcher::default() };
            for piece in &text {
                matcher.push(program, &Sieve::default(), piece.as_bytes());
                if merges {
                    matcher.merge(program);
                }
            }
            matcher.settle(program);
            let bytes = |found: Match| (found.start..found.end).map(move |at| (found.rule, at));
            BTreeSet::from_iter(matcher.matches.into_iter().flat_map(bytes))
        });
        assert_eq!(merged, apart, "{text:?}");
        masked_bytes += apart.len();
    }
    assert!(masked_bytes > 3000);
}
