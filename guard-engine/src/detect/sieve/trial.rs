//! Tries the machines at one place in a text. A trial keeps no state and judges nothing, so it is
//! much cheaper than an attempt, and most places that the search finds end here.

use crate::detect::character::{self, Character};
use crate::detect::escape;
use crate::detect::machine::{Automaton, DEAD, Target};
use crate::detect::program::{Place, Program, Reading};

/// Tells whether all that begins at the first byte of `text` is sure to fail.
#[inline]
pub(in crate::detect) fn rules_out(program: &Program, before: &[u8], text: &[u8]) -> bool {
    if !text[0].is_ascii() {
        // The search may have marked the middle of a character.
        return text[0] & 0xc0 == 0x80 && Character::covers(before, text);
    }
    // All that can start inside a word can also start at its beginning.
    let place = if is_inside_word(before, text[0]) { Place::InAsciiWord } else { Place::WordStart };
    let starters = program.starters(Reading::Plain, place, text[0]);
    starters.iter().all(|&machine| fails(program, machine, before.last().copied(), text))
}

#[inline]
pub(super) fn is_inside_word(before: &[u8], byte: u8) -> bool {
    byte.is_ascii_alphanumeric()
        && before.last().is_some_and(u8::is_ascii_alphanumeric)
        && !escape::ends(before)
}

/// Tells the same of one machine. It gives up at any character that has another reading.
pub(in crate::detect) fn fails(
    program: &Program,
    machine: u32,
    before: Option<u8>,
    text: &[u8],
) -> bool {
    let text = &text[..text.len().min(MAX_TRIAL)];
    let machine = &program.machines[machine as usize];
    let mut state = machine.start(before);
    let mut at = 0;
    loop {
        if let Automaton::Dfa(dfa) = &machine.automaton {
            let (later, length) = dfa.run(state, &text[at..]);
            state = later;
            at += length;
        }
        let Some(&byte) = text.get(at).filter(|byte| byte.is_ascii()) else { return false };
        let spelling = if machine.traits.lower_case { byte.to_ascii_lowercase() } else { byte };
        let (next, ended) = machine.next(state, spelling);
        if next == DEAD && ended.is_empty() {
            return !character::is_mark(byte);
        }
        let leads_nowhere = |&pattern: &u32| match machine.targets[pattern as usize] {
            Target::Context(following) => {
                fails(program, following, text[..at].last().copied().or(before), &text[at..])
            }
            Target::Value(_) => false,
        };
        let (certain, is_spent) = machine.certain(next);
        let is_over = next == DEAD || is_spent;
        let may_be_passed_over = (is_over || !machine.is_regex()) && character::is_mark(byte);
        if may_be_passed_over || !certain.is_empty() || !ended.iter().all(leads_nowhere) {
            return false;
        }
        if is_over {
            return true;
        }
        state = next;
        at += 1;
    }
}

const MAX_TRIAL: usize = 48;
