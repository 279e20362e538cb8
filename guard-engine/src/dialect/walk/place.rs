//! Where a value lies, and which role that gives it.

use crate::dialect::field::{Source, mix};
use crate::dialect::role::{Kind, Object, PathRole};
use crate::dialect::table::{NodeId, Table};

#[derive(Clone, Copy)]
pub(super) struct Position {
    pub(super) node: Option<NodeId>,
    pub(super) role: PathRole,
    /// This is set if the table lists the role for this place, which then does not inherit it.
    pub(super) is_listed: bool,
    /// This is the hash of the value's keys. All elements of an array share it.
    pub(super) path: u64,
    pub(super) is_in_list: bool,
    /// The value's numbers are bytes of text.
    pub(super) is_bytes: bool,
    /// This is the hash of the tool argument that the value lies in.
    pub(super) argument: Option<u64>,
}

impl Position {
    #[inline]
    pub(super) fn root(table: &Table) -> Self {
        Self {
            node: Some(Table::ROOT),
            role: table.role(Table::ROOT).unwrap_or(PathRole::Complete),
            is_listed: false,
            path: 0,
            is_in_list: false,
            is_bytes: false,
            argument: None,
        }
    }

    #[inline]
    pub(super) fn member(self, table: &Table, node: Option<NodeId>, step: u64) -> Self {
        self.child(table, node, step, false)
    }

    #[inline]
    pub(super) fn element(self, table: &Table) -> Self {
        let node = self.node.and_then(|node| table.elements(node));
        // Choices are separate answers, and spell nothing together.
        let is_choice = node.is_some_and(|node| table.object(node) == Some(Object::Choice));
        Self { is_in_list: !is_choice, ..self.child(table, node, 1, true) }
    }

    /// Tells whether the value's numbers are known not to be token ids.
    pub(super) fn is_safe(self) -> bool {
        matches!(self.role, PathRole::Echo | PathRole::Payload | PathRole::Count | PathRole::Label)
    }

    #[inline]
    pub(super) fn token_echo_source(self) -> Option<Source> {
        match self.role {
            PathRole::Tokens | PathRole::Alternatives | PathRole::Audio => Some(Source::Reply),
            PathRole::Shadow => Some(Source::Prompt),
            _ => None,
        }
    }

    /// Returns what the strings are in a token echo that starts here.
    pub(super) fn kind_in_token_echo(self) -> Kind {
        if self.role == PathRole::Shadow { Kind::Echo } else { Kind::Tokens }
    }

    #[inline]
    fn child(self, table: &Table, node: Option<NodeId>, step: u64, is_element: bool) -> Self {
        let listed = node.and_then(|node| table.role(node));
        let role = listed.unwrap_or_else(|| self.role.inherited(is_element));
        Self { node, role, is_listed: listed.is_some(), path: mix(self.path, step), ..self }
    }
}
