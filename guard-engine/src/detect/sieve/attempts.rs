//! Steps sets of attempts with no text at hand, to learn what the machines can do.

use crate::detect::machine::{DEAD, Target};
use crate::detect::program::Program;

#[derive(Clone, Copy, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub(super) struct Attempt {
    pub(super) machine: u32,
    pub(super) state: u32,
}

/// Where a value may end, as seen from one byte.
#[derive(Clone, Copy, Eq, PartialEq)]
pub(super) enum MatchEnd {
    BeforeIt,
    AfterIt,
}

/// Appends the attempts that go on after an ASCII byte, or after the first byte of another
/// character. It may keep attempts that the matcher would not, and never the reverse.
#[inline(always)]
pub(super) fn step(
    program: &Program,
    attempt: Attempt,
    byte: u8,
    next: &mut Vec<Attempt>,
) -> Result<(), MatchEnd> {
    let machine = &program.machines[attempt.machine as usize];
    let spelling = if machine.traits.lower_case { byte.to_ascii_lowercase() } else { byte };
    let (state, ended) = machine.next(attempt.state, spelling);
    for &pattern in ended {
        step_after(program, machine.targets[pattern as usize], byte, next)?;
    }
    match (state != DEAD).then(|| machine.certain(state)) {
        None | Some(([], true)) => {}
        Some(([], false)) => next.push(Attempt { state, ..attempt }),
        Some(_) => return Err(MatchEnd::AfterIt),
    }
    Ok(())
}

fn step_after(
    program: &Program,
    matched: Target,
    byte: u8,
    next: &mut Vec<Attempt>,
) -> Result<(), MatchEnd> {
    let Target::Context(machine) = matched else { return Err(MatchEnd::BeforeIt) };
    for &state in program.machines[machine as usize].starts() {
        step(program, Attempt { machine, state }, byte, next)?;
    }
    Ok(())
}
