//! What the policy says about the daemon itself: where it guards, and what it keeps.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::num::NonZeroU16;

use serde::Deserialize;
use toml::Spanned;

use super::file::PolicyFile;
use super::pods::PodSelector;
use super::values::{Between, Size};
use super::{ReadFile, SpannedError, read_text};

/// The settings that a driver acts on.
#[derive(Clone)]
#[non_exhaustive]
pub struct Service {
    /// The `[[protect]]` tables, apart from those with `pods`.
    pub protected: Vec<Protected>,
    /// The `[[protect]]` tables with `pods`.
    pub protected_pods: Vec<ProtectedPods>,
    /// Whether the ports stay shut while the daemon is down. Never in monitor mode.
    pub refuses_when_down: bool,
    /// Whether a new listener on a followed port is shut until the daemon has looked at it.
    pub has_gate: bool,
    /// Whether requests over a veth are capped in XDP, and not in tc.
    pub uses_xdp: bool,
    /// Whether a server's tokens may reach the daemon without TCP.
    pub uses_shortcut: bool,
    /// The `[audit]` table.
    pub audit: AuditSettings,
    /// Where metrics are served, unless they are off.
    pub metrics: Option<SocketAddr>,
}

/// One port to guard.
#[derive(Clone, PartialEq)]
#[non_exhaustive]
pub struct Protected {
    /// This is the port as the server sees it, and not as a container publishes it.
    pub port: u16,
    /// The network namespaces that it is in.
    pub place: Place,
    /// These are present if the server ends TLS itself.
    pub tls: Option<TlsFiles>,
}

/// One port to guard in Kubernetes pods.
#[derive(Clone, PartialEq)]
#[non_exhaustive]
pub struct ProtectedPods {
    /// This is the container's port, and not a service's.
    pub port: u16,
    /// The pods that it is in.
    pub pods: PodSelector,
    /// These are present if the server ends TLS itself.
    pub tls: Option<TlsFiles>,
}

/// Which network namespaces are meant.
#[derive(Clone, Debug, Eq, PartialEq)]
pub enum Place {
    /// The daemon's own.
    Host,
    /// The namespace of every process of this name.
    Process(String),
    /// The one at this path.
    Namespace(String),
}

/// The certificates and keys of a port, each in PEM.
#[derive(Clone, PartialEq)]
#[non_exhaustive]
pub struct TlsFiles {
    /// The server's chain and key.
    pub identity: (String, String),
    /// If clients must show a certificate, what it must be signed by.
    pub client_ca: Option<String>,
    /// The chain and key that the guard shows the server, if that asks.
    pub client_identity: (String, String),
}

/// How the audit log is kept.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct AuditSettings {
    /// The size at which a new file is begun.
    pub rotate_bytes: u64,
    /// How many full files stay.
    pub keep: usize,
    /// Whether requests are refused while records cannot be written.
    pub refuses_when_full: bool,
    /// Where a copy of each record goes.
    pub syslog: Option<Syslog>,
}

/// A receiver of RFC 5424 messages.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Syslog {
    /// A name or an address.
    pub host: String,
    /// Its TCP port.
    pub port: u16,
    /// Whether it speaks TLS.
    pub is_tls: bool,
    /// A CA in PEM, for when the system's roots will not do.
    pub ca: Option<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct ProtectTable {
    port: NonZeroU16,
    process: Option<String>,
    netns: Option<String>,
    pods: Option<PodSelector>,
    tls: Option<TlsTable>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct TlsTable {
    cert_file: Spanned<String>,
    key_file: Spanned<String>,
    client_ca_file: Option<Spanned<String>>,
    client_cert_file: Option<Spanned<String>>,
    client_key_file: Option<Spanned<String>>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct AuditTable {
    rotate_bytes: Option<Size>,
    keep: Option<Between<1, 100_000>>,
    when_full: WhenFull,
    syslog: Option<Spanned<String>>,
    syslog_ca_file: Option<Spanned<String>>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct MetricsTable {
    listen: Option<Spanned<String>>,
}

#[derive(Default, Deserialize, Eq, PartialEq)]
#[serde(rename_all = "lowercase")]
pub(super) enum WhenDown {
    #[default]
    Pass,
    Refuse,
}

#[derive(Default, Deserialize, Eq, PartialEq)]
#[serde(rename_all = "lowercase")]
enum WhenFull {
    #[default]
    Drop,
    Refuse,
}

impl Service {
    pub(super) fn new(file: &PolicyFile, read: ReadFile<'_>) -> Result<Self, SpannedError> {
        let mut protected = Vec::new();
        let mut protected_pods = Vec::new();
        let mut tls_by_port = HashMap::new();
        for table in &file.protect {
            let fail = |message| SpannedError::new(table.span(), message);
            let entry = Protected::new(table, read)?;
            if *tls_by_port.entry(entry.port).or_insert_with(|| entry.tls.clone()) != entry.tls {
                return Err(fail("tables for one port must agree on tls"));
            }
            match table.get_ref().pods.clone() {
                None => protected.push(entry),
                Some(_) if entry.place != Place::Host => return Err(fail(ONE_SELECTOR)),
                Some(pods) => {
                    pods.check().map_err(fail)?;
                    protected_pods.push(ProtectedPods { port: entry.port, pods, tls: entry.tls });
                }
            }
        }
        let metrics = match &file.metrics.listen {
            None => Some(([127, 0, 0, 1], 9464).into()),
            Some(listen) if listen.get_ref() == "off" => None,
            Some(listen) => Some(listen.get_ref().parse().map_err(|_| {
                SpannedError::new(
                    listen.span(),
                    r#"expected an address such as "127.0.0.1:9464", or "off""#,
                )
            })?),
        };
        let audit = &file.audit;
        let enforces = !file.monitors();
        let audit = AuditSettings {
            rotate_bytes: audit.rotate_bytes.map_or(128 << 20, |size| size.0),
            keep: audit.keep.map_or(16, |count| count.0 as usize),
            refuses_when_full: enforces && audit.when_full == WhenFull::Refuse,
            syslog: audit
                .syslog
                .as_ref()
                .map(|url| Syslog::new(url, optional(&audit.syslog_ca_file, read)?))
                .transpose()?,
        };
        let refuses_when_down = enforces && file.when_down == WhenDown::Refuse;
        Ok(Self {
            protected,
            protected_pods,
            refuses_when_down,
            has_gate: refuses_when_down && file.gate.unwrap_or(true),
            uses_xdp: file.xdp.unwrap_or(false),
            uses_shortcut: file.shortcut.unwrap_or(true),
            audit,
            metrics,
        })
    }

    /// Returns the ports whose servers end TLS, each with its files.
    pub fn tls(&self) -> impl Iterator<Item = (u16, &TlsFiles)> {
        let places = self.protected.iter().map(|entry| (entry.port, &entry.tls));
        let pods = self.protected_pods.iter().map(|entry| (entry.port, &entry.tls));
        places.chain(pods).filter_map(|(port, tls)| Some((port, tls.as_ref()?)))
    }
}

impl Protected {
    /// A port of the daemon's own namespace.
    pub fn on_host(port: u16) -> Self {
        Self { port, place: Place::Host, tls: None }
    }

    fn new(table: &Spanned<ProtectTable>, read: ReadFile<'_>) -> Result<Self, SpannedError> {
        let fail = |message| Err(SpannedError::new(table.span(), message));
        let table = table.get_ref();
        let place = match (table.process.as_deref().map(str::trim), &table.netns) {
            (None, None) => Place::Host,
            (Some(name), None) if name.is_empty() || name.contains(['/', ' ']) => {
                return fail(
                    "process is a program's name, such as \"vllm\", with no folder or argument",
                );
            }
            (Some(name), None) => Place::Process(name.to_owned()),
            (None, Some(path)) if !path.starts_with('/') => {
                return fail("netns is a whole path, such as \"/run/netns/NAME\"");
            }
            (None, Some(path)) => Place::Namespace(path.clone()),
            _ => return fail(ONE_SELECTOR),
        };
        let Some(tls) = &table.tls else {
            return Ok(Self { place, ..Self::on_host(table.port.get()) });
        };
        let identity = (read_text(&tls.cert_file, read)?, read_text(&tls.key_file, read)?);
        let client_identity =
            match (optional(&tls.client_cert_file, read)?, optional(&tls.client_key_file, read)?) {
                (Some(chain), Some(key)) => (chain, key),
                (None, None) => identity.clone(),
                _ => return fail("client_cert_file and client_key_file go together"),
            };
        let tls =
            TlsFiles { identity, client_ca: optional(&tls.client_ca_file, read)?, client_identity };
        Ok(Self { port: table.port.get(), place, tls: Some(tls) })
    }
}

impl Syslog {
    fn new(url: &Spanned<String>, ca: Option<String>) -> Result<Self, SpannedError> {
        let parse = |parsed: url::Url| {
            let is_tls = ["tcp", "tls"].iter().position(|scheme| *scheme == parsed.scheme())? == 1;
            let host = parsed.host_str()?.trim_matches(['[', ']']).to_owned();
            Some(Self {
                host,
                port: parsed.port().unwrap_or(if is_tls { 6514 } else { 514 }),
                is_tls,
                ca,
            })
        };
        let syslog = url::Url::parse(url.get_ref()).ok().and_then(parse);
        syslog.ok_or_else(|| {
            SpannedError::new(url.span(), r#"expected "tcp://HOST:PORT" or "tls://HOST:PORT""#)
        })
    }
}

fn optional(
    path: &Option<Spanned<String>>,
    read: ReadFile<'_>,
) -> Result<Option<String>, SpannedError> {
    path.as_ref().map(|path| read_text(path, read)).transpose()
}

const ONE_SELECTOR: &str = "give either process or netns or pods";
