//! What masking has to know about tool calls: whose arguments a text is, and so what is exempt.

use std::sync::Arc;

use crate::detect::Exempt;
use crate::dialect::{Field, FieldKind, Member, hash};
use crate::policy::Profile;

#[derive(Default)]
pub(super) struct ToolExemptions {
    /// Only if it exempts anything.
    profile: Option<Arc<Profile>>,
    /// The choice and channel of each call, with its tool.
    names: Vec<(u64, u64, Vec<u8>)>,
    refuses_masked: bool,
    pub(super) has_masked: bool,
}

impl ToolExemptions {
    pub(super) fn new(profile: &Arc<Profile>) -> Self {
        let Some(tools) = &profile.tools else { return Self::default() };
        let profile = tools.has_exemptions().then(|| profile.clone());
        Self { profile, refuses_masked: tools.refuses_masked, ..Self::default() }
    }

    /// A name may come after its arguments, so an event's names are read first.
    #[inline]
    pub(super) fn read_names(&mut self, event: &[u8], fields: &[Field]) {
        if self.profile.is_some() {
            for field in
                fields.iter().filter(|field| field.meaning == FieldKind::Member(Member::ToolName))
            {
                self.names.retain(|(choice, channel, _)| {
                    (*choice, *channel) != (field.choice, field.channel)
                });
                self.names.push((field.choice, field.channel, event[field.span.clone()].to_vec()));
            }
            self.names.drain(..self.names.len().saturating_sub(MAX_NAMES));
        }
    }

    pub(super) fn forget_names(&mut self) {
        self.names.clear();
    }

    /// With `has_items`, a choice is one call, whatever kind of event names it.
    pub(super) fn exempt(&self, field: &Field, has_items: bool) -> Option<Exempt> {
        let calls = || self.names.iter().rev().filter(|(choice, ..)| *choice == field.choice);
        let own = calls().find(|(_, channel, _)| *channel == field.channel);
        let (.., name) =
            own.or_else(|| calls().next().filter(|_| has_items && field.choice != 0))?;
        let wanted = self.profile.as_ref()?.tools.as_ref()?.exemptions(name);
        Some(match field.meaning {
            FieldKind::Argument(_, Some(key)) => {
                let own =
                    wanted.into_iter().filter(|(argument, _)| hash(argument.as_bytes()) == key);
                Exempt::throughout(own.map(|(_, rule)| rule))
            }
            _ => Exempt::arguments(wanted),
        })
    }

    #[inline]
    pub(super) fn must_refuse(&self) -> bool {
        self.has_masked && self.refuses_masked
    }
}

const MAX_NAMES: usize = 1024;
