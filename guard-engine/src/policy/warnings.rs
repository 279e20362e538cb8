//! What is valid in a policy, and was most likely not meant.

use std::collections::BTreeSet;

use super::file::{Mode, PolicyFile, RuleTable};
use super::rules::{self, Sources};
use super::{Contract, Policy, Protocol, ReadFile, Scorer, VerdictSettings, lists, read_text};
use crate::detect::builtin::{self, Builtin};

pub(super) fn find(policy: &Policy, file: &PolicyFile, read: ReadFile<'_>) -> BTreeSet<String> {
    let mut warnings = BTreeSet::new();
    let tables = file.rule.iter().chain(file.scope.iter().flat_map(|scope| &scope.get_ref().rule));
    warnings.extend(tables.filter_map(|table| table_without_column(table.get_ref(), read)));
    warnings.extend(in_rules(&Sources::new(file, &Default::default())));
    warnings
        .extend(file.scope.iter().flat_map(|scope| in_rules(&Sources::new(file, scope.get_ref()))));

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

    let is_detected = |builtin: &Builtin, mode: Mode| {
        tables().any(|(_, table)| {
            table.mode == mode
                && rules::reads_replies(table)
                && table.detect.as_ref().is_some_and(|list| rules::names_builtin(list, builtin))
        })
    };
    let only_monitored = builtin::ALL.iter().filter(|detector| {
        detector.is_default
            && sources.defaults
            && is_detected(detector, Mode::Monitor)
            && !is_detected(detector, Mode::Enforce)
            && !sources.disabled.iter().any(|list| rules::names_builtin(list, detector))
    });
    let mut names = Vec::from_iter(only_monitored.map(|detector| detector.name.clone()));
    if names.len() > MAX_NAMES {
        let rest = names.drain(MAX_NAMES - 1..).count();
        names.push(format!("and {rest} more"));
    }
    let unmasked = (!names.is_empty()).then(|| {
        format!(
            "a rule in monitor mode takes the place of the default that masks {}; to keep the mask, \
             detect it in a second rule",
            names.join(", ")
        )
    });
    backspaces.chain(unmasked).collect()
}

const MAX_NAMES: usize = 6;
