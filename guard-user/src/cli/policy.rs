//! `streamguard policy`: helps to write one.

use std::fs::File;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::Subcommand;
use rustix::rand::{GetRandomFlags, getrandom};
use serde_json::json;

use super::{Format, SERVICE_POLICY};
use crate::daemon::{Source, validate};

#[derive(Subcommand)]
pub(super) enum Command {
    /// Write a commented policy in monitor mode, which is safe to try on production
    Init {
        /// A file that does not exist yet; standard output if absent
        file: Option<PathBuf>,
        /// A port to guard; may be repeated
        #[arg(long, value_name = "PORT", value_parser = clap::value_parser!(u16).range(1..))]
        protect: Vec<u16>,
    },
    /// Say whether a policy and all that it names would load
    Check {
        /// The policy
        #[arg(default_value = SERVICE_POLICY)]
        file: PathBuf,
        /// The same, as other commands take it
        #[arg(long, value_name = "FILE", conflicts_with = "file")]
        policy: Option<PathBuf>,
        #[command(flatten)]
        format: Format,
    },
    /// Mint a canary to plant in a prompt or document, and print its rule
    Canary {
        /// The rule's name
        #[arg(long, default_value = "canary")]
        name: String,
        /// Print {"canary", "rule"}
        #[arg(long)]
        json: bool,
    },
    /// Run example conversations through the whole policy
    Test(super::trial::Options),
    /// Show what applies to a request with a given key, model and path
    Explain(super::explain::Options),
}

impl Command {
    pub(super) fn run(self) -> Result<ExitCode> {
        match self {
            Self::Init { file, protect } => init(file.as_deref(), &protect)?,
            Self::Check { file, policy, format } => return check(policy.unwrap_or(file), format),
            Self::Canary { name, json } => print_canary(&name, json)?,
            Self::Test(options) => return super::trial::run(&options),
            Self::Explain(options) => super::explain::run(&options)?,
        }
        Ok(ExitCode::SUCCESS)
    }
}

fn init(file: Option<&Path>, ports: &[u16]) -> Result<()> {
    let mut text = include_str!("../../../packaging/policy.toml").replacen(
        r#"mode = "enforce""#,
        r#"mode = "monitor""#,
        1,
    );
    text.extend(ports.iter().map(|port| format!("\n[[protect]]\nport = {port}\n")));
    match file {
        Some(path) => File::create_new(path)
            .and_then(|mut file| file.write_all(text.as_bytes()))
            .with_context(|| path.display().to_string()),
        None => Ok(io::stdout().write_all(text.as_bytes())?),
    }
}

fn check(path: PathBuf, format: Format) -> Result<ExitCode> {
    let policy = Source { policy: Some(path) }
        .load()
        .and_then(|policy| validate(&policy, &Default::default(), true).map(|_| policy));
    match (&policy, format.json) {
        (Ok(policy), true) => println!("{}", json!({"ok": true, "revision": policy.revision()})),
        (Ok(policy), false) => println!(
            "ok: revision {}, mode {}",
            policy.revision(),
            if policy.monitors() { "monitor" } else { "enforce" }
        ),
        (Err(error), true) => println!("{}", json!({"ok": false, "error": format!("{error:#}")})),
        (Err(error), false) => eprintln!("streamguard: {error:#}"),
    }
    Ok(super::verdict(policy.is_ok()))
}

fn print_canary(name: &str, json: bool) -> Result<()> {
    let canary = mint()?;
    // The blank line lets it be appended to a file whose last line has no end.
    let rule = format!(
        "\n[[rule]]\nname = {}\nliterals = [\"{canary}\"]\ncanary = true\naction = \"abort\"",
        json!(name)
    );
    if json {
        println!("{}", json!({"canary": canary, "rule": rule}));
    } else {
        println!("{rule}");
    }
    Ok(())
}

/// 110 random bits. Few tokens end in the first letter, so ordinary text seldom waits for it.
fn mint() -> Result<String> {
    const ALPHABET: &[u8; 32] = b"ABCDEFGHIJKLMNOPQRSTUVWXYZ234567";
    let mut random = [0; 22];
    getrandom(&mut random, GetRandomFlags::empty())?;
    let letters = random.iter().map(|byte| char::from(ALPHABET[usize::from(byte % 32)]));
    Ok("ZQ".chars().chain(letters).collect())
}
