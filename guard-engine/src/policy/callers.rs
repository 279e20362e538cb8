//! The `[callers]` and `[quarantine]` tables.

use std::net::IpAddr;
use std::time::Duration;

use ipnet::IpNet;

use super::SpannedError;
use super::file::{CallersTable, Identity, QuarantineTable};
use super::values::{Strings, parse_each};
use crate::caller::{Caller, Offender, key_hash};

/// Callers who get nothing.
#[derive(Clone)]
pub(super) struct Revoked {
    keys: Vec<String>,
    networks: Vec<IpNet>,
}

#[derive(Clone)]
pub(crate) struct QuarantineConfig {
    /// Without this, only an operator bans.
    pub(crate) offences: Option<usize>,
    pub(crate) within: Duration,
    pub(crate) lasts: Duration,
    by: Option<Identity>,
    load_balancers: Vec<IpNet>,
    shared_keys: Vec<String>,
}

impl Revoked {
    pub(super) fn new(table: &CallersTable) -> Result<Self, SpannedError> {
        Ok(Self { keys: keys(&table.revoked_keys)?, networks: networks(&table.revoked_addresses)? })
    }

    pub(super) fn includes(&self, caller: &Caller) -> bool {
        caller.keys.iter().any(|key| self.keys.contains(key))
            || self.networks.iter().any(|network| network.contains(&caller.address))
    }
}

impl QuarantineConfig {
    pub(super) fn new(table: Option<&QuarantineTable>) -> Result<Self, SpannedError> {
        let offences = table.map(|table| table.offences.map_or(3, |count| count.0 as usize));
        let defaults = QuarantineTable::default();
        let table = table.unwrap_or(&defaults);
        Ok(Self {
            offences,
            within: Duration::from_millis(table.within_ms.map_or(600_000, |time| time.0)),
            lasts: Duration::from_millis(table.for_ms.map_or(900_000, |time| time.0)),
            by: table.by,
            load_balancers: networks(&table.load_balancers)?,
            shared_keys: keys(&table.shared_keys)?,
        })
    }

    /// A caller's own keys or, if it has none, its address.
    pub(crate) fn offenders(&self, caller: &Caller) -> Vec<Offender> {
        let keys = caller.keys.iter().cloned().map(Offender::Key);
        let keys: Vec<_> = keys.filter(|key| self.may_ban(key)).collect();
        let address =
            Some(Offender::Address(caller.address)).filter(|address| self.may_ban(address));
        if keys.is_empty() { Vec::from_iter(address) } else { keys }
    }

    /// What stands for many callers is never banned.
    pub(crate) fn may_ban(&self, offender: &Offender) -> bool {
        match offender {
            Offender::Key(key) => {
                self.by != Some(Identity::Address) && !self.shared_keys.contains(key)
            }
            Offender::Address(address) => {
                self.by != Some(Identity::Key)
                    && !address.is_loopback()
                    && !self.load_balancers.iter().any(|network| network.contains(address))
            }
        }
    }
}

pub(super) fn keys(list: &Strings) -> Result<Vec<String>, SpannedError> {
    let expected = "expected a key's SHA-256 in hex, as `printf %s KEY | sha256sum` prints it";
    parse_each(list, expected, key_hash)
}

pub(super) fn networks(list: &Strings) -> Result<Vec<IpNet>, SpannedError> {
    let network = |text: &str| text.parse().ok().or(text.parse::<IpAddr>().ok().map(IpNet::from));
    parse_each(list, "expected an address, or a range such as 10.0.0.0/8", network)
}
