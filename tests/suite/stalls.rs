//! What the daemon writes to, or waits for, stalls or vanishes. Streams and commands go on.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixDatagram;
use std::process::{Command, Stdio};

use guard_tests::client::Peer;
use guard_tests::disk::Disk;
use guard_tests::guard::{Guard, Process, on_both_drivers};
use guard_tests::netns::has_root;
use guard_tests::service::Service;
use guard_tests::upstream::Upstream;
use guard_tests::{CANARY, CHECK_OFF, MASK_CANARY, PATIENCE, chat, eventually, http};
use rustix::process::Signal;

use crate::control::{KEY_SHA256, metrics, proxy};

fn server() -> Upstream {
    Upstream::replying(http::sse(chat::stream([CANARY])))
}

fn figure(service: &Service, pointer: &str) -> usize {
    service.json("status")[0].pointer(pointer).and_then(|value| value.as_u64()).unwrap_or(0)
        as usize
}

/// Stalls the audit log's writer until the file is dropped.
fn lock_audit_log(service: &Service) -> File {
    service.wait_for_record("start");
    let head = File::open(service.path("state/audit.head")).unwrap();
    head.lock().unwrap();
    head
}

#[test]
fn an_unread_standard_error_stalls_nothing_and_its_dropped_lines_are_counted() {
    const REPLIES: usize = 5500;
    on_both_drivers(|driver| {
        let service = Service::new(&format!("{CHECK_OFF}\n{MASK_CANARY}"));
        let server = server();
        let words =
            format!("proxy --driver {driver} --listen 127.0.0.1:0 --upstream {}", server.address);
        let mut daemon = Process(service.daemon(&words).stderr(Stdio::piped()).spawn().unwrap());
        let mut log = BufReader::new(daemon.0.stderr.take().unwrap()).lines().map(Result::unwrap);
        let ready = log.find(|line| line.contains("ready: ")).unwrap();
        let address = ready.split(' ').find_map(|word| word.parse().ok()).unwrap();
        let mut client = Peer::connect(address);
        let mut ask = |count| {
            for _ in 0..count {
                assert_eq!(client.exchange(&http::chat_request()).content(), "[REDACTED]");
            }
        };
        ask(REPLIES);
        service.ok("reload");
        let dropped = figure(&service, "/log_dropped");
        assert!(dropped > 0);
        assert!(
            metrics(&service).contains(&format!("\nstreamguard_log_dropped_total {dropped}\n"))
        );
        let report = format!("{dropped} log lines were dropped");
        let written = log.by_ref().take_while(|line| !line.contains(&report)).count();
        // The reload has a line too.
        assert_eq!(written + dropped, REPLIES + 1);

        ask(1000);
        daemon.signal(Signal::TERM);
        eventually("it has stopped with its log unread", || daemon.0.try_wait().unwrap().is_some());
    });
}

#[test]
fn a_stalled_audit_writer_refuses_requests_only_if_the_policy_says_so() {
    for (when_full, meanwhile) in [("drop", 200), ("refuse", 503)] {
        let service = Service::new(&format!("{CHECK_OFF}\naudit.when_full = '{when_full}'"));
        let server = server();
        let guard = proxy(&service, "auto", &server);
        let status = || Peer::ask(guard.address(), &http::chat_request()).status();
        let lock = lock_audit_log(&service);
        assert_eq!(status(), 200);
        guard.wait_for_log("writer has stalled");
        assert_eq!(status(), meanwhile);
        drop(lock);
        eventually("it has recovered", || status() == 200);
        eventually("all that the server has answered is recorded", || {
            service.json("audit --outcome completed").len() == server.seen().requests.len()
        });
        service.ok("audit verify");
    }
}

#[test]
fn counters_go_on_while_the_audit_writer_stalls_and_include_dropped_records() {
    const REPLIES: usize = 16_500;
    let service = Service::new(CHECK_OFF);
    let server = server();
    let guard = proxy(&service, "auto", &server);
    let lock = lock_audit_log(&service);
    let mut client = Peer::connect(guard.address());
    for _ in 0..REPLIES {
        client.exchange(&http::chat_request());
    }
    assert_eq!(figure(&service, "/outcomes/completed"), REPLIES);
    assert!(metrics(&service).contains(&format!("\nstreamguard_hold_seconds_count {REPLIES}\n")));
    let dropped = figure(&service, "/audit_dropped");
    assert!(dropped > 0);
    drop(lock);

    eventually("each is written or reported", || {
        let log = fs::read_to_string(service.path("state/audit.jsonl")).unwrap();
        log.matches("\"completed\"").count() + dropped == REPLIES
            && log.contains(&format!("{dropped} records could not be written"))
    });
}

#[test]
fn a_ban_made_on_a_full_disk_is_saved_when_there_is_room() {
    if !has_root() {
        return;
    }
    let service = Service::new(CHECK_OFF);
    let server = server();
    let disk = Disk::mount(service.path("state"));
    let guard = proxy(&service, "auto", &server);
    service.wait_for_record("start");
    disk.fill();
    service.ok(&format!("quarantine add {KEY_SHA256}"));
    guard.wait_for_log("daemon.json: No space left");
    disk.free();
    eventually("it is saved", || {
        fs::read_to_string(service.path("state/daemon.json"))
            .is_ok_and(|saved| saved.contains(KEY_SHA256))
    });
    drop(guard);
    let _guard = proxy(&service, "auto", &server);
    assert_eq!(service.json("quarantine list")[0]["caller"], KEY_SHA256);
}

#[test]
fn a_deleted_control_socket_comes_back() {
    let service = Service::new(CHECK_OFF);
    let server = server();
    let _guard = proxy(&service, "auto", &server);
    for _ in 0..2 {
        fs::remove_file(service.path("state/control.sock")).unwrap();
        eventually("it answers again", || service.cli("status").0 == 0);
    }
}

#[test]
fn idle_connections_keep_no_scrape_out_and_are_bounded() {
    let service = Service::new(CHECK_OFF);
    let guard = proxy(&service, "auto", &server());
    let address = service.json("status")[0]["metrics_address"].as_str().unwrap().parse().unwrap();
    let before = guard.tcp_sockets();
    let mut idle: Vec<_> = (0..100).map(|_| Peer::connect(address)).collect();
    assert!(metrics(&service).ends_with("# EOF\n"));
    assert!(guard.tcp_sockets() <= before + 16);
    assert_eq!(Peer::ask(address, b"GET /other HTTP/1.1\r\n\r\n").status(), 404);
    assert_eq!(Peer::ask(address, b"nonsense\r\n\r\n").status(), 400);
    for peer in &mut idle {
        peer.wait_for_end();
    }
}

#[test]
fn the_watchdog_is_fed_while_a_policy_loads() {
    let service = Service::new(CHECK_OFF);
    let server = server();
    let systemd = UnixDatagram::bind(service.path("notify")).unwrap();
    let mut daemon =
        service.daemon(&format!("proxy --listen 127.0.0.1:0 --upstream {}", server.address));
    daemon.env("NOTIFY_SOCKET", service.path("notify"));
    let guard = Guard::launch(&mut daemon, tempfile::tempdir().unwrap());
    // A policy that comes through a pipe takes as long as the test likes.
    let path = service.path("policy.toml");
    let policy = fs::read(&path).unwrap();
    fs::remove_file(&path).unwrap();
    assert!(Command::new("mkfifo").arg(&path).status().unwrap().success());
    let mut message = [0; 256];
    let mut skip_messages = || {
        systemd.set_nonblocking(true).unwrap();
        while systemd.recv(&mut message).is_ok() {}
        systemd.set_nonblocking(false).unwrap();
    };
    skip_messages();
    guard.process.signal(Signal::HUP);
    let mut pipe = File::options().write(true).open(&path).unwrap();
    skip_messages();
    systemd.set_read_timeout(Some(PATIENCE)).unwrap();
    for _ in 0..2 {
        let length = systemd.recv(&mut message).expect("the watchdog starves");
        assert!(message[..length].starts_with(b"WATCHDOG=1"));
    }
    pipe.write_all(&policy).unwrap();
    drop(pipe);
    guard.wait_for_log("reloaded: ");
}
