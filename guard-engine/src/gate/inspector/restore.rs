//! Puts the values of stand-ins back, in the texts that are about to leave.

use super::Inspector;
use crate::detect::{Detector, Landing, Masker, Restorer, Scanner};
use crate::dialect::{Field, FieldKind, Kind};
use crate::gate::part::{FieldSpan, Stretch};

/// Only what the model is known to have written is restored.
pub(super) fn landing(field: &Field) -> Option<Landing> {
    match field.meaning {
        FieldKind::Argument(..) => Some(Landing::Tools),
        FieldKind::Growing => Some(Landing::Text),
        FieldKind::Delta(_, kind) | FieldKind::Whole(_, kind) => match kind {
            Kind::Reasoning | Kind::Answer | Kind::Aside | Kind::Segment => Some(Landing::Text),
            Kind::ToolInput => Some(Landing::Tools),
            Kind::ToolName | Kind::Unlisted | Kind::Echo | Kind::Tokens => None,
        },
        _ => None,
    }
}

/// Returns a whole text, masked and restored.
pub(super) fn whole(
    (detector, scanner): (&Detector, &Scanner),
    mut masker: Masker,
    landing: Landing,
    text: &[u8],
) -> Vec<u8> {
    let mut restored = Vec::new();
    let mut restorer = Restorer::new(scanner.syntax(), landing);
    restorer.write(&mut masker, (detector, scanner), 0, text, &mut restored);
    restored
}

impl Inspector {
    /// Gives a channel its restorer, unless it has had text already.
    pub(super) fn add_restorer(&mut self, channel: usize, field: &Field) {
        let channel = &mut self.channels.channels[channel];
        if channel.scanner.len() == 0 {
            let restorer = |landing| Box::new(Restorer::new(channel.scanner.syntax(), landing));
            channel.restorer = landing(field).map(restorer);
        }
    }

    /// Returns whether the delta changes, and if so leaves the result in `masked`.
    pub(super) fn restore_delta(
        &mut self,
        event: &[u8],
        place: &FieldSpan,
        stretch: &Stretch,
    ) -> bool {
        let channel = &mut self.channels.channels[stretch.channel];
        let Some(restorer) = &mut channel.restorer else { return false };
        let text = place.encoding.decode(&event[place.span.clone()], &mut self.decoded);
        self.masked.clear();
        let rules = (&*self.channels.detector, &channel.scanner);
        restorer.write(&mut channel.masker, rules, stretch.range.start, text, &mut self.masked);
        channel.scanner.forget_before(stretch.range.end);
        self.masked != text
    }
}
