//! What an operator can ask of the daemon.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use guard_engine::{Offender, Record, Session};

use super::{Daemon, Front};
use crate::control::proto::{Ban, Bans, DaemonStatus, Hold, Holds, Port, Scorer, Stream, Streams};

impl Daemon {
    /// Unless `is_fresh`, what is slow to find out may be a little old.
    pub(crate) fn status(&mut self, is_fresh: bool) -> Result<DaemonStatus> {
        let (policy, metrics) = (self.shared.host.policy(), &self.shared.audit.metrics);
        let open = self.relay.visit(|session| {
            let record = session.snapshot(Instant::now())?;
            Some((record.events(), record.held_seconds(), session.holds().count() as u64))
        })?;
        let ended = metrics.ended.lock().clone();
        let (ports, kernel) = match &mut self.front {
            Front::Sites(sites) => (sites.status(&policy, is_fresh)?, sites.counters().collect()),
            Front::Proxy { address, upstream, .. } => {
                let (place, state) =
                    (format!("proxy {address}"), super::good_state(&policy).to_owned());
                let (detail, tls) = (
                    format!("only for clients that do not dial {upstream}"),
                    self.shared.certificates.lock().has(upstream.port()),
                );
                (
                    vec![Port {
                        port: address.port().into(),
                        place,
                        state,
                        detail,
                        tls,
                        ..Port::default()
                    }],
                    Default::default(),
                )
            }
        };
        let scorer =
            self.shared.verdicts.as_ref().map(|own| own.state()).map(|(connected, waiting)| {
                Scorer {
                    connected,
                    open: metrics.verdict_open.get() as u64,
                    waiting: waiting as u64,
                }
            });
        Ok(DaemonStatus {
            version: env!("CARGO_PKG_VERSION").to_owned(),
            pid: std::process::id(),
            revision: policy.revision().to_owned(),
            mode: if policy.monitors() { "monitor" } else { "enforce" }.to_owned(),
            when_down: if policy.service().refuses_when_down { "refuse" } else { "pass" }
                .to_owned(),
            driver: self.relay.driver.to_owned(),
            ports,
            open_streams: open.len() as u64,
            events: ended.events + open.iter().map(|own| own.0).sum::<u64>(),
            held_seconds: ended.held_seconds + open.iter().map(|own| own.1).sum::<f64>(),
            holds: open.iter().map(|own| own.2).sum(),
            outcomes: ended.outcomes,
            findings: ended.findings,
            kernel,
            scorer,
            audit_dropped: metrics.audit_dropped.get(),
            syslog_dropped: metrics.syslog_dropped.get(),
            metrics_address: self
                .scrape
                .iter()
                .flat_map(|own| own.local_addr())
                .map(|own| own.to_string())
                .collect(),
        })
    }

    pub(crate) fn render_metrics(&mut self) -> Result<String> {
        let status = self.status(false)?;
        Ok(self.shared.audit.metrics.render(&status))
    }

    /// From the oldest on.
    pub(crate) fn streams(&self) -> Result<Streams> {
        let mut streams: Vec<_> = self
            .relay
            .visit(|session| session.snapshot(Instant::now()))?
            .iter()
            .map(stream)
            .collect();
        streams.sort_by(|a, b| b.seconds.total_cmp(&a.seconds));
        Ok(Streams { streams })
    }

    /// The start of an id will do.
    pub(crate) fn kill(&self, start: &str) -> Result<String> {
        let mut ids = self
            .streams()?
            .streams
            .into_iter()
            .map(|own| own.id)
            .filter(|id| !start.is_empty() && id.starts_with(start));
        let id = ids.next().context("no open stream has that id")?;
        ensure!(ids.next().is_none(), "more than one stream's id starts so");
        let message = format!("ended {id}");
        let is_it = move |session: &Session| {
            session.snapshot(Instant::now()).is_some_and(|own| own.id() == id)
        };
        let killed = self
            .relay
            .visit(move |session| is_it(session).then(|| session.kill(Instant::now())))?;
        ensure!(!killed.is_empty(), "it has just ended");
        Ok(message)
    }

    pub(crate) fn bans(&self) -> Bans {
        let now = Instant::now();
        let ban = |(offender, end): (Offender, Instant)| Ban {
            caller: offender.to_string(),
            seconds: (end - now).as_secs_f64().ceil() as u64,
        };
        let mut bans: Vec<_> = self.shared.host.bans(now).into_iter().map(ban).collect();
        bans.sort_by(|a, b| a.caller.cmp(&b.caller));
        Bans { bans }
    }

    pub(crate) fn ban(&mut self, Ban { caller, seconds }: &Ban) -> Result<String> {
        ensure!((1..=366 * 86_400).contains(seconds), "a ban lasts from a second to a year");
        let is_banned =
            self.shared.host.ban(offender(caller)?, Instant::now() + Duration::from_secs(*seconds));
        ensure!(
            is_banned,
            "{caller} is never banned: it is loopback, or the policy's [quarantine] spares it"
        );
        self.apply_bans();
        self.relay.visit(|session| {
            session.enforce_bans(Instant::now());
            None::<()>
        })?;
        Ok(format!("{caller} is shut out for {seconds} s"))
    }

    pub(crate) fn pardon(&mut self, caller: &str) -> Result<String> {
        ensure!(
            self.shared.host.pardon(&offender(caller)?, Instant::now()),
            "{caller} is not in quarantine"
        );
        self.apply_bans();
        Ok(format!("{caller} is let in again"))
    }

    pub(crate) fn holds(&self) -> Result<Holds> {
        let holds = self.relay.visit(|session| {
            session.holds().next()?;
            let (now, stream) =
                (Instant::now(), session.snapshot(Instant::now()).as_ref().map(stream));
            let hold = |own: &guard_engine::Hold| Hold {
                id: own.id.clone(),
                stream: stream.clone(),
                tool: own.tool.clone(),
                arguments: own.arguments.clone(),
                seconds_left: own.expires.saturating_duration_since(now).as_secs(),
            };
            Some(session.holds().map(hold).collect::<Vec<_>>())
        })?;
        let mut holds = holds.concat();
        holds.sort_by_key(|hold| hold.seconds_left);
        Ok(Holds { holds })
    }

    pub(crate) fn decide(&self, id: String, approves: bool) -> Result<String> {
        let decided = self.relay.visit(move |session| {
            session.holds().find(|hold| hold.id == id)?;
            let stream = session.snapshot(Instant::now())?;
            session
                .decide(&id, approves, Instant::now())
                .then(|| format!("the call {id} of {}", stream.id()))
        })?;
        let call = decided.first().context("no call waits under that id; it may have expired")?;
        Ok(format!("{} {call}", if approves { "approved" } else { "denied" }))
    }
}

/// The error does not repeat it, since it may be a key in place of its hash.
fn offender(caller: &str) -> Result<Offender> {
    caller.trim().parse().map_err(|expected| anyhow!("{expected}"))
}

fn stream(record: &Record) -> Stream {
    let fields = serde_json::to_value(record).unwrap_or_default();
    let text =
        |path| fields.pointer(path).and_then(|own| own.as_str()).unwrap_or_default().to_owned();
    Stream {
        id: record.id().to_owned(),
        address: text("/caller/address"),
        key_sha256: text("/caller/key_sha256"),
        port: fields["port"].as_u64().unwrap_or_default() as u32,
        route: text("/route"),
        model: text("/model"),
        seconds: record.duration().as_secs_f64(),
        events: record.events(),
        rules: record.rules().map(str::to_owned).collect(),
    }
}
