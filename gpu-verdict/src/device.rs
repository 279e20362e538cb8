//! Where a model runs, and how much of a cache fits there.

use std::path::Path;
use std::process::Command;
use std::sync::LazyLock;

use anyhow::{Context, Result, anyhow, bail, ensure};
use bytesize::ByteSize;
use llama_cpp_2::llama_backend::LlamaBackend;
use llama_cpp_2::model::LlamaModel;
use llama_cpp_2::model::params::LlamaModelParams;
use log::{info, warn};

use crate::ggml::{self, Handle};

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Device {
    Cpu,
    Gpu(Handle),
}

impl Device {
    /// Finds GPUs by number. The default is the GPU with the most free memory, or else the CPU.
    pub(crate) fn choose(wanted: &[String]) -> Result<Vec<Self>> {
        backend()?;
        let gpus = Handle::gpus();
        let why_none = if cfg!(feature = "cuda") {
            "no GPU was found, or its driver is too old"
        } else {
            "this build lacks the cuda feature"
        };
        let named = |name: &String| match (name.as_str(), name.parse::<usize>()) {
            ("cpu", _) => Ok(Self::Cpu),
            (_, Ok(_)) if gpus.is_empty() => bail!("there is no GPU {name}: {why_none}"),
            (_, Ok(number)) => gpus.get(number).copied().map(Self::Gpu).with_context(|| {
                format!("there is no GPU {name}; they count from 0 to {}", gpus.len() - 1)
            }),
            _ => bail!("a device is a GPU's number or \"cpu\", not {name:?}"),
        };
        match gpus[..] {
            _ if !wanted.is_empty() => wanted.iter().map(named).collect(),
            [] => {
                info!("running on the CPU, since {why_none}");
                Ok(vec![Self::Cpu])
            }
            [only] => Ok(vec![Self::Gpu(only)]),
            _ => Ok(vec![Self::Gpu(gpus[emptiest_gpu(gpus.len())])]),
        }
    }

    pub(crate) fn name(self) -> String {
        match self {
            Self::Cpu => format!("the CPU ({})", ggml::simd()),
            Self::Gpu(gpu) => gpu.name(),
        }
    }

    pub(crate) fn handle(self) -> Result<Handle> {
        match self {
            Self::Cpu => Handle::cpu().context("llama.cpp was built without the CPU"),
            Self::Gpu(gpu) => Ok(gpu),
        }
    }

    /// Returns how many bytes are left for the cache, once `needed` are taken. Those are for the
    /// weights and the smallest cache that works.
    pub(crate) fn spare_memory(self, needed: u64, cap: Option<u64>) -> Result<u64> {
        let (free, total) = self.handle()?.memory();
        let subtract = |memory: u64| {
            ensure!(
                memory >= needed,
                "it needs {}, and may have {}",
                ByteSize(needed),
                ByteSize(memory)
            );
            Ok(memory - needed)
        };
        match self {
            // The inference server needs the rest.
            Self::Cpu => subtract(cap.unwrap_or(needed + total / 8)).context("--memory is too low"),
            Self::Gpu(_) => subtract(cap.unwrap_or(free).min(free)).with_context(|| {
                format!(
                    "the model does not fit on {}, which has {} of {} free; lower the inference server's share \
                     (vLLM's --gpu-memory-utilization), raise --memory, or choose another --device",
                    self.name(), ByteSize(free), ByteSize(total)
                )
            }),
        }
    }

    /// Whether so many bytes can be taken now, and still leave other programs some room.
    pub(crate) fn has_free(self, bytes: u64) -> bool {
        match self {
            Self::Cpu => true,
            Self::Gpu(gpu) => gpu.memory().0 >= bytes + RESERVE,
        }
    }

    /// Loads a model, which stays for the life of the process.
    pub(crate) fn load(self, path: &Path) -> Result<&'static mut LlamaModel> {
        // Without a list of devices, llama.cpp would look at every GPU.
        let (layers, devices) = match self {
            Self::Cpu => (0, Vec::new()),
            Self::Gpu(gpu) => (u32::MAX, vec![gpu.index()]),
        };
        let parameters =
            LlamaModelParams::default().with_n_gpu_layers(layers).with_devices(&devices)?;
        let model = LlamaModel::load_from_file(backend()?, path, &parameters);
        let model = model.with_context(|| {
            format!(
                "cannot load {}: it is cut short or damaged, or llama.cpp lacks its architecture; \
                 STREAMGUARD_LOG=debug tells more",
                path.display()
            )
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

/// Asks the driver's own tool, since CUDA would make a context on each GPU to tell its free memory.
fn emptiest_gpu(count: usize) -> usize {
    let query = ["--query-gpu=pci.bus_id,memory.free", "--format=csv,noheader,nounits"];
    let report = Command::new("nvidia-smi").args(query).output();
    let report = report.map(|output| output.stdout).unwrap_or_default();
    let addresses: Vec<_> = (0..count).map(Handle::pci_address).collect();
    most_free(&String::from_utf8_lossy(&report), &addresses).unwrap_or_else(|| {
        warn!("using GPU 0, since nvidia-smi does not tell which has the most free memory");
        0
    })
}

/// GPUs are matched by address, since CUDA numbers them in another order and may hide some.
fn most_free(report: &str, addresses: &[Option<String>]) -> Option<usize> {
    let row = |line: &str| {
        let (listed, free) = line.split_once(',')?;
        let is_listed = |address: &String| listed.to_lowercase().ends_with(&address.to_lowercase());
        let number =
            addresses.iter().position(|address| address.as_ref().is_some_and(is_listed))?;
        Some((free.trim().parse::<u64>().ok()?, number))
    };
    report.lines().filter_map(row).max_by_key(|(free, _)| *free).map(|(_, number)| number)
}

/// The cache does not grow into a GPU's last gigabyte.
const RESERVE: u64 = 1 << 30;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_emptiest_gpu_is_found_by_its_address() {
        let report = "00000000:1B:00.0, 700\n00000000:3B:00.0, 9000\n00000000:5E:00.0, 80000\n\
                      00000000:86:00.0, [N/A]\n";
        let visible = ["0000:3b:00.0", "0000:1B:00.0", "0000:86:00.0"].map(|pci| Some(pci.into()));
        assert_eq!([most_free(report, &visible), most_free("", &visible)], [Some(0), None]);
    }
}
