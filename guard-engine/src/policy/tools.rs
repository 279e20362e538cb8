//! Which tool calls may leave.

use std::sync::Arc;
use std::time::Duration;

use super::file::{ToolsTable, WhenMasked, WhenRefused};
use super::values::List;
use super::{ReadFile, SpannedError, read_text};
use crate::detect::Detector;
use crate::schema::Schema;
use crate::wildcard::matches_wildcards;

#[derive(Clone)]
pub(crate) struct Tools {
    /// Calls must fit the tools and schemas that their request declares.
    pub(crate) validates: bool,
    pub(crate) refuses_masked: bool,
    /// A reply goes on without a call that is refused.
    pub(crate) drops: bool,
    pub(super) allow: Option<Vec<String>>,
    pub(super) deny: Vec<String>,
    pub(super) approve: Vec<String>,
    /// How long a call waits for an operator.
    pub(crate) timeout: Duration,
    pub(super) schemas: Vec<(String, Arc<Schema>)>,
    pub(crate) exemptions: Vec<Exemption>,
}

/// An argument of a tool to which a rule does not apply.
#[derive(Clone, PartialEq)]
pub(crate) struct Exemption {
    pub(crate) tool: String,
    pub(crate) argument: String,
    pub(crate) rule: usize,
}

impl Tools {
    pub(super) fn new(
        table: &ToolsTable,
        rules: &Detector,
        read: ReadFile<'_>,
    ) -> Result<Self, SpannedError> {
        let mut schemas = Vec::new();
        for (tool, path) in &table.schemas {
            let fail = |cause: String| {
                SpannedError::new(path.span(), format!("{}: {cause}", path.get_ref()))
            };
            let schema =
                serde_json::from_str(&read_text(path, read)?).map_err(|e| fail(e.to_string()))?;
            schemas.push((folded(tool), Arc::new(Schema::new(&schema).map_err(fail)?)));
        }
        let mut exemptions = Vec::new();
        for exempt in &table.exempt {
            let name = exempt.rule.get_ref();
            let before = exemptions.len();
            exemptions.extend(rules.named(name).map(|rule| Exemption {
                tool: exempt.tool.clone(),
                argument: exempt.argument.clone(),
                rule,
            }));
            if exemptions.len() == before {
                return Err(SpannedError::new(
                    exempt.rule.span(),
                    format!("no rule for replies is called {name:?}"),
                ));
            }
        }
        let lowered = |list: &Option<List<String>>| {
            list.iter().flat_map(|list| &list.0).map(|name| folded(name)).collect()
        };
        Ok(Self {
            validates: table.validate.unwrap_or(true),
            refuses_masked: table.when_masked == WhenMasked::Refuse,
            drops: table.when_refused == WhenRefused::Drop,
            allow: table
                .allow
                .as_ref()
                .map(|list| list.0.iter().map(|name| name.trim().into()).collect()),
            deny: lowered(&table.deny),
            approve: lowered(&table.approve),
            timeout: Duration::from_millis(table.approve_ms.map_or(300_000, |time| time.0)),
            schemas,
            exemptions,
        })
    }

    pub(crate) fn allows(&self, tool: &str) -> bool {
        self.allow.as_ref().is_none_or(|allow| lists(allow, tool))
            && !lists(&self.deny, &folded(tool))
    }

    pub(crate) fn needs_approval(&self, tool: &str) -> bool {
        lists(&self.approve, &folded(tool))
    }

    pub(crate) fn schema(&self, tool: &str) -> Option<&Arc<Schema>> {
        let tool = folded(tool);
        self.schemas.iter().find(|(name, _)| *name == tool).map(|(_, schema)| schema)
    }
}

/// An agent may trim a name or ignore its case, so whatever restricts a tool does too.
fn folded(name: &str) -> String {
    name.trim().to_lowercase()
}

fn lists(list: &[String], tool: &str) -> bool {
    list.iter().any(|name| matches_wildcards(name.as_bytes(), tool.as_bytes()))
}
