//! Puts many mutants into one build. A function's body becomes a `match` on the number in the
//! environment, with a copy for each mutant, changed just as cargo-mutants would change it.

use std::collections::{BTreeMap, HashSet};
use std::fs;
use std::ops::Range;
use std::path::PathBuf;
use std::process::Stdio;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use serde_json::Value;

use super::Tree;

/// A mutant, as `cargo mutants --list --json` gives it.
#[derive(Deserialize)]
pub(super) struct Mutant {
    pub(super) name: String,
    pub(super) file: String,
    function: Option<Function>,
    span: Span,
    replacement: String,
}

#[derive(Deserialize)]
struct Function {
    return_type: String,
    span: Span,
}

#[derive(Clone, Copy, Deserialize)]
struct Span {
    start: Position,
    end: Position,
}

/// A position in a file. Lines and columns count from 1, and columns are in characters.
#[derive(Clone, Copy, Deserialize)]
struct Position {
    line: usize,
    column: usize,
}

impl Mutant {
    /// A constant cannot read the switch, and the arms of a `match` need one type.
    pub(super) fn can_be_woven(&self) -> bool {
        let is_constant = |function: &Function| {
            let source = fs::read_to_string(&self.file).unwrap_or_default();
            source[function.span.bytes(&source)].contains("const fn ")
        };
        let has_one_type =
            |function: &Function| function.iterates() || !function.return_type.contains("impl ");
        self.function
            .as_ref()
            .is_some_and(|function| has_one_type(function) && !is_constant(function))
    }

    /// Returns the label that a survey prints when the mutant's function is first called.
    pub(super) fn site(&self) -> String {
        format!(
            "{}:{}",
            self.file,
            self.function.as_ref().map_or(0, |function| function.span.start.line)
        )
    }
}

/// Gives the tests' programs, and the names of the mutants that do not compile. Those are removed;
/// each of the others is switched on by its place in the list.
pub(super) fn build(tree: &Tree, mutants: &mut Vec<Mutant>) -> Result<(Vec<PathBuf>, Vec<String>)> {
    let library = "guard-engine/src/lib.rs";
    fs::write(tree.root.join(library), fs::read_to_string(library)? + SWITCH)?;
    let files: HashSet<_> = mutants.iter().map(|mutant| mutant.file.clone()).collect();
    let mut unviable = Vec::new();
    loop {
        eprintln!("xtask: building {} mutants", mutants.len());
        let mut arms = BTreeMap::new();
        for file in &files {
            let woven = weave(file, mutants, arms.entry(file.as_str()).or_default())?;
            fs::write(tree.root.join(file), woven)?;
        }
        let mut cargo = tree.cargo_test();
        cargo.args(["--quiet", "--no-run", "--message-format=json"]).stderr(Stdio::null());
        let output = cargo.output()?;
        let messages = serde_json::Deserializer::from_slice(&output.stdout).into_iter();
        let messages: Vec<Value> = messages.collect::<Result<_, _>>()?;
        if output.status.success() {
            let programs = messages.iter().filter_map(|message| message["executable"].as_str());
            return Ok((programs.map(PathBuf::from).collect(), unviable));
        }

        let errors = messages
            .iter()
            .map(|message| &message["message"])
            .filter(|message| message["level"] == "error");
        let culprit = |span: &Value| {
            let arms = arms.get(span["file_name"].as_str()?)?;
            let at = span["byte_start"].as_u64()?;
            Some(arms.iter().find(|(_, arm)| arm.contains(&(at as usize)))?.0)
        };
        let spans =
            errors.clone().flat_map(|message| message["spans"].as_array().into_iter().flatten());
        // An error in a macro is shown where that is defined.
        let spans = spans
            .filter(|span| span["is_primary"] == true)
            .flat_map(|span| [span, &span["expansion"]["span"]]);
        let culprits: HashSet<_> = spans.filter_map(culprit).collect();
        let diagnostics = String::from_iter(errors.filter_map(|error| error["rendered"].as_str()));
        ensure!(!culprits.is_empty(), "the tests do not build:\n{diagnostics}");
        let mut numbers = 0..;
        let removed = mutants
            .extract_if(.., |_| numbers.next().is_some_and(|number| culprits.contains(&number)));
        unviable.extend(removed.map(|mutant| mutant.name));
    }
}

/// Returns a file's woven source, and records each mutant's number and the range of its arm.
fn weave(file: &str, mutants: &[Mutant], arms: &mut Vec<(usize, Range<usize>)>) -> Result<String> {
    let source = fs::read_to_string(file)?;
    let mut functions = BTreeMap::<_, Vec<_>>::new();
    for (number, mutant) in mutants.iter().enumerate().filter(|(_, mutant)| mutant.file == file) {
        let body = mutant.function.as_ref().and_then(|function| function.body(&source));
        let body = body.with_context(|| format!("cannot find the body around {}", mutant.name))?;
        functions.entry((body.start, body.end)).or_default().push((number, mutant));
    }
    let mut woven = String::new();
    let mut done = 0;
    for ((start, end), variants) in functions {
        woven += source.get(done..start).context("one function lies within another")?;
        woven += &format!("{{ match crate::switch!({:?}) {{\n", variants[0].1.site());
        let iterates = variants[0].1.function.as_ref().is_some_and(Function::iterates);
        let (open, close) = if iterates { ("Vec::from_iter(", ").into_iter(),") } else { ("", "") };
        // The true body comes first, so that an arm of another type is the one at fault.
        let numbers =
            Vec::from_iter(variants.iter().map(|(number, _)| number.to_string())).join("|");
        woven +=
            &format!("on if !matches!(on, {numbers}) => {open}{}{close}\n", &source[start..end]);
        for (number, mutant) in variants {
            let at = woven.len();
            let span = mutant.span.bytes(&source);
            let before = &source[start..span.start];
            let after = &source[span.end..end];
            woven += &format!("{number} => {open}{before}{} {after}{close}\n", mutant.replacement);
            arms.push((number, at..woven.len()));
        }
        woven += "_ => unreachable!() } }";
        done = end;
    }
    Ok(woven + &source[done..])
}

impl Function {
    /// Tells whether the function returns an iterator. Its arms then get one type through a `Vec`.
    fn iterates(&self) -> bool {
        self.return_type.starts_with("-> impl ") && self.return_type.contains("Iterator<")
    }

    /// Returns the range of the body with its braces. rustfmt ends a line with the opening one.
    fn body(&self, source: &str) -> Option<Range<usize>> {
        let all = self.span.bytes(source);
        Some(all.start + source[all.clone()].find("{\n")?..all.end)
    }
}

impl Span {
    fn bytes(self, source: &str) -> Range<usize> {
        let offset = |Position { line, column }| {
            let start: usize = source.split_inclusive('\n').take(line - 1).map(str::len).sum();
            start + source[start..].chars().take(column - 1).map(char::len_utf8).sum::<usize>()
        };
        offset(self.start)..offset(self.end)
    }
}

/// Without a number, the switch turns no mutant on, and prints which functions are reached.
const SWITCH: &str = r#"
static MUTANT: std::sync::LazyLock<usize> =
    std::sync::LazyLock::new(|| std::env::var("MUTANT").map_or(usize::MAX, |number| number.parse().unwrap()));
macro_rules! switch {
    ($site:literal) => {{
        static REACHED: std::sync::Once = std::sync::Once::new();
        if *crate::MUTANT == usize::MAX {
            REACHED.call_once(|| eprintln!("reached {}", $site));
        }
        *crate::MUTANT
    }};
}
use switch;
"#;
