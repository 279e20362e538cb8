//! Names what has really happened in a schedule, so that a test can see that nothing is left out.

use std::collections::BTreeSet;

use super::call::WIPE;
use super::config::Change;
use super::format::Format;
use super::text::Kind;
use super::world::World;

pub(super) type Cases = BTreeSet<String>;

pub(super) fn cases(world: &World<'_>) -> Cases {
    let mut cases: Cases =
        world.changes.iter().map(|change| format!("reload: {change:?}")).collect();
    for index in 0..world.expectations.len() {
        add_exchange(world, index, &mut cases);
    }
    cases
}

fn add_exchange(world: &World<'_>, index: usize, cases: &mut Cases) {
    let exchange = &world.story.exchanges[index];
    let expected = &world.expectations[index];
    let reply = &world.client.replies[index];
    let Some(record) = world.records[index].first() else { return };
    let mode = record["mode"].as_str().unwrap_or_default();
    cases.insert(format!("{mode}: {}", record["outcome"].as_str().unwrap_or_default()));
    if mode != "enforce" {
        return;
    }
    if let Some(objection) = expected.objection(exchange).filter(|_| world.is_calm) {
        cases.insert(format!("ended by: {objection}"));
    }
    for (call, expected_call) in exchange.calls.iter().zip(&expected.calls) {
        if expected_call.hold.is_some() {
            cases.insert(format!("operator: {:?}", call.decision));
        }
        if call.tool == WIPE && world.config.has_flows() {
            cases.insert("flows: tool rail".to_owned());
        }
    }
    if !reply.has_good_ending {
        return;
    }
    cases.insert(format!("finished: {:?}", exchange.format));
    cases.insert(format!("contract: {}", world.config.contract()));
    cases.insert(format!("flows: {:?}", world.config.flows));
    if !exchange.calls.is_empty() {
        cases.insert(format!("finished with a call: {:?}", exchange.format));
    }
    let is_turn = exchange.format == Format::Realtime;
    let follows_monitored = index > 0 && world.is_guarded(index - 1) == Some(false);
    let has_new_secret = exchange.has(Kind::NewSecret) && world.changes.contains(&Change::NewRule);
    let is_stream = world.story.is_http2;
    let has_stopped_neighbour = exchange.pipelined_after.is_some()
        && world.records[index - 1].iter().any(|record| record["outcome"] == "partially_delivered");
    let details = [
        ("a later request", index > 0 && !is_turn),
        ("a pipelined request", exchange.pipelined_after.is_some()),
        ("a later turn on a WebSocket", index > 1 && is_turn),
        ("a request after a monitored one", follows_monitored),
        ("masked arguments", reply.calls.iter().any(|call| call.contains("[REDACTED]"))),
        ("a secret of the new rule", has_new_secret && expected.config().has_new_rule),
        ("after 30 reloads or more", expected.reloads() >= 30),
        ("in an upgrade", world.is_draining),
        ("in HTTP/2", is_stream),
        ("in HTTP/2 and an upgrade", is_stream && world.is_draining),
        ("beside a stream that was stopped", is_stream && has_stopped_neighbour),
    ];
    for (detail, applies) in details {
        if applies {
            cases.insert(format!("finished: {detail}"));
        }
    }
}
