//! What a request asks for, in any dialect: its conversation, its tools and its reply's format.

use std::collections::HashMap;
use std::sync::Arc;

use serde_json::Value;

use super::prompt::{
    FRAMES, INSTRUCTIONS, PROMPTS, elements, implied_role, lists, members, strings,
};
use crate::check::Turn;
use crate::wire::value;

#[derive(Clone, Default)]
pub(crate) struct Asked {
    /// False if there was no JSON, as when a stored reply is fetched.
    pub(crate) is_known: bool,
    pub(crate) turns: Vec<Turn>,
    /// Each with the schema of its arguments, which is `true` if there is none.
    pub(crate) tools: HashMap<String, Arc<Value>>,
    /// The schema, if the reply is to be JSON.
    pub(crate) json: Option<Arc<Value>>,
    /// About the memory that all this takes.
    pub(crate) size: usize,
}

impl Asked {
    /// Adds a request to what earlier messages of a WebSocket have asked. Returns whether it had
    /// anything to add.
    pub(crate) fn read(&mut self, request: &Value) -> bool {
        self.is_known = true;
        let (turns, mut has_schemas) = (self.turns.len(), false);
        let nested = ["session", "response", "instances"].map(|key| members(request, key));
        for part in [request].into_iter().chain(nested.into_iter().flatten().flat_map(elements)) {
            self.read_turns(part);
            has_schemas |= self.read_tools(part);
            if let Some(schema) = json_schema(part).filter(|own| self.json.as_deref() != Some(own))
            {
                (self.json, has_schemas) = (Some(Arc::new(schema)), true);
            }
        }
        let is_new = has_schemas || self.turns.len() > turns;
        if is_new {
            self.weigh();
        }
        is_new
    }

    pub(crate) fn system_prompt(&self) -> impl Iterator<Item = &str> {
        self.turns.iter().filter(|turn| is_system(turn)).map(|turn| turn.text.as_str())
    }

    /// A WebSocket's next reply has the same instructions and tools, and a prompt of its own.
    pub(crate) fn forget_prompt(&mut self) {
        self.turns.retain(is_system);
        self.turns.dedup();
        self.json = None;
        self.weigh();
    }

    fn weigh(&mut self) {
        let texts = self.turns.iter().map(|turn| size_of::<Turn>() + turn.text.len());
        let schemas = self.tools.values().chain(&self.json).map(|own| size(own));
        self.size = texts.chain(schemas).chain(self.tools.keys().map(String::len)).sum();
    }

    fn read_turns(&mut self, request: &Value) {
        for key in INSTRUCTIONS {
            members(request, key).for_each(|text| self.say("system", text));
        }
        for key in FRAMES.into_iter().chain(PROMPTS) {
            for message in lists(request, key).flat_map(elements) {
                let role = members(message, "role").last().and_then(Value::as_str);
                self.say(role.or(implied_role(message)).unwrap_or("user"), message);
            }
        }
    }

    fn say(&mut self, role: &str, content: &Value) {
        let mut texts = Vec::new();
        strings(content, &mut texts);
        if !texts.is_empty() {
            self.turns.push(Turn { role: role.to_lowercase(), text: texts.join("\n") });
        }
    }

    /// Returns whether any was new or changed.
    fn read_tools(&mut self, request: &Value) -> bool {
        let tools = members(request, "tools").chain(members(request, "functions"));
        let named = tools.flat_map(elements).filter_map(|tool| {
            let tool = tool.get("function").or(tool.get("custom")).unwrap_or(tool);
            let schema = tool.get("parameters").or(tool.get("input_schema"));
            let schema = schema.filter(|schema| !schema.is_null()).cloned().unwrap_or(true.into());
            Some((tool["name"].as_str()?.to_owned(), Arc::new(schema)))
        });
        let mut is_new = false;
        for (name, schema) in named {
            is_new |= self.tools.insert(name, Arc::clone(&schema)) != Some(schema);
        }
        is_new
    }
}

/// About the memory that it takes.
fn size(value: &Value) -> usize {
    let inner = match value {
        Value::String(text) => text.len(),
        Value::Array(elements) => elements.iter().map(size).sum(),
        Value::Object(members) => members.iter().map(|(key, own)| 32 + key.len() + size(own)).sum(),
        _ => 0,
    };
    size_of::<Value>() + inner
}

fn json_schema(request: &Value) -> Option<Value> {
    const FORMATS: [&str; 5] = [
        "/response_format",
        "/text/format",
        "/output_config/format",
        "/output_format",
        "/parameters/grammar",
    ];
    const SCHEMAS: [&str; 5] = [
        "/format",
        "/guided_json",
        "/structured_outputs/json",
        "/json_schema",
        "/sampling_params/json_schema",
    ];
    let is_json =
        |format: &&Value| format["type"].as_str().is_some_and(|kind| kind.starts_with("json"));
    let schema = match FORMATS.iter().filter_map(|path| request.pointer(path)).find(is_json) {
        Some(format) => ["/json_schema/schema", "/schema", "/value"]
            .iter()
            .find_map(|path| format.pointer(path).filter(|schema| !schema.is_null()))
            .unwrap_or(&Value::Bool(true)),
        None => SCHEMAS.iter().find_map(|path| request.pointer(path).filter(|s| !s.is_null()))?,
    };
    match schema {
        Value::String(text) if text == "json" => Some(true.into()),
        Value::String(text) => value::parse(text.as_bytes()).ok().map(|parsed| parsed.value),
        schema => Some(schema.clone()),
    }
}

fn is_system(turn: &Turn) -> bool {
    matches!(turn.role.as_str(), "system" | "developer")
}
