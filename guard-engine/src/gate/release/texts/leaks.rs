//! Watches the reply's texts for its request's system prompt.

use super::{Text, Texts};
use crate::detect::{Action, Rule};
use crate::dialect::Kind;
use crate::error::{Breach, Interrupt};
use crate::gate::release::prompt_leak::PromptIndex;
use crate::gate::{Finding, ReplyContext};
use crate::task::{self, Task};

pub(super) enum SystemPrompt {
    Unwatched,
    /// Texts wait meanwhile, if a leak would end the reply.
    Indexing(Task<PromptIndex>),
    Indexed(PromptIndex),
}

impl SystemPrompt {
    #[inline]
    pub(super) fn memory(&self) -> usize {
        if let Self::Indexed(index) = self { index.memory() } else { 0 }
    }
}

impl Texts {
    pub(in crate::gate::release) fn index_system_prompt(&mut self) -> Result<(), Interrupt> {
        let ReplyContext { conversation, profile, .. } = &self.context;
        let Some(words) = profile.prompt_leak.as_ref().map(|rule| rule.words) else {
            return Ok(());
        };
        let cost = task::cost(
            conversation.system_prompt().map(str::len).sum(),
            INDEXING_NANOSECONDS_PER_BYTE,
        );
        let conversation = conversation.clone();
        let profile = profile.clone();
        self.system_prompt =
            SystemPrompt::Indexing(self.context.spawner().start(cost, move || {
                // The reply is masked by the time that it is compared, unless it spaces a secret oddly.
                let mut prompt = conversation.system_prompt().collect::<Vec<_>>().join("\n");
                if let Some(masked) =
                    profile.mask(prompt.as_bytes()).filter(|masked| masked != prompt.as_bytes())
                {
                    prompt = format!("{prompt}\n{}", String::from_utf8_lossy(&masked));
                }
                PromptIndex::new(&prompt, words)
            }));
        self.poll_index()
    }

    /// Once the index is there, it is given all that has come meanwhile.
    #[inline]
    pub(super) fn poll_index(&mut self) -> Result<(), Interrupt> {
        if let SystemPrompt::Indexing(task) = &mut self.system_prompt
            && let Some(index) = task.poll()?
        {
            self.system_prompt = SystemPrompt::Indexed(index);
            for number in 0..self.all.len() {
                self.watch_for_leak(number, 0)?;
            }
        }
        Ok(())
    }

    /// Reads a text from `offset` to its end.
    #[inline]
    pub(super) fn watch_for_leak(&mut self, number: usize, offset: usize) -> Result<(), Interrupt> {
        let SystemPrompt::Indexed(index) = &self.system_prompt else { return Ok(()) };
        let text = &mut self.all[number];
        if text.key.kind != Kind::Echo
            && let Some(start) = text.leak_matcher.push(index, &text.content[offset..], offset)
        {
            self.leak.get_or_insert((number, start));
            if self.stops_leaks() {
                return Err(Breach::PromptLeak.into());
            }
        }
        Ok(())
    }

    /// How much of a text cannot turn out to be the system prompt.
    #[inline]
    pub(super) fn free_of_leaks(&self, text: &Text) -> usize {
        match self.system_prompt {
            SystemPrompt::Indexing(_) if self.stops_leaks() => 0,
            SystemPrompt::Indexed(_) if !text.is_paused && self.stops_leaks() => {
                text.leak_matcher.pending().unwrap_or(usize::MAX)
            }
            _ => usize::MAX,
        }
    }

    pub(in crate::gate::release) fn prompt_leak_finding(&self) -> Option<Finding> {
        let rule = self.context.profile.prompt_leak.as_ref()?;
        let (text, _) = self.leak?;
        let finding =
            Finding::of(&Rule::new(&rule.name, rule.action), "response", self.all[text].key.kind);
        Some(Finding { monitor: rule.is_monitored, ..finding })
    }

    fn stops_leaks(&self) -> bool {
        let rule = self.context.profile.prompt_leak.as_ref();
        rule.is_some_and(|rule| rule.action != Action::Log && !rule.is_monitored)
    }
}

/// Most of that is sorting.
const INDEXING_NANOSECONDS_PER_BYTE: u64 = 200;
