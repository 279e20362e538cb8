//! What the policy says about HTTP/2 connections and gRPC methods.

use super::SpannedError;
use super::file::PolicyFile;
use super::values::parse_each;
use crate::wildcard::matches_wildcards;

#[derive(Clone)]
pub(crate) struct Http2Config {
    /// How many streams one connection may have open, and how many requests one gRPC stream.
    pub(crate) streams: usize,
    pub(crate) resets_per_second: u64,
    /// These patterns are paths, such as `/acme.Admin/*`.
    passed_methods: Vec<String>,
}

impl Http2Config {
    pub(super) fn new(file: &PolicyFile) -> Result<Self, SpannedError> {
        let expected = r#"expected a method such as "acme.Admin/Reload" or "acme.Admin/*", or "*""#;
        let passed_methods = parse_each(&file.grpc.pass, expected, |method| {
            let path = format!("/{}", method.trim_start_matches('/'));
            (path == "/*" || is_method(&path.replace('*', "x"))).then_some(path)
        })?;
        Ok(Self {
            streams: file.limits.streams.0 as usize,
            resets_per_second: file.limits.resets_per_second.0,
            passed_methods,
        })
    }

    /// Whether the operator lets the gRPC method at this path pass unread.
    pub(crate) fn passes(&self, path: &str) -> bool {
        let fits = |pattern: &String| {
            // A wildcard for the service would otherwise fit routes such as `/v1/completions`.
            let names_service =
                pattern.rsplit_once('/').is_some_and(|it| !it.0.is_empty() && !it.0.contains('*'));
            (names_service || is_grpc_path(path))
                && matches_wildcards(pattern.as_bytes(), path.as_bytes())
        };
        is_method(path) && self.passed_methods.iter().any(fits)
    }
}

/// Whether it reads like `/package.Service/Method`, as no HTTP route of a server does.
pub(crate) fn is_grpc_path(path: &str) -> bool {
    let is_capital = |name: &str| name.starts_with(|first: char| first.is_ascii_uppercase());
    let names = path.rsplit_once('/').filter(|_| is_method(path));
    names.is_some_and(|(service, method)| service.contains('.') && is_capital(method))
}

/// Whether it is `/SERVICE/METHOD`, with nothing that a server might resolve to another method.
fn is_method(path: &str) -> bool {
    let is_word = |word: &str| {
        !word.is_empty() && word.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
    };
    let names = path.strip_prefix('/').and_then(|names| names.split_once('/'));
    names.is_some_and(|(service, method)| service.split('.').all(is_word) && is_word(method))
}
