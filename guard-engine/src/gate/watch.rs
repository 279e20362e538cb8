//! What would have stopped an exchange in monitor mode.

use std::sync::OnceLock;

use crate::error::{Interrupt, Stop};

/// The exchange reads on afterwards, so that its record has the later findings too.
#[derive(Default)]
pub(crate) struct Watch(OnceLock<Stop>);

impl Watch {
    /// Only the first counts.
    pub(crate) fn note(&self, stop: impl Into<Stop>) {
        self.0.get_or_init(|| stop.into());
    }

    #[inline]
    pub(crate) fn stop(&self) -> Option<&Stop> {
        self.0.get()
    }

    /// Fails with `interrupt`, unless there is a watch to note it.
    #[cold]
    pub(crate) fn excuse(watch: Option<&Self>, interrupt: Interrupt) -> Result<(), Interrupt> {
        let Some(watch) = watch else { return Err(interrupt) };
        watch.note(interrupt);
        Ok(())
    }
}
