//! What masking has to know about tool calls: whose arguments a text is, and so what is exempt.

use crate::detect::{Detector, Exempt};
use crate::dialect::{Field, FieldKind, Member, hash};
use crate::policy::{Exemption, Profile};

#[derive(Default)]
pub(super) struct ToolExemptions {
    /// Each has its rule's number in the reply's detector.
    all: Vec<Exemption>,
    /// How many rules of that detector have been given their exemptions.
    known_rules: usize,
    /// The choice and channel of each call, with its tool.
    names: Vec<(u64, u64, Vec<u8>)>,
    refuses_masked: bool,
    pub(super) has_masked: bool,
}

impl ToolExemptions {
    pub(super) fn new(profile: &Profile) -> Self {
        let tools = profile.tools.as_ref();
        Self {
            all: tools.map(|tools| tools.exemptions.clone()).unwrap_or_default(),
            known_rules: profile.replies.rule_count(),
            refuses_masked: tools.is_some_and(|tools| tools.refuses_masked),
            ..Self::default()
        }
    }

    /// A later call is exempt from a rule only if each policy that has the rule says so.
    /// `detector` has been extended by the rules of `profile`.
    pub(super) fn revise(&mut self, profile: &Profile, detector: &Detector) {
        let numbers = detector.numbers_of(&profile.replies);
        let renumber = |exemption: &Exemption| {
            Some(Exemption { rule: numbers[exemption.rule]?, ..exemption.clone() })
        };
        let granted: Vec<_> =
            profile.tools.iter().flat_map(|tools| &tools.exemptions).filter_map(renumber).collect();
        self.all.retain(|old| granted.contains(old) || !numbers.contains(&Some(old.rule)));
        self.all.extend(granted.into_iter().filter(|new| new.rule >= self.known_rules));
        self.known_rules = detector.rule_count();
        // A call that has been masked already finishes under the policy that it began with.
        let refuses_masked = profile.tools.as_ref().is_some_and(|tools| tools.refuses_masked);
        self.has_masked &= self.refuses_masked;
        self.refuses_masked |= refuses_masked;
    }

    /// A name may come after its arguments, so an event's names are read first.
    #[inline]
    pub(super) fn read_names(&mut self, event: &[u8], fields: &[Field]) {
        if self.all.is_empty() {
            return;
        }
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

    pub(super) fn forget_names(&mut self) {
        self.names.clear();
    }

    /// With `has_items`, a choice is one call, whatever kind of event names it.
    pub(super) fn exempt(&self, field: &Field, has_items: bool) -> Option<Exempt> {
        let calls = || self.names.iter().rev().filter(|(choice, ..)| *choice == field.choice);
        let call = calls().find(|(_, channel, _)| *channel == field.channel);
        let (.., name) =
            call.or_else(|| calls().next().filter(|_| has_items && field.choice != 0))?;
        let wanted = self.all.iter().filter(|exemption| exemption.tool.as_bytes() == name);
        Some(match field.meaning {
            FieldKind::Argument(_, Some(key)) => {
                let for_key = wanted.filter(|exemption| hash(exemption.argument.as_bytes()) == key);
                Exempt::throughout(for_key.map(|exemption| exemption.rule))
            }
            _ => Exempt::arguments(
                wanted.map(|exemption| (exemption.argument.clone(), exemption.rule)).collect(),
            ),
        })
    }

    #[inline]
    pub(super) fn must_refuse(&self) -> bool {
        self.has_masked && self.refuses_masked
    }
}

const MAX_NAMES: usize = 1024;
