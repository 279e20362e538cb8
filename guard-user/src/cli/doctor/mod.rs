//! `streamguard doctor`: what is wrong, and the fix for each thing.

mod servers;

use std::io::{self, Write};
use std::path::Path;
use std::process::ExitCode;

use anyhow::Result;

use super::Format;
use super::operate::{NAT_UNKNOWN, NO_GATE, is_guarded, place};
use crate::control::client::Client;
use crate::control::proto::{DaemonStatus, Empty};
use crate::kernel::{self, Kernel, Namespace};
use crate::plain;
use crate::relay;

#[derive(serde::Serialize)]
struct Check {
    check: &'static str,
    ok: bool,
    detail: String,
    fix: Option<String>,
}

pub(super) fn run(state: &Path, format: Format) -> Result<ExitCode> {
    let status = Client::connect(state)
        .and_then(|mut client| client.call(async |control| control.status(Empty {}).await));
    let mut checks = host();
    match &status {
        Ok(status) => checks.extend(daemon(status)),
        Err(error) => checks.push(bad(
            "daemon",
            format!("{error:#}"),
            "systemctl start streamguard; `journalctl -u streamguard` says why it has stopped",
        )),
    }
    checks.extend(servers::check(&status.map(|status| status.ports).unwrap_or_default())?);
    let mut out = io::stdout();
    for check in &checks {
        if format.json {
            writeln!(out, "{}", serde_json::to_string(check)?)?;
            continue;
        }
        writeln!(
            out,
            "{:4}  {:10}  {}",
            if check.ok { "ok" } else { "FAIL" },
            check.check,
            plain::text(&check.detail)
        )?;
        if let Some(fix) = &check.fix {
            writeln!(out, "{:18}fix: {fix}", "")?;
        }
    }
    Ok(super::verdict(checks.iter().all(|check| check.ok)))
}

fn host() -> Vec<Check> {
    let release = format!("Linux {}", rustix::system::uname().release().to_string_lossy());
    let uring = match relay::uring_trouble() {
        None => good("io_uring", "it can be used".into()),
        Some(cause) => bad(
            "io_uring",
            format!("{cause}, so the slower driver is used"),
            "sysctl kernel.io_uring_disabled=0, on Linux 6.1 or later",
        ),
    };
    if let Err(error) = kernel::ensure_privileges() {
        return vec![
            uring,
            bad(
                "privileges",
                format!("{error}; nor are other users' servers seen"),
                "sudo streamguard doctor",
            ),
        ];
    }
    let kernel = match Namespace::current().map_err(Into::into).and_then(|it| Kernel::load(it, 1)) {
        Ok(_) => good("kernel", format!("{release} accepts the eBPF programs")),
        Err(error) => bad(
            "kernel",
            format!("{release}: {error:#}"),
            "use Linux 6.1 or later, or `streamguard proxy`",
        ),
    };
    vec![kernel, uring, good("privileges", "enough to guard a port in place".into())]
}

fn daemon(status: &DaemonStatus) -> Vec<Check> {
    let mut checks = vec![if status.version == env!("CARGO_PKG_VERSION") {
        good("daemon", format!("process {}, mode {}", status.pid, status.mode))
    } else {
        bad(
            "daemon",
            format!("version {} runs, and another is installed", status.version),
            "streamguard upgrade",
        )
    }];
    for port in &status.ports {
        let detail =
            format!("port {} of {}: {} {}", port.port, place(port), port.state, port.detail);
        let uncapped = format!(
            "{}; on {} only the daemon's own limits apply",
            detail.trim_end(),
            port.uncapped.join(", ")
        );
        checks.push(match port.state.as_str() {
            _ if is_guarded(port) => {
                good("hooks", if port.uncapped.is_empty() { detail } else { uncapped })
            }
            "bypassed" if port.detail.contains("predate") => {
                bad("hooks", detail, "restart the server or those clients")
            }
            "failed" | "shut" => bad("hooks", detail, "remove the cause; the daemon keeps trying"),
            _ => bad(
                "hooks",
                detail,
                "start the server, or correct this [[protect]] table and run `streamguard reload`",
            ),
        });
    }
    if status.ports.iter().any(|port| port.nat == "unknown") {
        let detail =
            format!("{NAT_UNKNOWN}, so a rule that takes a port elsewhere would be missed");
        checks.push(Check { fix: Some("install nftables".into()), ..good("nat", detail) });
    }
    checks.extend(status.gate.as_ref().map(|gate| match gate.attached {
        true => good("gate", "new listeners on followed ports are shut until seen".into()),
        false => bad(
            "gate",
            format!("{NO_GATE}: {}", gate.detail),
            "remove the cause, or accept that with `gate = false` in the policy",
        ),
    }));
    checks.extend(status.kubernetes.as_ref().map(|api| match api.connected {
        true => good("kubernetes", format!("watching the pods of {}", api.detail)),
        false => bad(
            "kubernetes",
            format!("the API server is out of reach: {}", api.detail),
            "check the network, and that the daemon may list and watch pods",
        ),
    }));
    if status.scorer.is_some_and(|scorer| !scorer.connected) {
        checks.push(bad(
            "verdict",
            "the guard model is out of reach".into(),
            "systemctl start gpu-verdict, and check [verdict] in the policy",
        ));
    }
    if status.audit_dropped + status.syslog_dropped > 0 {
        checks.push(bad(
            "audit",
            "records have been dropped".into(),
            "make room in the state folder, and check the syslog receiver",
        ));
    }
    checks
}

fn good(check: &'static str, detail: String) -> Check {
    Check { check, ok: true, detail: detail.trim_end().to_owned(), fix: None }
}

fn bad(check: &'static str, detail: String, fix: &str) -> Check {
    Check { check, ok: false, detail, fix: Some(fix.to_owned()) }
}
