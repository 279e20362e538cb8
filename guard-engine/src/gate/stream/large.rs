//! Has a worker scan an event that is large enough to stall the thread.
//!
//! The whole stream goes with the event. A stand-in takes its place, which sends nothing and knows
//! enough to end the reply.

use super::Stream;
use crate::dialect::ProgressMark;
use crate::error::Interrupt;
use crate::gate::Finding;
use crate::gate::inspector::Inspector;
use crate::gate::outlet::Outlet;
use crate::gate::release::BegunCalls;
use crate::task::{self, Task};

/// What a stand-in keeps while a worker has the stream.
pub(super) struct LentStream {
    task: Task<(Box<Stream>, Result<(), Interrupt>)>,
    /// The events that have come meanwhile, and the body's end with whether it was framed.
    pub(super) later_events: Vec<Vec<u8>>,
    pub(super) end: Option<bool>,
    pub(super) is_revised: bool,
    pub(super) memory: usize,
    pub(super) marks: Vec<ProgressMark>,
    pub(super) findings: Vec<Finding>,
    pub(super) begun_calls: BegunCalls,
}

impl Stream {
    /// An event of more bytes than this is large.
    pub(in crate::gate) const MAX_SMALL_EVENT: usize = 32 * 1024;

    /// Takes a large event, or any event that follows one which a worker still has.
    #[cold]
    pub(in crate::gate) fn push_large(
        &mut self,
        event: Vec<u8>,
        outlet: &mut Outlet<'_>,
    ) -> Result<(), Interrupt> {
        self.check_size(event.len())?;
        if let Some(lent) = &mut self.lent {
            lent.memory += event.len();
            lent.later_events.push(event);
            return Ok(());
        }
        // What the last event has settled must have its turn before this one can fail the reply.
        self.poll(outlet)?;
        let stand_in = Self {
            first: self.first.clone(),
            has_text: true,
            repeated: self.repeated + self.repeated_by(&event),
            ..self.successor(outlet.contexts)
        };
        let mut stream = Box::new(std::mem::replace(self, stand_in));
        let cost = task::cost(event.len(), Inspector::NANOSECONDS_PER_BYTE);
        self.lent = Some(Box::new(LentStream {
            later_events: Vec::new(),
            end: None,
            is_revised: false,
            memory: stream.memory() + event.len(),
            marks: stream.marks().collect(),
            findings: stream.findings().collect(),
            begun_calls: stream.begun_calls(),
            task: outlet.contexts.first.spawner().start(cost, move || {
                let result = stream.scan_and_queue(&event);
                (stream, result)
            }),
        }));
        self.poll(outlet)
    }

    /// Takes the stream back if its worker is done, and tells it all that has happened meanwhile.
    #[cold]
    pub(super) fn poll_worker(&mut self, outlet: &mut Outlet<'_>) -> Result<(), Interrupt> {
        let Some(mut lent) = self.lent.take() else { return Ok(()) };
        let Some((stream, result)) = lent.task.poll()? else {
            self.lent = Some(lent);
            return outlet.barrier().map(drop);
        };
        *self = *stream;
        result?;
        if lent.is_revised {
            self.revise(outlet.contexts)?;
        }
        self.poll(outlet)?;
        for event in lent.later_events {
            self.push(&event, outlet)?;
        }
        lent.end.map_or(Ok(()), |is_framed| self.finish(is_framed, outlet))
    }

    fn scan_and_queue(&mut self, event: &[u8]) -> Result<(), Interrupt> {
        let effect = self.scan(event)?;
        let number = self.number(event, effect)?;
        let waiting = self.enqueue(number, event, effect);
        self.inspector.free_scratch();
        self.check_waiting(waiting)
    }
}
