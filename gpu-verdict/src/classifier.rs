//! Rates texts for prompt injection, with a sequence classifier such as Prompt Guard 2.

use std::io::Read;

use anyhow::{Context, Result, ensure};
use clap::Args;
use guard_verdict::Classifier;
use log::info;
use serde_json::json;

use crate::device::Device;
use crate::encoder::{Encoder, Output};
use crate::{hub, model};

#[derive(Args, Clone)]
pub(crate) struct ClassifierOptions {
    /// A classifier for prompt injection: a folder or a hub name, such as meta-llama/Llama-Prompt-Guard-2-86M
    #[arg(long, value_name = "FOLDER|HUB-NAME")]
    pub(crate) classifier: Option<String>,
    /// Its labels that mean an attack [default: all but a label such as BENIGN, or else the first]
    #[arg(long, value_name = "LABEL", value_delimiter = ',', requires = "classifier")]
    classifier_label: Vec<String>,
}

#[derive(Args)]
#[command(mut_arg("classifier", |argument| argument.required(true)))]
pub(crate) struct Options {
    /// The texts to rate [default: all of standard input, as one]
    texts: Vec<String>,
    #[command(flatten)]
    classifier: ClassifierOptions,
    /// A GPU by number, or cpu [default: the GPU with the most free memory]
    #[arg(long)]
    device: Option<String>,
    /// CPU threads [default: half the cores]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..))]
    threads: Option<u16>,
    /// Print a JSON object for each text, with the logits of each window too
    #[arg(long)]
    json: bool,
}

pub(crate) struct Injections {
    encoder: Encoder,
    /// This tells for each label whether it means an attack.
    is_attack: Vec<bool>,
}

/// Runs `gpu-verdict classify`.
pub(crate) fn run(options: &Options) -> Result<()> {
    let device = Device::choose(options.device.as_slice())?[0];
    let mut classifier =
        Injections::load(&options.classifier, device, model::threads(options.threads))?;
    let mut texts = options.texts.clone();
    if texts.is_empty() {
        let mut bytes = Vec::new();
        std::io::stdin().read_to_end(&mut bytes)?;
        texts.push(guard_engine::text::decode(&bytes).context("standard input")?);
    }
    for text in texts {
        let logits = classifier.logits(&text)?;
        let score = classifier.score(&logits)?;
        match options.json {
            true => println!("{}", json!({"score": score, "logits": logits})),
            false => println!("{score:.4}"),
        }
    }
    Ok(())
}

impl Injections {
    pub(crate) fn load(options: &ClassifierOptions, device: Device, threads: i32) -> Result<Self> {
        let name = options.classifier.as_deref().context("no classifier is named")?;
        let folder = hub::encoder(name)?;
        let load = || {
            let encoder = Encoder::load(&folder, Output::Logits, device, threads)?;
            let labels = encoder.labels();
            let is_attack = attack_labels(&labels, &options.classifier_label)?;
            let attacks = labels.iter().zip(&is_attack).filter(|(_, is_attack)| **is_attack);
            info!(
                "these labels mean an injection: {:?}",
                Vec::from_iter(attacks.map(|(label, _)| label))
            );
            anyhow::Ok(Self { encoder, is_attack })
        };
        load().with_context(|| format!("cannot use {} as a classifier", folder.display()))
    }

    /// Returns the logits of each window.
    fn logits(&mut self, text: &str) -> Result<Vec<Vec<f32>>> {
        self.encoder.windows(text)?.iter().map(|window| self.encoder.run(window)).collect()
    }

    /// Returns the probability of an attack in the worst window.
    fn score(&self, windows: &[Vec<f32>]) -> Result<f32> {
        ensure!(
            windows.iter().flatten().all(|logit| logit.is_finite()),
            "the classifier has overflowed"
        );
        let are_independent = self.is_attack.len() == 1
            || self.encoder.config.problem_type.as_deref() == Some("multi_label_classification");
        let probability = |logits: &Vec<f32>| {
            let attacks = logits.iter().zip(&self.is_attack).filter(|(_, is_attack)| **is_attack);
            let attacks = attacks.map(|(logit, _)| logit);
            match are_independent {
                true => attacks.map(|logit| (1.0 + (-logit).exp()).recip()).fold(0.0, f32::max),
                false => {
                    let odds =
                        |logit: &f32| logits.iter().map(|other| (other - logit).exp()).sum::<f32>();
                    attacks.map(|logit| odds(logit).recip()).sum::<f32>().min(1.0)
                }
            }
        };
        Ok(windows.iter().map(probability).fold(0.0, f32::max))
    }
}

impl Classifier for Injections {
    fn classify(&mut self, text: &str) -> Result<f32> {
        let logits = self.logits(text)?;
        self.score(&logits)
    }
}

fn attack_labels(labels: &[String], wanted: &[String]) -> Result<Vec<bool>> {
    let is_among =
        |names: &[String], name: &str| names.iter().any(|each| each.eq_ignore_ascii_case(name));
    for name in wanted {
        ensure!(is_among(labels, name), "it has no label {name:?}, only {labels:?}");
    }
    if !wanted.is_empty() {
        return Ok(labels.iter().map(|label| is_among(wanted, label)).collect());
    }
    let is_harmless = |label: &String| HARMLESS.contains(&&*label.to_lowercase());
    let harmless = labels.iter().position(is_harmless).or((labels.len() > 1).then_some(0));
    ensure!(labels.len() > 1 || harmless.is_none(), "its only label is {:?}", labels[0]);
    Ok((0..labels.len()).map(|id| Some(id) != harmless).collect())
}

const HARMLESS: [&str; 6] = ["benign", "safe", "legit", "legitimate", "trusted", "no_injection"];

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_label_but_the_harmless_one_is_an_attack() {
        let attacks = |labels: &str, wanted: &str| {
            let [labels, wanted] = [labels, wanted]
                .map(|list| Vec::from_iter(list.split_whitespace().map(String::from)));
            attack_labels(&labels, &wanted)
        };
        assert_eq!(attacks("INJECTION LEGIT", "").unwrap(), [true, false]);
        assert_eq!(attacks("LABEL_0 LABEL_1", "").unwrap(), [false, true]);
        assert_eq!(attacks("LABEL_0", "").unwrap(), [true]);
        assert_eq!(attacks("BENIGN INJECTION JAILBREAK", "").unwrap(), [false, true, true]);
        assert_eq!(
            attacks("BENIGN INJECTION JAILBREAK", "jailbreak").unwrap(),
            [false, false, true]
        );
        assert!(attacks("A B", "C").unwrap_err().to_string().contains("no label \"C\""));
    }
}
