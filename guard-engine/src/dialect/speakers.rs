//! Finds who speaks in each part of a request, for the rules that read only some messages.
//!
//! Only what is certain is reported. A bare prompt, a role that is not known and a message that
//! names two have no speaker, and every rule reads them.

use std::ops::Range;

use serde::Deserialize;

use super::children::{Child, children, elements};
use super::conversation::is_key;
use super::request::Section;

#[derive(Clone, Copy, Debug, Deserialize, Eq, PartialEq)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Role {
    #[serde(alias = "developer")]
    System,
    User,
    Assistant,
    #[serde(alias = "function")]
    Tool,
}

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) struct Speaker {
    pub(crate) role: Role,
    /// The latest turn begins with the user's last message. A system prompt belongs to every turn.
    pub(crate) is_in_earlier_turn: bool,
}

#[derive(Default)]
pub(crate) struct Speakers {
    /// The parts are in order, and none overlaps another. The same holds for the bare prompts.
    parts: Vec<(Range<usize>, Speaker)>,
    bare_prompts: Vec<Range<usize>>,
    /// The request refers to earlier turns that only the server has.
    pub(crate) has_stored_history: bool,
}

impl Speaker {
    pub(crate) fn all() -> impl Iterator<Item = Self> {
        let roles = [Role::System, Role::User, Role::Assistant, Role::Tool].into_iter();
        roles.flat_map(|role| {
            [false, true].map(|is_in_earlier_turn| Self { role, is_in_earlier_turn })
        })
    }
}

impl Speakers {
    /// `body` has valid JSON at `start`.
    pub(crate) fn of(body: &[u8], start: usize) -> Self {
        let mut speakers = Self::default();
        let end = speakers.read_request(body, start, true);
        // Binary tensors follow the JSON, and are prompts like those inside it.
        speakers.bare_prompts.push(end..body.len());
        speakers
    }

    /// Each part takes at least two of a request's tokens.
    pub(crate) fn max_size(tokens: usize) -> usize {
        tokens / 2 * size_of::<(Range<usize>, Speaker)>()
    }

    pub(crate) fn at(&self, offset: usize) -> Option<Speaker> {
        let (part, speaker) =
            self.parts.get(self.parts.partition_point(|(part, _)| part.end <= offset))?;
        part.contains(&offset).then_some(*speaker)
    }

    /// Returns who has sent the text. A prompt that names no role is taken for the user's.
    pub(crate) fn sender(&self, offset: usize) -> Option<Role> {
        let bare = self.bare_prompts.get(self.bare_prompts.partition_point(|it| it.end <= offset));
        let is_bare = bare.is_some_and(|prompt| prompt.contains(&offset));
        if is_bare { Some(Role::User) } else { self.at(offset).map(|speaker| speaker.role) }
    }

    /// Returns where its last member ends.
    fn read_request(&mut self, body: &[u8], start: usize, is_top: bool) -> usize {
        let mut end = body.len();
        for Child { key, value } in children(body, start) {
            end = value.end;
            let is_in = |section: Section| section.keys().any(|known| is_key(&key, known));
            if is_in(Section::Instructions) {
                self.push(value, Role::System);
            } else if is_in(Section::Prompt) {
                self.read_messages(body, value);
            } else if is_in(Section::Affix) {
                self.bare_prompts.push(value);
            } else if is_in(Section::Stored) {
                let is_given = |link: Range<usize>| !matches!(&body[link], b"null" | b"\"\"");
                self.has_stored_history |= elements(body, value).any(is_given);
            } else if is_top && is_in(Section::Nested) {
                for request in elements(body, value) {
                    self.read_request(body, request.start, false);
                }
            }
        }
        end
    }

    fn read_messages(&mut self, body: &[u8], list: Range<usize>) {
        let first = self.parts.len();
        let mut last_question = first;
        let mut after_last_answer = first;
        for message in elements(body, list) {
            let Some(role) = role_of(body, message.start) else {
                self.has_stored_history |=
                    labels(body, message.start, "type") == ["item_reference"];
                if labels(body, message.start, "role").is_empty() {
                    self.bare_prompts.push(message);
                }
                continue;
            };
            let start = self.parts.len();
            let has_own_words = self.read_message(body, message, role);
            match role {
                Role::User if has_own_words => last_question = start,
                Role::Assistant => after_last_answer = self.parts.len(),
                _ => {}
            }
        }
        for index in first..last_question {
            let speaker = &mut self.parts[index].1;
            speaker.is_in_earlier_turn = match speaker.role {
                Role::System => false,
                // No model has answered it yet, so this may be the first request to have it.
                Role::Tool => index < after_last_answer,
                Role::User | Role::Assistant => true,
            };
        }
    }

    /// Anthropic's API has a tool's result inside a message of the user's. Returns whether the
    /// message has anything else.
    fn read_message(&mut self, body: &[u8], message: Range<usize>, role: Role) -> bool {
        let contents = children(body, message.start).filter(|child| is_key(&child.key, "content"));
        let mut at = message.start;
        let mut has_own_words = false;
        for part in contents.flat_map(|content| elements(body, content.value)) {
            match &labels(body, part.start, "type")[..] {
                [] => has_own_words = true,
                [kind] if !kind.ends_with("tool_result") => has_own_words = true,
                kinds => {
                    self.push(at..part.start, role);
                    at = part.end;
                    if kinds.len() == 1 {
                        self.push(part, Role::Tool);
                    }
                }
            }
        }
        self.push(at..message.end, role);
        has_own_words
    }

    fn push(&mut self, part: Range<usize>, role: Role) {
        self.parts.push((part, Speaker { role, is_in_earlier_turn: false }));
    }
}

fn role_of(body: &[u8], message: usize) -> Option<Role> {
    let roles = labels(body, message, "role");
    let kinds = labels(body, message, "type");
    match (&roles[..], &kinds[..]) {
        ([role], [] | [_]) if kinds.iter().all(|kind| kind == "message") => {
            Role::deserialize(serde_json::Value::from(role.as_str())).ok()
        }
        // In the Responses API, an item's type stands for its role.
        ([], [kind]) if kind.ends_with("_output") => Some(Role::Tool),
        ([], [kind]) if kind == "function_call" || kind == "reasoning" => Some(Role::Assistant),
        _ => None,
    }
}

/// Returns the first two values under any spelling of a key. One that is no string is empty.
fn labels(body: &[u8], object: usize, key: &str) -> Vec<String> {
    let members = children(body, object).filter(|child| is_key(&child.key, key));
    members
        .take(2)
        .map(|child| serde_json::from_slice(&body[child.value]).unwrap_or_default())
        .collect()
}
