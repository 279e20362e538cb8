//! Runs each woven mutant against the tests that reach its function, the likeliest first.

use std::collections::{HashMap, HashSet};
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;
use std::time::Instant;

use anyhow::{Result, ensure};
use parking_lot::Mutex;

use super::weave::Mutant;
use super::{FAIL_FAST, Outcomes};
use crate::shell::Run;

pub(super) struct Trials {
    /// The tests are sorted with the quickest first.
    tests: Vec<Test>,
    /// If this is set, a slow test that has not failed at once counts as passed.
    hurries: bool,
    /// Maps each function to the tests that have caught one of its mutants.
    catchers: Mutex<HashMap<String, Vec<usize>>>,
}

struct Test {
    program: PathBuf,
    name: String,
    seconds: f64,
    sites: HashSet<String>,
}

impl Trials {
    /// Runs each test with no mutant on. All must pass.
    pub(super) fn survey(programs: &[PathBuf], filters: &str, hurries: bool) -> Result<Self> {
        let mut tests = Vec::new();
        for program in programs {
            let list =
                Command::new(program).arg("--list").args(filters.split_whitespace()).read()?;
            for name in list.lines().filter_map(|line| line.strip_suffix(": test")) {
                let start = Instant::now();
                let output = command(program, 600.0, false).args(["--nocapture", name]).output()?;
                let told = String::from_utf8_lossy(&output.stderr);
                ensure!(output.status.success(), "{name} fails with no mutant:\n{told}");
                let sites = told.lines().filter_map(|line| line.strip_prefix("reached "));
                tests.push(Test {
                    program: program.clone(),
                    name: name.to_owned(),
                    seconds: start.elapsed().as_secs_f64(),
                    sites: sites.map(str::to_owned).collect(),
                });
            }
        }
        tests.sort_by(|a, b| a.seconds.total_cmp(&b.seconds));
        let seconds: f64 = tests.iter().map(|test| test.seconds).sum();
        eprintln!("xtask: {} tests pass in {seconds:.0} s", tests.len());
        Ok(Self { tests, hurries, catchers: Mutex::default() })
    }

    pub(super) fn run(&self, mutants: &[Mutant]) -> Result<Outcomes> {
        let next = AtomicUsize::new(0);
        let outcomes = Mutex::new(Outcomes::new());
        let work = || loop {
            let number = next.fetch_add(1, Ordering::Relaxed);
            let Some(mutant) = mutants.get(number) else { return anyhow::Ok(()) };
            let outcome = self.judge(number, &mutant.site())?;
            eprintln!("{}/{} {outcome} {}", number + 1, mutants.len(), mutant.name);
            outcomes.lock().entry(outcome).or_default().push(mutant.name.clone());
        };
        let cores = thread::available_parallelism()?.get();
        thread::scope(|scope| {
            let workers: Vec<_> = (0..cores).map(|_| scope.spawn(work)).collect();
            workers.into_iter().try_for_each(|worker| worker.join().unwrap())
        })?;
        Ok(outcomes.into_inner())
    }

    fn judge(&self, number: usize, site: &str) -> Result<&'static str> {
        let likely = self.catchers.lock().get(site).cloned().unwrap_or_default();
        let (likely, others): (Vec<_>, Vec<_>) = (0..self.tests.len())
            .filter(|&test| self.tests[test].sites.contains(site))
            .partition(|test| likely.contains(test));
        // Tests in one process share their compiled policies, but run in the order of their names.
        let class = |&test: &usize| {
            (&self.tests[test].program, self.tests[test].seconds.log(4.0).floor().max(-2.0))
        };
        let is_cut =
            |&test: &usize| self.hurries && self.tests[test].seconds > 2.0 * HURRIED_SECONDS;
        let is_alike = |a: &usize, b: &usize| class(a) == class(b) && !is_cut(a) && !is_cut(b);
        for batch in likely.chunk_by(is_alike).chain(others.chunk_by(is_alike)) {
            let tests = || batch.iter().map(|&test| &self.tests[test]);
            let seconds = 1.0 + 3.0 * tests().map(|test| test.seconds).sum::<f64>();
            let mut command = command(&self.tests[batch[0]].program, seconds, is_cut(&batch[0]));
            command.args(tests().map(|test| &test.name)).env("MUTANT", number.to_string());
            let output = command.output()?;
            if output.status.signal() == Some(libc::SIGKILL) {
                return Ok("timeout");
            }
            if !output.status.success() && output.status.code() != Some(TIMED_OUT) {
                let told = String::from_utf8_lossy(&output.stdout);
                let has_failed =
                    |&test: &usize| told.contains(&format!("{} ... FAILED", self.tests[test].name));
                let mut catchers = self.catchers.lock();
                catchers
                    .entry(site.to_owned())
                    .or_default()
                    .extend(batch.iter().copied().find(has_failed));
                return Ok("caught");
            }
        }
        Ok("missed")
    }
}

/// Builds a test's command. It limits CPU time, so that other work on the machine catches no
/// mutant.
fn command(program: &Path, seconds: f64, is_cut: bool) -> Command {
    let mut command = Command::new("prlimit");
    command.args([&format!("--cpu={}", seconds.ceil()), "--data=4000000000", "--core=0"]);
    if is_cut {
        command.args(["timeout", &HURRIED_SECONDS.to_string()]);
    }
    command.arg(program).args(FAIL_FAST).args(["--exact", "--test-threads=1"]).current_dir("tests");
    command.env("RUSTC_BOOTSTRAP", "1").env("RUST_BACKTRACE", "0");
    command
}

/// A hurried test gets this many seconds. The slow tests are loops, and mostly fail early.
const HURRIED_SECONDS: f64 = 0.5;
/// `timeout` exits with this code when the time is up.
const TIMED_OUT: i32 = 124;
