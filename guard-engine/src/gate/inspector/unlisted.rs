//! A string of an event that no table lists. It is read in every way that a client might read it.

use super::Inspector;
use crate::detect::Syntax;
use crate::dialect::{Field, FieldKind, Kind, hash, is_base64, mix};
use crate::error::ServerFault;
use crate::gate::part::{EventPart, FieldSpan};
use crate::wire::json::is_document;

/// What an unlisted path has brought so far.
pub(super) struct History {
    /// The hash of its value, unless that has changed.
    constant: Option<u64>,
    /// It has had words, so a number in it is a part of a text.
    pub(super) has_prose: bool,
}

impl Inspector {
    /// Gives `None` if the string is complete, and changes its field to say so.
    pub(super) fn unlisted(
        &mut self,
        event: &[u8],
        field: &mut Field,
        has_listed_text: bool,
    ) -> Result<Option<EventPart>, ServerFault> {
        let text = field.encoding.decode(&event[field.span.clone()], &mut self.decoded);
        let choice = self.channels.choice(field.choice)?;
        let channel =
            self.channels.channel(choice, field.channel, Syntax::Plain, Kind::Unlisted)?;
        let list = (field.list != 0).then(|| !mix(field.list, field.choice));
        let list = list
            .map(|key| self.channels.channel(choice, key, Syntax::Plain, Kind::Unlisted))
            .transpose()?;
        let value = hash(text);
        let is_first = !self.histories.contains_key(&field.channel);
        let first = History { constant: Some(value), has_prose: false };
        let history = self.histories.entry(field.channel).or_insert(first);
        history.constant = history.constant.filter(|&constant| constant == value);
        let has_letter = text.iter().any(|byte| byte.is_ascii_alphabetic() || !byte.is_ascii());
        history.has_prose |= has_letter && !is_base64(text) && !text.contains(&b':');

        // Such as an id that every event repeats. A model's text does not begin that way.
        let is_label = !is_first && history.constant.is_some() && text.len() >= 4 && has_letter;
        if is_label || (text.ends_with(b"}") && text.contains(&b'"') && is_document(text)) {
            for fed in list.into_iter().chain([channel]) {
                self.channels.settle_channel(fed);
            }
            field.meaning = FieldKind::Whole(Syntax::Plain, Kind::Unlisted);
            return Ok(None);
        }

        self.token_echoes.note_text(Kind::Unlisted, text.len());
        // Ids wait for the text, which a string beside the known text says nothing about.
        if !has_listed_text {
            self.channels.grow(choice, text.len(), self.event);
        }
        let delta = self.channels.feed(channel, text, self.event);
        let in_list = list.map(|list| self.channels.feed(list, text, self.event));
        self.channels.scan(&mut self.whole, Syntax::Plain, text);
        let matches_alone = self.whole.touches(0..text.len());
        Ok(Some(EventPart::Unlisted { place: FieldSpan::of(field), delta, in_list, matches_alone }))
    }
}
