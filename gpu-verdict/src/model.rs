//! Which guard model to run, and how.

use std::fs;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result};
use bytesize::ByteSize;
use clap::Args;
use clap::builder::TypedValueParser;
use guard_verdict::{SelfTest, Template};

use crate::device::Device;
use crate::guard::Guard;
use crate::hub;
use crate::metadata::Metadata;

#[derive(Args, Clone)]
pub struct ModelOptions {
    /// A GGUF file, a hub name (OWNER/REPO[@REVISION][:FILE]), llama-guard-3-8b or qwen3guard-0.6b
    #[arg(long, value_name = "FILE|HUB-NAME", default_value = "llama-guard-3-1b")]
    pub model: String,
    /// The quantization to fetch
    #[arg(long, default_value = "4", value_parser = clap::builder::PossibleValuesParser::new(["4", "8"]).try_map(|bits| bits.parse::<u8>()))]
    pub bits: u8,
    /// A LoRA adapter in GGUF
    #[arg(long, value_name = "FILE")]
    pub lora: Option<PathBuf>,
    /// A Jinja template, in place of the adapter's or the model's own
    #[arg(long, value_name = "FILE")]
    pub template: Option<PathBuf>,
    /// GPUs by number, or cpu; each gets a worker [default: the GPU with the most free memory]
    #[arg(long, value_delimiter = ',')]
    pub device: Vec<String>,
    /// The most memory to take on each device, such as 4GiB
    #[arg(long, value_name = "SIZE")]
    pub memory: Option<ByteSize>,
    /// CPU threads for each worker [default: half the cores]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..))]
    pub threads: Option<u16>,
}

/// A model that has been fetched and looked at, and is not loaded yet.
pub struct Files {
    pub(crate) model: PathBuf,
    pub(crate) lora: Option<PathBuf>,
    pub(crate) template_source: String,
    pub template: Arc<Template>,
    pub(crate) self_test: SelfTest,
    pub(crate) bytes_per_token: u64,
}

impl ModelOptions {
    pub fn files(&self) -> Result<Files> {
        let model = hub::gguf(&self.model, self.bits)?;
        let metadata = Metadata::read(&model)?;
        let adapter = self.lora.as_deref().map(Metadata::read).transpose()?;
        let from_adapter = |key| adapter.as_ref().and_then(|adapter| adapter.text(key));
        let template_source = match &self.template {
            Some(path) => fs::read_to_string(path)
                .with_context(|| path.display().to_string())?
                .trim_start_matches('\u{feff}')
                .to_owned(),
            None => from_adapter(TEMPLATE)
                .or(metadata.text(TEMPLATE))
                .context("the model has no template; pass --template")?
                .to_owned(),
        };
        let template = Template::new(
            &template_source,
            "",
            from_adapter("streamguard.categories").unwrap_or_default(),
        );
        let example = |key| {
            from_adapter(key)
                .and_then(|turns| serde_json::from_str(turns).ok())
                .map(|turns| vec![turns])
        };
        Ok(Files {
            template: Arc::new(template.with_context(|| model.display().to_string())?),
            template_source,
            self_test: match (
                example("streamguard.safe_example"),
                example("streamguard.unsafe_example"),
            ) {
                (Some(safe), Some(unsafe_)) => SelfTest { safe, unsafe_ },
                _ => SelfTest::default(),
            },
            bytes_per_token: metadata
                .bytes_per_token()
                .with_context(|| format!("{} is no language model", model.display()))?,
            lora: self.lora.clone(),
            model,
        })
    }

    /// Loads the model on the first of the devices.
    pub fn load(&self, files: &Files) -> Result<Guard> {
        Guard::load(self, files, Device::choose(&self.device)?[0])
    }

    pub(crate) fn threads(&self) -> i32 {
        threads(self.threads)
    }
}

/// By default half the cores are left to the inference server.
pub(crate) fn threads(wanted: Option<u16>) -> i32 {
    let half =
        || std::thread::available_parallelism().map_or(1, |cores| cores.get().div_ceil(2) as i32);
    wanted.map_or_else(half, i32::from)
}

const TEMPLATE: &str = "tokenizer.chat_template";
