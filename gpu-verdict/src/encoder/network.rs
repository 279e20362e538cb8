//! The arithmetic of BERT, DistilBERT and DeBERTa-v2.
//!
//! The three differ in their tensors' names, and in that DeBERTa's attention has two more terms,
//! for the distance between the query's token and the key's.

use anyhow::Result;

use super::checkpoint::{Checkpoint, LayerNorm, Linear};
use super::config::{Activation, Architecture, Config};
use crate::ggml::{Graph, Tensor, Weight};

pub(super) struct Network {
    pub(super) vocabulary_size: usize,
    words: Weight,
    positions: Option<Weight>,
    token_types: Option<Weight>,
    embedding_norm: LayerNorm,
    distances: Option<(Weight, Option<LayerNorm>)>,
    layers: Vec<Layer>,
    activation: Activation,
}

struct Layer {
    query: Linear,
    key: Linear,
    value: Linear,
    /// These project the distances, unless they share the two above.
    distance_query: Option<Linear>,
    distance_key: Option<Linear>,
    attention_output: Linear,
    attention_norm: LayerNorm,
    expansion: Linear,
    contraction: Linear,
    output_norm: LayerNorm,
}

/// Turns states into a logit for each label.
pub(super) struct Head {
    /// With this, the first token stands for the whole text.
    pooler: Option<(Linear, Activation)>,
    classifier: Linear,
    pub(super) labels: usize,
}

/// The embeddings of the distances that occur in one text.
struct Distances<'a> {
    embeddings: Tensor<'a>,
    /// This has their row for each distance from `1 - n` to `n - 1`, where the text has `n` tokens.
    rows: Vec<usize>,
}

impl Network {
    pub(super) fn load(checkpoint: &Checkpoint<'_>, config: &Config) -> Result<Self> {
        let width = config.hidden_size;
        let whole = |name: &str| checkpoint.table(name, checkpoint.rows(name)?, width);
        let positions = || {
            checkpoint.table(
                "embeddings.position_embeddings",
                config.max_position_embeddings,
                width,
            )
        };
        let token_types = || whole("embeddings.token_type_embeddings");
        let distances = || {
            let norm = || checkpoint.layer_norm("encoder.LayerNorm", width);
            anyhow::Ok((
                checkpoint.table("encoder.rel_embeddings", 2 * config.distance_span(), width)?,
                config.normalizes_distances().then(norm).transpose()?,
            ))
        };
        let layer = |number| Layer::load(checkpoint, config, number);
        Ok(Self {
            vocabulary_size: checkpoint.rows("embeddings.word_embeddings")?,
            words: whole("embeddings.word_embeddings")?,
            positions: config.has_absolute_positions().then(positions).transpose()?,
            token_types: config.has_token_types().then(token_types).transpose()?,
            embedding_norm: checkpoint.layer_norm("embeddings.LayerNorm", width)?,
            distances: config.relative_attention.then(distances).transpose()?,
            layers: (0..config.num_hidden_layers).map(layer).collect::<Result<_>>()?,
            activation: config.activation()?,
        })
    }

    /// Returns a row of states for each token.
    pub(super) fn encode<'a>(&self, graph: &'a Graph, config: &Config, ids: &[u32]) -> Tensor<'a> {
        let mut states = graph.rows(graph.weight(self.words), ids.iter().map(|&id| id as usize));
        if let Some(positions) = self.positions {
            states = states.plus(graph.rows(graph.weight(positions), 0..ids.len()));
        }
        if let Some(token_types) = self.token_types {
            states = states.plus(graph.rows(graph.weight(token_types), [0]));
        }
        states = self.embedding_norm.apply(graph, states);
        let distances = self.distances(graph, config, ids.len() as i64);
        for layer in &self.layers {
            let attended = layer.attend(graph, config, states, distances.as_ref());
            states = layer.attention_norm.apply(graph, attended.plus(states));
            let expanded = activate(layer.expansion.apply(graph, states), self.activation);
            let contracted = layer.contraction.apply(graph, expanded);
            states = layer.output_norm.apply(graph, contracted.plus(states));
        }
        states
    }

    fn distances<'a>(
        &self,
        graph: &'a Graph,
        config: &Config,
        tokens: i64,
    ) -> Option<Distances<'a>> {
        let has_terms = config.has_attention_term("c2p") || config.has_attention_term("p2c");
        let (table, norm) = self.distances.as_ref().filter(|_| has_terms)?;
        let rows = (1 - tokens..tokens).map(|distance| config.distance_row(distance));
        let first = rows.clone().min()?;
        let mut embeddings = graph.rows(graph.weight(*table), first..=rows.clone().max()?);
        if let Some(norm) = norm {
            embeddings = norm.apply(graph, embeddings);
        }
        Some(Distances { embeddings, rows: rows.map(|row| row - first).collect() })
    }
}

impl Layer {
    fn load(checkpoint: &Checkpoint<'_>, config: &Config, number: usize) -> Result<Self> {
        let [query, key, value] = match config.architecture() {
            Architecture::Bert => ["self.query", "self.key", "self.value"],
            Architecture::DistilBert => ["q_lin", "k_lin", "v_lin"],
            Architecture::DebertaV2 => ["self.query_proj", "self.key_proj", "self.value_proj"],
        };
        let [layers, output, attention_norm, expansion, contraction, output_norm] =
            match config.architecture() {
                Architecture::DistilBert => [
                    "transformer",
                    "out_lin",
                    "sa_layer_norm",
                    "ffn.lin1",
                    "ffn.lin2",
                    "output_layer_norm",
                ],
                _ => [
                    "encoder",
                    "output.dense",
                    "attention.output.LayerNorm",
                    "intermediate.dense",
                    "output.dense",
                    "output.LayerNorm",
                ],
            };
        let width = config.hidden_size;
        let name = |part: &str| format!("{layers}.layer.{number}.{part}");
        let attention = |part| checkpoint.linear(&name(&format!("attention.{part}")), width, width);
        let for_distances = |term, part| {
            let is_there = config.relative_attention
                && !config.share_att_key
                && config.has_attention_term(term);
            is_there.then(|| attention(part)).transpose()
        };
        Ok(Self {
            query: attention(query)?,
            key: attention(key)?,
            value: attention(value)?,
            distance_query: for_distances("p2c", "self.pos_query_proj")?,
            distance_key: for_distances("c2p", "self.pos_key_proj")?,
            attention_output: attention(output)?,
            attention_norm: checkpoint.layer_norm(&name(attention_norm), width)?,
            expansion: checkpoint.linear(&name(expansion), width, config.intermediate_size)?,
            contraction: checkpoint.linear(&name(contraction), config.intermediate_size, width)?,
            output_norm: checkpoint.layer_norm(&name(output_norm), width)?,
        })
    }

    fn attend<'a>(
        &self,
        graph: &'a Graph,
        config: &Config,
        states: Tensor<'a>,
        distances: Option<&Distances<'a>>,
    ) -> Tensor<'a> {
        let [width, tokens, ..] = states.shape();
        let heads = config.num_attention_heads;
        let split = |rows: Tensor<'a>| rows.reshape([width / heads, heads, rows.shape()[1]]);
        let by_head = |rows| split(rows).permute([0, 2, 1]);
        let queries = by_head(self.query.apply(graph, states));
        let keys = by_head(self.key.apply(graph, states));
        // Each head has a row for each query, with a column for each key.
        let mut scores = keys.dot(queries);

        let [has_c2p, has_p2c] = ["c2p", "p2c"].map(|term| config.has_attention_term(term));
        if let Some(Distances { embeddings, rows }) = distances {
            if has_c2p {
                let projected =
                    self.distance_key.as_ref().unwrap_or(&self.key).apply(graph, *embeddings);
                let distance_keys = by_head(graph.rows(projected, rows.iter().rev().copied()));
                scores = scores.plus(distance_keys.dot(queries).diagonal_band());
            }
            if has_p2c {
                let projected =
                    self.distance_query.as_ref().unwrap_or(&self.query).apply(graph, *embeddings);
                let distance_queries = by_head(graph.rows(projected, rows.iter().copied()));
                scores = scores.plus(distance_queries.dot(keys).diagonal_band().permute([1, 0, 2]));
            }
        }
        let terms = 1 + usize::from(has_c2p) + usize::from(has_p2c);
        let shares = scores.softmax(((terms * width / heads) as f32).sqrt().recip());
        let values = split(self.value.apply(graph, states)).permute([1, 2, 0]);
        let mixed = values.dot(shares).permute([0, 2, 1]).reshape([width, tokens, 1]);
        self.attention_output.apply(graph, mixed)
    }
}

impl Head {
    pub(super) fn load(
        checkpoint: &Checkpoint<'_>,
        config: &Config,
        is_pooled: bool,
    ) -> Result<Self> {
        let width = config.hidden_size;
        let labels = checkpoint.rows("classifier")?;
        let is_distilled = config.architecture() == Architecture::DistilBert;
        let name = if is_distilled { "pre_classifier" } else { "pooler.dense" };
        let pooler =
            || anyhow::Ok((checkpoint.linear(name, width, width)?, config.pooler_activation()?));
        let classifier = checkpoint.linear("classifier", width, labels)?;
        Ok(Self { pooler: is_pooled.then(pooler).transpose()?, classifier, labels })
    }

    pub(super) fn apply<'a>(&self, graph: &'a Graph, mut states: Tensor<'a>) -> Tensor<'a> {
        if let Some((pooler, activation)) = &self.pooler {
            states = activate(pooler.apply(graph, graph.rows(states, [0])), *activation);
        }
        self.classifier.apply(graph, states)
    }
}

fn activate(input: Tensor<'_>, activation: Activation) -> Tensor<'_> {
    match activation {
        Activation::Gelu => input.gelu(),
        Activation::Relu => input.relu(),
        Activation::Tanh => input.tanh(),
    }
}
