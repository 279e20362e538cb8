//! Scans the request with the rules for replies, once a reply has ids that could spell it.

use std::sync::Arc;

use super::Inspector;
use crate::error::Interrupt;
use crate::gate::SentPrompt;
use crate::task::{self, Spawner, Task};

#[derive(Default)]
pub(super) struct PromptScan {
    prompt: Option<Arc<SentPrompt>>,
    state: State,
}

#[derive(Default)]
enum State {
    #[default]
    Unneeded,
    Needed,
    Running(Task<bool>),
    Clean,
    Masked,
}

impl PromptScan {
    pub(super) fn new(prompt: &Arc<SentPrompt>) -> Self {
        Self { prompt: Some(prompt.clone()), state: State::Unneeded }
    }

    pub(super) fn require(&mut self) {
        if matches!(self.state, State::Unneeded) && self.prompt.is_some() {
            self.state = State::Needed;
        }
    }

    /// There are new rules, so a scan that has found nothing is out of date.
    pub(super) fn repeat(&mut self) {
        if matches!(self.state, State::Running(_) | State::Clean) {
            self.state = State::Needed;
        }
    }

    /// Until the scan has ended, the answer is yes.
    pub(super) fn may_have_finding(&self) -> bool {
        !matches!(self.state, State::Unneeded | State::Clean)
    }

    fn conclude(&mut self, has_finding: bool) {
        self.state = if has_finding { State::Masked } else { State::Clean };
    }
}

impl Inspector {
    /// Whether no event may leave, since one has ids that may have to be emptied.
    #[inline]
    pub(in crate::gate) fn awaits_prompt_scan(&self) -> bool {
        matches!(self.prompt_scan.state, State::Needed | State::Running(_))
    }

    /// Scans on this thread, if that is needed.
    pub(in crate::gate) fn scan_prompt(&mut self) {
        if let Some(prompt) = self.prompt_scan.prompt.as_ref().filter(|_| self.awaits_prompt_scan())
        {
            self.prompt_scan.conclude(prompt.has_finding(&self.channels.detector));
        }
    }

    /// Starts the scan, on a worker if the prompt is long, and takes its result.
    pub(in crate::gate) fn poll_prompt_scan(&mut self, spawner: &Spawner) -> Result<(), Interrupt> {
        let scan = &mut self.prompt_scan;
        if let (State::Needed, Some(prompt)) = (&scan.state, scan.prompt.clone()) {
            let detector = self.channels.detector.clone();
            let cost = task::cost(prompt.memory(), Self::NANOSECONDS_PER_BYTE);
            scan.state = State::Running(spawner.start(cost, move || prompt.has_finding(&detector)));
        }
        if let State::Running(task) = &mut scan.state
            && let Some(has_finding) = task.poll()?
        {
            scan.conclude(has_finding);
        }
        Ok(())
    }
}
