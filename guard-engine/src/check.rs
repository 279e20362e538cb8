//! Checks that take longer than a token, such as a guard model.
//!
//! No method may block. An [`Inquiry`] wakes its session when it has an answer, and the gate joins
//! the answers of all checks.

use std::sync::Arc;
use std::task::{Poll, Waker};

pub use crate::detect::{Entity, EntityKind};
pub use crate::dialect::Turn;
use crate::policy::Policy;
pub use crate::policy::Verdict;

/// A source of judgements, shared by all sessions.
pub trait Check: Send + Sync {
    /// Takes on one exchange, or says that there is no capacity for it.
    fn open(
        &self,
        policy: &Arc<Policy>,
        conversation: &[Turn],
        waker: &Waker,
    ) -> Option<Box<dyn Inquiry>>;
}

/// One check's work on one exchange. Dropping it frees its capacity.
pub trait Inquiry: Send {
    /// Asks about the conversation that it was opened with.
    fn judge_prompt(&mut self);

    /// Asks about one of the reply's texts, after masking. `content` is all of that text so far,
    /// so an earlier question about it need not be answered.
    fn judge_reply(&mut self, text: usize, content: &str);

    /// Asks for the intent that is nearest to a text. It is the one category of a pass, if any is
    /// near enough. A check that knows no intents need not answer.
    fn find_intent(&mut self, _number: usize, _text: &str) {}

    /// Asks for the entities in a text, whose windows are separated by NULs and are to be read each
    /// by itself. The text is not masked. No other question is asked until this one is answered.
    fn find_entities(&mut self, _windows: &str) {}

    /// The answer to [`find_entities`](Self::find_entities), which is `None` if it cannot tell.
    fn poll_entities(&mut self) -> Poll<Option<Vec<Entity>>> {
        Poll::Ready(None)
    }

    /// The next answer, if one has come.
    fn poll(&mut self) -> Option<(Subject, Verdict)>;
}

/// What an answer is about.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Subject {
    /// The conversation.
    Prompt,
    /// The start of one of the reply's texts.
    Reply {
        /// The text's number.
        text: usize,
        /// How many of its bytes were judged.
        length: usize,
    },
    /// A text whose intent was asked for, by its number.
    Intent(usize),
}
