//! What flows have said, refused and escalated.

use serde::Serialize;

/// What flows have done about a request or its reply.
#[derive(Clone, Debug, Default)]
pub(crate) struct Decision {
    pub(crate) said: Vec<String>,
    pub(crate) refuses: bool,
    /// This flow was the first to speak or refuse.
    pub(crate) flow: Option<String>,
    pub(crate) escalations: Vec<Escalation>,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub(crate) struct Escalation {
    pub(crate) flow: String,
    pub(crate) reason: String,
}

impl Decision {
    /// Tells whether flows have replaced or refused the server's reply.
    pub(crate) fn intervenes(&self) -> bool {
        self.refuses || !self.said.is_empty()
    }

    /// Returns all that was said, with one utterance on each line.
    pub(crate) fn text(&self) -> Option<String> {
        (!self.said.is_empty()).then(|| self.said.join("\n"))
    }

    /// A request can have any number of new messages, and the limits are for all of them.
    pub(super) fn add(&mut self, later: Self) -> Result<(), String> {
        for text in later.said {
            self.say(text)?;
        }
        self.refuses |= later.refuses;
        self.flow = self.flow.take().or(later.flow);
        self.escalations.extend(later.escalations);
        self.escalations.truncate(MAX_ESCALATIONS);
        Ok(())
    }

    pub(super) fn say(&mut self, text: String) -> Result<(), String> {
        if self.said.iter().map(|utterance| utterance.len() + 64).sum::<usize>() + text.len()
            > MAX_SAID_BYTES
        {
            return Err(format!(
                "flows have said over {MAX_SAID_BYTES} bytes; look for one that never waits for the user"
            ));
        }
        self.said.push(text);
        Ok(())
    }

    pub(super) fn escalate(&mut self, escalation: Escalation) {
        // A match in a reply is found again at each token, while it is near the end.
        if self.escalations.len() < MAX_ESCALATIONS && !self.escalations.contains(&escalation) {
            self.escalations.push(escalation);
        }
    }

    pub(super) fn by(&mut self, flow: &str) -> &mut Self {
        self.flow.get_or_insert_with(|| flow.to_owned());
        self
    }
}

const MAX_SAID_BYTES: usize = 64 * 1024;

const MAX_ESCALATIONS: usize = 16;
