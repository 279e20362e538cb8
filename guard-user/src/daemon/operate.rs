//! What an operator can see of this process's streams, and do to them.

use std::time::Instant;

use anyhow::{Context, Result, ensure};
use guard_engine::{Exchange, Record};

use super::Daemon;
use crate::control::proto::{Hold, Stream};

impl Daemon {
    pub(crate) fn streams(&self) -> Result<Vec<Stream>> {
        let records = self.relay.visit_exchanges(|exchange| exchange.snapshot(Instant::now()))?;
        Ok(records.iter().map(stream).collect())
    }

    pub(crate) fn kill(&self, id: String) -> Result<String> {
        let message = format!("ended {id}");
        let killed = self
            .relay
            .visit(move |session| session.kill_exchange(&id, Instant::now()).then_some(()))?;
        ensure!(!killed.is_empty(), "it has just ended");
        Ok(message)
    }

    pub(crate) fn holds(&self) -> Result<Vec<Hold>> {
        let holds = self.relay.visit_exchanges(|exchange| {
            exchange.holds().next()?;
            let now = Instant::now();
            let stream = exchange.snapshot(now).as_ref().map(stream);
            let encode = |hold: &guard_engine::Hold| Hold {
                id: hold.id.clone(),
                stream: stream.clone(),
                tool: hold.tool.clone(),
                arguments: hold.arguments.clone(),
                seconds_left: hold.expires.saturating_duration_since(now).as_secs(),
            };
            Some(exchange.holds().map(encode).collect::<Vec<_>>())
        })?;
        Ok(holds.concat())
    }

    pub(crate) fn decide(&self, id: String, approves: bool) -> Result<String> {
        let decided = self.relay.visit(move |session| {
            let has_hold = |exchange: &&Exchange| exchange.holds().any(|hold| hold.id == id);
            let stream = session.exchanges().into_iter().find(has_hold)?.snapshot(Instant::now())?;
            let was_open = session.decide(&id, approves, Instant::now());
            was_open.then(|| format!("the call {id} of {}", stream.id()))
        })?;
        let call = decided.first().context("no call waits under that id; it may have expired")?;
        Ok(format!("{} {call}", if approves { "approved" } else { "denied" }))
    }
}

fn stream(record: &Record) -> Stream {
    let fields = serde_json::to_value(record).unwrap_or_default();
    let text =
        |path| fields.pointer(path).and_then(|value| value.as_str()).unwrap_or_default().to_owned();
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
