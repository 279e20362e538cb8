//! Runs inside `cargo xtask vm`'s machine: as the server, or as the checks of each boot.

mod cost;
mod docker;
mod kernel;
mod kubernetes;
mod server;
mod systemd;
mod watch;

use std::process::Command;
use std::time::{Duration, Instant};
use std::{fs, thread};

fn main() {
    let boots: &[fn()] = match std::env::args().nth(1).as_deref() {
        Some("systemd") => &systemd::BOOTS,
        Some("docker") => &docker::BOOTS,
        Some("kubernetes") => &kubernetes::BOOTS,
        Some("kernel") => &kernel::BOOTS,
        _ => server::run(),
    };
    let boot = fs::read("/root/boots").map_or(1, |boots| boots.len() + 1);
    fs::write("/root/boots", vec![b'.'; boot]).unwrap();
    println!("vm: Linux {}, {}", sh("uname -r"), sh("systemctl --version | head -1"));
    match thread::spawn(boots[boot - 1]).join() {
        Ok(()) => println!("vm: boot {boot} has passed"),
        Err(_) => {
            println!("{}", sh(LOGS));
            std::process::exit(1);
        }
    }
}

const LOGS: &str =
    "journalctl -b --no-pager | tail -80 | cut -c -400; journalctl -b -u 'streamguard*' | tail -60
    docker logs --tail 60 streamguard 2>&1 || true; tail -n 40 /var/log/pods/*/*/*.log || true";

#[track_caller]
fn sh(script: &str) -> String {
    let output = Command::new("sh").args(["-ec", script]).output().unwrap();
    assert!(output.status.success(), "{script}: {output:?}");
    String::from_utf8_lossy(&output.stdout).trim().to_owned()
}

/// Asking often starts a program, which is slow in an emulator, so this asks ever more seldom.
#[track_caller]
fn until(what: &str, mut is_true: impl FnMut() -> bool) {
    let start = Instant::now();
    while !is_true() {
        assert!(start.elapsed() < Duration::from_secs(300), "gave up waiting until {what}");
        thread::sleep(
            Duration::from_millis(200) + start.elapsed().min(Duration::from_secs(10)) / 4,
        );
    }
}
