//! The keys of a rule that pseudonymizes, and the `[pseudonyms]` table.

use std::ops::Range;

use sha2::{Digest, Sha256};

use super::file::{PseudonymsTable, RuleTable, Side};
use super::{ReadFile, SpannedError, read_text};
use crate::detect::{Action, Landing, Rule};

/// Hosts must agree on the key, whatever editor has saved its file.
pub(super) fn key(
    table: &PseudonymsTable,
    read: ReadFile<'_>,
) -> Result<Option<[u8; 32]>, SpannedError> {
    let Some(path) = &table.key_file else { return Ok(None) };
    let secret = String::from_iter(read_text(path, read)?.split_whitespace());
    if secret.len() < MIN_KEY {
        let message = format!(
            "{} has fewer than {MIN_KEY} characters; make it with `openssl rand -hex 32`",
            path.get_ref()
        );
        return Err(SpannedError::new(path.span(), message));
    }
    Ok(Some(Sha256::digest(secret).into()))
}

pub(super) fn check(table: &RuleTable, span: Range<usize>) -> Result<(), SpannedError> {
    if table.action != Action::Pseudonymize {
        let message = "restore needs action = \"pseudonymize\"";
        return table
            .restore
            .as_ref()
            .map_or(Ok(()), |list| Err(SpannedError::new(list.span(), message)));
    }
    if table.on.as_ref().is_some_and(|on| !on.get_ref().0.contains(&Side::Request)) {
        return Err(SpannedError::new(span, "only a rule for requests can pseudonymize"));
    }
    match &table.replacement {
        Some(template)
            if table.on.as_ref().is_none_or(|on| !on.get_ref().0.contains(&Side::Response)) =>
        {
            Err(SpannedError::new(
                template.span(),
                "a stand-in takes no replacement; name the rule instead",
            ))
        }
        _ => Ok(()),
    }
}

/// `kind` is the name of the rule's detector, or else the one that the policy gives the rule.
pub(super) fn complete(rule: &mut Rule, table: &RuleTable, kind: Option<&str>) {
    let words = kind.unwrap_or_default().split(|character: char| !character.is_ascii_alphabetic());
    let words = Vec::from_iter(words.filter(|word| !word.is_empty()));
    rule.kind = if words.is_empty() { "VALUE".into() } else { words.join("_").to_uppercase() };
    rule.kind.truncate(MAX_KIND);
    rule.restores =
        table.restore.as_ref().map_or(vec![Landing::Text], |list| list.get_ref().0.clone());
}

const MIN_KEY: usize = 32;
const MAX_KIND: usize = 32;
