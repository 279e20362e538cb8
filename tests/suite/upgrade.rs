//! An upgrade loses nothing: no byte of a reply, no command, no count and no record.

use std::fs;
use std::net::{SocketAddr, TcpListener};
use std::process::Command;
use std::sync::mpsc;
use std::thread::sleep;
use std::time::Duration;

use guard_tests::client::Peer;
use guard_tests::guard::{Guard, binary, on_both_drivers};
use guard_tests::netns::Network;
use guard_tests::service::Service;
use guard_tests::upstream::Upstream;
use guard_tests::{
    ABORT_CANARY, CANARY, CHECK_OFF, MASK_CANARY, PATIENCE, chat, eventually, http, tool,
};
use rustix::process::Signal;
use serde_json::{Value, json};
use socket2::{Domain, Socket, Type};

use crate::control::{APPROVE, KEY_SHA256, metrics, proxy, tool_call};

/// Longer than a draining process stays when it takes itself for idle.
pub(crate) const LONG_PAUSE: Duration = Duration::from_secs(6);

/// A server whose streams the test writes itself.
struct Server {
    upstream: Upstream,
    connections: mpsc::Receiver<Peer>,
}

/// Both ends of a reply that has begun.
struct Stream {
    client: Peer,
    server: Peer,
    id: String,
}

impl Server {
    /// It answers `/short` at once.
    fn start() -> Self {
        let (opened, connections) = mpsc::channel();
        let upstream = Upstream::start(move |request, peer| {
            if request.path() == "/short" {
                return peer.send(http::sse(chat::stream(["a"])));
            }
            peer.send([http::SSE_HEAD.into(), http::chunk(chat::token("First "))].concat());
            opened.send(Peer::new(peer.stream.try_clone().unwrap())).unwrap();
        });
        Self { upstream, connections }
    }

    fn open(&self, guard: &Guard, key: &str) -> Stream {
        let mut client = Peer::connect(guard.address());
        client.send(request("/v1/chat/completions", key));
        let reply = client.until(|reply| reply.text().contains("First")).unwrap();
        let id = reply.header("x-streamguard-id").unwrap().to_owned();
        Stream { client, server: self.connections.recv_timeout(PATIENCE).unwrap(), id }
    }
}

impl Stream {
    fn end_with(&mut self, events: impl IntoIterator<Item = String>) {
        let wire: Vec<_> =
            events.into_iter().chain([String::new()]).flat_map(http::chunk).collect();
        let _may_be_reset = self.server.try_send(wire);
    }

    /// Ends the reply with this text, and returns all that the client shows.
    fn finish(mut self, text: &str) -> String {
        self.end_with(chat::stream([text]));
        let reply = self.client.message().unwrap();
        assert!(reply.is_complete);
        reply.content()
    }
}

fn request(path: &str, key: &str) -> Vec<u8> {
    http::post_with(path, &format!("Authorization: Bearer {key}\r\n"), "{}")
}

fn status(service: &Service) -> Value {
    service.json("status").remove(0)
}

fn wait_for_draining(service: &Service, count: usize) {
    eventually(&format!("{count} processes drain"), || {
        status(service)["draining"].as_array().is_some_and(|processes| processes.len() == count)
    });
}

/// With its small receive buffer, what it has not read waits on the guard's side.
fn slow_reader(address: SocketAddr) -> Peer {
    let socket = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
    socket.set_recv_buffer_size(4096).unwrap();
    socket.connect(&address.into()).unwrap();
    Peer::new(socket.into())
}

pub(crate) fn document(bytes: usize) -> String {
    json!({"choices": [{"message": {"content": "word ".repeat(bytes / 5)}}]}).to_string()
}

/// A large reply waits in the driver's send.
#[test]
fn a_slow_reader_gets_all_of_a_large_reply() {
    check_slow_reader(12_000_000);
}

/// A small one waits in the kernel, which drops it if the client writes to a closed socket.
#[test]
fn a_slow_reader_gets_all_that_waits_in_the_kernel() {
    check_slow_reader(30_000);
}

fn check_slow_reader(bytes: usize) {
    let body = document(bytes);
    on_both_drivers(|driver| {
        for (words, port) in [
            ("run --protect 8000", 8000),
            ("proxy --listen 127.0.0.1:8080 --upstream 127.0.0.1:8000", 8080),
        ] {
            let Some(network) = Network::new() else { return };
            network.host.enter(|| {
                let reply = http::reply(200, "application/json", &body);
                let _server =
                    Upstream::start_at(([127, 0, 0, 1], 8000).into(), move |request, peer| {
                        let short = http::reply(200, "text/plain", "a");
                        peer.send(if request.path() == "/short" { &short } else { &reply });
                    });
                let mut service = Service::new(&format!("{CHECK_OFF}\n{MASK_CANARY}"));
                let mut first = service.start(&format!("{words} --driver {driver}"));
                let mut client = slow_reader(([127, 0, 0, 1], port).into());
                client.send(http::chat_request());
                service.wait_for_record("completed");
                service.upgrade();
                sleep(LONG_PAUSE);
                let _may_be_reset = client.try_send(http::post("/short", "{}"));
                let reply = client.message().unwrap();
                assert_eq!(reply.body.len(), body.len(), "{words}");
                assert!(reply.body == body.as_bytes());
                eventually("the first has left", || first.has_exited());
            });
        }
    });
}

#[test]
fn every_command_reaches_every_draining_process() {
    on_both_drivers(|driver| {
        let policy = format!("{CHECK_OFF}\n{APPROVE}");
        let mut service = Service::new(&policy);
        let server = Server::start();
        let guard = proxy(&service, driver, &server.upstream);
        let open_five = || ["k0", "k0", "k1", "k0", "k0"].map(|key| server.open(&guard, key));
        let oldest = open_five();
        let before_reload = server.open(&guard, "k0");
        service.upgrade();
        // This process has no stream, and leaves a gap in the line.
        service.upgrade();
        let newer = open_five();
        service.upgrade();
        wait_for_draining(&service, 2);
        assert_eq!(before_reload.finish(CANARY), format!("First {CANARY}"));

        let listed: Vec<_> =
            service.json("streams").iter().map(|stream| stream["id"].clone()).collect();
        let ids: Vec<_> = oldest.iter().chain(&newer).map(|stream| json!(stream.id)).collect();
        // Each thread tells its streams' ages at a moment of its own, so close ones may swap.
        assert!(listed.len() == 10 && ids[..5].iter().all(|id| listed[..5].contains(id)));
        assert!(ids[5..].iter().all(|id| listed[5..].contains(id)));
        assert_eq!(service.json("top")[0]["streams"].as_array().unwrap().len(), 10);
        assert_eq!(service.ok("status").matches("is draining with 5 streams").count(), 2);
        assert!(metrics(&service).contains("\nstreamguard_streams 10\n"));

        let mut others = Vec::new();
        for [masked, killed, banned, approved, denied] in [oldest, newer] {
            check_decision(&service, approved, "approve");
            check_decision(&service, denied, "deny");
            others.push([masked, killed, banned]);
        }

        service.set_policy(&format!("{policy}{MASK_CANARY}"));
        assert!(!service.ok("reload").contains("but not"));
        service.ok(&format!("quarantine add {KEY_SHA256}"));
        for [masked, mut killed, mut banned] in others {
            assert_eq!(masked.finish(CANARY), "First [REDACTED]");
            service.ok(&format!("kill {}", &killed.id[..12]));
            service.wait_for_record(&format!("ended {}", killed.id));
            assert_eq!(killed.client.message().unwrap().finish_reasons(0), ["content_filter"]);
            assert!(banned.client.message().unwrap().is_complete);
        }

        // The counts outlive their processes, and the next upgrade too.
        wait_for_draining(&service, 0);
        service.upgrade();
        wait_for_draining(&service, 0);
        let status = status(&service);
        assert_eq!(status["outcomes"], json!({"completed": 5, "partially_delivered": 6}));
        assert_eq!(status["findings"]["canary"], 2);
        assert!(metrics(&service).contains("\nstreamguard_hold_seconds_count 11\n"));
        service.ok("audit verify");
    });
}

fn check_decision(service: &Service, mut stream: Stream, verb: &str) {
    stream.end_with(tool_call("pay_out"));
    eventually("it is held", || status(service)["holds"] == 1);
    let hold = service.json("holds").remove(0);
    service.ok(&format!("holds {verb} {}", hold["id"].as_str().unwrap()));
    assert_eq!(stream.client.message().unwrap().text().contains("pay_out"), verb == "approve");
}

#[test]
fn bans_and_pardons_pass_both_ways() {
    let mut service =
        Service::new(&format!("{CHECK_OFF}\n{ABORT_CANARY}[quarantine]\noffences = 1"));
    let server = Server::start();
    let guard = proxy(&service, "auto", &server.upstream);
    let offending = server.open(&guard, "k1");
    let bystander = server.open(&guard, "k0");
    let mut pooled = [(); 2].map(|()| Peer::connect(guard.address()));
    for client in &mut pooled {
        assert_eq!(client.exchange(&request("/short", "k1")).status(), 200);
    }
    service.upgrade();
    assert_eq!(offending.finish(CANARY), "First ");
    let ask_anew = || Peer::ask(guard.address(), &request("/short", "k1")).status();
    eventually("the new daemon has the ban", || ask_anew() == 403);
    assert_eq!(pooled[0].exchange(&request("/short", "k1")).status(), 403);

    service.ok(&format!("quarantine remove {KEY_SHA256}"));
    assert_eq!(pooled[1].exchange(&request("/short", "k1")).status(), 200);
    assert!(service.json("quarantine list").is_empty());
    assert_eq!(ask_anew(), 200);
    assert_eq!(bystander.finish("last"), "First last");
}

#[test]
fn a_frozen_draining_process_is_named_and_catches_up_and_a_killed_one_is_forgotten() {
    let mut service = Service::new(CHECK_OFF);
    let server = Server::start();
    let guard = proxy(&service, "auto", &server.upstream);
    let [masked, mut banned, _cut] = ["k0", "k1", "k0"].map(|key| server.open(&guard, key));
    service.upgrade();
    guard.process.signal(Signal::STOP);
    service.set_policy(&format!("{CHECK_OFF}\n{MASK_CANARY}"));
    let exception = format!("but not in the draining process {}", guard.process.0.id());
    assert!(service.ok("reload").contains(&exception));
    assert!(service.ok(&format!("quarantine add {KEY_SHA256}")).contains(&exception));
    guard.process.signal(Signal::CONT);
    eventually("it has the new policy", || {
        let status = status(&service);
        status["draining"][0]["revision"] == status["revision"]
    });
    assert_eq!(masked.finish(CANARY), "First [REDACTED]");
    assert!(banned.client.message().unwrap().is_complete);
    drop(guard);
    wait_for_draining(&service, 0);
}

#[test]
fn records_that_syslog_never_took_are_counted_and_reported() {
    // It is bound and does not listen, so that nobody else gets the port.
    let siem = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
    siem.bind(&SocketAddr::from(([127, 0, 0, 1], 0)).into()).unwrap();
    let address = siem.local_addr().unwrap().as_socket().unwrap();
    let mut service = Service::new(&format!("{CHECK_OFF}\naudit.syslog = 'tcp://{address}'"));
    let server = Server::start();
    let mut guard = proxy(&service, "auto", &server.upstream);
    for _ in 0..3 {
        Peer::ask(guard.address(), &request("/short", "k0"));
    }
    service.upgrade();
    eventually("the first has left", || guard.has_exited());
    // The three replies, and its start, upgrade and stop.
    let report = format!("6 records of process {} were not sent to syslog", guard.process.0.id());
    assert!(service.ok("audit").contains(&report));
    assert_eq!(status(&service)["syslog_dropped"], 6);
    service.ok("audit verify");
}

#[test]
fn records_that_wait_at_a_stop_are_sent_if_syslog_takes_them() {
    let siem = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = siem.local_addr().unwrap();
    let service = Service::new(&format!("{CHECK_OFF}\naudit.syslog = 'tcp://{address}'"));
    proxy(&service, "auto", &Server::start().upstream).stop();
    let received = std::io::read_to_string(siem.accept().unwrap().0).unwrap();
    assert!(received.contains(r#""event":"stop""#));
    assert!(!service.ok("audit").contains("unsent"));
}

#[test]
fn the_released_daemon_hands_over_and_its_streams_are_still_reached_by_a_reload() {
    let Some(released) = tool("STREAMGUARD_TEST_RELEASED") else { return };
    on_both_drivers(|driver| {
        let mut service = Service::new(CHECK_OFF);
        let server = Server::start();
        let installed = service.path("streamguard");
        // A copy made here could not be run while another test's child has it open.
        assert!(Command::new("cp").arg(&released).arg(&installed).status().unwrap().success());
        let words = format!(
            "proxy --driver {driver} --listen 127.0.0.1:0 --upstream {}",
            server.upstream.address
        );
        let mut daemon = Command::new(&installed);
        let mut guard = Guard::launch(
            daemon.args(service.daemon(&words).get_args()),
            tempfile::tempdir().unwrap(),
        );
        let [before_reload, after_reload] = ["k0"; 2].map(|key| server.open(&guard, key));
        service.ok(&format!("quarantine add {KEY_SHA256}"));

        fs::remove_file(&installed).unwrap();
        std::os::unix::fs::symlink(binary("guard"), &installed).unwrap();
        service.upgrade();
        service.upgrade();
        wait_for_draining(&service, 1);
        assert_eq!(status(&service)["draining"][0]["pid"], guard.process.0.id());
        assert_eq!(before_reload.finish(CANARY), format!("First {CANARY}"));
        service.set_policy(&format!("{CHECK_OFF}\n{MASK_CANARY}"));
        service.ok("reload");
        eventually("both have reloaded", || guard.log().matches("reloaded: ").count() == 2);
        assert_eq!(after_reload.finish(CANARY), "First [REDACTED]");

        assert_eq!(Peer::ask(guard.address(), &request("/short", "k1")).status(), 403);
        eventually("it has left", || guard.has_exited());
        assert_eq!(service.json("audit --outcome completed").len(), 2);
        service.ok("audit verify");
        let old_cli = Command::new(&released).args(service.command("status").get_args()).output();
        assert!(old_cli.unwrap().status.success());
    });
}

#[test]
fn the_files_of_the_released_daemon_open_whole() {
    let service = Service::new(CHECK_OFF);
    fs::create_dir(service.path("state")).unwrap();
    for entry in fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/fixtures/released")).unwrap() {
        let entry = entry.unwrap();
        fs::copy(entry.path(), service.path("state").join(entry.file_name())).unwrap();
    }
    // The bans have run out since, so their ends move to the year 2100.
    let saved = fs::read_to_string(service.path("state/daemon.json")).unwrap();
    let saved = regex::Regex::new(r",\d{10}\]").unwrap().replace_all(&saved, ",4102444800]");
    fs::write(service.path("state/daemon.json"), &*saved).unwrap();
    assert_eq!(service.json("audit verify")[0]["records"], 6);

    let guard = proxy(&service, "auto", &Server::start().upstream);
    let bans = service.json("quarantine list");
    assert_eq!(
        bans.iter().map(|ban| &ban["caller"]).collect::<Vec<_>>(),
        ["192.0.2.7", KEY_SHA256]
    );
    guard.stop();
    let report = service.json("audit verify").remove(0);
    assert_eq!((&report["ok"], &report["records"]), (&json!(true), &json!(8)));
    assert_eq!(service.json("audit --outcome completed").len(), 2);
}
