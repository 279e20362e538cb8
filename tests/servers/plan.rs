//! What is asked of one server, and how the project has classified the rest: `plans/NAME.toml`.

use std::collections::BTreeMap;

use anyhow::Result;
use guard_tests::recording::Outcome;
use serde::{Deserialize, Serialize};
use serde_json::Value;

/// Maps a reason to the names that share it, which are separated by spaces.
pub(crate) type Classes = BTreeMap<String, String>;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Plan {
    /// `$PROMPT` in a call stands for this text. `$SECRET` may stand in both, and `"$IDS"` is the
    /// prompt as token ids.
    pub(crate) prompt: String,
    pub(crate) metrics_port: u16,
    /// The line of the metrics that counts generated tokens has all of these.
    pub(crate) counter: Vec<String>,
    /// No call uses these routes.
    #[serde(default)]
    pub(crate) routes: Classes,
    /// No call sets these options of the called routes.
    #[serde(default)]
    pub(crate) options: Classes,
    /// Triton has no schema, but lists what it adds to the protocol.
    #[serde(default)]
    pub(crate) extensions: Classes,
    /// No dialect lists these keys of replies, and they are rightly left to the general rules.
    #[serde(default)]
    pub(crate) unlisted: Classes,
    /// This call goes on long after the secret, unless it is aborted.
    pub(crate) long_call: Call,
    #[serde(rename = "call")]
    pub(crate) calls: Vec<Call>,
}

#[derive(Clone, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Call {
    pub(crate) name: String,
    /// This names a function of `drive.py`.
    pub(crate) client: String,
    pub(crate) route: String,
    pub(crate) body: Value,
    /// If this is set, the call is repeated as a stream, whose client must report this after an
    /// abort.
    #[serde(skip_serializing)]
    aborted_stream: Option<String>,
    /// The client must report this after an abort.
    pub(crate) aborted: Option<String>,
    #[serde(default)]
    pub(crate) outcome: Outcome,
}

impl Plan {
    pub(crate) fn load(server: &str) -> Result<Self> {
        let path = format!("{}/servers/plans/{server}.toml", env!("CARGO_MANIFEST_DIR"));
        let mut plan: Self = toml::from_str(&std::fs::read_to_string(path)?)?;
        let streams: Vec<_> = plan.calls.iter().filter_map(Call::as_stream).collect();
        plan.calls.extend(streams);
        Ok(plan)
    }
}

impl Call {
    fn as_stream(&self) -> Option<Self> {
        let aborted = Some(self.aborted_stream.clone()?);
        let mut stream = Self { name: format!("{}, streamed", self.name), aborted, ..self.clone() };
        stream.body["stream"] = true.into();
        Some(stream)
    }
}

pub(crate) fn is_classified(classes: &Classes, name: &str) -> bool {
    classes.values().any(|names| names.split_whitespace().any(|known| known == name))
}
