//! Speaks the hub's HTTP API.

use std::io::{self, Read, Write};
use std::path::Path;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use anyhow::{Context, Result, bail, ensure};
use bytesize::ByteSize;
use indicatif::{ProgressBar, ProgressStyle};
use log::{info, warn};
use ring::digest;
use serde::Deserialize;
use ureq::http::Response;
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body};
use url::Url;

use super::{escape, token};

pub(super) struct Client {
    agent: Agent,
    hub: String,
    repository: String,
    /// A server that sends nothing for this long is given up.
    patience: Duration,
}

#[derive(Deserialize)]
pub(super) struct Listing {
    /// Files are fetched from this commit, so that they belong together.
    #[serde(default, rename = "sha")]
    commit: String,
    #[serde(default)]
    siblings: Vec<Sibling>,
}

#[derive(Deserialize)]
struct Sibling {
    rfilename: String,
}

impl Listing {
    pub(super) fn files(&self) -> impl Iterator<Item = &str> {
        self.siblings.iter().map(|sibling| sibling.rfilename.as_str())
    }

    pub(super) fn has(&self, file: &str) -> bool {
        self.files().any(|listed| listed == file)
    }
}

impl Client {
    pub(super) fn new(repository: &str) -> Self {
        let hub = env::var("HF_ENDPOINT").unwrap_or_else(|_| "https://huggingface.co".to_owned());
        let seconds = env::var("HF_HUB_DOWNLOAD_TIMEOUT").ok().and_then(|text| text.parse().ok());
        let patience = Duration::from_secs(seconds.unwrap_or(30_u32).into());
        let tls = TlsConfig::builder()
            .root_certs(RootCerts::PlatformVerifier)
            .unversioned_rustls_crypto_provider(guard_verdict::tls_provider());
        let config = Agent::config_builder()
            .tls_config(tls.build())
            .max_redirects(0)
            .http_status_as_error(false)
            .timeout_connect(Some(patience))
            .timeout_recv_response(Some(patience));
        let hub = hub.trim_end_matches('/').to_owned();
        Self { agent: config.build().new_agent(), hub, repository: repository.into(), patience }
    }

    pub(super) fn list(&self, revision: Option<&str>) -> Result<Listing> {
        let revision = revision.map(escape);
        let suffix = revision.as_ref().map(|revision| format!("/revision/{revision}"));
        let path = format!("api/models/{}{}", self.repository, suffix.unwrap_or_default());
        let mut json = Vec::new();
        self.receive(self.get(&path)?.0, |bytes| json.write_all(bytes))?;
        let mut listing: Listing =
            serde_json::from_slice(&json).context("the hub's list of files is not valid")?;
        if listing.commit.is_empty() {
            listing.commit = revision.unwrap_or_else(|| "main".to_owned());
        }
        Ok(listing)
    }

    /// Downloads a file, which appears at `path` only once it is whole and has the hub's hash.
    pub(super) fn download(&self, listing: &Listing, file: &str, path: &Path) -> Result<()> {
        let (body, hash) =
            self.get(&format!("{}/resolve/{}/{file}", self.repository, listing.commit))?;
        let folder = path.parent().context("the cache has no folder")?;
        info!("fetching {file} at revision {} into {}", listing.commit, folder.display());
        fs::create_dir_all(folder).with_context(|| folder.display().to_string())?;
        let mut partial = tempfile::NamedTempFile::new_in(folder)?;
        let mut progress = Progress::new(file, body.content_length())?;
        let write = |bytes: &[u8]| {
            progress.advance(bytes.len());
            partial.write_all(bytes)
        };
        self.receive(body, write).with_context(|| format!("{file} did not arrive whole"))?;
        progress.bar.finish_and_clear();
        match hash {
            Some(hash) => verify(partial.path(), &hash).with_context(|| file.to_owned())?,
            None => warn!("{file} cannot be verified, since the hub gives no hash for it"),
        }
        partial.as_file().sync_all()?;
        partial.persist(path)?;
        Ok(())
    }

    /// Returns a body, and the hash that the hub has given for it. Redirects are followed here,
    /// since that hash is in the hub's own reply, and the token must not go to its file servers.
    fn get(&self, path: &str) -> Result<(Body, Option<String>)> {
        let Self { hub, repository, .. } = self;
        let mut url = Url::parse(&format!("{hub}/{path}")).context("HF_ENDPOINT is no URL")?;
        let origin = url.origin();
        let mut hash = None;
        for _ in 0..MAX_REDIRECTS {
            let is_hub = url.origin() == origin;
            let mut request = self.agent.get(url.as_str());
            if let Some(token) = token().filter(|_| is_hub) {
                request = request.header("Authorization", format!("Bearer {token}"));
            }
            let response = request.call().with_context(|| url.origin().ascii_serialization())?;
            if is_hub {
                hash = hash.or_else(|| hash_of(&response));
            }
            match response.status().as_u16() {
                200 => return Ok((response.into_body(), hash)),
                300..=399 => {
                    let location = header(&response, "location");
                    url = url.join(location.context("a redirect leads nowhere")?)?;
                }
                401 | 403 => bail!(
                    "it is gated, private or unknown; accept its licence at {hub}/{repository}, and set HF_TOKEN to your token"
                ),
                404 => bail!("the hub has no such repository, revision or file"),
                _ => bail!("the hub answered {}", response.status()),
            }
        }
        bail!("the hub redirects more than {MAX_REDIRECTS} times")
    }

    /// A thread reads the body, since ureq can limit only the time that all of it takes.
    fn receive(&self, body: Body, mut take: impl FnMut(&[u8]) -> io::Result<()>) -> Result<()> {
        let (sender, chunks) = mpsc::sync_channel(16);
        thread::spawn(move || {
            let mut reader = body.into_reader();
            let mut buffer = vec![0; 1 << 16];
            while sender
                .send(reader.read(&mut buffer).map(|count| buffer[..count].to_vec()))
                .is_ok()
            {}
        });
        loop {
            match chunks.recv_timeout(self.patience) {
                Ok(Ok(chunk)) if chunk.is_empty() => return Ok(()),
                Ok(chunk) => take(&chunk?)?,
                Err(RecvTimeoutError::Timeout) => {
                    bail!("it timed out: the hub sent nothing for {} s", self.patience.as_secs())
                }
                Err(error) => return Err(error.into()),
            }
        }
    }
}

/// A bar on a terminal, and a line now and then in a service's log.
struct Progress<'a> {
    file: &'a str,
    bar: ProgressBar,
    logged_at: Instant,
}

impl<'a> Progress<'a> {
    fn new(file: &'a str, size: Option<u64>) -> Result<Self> {
        let bar = size.map_or_else(ProgressBar::no_length, ProgressBar::new);
        bar.set_style(ProgressStyle::with_template(
            "{wide_bar} {bytes}/{total_bytes}, {eta} left",
        )?);
        Ok(Self { file, bar, logged_at: Instant::now() })
    }

    fn advance(&mut self, bytes: usize) {
        self.bar.inc(bytes as u64);
        if self.bar.is_hidden() && self.logged_at.elapsed() > Duration::from_secs(5) {
            self.logged_at = Instant::now();
            let total = self.bar.length().map(|size| format!(" of {}", ByteSize(size)));
            info!("{}: {}{}", self.file, ByteSize(self.bar.position()), total.unwrap_or_default());
        }
    }
}

fn header<'a>(response: &'a Response<Body>, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

fn hash_of(response: &Response<Body>) -> Option<String> {
    let etag = || header(response, "etag").filter(|_| response.status() == 200);
    let tag = header(response, "x-linked-etag").or_else(etag)?;
    let tag = tag.trim_start_matches("W/").trim_matches('"');
    let is_hash = matches!(tag.len(), 40 | 64) && tag.bytes().all(|byte| byte.is_ascii_hexdigit());
    is_hash.then(|| tag.to_lowercase())
}

/// A large file's hash is its SHA-256, and a small one's is git's id for it.
fn verify(path: &Path, expected: &str) -> Result<()> {
    let mut file = fs::File::open(path)?;
    let mut hasher = digest::Context::new(&digest::SHA256);
    if expected.len() == 40 {
        hasher = digest::Context::new(&digest::SHA1_FOR_LEGACY_USE_ONLY);
        hasher.update(format!("blob {}\0", file.metadata()?.len()).as_bytes());
    }
    let mut buffer = vec![0; 1 << 20];
    while let count @ 1.. = file.read(&mut buffer)? {
        hasher.update(&buffer[..count]);
    }
    let actual = hex::encode(hasher.finish());
    ensure!(actual == expected, "it is damaged: its hash is {actual}, and the hub's is {expected}");
    Ok(())
}

const MAX_REDIRECTS: usize = 10;
