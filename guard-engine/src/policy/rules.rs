//! Turns `[[rule]]` tables and the defaults into a detector.

use std::ops::Range;
use std::sync::Arc;

use toml::Spanned;

use super::audience::{Audience, senders};
use super::file::{Mode, PolicyFile, RuleTable, ScopeTable, Side, UrlsTable};
use super::profile::PromptLeak;
use super::values::List;
use super::{ReadFile, SpannedError, lists, pseudonyms, read_text};
use crate::detect::builtin::{self, Builtin};
use crate::detect::{
    Action, Destinations, Detector, EntityKind, EntryLines, Exceptions, Options, Pattern,
    Replacement, Rule,
};
use crate::dialect::Speaker;

/// The parts of a policy that make one profile's rules.
pub(super) struct Sources<'a> {
    pub(super) tables: Vec<&'a Spanned<RuleTable>>,
    pub(super) defaults: bool,
    pub(super) disabled: Vec<&'a Spanned<List<String>>>,
    pub(super) urls: Option<&'a Spanned<UrlsTable>>,
    /// A rule for entities needs its answer, unless this or its own key says otherwise.
    requires_sidecar: bool,
}

impl<'a> Sources<'a> {
    pub(super) fn new(file: &'a PolicyFile, scope: &'a ScopeTable) -> Self {
        Self {
            tables: file.rule.iter().chain(&scope.rule).collect(),
            defaults: scope.defaults.or(file.defaults).unwrap_or(true),
            disabled: file.disable.iter().chain(&scope.disable).collect(),
            urls: scope.urls.as_ref().or(file.urls.as_ref()),
            requires_sidecar: file.verdict.as_ref().is_none_or(|it| it.get_ref().is_required()),
        }
    }

    /// The rules that are not disabled by name, each with its place among all.
    pub(super) fn enabled(&self) -> impl Iterator<Item = (usize, &'a Spanned<RuleTable>)> {
        let is_disabled = |name| self.disabled.iter().any(|list| list.get_ref().0.contains(name));
        let tables = self.tables.iter().copied().enumerate();
        tables.filter(move |(_, table)| !table.get_ref().name.as_ref().is_some_and(is_disabled))
    }
}

/// The rules for requests or for replies, before they are compiled.
pub(super) struct Rules<'a> {
    rules: Vec<(Rule, Vec<Pattern>)>,
    /// Each rule that comes from a table has that table's place and audience here.
    tables: Vec<(Range<usize>, Audience<'a>)>,
}

impl Rules<'_> {
    pub(super) fn compile(self) -> Result<Arc<Detector>, SpannedError> {
        Detector::new(self.rules).map_err(|(rule, error)| {
            SpannedError::new(self.tables.get(rule).map_or(0..0, |(span, _)| span.clone()), error)
        })
    }

    /// Gives a detector for each speaker whom some rule does not read.
    pub(super) fn compile_for_speakers(
        &self,
    ) -> Result<Vec<(Speaker, Arc<Detector>)>, SpannedError> {
        let mut detectors = Vec::new();
        for speaker in Speaker::all() {
            if self.tables.iter().any(|(_, audience)| !audience.includes(speaker)) {
                let all = self.rules.iter().zip(&self.tables);
                let listening = all.filter(|(_, (_, audience))| audience.includes(speaker));
                let (rules, tables) =
                    listening.map(|(rule, table)| (rule.clone(), table.clone())).unzip();
                detectors.push((speaker, Self { rules, tables }.compile()?));
            }
        }
        Ok(detectors)
    }
}

pub(super) fn gather<'a>(
    sources: &Sources<'a>,
    side: Side,
    read: ReadFile<'_>,
) -> Result<Rules<'a>, SpannedError> {
    let mut rules = Vec::new();
    let mut tables = Vec::new();
    // A rule that names a default detector takes its place.
    let mut replaced = Vec::new();
    let is_rule = |name: &str| {
        sources.tables.iter().any(|table| table.get_ref().name.as_deref() == Some(name))
    };
    for list in &sources.disabled {
        replaced.extend(builtins(list, is_rule).map_err(|mut error| {
            error.message += "; a rule can be disabled only if it has a `name`";
            error
        })?);
    }
    for (index, spanned) in sources.enabled() {
        let table = spanned.get_ref();
        check(table, spanned.span())?;
        let known_rules = rules.len();
        let tabled = Tabled { table, index, side, requires_sidecar: sources.requires_sidecar };
        replaced.extend(tabled.add_to(&mut rules, read)?);
        if side == Side::Request {
            let audience = Audience::of(table, rules.len() > known_rules)?;
            tables.resize(rules.len(), (spanned.span(), audience));
        } else {
            tables.resize(rules.len(), (spanned.span(), Audience::default()));
        }
    }
    if let Some(urls) = sources.urls.filter(|_| side == Side::Response) {
        rules.extend(links(urls)?);
    }
    if side == Side::Response && sources.defaults {
        for builtin in builtin::ALL.iter().filter(|builtin| builtin.is_default) {
            if !replaced.iter().any(|other| other.name == builtin.name) {
                rules.push((
                    Rule::new(&builtin.name, Action::Mask),
                    vec![Pattern::Builtin(builtin)],
                ));
            }
        }
    }
    Ok(Rules { rules, tables })
}

/// One `[[rule]]` table, as it applies to one side.
struct Tabled<'a> {
    table: &'a RuleTable,
    /// This is its place among all rules.
    index: usize,
    side: Side,
    requires_sidecar: bool,
}

impl Tabled<'_> {
    /// Adds its rules, and returns the built-in detectors among them.
    fn add_to(
        &self,
        rules: &mut Vec<(Rule, Vec<Pattern>)>,
        read: ReadFile<'_>,
    ) -> Result<Vec<&'static Builtin>, SpannedError> {
        let Self { table, side, .. } = *self;
        let on = table.on.as_ref().map(|on| items(on, "on")).transpose()?;
        let pseudonymizes = table.action == Action::Pseudonymize;
        let applies = |is_for_requests: bool| {
            let usual =
                if is_for_requests || pseudonymizes { Side::Request } else { Side::Response };
            on.map_or(side == usual, |on| on.contains(&side))
        };
        let is_other = |name: &str| name == SYSTEM_PROMPT || EntityKind::named(name).is_some();
        let mut detectors =
            table.detect.as_ref().map_or(Ok(Vec::new()), |list| builtins(list, is_other))?;
        detectors.retain(|builtin| applies(builtin.reads_requests));
        let (mut listed, lines) =
            if applies(false) { patterns(table, read)? } else { Default::default() };
        let mut entities = if applies(false) { entities(table) } else { Vec::new() };

        // Each detector is a rule of its own if it is to give its name to findings or stand-ins.
        if table.name.is_none() || pseudonymizes {
            for builtin in &detectors {
                rules.push((self.rule(Some(&builtin.name))?, vec![Pattern::Builtin(builtin)]));
            }
            for kind in entities.drain(..) {
                rules.push((
                    Rule { entities: vec![kind], ..self.rule(Some(kind.name()))? },
                    Vec::new(),
                ));
            }
        } else {
            listed.extend(detectors.iter().map(|builtin| Pattern::Builtin(builtin)));
        }
        if !listed.is_empty() || !entities.is_empty() {
            rules.push((Rule { entities, lines, ..self.rule(None)? }, listed));
        }
        Ok(detectors)
    }

    fn rule(&self, detector: Option<&str>) -> Result<Rule, SpannedError> {
        let table = self.table;
        let name = table
            .name
            .as_deref()
            .or(detector)
            .map_or_else(|| name(table, self.index), String::from);
        let action = match (table.action, self.side) {
            // A value that no stand-in has brought has nothing to be replaced by.
            (Action::Pseudonymize, Side::Response) => Action::Mask,
            (action, _) => action,
        };
        let mut rule = Rule {
            is_exact: table.exact,
            message: table.message.as_ref().map(|message| message.get_ref().as_str().into()),
            finds_disguises: table.disguises,
            is_required: table.required.as_ref().map_or(self.requires_sidecar, |it| *it.get_ref()),
            ..acting(&name, action, table.mode)
        };
        if rule.action == Action::Pseudonymize {
            pseudonyms::complete(&mut rule, table, detector.or(table.name.as_deref()));
        }
        if let Some(roles) = table.pass_if_sent.as_ref().filter(|_| self.side == Side::Response) {
            rule.pass_if_sent = senders(items(roles, "pass_if_sent")?.iter().copied());
        }
        add_exceptions_and_replacement(table, rule)
    }
}

pub(super) fn reads_replies(table: &RuleTable) -> bool {
    let usual = table.action != Action::Pseudonymize;
    table.on.as_ref().map_or(usual, |on| on.get_ref().0.contains(&Side::Response))
}

fn entities(table: &RuleTable) -> Vec<EntityKind> {
    let names = || table.detect.iter().flat_map(|list| &list.get_ref().0);
    let is_named = |kind: &EntityKind| names().any(|name| EntityKind::named(name) == Some(*kind));
    EntityKind::ALL.into_iter().filter(is_named).collect()
}

/// The last rule that detects the system prompt.
pub(super) fn prompt_leak(sources: &Sources<'_>) -> Result<Option<PromptLeak>, SpannedError> {
    let Some(table) = sources
        .enabled()
        .map(|(_, table)| table.get_ref())
        .filter(|table| detects_prompt(table))
        .last()
    else {
        return Ok(None);
    };
    if let Some(on) = table.on.as_ref().filter(|on| !on.get_ref().0.contains(&Side::Response)) {
        return Err(SpannedError::new(on.span(), "system_prompt reads only replies"));
    }
    Ok(Some(PromptLeak {
        name: table.name.as_deref().unwrap_or(SYSTEM_PROMPT).to_owned(),
        words: table.words.map_or(12, |words| words.0 as usize),
        // A mask would leave the rest of the prompt to be recited.
        action: if table.action == Action::Log { Action::Log } else { Action::Abort },
        is_monitored: table.mode == Mode::Monitor,
        message: table.message.as_ref().map(|message| message.get_ref().clone()),
    }))
}

fn detects_prompt(table: &RuleTable) -> bool {
    table.detect.iter().flat_map(|list| &list.get_ref().0).any(|name| name == SYSTEM_PROMPT)
}

/// What may be fetched as an image may also be linked to.
fn links(urls: &Spanned<UrlsTable>) -> Result<Vec<(Rule, Vec<Pattern>)>, SpannedError> {
    let UrlsTable { allow, images, action, mode } = urls.get_ref();
    if *action == Action::Pseudonymize {
        return Err(SpannedError::new(urls.span(), "[urls] can mask, abort or log"));
    }
    let mut rules = Vec::new();
    for (name, list) in [("image", images), ("link", allow)] {
        let Some(list) = list else { continue };
        let entries = [list].into_iter().chain(images).flat_map(|list| &list.get_ref().0);
        let allowed = Destinations::new(entries).map_err(|entry| {
            let forms =
                r#""example.com", "*.example.com", "https://example.com/docs" or "mailto:""#;
            SpannedError::new(list.span(), format_args!("{entry:?} is not of the form {forms}"))
        })?;
        let pattern = Pattern::Links { allowed: Arc::new(allowed), images_only: name == "image" };
        let rule = Rule { is_exact: true, is_for_links: true, ..acting(name, *action, *mode) };
        rules.push((rule, vec![pattern]));
    }
    match rules.is_empty() {
        true => {
            Err(SpannedError::new(urls.span(), "[urls] needs allow or images; [] allows nothing"))
        }
        false => Ok(rules),
    }
}

fn acting(name: &str, action: Action, mode: Mode) -> Rule {
    match mode {
        Mode::Enforce => Rule::new(name, action),
        Mode::Monitor => Rule { monitored: Some(action), ..Rule::new(name, Action::Log) },
    }
}

fn check(table: &RuleTable, span: Range<usize>) -> Result<(), SpannedError> {
    let has_literals = table.literals.is_some() || table.literals_file.is_some();
    if !has_literals && table.regex.is_none() && table.detect.is_none() {
        return Err(SpannedError::new(
            span,
            "a rule needs literals, literals_file, regex or detect",
        ));
    }
    if table.canary && !has_literals {
        return Err(SpannedError::new(span, "only literals can be canaries"));
    }
    if let Some(column) = table.column.as_ref().filter(|_| table.literals_file.is_none()) {
        return Err(SpannedError::new(
            column.span(),
            "column needs a literals_file to read it from",
        ));
    }
    if table.disguises && table.exact {
        return Err(SpannedError::new(span, "a rule cannot be exact and find disguises"));
    }
    pseudonyms::check(table, span)?;
    let aborts =
        table.action == Action::Abort || (detects_prompt(table) && table.action != Action::Log);
    if let Some(message) = table.message.as_ref().filter(|_| !aborts) {
        let hint = "message is for action = \"abort\"; the text of a mask is its replacement";
        return Err(SpannedError::new(message.span(), hint));
    }
    if let Some(roles) = table.pass_if_sent.as_ref().filter(|_| !reads_replies(table)) {
        return Err(SpannedError::new(
            roles.span(),
            "pass_if_sent is for a rule that reads replies",
        ));
    }
    if let Some(required) = table.required.as_ref().filter(|_| entities(table).is_empty()) {
        let message = "required is for a rule that detects name, address, place or organization";
        return Err(SpannedError::new(required.span(), message));
    }
    match &table.detect {
        Some(list) => items(list, "detect").map(drop),
        None => Ok(()),
    }
}

fn add_exceptions_and_replacement(table: &RuleTable, mut rule: Rule) -> Result<Rule, SpannedError> {
    if let Some(template) = &table.replacement {
        rule.replacement = Replacement::new(template.get_ref(), &rule.name).map_err(|unknown| {
            let message =
                format!("a replacement knows {{rule}} and {{last4}}, but not {{{unknown}}}");
            SpannedError::new(template.span(), message)
        })?;
    }
    if let Some(list) = &table.except {
        if list.get_ref().0.iter().any(|value| value.trim_matches([' ', '*']).is_empty()) {
            return Err(SpannedError::new(
                list.span(),
                "an exception needs more than spaces and *",
            ));
        }
        rule.exceptions = Exceptions::new(&list.get_ref().0);
    }
    Ok(rule)
}

/// The operator's own patterns, and the lines of those that come from a file.
fn patterns(
    table: &RuleTable,
    read: ReadFile<'_>,
) -> Result<(Vec<Pattern>, Option<Arc<EntryLines>>), SpannedError> {
    let mut lines = None;
    let options = Options { ignore_case: table.ignore_case, whole_word: table.whole_word };
    let mut sources = Vec::new();
    if let Some(list) = &table.literals {
        let literals = items(list, "literals")?;
        if literals.iter().any(|literal| literal.trim().is_empty()) {
            return Err(SpannedError::new(list.span(), "a blank literal would match everywhere"));
        }
        sources.push((literals.to_vec(), list.span()));
    }
    if let Some(path) = &table.literals_file {
        let text = read_text(path, read)?;
        let entries = match &table.column {
            None => lists::lines(&text),
            Some(name) => lists::column(&text, name.get_ref()).map_err(|fault| {
                SpannedError::new(name.span(), format_args!("{} {fault}", path.get_ref()))
            })?,
        };
        lines = Some(Arc::new(EntryLines::new(&entries)));
        let literals = Vec::from_iter(entries.into_iter().map(|(_, literal)| literal));
        if literals.iter().any(|literal| literal.contains(|c: char| c.is_control() && c != '\t')) {
            let message = format!("{} has control characters; save it as UTF-8", path.get_ref());
            return Err(SpannedError::new(path.span(), message));
        }
        if literals.is_empty() {
            let message = format!("{} has no literals", path.get_ref());
            return Err(SpannedError::new(path.span(), message));
        }
        sources.push((literals, path.span()));
    }

    let mut patterns = Vec::new();
    for (literals, span) in sources {
        if table.canary {
            patterns.extend(
                Pattern::canaries(&literals).map_err(|error| SpannedError::new(span, error))?,
            );
        }
        patterns.push(Pattern::Literals(literals, options));
    }
    if let Some(list) = &table.regex {
        for source in items(list, "regex")? {
            let pattern = Pattern::regex(source, options);
            patterns.push(pattern.map_err(|error| SpannedError::new(list.span(), error))?);
        }
    }
    Ok((patterns, lines))
}

/// A name must be a built-in's, unless it `is_other`.
fn builtins(
    list: &Spanned<List<String>>,
    is_other: impl Fn(&str) -> bool,
) -> Result<Vec<&'static Builtin>, SpannedError> {
    let names = &list.get_ref().0;
    let is_known = |name: &str| is_other(name) || builtin::ALL.iter().any(|b| b.is_called(name));
    if let Some(name) = names.iter().find(|name| !is_known(name)) {
        return Err(SpannedError::new(list.span(), no_such_detector(name)));
    }
    Ok(builtin::ALL.iter().filter(|builtin| names_builtin(list, builtin)).collect())
}

fn no_such_detector(name: &str) -> String {
    let others = EntityKind::ALL.into_iter().map(EntityKind::name).chain([SYSTEM_PROMPT]);
    let typed = name.to_lowercase();
    // A slip of the fingers comes first, and then a name with a word too many, as in `credit_card`.
    let rank = |known: &&str| {
        let distance = strsim::damerau_levenshtein(known, &typed);
        let has_word = typed.split(['_', '-', ' ']).any(|word| word == *known);
        (distance > 2, !has_word, !known.contains(&typed), distance)
    };
    let nearest = builtin::ALL.iter().flat_map(Builtin::names).chain(others).min_by_key(rank);
    format!("there is no detector {name:?}; did you mean {:?}?", nearest.unwrap_or_default())
}

pub(super) fn names_builtin(list: &Spanned<List<String>>, builtin: &Builtin) -> bool {
    list.get_ref().0.iter().any(|name| builtin.is_called(name))
}

/// `index` is its place among all rules.
pub(super) fn name(table: &RuleTable, index: usize) -> String {
    table.name.clone().unwrap_or_else(|| format!("rule-{}", index + 1))
}

/// An empty list would make a rule that silently never applies.
pub(super) fn items<'a, T>(list: &'a Spanned<List<T>>, key: &str) -> Result<&'a [T], SpannedError> {
    match list.get_ref().0.as_slice() {
        [] => Err(SpannedError::new(
            list.span(),
            format_args!("{key} is empty, so it would never apply"),
        )),
        items => Ok(items),
    }
}

const SYSTEM_PROMPT: &str = "system_prompt";
