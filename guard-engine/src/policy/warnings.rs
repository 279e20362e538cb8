//! What is valid in a policy, and was most likely not meant.

use std::collections::BTreeSet;

use super::file::{Mode, PolicyFile, RuleTable};
use super::rules::{self, Sources};
use super::{Contract, Policy, Protocol, ReadFile, Scorer, VerdictSettings, lists, read_text};
use crate::detect::Action;
use crate::detect::builtin::{self, Builtin};

pub(super) fn find(policy: &Policy, file: &PolicyFile, read: ReadFile<'_>) -> BTreeSet<String> {
    let mut warnings = BTreeSet::new();
    let tables = file.rule.iter().chain(file.scope.iter().flat_map(|scope| &scope.get_ref().rule));
    warnings.extend(tables.filter_map(|table| table_without_column(table.get_ref(), read)));
    warnings.extend(in_rules(&Sources::new(file, &Default::default())));
    warnings
        .extend(file.scope.iter().flat_map(|scope| in_rules(&Sources::new(file, scope.get_ref()))));
    warnings.extend(in_scopes(policy));
    let categories = file.verdict.iter().flat_map(|table| table.get_ref().unknown_categories());
    warnings.extend(categories.map(|code| {
        format!("the category {code} is unknown: Llama Guard has S1 to S14, and any other needs a `text`, or an adapter that brings it")
    }));

    let mut releases =
        file.scope.iter().map(|scope| &scope.get_ref().release).chain([&file.release]);
    if releases.any(|release| release.window.is_some())
        && policy.profiles().all(|profile| profile.contract != Contract::Window)
    {
        warnings.insert("window does nothing without contract = \"window\"".into());
    }
    let mut flows = policy.profiles().filter_map(|profile| profile.flows.as_ref());
    if policy.verdict().is_some_and(|verdict| !verdict.topics.is_empty())
        && !policy.checks().any(|name| name == VerdictSettings::CHECK)
        && !flows.any(|config| config.flows.needs.checks)
    {
        warnings
            .insert("topics never apply, since nothing asks for a verdict; see its `on`".into());
    }
    let has_sidecar = policy.verdict().is_some_and(|verdict| match &verdict.scorer {
        Scorer::Socket(_) => true,
        Scorer::Remote(remote) => remote.protocol == Protocol::GpuVerdict,
    });
    if policy.seeks_entities() && !has_sidecar {
        warnings.insert(
            "name, address, place and organization need the sidecar: run `gpu-verdict serve \
             --entities MODEL`, and give its socket in [verdict]. Until then such a rule refuses \
             with 503, or finds nothing if it has required = false"
                .into(),
        );
    }
    warnings
}

fn in_scopes(policy: &Policy) -> Vec<String> {
    let mut warnings = Vec::new();
    let mut earlier = Vec::new();
    let mut names = BTreeSet::new();
    for (selector, profile) in &policy.scopes {
        let name = profile.name.as_deref().unwrap_or_default();
        if selector.is_hidden_by(&earlier) {
            warnings.push(format!("no request can reach the scope {name:?}, since the first scope that fits wins; move it up"));
        }
        if !names.insert(name) {
            warnings
                .push(format!("two scopes are called {name:?}, so records cannot tell them apart"));
        }
        earlier.push(selector);
    }
    warnings
}

fn table_without_column(table: &RuleTable, read: ReadFile<'_>) -> Option<String> {
    let path = table.literals_file.as_ref().filter(|_| table.column.is_none())?;
    lists::looks_like_a_table(&read_text(path, read).ok()?).then(|| {
        format!(
            "{} looks like a table, but each whole line is taken as one literal; to read one of its \
             columns, set `column` to that column's name",
            path.get_ref()
        )
    })
}

fn in_rules(sources: &Sources<'_>) -> Vec<String> {
    let tables = || sources.enabled().map(|(number, table)| (number, table.get_ref()));
    let has_backspace = |table: &RuleTable| {
        table.regex.iter().flat_map(|list| &list.get_ref().0).any(|regex| regex.contains('\u{8}'))
    };
    let backspaces = tables().filter(|(_, table)| has_backspace(table)).map(|(number, table)| {
        let name = rules::name(table, number);
        format!("the regex of {name} has a backspace; for \\b, write it in single quotes")
    });

    let is_detected = |builtin: &Builtin, withholds: bool| {
        tables().any(|(_, table)| {
            (table.mode == Mode::Enforce && table.action != Action::Log) == withholds
                && rules::reads_replies(table)
                && table.detect.as_ref().is_some_and(|list| rules::names_builtin(list, builtin))
        })
    };
    let only_recorded = builtin::ALL.iter().filter(|detector| {
        detector.is_default
            && sources.defaults
            && is_detected(detector, false)
            && !is_detected(detector, true)
            && !sources.disabled.iter().any(|list| rules::names_builtin(list, detector))
    });
    let mut names = Vec::from_iter(only_recorded.map(|detector| detector.name.clone()));
    if names.len() > MAX_NAMES {
        let rest = names.drain(MAX_NAMES - 1..).count();
        names.push(format!("and {rest} more"));
    }
    let unmasked = (!names.is_empty()).then(|| {
        format!(
            "a rule that only logs or monitors takes the place of the default that masks {}; to keep \
             the mask, add a rule that masks it",
            names.join(", ")
        )
    });
    backspaces.chain(unmasked).collect()
}

const MAX_NAMES: usize = 6;
