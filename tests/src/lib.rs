//! Rigs for the end-to-end tests: a scripted server, a receiver, the daemon as a process, network
//! namespaces, and a driver that needs no sockets.

pub mod chat;
pub mod client;
pub mod colang;
pub mod disk;
pub mod fake;
pub mod guard;
pub mod http;
pub mod http2;
pub mod kserve;
pub mod load;
pub mod memory;
pub mod netns;
pub mod oracle;
pub mod python;
pub mod recording;
pub mod samples;
pub mod script;
pub mod service;
pub mod sidecar;
pub mod simulation;
pub mod tagger;
pub mod upstream;
pub mod websocket;
pub mod workers;

use std::io::Write;
use std::path::PathBuf;
use std::time::{Duration, Instant};

/// How long a test waits for something that should happen at once.
pub const PATIENCE: Duration = Duration::from_secs(20);

pub const CANARY: &str = "DEMO_CANARY_7Q9";
/// This policy is the control: under it, whatever a test looks for must leak.
pub const CHECK_OFF: &str = "defaults = false";
pub const MASK_CANARY: &str = "[[rule]]\nname = 'canary'\nliterals = ['DEMO_CANARY_7Q9']\n";
pub const ABORT_CANARY: &str =
    "[[rule]]\nname = 'canary'\nliterals = ['DEMO_CANARY_7Q9']\naction = 'abort'\n";

#[track_caller]
pub fn eventually(what: &str, mut is_true: impl FnMut() -> bool) {
    let start = Instant::now();
    while !is_true() {
        assert!(start.elapsed() < PATIENCE, "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(5));
    }
}

/// Says that a test cannot run here. In CI that is a failure.
#[track_caller]
pub fn cannot_run(reason: &str) {
    assert!(std::env::var_os("CI").is_none(), "this test must run in CI, but {reason}");
    let test = std::thread::current().name().unwrap_or_default().to_owned();
    // This writes straight to the stream, which the test runner does not capture.
    let notice = format!("\n!!! NOT RUN: {test}: {reason}\n");
    std::io::stderr().write_all(notice.as_bytes()).unwrap();
}

/// Returns the program or file that `cargo xtask test` installs and names in this variable.
pub fn tool(variable: &str) -> Option<PathBuf> {
    let path = std::env::var_os(variable).map(PathBuf::from);
    if path.is_none() {
        cannot_run(&format!("{variable} is not set; use `cargo xtask test`"));
    }
    path
}

/// The folder of public data that is no part of the project. The tests use it if it is there.
pub fn further_data() -> PathBuf {
    let default = || concat!(env!("CARGO_MANIFEST_DIR"), "/../target/data").into();
    std::env::var_os("STREAMGUARD_TEST_DATA").map_or_else(default, PathBuf::from)
}
