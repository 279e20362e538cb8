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
#[derive(Clone)]
pub(super) struct Selector {
    ports: Vec<u16>,
    routes: Vec<String>,
    models: Vec<String>,
    keys: Vec<String>,
    networks: Vec<IpNet>,
}

enum ScopeKey {
    Port,
    Address,
    ApiKey,
    Route,
    Model,
}

/// The cheapest to compare come first.
const KEYS: [(ScopeKey, &str); 5] = [
    (ScopeKey::Port, "port"),
    (ScopeKey::Address, "address"),
    (ScopeKey::ApiKey, "key_sha256"),
    (ScopeKey::Route, "route"),
    (ScopeKey::Model, "model"),
];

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
        self.misfits(caller, route, model).next().is_none()
    }

    /// The keys that do not fit a request, as a policy spells them.
    pub(super) fn misfits(
        &self,
        caller: &Caller,
        route: &str,
        model: &str,
    ) -> impl Iterator<Item = &'static str> {
        fn has<T>(list: &[T], fits: impl Fn(&T) -> bool) -> bool {
            list.is_empty() || list.iter().any(fits)
        }
        let fits = move |key: &ScopeKey| match key {
            ScopeKey::Port => has(&self.ports, |&port| port == caller.port),
            ScopeKey::Address => has(&self.networks, |network| network.contains(&caller.address)),
            ScopeKey::ApiKey => has(&self.keys, |key| caller.keys.contains(key)),
            ScopeKey::Route => has(&self.routes, |pattern| covers_route(pattern, &resolved(route))),
            ScopeKey::Model => has(&self.models, |pattern| covers_model(pattern, model)),
        };
        KEYS.into_iter().filter(move |(key, _)| !fits(key)).map(|(_, name)| name)
    }

    /// Whether each request that fits it is certain to fit one of `earlier`.
    pub(super) fn is_hidden_by(&self, earlier: &[&Self]) -> bool {
        self.is_shared_out(earlier, |it| &mut it.ports)
            || self.is_shared_out(earlier, |it| &mut it.networks)
            || self.is_shared_out(earlier, |it| &mut it.keys)
            || self.is_shared_out(earlier, |it| &mut it.routes)
            || self.is_shared_out(earlier, |it| &mut it.models)
    }

    /// Whether one of `earlier` covers it for each entry of one list, taken alone.
    fn is_shared_out<T>(&self, earlier: &[&Self], list: fn(&mut Self) -> &mut Vec<T>) -> bool {
        let mut part = self.clone();
        let entries = std::mem::take(list(&mut part));
        !entries.is_empty()
            && entries.into_iter().all(|entry| {
                *list(&mut part) = vec![entry];
                earlier.iter().any(|selector| selector.covers(&part))
            })
    }

    fn covers(&self, other: &Self) -> bool {
        fn all<T>(ours: &[T], theirs: &[T], covers: impl Fn(&T, &T) -> bool) -> bool {
            let is_covered = |entry| ours.iter().any(|our| covers(our, entry));
            ours.is_empty() || (!theirs.is_empty() && theirs.iter().all(is_covered))
        }
        let takes_any = |patterns: &[String]| patterns.iter().any(|pattern| pattern == "*");
        all(&self.ports, &other.ports, u16::eq)
            && all(&self.networks, &other.networks, |our, their| our.contains(their))
            && all(&self.keys, &other.keys, String::eq)
            && (takes_any(&self.routes)
                || all(&self.routes, &other.routes, |our, their| covers_route(our, their)))
            && (takes_any(&self.models)
                || all(&self.models, &other.models, |our, their| covers_model(our, their)))
    }

    pub(super) fn names_models(&self) -> bool {
        !self.models.is_empty()
    }
}

fn covers_route(pattern: &str, route: &str) -> bool {
    matches_wildcards(pattern.as_bytes(), route.as_bytes())
}

/// Ollama ignores the case of a name, and takes it with or without this tag.
fn covers_model(pattern: &str, model: &str) -> bool {
    let model = model.to_lowercase();
    let [pattern, model] =
        [pattern, &model].map(|name| name.trim_end_matches(":latest").as_bytes());
    matches_wildcards(pattern, model)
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
