//! What loading a policy costs, and how fast long text is read.

use std::hint::black_box;
use std::time::Instant;

use aho_corasick::AhoCorasick;
use anyhow::Result;
use guard_engine::Policy;

use crate::latency::{DISGUISES, many_regexes};
use crate::{Options, data, policy, table};

pub(crate) fn report(options: &Options) -> Result<()> {
    loading()?;
    let answers = options.texts("benign-answers.jsonl")?;
    let is_prose = |text: &&String| !text.contains("```") && text.is_ascii();
    let prose = String::from_iter(answers.iter().filter(is_prose).map(|text| format!("{text}\n")));
    let mix = [data::source_code()?, data::loghub("log")?, data::loghub("log_structured.csv")?];
    let mix = String::from_iter(mix.iter().map(|files| sample(files)));

    let default = policy("")?;
    let longer = policy(&many_regexes())?;
    let labels = AhoCorasick::builder().ascii_case_insensitive(true).build(LABELS.split(' '))?;
    table(&["Long text, MB/s", "Default", "With 400 regexes", "`aho-corasick`, for ten labels"]);
    for (name, text) in
        [("English prose", prose), ("all answers", answers.concat()), ("code, logs and CSV", mix)]
    {
        let speeds = [
            speed(&text, || mask(&default, &text)),
            speed(&text, || mask(&longer, &text)),
            speed(&text, || labels.find_iter(&text).count()),
        ];
        println!("| {name} | {} |", speeds.map(|speed| format!("{speed:.0}")).join(" | "));
    }
    Ok(())
}

/// Each policy is dropped before the next is loaded, since they would share their automata.
fn loading() -> Result<()> {
    table(&["Policy", "Load"]);
    for (name, source) in [
        ("default", ""),
        ("with `password`", "[[rule]]\ndetect = 'password'"),
        ("with `national_id`", "[[rule]]\ndetect = 'national_id'"),
        ("with `injection`", "[[rule]]\ndetect = 'injection'"),
        ("with `disguises`", DISGUISES),
        ("with 400 regexes", &many_regexes()),
    ] {
        policy(source)?;
        println!("| {name} | {:.0} ms |", 1e3 * median_seconds(|| policy(source)));
    }
    Ok(())
}

/// Takes about a megabyte, evenly from all files.
fn sample(files: &[String]) -> String {
    let files = Vec::from_iter(files.iter().step_by(files.len().div_ceil(200)));
    let share = 1_000_000 / files.len();
    files.iter().map(|file| &file[..file.floor_char_boundary(share)]).collect()
}

fn mask(policy: &Policy, text: &str) -> usize {
    let mut redactor = policy.redactor();
    let mut masked = Vec::new();
    for piece in text.as_bytes().chunks(1 << 16) {
        masked.clear();
        redactor.push(piece, &mut masked).expect("no rule aborts");
    }
    masked.len()
}

fn speed<T>(text: &str, work: impl Fn() -> T) -> f64 {
    text.len() as f64 / 1e6 / median_seconds(work)
}

fn median_seconds<T>(work: impl Fn() -> T) -> f64 {
    let mut times = [(); 9].map(|()| {
        let start = Instant::now();
        black_box(work());
        start.elapsed()
    });
    times.sort();
    times[times.len() / 2].as_secs_f64()
}

const LABELS: &str = "password passwd secret token key auth bearer cookie credential ssn";
