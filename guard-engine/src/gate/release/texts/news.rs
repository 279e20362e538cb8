//! Tells flows what the model has said.

use super::Texts;
use crate::dialect::Kind;
use crate::flows::{Input, Needs};

impl Texts {
    /// What flows have not heard yet.
    pub(in crate::gate::release) fn news(&mut self, needs: &Needs) -> Vec<Input> {
        let mut inputs = Vec::new();
        for &number in self.active.iter().filter(|_| needs.growth) {
            let text = &mut self.all[number];
            let is_said = text.is_answer() || text.key.kind == Kind::Reasoning;
            if is_said && text.followed < text.content.len() {
                let before = std::mem::replace(&mut text.followed, text.content.len());
                inputs.push(Input::growth(&text.content, before));
            }
        }
        for choice in std::mem::take(&mut self.ended_choices).into_iter().filter(|_| needs.replies)
        {
            let mut answer = String::new();
            let mut unlisted = String::new();
            for text in
                self.all.iter_mut().filter(|text| text.key.choice == choice && text.is_answer())
            {
                text.reported = text.content.len();
                match text.key.kind {
                    Kind::Unlisted => unlisted.extend(["\n", &text.content]),
                    _ => answer += &text.content,
                }
            }
            answer += if answer.is_empty() { unlisted.trim_start() } else { &unlisted };
            inputs.push(Input::Reply(answer.into()));
        }
        inputs
    }
}
