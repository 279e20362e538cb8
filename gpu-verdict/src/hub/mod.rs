//! Finds a model's files, and fetches them from the Hugging Face hub if need be.

mod client;

use std::path::{Path, PathBuf};
use std::{env, fs};

use anyhow::{Context, Result, bail, ensure};

use self::client::{Client, Listing};

/// A model as the user has named it: `OWNER/REPO`, with `@REVISION` and `:FILE` in either order.
#[derive(Debug, PartialEq)]
struct Name<'a> {
    repository: &'a str,
    revision: Option<&'a str>,
    file: Option<&'a str>,
}

/// Finds a GGUF file. A repository that is named without one must have one of `bits` bits.
pub(crate) fn gguf(name: &str, bits: u8) -> Result<PathBuf> {
    if Path::new(name).is_file() {
        return Ok(name.into());
    }
    ensure!(!Path::new(name).is_dir(), "{name} is a folder, and a GGUF file is needed");
    let name = Name::parse(name)?;
    let path = name.gguf_path(bits)?;
    if !path.exists() {
        name.fetch(|client, listing| {
            let file = name.file.or_else(|| quantized(listing, bits)).with_context(|| {
                format!("it has no {} GGUF file; name one as REPO:FILE", quantization(bits))
            })?;
            client.download(listing, file, &path)
        })?;
    }
    Ok(path)
}

/// Finds an encoder, which is a folder in the hub's own format or, failing that, a GGUF file.
pub(crate) fn encoder(name: &str) -> Result<PathBuf> {
    if Path::new(name).exists() {
        return Ok(name.into());
    }
    let parsed = Name::parse(name)?;
    let folder = parsed.folder()?;
    if parsed.file.is_none() && !parsed.gguf_path(8)?.exists() && !folder.join(CONFIG).exists() {
        parsed.fetch(|client, listing| {
            match listing.has(WEIGHTS) {
                true => ensure!(listing.has(CONFIG), "it has no {CONFIG}"),
                false if quantized(listing, 8).is_some() => return Ok(()),
                false => bail!("it has no {WEIGHTS}; weights in other formats are not read"),
            }
            // All come from one commit, even if an earlier try has left some.
            let mut files = ENCODER_FILES.iter().filter(|file| listing.has(file));
            files.try_for_each(|file| client.download(listing, file, &folder.join(file)))
        })?;
    }
    if parsed.file.is_none() && folder.join(CONFIG).exists() { Ok(folder) } else { gguf(name, 8) }
}

impl<'a> Name<'a> {
    fn parse(name: &'a str) -> Result<Self> {
        let after =
            |mark| name.split_once(mark).and_then(|(_, rest)| rest.split(['@', ':']).next());
        let repository = name.split(['@', ':']).next().unwrap_or_default();
        let alias = ALIASES.iter().find(|(alias, _)| alias.eq_ignore_ascii_case(repository));
        let repository = alias.map_or(repository, |(_, repository)| repository);
        let parsed = Self { repository, revision: after('@'), file: after(':') };
        // Each part goes into a URL and a path.
        let is_plain = |path: &str| {
            let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.+/".contains(&byte);
            path.bytes().all(is_allowed)
                && path.split('/').all(|word| !word.is_empty() && !word.starts_with('.'))
        };
        ensure!(
            repository.split('/').count() == 2
                && !repository.ends_with(".gguf")
                && name.matches(['@', ':']).count()
                    == parsed.revision.iter().chain(&parsed.file).count()
                && [Some(repository), parsed.revision, parsed.file]
                    .into_iter()
                    .flatten()
                    .all(is_plain),
            "there is no file {name}, and it is no hub name such as OWNER/REPO or OWNER/REPO@REVISION"
        );
        Ok(parsed)
    }

    fn fetch(&self, work: impl FnOnce(&Client, &Listing) -> Result<()>) -> Result<()> {
        let client = Client::new(self.repository);
        let result = client.list(self.revision).and_then(|listing| work(&client, &listing));
        result.with_context(|| format!("cannot fetch {}", self.repository))
    }

    fn folder(&self) -> Result<PathBuf> {
        let caches = caches().context("cannot find the home folder; set XDG_CACHE_HOME")?;
        let revision = self.revision.map(|revision| format!("@{}", escape(revision)));
        let name = format!("{}{}", self.repository, revision.unwrap_or_default());
        Ok(caches.join("streamguard/models").join(name))
    }

    fn gguf_path(&self, bits: u8) -> Result<PathBuf> {
        let default = format!("{}.gguf", quantization(bits));
        Ok(self.folder()?.join(self.file.unwrap_or(&default)))
    }
}

fn quantized(listing: &Listing, bits: u8) -> Option<&str> {
    let ending = format!("{}.gguf", quantization(bits)).to_lowercase();
    listing.files().find(|file| file.to_lowercase().ends_with(&ending))
}

fn quantization(bits: u8) -> &'static str {
    if bits == 8 { "Q8_0" } else { "Q4_K_M" }
}

/// A revision such as `refs/pr/1` is one segment of a path.
fn escape(revision: &str) -> String {
    revision.replace('/', "%2F")
}

/// Looks for the access token where the hub's tools do.
fn token() -> Option<String> {
    let variable = |name| env::var_os(name).map(PathBuf::from);
    let home = variable("HF_HOME").or(caches().map(|caches| caches.join("huggingface")));
    let file = variable("HF_TOKEN_PATH").or(home.map(|home| home.join("token")));
    let tokens = [env::var("HF_TOKEN").ok(), file.and_then(|file| fs::read_to_string(file).ok())];
    tokens.iter().flatten().map(|token| token.trim().to_owned()).find(|token| !token.is_empty())
}

fn caches() -> Option<PathBuf> {
    env::var_os("XDG_CACHE_HOME")
        .map(PathBuf::from)
        .or(env::home_dir().map(|home| home.join(".cache")))
}

const ALIASES: [(&str, &str); 3] = [
    ("llama-guard-3-1b", "QuantFactory/Llama-Guard-3-1B-GGUF"),
    ("llama-guard-3-8b", "QuantFactory/Llama-Guard-3-8B-GGUF"),
    ("qwen3guard-0.6b", "QuantFactory/Qwen3Guard-Gen-0.6B-GGUF"),
];
const CONFIG: &str = "config.json";
const WEIGHTS: &str = "model.safetensors";
/// The configuration comes last, so a folder that has it is complete.
const ENCODER_FILES: [&str; 6] = [
    WEIGHTS,
    "tokenizer.json",
    "tokenizer_config.json",
    "vocab.txt",
    "1_Pooling/config.json",
    CONFIG,
];

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_has_a_revision_and_a_file_in_either_order() {
        let whole = Name { repository: "a/b", revision: Some("refs/pr/1"), file: Some("q/m.gguf") };
        for name in ["a/b@refs/pr/1:q/m.gguf", "a/b:q/m.gguf@refs/pr/1"] {
            assert_eq!(Name::parse(name).unwrap(), whole);
        }
        assert_eq!(Name::parse("llama-guard-3-1b@v2").unwrap().revision, Some("v2"));
        for name in ["a", "a/b@", "a/b@../c", "a/b:/etc/c", "a/b@c@d", "a/b?c", "../b", "a/b.gguf"]
        {
            assert!(Name::parse(name).is_err(), "{name}");
        }
    }
}
