//! Breaks the gate and the detectors one expression at a time, and sees whether a test notices.
//!
//! cargo-mutants builds the tests again for each of its mutants, which would take days. So all that
//! it lists are woven into one build, behind a switch, and it runs only those that cannot be.

mod trial;
mod weave;

use std::collections::{BTreeMap, HashSet};
use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use clap::Args;

use self::trial::Trials;
use self::weave::Mutant;
use crate::shell::{self, Run};
use crate::tools;

#[derive(Args)]
pub(crate) struct Options {
    /// Break only the hold-back and the join, and let only the simulation notice
    #[arg(long)]
    simulation: bool,
    /// Only those that the last run missed
    #[arg(long)]
    again: bool,
    /// Stop the slow tests early, which may miss more
    #[arg(long)]
    hurry: bool,
    /// Let cargo-mutants build and run each one
    #[arg(long)]
    unwoven: bool,
    /// Which to take, as cargo-mutants says it: `--re Scanner`, `--shard 0/20`
    #[arg(allow_hyphen_values = true)]
    arguments: Vec<OsString>,
}

/// The names of the mutants, by cargo-mutants' word for what became of them.
type Outcomes = BTreeMap<&'static str, Vec<String>>;

pub(crate) fn run(options: Options) -> Result<()> {
    let folder = shell::target().join("mutants");
    let tree = Tree::copy(&folder)?;
    let mut outcomes = Outcomes::new();
    let mut list = tree.cargo_mutants()?;
    list.args(["--list", "--json"]).args(&options.arguments);
    list.args(if options.simulation { ["--re", SABOTAGE] } else { ["--file", FILES] });
    let mut mutants: Vec<Mutant> = serde_json::from_str(&list.read()?)?;
    // No regex keeps cargo-mutants from listing those that delete a field.
    mutants.retain(|mutant| !(options.simulation && mutant.name.contains(": delete field ")));
    if options.again {
        let missed = fs::read_to_string(folder.join("missed.txt")).context("there was no run")?;
        let missed: HashSet<_> = missed.lines().map(without_position).collect();
        mutants.retain(|mutant| missed.contains(&without_position(&mutant.name)));
    }
    ensure!(!mutants.is_empty(), "no mutant fits");

    let tests = if options.simulation { "simulation::" } else { ENGINE_TESTS };
    let is_alone =
        |mutant: &Mutant| options.simulation || options.unwoven || !mutant.can_be_woven();
    let (alone, mut woven): (Vec<_>, Vec<_>) = mutants.into_iter().partition(is_alone);
    if !woven.is_empty() {
        let (programs, unviable) = weave::build(&tree, &mut woven)?;
        outcomes = Trials::survey(&programs, tests, options.hurry)?.run(&woven)?;
        outcomes.insert("unviable", unviable);
    }
    if !alone.is_empty() {
        Tree::copy(&folder)?.run_alone(&alone, tests, &mut outcomes)?;
    }
    for outcome in OUTCOMES {
        let names = outcomes.entry(outcome).or_default();
        names.sort();
        let file = folder.join(format!("{outcome}.txt"));
        fs::write(&file, String::from_iter(names.iter().map(|name| format!("{name}\n"))))?;
        println!("{} {outcome}: {}", names.len(), file.display());
    }
    ensure!(!options.simulation || outcomes["missed"].is_empty(), "the simulation has missed one");
    Ok(())
}

/// A copy of the checkout, to be broken.
struct Tree {
    root: PathBuf,
}

impl Tree {
    /// Copies the checkout. Files that are the same already stay, so that they are not built again.
    fn copy(folder: &Path) -> Result<Self> {
        let root = folder.join("tree");
        let files = Command::new("git").args(["ls-files", "-co", "--exclude-standard"]).read()?;
        for (file, bytes) in files.lines().filter_map(|file| Some((file, fs::read(file).ok()?))) {
            let copy = root.join(file);
            if fs::read(&copy).ok().as_ref() != Some(&bytes) {
                fs::create_dir_all(copy.parent().unwrap_or(&root))?;
                fs::write(copy, bytes)?;
            }
        }
        Ok(Self { root })
    }

    fn cargo_test(&self) -> Command {
        let mut command = shell::cargo("test -p guard-engine -p guard-tests");
        command.args(BUILD).current_dir(&self.root).env_remove("CARGO_TARGET_DIR");
        command
    }

    fn cargo_mutants(&self) -> Result<Command> {
        let mut command = Command::new(tools::cargo_tool("cargo-mutants", "27.1.0")?);
        shell::isolate(&mut command).args(["mutants", "--package", "guard-engine"]);
        command.current_dir(&self.root).env_remove("CARGO_TARGET_DIR");
        Ok(command)
    }

    fn run_alone(&self, mutants: &[Mutant], tests: &str, outcomes: &mut Outcomes) -> Result<()> {
        let tests = || ["--"].into_iter().chain(FAIL_FAST).chain(tests.split_whitespace());
        // Its own baseline would test only the engine's package. If a test fails anyway, all are caught.
        self.cargo_test().args(tests()).stdout(Stdio::null()).run()?;
        let mut command = self.cargo_mutants()?;
        command.args("--in-place --baseline skip --timeout 300 --caught".split(' '));
        command.args(["--test-package", "guard-engine", "--test-package", "guard-tests"]);
        command.args(BUILD.map(|argument| format!("--cargo-arg={argument}")));
        command
            .args(mutants.iter().map(|mutant| format!("--re=^{}$", regex_escaped(&mutant.name))));
        // Without this it would delete the fields of all other files too.
        command.args(mutants.iter().map(|mutant| format!("--file={}", mutant.file)));
        // 2 and 3 stand for mutants that were missed, or ran too long.
        let status = command.arg("--").args(tests()).status()?;
        ensure!(matches!(status.code(), Some(0 | 2 | 3)), "cargo-mutants failed: {status}");
        for outcome in OUTCOMES {
            let names = fs::read_to_string(self.root.join(format!("mutants.out/{outcome}.txt")))?;
            let names =
                names.lines().filter(|name| mutants.iter().any(|mutant| mutant.name == *name));
            outcomes.entry(outcome).or_default().extend(names.map(str::to_owned));
        }
        Ok(())
    }
}

/// Returns a mutant's name without its line and column, which move as the code changes.
fn without_position(name: &str) -> Option<(&str, &str)> {
    Some((name.split_once(':')?.0, name.split_once(": ")?.1))
}

fn regex_escaped(text: &str) -> String {
    text.chars().map(|character| format!(r"\x{{{:x}}}", u32::from(character))).collect()
}

const OUTCOMES: [&str; 4] = ["caught", "timeout", "missed", "unviable"];
const FILES: &str = "guard-engine/src/{gate,detect}/**";
const SABOTAGE: &str = "replace (Inspector::is_settled|Checks::has_passed_prompt) -> bool with true\
                        |replace Matcher::earliest .* with None|replace Stage::barrier -> u64 with 1";
const BUILD: [&str; 9] = [
    "--no-default-features",
    "--lib",
    "--test=suite",
    "--config=profile.dev.debug=false",
    "--config=profile.dev.debug-assertions=false",
    "--config=profile.dev.package.guard-engine.opt-level=2",
    "--config=profile.dev.package.guard-tests.opt-level=1",
    "--config=profile.dev.package.regex.opt-level=1",
    "--config=target.'cfg(all())'.runner='env RUSTC_BOOTSTRAP=1 prlimit --data=4000000000'",
];
/// Stable Rust's test runner takes these only with `RUSTC_BOOTSTRAP`.
const FAIL_FAST: [&str; 2] = ["-Zunstable-options", "--fail-fast"];
/// These filters select the tests that need no daemon.
const ENGINE_TESTS: &str = "bodies:: contracts:: detect:: detectors:: dialects:: doors:: flows:: \
    gate:: holding:: http:: links:: masking:: policy:: property:: requests:: rules:: scopes:: \
    shapes:: simulation:: sockets:: tools:: whole_texts:: reloads::new reloads::a_ workers:: exchange:: limits::what_a_connection \
    clients:: ids:: recordings:: tensors:: transcripts:: unlisted:: \
    --skip official --skip real_client --skip browser --skip fifty_megabytes \
    --skip its_client_can_name --skip hears_keep_alives";
