//! What one exchange knows of its own texts, which no policy can know in advance.
//!
//! The [`Vault`] has the values that stand-ins replace, [`SentText`] what each role has sent, and
//! [`Tags`] the names and addresses that a model has found. All of it ends with the exchange.

mod finder;
mod sent;
mod tags;
mod vault;
mod windows;

use std::sync::Arc;

use self::finder::Finder;
pub(super) use self::finder::Found;
pub(crate) use self::sent::{Senders, SentText};
pub(crate) use self::tags::Tags;
pub use self::tags::{Entity, EntityKind};
pub(crate) use self::vault::Vault;
pub(crate) use self::windows::Cutter;

pub(crate) struct ExchangeValues {
    pub(crate) vault: Vault,
    pub(crate) sent: SentText,
    pub(crate) tags: Tags,
}

/// How one scanner uses its exchange's values.
#[derive(Clone)]
pub(crate) struct ValueAccess {
    pub(crate) values: Arc<ExchangeValues>,
    /// Whether its text goes to the model that finds entities.
    pub(crate) is_tagged: bool,
    /// Whether the values that it pseudonymizes may be put back. A system prompt's may not.
    pub(crate) is_restorable: bool,
}

/// What a scanner with a [`ValueAccess`] keeps of its text.
#[derive(Clone)]
pub(super) struct ValueScan {
    pub(super) access: ValueAccess,
    pub(super) finder: Finder,
    pub(super) cutter: Option<Cutter>,
}

impl ExchangeValues {
    pub(crate) fn new(vault: Vault) -> Arc<Self> {
        Arc::new(Self { vault, sent: SentText::default(), tags: Tags::default() })
    }

    pub(crate) fn memory(&self) -> usize {
        self.vault.memory() + self.sent.memory() + self.tags.memory()
    }
}

impl ValueAccess {
    /// Gives the access of a scanner that only looks for stand-ins, and for what was sent.
    pub(crate) fn reading(values: &Arc<ExchangeValues>) -> Self {
        Self { values: values.clone(), is_tagged: false, is_restorable: false }
    }
}

impl ValueScan {
    pub(super) fn new(access: ValueAccess) -> Self {
        Self { cutter: access.is_tagged.then(Cutter::default), finder: Finder::default(), access }
    }

    pub(super) fn reset(&mut self) {
        self.finder.clear();
        self.cutter = self.access.is_tagged.then(Cutter::default);
    }

    pub(super) fn push_decoded(&mut self, text: &[u8]) {
        if let Some(cutter) = &mut self.cutter {
            cutter.push(text, &self.access.values.tags);
        }
    }

    /// The text has ended, or nothing more is to wait for it.
    pub(super) fn settle(&mut self) {
        self.finder.settle();
        if let Some(cutter) = &mut self.cutter {
            cutter.flush(&self.access.values.tags);
        }
    }
}
