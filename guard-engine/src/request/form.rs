//! A body that is no JSON. The files of a form stay as they are, and all else is plain text.

use std::sync::Arc;

use super::Draft;
use crate::detect::Syntax;
use crate::dialect::{Conversation, Field, FieldKind, Kind, is_prompt_key};
use crate::error::ClientFault;
use crate::wire::edits::Edits;
use crate::wire::multipart;

impl Draft {
    pub(super) fn judge_form(&mut self) -> Result<(), ClientFault> {
        let boundary = self.info.inspected.boundary.as_deref();
        let parts = boundary.and_then(|boundary| multipart::parts(&self.body, boundary));
        let length = self.body.len();
        let mut edits = Edits::default();
        if !self.info.inspected.profile.requests.is_empty() {
            let contents = parts.iter().flatten().map(|part| (part.content.clone(), part.is_file));
            let text = |span| Field::raw(span, FieldKind::Whole(Syntax::Plain, Kind::Echo));
            let mut fields = Vec::new();
            let mut at = 0;
            for (content, is_file) in contents.chain([(length..length, true)]) {
                // The headers between the parts have text too, such as a file's name.
                fields.push(text(at..content.start));
                at = content.end;
                if !is_file {
                    fields.push(text(content));
                }
            }
            edits = self.apply_rules(fields, None)?;
        }
        if self.awaits_entities {
            return Ok(());
        }
        if self.has_flows() && length > 0 {
            let mut text = Vec::new();
            for part in
                parts.iter().flatten().filter(|part| !part.is_file && is_prompt_key(&part.name))
            {
                edits.apply(&self.body, part.content.clone(), &mut text);
            }
            if parts.is_none() {
                edits.apply(&self.body, 0..length, &mut text);
            }
            self.reserve(4 * text.len())?;
            let request = serde_json::json!({"prompt": str::from_utf8(&text).unwrap_or_default()});
            self.info.inspected.conversation = Arc::new(Conversation::of(&request, true));
            self.tree = Some(request);
        }
        self.apply(&edits);
        Ok(())
    }
}
