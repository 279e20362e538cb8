//! An encoder's `config.json`, with the defaults that Hugging Face transformers gives it.

use std::collections::BTreeMap;

use anyhow::{Result, bail, ensure};
use serde::Deserialize;
use serde_json::Value;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Architecture {
    Bert,
    DistilBert,
    DebertaV2,
}

#[derive(Clone, Copy)]
pub(super) enum Activation {
    Gelu,
    Relu,
    Tanh,
}

#[derive(Deserialize)]
pub(crate) struct Config {
    model_type: String,
    #[serde(default)]
    pub(crate) architectures: Vec<String>,
    #[serde(default)]
    pub(crate) id2label: BTreeMap<usize, String>,
    pub(crate) problem_type: Option<String>,
    #[serde(alias = "dim")]
    pub(crate) hidden_size: usize,
    #[serde(alias = "hidden_dim")]
    pub(super) intermediate_size: usize,
    #[serde(alias = "n_layers")]
    pub(super) num_hidden_layers: usize,
    #[serde(alias = "n_heads")]
    pub(super) num_attention_heads: usize,
    pub(super) max_position_embeddings: usize,
    #[serde(alias = "activation")]
    hidden_act: Option<String>,
    layer_norm_eps: Option<f32>,
    type_vocab_size: Option<usize>,
    position_embedding_type: Option<String>,

    // The rest is DeBERTa's.
    pooler_hidden_act: Option<String>,
    position_biased_input: Option<bool>,
    #[serde(default)]
    pub(super) relative_attention: bool,
    #[serde(default)]
    pub(super) share_att_key: bool,
    /// It is a list, or one string with `|` between its items.
    #[serde(default)]
    pos_att_type: Value,
    #[serde(default)]
    norm_rel_ebd: String,
    #[serde(default)]
    position_buckets: i64,
    #[serde(default)]
    max_relative_positions: i64,
    #[serde(default)]
    conv_kernel_size: usize,
}

impl Config {
    /// Refuses by name whatever would change the result and is not implemented.
    pub(super) fn parse(json: &str) -> Result<Self> {
        let value: Value = serde_json::from_str(json)?;
        architecture(value["model_type"].as_str().unwrap_or("unknown"))?;
        let config: Self = serde_json::from_value(value)?;
        let positions = config.position_embedding_type.as_deref().unwrap_or("absolute");
        ensure!(positions == "absolute", "position_embedding_type {positions:?} is not supported");
        ensure!(config.conv_kernel_size == 0, "a convolution (conv_kernel_size) is not supported");
        ensure!((1..=48).contains(&config.num_hidden_layers), "1 to 48 layers are supported");
        ensure!(
            config.hidden_size > 0 && config.hidden_size.is_multiple_of(config.num_attention_heads),
            "hidden_size is no multiple of num_attention_heads"
        );
        ensure!(config.max_position_embeddings >= 16, "max_position_embeddings is below 16");
        config.activation()?;
        Ok(config)
    }

    pub(super) fn architecture(&self) -> Architecture {
        architecture(&self.model_type).expect("it was checked when it was parsed")
    }

    pub(super) fn activation(&self) -> Result<Activation> {
        activation(self.hidden_act.as_deref())
    }

    pub(super) fn pooler_activation(&self) -> Result<Activation> {
        match self.architecture() {
            Architecture::Bert => Ok(Activation::Tanh),
            Architecture::DistilBert => Ok(Activation::Relu),
            Architecture::DebertaV2 => activation(self.pooler_hidden_act.as_deref()),
        }
    }

    pub(super) fn epsilon(&self) -> f32 {
        let is_deberta = self.architecture() == Architecture::DebertaV2;
        self.layer_norm_eps.unwrap_or(if is_deberta { 1e-7 } else { 1e-12 })
    }

    pub(super) fn has_absolute_positions(&self) -> bool {
        self.position_biased_input.unwrap_or(true)
    }

    pub(super) fn has_token_types(&self) -> bool {
        self.type_vocab_size.map_or(self.architecture() == Architecture::Bert, |count| count > 0)
    }

    /// `term` is `c2p`, from content to position, or `p2c`.
    pub(super) fn has_attention_term(&self, term: &str) -> bool {
        self.pos_att_type.to_string().to_lowercase().contains(term)
    }

    pub(super) fn normalizes_distances(&self) -> bool {
        self.norm_rel_ebd.to_lowercase().contains("layer_norm")
    }

    /// Returns how many distances between tokens have an embedding, in each direction.
    pub(super) fn distance_span(&self) -> usize {
        (if self.position_buckets > 0 { self.position_buckets } else { self.max_distance() })
            as usize
    }

    /// Returns the row of the embedding for a query that stands `distance` after its key. Near
    /// distances have a row each, and far ones share rows on a logarithmic scale.
    pub(super) fn distance_row(&self, distance: i64) -> usize {
        let near = self.position_buckets / 2;
        let bucket = if self.position_buckets > 0 && distance.abs() > near {
            let log = |distance: i64| (distance as f32 / near as f32).ln();
            let share = log(distance.abs()) / log(self.max_distance() - 1);
            ((share * (near - 1) as f32).ceil() + near as f32) as i64 * distance.signum()
        } else {
            distance
        };
        let span = self.distance_span() as i64;
        (bucket.clamp(-span, span - 1) + span) as usize
    }

    fn max_distance(&self) -> i64 {
        match self.max_relative_positions {
            ..1 => self.max_position_embeddings as i64,
            distance => distance,
        }
    }
}

fn architecture(model_type: &str) -> Result<Architecture> {
    match model_type {
        "bert" => Ok(Architecture::Bert),
        "distilbert" => Ok(Architecture::DistilBert),
        "deberta-v2" => Ok(Architecture::DebertaV2),
        _ => bail!(
            "the model type {model_type:?} is not supported; bert, distilbert and deberta-v2 are"
        ),
    }
}

fn activation(name: Option<&str>) -> Result<Activation> {
    match name.unwrap_or("gelu") {
        "gelu" => Ok(Activation::Gelu),
        "relu" => Ok(Activation::Relu),
        "tanh" => Ok(Activation::Tanh),
        name => bail!("the activation {name:?} is not supported"),
    }
}
