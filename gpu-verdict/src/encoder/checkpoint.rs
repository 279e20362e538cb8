//! Copies the tensors of a `model.safetensors` to a device, and checks each one's shape.

use anyhow::{Context, Result, bail, ensure};
use half::{bf16, f16};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};

use crate::ggml::{Graph, Runtime, Tensor, Weight};

pub(super) struct Checkpoint<'a> {
    tensors: SafeTensors<'a>,
    runtime: &'a Runtime,
    epsilon: f32,
}

pub(super) struct Linear {
    weight: Weight,
    bias: Weight,
}

pub(super) struct LayerNorm {
    weight: Weight,
    bias: Weight,
    epsilon: f32,
}

impl<'a> Checkpoint<'a> {
    pub(super) fn new(bytes: &'a [u8], runtime: &'a Runtime, epsilon: f32) -> Result<Self> {
        let tensors = SafeTensors::deserialize(bytes).context("it is cut short or damaged")?;
        Ok(Self { tensors, runtime, epsilon })
    }

    pub(super) fn linear(&self, name: &str, inputs: usize, outputs: usize) -> Result<Linear> {
        Ok(Linear {
            weight: self.upload(&format!("{name}.weight"), &[outputs, inputs])?,
            bias: self.upload(&format!("{name}.bias"), &[outputs])?,
        })
    }

    pub(super) fn layer_norm(&self, name: &str, width: usize) -> Result<LayerNorm> {
        // The first BERT models have other names for them.
        let is_old = self.find(&format!("{name}.gamma")).is_ok();
        let [weight, bias] = if is_old { ["gamma", "beta"] } else { ["weight", "bias"] };
        Ok(LayerNorm {
            weight: self.upload(&format!("{name}.{weight}"), &[width])?,
            bias: self.upload(&format!("{name}.{bias}"), &[width])?,
            epsilon: self.epsilon,
        })
    }

    pub(super) fn table(&self, name: &str, rows: usize, width: usize) -> Result<Weight> {
        self.upload(&format!("{name}.weight"), &[rows, width])
    }

    /// Returns how many rows a table or a linear layer has.
    pub(super) fn rows(&self, name: &str) -> Result<usize> {
        Ok(self.find(&format!("{name}.weight"))?.shape().first().copied().unwrap_or_default())
    }

    fn upload(&self, name: &str, shape: &[usize]) -> Result<Weight> {
        let tensor = self.find(name)?;
        ensure!(
            tensor.shape() == shape && !shape.contains(&0),
            "{name} has the shape {:?}, and config.json calls for {shape:?}",
            tensor.shape()
        );
        let halves = tensor.data().as_chunks().0.iter().copied();
        let values: Vec<_> = match tensor.dtype() {
            Dtype::F32 => {
                tensor.data().as_chunks().0.iter().copied().map(f32::from_le_bytes).collect()
            }
            Dtype::F16 => halves.map(|bytes| f16::from_le_bytes(bytes).to_f32()).collect(),
            Dtype::BF16 => halves.map(|bytes| bf16::from_le_bytes(bytes).to_f32()).collect(),
            other => bail!("{name} is of the type {other}, which is not supported"),
        };
        self.runtime.upload(shape[shape.len() - 1], &values)
    }

    /// A model with a head has its encoder's tensors under the architecture's name.
    fn find(&self, name: &str) -> Result<TensorView<'a>> {
        let under = |prefix: &&str| self.tensors.tensor(&format!("{prefix}{name}")).ok();
        let tensor = ["", "bert.", "distilbert.", "deberta."].iter().find_map(under);
        tensor.with_context(|| format!("it has no tensor {name}"))
    }
}

impl Linear {
    pub(super) fn apply<'a>(&self, graph: &'a Graph, input: Tensor<'a>) -> Tensor<'a> {
        graph.weight(self.weight).dot(input).plus(graph.weight(self.bias))
    }
}

impl LayerNorm {
    pub(super) fn apply<'a>(&self, graph: &'a Graph, input: Tensor<'a>) -> Tensor<'a> {
        input.normalize(self.epsilon).times(graph.weight(self.weight)).plus(graph.weight(self.bias))
    }
}
