//! Colang 2 flows in front of the model.
//!
//! `syntax` compiles files into a `program`, and the `machine` runs it. A [`Dialogue`] is one
//! conversation's machine with the host's rails and actions. A [`Replay`] finds it from a request.

mod decision;
mod dialogue;
mod lint;
mod machine;
mod operators;
mod pattern;
mod program;
mod replay;
mod syntax;
mod value;

use std::sync::Arc;

pub(crate) use self::decision::{Decision, Escalation};
use self::dialogue::{CALL, GROWTH, REPLY};
pub(crate) use self::dialogue::{Dialogue, Input};
pub(crate) use self::machine::RunError;
use self::program::Program;
use self::replay::Cache;
pub(crate) use self::replay::Replay;
use self::value::Value;

/// A policy's flows, compiled.
pub(crate) struct Flows {
    program: Arc<Program>,
    /// This dialogue has been started already, if its start does not depend on the caller.
    common: Option<Dialogue>,
    cache: Cache,
    pub(crate) needs: Needs,
}

/// What flows want of the host, besides the user's messages.
#[derive(Clone)]
pub(crate) struct Needs {
    pub(crate) checks: bool,
    /// If flows need intents, this holds the names that they write out.
    pub(crate) intents: Option<Vec<String>>,
    pub(crate) calls: bool,
    pub(crate) growth: bool,
    pub(crate) replies: bool,
    /// No part of a reply may leave before all of it has been judged.
    pub(crate) buffering: bool,
}

impl Flows {
    /// Each file has a name and a text. The flows are started once, so that an error in that shows
    /// now.
    pub(crate) fn new(files: &[(String, String)], cache_bytes: usize) -> Result<Self, String> {
        let program = Arc::new(syntax::compile(files).map_err(|error| error.to_string())?);
        let mut dialogue = Dialogue::new(program.clone(), Value::dictionary(&[]));
        match dialogue.boot() {
            Err(error) if !dialogue.has_read_session() => return Err(error.to_string()),
            _ => {}
        }
        let needs = Needs {
            checks: program.has_checks,
            intents: program
                .has_intents
                .then(|| program.intents.iter().map(|intent| intent.to_string()).collect()),
            calls: program.tool_rails.is_some() || program.matches(CALL),
            growth: program.matches(GROWTH),
            replies: program.output_rails.is_some() || program.matches(REPLY),
            buffering: program.output_rails.is_some(),
        };
        Ok(Self {
            program,
            common: Some(dialogue).filter(Dialogue::is_common),
            cache: Cache::new(cache_bytes),
            needs,
        })
    }

    /// Returns warnings about what loads, but was most likely not meant.
    pub(crate) fn warnings(&self, has_sessions: bool) -> Vec<String> {
        let mut warnings = self.program.warnings();
        if self.program.reads_session && !has_sessions {
            warnings.push("flows read the session, which is empty without [flows.session]".into());
        }
        warnings
    }

    pub(crate) fn uncached(&self) -> Self {
        let program = self.program.clone();
        let common = self.common.clone();
        let needs = self.needs.clone();
        Self { program, common, cache: Cache::new(CACHE_BYTES), needs }
    }

    fn begin(&self, session: Value) -> Result<Dialogue, RunError> {
        let Some(mut dialogue) = self.common.clone() else {
            let mut dialogue = Dialogue::new(self.program.clone(), session);
            dialogue.boot()?;
            return Ok(dialogue);
        };
        dialogue.set_session(session);
        Ok(dialogue)
    }
}

pub(crate) const CACHE_BYTES: usize = 256 << 20;
const MAX_EVENT_STEPS: usize = 100_000;
const MAX_CONVERSATION_STEPS: usize = 2_000_000;
