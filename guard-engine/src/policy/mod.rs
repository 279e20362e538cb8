//! The operator's policy, checked and compiled.

mod audience;
mod callers;
mod explain;
mod file;
mod flows;
mod http2;
mod limits;
mod lists;
mod pods;
mod profile;
mod pseudonyms;
mod rules;
mod scope;
mod service;
mod token;
mod tools;
mod values;
mod verdict;
mod warnings;

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::io;
use std::ops::Range;
use std::sync::Arc;

use sha2::{Digest, Sha256};

pub(crate) use self::audience::senders;
pub(crate) use self::callers::QuarantineConfig;
use self::callers::Revoked;
pub use self::explain::{Question, UnknownScope};
pub(crate) use self::file::Contract;
use self::file::{ClientEnding, PolicyFile, ScopeTable, TokenIds, UnknownStreams};
pub(crate) use self::flows::FlowConfig;
use self::http2::Http2Config;
pub(crate) use self::http2::is_grpc_path;
pub(crate) use self::limits::Limits;
use self::limits::{Routes, Timeouts};
pub use self::pods::PodSelector;
pub(crate) use self::profile::{CheckConfig, Profile};
use self::scope::Selector;
pub use self::service::{
    AuditSettings, Place, Protected, ProtectedPods, Service, Syslog, TlsFiles,
};
pub(crate) use self::tools::{Exemption, Tools};
pub use self::verdict::{Protocol, Remote, Scorer, Topic, Verdict, VerdictSettings};
use crate::caller::Caller;
use crate::detect::{Redactor, Syntax};
use crate::text;

/// What to protect, what to look for, and how much to allow.
#[derive(Clone)]
pub struct Policy {
    revision: String,
    monitors: bool,
    service: Service,
    pub(crate) limits: Limits,
    pub(crate) timeouts: Timeouts,
    pub(crate) http2: Http2Config,
    routes: Routes,
    pub(crate) base: Arc<Profile>,
    /// The first that fits wins.
    scopes: Vec<(Selector, Arc<Profile>)>,
    revoked: Revoked,
    pub(crate) quarantine: QuarantineConfig,
    verdict: Option<VerdictSettings>,
    /// A client learns of an abort by a reset.
    pub(crate) resets_clients: bool,
    pub(crate) pseudonym_key: Option<[u8; 32]>,
    unknown_streams: UnknownStreams,
    token_ids: TokenIds,
    warnings: BTreeSet<String>,
}

/// What is wrong with a policy file, and where.
#[derive(Debug, thiserror::Error)]
#[error("line {line}: {message}\n    {source_line}")]
pub struct PolicyError {
    line: usize,
    source_line: String,
    message: String,
}

/// An error before its line has been looked up.
struct SpannedError {
    span: Range<usize>,
    message: String,
}

type ReadFile<'a> = &'a dyn Fn(&str) -> io::Result<Vec<u8>>;

impl Policy {
    /// Reads a policy in TOML. `read` is given each path that the policy names.
    pub fn parse(
        source: &str,
        read: impl Fn(&str) -> io::Result<Vec<u8>>,
    ) -> Result<Self, PolicyError> {
        Self::compile(source, &read).map_err(|error| error.locate(source))
    }

    /// What it says about the daemon itself.
    pub fn service(&self) -> &Service {
        &self.service
    }

    /// The start of a hash of its text and of the files that it names.
    pub fn revision(&self) -> &str {
        &self.revision
    }

    /// Whether it only records what would happen, in every scope.
    pub fn monitors(&self) -> bool {
        self.monitors
    }

    /// The `[verdict]` table.
    pub fn verdict(&self) -> Option<&VerdictSettings> {
        self.verdict.as_ref()
    }

    /// The names of the slow checks that it asks for, in any scope.
    pub fn checks(&self) -> impl Iterator<Item = &str> {
        self.profiles().flat_map(|profile| &profile.checks).map(|check| check.name.as_str())
    }

    /// Whether some requests are refused while the guard model or the sidecar is away.
    pub fn requires_verdict(&self) -> bool {
        self.profiles().any(|profile| profile.requires_verdict())
    }

    /// What is valid in it or its flows, and was most likely not meant.
    pub fn warnings(&self) -> BTreeSet<String> {
        let all = self.profiles().filter_map(|profile| profile.flows.as_ref());
        let in_flows = all.flat_map(|config| config.flows.warnings(config.verifier.is_some()));
        in_flows.chain(self.warnings.iter().cloned()).collect()
    }

    /// Whether a rule needs a model to find names or addresses, in any scope.
    pub fn seeks_entities(&self) -> bool {
        self.profiles().any(|profile| profile.seeks_entities())
    }

    /// Masks one text by the top level's rules for replies. It knows no names or addresses; for
    /// those, get the redactor from an `EntitySearch`.
    pub fn redactor(&self) -> Redactor {
        Redactor::new(self.base.replies.clone(), Syntax::Plain, self.limits.held_text)
    }

    /// `path` is decoded.
    pub(crate) fn limits_for(&self, path: &str) -> Limits {
        let Some(of_route) = self.routes.find(&scope::resolved(path)) else { return self.limits };
        // The server may resolve it otherwise, so the tighter of the two apply.
        let request = of_route.request.min(self.limits.request);
        let reply = of_route.reply.min(self.limits.reply);
        if path.contains("..") { Limits { request, reply, ..self.limits } } else { of_route }
    }

    pub(crate) fn profile(
        &self,
        caller: &Caller,
        route: &str,
        model: Option<&str>,
    ) -> Arc<Profile> {
        let scope = self
            .scopes
            .iter()
            .find(|(scope, _)| scope.fits(caller, route, model.unwrap_or_default()));
        scope.map_or(&self.base, |(_, profile)| profile).clone()
    }

    /// The headers that may carry a session's token, in any scope.
    pub(crate) fn token_headers(&self) -> impl Iterator<Item = &str> {
        self.profiles()
            .filter_map(|profile| Some(profile.flows.as_ref()?.verifier.as_ref()?.header.as_str()))
    }

    /// Whether any scope reads more of a request than its switches.
    pub(crate) fn reads_requests(&self) -> bool {
        let reads = |profile: &Arc<Profile>| {
            let has_rules = !profile.requests.is_empty() || profile.keeps_values();
            has_rules || profile.needs_release_stage() || profile.flows.is_some()
        };
        self.profiles().any(reads)
    }

    /// Whether any scope looks for a request's own values in that request.
    pub(crate) fn builds_detectors(&self) -> bool {
        self.profiles().any(|profile| profile.builds_detectors)
    }

    pub(crate) fn has_model_scopes(&self) -> bool {
        self.scopes.iter().any(|(selector, _)| selector.names_models())
    }

    pub(crate) fn has_revoked(&self, caller: &Caller) -> bool {
        self.revoked.includes(caller)
    }

    /// With nothing in any scope that could withhold text, there is nothing that inspection could
    /// miss.
    pub(crate) fn withholds_replies(&self) -> bool {
        self.profiles().any(|profile| profile.withholds_replies())
    }

    pub(crate) fn refuses_unknown_streams(&self) -> bool {
        self.unknown_streams == UnknownStreams::Refuse
    }

    pub(crate) fn refuses_token_ids(&self) -> bool {
        self.token_ids == TokenIds::Refuse
    }

    fn profiles(&self) -> impl Iterator<Item = &Arc<Profile>> {
        [&self.base].into_iter().chain(self.scopes.iter().map(|(_, profile)| profile))
    }

    fn compile(source: &str, read: ReadFile<'_>) -> Result<Self, SpannedError> {
        let file: PolicyFile =
            toml::from_str(source).map_err(|error| SpannedError::in_toml(&error, source))?;
        let hash = RefCell::new(Sha256::new_with_prefix(source));
        let read_unhashed = read;
        let read = &|path: &str| read(path).inspect(|bytes| hash.borrow_mut().update(bytes));
        let base = Arc::new(Profile::new(&file, &ScopeTable::default(), None, read)?);
        let mut scopes = Vec::new();
        for (scope, number) in file.scope.iter().zip(1..) {
            let mut profile = Profile::new(&file, scope.get_ref(), Some(&base), read)?;
            profile.name.get_or_insert_with(|| format!("scope-{number}"));
            scopes.push((Selector::new(scope)?, Arc::new(profile)));
        }
        let verdict =
            file.verdict.as_ref().map(|table| VerdictSettings::new(table, read)).transpose()?;
        let mut policy = Self {
            verdict,
            service: Service::new(&file, read)?,
            quarantine: QuarantineConfig::new(file.quarantine.as_ref())?,
            revision: hex::encode(&hash.take().finalize()[..6]),
            monitors: file.monitors(),
            limits: Limits::new(&file.limits),
            timeouts: Timeouts::new(&file)?,
            http2: Http2Config::new(&file)?,
            routes: Routes::new(&file.limits)?,
            base,
            scopes,
            revoked: Revoked::new(&file.callers)?,
            resets_clients: file.abort.client == ClientEnding::Reset,
            pseudonym_key: pseudonyms::key(&file.pseudonyms, read)?,
            unknown_streams: file.unknown_streams,
            token_ids: file.token_ids,
            warnings: BTreeSet::new(),
        };
        policy.warnings = warnings::find(&policy, &file, read_unhashed);
        Ok(policy)
    }
}

impl SpannedError {
    fn new(span: Range<usize>, message: impl ToString) -> Self {
        Self { span, message: message.to_string() }
    }

    fn in_toml(error: &toml::de::Error, source: &str) -> Self {
        let span = error.span().unwrap_or(0..0);
        let line = source.lines().nth(line_of(span.start, source)).unwrap_or_default();
        let hint = match line.contains(['\u{a0}', '‘', '’', '“', '”']) {
            true => "; the line has a no-break space or a curly quote",
            false => "",
        };
        Self::new(span, format_args!("{}{hint}", error.message()))
    }

    fn locate(self, source: &str) -> PolicyError {
        let line = line_of(self.span.start, source);
        let text = source.lines().nth(line).unwrap_or_default().trim();
        // A line of literals is a line of secrets, and this message ends up in logs.
        let is_secret = ["literal", "message", "key_sha", "_keys"]
            .iter()
            .any(|word| text.to_lowercase().contains(word));
        let is_bare =
            |key: &str| key.chars().all(|c| c.is_alphanumeric() || " \t_-.[]".contains(c));
        let source_line = match text.split_once('=') {
            Some((key, _)) if is_bare(key) && is_secret => format!("{key}= …"),
            Some((key, _)) if is_bare(key) => text.chars().take(200).collect(),
            None if text.starts_with('[') && is_bare(text) => text.chars().take(200).collect(),
            _ => "…".to_owned(),
        };
        PolicyError { line: line + 1, source_line, message: self.message }
    }
}

/// Lines are counted from 0.
fn line_of(offset: usize, source: &str) -> usize {
    source.bytes().take(offset).filter(|&byte| byte == b'\n').count()
}

/// Reads a text file that the policy names.
fn read_text(path: &toml::Spanned<String>, read: ReadFile<'_>) -> Result<String, SpannedError> {
    let fail = |cause: &dyn std::fmt::Display| {
        SpannedError::new(path.span(), format_args!("cannot read {}: {cause}", path.get_ref()))
    };
    text::decode(&read(path.get_ref()).map_err(|error| fail(&error))?).map_err(|error| fail(&error))
}
