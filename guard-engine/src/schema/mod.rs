//! JSON Schema, with bounds on what a client's schema can cost.

mod cache;

use std::collections::HashSet;
use std::time::Duration;

use jsonschema::error::ValidationErrorKind;
use jsonschema::paths::LocationSegment;
use jsonschema::{Draft, PatternOptions, ValidationError, Validator};
use regex_automata::nfa::thompson;
use serde_json::Value;

pub(crate) use self::cache::SchemaCache;
use crate::task;
use crate::wire::strict::MAX_STRUCTURE_DEPTH;

pub(crate) struct Schema {
    validator: Validator,
    cost: Cost,
    /// Kept if its patterns may backtrack, since their budget depends on the value.
    source: Option<Value>,
}

/// Where a value breaks its schema. It is made of the schema's words, and has none of the value's.
#[derive(Clone, Debug, Default)]
pub(crate) struct Mismatch {
    /// This is a JSON Pointer, with `*` for a key that the schema does not name.
    pub(crate) path: Option<String>,
    pub(crate) keyword: Option<String>,
}

impl Schema {
    /// A reference to anything outside the schema is an error. One that names no draft is read by
    /// the latest in which it is valid.
    pub(crate) fn new(schema: &Value) -> Result<Self, String> {
        let mut cost = Cost::default();
        cost.add(schema, 0, &mut HashSet::new());
        if !cost.is_allowed() {
            return Err(format!(
                "it has over {MAX_STRUCTURE_DEPTH} levels, {MAX_LINKS} references and combinations, \
                 or {MAX_PATTERNS} patterns"
            ));
        }
        let source = (cost.backtrackers > 0).then(|| schema.clone());
        Ok(Self { validator: build(schema, &cost, USUAL_BACKTRACKS)?, cost, source })
    }

    /// Estimates how long [`check`](Self::check) takes for a value of so many bytes.
    pub(crate) fn validation_cost(&self, length: usize) -> Duration {
        // References that refer to each other can double the work at each level.
        if self.cost.backtrackers > 0 || self.cost.links > 8 {
            return Duration::MAX;
        }
        task::cost(length + 16, 50 + 10 * self.cost.nodes as u64)
            + task::cost(self.cost.automata, 1)
    }

    /// Estimates the memory that it takes.
    fn size(&self) -> usize {
        let automata = self.cost.automata.min(AUTOMATA_BYTES);
        1024 + 512 * self.cost.nodes + 2 * self.cost.text + 4 * automata
    }

    /// Fails too if that depends on a match which has used up its share of the backtracking.
    pub(crate) fn check(&self, value: &Value) -> Result<(), Mismatch> {
        let sparing = self.source.as_ref().and_then(|schema| {
            let share = ALL_BACKTRACKS / (self.cost.backtrackers * texts_in(value)).max(1);
            (share < USUAL_BACKTRACKS).then(|| build(schema, &self.cost, share))
        });
        let sparing = sparing.transpose().map_err(|_| Mismatch::default())?;
        let validator = sparing.as_ref().unwrap_or(&self.validator);
        // Each link may be followed at each level of the value.
        with_stack((self.cost.links + 1) * (depth_of(value) + 1), || {
            if validator.is_valid(value) {
                return Ok(());
            }
            // To say where, the library tries every branch at every level of the value.
            let branches = (self.cost.links + 1).saturating_pow(depth_of(value).max(2) as u32);
            let error = (branches <= MAX_EXPLAINED_BRANCHES).then(|| validator.validate(value));
            Err(error.and_then(Result::err).as_ref().map(Mismatch::of).unwrap_or_default())
        })
    }
}

impl Mismatch {
    fn of(error: &ValidationError<'_>) -> Self {
        let named = HashSet::<&str>::from_iter(error.evaluation_path().as_str().split('/'));
        let step = |segment| match segment {
            LocationSegment::Property(key) if !named.contains(&*key) => "/*".to_owned(),
            // A key of digits looks like an index, and may be a number that the model knows.
            LocationSegment::Index(index) if index > 999 => "/*".to_owned(),
            segment => format!("/{segment}"),
        };
        let mut path = String::from_iter(error.instance_path().iter().map(step));
        if let ValidationErrorKind::Required { property: Value::String(missing) } = error.kind() {
            path = format!("{path}/{missing}");
        }
        Self { path: Some(path), keyword: Some(error.kind().keyword().to_owned()) }
    }
}

fn build(schema: &Value, cost: &Cost, backtracks: usize) -> Result<Validator, String> {
    let options = || {
        let patterns = PatternOptions::fancy_regex()
            .size_limit(AUTOMATA_BYTES / cost.regexes.max(3))
            .backtrack_limit(backtracks);
        jsonschema::options().offline().with_pattern_options(patterns)
    };
    // Building has much larger frames than validating.
    with_stack(64 * (cost.links + cost.depth), || {
        options().build(schema).or_else(|error| {
            let older = [Draft::Draft7, Draft::Draft4].into_iter();
            older
                .filter(|_| schema.get("$schema").is_none())
                .find_map(|draft| options().with_draft(draft).build(schema).ok())
                .ok_or_else(|| error.to_string())
        })
    })
}

/// The library recurses, and an overflow would abort the process. Untouched pages cost nothing.
fn with_stack<T>(kibibytes: usize, work: impl FnOnce() -> T) -> T {
    let bytes = (256 + kibibytes) << 10;
    stacker::maybe_grow(bytes, bytes, work)
}

#[derive(Default)]
struct Cost {
    /// The keywords that lead to another schema for the same value.
    links: usize,
    depth: usize,
    /// About how many automata its patterns compile to.
    regexes: usize,
    /// The places with a pattern that has look-around or a backreference.
    backtrackers: usize,
    /// Its JSON values, and the bytes in its strings.
    nodes: usize,
    text: usize,
    /// The bytes of its patterns' automata.
    automata: usize,
}

impl Cost {
    fn is_allowed(&self) -> bool {
        self.depth <= MAX_STRUCTURE_DEPTH && self.links <= MAX_LINKS && self.regexes <= MAX_PATTERNS
    }

    fn add<'a>(&mut self, schema: &'a Value, depth: usize, seen: &mut HashSet<&'a str>) {
        const LINKS: &str = "$ref $dynamicRef $recursiveRef allOf anyOf oneOf not if \
                             dependentSchemas dependencies";
        self.depth = self.depth.max(depth);
        self.nodes += 1;
        self.text += schema.as_str().map_or(0, str::len);
        if !self.is_allowed() {
            return;
        }
        if let Value::Object(members) = schema {
            let links = LINKS.split(' ').filter_map(|key| members.get(key));
            let links: usize = links.map(|link| 1 + link.as_array().map_or(0, Vec::len) / 16).sum();
            // Each doubles the work of those below it.
            let unevaluated = ["unevaluatedItems", "unevaluatedProperties"].into_iter();
            let unevaluated = unevaluated.filter(|&key| links > 0 && members.contains_key(key));
            self.links += links + unevaluated.count() * (MAX_LINKS / 16);
            let keyed = schema["patternProperties"].as_object().into_iter().flatten();
            for pattern in
                keyed.map(|(pattern, _)| pattern.as_str()).chain(schema["pattern"].as_str())
            {
                self.add_pattern(pattern, seen.insert(pattern));
            }
        }
        for part in inner(schema) {
            self.add(part, depth + 1, seen);
        }
    }

    fn add_pattern(&mut self, pattern: &str, is_new: bool) {
        let is_linear = pattern.len() < 64 * 1024
            && regex_syntax::ast::parse::Parser::new().parse(pattern).is_ok();
        self.backtrackers += usize::from(!is_linear);
        if is_new {
            // One that backtracks is compiled in pieces.
            self.regexes += if is_linear { 1 } else { pattern.len().div_ceil(16) };
            if self.automata < AUTOMATA_BYTES {
                self.automata += automaton_size(pattern);
            }
        }
    }
}

/// The library does not tell, so the pattern is compiled once more. One that cannot be, for its size
/// or its look-around, counts as large.
fn automaton_size(pattern: &str) -> usize {
    const LARGE: usize = 1 << 20;
    let config = thompson::Config::new().nfa_size_limit(Some(LARGE));
    let automaton = thompson::Compiler::new().configure(config).build(pattern);
    automaton.map_or(4 * LARGE, |automaton| automaton.memory_usage())
}

/// Counts strings and keys.
fn texts_in(value: &Value) -> usize {
    let here = value.as_object().map_or(usize::from(value.is_string()), |members| members.len());
    here + inner(value).map(texts_in).sum::<usize>()
}

fn depth_of(value: &Value) -> usize {
    inner(value).map(|part| 1 + depth_of(part)).max().unwrap_or(0)
}

fn inner(value: &Value) -> impl Iterator<Item = &Value> {
    let members = value.as_object().into_iter().flat_map(|members| members.values());
    members.chain(value.as_array().into_iter().flatten())
}

pub(crate) const MAX_LINKS: usize = 2000;
const MAX_EXPLAINED_BRANCHES: usize = 1000;
pub(crate) const MAX_PATTERNS: usize = 1000;
/// For all patterns of a schema together, which bounds the time to compile them.
const AUTOMATA_BYTES: usize = 32 << 20;
/// For one match, and for all that one value can need.
const USUAL_BACKTRACKS: usize = 100_000;
const ALL_BACKTRACKS: usize = 2_000_000;
