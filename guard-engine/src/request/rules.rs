//! Applies the rules for requests to a request's fields.

use std::sync::Arc;

use super::Draft;
use super::inspect::json_start;
use crate::detect::{Detector, ExchangeValues, Senders, ValueAccess, Vault};
use crate::dialect::{Encoding, Field, FieldKind, Role, Speakers, paths_at};
use crate::entities::EntityLookup;
use crate::error::{ClientFault, Interrupt};
use crate::gate::{Finding, scan_request};
use crate::policy::senders;
use crate::wire::edits::Edits;
use crate::wire::json::is_document;

/// Fields that the same rules read, and whose values may or may not be put back.
struct Group<'a> {
    rules: Arc<Detector>,
    is_restorable: bool,
    fields: &'a [Field],
}

impl Draft {
    /// Gives the masks and stand-ins. `speakers` is `None` if all of the text is the user's. While
    /// the draft [awaits entities](Self::awaits_entities), they are of no use.
    pub(super) fn apply_rules(
        &mut self,
        mut fields: Vec<Field>,
        speakers: Option<&Speakers>,
    ) -> Result<Edits, ClientFault> {
        let profile = self.info.inspected.profile.clone();
        let sender = |field: &Field| {
            speakers.map_or(Some(Role::User), |speakers| speakers.sender(field.span.start))
        };
        let reading = |field: &Field| {
            let rules = profile.requests_for(speakers.and_then(|all| all.at(field.span.start)));
            (rules, sender(field).is_some_and(|role| role != Role::System))
        };
        let key = |field: &Field| {
            let (rules, is_restorable) = reading(field);
            (Arc::as_ptr(rules), is_restorable)
        };
        let values = self.info.inspected.values.clone();
        if let Some(values) = values.as_ref().filter(|_| !self.has_sought_entities) {
            self.keep_sent(values, fields.iter().filter_map(|it| Some((sender(it)?, it))));
        }
        if speakers.is_some() {
            fields.sort_by_key(key);
        }
        let mut groups = Vec::new();
        for fields in fields.chunk_by(|one, next| speakers.is_none() || key(one) == key(next)) {
            let (rules, is_restorable) = reading(&fields[0]);
            let learnt = values.as_ref().and_then(|it| rules.with_entities(&it.tags, &mut 0));
            let rules = learnt.map_or_else(|| rules.clone(), |rules| self.readied(rules));
            groups.push(Group { rules, is_restorable, fields });
        }

        let edits = self.scan(&groups)?;
        let Some(values) = values else { return Ok(edits) };
        self.awaits_entities = !self.has_sought_entities && !values.tags.is_settled();
        // A client sends a restored value back in any role, and without the label that marked it.
        let recurring = values.vault.values();
        if self.awaits_entities || recurring.is_empty() {
            return Ok(edits);
        }
        for group in &mut groups {
            let rules = group.rules.with_values(&recurring).map(|rules| self.readied(rules));
            group.rules = rules.unwrap_or_else(|| group.rules.clone());
        }
        self.scan(&groups)
    }

    /// Gives the exchange a place for its own values, if its rules have a use for one.
    pub(super) fn prepare_values(&mut self) {
        let inspected = &mut self.info.inspected;
        if !inspected.profile.keeps_values() {
            return;
        }
        let values = inspected.values.get_or_insert_with(|| {
            let key = self.policy.pseudonym_key.as_ref().unwrap_or(&self.host.pseudonym_key);
            ExchangeValues::new(Vault::new(key, &self.info.caller.identity()))
        });
        if inspected.profile.seeks_entities() && inspected.entities.is_none() {
            let lookup = EntityLookup::new(&self.host, &self.policy, &self.waker, values);
            inspected.entities = Some(Arc::new(lookup));
        }
    }

    fn keep_sent<'a>(
        &self,
        values: &ExchangeValues,
        fields: impl Iterator<Item = (Role, &'a Field)>,
    ) {
        let wanted: Senders = self.info.inspected.profile.replies.senders();
        let mut decoded = Vec::new();
        let mut inner = Vec::new();
        for (role, field) in fields {
            let sender = senders([role]);
            let is_text = matches!(field.meaning, FieldKind::Whole(..) | FieldKind::Argument(..));
            if is_text && sender.overlap(wanted) {
                let text = field.encoding.decode(&self.body[field.span.clone()], &mut decoded);
                // A tool's result is often JSON, with escapes of its own.
                let encoding = if is_document(text) { Encoding::Escaped } else { Encoding::Raw };
                values.sent.add(sender, encoding.decode(text, &mut inner));
            }
        }
    }

    fn scan(&mut self, groups: &[Group<'_>]) -> Result<Edits, ClientFault> {
        let inspected = &mut self.info.inspected;
        let mut all = Edits::default();
        let mut found = Vec::new();
        let mut refusal = None;
        for Group { rules, is_restorable, fields } in groups {
            if rules.is_empty() {
                continue;
            }
            let access = inspected.values.clone().map(|values| ValueAccess {
                values,
                is_tagged: rules.seeks_entities() && !self.has_sought_entities,
                is_restorable: *is_restorable,
            });
            let (findings, edits) = scan_request(rules, access, &self.body, fields);
            found.extend(findings);
            match edits {
                Ok(edits) => all.append(edits),
                Err(Interrupt::Rule(message)) => refusal = refusal.or(Some(message)),
                Err(_) => refusal = refusal.or(Some(None)),
            }
        }
        self.add_findings(found);
        refusal.map_or(Ok(()), |message| Err(ClientFault::Filtered(message)))?;
        self.reserve(0)?;
        Ok(all)
    }

    /// Takes the findings of one scan of the body. Another scan may have found the same.
    fn add_findings(&mut self, mut found: Vec<Finding>) {
        found.sort_by_key(|finding| finding.offset);
        let offsets = Vec::from_iter(found.iter().map(|finding| finding.offset));
        let paths = paths_at(&self.body, json_start(&self.body), &offsets);
        let mut sums = Vec::new();
        for (finding, field) in found.into_iter().zip(paths) {
            Finding { field, ..finding }.add_to(&mut sums, usize::saturating_add);
        }
        for finding in sums {
            finding.add_to(&mut self.info.inspected.findings, usize::max);
        }
    }

    fn readied(&self, rules: Detector) -> Arc<Detector> {
        Arc::new(if self.body.len() > LONG_BODY { rules.with_sieve() } else { rules })
    }
}

/// From this length a sieve saves more time than it takes to build.
const LONG_BODY: usize = 256 * 1024;
