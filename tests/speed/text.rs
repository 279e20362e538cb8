//! A long text, masked whole.

use std::hint::black_box;

use aho_corasick::AhoCorasick;
use anyhow::Result;
use guard_engine::Policy;
use guard_tests::memory;

use crate::{ANSWER, compare};

pub(crate) fn time() -> Result<()> {
    let text = ANSWER.repeat((1 << 20) / ANSWER.len());
    let mask = |policy: &Policy| memory::mask(policy, &text).len();
    let mut rng = fastrand::Rng::with_seed(1);
    for count in [1000, 100_000] {
        let literal = |_| (0..rng.usize(8..16)).map(|_| rng.lowercase()).collect();
        let literals: Vec<String> = (0..count).map(literal).collect();
        let off = "defaults = false";
        let policy = memory::policy(&format!("{off}\n[[rule]]\nliterals = {literals:?}"));
        let automaton = AhoCorasick::new(&literals)?;
        compare(
            (&format!("A byte, for {count} literals"), &mut || mask(&policy)),
            ("`aho-corasick`", &mut || {
                black_box(automaton.find_iter(&text).count());
                text.len()
            }),
        );
    }
    Ok(())
}
