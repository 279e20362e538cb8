//! Tells the state of each port in each namespace.

use std::time::{Duration, Instant};

use anyhow::Result;
use guard_engine::Policy;

use super::namespaces::Namespaces;
use super::status::guarded_state;
use super::target::Target;
use crate::control::proto::Port;

impl Namespaces {
    /// Unless `is_fresh`, NAT rules may be a little old.
    pub(super) fn port_states(&mut self, policy: &Policy, is_fresh: bool) -> Result<Vec<Port>> {
        let mut rows = Vec::new();
        for (&id, netns) in self.all.iter().filter(|(id, _)| !self.failures.contains_key(id)) {
            let is_stale = self.nat.get(&id).is_none_or(|(at, _)| {
                at.elapsed() > if is_fresh { Duration::ZERO } else { NAT_AGE }
            });
            let mut survey = netns.survey(is_stale)?;
            self.nat.extend(survey.nat.take().map(|nat| (id, (Instant::now(), nat))));
            let nat = &self.nat[&id].1;
            for target in &netns.targets {
                let problem = netns.problem(target.port, &survey, nat);
                let (state, detail) = problem.unwrap_or((guarded_state(policy), String::new()));
                let pod = netns.kernel.connections.pod(target.port).filter(|_| target.is_pods());
                let shortcut_trouble = netns.kernel.shortcut_trouble(target.port);
                rows.push(Port {
                    path: if shortcut_trouble.is_some() { "tcp" } else { "shortcut" }.to_owned(),
                    path_detail: shortcut_trouble.unwrap_or_default().to_owned(),
                    uncapped: netns.kernel.uncapped(),
                    pod: pod.as_deref().unwrap_or_default().to_owned(),
                    nat: nat.state(target.port).to_owned(),
                    ..row(target, id, state, &detail)
                });
            }
        }
        for (&id, failure) in &self.failures {
            rows.extend(failure.targets.iter().map(|it| row(it, id, "failed", &failure.cause)));
        }
        for listener in &self.gatekeeper.undecided {
            rows.push(row(&listener.target, listener.namespace, "shut", &listener.reason));
        }
        for (target, reason) in &self.unplaced {
            rows.push(row(target, 0, "failed", reason));
        }
        // A server may have a listener for each address family.
        rows.dedup();
        for target in self.targets(policy) {
            let what = if target.is_pods() { "pod" } else { "process or namespace" };
            let waiting = row(&target, 0, "waiting", &format!("there is no such {what} yet"));
            if !rows.iter().any(|row| row.port == waiting.port && row.place == waiting.place) {
                rows.push(waiting);
            }
        }
        Ok(rows)
    }
}

fn row(target: &Target, namespace: u64, state: &str, detail: &str) -> Port {
    Port {
        port: target.port.into(),
        place: target.selector.to_string(),
        namespace,
        state: state.to_owned(),
        detail: detail.to_owned(),
        tls: target.has_tls,
        ..Port::default()
    }
}

const NAT_AGE: Duration = Duration::from_secs(30);
