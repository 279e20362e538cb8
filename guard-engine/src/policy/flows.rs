//! The `[flows]` table.

use std::sync::Arc;
use std::time::Duration;

use serde::Deserialize;
use toml::Spanned;

use super::token::{SessionTable, Verifier};
use super::values::{List, Size};
use super::verdict::VerdictTable;
use super::{CheckConfig, ReadFile, SpannedError, read_text};
use crate::flows::{self, Flows};

#[derive(Clone)]
pub(crate) struct FlowConfig {
    pub(crate) flows: Arc<Flows>,
    pub(super) files: Vec<String>,
    pub(crate) verifier: Option<Arc<Verifier>>,
    pub(crate) refuses_partial_history: bool,
    /// How long the sidecar may take, and whether its silence is a refusal.
    pub(crate) timeout: Duration,
    pub(crate) silence_refuses: bool,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct FlowsTable {
    files: Spanned<List<String>>,
    session: Option<Spanned<SessionTable>>,
    #[serde(default)]
    server_history: ServerHistory,
    cache_bytes: Option<Size>,
}

#[derive(Default, Deserialize, Eq, PartialEq)]
#[serde(rename_all = "lowercase")]
enum ServerHistory {
    #[default]
    Ignore,
    Refuse,
}

impl FlowConfig {
    /// With no files there are no flows, which is how a scope switches them off.
    pub(super) fn new(
        table: &FlowsTable,
        verdict: Option<&VerdictTable>,
        read: ReadFile<'_>,
    ) -> Result<Option<Self>, SpannedError> {
        let span = table.files.span();
        let names = &table.files.get_ref().0;
        if names.is_empty() {
            return Ok(None);
        }
        let file = |name: &String| {
            Ok((name.clone(), read_text(&Spanned::new(span.clone(), name.clone()), read)?))
        };
        let files = names.iter().map(file).collect::<Result<Vec<_>, _>>()?;
        let cache = table.cache_bytes.map_or(flows::CACHE_BYTES, |size| size.0 as usize);
        let fail = |message: String| SpannedError::new(span.clone(), message);
        let flows = Flows::new(&files, cache).map_err(fail)?;
        if (flows.needs.checks || flows.needs.intents.is_some()) && verdict.is_none() {
            return Err(fail("these flows ask the sidecar, so the policy needs [verdict]".into()));
        }
        let is_unknown = |name: &&String| !verdict.is_some_and(|verdict| verdict.has_intent(name));
        if let Some(name) = flows.needs.intents.iter().flatten().find(is_unknown) {
            return Err(fail(format!(
                "these flows wait for the intent {name:?}, and no [[verdict.intent]] has that name"
            )));
        }
        let check = verdict.map(|verdict| CheckConfig::new(&verdict.for_flows())).transpose()?;
        Ok(Some(Self {
            flows: Arc::new(flows),
            files: names.clone(),
            verifier: table
                .session
                .as_ref()
                .map(|table| Verifier::new(table, read).map(Arc::new))
                .transpose()?,
            refuses_partial_history: table.server_history == ServerHistory::Refuse,
            timeout: check.as_ref().map(|check| check.timeout).unwrap_or_default(),
            silence_refuses: check.is_some_and(|check| check.refuses),
        }))
    }

    /// Whether they have a say once the request has gone to the server.
    pub(crate) fn follow_replies(&self) -> bool {
        let needs = &self.flows.needs;
        needs.checks || needs.calls || needs.growth || needs.replies || self.verifier.is_some()
    }
}
