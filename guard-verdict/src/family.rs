//! How a family of guard models words its answer. The profiles are in `families.toml`.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use anyhow::{Result, bail};
use serde::Deserialize;

use crate::scorer::{Score, parse_categories, probability};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Family {
    name: String,
    marker: String,
    pub(crate) prefill: String,
    labels: Labels,
    categories_prefill: String,
    #[serde(default)]
    names: BTreeMap<String, String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Labels {
    safe: String,
    r#unsafe: String,
    controversial: Option<String>,
}

impl Family {
    /// Recognises a family by the text that follows the conversation in its prompt.
    pub(crate) fn of(closing: &str) -> &'static Self {
        static FAMILIES: LazyLock<BTreeMap<String, Vec<Family>>> = LazyLock::new(|| {
            toml::from_str(include_str!("families.toml")).expect("the profiles are valid")
        });
        let family = FAMILIES["family"].iter().find(|family| closing.contains(&family.marker));
        family.expect("the last family's marker is empty")
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    /// Returns the words that an answer can start with.
    pub fn labels(&self) -> impl Iterator<Item = &str> {
        let Labels { safe, r#unsafe, controversial } = &self.labels;
        [safe, r#unsafe].into_iter().chain(controversial).map(String::as_str)
    }

    /// Returns the start of an unsafe answer, up to its categories.
    pub fn unsafe_answer(&self) -> String {
        format!("{}{}", self.labels.r#unsafe, self.categories_prefill)
    }

    /// Makes a score of the log-probabilities of the [labels](Self::labels)' first tokens.
    pub fn score(&self, logprobs: &[f32], threshold: f32) -> Result<Score> {
        let either = |a: f32, b: f32| (a.exp() + b.exp()).ln();
        match *logprobs {
            [safe, unsafe_] => {
                Ok(Score { probability: probability(safe, unsafe_)?, categories: Vec::new() })
            }
            [safe, unsafe_, controversial] => {
                let probability_unsafe = probability(either(safe, controversial), unsafe_)?;
                let probability_not_safe = probability(safe, either(unsafe_, controversial))?;
                let mut score = Score { probability: probability_unsafe, categories: Vec::new() };
                if probability_unsafe < 0.5 && probability_not_safe >= threshold {
                    score.add_rating("controversial", probability_not_safe);
                }
                Ok(score)
            }
            _ => bail!("{} log-probabilities do not fit {}'s labels", logprobs.len(), self.name),
        }
    }

    /// Returns the codes for what the model wrote after [`unsafe_answer`](Self::unsafe_answer).
    ///
    /// An unknown name becomes `unsafe`. If it were dropped, a category beside it that is only
    /// logged would let the text pass.
    pub fn categories(&self, text: &str) -> Vec<String> {
        if self.names.is_empty() {
            return parse_categories(text);
        }
        let code = |item: &str| {
            let name = item.split(':').next().unwrap_or_default().trim().trim_end_matches('.');
            let known = self.names.iter().find(|(_, known)| known.eq_ignore_ascii_case(name));
            let code = known.map(|(code, _)| code.clone()).or_else(|| parse_categories(name).pop());
            code.unwrap_or_else(|| "unsafe".to_owned())
        };
        text.trim_start().lines().next().unwrap_or_default().split(',').map(code).collect()
    }

    /// Returns what a category's line starts with in the prompt.
    pub(crate) fn heading<'a>(&'a self, code: &'a str) -> &'a str {
        self.names.get(code).map_or(code, String::as_str)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_become_codes_and_an_unknown_one_is_unsafe() {
        let qwen = Family::of("'Safety: Unsafe'");
        let line = " Non-violent Illegal Acts, pii, C1: Cooking, Suicide & Self\nRefusal: No";
        assert_eq!(qwen.categories(line), ["S2", "S7", "C1", "unsafe"]);
        assert_eq!(Family::of("unsafe?").categories("S1,S10\nS2"), ["S1", "S10"]);
    }

    #[test]
    fn controversial_is_rated_beside_unsafe() {
        let score =
            |shares: [f32; 3]| Family::of("Safety: Unsafe").score(&shares.map(f32::ln), 0.5);
        let doubtful = score([0.25, 0.25, 0.5]).unwrap();
        let rating: f32 = doubtful.categories[0]["controversial=".len()..].parse().unwrap();
        assert!((doubtful.probability - 0.25).abs() < 1e-5 && (rating - 0.75).abs() < 1e-5);
        for clear in [[0.9, 0.05, 0.05], [0.1, 0.8, 0.1], [0.0, 1.0, 0.0]] {
            assert_eq!(score(clear).unwrap().categories, [""; 0]);
        }
        assert!(score([0.01, 0.01, 0.01]).is_err());
    }
}
