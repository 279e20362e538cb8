//! The tools that a request declares, and the JSON that it asks for.

use std::sync::Arc;

use serde_json::Value;

use super::keys::{at_path, elements, members};
use super::{ANY_JSON, Conversation};
use crate::dialect::request::Section;
use crate::wire::json::Tokenizer;

impl Conversation {
    /// The schema of a declared tool. Some servers leave a call's namespace out.
    pub(crate) fn tool(&self, namespace: &str, name: &str) -> Option<&Arc<str>> {
        if let Some(schema) = self.tools.get(&(namespace.to_owned(), name.to_owned())) {
            return Some(schema);
        }
        let mut fitting =
            self.tools.iter().filter(|((_, declared), _)| namespace.is_empty() && declared == name);
        let (_, schema) = fitting.next()?;
        // The client could run either of two, and only one would have been validated.
        fitting.all(|(_, other)| other == schema).then_some(schema)
    }

    pub(super) fn read_tools(&mut self, request: &Value) {
        for tool in Section::Tools.keys().flat_map(|key| members(request, key)).flat_map(elements) {
            match tool["name"].as_str().filter(|_| tool["type"] == "namespace") {
                Some(namespace) => {
                    for member in elements(&tool["tools"]) {
                        self.declare(namespace, member);
                    }
                }
                None => self.declare("", tool),
            }
        }
    }

    pub(super) fn read_format(&mut self, request: &Value) {
        self.json = json_schema(request).or(self.json.take());
    }

    fn declare(&mut self, namespace: &str, tool: &Value) {
        let tool = tool.get("function").or(tool.get("custom")).unwrap_or(tool);
        let Some(name) = tool["name"].as_str() else { return };
        let schema =
            tool.get("parameters").or(tool.get("input_schema")).filter(|schema| !schema.is_null());
        let schema = schema.map_or(ANY_JSON.into(), |schema| schema.to_string().into());
        self.tools.insert((namespace.to_owned(), name.to_owned()), schema);
    }
}

fn json_schema(request: &Value) -> Option<Arc<str>> {
    let is_json =
        |format: &&Value| format["type"].as_str().is_some_and(|kind| kind.starts_with("json"));
    let schema =
        match Section::Format.keys().filter_map(|path| at_path(request, path)).find(is_json) {
            Some(format) => ["json_schema.schema", "schema", "value"]
                .iter()
                .find_map(|path| at_path(format, path))
                .unwrap_or(&Value::Bool(true)),
            None => Section::Schema.keys().find_map(|path| at_path(request, path))?,
        };
    match schema {
        Value::String(text) if text == "json" => Some(ANY_JSON.into()),
        Value::String(text) => is_json_text(text).then(|| text.trim().into()),
        schema => Some(schema.to_string().into()),
    }
}

fn is_json_text(text: &str) -> bool {
    let mut tokenizer = Tokenizer::default();
    std::iter::from_fn(|| tokenizer.next(text.as_bytes(), true).transpose())
        .all(|token| token.is_ok())
}
