//! Adds up what many schedules have shown.

use std::collections::BTreeMap;
use std::fmt;

use super::coverage::Cases;
use super::violation::{Checked, Promise, Violation};

#[derive(Default)]
pub struct Report {
    /// How many of the seeds that passed had each case.
    cases: BTreeMap<String, u64>,
    failures: BTreeMap<Promise, Failures>,
}

struct Failures {
    seeds: Vec<u64>,
    first_detail: String,
}

impl Report {
    pub fn has_passed(&self) -> bool {
        self.failures.is_empty()
    }

    /// How many seeds had this case, and passed.
    pub fn count(&self, case: &str) -> u64 {
        self.cases.get(case).copied().unwrap_or(0)
    }

    pub(super) fn add(&mut self, seed: u64, result: Checked<Cases>) {
        match result {
            Ok(cases) => {
                for case in cases {
                    *self.cases.entry(case).or_default() += 1;
                }
            }
            Err(Violation { promise, detail }) => {
                let first = Failures { seeds: Vec::new(), first_detail: detail };
                self.failures.entry(promise).or_insert(first).seeds.push(seed);
            }
        }
    }
}

impl fmt::Display for Report {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (case, count) in &self.cases {
            writeln!(formatter, "{count:>8}  {case}")?;
        }
        for (promise, Failures { seeds, first_detail }) in &self.failures {
            let shown = &seeds[..seeds.len().min(12)];
            writeln!(formatter, "\nBROKEN: {promise}")?;
            writeln!(formatter, "  failing seeds: {}, beginning with {shown:?}", seeds.len())?;
            writeln!(formatter, "  {first_detail}")?;
            writeln!(formatter, "  replay it with `cargo xtask simulate --seed {}`", seeds[0])?;
        }
        if self.has_passed() {
            writeln!(formatter, "every promise has held")?;
        }
        Ok(())
    }
}
