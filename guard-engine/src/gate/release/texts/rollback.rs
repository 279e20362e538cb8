//! Tells a client how much of what it has shown was not approved.

use serde::Serialize;

use super::{Text, Texts};
use crate::dialect::Kind;
use crate::error::{Breach, Interrupt};
use crate::gate::piece::Key;
use crate::gate::release::checks::Checks;

/// How much a client should take off the end of a text that it has shown.
#[derive(Serialize)]
pub(crate) struct Withdrawal {
    choice: u64,
    text: Kind,
    characters: usize,
}

impl Texts {
    pub(in crate::gate::release) fn withdrawals(
        &self,
        interrupt: &Interrupt,
        checks: &Checks,
    ) -> Vec<Withdrawal> {
        let withdrawal = |(number, text): (usize, &Text)| {
            let kept = match interrupt {
                Interrupt::Check(check) | Interrupt::Unanswered { check, .. } => {
                    checks.passed_by(check, number)
                }
                Interrupt::Breach(Breach::PromptLeak) => {
                    self.leak.filter(|(leaking, _)| *leaking == number)?.1
                }
                Interrupt::Breach(Breach::JsonSyntax | Breach::JsonSchema { .. })
                    if text.json.is_some() =>
                {
                    0
                }
                _ => return None,
            };
            let characters = text.content.get(kept..text.shown)?.chars().count();
            let Key { choice, kind, .. } = text.key;
            let is_shown = characters > 0 && !matches!(kind, Kind::Echo | Kind::Tokens);
            is_shown.then_some(Withdrawal { choice, text: kind, characters })
        };
        self.all.iter().enumerate().filter_map(withdrawal).collect()
    }
}
