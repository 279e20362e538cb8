//! streamguard's sidecar: a guard model, and small models for injections, topics and entities.

mod cache;
mod classifier;
mod device;
mod embedder;
mod encoder;
mod entities;
mod eval;
mod ggml;
mod guard;
mod hub;
mod metadata;
mod model;
mod serve;
mod tokenizer;

use std::process::ExitCode;

use clap::{CommandFactory, Parser};

pub use self::guard::Guard;
pub use self::model::{Files, ModelOptions};

/// Runs a guard model such as Llama Guard 3 for streamguard
#[derive(Parser)]
#[command(name = "gpu-verdict", version)]
enum Command {
    /// Judge what streamguard daemons ask
    Serve(Box<serve::Options>),
    /// Print catch rate, false-positive rate and latency on labelled rows
    Eval(eval::Options),
    /// Print how likely texts are to be prompt injections, from 0 to 1
    Classify(classifier::Options),
    /// Time a check with its stream's cache, and without
    Bench(ModelOptions),
    /// Print the prompt's template, for a daemon that asks an inference server
    Template(ModelOptions),
    /// Write manual pages
    #[command(hide = true)]
    Manual { folder: std::path::PathBuf },
}

/// Runs the command that the process was started with.
pub fn main() -> ExitCode {
    let filter = env_logger::Env::new().filter_or("STREAMGUARD_LOG", "info");
    env_logger::Builder::from_env(filter).format_target(false).init();
    let result = match Command::parse() {
        Command::Serve(options) => serve::run(&options),
        Command::Eval(options) => eval::run(&options),
        Command::Classify(options) => classifier::run(&options),
        Command::Manual { folder } => {
            clap_mangen::generate_to(Command::command(), folder).map_err(Into::into)
        }
        Command::Bench(options) => eval::bench(&options),
        Command::Template(options) => {
            options.files().map(|files| print!("{}", files.template_source))
        }
    };
    result.map_or_else(
        |error| {
            eprintln!("gpu-verdict: {error:#}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}
