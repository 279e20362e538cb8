//! Labels tokens as names, addresses, places and organizations, with a token-classification model.

use anyhow::{Context, Result, bail, ensure};
use clap::Args;
use guard_verdict::entities::{EntityKind, Tagged, Tagger};
use log::info;

use crate::device::Device;
use crate::encoder::{Encoder, Output};
use crate::hub;

#[derive(Args, Clone)]
pub(crate) struct EntityOptions {
    /// A model that finds names and places: a folder or a hub name, such as dslim/distilbert-NER
    #[arg(long, value_name = "FOLDER|HUB-NAME")]
    pub(crate) entities: Option<String>,
    /// What one of its labels means: name, address, place, organization or none [default: by the label's name]
    #[arg(long, value_name = "LABEL=KIND", value_delimiter = ',', requires = "entities")]
    entity_label: Vec<String>,
}

pub(crate) struct Entities {
    encoder: Encoder,
    /// This tells for each label what it means.
    kinds: Vec<Option<EntityKind>>,
}

impl Entities {
    pub(crate) fn load(options: &EntityOptions, device: Device, threads: i32) -> Result<Self> {
        let folder = hub::encoder(options.entities.as_deref().context("no model is named")?)?;
        let load = || {
            let encoder = Encoder::load(&folder, Output::TokenLogits, device, threads)?;
            let labels = encoder.labels();
            let kinds = kinds(&labels, &options.entity_label)?;
            let used = labels.iter().zip(&kinds);
            let used =
                used.filter_map(|(label, kind)| Some(format!("{label}={}", kind.as_ref()?.name())));
            info!("these labels mean an entity: {}", Vec::from_iter(used).join(", "));
            anyhow::Ok(Self { encoder, kinds })
        };
        load().with_context(|| format!("cannot use {} to find entities", folder.display()))
    }

    fn scores(&self, logits: &[f32]) -> [f32; 4] {
        let highest = logits.iter().copied().fold(f32::MIN, f32::max);
        let odds = || logits.iter().map(|logit| (logit - highest).exp());
        let total: f32 = odds().sum();
        EntityKind::ALL.map(|kind| {
            let own = odds().zip(&self.kinds).filter(|(_, known)| **known == Some(kind));
            own.map(|(odds, _)| odds / total).sum()
        })
    }
}

impl Tagger for Entities {
    fn tag(&mut self, text: &str) -> Result<Vec<Tagged>> {
        let tokens = self.encoder.run_by_token(text)?;
        ensure!(
            tokens.iter().flat_map(|(_, logits)| logits).all(|logit| logit.is_finite()),
            "the model for entities has overflowed"
        );
        let tagged =
            |(range, logits): (_, Vec<f32>)| Tagged { range, scores: self.scores(&logits) };
        Ok(tokens.into_iter().map(tagged).collect())
    }

    fn is_common(&self, word: &str) -> bool {
        self.encoder.is_one_token(word)
    }
}

fn kinds(labels: &[String], given: &[String]) -> Result<Vec<Option<EntityKind>>> {
    let mut kinds = Vec::from_iter(labels.iter().map(|label| usual_kind(&stem(label))));
    for pair in given {
        let (label, name) = pair.split_once('=').context("--entity-label takes LABEL=KIND")?;
        let kind =
            EntityKind::ALL.into_iter().find(|kind| kind.name().eq_ignore_ascii_case(name.trim()));
        if kind.is_none() && !name.trim().eq_ignore_ascii_case("none") {
            bail!("{name:?} is not name, address, place, organization or none");
        }
        let mut meant =
            labels.iter().zip(&mut kinds).filter(|(it, _)| stem(it) == stem(label)).peekable();
        ensure!(meant.peek().is_some(), "it has no label {label:?}, only {labels:?}");
        meant.for_each(|(_, known)| *known = kind);
    }
    ensure!(
        kinds.iter().any(Option::is_some),
        "none of its labels {labels:?} is known; say what they mean with --entity-label LABEL=KIND"
    );
    Ok(kinds)
}

/// `B-first_name` and `I-FIRSTNAME` are the same label.
fn stem(label: &str) -> String {
    let label = label.trim().to_lowercase();
    let has_position =
        matches!(label.as_bytes(), [b'b' | b'i' | b'l' | b'u' | b'e' | b's', b'-', ..]);
    label[2 * usize::from(has_position)..].replace(['_', '-', ' '], "")
}

fn usual_kind(stem: &str) -> Option<EntityKind> {
    Some(match stem {
        "per" | "pers" | "person" | "name" | "fullname" | "firstname" | "givenname"
        | "middlename" | "lastname" | "surname" | "patient" => EntityKind::Name,
        "address" | "streetaddress" | "street" | "buildingnum" | "buildingnumber"
        | "secondaryaddress" => EntityKind::Address,
        "loc" | "location" | "gpe" | "city" | "county" | "state" | "country" => EntityKind::Place,
        "org" | "organization" | "organisation" | "company" | "companyname" => {
            EntityKind::Organization
        }
        _ => return None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn labels_are_known_by_their_names_unless_the_operator_says_otherwise() {
        let names = |labels: &str, given: &str| {
            let [labels, given] = [labels, given]
                .map(|list| Vec::from_iter(list.split_whitespace().map(String::from)));
            let names =
                kinds(&labels, &given)?.into_iter().map(|kind| kind.map_or("-", EntityKind::name));
            anyhow::Ok(Vec::from_iter(names).join(" "))
        };
        assert_eq!(names("O B-PER I-PER B-MISC I-first_name", "").unwrap(), "- name name - name");
        assert_eq!(names("O B-LOC I-LOC B-HCW", "loc=none hcw=Name").unwrap(), "- - - name");
        for (given, cause) in
            [("", "--entity-label"), ("X=name", "no label"), ("LABEL_1=who", "is not name")]
        {
            assert!(names("LABEL_0 LABEL_1", given).unwrap_err().to_string().contains(cause));
        }
    }
}
