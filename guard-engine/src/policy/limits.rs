//! How many bytes an exchange may have, by its route, and how much time.

use std::time::Duration;

use super::CheckConfig;
use super::SpannedError;
use super::file::{LimitsTable, PolicyFile};
use super::values::Size;
use super::verdict::VerdictTable;
use crate::wildcard::matches_wildcards;

#[derive(Clone, Copy)]
pub(crate) struct Limits {
    pub(crate) request: u64,
    pub(crate) reply: u64,
    pub(crate) event: usize,
    /// The most text that one match, window, sentence, tool call or JSON reply may hold back.
    pub(crate) held_text: usize,
    /// This limit is for all sessions together.
    pub(crate) memory: usize,
    /// The request's body goes to the server as it comes, and is not read.
    pub(crate) is_upload: bool,
}

#[derive(Clone)]
pub(crate) struct Timeouts {
    /// How long text may wait with nothing leaving.
    pub(crate) hold: Duration,
    pub(crate) keep_alive: Duration,
    pub(crate) client_idle: Duration,
    pub(crate) server_idle: Option<Duration>,
    /// How long the sidecar may take to find the entities in a few windows.
    pub(crate) entities: Duration,
}

/// Path patterns with their limits. The first that fits wins.
#[derive(Clone)]
pub(super) struct Routes(Vec<(String, Limits)>);

impl Limits {
    pub(super) fn new(table: &LimitsTable) -> Self {
        let in_memory = |size: Size| usize::try_from(size.0).unwrap_or(usize::MAX);
        Self {
            request: table.request_bytes.0,
            reply: table.response_bytes.0,
            event: in_memory(table.event_bytes),
            held_text: in_memory(table.unit_bytes),
            memory: in_memory(table.memory_bytes),
            is_upload: false,
        }
    }
}

impl Timeouts {
    pub(super) fn new(file: &PolicyFile) -> Result<Self, SpannedError> {
        let table = &file.limits;
        let usual = VerdictTable::default();
        let verdict = file.verdict.as_ref().map_or(&usual, toml::Spanned::get_ref);
        Ok(Self {
            entities: CheckConfig::new(&verdict.for_flows())?.timeout,
            hold: Duration::from_millis(table.hold_ms.0),
            keep_alive: Duration::from_millis(table.keep_alive_ms.0),
            client_idle: Duration::from_millis(table.client_idle_ms.0),
            server_idle: table.server_idle_ms.map(|time| Duration::from_millis(time.0)),
        })
    }
}

impl Routes {
    pub(super) fn new(table: &LimitsTable) -> Result<Self, SpannedError> {
        let general = Limits::new(table);
        // Ollama's administration: model files going up, and hours of progress lines coming down.
        let built_in = Self(vec![
            ("/api/blobs/*".to_owned(), Limits { request: 1 << 40, is_upload: true, ..general }),
            ("/api/pull".to_owned(), Limits { reply: 16 << 30, ..general }),
            ("/api/push".to_owned(), Limits { reply: 16 << 30, ..general }),
            ("/api/create".to_owned(), Limits { reply: 16 << 30, ..general }),
        ]);
        let mut routes = Vec::new();
        for route in &table.route {
            let path = route.path.get_ref().trim();
            if !path.starts_with(['/', '*']) {
                return Err(SpannedError::new(route.path.span(), "a path starts with / or *"));
            }
            let base = built_in.find(path).unwrap_or(general);
            let limits = Limits {
                request: route.request_bytes.map_or(base.request, |size| size.0),
                reply: route.response_bytes.map_or(base.reply, |size| size.0),
                is_upload: route.upload.unwrap_or(base.is_upload),
                ..base
            };
            routes.push((path.trim_end_matches('/').to_owned(), limits));
        }
        routes.extend(built_in.0);
        Ok(Self(routes))
    }

    /// `path` is decoded and resolved.
    pub(super) fn find(&self, path: &str) -> Option<Limits> {
        let fits =
            |(pattern, _): &&(String, _)| matches_wildcards(pattern.as_bytes(), path.as_bytes());
        self.0.iter().find(fits).map(|(_, limits)| *limits)
    }
}
