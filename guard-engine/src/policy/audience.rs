//! Which messages of a request a rule reads: its `roles` and `turns`.

use super::SpannedError;
use super::file::{RuleTable, Turns};
use super::rules::items;
use crate::detect::Senders;
use crate::dialect::{Role, Speaker};

/// By default a rule reads all.
#[derive(Clone, Copy, Default)]
pub(super) struct Audience<'a> {
    roles: Option<&'a [Role]>,
    turns: Turns,
}

impl<'a> Audience<'a> {
    pub(super) fn of(table: &'a RuleTable, reads_requests: bool) -> Result<Self, SpannedError> {
        let roles = table.roles.as_ref().map(|list| ("roles", list.span()));
        let turns = table.turns.as_ref().map(|turns| ("turns", turns.span()));
        if let Some((key, span)) = roles.or(turns).filter(|_| !reads_requests) {
            let message = format!("{key} chooses among a request's messages; add on = \"request\"");
            return Err(SpannedError::new(span, message));
        }
        Ok(Self {
            roles: table.roles.as_ref().map(|list| items(list, "roles")).transpose()?,
            turns: table.turns.as_ref().map_or(Turns::All, |turns| *turns.get_ref()),
        })
    }

    pub(super) fn includes(self, speaker: Speaker) -> bool {
        self.roles.is_none_or(|roles| roles.contains(&speaker.role))
            && (self.turns == Turns::All || !speaker.is_in_earlier_turn)
    }
}

pub(crate) fn senders(roles: impl IntoIterator<Item = Role>) -> Senders {
    Senders(roles.into_iter().fold(0, |all, role| all | 1 << role as u8))
}
