//! Which scope a request is in.

use ipnet::IpNet;
use toml::Spanned;

use super::callers::{keys, networks};
use super::file::ScopeTable;
use super::values::parse_each;
use super::{SpannedError, rules};
use crate::caller::Caller;
use crate::wildcard::matches_wildcards;

/// Each list that is not empty must have an entry that fits.
pub(super) struct Selector {
    ports: Vec<u16>,
    routes: Vec<String>,
    models: Vec<String>,
    keys: Vec<String>,
    networks: Vec<IpNet>,
}

impl Selector {
    pub(super) fn new(scope: &Spanned<ScopeTable>) -> Result<Self, SpannedError> {
        let table = scope.get_ref();
        // An empty list would widen the scope.
        for list in
            [&table.route, &table.model, &table.key_sha256, &table.address].into_iter().flatten()
        {
            rules::items(list, "this list")?;
        }
        let route = |route: &str| {
            route.starts_with(['/', '*']).then(|| route.trim_end_matches('/').to_owned())
        };
        let selector = Self {
            ports: table
                .port
                .as_ref()
                .map_or(Ok(&[][..]), |list| rules::items(list, "port"))?
                .to_vec(),
            routes: parse_each(&table.route, "a route starts with / or *", route)?,
            models: parse_each(&table.model, "", |model| Some(model.to_lowercase()))?,
            keys: keys(&table.key_sha256)?,
            networks: networks(&table.address)?,
        };
        let Self { ports, routes, models, keys, networks } = &selector;
        match ports.len() + routes.len() + models.len() + keys.len() + networks.len() {
            0 => Err(SpannedError::new(
                scope.span(),
                "a scope needs port, route, model, key_sha256 or address",
            )),
            _ => Ok(selector),
        }
    }

    pub(super) fn fits(&self, caller: &Caller, route: &str, model: &str) -> bool {
        fn has<T>(list: &[T], fits: impl Fn(&T) -> bool) -> bool {
            list.is_empty() || list.iter().any(fits)
        }
        has(&self.ports, |&port| port == caller.port)
            && has(&self.networks, |network| network.contains(&caller.address))
            && has(&self.keys, |key| caller.keys.contains(key))
            && has(&self.routes, |pattern| {
                matches_wildcards(pattern.as_bytes(), resolved(route).as_bytes())
            })
            && has(&self.models, |pattern| {
                // Ollama ignores the case of a name, and takes it with or without this tag.
                let model = model.to_lowercase();
                let [pattern, model] =
                    [pattern, &model].map(|name| name.trim_end_matches(":latest").as_bytes());
                matches_wildcards(pattern, model)
            })
    }

    pub(super) fn names_models(&self) -> bool {
        !self.models.is_empty()
    }
}

/// The path that a server takes `/a//b/../c/` for.
pub(super) fn resolved(path: &str) -> String {
    let mut segments = Vec::new();
    for segment in path.split('/') {
        match segment {
            "" | "." => {}
            ".." => drop(segments.pop()),
            _ => segments.push(segment),
        }
    }
    segments.iter().flat_map(|segment| ["/", segment]).collect()
}
