//! Selects Kubernetes pods by their namespace and labels.

use std::collections::BTreeMap;
use std::fmt;

use serde::Deserialize;

/// The pods that are in a namespace and have certain labels.
#[derive(Clone, Debug, Default, Deserialize, Eq, PartialEq)]
#[serde(default, deny_unknown_fields)]
pub struct PodSelector {
    /// Without one, every namespace is meant.
    namespace: Option<String>,
    labels: BTreeMap<String, String>,
}

impl PodSelector {
    /// Whether it selects a pod of this namespace with these labels.
    pub fn matches(&self, namespace: &str, labels: &BTreeMap<String, String>) -> bool {
        self.namespace.as_deref().is_none_or(|wanted| wanted == namespace)
            && self.labels.iter().all(|(key, value)| labels.get(key) == Some(value))
    }

    /// Refuses what no pod can have, since that would silently guard nothing.
    pub(super) fn check(&self) -> Result<(), &'static str> {
        let has_only = |text: &str, marks: &[u8]| {
            text.bytes().all(|byte| byte.is_ascii_alphanumeric() || marks.contains(&byte))
        };
        let is_namespace =
            |name: &str| !name.is_empty() && has_only(name, b"-") && name == name.to_lowercase();
        if !self.namespace.as_deref().is_none_or(is_namespace) {
            return Err(
                "a namespace has lower-case letters, digits and hyphens; leave it out for all",
            );
        }
        let is_label = |(key, value): (&String, &String)| {
            !key.is_empty() && has_only(key, b"-_./") && has_only(value, b"-_.")
        };
        if !self.labels.iter().all(is_label) {
            return Err("a label has letters, digits and -_. only, and matches exactly");
        }
        Ok(())
    }
}

/// It is written as `llm/app=vllm,tier=gpu`, with `*` for any.
impl fmt::Display for PodSelector {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let labels = self.labels.iter().map(|(key, value)| format!("{key}={value}"));
        let labels =
            if self.labels.is_empty() { "*".into() } else { Vec::from_iter(labels).join(",") };
        write!(formatter, "{}/{labels}", self.namespace.as_deref().unwrap_or("*"))
    }
}
