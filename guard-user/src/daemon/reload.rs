//! Loads a policy, checks it and puts it in force.

use std::sync::{Arc, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use guard_engine::{Policy, VerdictSettings};
use log::warn;

use super::{Daemon, TICK};
use crate::audit::syslog;
use crate::relay::Certificates;

impl Daemon {
    /// All of the new policy applies, or none of it.
    pub(crate) fn reload(&mut self) -> Result<String> {
        let before = self.shared.host.policy();
        let policy = self.compile().context(STAYS)?;
        ensure!(
            self.can_serve(&policy, &before),
            "{STAYS}: a new scorer in [verdict], or another address in [metrics], needs `streamguard upgrade`"
        );
        let earlier = self.shared.certificates.load_full();
        let certificates = validate(&policy, &earlier, self.address().is_none()).context(STAYS)?;
        // They come before a new port is steered, since its first client may speak TLS.
        self.shared.certificates.store(certificates.into());
        if let Err(error) = self.follow(&policy) {
            self.shared.certificates.store(earlier);
            return self.follow(&before).and(Err(error)).context(STAYS);
        }
        self.shared.host.reload(policy.clone());
        self.predecessors.pass_on_reload();
        self.apply_bans(Duration::ZERO);
        Ok(format!("reloaded: revision {}", policy.revision()))
    }

    /// A large policy takes long, so another thread loads it while this one feeds the watchdog.
    pub(super) fn compile(&self) -> Result<Arc<Policy>> {
        let (done, result) = mpsc::channel();
        let source = self.source.clone();
        let thread = thread::Builder::new().name("compile".into()).stack_size(STACK_BYTES);
        thread.spawn(move || done.send(source.load()))?;
        let start = Instant::now();
        while start.elapsed() < COMPILE_TIMEOUT {
            match result.recv_timeout(TICK) {
                Ok(policy) => return policy,
                Err(mpsc::RecvTimeoutError::Timeout) => self.report_health(),
                Err(mpsc::RecvTimeoutError::Disconnected) => {
                    bail!("the policy's compiler has panicked")
                }
            }
        }
        bail!("the policy has not loaded in {} s", COMPILE_TIMEOUT.as_secs())
    }

    /// The scorer and the metrics' address are fixed at the start. A draining process serves no
    /// metrics, and its streams are better off with new rules and the old scorer than with neither.
    fn can_serve(&self, policy: &Policy, before: &Policy) -> bool {
        let wanted = policy.verdict().map(|settings| &settings.scorer);
        let running = self.shared.verdicts.as_ref().map(|verdicts| &verdicts.scorer);
        if self.is_draining() {
            return wanted.is_none() || running.is_some();
        }
        (wanted.is_none() || wanted == running)
            && policy.service().metrics == before.service().metrics
    }
}

/// Checks what the engine cannot, and gives the certificates.
pub(crate) fn validate(
    policy: &Policy,
    earlier: &Certificates,
    is_local: bool,
) -> Result<Certificates> {
    if let Some(name) =
        policy.checks().find(|name| *name != VerdictSettings::CHECK || policy.verdict().is_none())
    {
        warn!("there is no check {name:?}; where it is required, every prompt is refused");
    }
    for warning in policy.warnings() {
        warn!("{warning}");
    }
    if let Some(settings) = &policy.service().audit.syslog
        && settings.is_tls
    {
        syslog::config(settings)?;
    }
    earlier.renewed(policy, is_local)
}

const STAYS: &str = "the old policy stays";
const COMPILE_TIMEOUT: Duration = Duration::from_secs(120);
/// As much as the main thread has, which compiles the first policy.
const STACK_BYTES: usize = 8 << 20;
