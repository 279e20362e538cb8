//! Where a value lies, and which role that gives it.

use crate::dialect::field::{Source, mix};
use crate::dialect::role::{Kind, Object, Role};
use crate::dialect::table::{NodeId, Table};

#[derive(Clone, Copy)]
pub(super) struct Place {
    pub(super) node: Option<NodeId>,
    pub(super) role: Role,
    /// Whether the role is the place's own and not inherited.
    pub(super) is_listed: bool,
    /// The hash of its keys. All elements of an array share it.
    pub(super) path: u64,
    pub(super) is_in_list: bool,
    /// Its numbers are bytes of text.
    pub(super) is_bytes: bool,
    /// The hash of the tool argument that it lies in.
    pub(super) argument: Option<u64>,
}

impl Place {
    #[inline]
    pub(super) fn root(table: &Table) -> Self {
        Self {
            node: Some(Table::ROOT),
            role: table.role(Table::ROOT).unwrap_or(Role::Complete),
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

    /// Whether its numbers are known to be no token ids.
    pub(super) fn is_safe(self) -> bool {
        matches!(self.role, Role::Echo | Role::Payload | Role::Count | Role::Label)
    }

    #[inline]
    pub(super) fn mirror_source(self) -> Option<Source> {
        match self.role {
            Role::Tokens | Role::Alternatives | Role::Audio => Some(Source::Reply),
            Role::Shadow => Some(Source::Prompt),
            _ => None,
        }
    }

    /// What the strings are in a mirror that starts here.
    pub(super) fn kind_in_mirror(self) -> Kind {
        if self.role == Role::Shadow { Kind::Echo } else { Kind::Tokens }
    }

    #[inline]
    fn child(self, table: &Table, node: Option<NodeId>, step: u64, is_element: bool) -> Self {
        let listed = node.and_then(|node| table.role(node));
        let role = listed.unwrap_or_else(|| self.role.inherited(is_element));
        Self { node, role, is_listed: listed.is_some(), path: mix(self.path, step), ..self }
    }
}
