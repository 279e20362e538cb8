//! Turns a seed into a story, a policy and a schedule, and plays them.

use std::panic::{AssertUnwindSafe, catch_unwind};

use fastrand::Rng;

use super::client::Reply;
use super::config::{Change, Config};
use super::coverage::{self, Cases};
use super::schedule::{Kind, Schedule};
use super::story::Story;
use super::violation::{Checked, Promise, Violation, require};
use super::world::World;

pub(super) struct Scenario {
    schedule: Schedule,
    story: Story,
    config: Config,
    rng: Rng,
}

/// One pass through the story.
struct Run {
    events: usize,
    replies: Vec<Reply>,
}

impl Scenario {
    pub(super) fn new(seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        let schedule = Schedule::new(&mut rng);
        let story = Story::new(&mut rng, !schedule.is_random(), seed % 4 == 3);
        let monitors = rng.u8(..12) < if schedule.change == Some(Change::Mode) { 8 } else { 1 };
        let config = Config::new(&mut rng, story.is_socket(), story.has_calls(), monitors);
        Self { schedule, story, config, rng }
    }

    /// Returns the cases that have occurred.
    pub(super) fn play(&self, is_traced: bool) -> Checked<Cases> {
        if is_traced {
            self.print();
        }
        catch_unwind(AssertUnwindSafe(|| self.play_all(is_traced))).unwrap_or_else(|_| {
            Err(Violation { promise: Promise::NoPanic, detail: "its message is above".into() })
        })
    }

    fn play_all(&self, is_traced: bool) -> Checked<Cases> {
        let mut cases = Cases::from([format!("schedule: {:?}", self.schedule.kind)]);
        let first = self.run(None, &mut cases, is_traced)?;
        if self.schedule.kind != Kind::Sweep {
            return Ok(cases);
        }
        for event in 0..first.events {
            if is_traced {
                println!("\nAgain, with a reload before event {event}:");
            }
            let again = self.run(Some(event), &mut cases, is_traced)?;
            if self.schedule.change == Some(Change::Unrelated) {
                compare(&first, &again, event)?;
            }
        }
        Ok(cases)
    }

    fn run(&self, reload_at: Option<usize>, cases: &mut Cases, is_traced: bool) -> Checked<Run> {
        let is_calm = self.schedule.kind != Kind::Rough;
        let mut world = World::new(&self.story, self.config, self.rng.clone(), is_calm, is_traced);
        let mut events = 0;
        if self.schedule.is_random() {
            self.schedule.play_randomly(&mut world)?;
        } else {
            events = self.schedule.play_by_event(&mut world, reload_at)?;
        }
        world.check_end()?;
        cases.extend(coverage::cases(&world));
        let replies = std::mem::take(&mut world.client.replies);
        world.close()?;
        Ok(Run { events, replies })
    }

    fn print(&self) {
        println!("{:?}\n{:?}", self.schedule, self.config);
        for (index, exchange) in self.story.exchanges.iter().enumerate() {
            let answer = exchange.answer.source();
            println!(
                "exchange {index}, {:?}: {:?} gets {answer:?}",
                exchange.format, exchange.prompt
            );
            for call in &exchange.calls {
                println!("    {} {} ({:?})", call.tool, call.arguments.source(), call.decision);
            }
        }
    }
}

/// The story says what text a masked reply has, but not in which events. Even those must not change.
fn compare(without_reload: &Run, with_reload: &Run, event: usize) -> Checked {
    for (before, after) in without_reload.replies.iter().zip(&with_reload.replies) {
        require!(
            !before.has_good_ending || before.body == after.body,
            Promise::ReloadKeepsBytes,
            "a reload before event {event} turns {:?} into {:?}",
            String::from_utf8_lossy(&before.body),
            String::from_utf8_lossy(&after.body)
        );
    }
    Ok(())
}
