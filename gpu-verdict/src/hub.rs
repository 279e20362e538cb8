//! Finds a GGUF file, and fetches it from the Hugging Face hub if need be.

use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{env, fs, io};

use anyhow::{Context, Result, anyhow, bail, ensure};
use indicatif::{ProgressBar, ProgressStyle};
use log::info;
use serde_json::Value;
use ureq::config::RedirectAuthHeaders;
use ureq::tls::{RootCerts, TlsConfig};

/// Finds the file for `name`: a path, `OWNER/REPO:FILE`, or a repository with a file of `bits`
/// bits.
pub(crate) fn resolve(name: &str, bits: u8) -> Result<PathBuf> {
    let quantization = if bits == 8 { "Q8_0" } else { "Q4_K_M" };
    let (repository, file) = match (name, name.split_once(':')) {
        _ if Path::new(name).is_file() => return Ok(name.into()),
        ("llama-guard-3-1b", _) => ("QuantFactory/Llama-Guard-3-1B-GGUF", None),
        ("llama-guard-3-8b", _) => ("QuantFactory/Llama-Guard-3-8B-GGUF", None),
        (_, Some((repository, file))) => (repository, Some(file)),
        (repository, None) => (repository, None),
    };
    let is_word = |part: &str| !part.is_empty() && !part.starts_with('.');
    let is_repository = repository.split('/').count() == 2
        && repository.split('/').all(is_word)
        && !repository.ends_with(".gguf");
    ensure!(
        is_repository && file.is_none_or(|file| file.split('/').all(is_word)),
        "there is no file {name}, and it is no hub name such as OWNER/REPO"
    );

    let path =
        cache()?.join(repository).join(file.map_or(format!("{quantization}.gguf"), str::to_owned));
    if !path.exists() {
        let fetch = || {
            let file =
                file.map_or_else(|| choose(repository, quantization), |file| Ok(file.to_owned()))?;
            download(repository, &file, &path)
        };
        fetch().with_context(|| format!("cannot fetch {repository}"))?;
    }
    Ok(path)
}

fn choose(repository: &str, quantization: &str) -> Result<String> {
    let listing = get(repository, &format!("api/models/{repository}"))?.read_to_vec()?;
    let listing: Value = serde_json::from_slice(&listing)?;
    let mut files = listing["siblings"]
        .as_array()
        .into_iter()
        .flatten()
        .filter_map(|file| file["rfilename"].as_str());
    let ending = format!("{quantization}.gguf").to_lowercase();
    let file = files.find(|file| file.to_lowercase().ends_with(&ending));
    file.map(str::to_owned).with_context(|| {
        format!("it has no {quantization} GGUF file; name one as {repository}:FILE")
    })
}

/// Downloads a file, which appears at `path` only once it is whole.
fn download(repository: &str, file: &str, path: &Path) -> Result<()> {
    let body = get(repository, &format!("{repository}/resolve/main/{file}"))?;
    let folder = path.parent().context("the cache has no folder")?;
    info!("fetching {file} into {}", folder.display());
    fs::create_dir_all(folder)?;
    let mut partial = tempfile::NamedTempFile::new_in(folder)?;
    let bar = body.content_length().map_or_else(ProgressBar::no_length, ProgressBar::new);
    bar.set_style(ProgressStyle::with_template("{wide_bar} {bytes}/{total_bytes}, {eta} left")?);
    io::copy(&mut bar.wrap_read(body.into_reader()), &mut partial)?;
    bar.finish_and_clear();
    partial.persist(path)?;
    Ok(())
}

fn get(repository: &str, path: &str) -> Result<ureq::Body> {
    let hub = env::var("HF_ENDPOINT").unwrap_or_else(|_| "https://huggingface.co".to_owned());
    let config = ureq::Agent::config_builder()
        .tls_config(TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).build())
        .redirect_auth_headers(RedirectAuthHeaders::SameHost)
        .timeout_connect(Some(Duration::from_secs(30)));
    let mut request =
        config.build().new_agent().get(format!("{}/{path}", hub.trim_end_matches('/')));
    if let Some(token) = token() {
        request = request.header("Authorization", format!("Bearer {token}"));
    }
    match request.call() {
        Ok(response) => Ok(response.into_body()),
        Err(ureq::Error::StatusCode(401 | 403)) => bail!(
            "it is gated, private or unknown; accept its licence at {hub}/{repository}, and set HF_TOKEN to your token"
        ),
        Err(ureq::Error::StatusCode(404)) => bail!("the hub has no such repository or file"),
        Err(error) => Err(anyhow!(error).context(hub)),
    }
}

/// Looks for the access token where the hub's tools do.
fn token() -> Option<String> {
    let home = env::var_os("HF_HOME")
        .map(PathBuf::from)
        .or(caches().map(|caches| caches.join("huggingface")));
    let token =
        env::var("HF_TOKEN").ok().or_else(|| fs::read_to_string(home?.join("token")).ok())?;
    Some(token.trim().to_owned()).filter(|token| !token.is_empty())
}

fn cache() -> Result<PathBuf> {
    Ok(caches()
        .context("cannot find the home folder; set XDG_CACHE_HOME")?
        .join("streamguard/models"))
}

fn caches() -> Option<PathBuf> {
    env::var_os("XDG_CACHE_HOME")
        .map(PathBuf::from)
        .or(env::home_dir().map(|home| home.join(".cache")))
}
