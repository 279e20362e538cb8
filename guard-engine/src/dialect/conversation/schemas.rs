//! The tools that a request declares, and the JSON that it asks for.

use std::sync::Arc;

use serde_json::Value;

use super::Conversation;
use super::keys::{at_path, elements, members};
use crate::dialect::request::Section;
use crate::wire::value;

impl Conversation {
    /// The schema of a declared tool. Some servers leave a call's namespace out.
    pub(crate) fn tool(&self, namespace: &str, name: &str) -> Option<&Value> {
        if let Some(schema) = self.tools.get(&(namespace.to_owned(), name.to_owned())) {
            return Some(schema);
        }
        let mut fitting =
            self.tools.iter().filter(|((_, declared), _)| namespace.is_empty() && declared == name);
        let (_, schema) = fitting.next()?;
        // The client could run either of two, and only one would have been validated.
        fitting.all(|(_, other)| other == schema).then_some(schema)
    }

    /// Returns whether any was new or changed.
    pub(super) fn read_tools(&mut self, request: &Value) -> bool {
        let mut is_new = false;
        for tool in Section::Tools.keys().flat_map(|key| members(request, key)).flat_map(elements) {
            match tool["name"].as_str().filter(|_| tool["type"] == "namespace") {
                Some(namespace) => {
                    for member in elements(&tool["tools"]) {
                        is_new |= self.declare(namespace, member);
                    }
                }
                None => is_new |= self.declare("", tool),
            }
        }
        is_new
    }

    /// Returns whether it asks for other JSON than before.
    pub(super) fn read_format(&mut self, request: &Value) -> bool {
        let schema = json_schema(request).filter(|schema| self.json.as_deref() != Some(schema));
        let is_new = schema.is_some();
        self.json = schema.map(Arc::new).or(self.json.take());
        is_new
    }

    fn declare(&mut self, namespace: &str, tool: &Value) -> bool {
        let tool = tool.get("function").or(tool.get("custom")).unwrap_or(tool);
        let Some(name) = tool["name"].as_str() else { return false };
        let schema = tool.get("parameters").or(tool.get("input_schema"));
        let schema =
            Arc::new(schema.filter(|schema| !schema.is_null()).cloned().unwrap_or(true.into()));
        self.tools.insert((namespace.to_owned(), name.to_owned()), schema.clone()) != Some(schema)
    }
}

fn json_schema(request: &Value) -> Option<Value> {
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
        Value::String(text) if text == "json" => Some(true.into()),
        Value::String(text) => value::parse(text.as_bytes()).ok().map(|parsed| parsed.value),
        schema => Some(schema.clone()),
    }
}
