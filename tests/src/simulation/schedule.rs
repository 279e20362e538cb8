//! Chooses who acts next.

use std::time::Duration;

use fastrand::Rng;
use guard_engine::ServerEnd;

use super::config::Change;
use super::scorer::{Behaviour, DEADLINE};
use super::violation::{Checked, Promise, Violation, require};
use super::world::{Step, World};

#[derive(Clone, Copy, Debug)]
pub(super) struct Schedule {
    pub(super) kind: Kind,
    /// What its reloads mostly change. Without one, they change anything.
    pub(super) change: Option<Change>,
    pub(super) has_upgrade: bool,
    /// The operator decides before the server goes on.
    is_operator_quick: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Kind {
    /// Everyone acts in a random order and with random cuts, but nothing fails and nobody is late.
    Calm,
    /// The same, with disconnects, long stalls and checks that fail to answer.
    Rough,
    /// The server sends an event at a time, with a reload before each.
    ReloadAtEveryEvent,
    /// The story is played once for each event, with one reload before that event.
    Sweep,
}

impl Schedule {
    pub(super) fn new(rng: &mut Rng) -> Self {
        use Change::*;
        let kind = match rng.u8(..32) {
            0 => Kind::Sweep,
            1..5 => Kind::ReloadAtEveryEvent,
            5..20 => Kind::Calm,
            _ => Kind::Rough,
        };
        Self {
            kind,
            change: rng
                .choice([
                    Some(Unrelated),
                    Some(NewRule),
                    Some(NewRule),
                    Some(NewTools),
                    Some(Mode),
                    None,
                ])
                .unwrap(),
            has_upgrade: rng.u8(..4) == 0,
            is_operator_quick: rng.bool(),
        }
    }

    pub(super) fn is_random(self) -> bool {
        matches!(self.kind, Kind::Calm | Kind::Rough)
    }

    /// Takes random steps, and then lets everyone do their part.
    pub(super) fn play_randomly(self, world: &mut World<'_>) -> Checked {
        // Each party has a pace of its own, so that any of them can fall far behind.
        let paces = [(); 3].map(|()| world.rng.u32(1..40));
        // These are chances in 200. A call is short, so it gets a higher one.
        let usual_rate = world.rng.choice([0, 1, 4, 12]).unwrap();
        let rate_in_calls = world.rng.choice([4, 30]).unwrap();
        for _ in 0..world.rng.usize(..=world.story.size() / 20) {
            let rate = if has_call_begun(world) { rate_in_calls } else { usual_rate };
            let step = if world.rng.u8(..200) < rate {
                Step::Reload(self.draw_change(&mut world.rng, 2))
            } else {
                self.draw(world, paces)
            };
            world.take(step)?;
        }
        while let Some(step) = self.next_duty(world)? {
            world.take(step)?;
        }
        Ok(())
    }

    /// Lets everyone do their part, while the server sends an event at a time. `reload_at` is the
    /// event of a sweep's one reload. Returns the number of events.
    pub(super) fn play_by_event(
        self,
        world: &mut World<'_>,
        reload_at: Option<usize>,
    ) -> Checked<usize> {
        let upgrade_at = world.rng.usize(..60);
        // A rule is added only once, so without this it would nearly always come early.
        let unrelated_until = world.rng.usize(..world.story.events());
        let mut events = 0;
        while let Some(mut step) = self.next_duty(world)? {
            if let (Step::ServerSends(size), Some(index)) = (&mut step, world.server.answering()) {
                *size = world.story.exchanges[index].rest_of_event(world.server.sent[index]);
                if self.kind == Kind::ReloadAtEveryEvent {
                    let drawn = self.draw_change(&mut world.rng, 3);
                    let change = if events < unrelated_until { Change::Unrelated } else { drawn };
                    world.take(Step::Reload(change))?;
                } else if reload_at == Some(events) {
                    let change = self.draw_change(&mut world.rng, 1);
                    world.take(Step::Reload(change))?;
                }
                if self.has_upgrade && events == upgrade_at {
                    world.take(Step::Upgrade)?;
                }
                events += 1;
            }
            world.take(step)?;
        }
        Ok(events)
    }

    /// About one change in `rarity` is of the schedule's kind, and the others are unrelated.
    fn draw_change(self, rng: &mut Rng, rarity: u8) -> Change {
        if rng.u8(..rarity) > 0 {
            return Change::Unrelated;
        }
        let any = rng.choice([Change::NewRule, Change::NewTools, Change::Mode]).unwrap();
        self.change.unwrap_or(any)
    }

    fn draw(self, world: &mut World<'_>, [server, client, scorers]: [u32; 3]) -> Step {
        let is_asking = world.client.asking(world.story, &world.server).is_some();
        let has_time = world.now - world.start < DEADLINE / 2;
        let is_rough = self.kind == Kind::Rough;
        let rng = &mut world.rng;
        let scorer = rng.usize(..world.scorers.len().max(1));
        let size = if rng.u8(..4) == 0 { rng.usize(1..4) } else { rng.usize(1..500) };
        let party = rng.u32(..server + client + scorers);
        match rng.u16(..400) {
            0..14 if has_time => Step::Stall(Duration::from_millis(rng.u64(..300))),
            14..34 => Step::Wake,
            34..44 => Step::OperatorDecides,
            44..48 if self.has_upgrade => Step::Upgrade,
            48 if is_rough => Step::ClientLeaves,
            49 if is_rough => Step::ServerEnds(ServerEnd::Closed),
            50 if is_rough => Step::ServerEnds(ServerEnd::Broken),
            51..54 if is_rough => Step::Stall(DEADLINE * rng.choice([1, 1, 20, 40]).unwrap()),
            54..56 if is_rough => Step::ScorerAnswers(scorer, Behaviour::Error),
            56..62 if is_rough => Step::ScorerAnswers(scorer, Behaviour::Silent),
            62..66 if is_rough && world.story.is_http2 => {
                Step::ResetStream { is_by_client: rng.bool() }
            }
            200.. if is_asking => Step::ClientSends(size),
            _ if party < server => Step::ServerSends(size),
            _ if party < server + client => Step::ClientReads(size),
            _ => Step::ScorerAnswers(scorer, Behaviour::Honest),
        }
    }

    /// What someone who is neither late nor broken does next, until the session is over.
    fn next_duty(self, world: &World<'_>) -> Checked<Option<Step>> {
        let asked = world.scorers.iter().position(|scorer| !scorer.state().questions.is_empty());
        let can_send = world.server.answering().is_some() && world.session.reads_server();
        let can_decide = world.answerable_hold().is_some();
        let promise = Promise::ResourcesAreFreed;
        Ok(Some(match world.session.deadline() {
            _ if world.is_over => return Ok(None),
            _ if world.client.asking(world.story, &world.server).is_some() => {
                Step::ClientSends(usize::MAX)
            }
            _ if !world.in_flight.is_empty() => Step::ClientReads(usize::MAX),
            _ if let Some(scorer) = asked => Step::ScorerAnswers(scorer, Behaviour::Honest),
            _ if can_decide && (self.is_operator_quick || !can_send) => Step::OperatorDecides,
            _ if can_send => Step::ServerSends(2000),
            _ if world.client.has_all_replies() => {
                let must_be_idle = world.is_draining && world.is_calm && !world.story.is_socket();
                require!(!must_be_idle, promise, "a session with nothing to do delays an upgrade");
                Step::ClientLeaves
            }
            _ if world.has_asked_to_be_woken() => Step::Wake,
            Some(due) if due > world.now => Step::Stall(due - world.now),
            Some(_) => Step::Wake,
            None => return Err(Violation { promise, detail: "the session waits for ever".into() }),
        }))
    }
}

/// Whether the server is sending a reply, and has come to its calls.
fn has_call_begun(world: &World<'_>) -> bool {
    world.server.answering().is_some_and(|index| {
        world.story.exchanges[index].position_at(world.server.sent[index]).calls > 0
    })
}
