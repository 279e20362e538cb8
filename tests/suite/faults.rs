//! Faults under load, with a canary in every stream. Each test ends by showing that service is back.

use std::net::{Shutdown, SocketAddr, TcpStream};
use std::process::Command;
use std::thread::sleep;
use std::time::Duration;

use guard_tests::client::Peer;
use guard_tests::disk::Disk;
use guard_tests::guard::{Guard, binary, limited, on_both_drivers};
use guard_tests::load::{self, Tally};
use guard_tests::netns::{Namespace, Network};
use guard_tests::service::Service;
use guard_tests::{CHECK_OFF, MASK_CANARY, eventually, http, sidecar};
use rustix::process::Signal;

const SECOND: Duration = Duration::from_secs(1);

struct Stage<'a> {
    network: Network,
    service: Service,
    driver: &'a str,
}

/// `policy` is added to one that masks the canary.
fn on_stage(policy: &str, test: impl Fn(&Stage<'_>) + Sync) {
    on_both_drivers(|driver| {
        let Some(network) = Network::new() else { return };
        let policy =
            format!("when_down = 'refuse'\n{policy}\n{MASK_CANARY}[[protect]]\nport = 8000");
        test(&Stage { network, service: Service::new(&policy), driver });
    });
}

impl Stage<'_> {
    fn daemon(&self) -> Command {
        self.service.daemon(&format!("run --threads 1 --driver {}", self.driver))
    }

    fn launch(&self, command: &mut Command) -> Guard {
        self.network.host.enter(|| Guard::launch(command, tempfile::tempdir().unwrap()))
    }

    fn server(&self) -> Guard {
        self.launch(Command::new(binary("server-scripted")).arg("0.0.0.0:8000"))
    }

    /// The server and the daemon.
    fn start(&self) -> (Guard, Guard) {
        (self.server(), self.launch(&mut self.daemon()))
    }

    fn during(&self, work: impl FnOnce() + Send) -> Tally {
        let tally = self.network.remote.enter(|| load::during(address(), work));
        assert_eq!(tally.leaked, 0, "{tally:?}");
        tally
    }

    fn assert_recovered(&self) {
        self.during(|| {}).assert_undisturbed();
    }

    fn ask(&self, path: &str) -> Peer {
        let mut peer = self.network.remote.enter(|| Peer::connect(address()));
        peer.send(http::post(path, "{}"));
        peer
    }
}

fn address() -> SocketAddr {
    format!("{}:8000", Network::HOST_V4).parse().unwrap()
}

fn freeze(program: &Guard) {
    program.process.signal(Signal::STOP);
    sleep(SECOND);
    program.process.signal(Signal::CONT);
}

#[test]
fn with_the_check_off_every_stream_leaks() {
    on_stage("", |stage| {
        stage.service.set_policy(&format!("{CHECK_OFF}\n[[protect]]\nport = 8000"));
        let _programs = stage.start();
        let tally = stage.network.remote.enter(|| load::during(address(), || {}));
        assert!(tally.leaked >= 8 && tally.masked == 0, "{tally:?}");
    });
}

#[test]
fn the_daemon_is_frozen_and_then_killed() {
    on_stage("", |stage| {
        let (_server, guard) = stage.start();
        stage.during(|| freeze(&guard)).assert_undisturbed();
        let tally = stage.during(|| drop(guard));
        assert!(tally.broken > 0 && tally.refused > 0, "{tally:?}");
        // As systemd would.
        let _guard = stage.launch(&mut stage.daemon());
        stage.assert_recovered();
    });
}

#[test]
fn the_server_is_frozen_and_then_killed() {
    on_stage("", |stage| {
        let (server, _guard) = stage.start();
        stage.during(|| freeze(&server)).assert_undisturbed();
        assert!(stage.during(|| drop(server)).broken > 0);
        let _server = stage.server();
        stage.assert_recovered();
    });
}

#[test]
fn the_sidecar_is_frozen_and_then_killed() {
    on_stage("release.contract = 'window'\nverdict.socket = 'verdict.sock'", |stage| {
        let start = || sidecar::start(&stage.service.path("verdict.sock"), 1);
        let is_served = || stage.ask("/").message().unwrap().status() == 200;
        let sidecar = start();
        let _programs = stage.start();
        eventually("it is connected", is_served);
        stage.during(|| freeze(&sidecar)).assert_undisturbed();
        assert!(stage.during(|| drop(sidecar)).broken > 0);
        assert!(!is_served());
        let _sidecar = start();
        eventually("it is connected again", is_served);
        stage.assert_recovered();
    });
}

#[test]
fn idle_clients_take_every_descriptor() {
    on_stage("", |stage| {
        // From outside, since following a namespace takes descriptors too.
        let outside = Namespace::new();
        let inside = stage.network.host.path();
        stage.service.set_policy(&format!(
            "limits.client_idle_ms = 3000\n{MASK_CANARY}[[protect]]\nport = 8000\nnetns = '{inside}'"
        ));
        let _server = stage.server();
        let mut daemon = limited("nofile=200", &stage.daemon());
        let guard = outside.enter(|| Guard::launch(&mut daemon, tempfile::tempdir().unwrap()));
        let mut kept = stage.ask("/");
        assert!(kept.message().unwrap().is_complete);
        let mut idle = Vec::new();
        stage.during(|| {
            for _ in 0..20 {
                idle.extend((0..20).filter_map(|_| TcpStream::connect(address()).ok()));
                sleep(SECOND / 100);
            }
            guard.wait_for_log("out of file descriptors");
            assert!(kept.exchange(&http::chat_request()).content().contains("[REDACTED]"));
            assert_eq!(stage.service.states(), "protected");
        });
        drop(idle);
        eventually("the descriptors are free", || guard.descriptors() < 100);
        stage.assert_recovered();
        assert!(!guard.log().contains("leaving namespace") && !guard.log().contains("audit log"));
    });
}

#[test]
fn more_streams_have_data_than_there_are_receive_buffers() {
    on_stage("", |stage| {
        let (_server, guard) = stage.start();
        let tally = stage.during(|| {
            let crowd = (0..300).map(|_| Peer::connect(address()));
            let mut crowd: Vec<_> = crowd.collect();
            // So that they all come in one turn of the ring.
            eventually("all are accepted", || guard.descriptors() > 300);
            guard.process.signal(Signal::STOP);
            for peer in &mut crowd {
                peer.send(http::chat_request());
            }
            guard.process.signal(Signal::CONT);
            sleep(SECOND / 4);
            freeze(&guard);
            for mut peer in crowd {
                let content = peer.message().unwrap().content();
                assert_eq!(content, "a a a a a a a a [REDACTED] z z z z z z z z");
            }
        });
        tally.assert_undisturbed();
    });
}

#[test]
fn the_audit_disk_fills_up() {
    on_stage("", |stage| {
        let disk = Disk::mount(stage.service.path("state"));
        let (_server, guard) = stage.start();
        let tally = stage.during(|| {
            disk.fill();
            guard.wait_for_log("cannot write the audit log");
            disk.free();
            guard.wait_for_log("is written again");
        });
        tally.assert_undisturbed();
        stage.service.ok("audit verify");
    });
}

#[test]
fn the_interface_is_removed_and_comes_back() {
    on_stage("", |stage| {
        let (_server, guard) = stage.start();
        let host = &stage.network.host;
        let tally = host.enter(|| {
            load::during(([127, 0, 0, 1], 8000).into(), || {
                let mut cut_off = stage.ask("/");
                cut_off.until(|reply| !reply.body.is_empty());
                host.run("ip link delete eth0");
                sleep(SECOND);
                stage.network.wire();
                assert!(cut_off.message().unwrap().content().contains("[REDACTED]"));
            })
        });
        tally.assert_undisturbed();
        eventually("it is hooked again", || guard.log().matches("eth0: requests").count() == 2);
        stage.assert_recovered();
    });
}

#[test]
fn sick_clients_disturb_nobody_and_are_let_go() {
    on_stage("limits.client_idle_ms = 3000", |stage| {
        let (_server, guard) = stage.start();
        let before = guard.descriptors();
        let mut sick = Vec::new();
        let tally = stage.during(|| {
            sick.extend((0..5).map(|_| stage.ask("/flood")));
            let mut trickling: Vec<_> = (0..20).map(|_| Peer::connect(address())).collect();
            for (at, byte) in http::chat_request().into_iter().enumerate() {
                for peer in &mut trickling {
                    peer.send([byte]);
                }
                sleep(SECOND / 50);
                if at % 10 == 0 {
                    let mut peer = stage.ask("/");
                    peer.read(SECOND / 100 * (at as u32 + 1) / 4);
                    peer.stream.shutdown(Shutdown::Write).unwrap();
                    sick.push(peer);
                }
            }
            for mut peer in trickling {
                assert!(peer.message().unwrap().content().contains("[REDACTED]"));
            }
        });
        tally.assert_undisturbed();
        eventually("they are let go", || guard.descriptors() <= before);
        for mut peer in sick {
            peer.wait_for_end();
            assert!(!load::leaks(&peer.received));
        }
    });
}
