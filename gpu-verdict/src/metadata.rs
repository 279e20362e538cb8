//! What a GGUF file says of itself. Reading it loads no weights.

use std::path::Path;

use anyhow::{Context, Result};
use llama_cpp_2::gguf::GgufContext;
use llama_cpp_sys_2::{GGUF_TYPE_STRING, GGUF_TYPE_UINT32, gguf_type};

pub(crate) struct Metadata(GgufContext);

impl Metadata {
    pub(crate) fn read(path: &Path) -> Result<Self> {
        crate::device::backend()?;
        GgufContext::from_file(path)
            .map(Self)
            .with_context(|| format!("{} is not a whole GGUF file", path.display()))
    }

    pub(crate) fn text(&self, key: &str) -> Option<&str> {
        self.0.val_str(self.find(key, GGUF_TYPE_STRING)?)
    }

    /// Returns the bytes that the key and value caches take for one token, at 16 bits.
    pub(crate) fn bytes_per_token(&self) -> Option<u64> {
        let architecture = self.text("general.architecture")?;
        let number = |key| {
            Some(u64::from(
                self.0.val_u32(self.find(&format!("{architecture}.{key}"), GGUF_TYPE_UINT32)?),
            ))
        };
        let heads = number("attention.head_count")?;
        let width =
            number("attention.key_length").or(number("embedding_length")?.checked_div(heads))?;
        Some(
            4 * number("block_count")? * number("attention.head_count_kv").unwrap_or(heads) * width,
        )
    }

    /// llama.cpp aborts the process if a key is read as the wrong type.
    fn find(&self, key: &str, kind: gguf_type) -> Option<i64> {
        Some(self.0.find_key(key)).filter(|&index| index >= 0 && self.0.kv_type(index) == kind)
    }
}
