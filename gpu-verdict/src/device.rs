//! Where a model runs, and how much of a cache fits there.

use std::ffi::CStr;
use std::path::Path;
use std::sync::LazyLock;

use anyhow::{Context, Result, anyhow, bail};
use bytesize::ByteSize;
use llama_cpp_2::llama_backend::LlamaBackend;
use llama_cpp_2::model::LlamaModel;
use llama_cpp_2::model::params::LlamaModelParams;
use llama_cpp_2::{LlamaBackendDevice, LlamaBackendDeviceType, list_llama_ggml_backend_devices};
use log::info;

pub(crate) enum Device {
    Cpu,
    Gpu(LlamaBackendDevice),
}

impl Device {
    /// Finds GPUs by number. The default is the GPU with the most free memory, or else the CPU.
    pub(crate) fn choose(wanted: &[String]) -> Result<Vec<Self>> {
        backend()?;
        let mut gpus = list_llama_ggml_backend_devices();
        gpus.retain(|device| device.device_type == LlamaBackendDeviceType::Gpu);
        let why_none = if cfg!(feature = "cuda") {
            "no GPU was found"
        } else {
            "this build lacks the cuda feature"
        };
        let named = |name: &String| match (name.as_str(), name.parse::<usize>()) {
            ("cpu", _) => Ok(Self::Cpu),
            (_, Ok(_)) if gpus.is_empty() => bail!("there is no GPU {name}: {why_none}"),
            (_, Ok(number)) => gpus.get(number).cloned().map(Self::Gpu).with_context(|| {
                format!("there is no GPU {name}; they count from 0 to {}", gpus.len() - 1)
            }),
            _ => bail!("a device is a GPU's number or \"cpu\", not {name:?}"),
        };
        if !wanted.is_empty() {
            return wanted.iter().map(named).collect();
        }
        if gpus.is_empty() {
            info!("running on the CPU, since {why_none}");
        }
        Ok(vec![gpus.into_iter().max_by_key(|gpu| gpu.memory_free).map_or(Self::Cpu, Self::Gpu)])
    }

    pub(crate) fn name(&self) -> String {
        match self {
            Self::Cpu => format!("the CPU ({})", simd()),
            Self::Gpu(gpu) => format!("{} ({})", gpu.name, gpu.description),
        }
    }

    /// Returns how many tokens of cache fit beside the weights.
    pub(crate) fn cache_tokens(
        &self,
        weights: u64,
        per_token: u64,
        cap: Option<u64>,
    ) -> Result<u32> {
        match self {
            Self::Cpu => fit(weights, per_token, cap.unwrap_or(u64::MAX), 16_384)
                .context("--memory is too low"),
            Self::Gpu(gpu) => {
                let free = gpu.memory_free as u64;
                fit(weights, per_token, cap.unwrap_or(free).min(free), 131_072).with_context(|| {
                    format!(
                        "the model does not fit on {}, which has {} of {} free; lower the inference server's share \
                         (vLLM's --gpu-memory-utilization), raise --memory, or choose another --device",
                        self.name(), ByteSize(free), ByteSize(gpu.memory_total as u64)
                    )
                })
            }
        }
    }

    /// Loads a model, which stays for the life of the process.
    pub(crate) fn load(&self, path: &Path) -> Result<&'static mut LlamaModel> {
        let parameters = match self {
            Self::Cpu => LlamaModelParams::default().with_n_gpu_layers(0),
            Self::Gpu(gpu) => LlamaModelParams::default()
                .with_n_gpu_layers(u32::MAX)
                .with_devices(&[gpu.index])?,
        };
        let model = LlamaModel::load_from_file(backend()?, path, &parameters);
        let model = model.with_context(|| {
            format!("cannot load {}; STREAMGUARD_LOG=debug tells why", path.display())
        })?;
        Ok(Box::leak(Box::new(model)))
    }
}

pub(crate) fn backend() -> Result<&'static LlamaBackend> {
    static BACKEND: LazyLock<llama_cpp_2::Result<LlamaBackend>> = LazyLock::new(|| {
        let mut backend = LlamaBackend::init()?;
        if !log::log_enabled!(log::Level::Debug) {
            backend.void_logs();
        }
        Ok(backend)
    });
    BACKEND.as_ref().map_err(|error| anyhow!("llama.cpp cannot start: {error}"))
}

fn fit(weights: u64, per_token: u64, memory: u64, max_tokens: u64) -> Result<u32> {
    let needed = weights + WORKING_MEMORY + MIN_CACHE_TOKENS * per_token;
    if memory < needed {
        bail!("it needs {}, and may have {}", ByteSize(needed), ByteSize(memory));
    }
    // llama.cpp rounds the size up to a multiple of 256.
    Ok((((memory - weights - WORKING_MEMORY) / per_token.max(1)).min(max_tokens) / 256 * 256)
        as u32)
}

/// Names the widest instruction set that llama.cpp was built to use.
#[allow(unsafe_code)]
fn simd() -> String {
    static LIST: LazyLock<String> = LazyLock::new(|| {
        // SAFETY: it returns a NUL-terminated string, valid until the next call; this is the only one.
        let all =
            unsafe { CStr::from_ptr(llama_cpp_sys_2::llama_print_system_info()) }.to_string_lossy();
        let is_on = |name: &&str| all.contains(&format!(" {name} = 1"));
        ["AVX512", "AVX2", "AVX", "NEON"].into_iter().find(is_on).unwrap_or("no SIMD").to_owned()
    });
    LIST.clone()
}

/// This is an estimate of what the compute buffers and the CUDA context take.
const WORKING_MEMORY: u64 = 1 << 30;
/// The cache must hold the longest prompt.
const MIN_CACHE_TOKENS: u64 = 8192;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_cache_takes_what_is_left_and_too_little_is_named() {
        let gpu = |free: usize| {
            let name = "CUDA0".into();
            let description = "test".into();
            let backend = "CUDA".into();
            let device_type = LlamaBackendDeviceType::Gpu;
            Device::Gpu(LlamaBackendDevice {
                index: 0,
                name,
                description,
                backend,
                memory_total: 80 << 30,
                memory_free: free << 30,
                device_type,
            })
        };
        assert_eq!(gpu(8).cache_tokens(1 << 30, 32 << 10, None).unwrap(), 131_072);
        assert_eq!(gpu(8).cache_tokens(1 << 30, 32 << 10, Some(3 << 30)).unwrap(), 32_768);
        let error =
            format!("{:#}", gpu(2).cache_tokens(1 << 30, 32 << 10, Some(9 << 30)).unwrap_err());
        assert!(
            error.contains("2.0 GiB of 80.0 GiB free") && error.contains("needs 2.2 GiB"),
            "{error}"
        );
    }
}
