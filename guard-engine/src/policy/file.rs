//! The policy file, as it is written.

use std::collections::BTreeMap;

use serde::Deserialize;
use toml::Spanned;

use super::flows::FlowsTable;
use super::service::{AuditTable, MetricsTable, ProtectTable, WhenDown};
use super::values::{Between, List, Milliseconds, Size};
use super::verdict::VerdictTable;
use crate::detect::{Action, Landing};
use crate::dialect::Role;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct PolicyFile {
    pub(super) mode: Mode,
    pub(super) when_down: WhenDown,
    pub(super) gate: Option<bool>,
    pub(super) xdp: Option<bool>,
    pub(super) shortcut: Option<bool>,
    pub(super) defaults: Option<bool>,
    pub(super) disable: Option<Spanned<List<String>>>,
    pub(super) unknown_streams: UnknownStreams,
    pub(super) token_ids: TokenIds,
    pub(super) grpc: GrpcTable,
    pub(super) abort: AbortTable,
    pub(super) pseudonyms: PseudonymsTable,
    pub(super) protect: Vec<Spanned<ProtectTable>>,
    pub(super) audit: AuditTable,
    pub(super) metrics: MetricsTable,
    pub(super) limits: LimitsTable,
    pub(super) rule: Vec<Spanned<RuleTable>>,
    pub(super) release: ReleaseTable,
    pub(super) tools: Option<ToolsTable>,
    pub(super) urls: Option<Spanned<UrlsTable>>,
    pub(super) check: Vec<CheckTable>,
    pub(super) verdict: Option<Spanned<VerdictTable>>,
    pub(super) flows: Option<FlowsTable>,
    pub(super) callers: CallersTable,
    pub(super) quarantine: Option<QuarantineTable>,
    pub(super) scope: Vec<Spanned<ScopeTable>>,
}

impl PolicyFile {
    /// Whether nothing is enforced in any scope, so that all bytes can pass untouched.
    pub(super) fn monitors(&self) -> bool {
        let mut modes = self.scope.iter().filter_map(|scope| scope.get_ref().mode);
        self.mode == Mode::Monitor && modes.all(|mode| mode == Mode::Monitor)
    }
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct ScopeTable {
    pub(super) name: Option<String>,
    pub(super) mode: Option<Mode>,
    pub(super) abort: ScopeAbortTable,
    pub(super) port: Option<Spanned<List<u16>>>,
    pub(super) route: Option<Spanned<List<String>>>,
    pub(super) model: Option<Spanned<List<String>>>,
    pub(super) key_sha256: Option<Spanned<List<String>>>,
    pub(super) address: Option<Spanned<List<String>>>,
    pub(super) defaults: Option<bool>,
    pub(super) disable: Option<Spanned<List<String>>>,
    pub(super) rule: Vec<Spanned<RuleTable>>,
    pub(super) release: ReleaseTable,
    pub(super) tools: Option<ToolsTable>,
    pub(super) urls: Option<Spanned<UrlsTable>>,
    pub(super) check: Option<Vec<CheckTable>>,
    pub(super) flows: Option<FlowsTable>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct CallersTable {
    pub(super) revoked_keys: Option<Spanned<List<String>>>,
    pub(super) revoked_addresses: Option<Spanned<List<String>>>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct QuarantineTable {
    pub(super) offences: Option<Between<1, 1000>>,
    pub(super) within_ms: Option<Milliseconds>,
    pub(super) for_ms: Option<Milliseconds>,
    pub(super) by: Option<Identity>,
    pub(super) load_balancers: Option<Spanned<List<String>>>,
    pub(super) shared_keys: Option<Spanned<List<String>>>,
}

#[derive(Clone, Copy, Deserialize, Eq, PartialEq)]
#[serde(rename_all = "lowercase")]
pub(super) enum Identity {
    Key,
    Address,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct ReleaseTable {
    pub(super) contract: Option<Contract>,
    pub(super) window: Option<Between<6, 32>>,
    pub(super) enforce_json: Option<bool>,
}

/// What must have been checked before a byte leaves.
#[derive(Clone, Copy, Debug, Default, Deserialize, Eq, PartialEq, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Contract {
    #[default]
    Stream,
    Window,
    Sentence,
    Buffer,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct ToolsTable {
    pub(super) validate: Option<bool>,
    pub(super) allow: Option<List<String>>,
    pub(super) deny: Option<List<String>>,
    pub(super) approve: Option<List<String>>,
    pub(super) approve_ms: Option<Milliseconds>,
    pub(super) schemas: BTreeMap<String, Spanned<String>>,
    pub(super) when_masked: WhenMasked,
    pub(super) when_refused: WhenRefused,
    pub(super) exempt: Vec<ExemptTable>,
}

#[derive(Default, Deserialize, Eq, PartialEq)]
#[serde(rename_all = "lowercase")]
pub(super) enum WhenRefused {
    #[default]
    Abort,
    Drop,
}

#[derive(Default, Deserialize, Eq, PartialEq)]
#[serde(rename_all = "lowercase")]
pub(super) enum WhenMasked {
    #[default]
    Mask,
    Refuse,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct ExemptTable {
    pub(super) tool: String,
    pub(super) argument: String,
    pub(super) rule: Spanned<String>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct UrlsTable {
    pub(super) allow: Option<Spanned<List<String>>>,
    pub(super) images: Option<Spanned<List<String>>>,
    pub(super) action: Action,
    pub(super) mode: Mode,
}

#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct CheckTable {
    pub(super) name: String,
    pub(super) required: Option<bool>,
    pub(super) on: Option<Spanned<List<Side>>>,
    pub(super) deadline_ms: Option<Between<1, 120_000>>,
    #[serde(default)]
    pub(super) on_deadline: OnDeadline,
    pub(super) hold_ms: Option<Between<1, 120_000>>,
}

#[derive(Clone, Copy, Default, Deserialize, Eq, PartialEq)]
#[serde(rename_all = "lowercase")]
pub(super) enum OnDeadline {
    Refuse,
    #[default]
    Error,
    Hold,
}

#[derive(Clone, Copy, Default, Deserialize, Eq, PartialEq)]
#[serde(rename_all = "lowercase")]
pub(super) enum Mode {
    #[default]
    Enforce,
    Monitor,
}

#[derive(Clone, Copy, Default, Deserialize, Eq, PartialEq)]
#[serde(rename_all = "lowercase")]
pub(super) enum UnknownStreams {
    #[default]
    Refuse,
    Scan,
}

#[derive(Clone, Copy, Default, Deserialize, Eq, PartialEq)]
#[serde(rename_all = "lowercase")]
pub(super) enum TokenIds {
    #[default]
    Refuse,
    Pass,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct GrpcTable {
    pub(super) pass: Option<Spanned<List<String>>>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct AbortTable {
    pub(super) client: ClientEnding,
    pub(super) message: Option<Spanned<String>>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct ScopeAbortTable {
    pub(super) message: Option<Spanned<String>>,
}

#[derive(Default, Deserialize, Eq, PartialEq)]
#[serde(rename_all = "lowercase")]
pub(super) enum ClientEnding {
    #[default]
    Polite,
    Reset,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct RouteTable {
    pub(super) path: Spanned<String>,
    pub(super) request_bytes: Option<Size>,
    pub(super) response_bytes: Option<Size>,
    pub(super) upload: Option<bool>,
}

#[derive(Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct LimitsTable {
    pub(super) request_bytes: Size,
    pub(super) response_bytes: Size,
    pub(super) event_bytes: Size,
    pub(super) unit_bytes: Size,
    pub(super) memory_bytes: Size,
    pub(super) hold_ms: Milliseconds,
    pub(super) keep_alive_ms: Milliseconds,
    pub(super) client_idle_ms: Milliseconds,
    pub(super) server_idle_ms: Option<Milliseconds>,
    pub(super) streams: Between<1, 8000>,
    pub(super) resets_per_second: Between<1, 1_000_000>,
    pub(super) route: Vec<RouteTable>,
}

impl Default for LimitsTable {
    fn default() -> Self {
        Self {
            request_bytes: Size(32 << 20),
            response_bytes: Size(256 << 20),
            event_bytes: Size(16 << 20),
            unit_bytes: Size(1 << 20),
            memory_bytes: Size(1 << 30),
            hold_ms: Between(1_800_000),
            keep_alive_ms: Between(1000),
            client_idle_ms: Between(620_000),
            server_idle_ms: None,
            streams: Between(1024),
            resets_per_second: Between(200),
            route: Vec::new(),
        }
    }
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct RuleTable {
    pub(super) name: Option<String>,
    pub(super) literals: Option<Spanned<List<String>>>,
    pub(super) literals_file: Option<Spanned<String>>,
    pub(super) column: Option<Spanned<String>>,
    pub(super) regex: Option<Spanned<List<String>>>,
    pub(super) detect: Option<Spanned<List<String>>>,
    pub(super) ignore_case: bool,
    pub(super) whole_word: bool,
    pub(super) exact: bool,
    pub(super) canary: bool,
    pub(super) disguises: bool,
    pub(super) except: Option<Spanned<List<String>>>,
    pub(super) replacement: Option<Spanned<String>>,
    pub(super) message: Option<Spanned<String>>,
    pub(super) words: Option<Between<4, 64>>,
    pub(super) action: Action,
    pub(super) mode: Mode,
    pub(super) on: Option<Spanned<List<Side>>>,
    pub(super) roles: Option<Spanned<List<Role>>>,
    pub(super) turns: Option<Spanned<Turns>>,
    pub(super) restore: Option<Spanned<List<Landing>>>,
    pub(super) pass_if_sent: Option<Spanned<List<Role>>>,
    pub(super) required: Option<Spanned<bool>>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct PseudonymsTable {
    pub(super) key_file: Option<Spanned<String>>,
}

#[derive(Clone, Copy, Default, Deserialize, Eq, PartialEq)]
#[serde(rename_all = "lowercase")]
pub(super) enum Turns {
    #[default]
    All,
    Latest,
}

#[derive(Clone, Copy, Deserialize, Eq, PartialEq)]
#[serde(rename_all = "lowercase")]
pub(super) enum Side {
    Request,
    Response,
}
