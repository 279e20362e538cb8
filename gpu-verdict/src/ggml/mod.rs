//! The parts of llama.cpp, and of its tensor library ggml, that its bindings do not wrap.
#![allow(unsafe_code)]

mod devices;
mod graph;

use llama_cpp_2::context::params::LlamaContextParams;
use llama_cpp_sys_2::llama_context_params;

pub(crate) use self::devices::{Handle, simd};
pub(crate) use self::graph::{Graph, Runtime, Tensor, Weight};

/// Limits how many tokens of a batch may ask for logits. By default all may, and for Llama 3's
/// vocabulary each context would set 263 MB aside for them.
pub(crate) fn limit_outputs(parameters: LlamaContextParams, outputs: u32) -> LlamaContextParams {
    // SAFETY: in the pinned version, the wrapper's only field is this C struct. `transmute` checks
    // that the two are of one size, so the field lies at the start.
    let mut raw: llama_context_params = unsafe { std::mem::transmute(parameters) };
    raw.n_outputs_max = outputs;
    // SAFETY: as above.
    unsafe { std::mem::transmute(raw) }
}
