//! Notices what a new release of a server has added: routes, options and fields of replies.

use std::collections::BTreeSet;

use anyhow::{Context, Result, ensure};
use guard_tests::http::Message;
use guard_tests::oracle;
use regex::bytes::Regex;
use serde_json::Value;

use crate::launch::{PORT, get};
use crate::plan::{Plan, is_classified};

/// Compares the plan with what the running server says of itself.
pub(crate) fn unclassified_requests(plan: &Plan) -> Result<Vec<String>> {
    if !plan.extensions.is_empty() {
        let server = get(PORT, "/v2").context("the server does not describe itself")?.json();
        let extensions = server["extensions"].as_array().context("it lists no extensions")?;
        println!("Triton {}, with {} extensions", server["version"], extensions.len());
        let names = extensions.iter().filter_map(Value::as_str);
        let new = names.filter(|name| !is_classified(&plan.extensions, name));
        return Ok(new.map(|name| format!("the extension {name} is not classified")).collect());
    }
    let schema = get(PORT, "/openapi.json").context("the server has no schema")?.json();
    let routes = schema["paths"].as_object().context("the schema has no paths")?;
    let is_set = |option: &str| {
        plan.calls.iter().chain([&plan.long_call]).any(|call| call.body.get(option).is_some())
    };
    let mut faults = Vec::new();
    let mut options = BTreeSet::new();
    for (route, methods) in routes {
        if plan.calls.iter().any(|call| call.route == *route) {
            let body = &methods["post"]["requestBody"]["content"]["application/json"]["schema"];
            properties(&schema, body, &mut options);
        } else if !is_classified(&plan.routes, route) {
            faults.push(format!("the route {route} is neither called nor classified"));
        }
    }
    ensure!(!options.is_empty(), "the schema names no options");
    println!(
        "The schema has {} routes, and {} options on those called",
        routes.len(),
        options.len()
    );
    let new = options.iter().filter(|name| !is_set(name) && !is_classified(&plan.options, name));
    faults.extend(new.map(|name| format!("the option {name} is neither set nor classified")));
    Ok(faults)
}

/// Compares an unguarded reply with the dialects' tables.
pub(crate) fn unclassified_fields(plan: &Plan, call: &str, reply: &Message) -> BTreeSet<String> {
    let events = oracle::events(reply);
    let first = events.as_ref().and_then(|events| events.first()).cloned();
    let key = Regex::new(r#""(?:name": ?")?([a-z][a-z0-9_]*)"(?::|,"datatype")"#)
        .expect("the pattern is valid");
    let mut faults = BTreeSet::new();
    for json in events.unwrap_or_else(|| vec![reply.body.clone()]) {
        for span in guard_engine::unlisted_fields(&json, first.as_deref()) {
            // A tensor goes by its name, and not by the keys that all tensors have.
            let keys = key
                .captures_iter(&json[..span.start])
                .map(|found| found[1].escape_ascii().to_string());
            let is_own = |key: &String| {
                !["data", "shape", "parameters", "binary_data_size"].contains(&&**key)
            };
            let name = keys.filter(is_own).last().unwrap_or_default();
            if !is_classified(&plan.unlisted, &name) {
                faults.insert(format!("{call}: the reply's field {name} is not classified"));
            }
        }
    }
    faults
}

fn properties(document: &Value, schema: &Value, names: &mut BTreeSet<String>) {
    if let Some(target) = schema["$ref"].as_str().and_then(|path| document.pointer(&path[1..])) {
        properties(document, target, names);
    }
    for branch in
        ["anyOf", "oneOf", "allOf"].iter().filter_map(|key| schema[key].as_array()).flatten()
    {
        properties(document, branch, names);
    }
    names.extend(schema["properties"].as_object().into_iter().flat_map(|all| all.keys().cloned()));
}
