//! Crashes, restarts, upgrades and containers, each in network namespaces of its own.

use std::io::{ErrorKind, IoSliceMut};
use std::mem::MaybeUninit;
use std::net::{SocketAddr, TcpStream};
use std::os::unix::net::UnixDatagram;
use std::os::unix::process::CommandExt;
use std::process::Command;

use guard_tests::client::{End, Peer};
use guard_tests::guard::{Guard, Process, on_both_drivers};
use guard_tests::netns::{Namespace, Network};
use guard_tests::service::Service;
use guard_tests::upstream::Upstream;
use guard_tests::{CANARY, MASK_CANARY, PATIENCE, chat, eventually, http, load};
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, recvmsg};
use socket2::{Domain, Socket, Type};

const MASKED: &str = "[REDACTED]";
const SHUT: &str = "shut";

fn at(host: &str, port: u16) -> SocketAddr {
    format!("{host}:{port}").parse().unwrap()
}

fn serve(namespace: &Namespace) -> Upstream {
    namespace.enter(|| {
        Upstream::start_at(at("[::]", 8000), |_, peer| {
            drop(peer.try_send(http::sse(chat::stream([CANARY]))))
        })
    })
}

fn policy(when_down: &str) -> String {
    format!("when_down = '{when_down}'\n{MASK_CANARY}[[protect]]\nport = 8000\n")
}

fn ask(namespace: &Namespace, address: SocketAddr) -> String {
    match namespace.enter(|| TcpStream::connect_timeout(&address, PATIENCE)) {
        Ok(stream) => {
            // A dead daemon's listener lingers until its ring is torn down, and then resets.
            let mut peer = Peer::new(stream);
            peer.try_send(http::chat_request())
                .ok()
                .and_then(|()| peer.message())
                .map_or(SHUT.to_owned(), |reply| reply.content())
        }
        Err(error) if error.kind() == ErrorKind::ConnectionRefused => SHUT.to_owned(),
        Err(error) => error.to_string(),
    }
}

#[test]
fn a_port_stays_shut_or_open_while_the_daemon_is_down() {
    for (when_down, meanwhile, record) in
        [("refuse", SHUT, "the ports were shut"), ("pass", CANARY, "the ports were unguarded")]
    {
        let Some(network) = Network::new() else { return };
        let _server = serve(&network.host);
        let service = Service::new(&policy(when_down));
        let start = || network.host.enter(|| service.start("run"));
        let everyone_gets = |text: &str| {
            for (client, host) in [
                (&network.remote, Network::HOST_V4),
                (&network.remote, Network::HOST_V6),
                (&network.host, "127.0.0.1"),
            ] {
                assert_eq!(ask(client, at(host, 8000)), text, "{host}");
            }
        };
        let crashed = start();
        everyone_gets(MASKED);
        assert!(service.cli("detach").1.contains("stop it first"));
        drop(crashed);
        everyone_gets(meanwhile);
        let stopped = start();
        everyone_gets(MASKED);
        service.wait_for_record(record);
        stopped.stop();
        everyone_gets(meanwhile);
        let (code, output) = service.cli("status");
        assert_eq!((code, output.contains("are shut")), (4, meanwhile == SHUT), "{output}");
        service.ok("detach");
        everyone_gets(CANARY);
        service.ok("audit verify");
    }
}

#[test]
fn a_daemon_that_cannot_start_after_a_boot_shuts_the_port_all_the_same() {
    let Some(before) = Network::new() else { return };
    let Some(after) = Network::new() else { return };
    let service = Service::new(&policy("refuse"));
    before.host.enter(|| service.start("run")).stop();
    let _server = serve(&after.host);
    assert_eq!(ask(&after.remote, at(Network::HOST_V4, 8000)), CANARY);
    service.set_policy("nonsense");
    assert!(!after.host.enter(|| service.daemon("run").output().unwrap()).status.success());
    assert_eq!(ask(&after.remote, at(Network::HOST_V4, 8000)), SHUT);
}

#[test]
fn a_dead_daemons_exemption_lets_nobody_through() {
    let Some(network) = Network::new() else { return };
    let service = Service::new(&policy("refuse"));
    let server = serve(&network.host);
    let guard = network.host.enter(|| service.start("run"));
    let mut pooled = network.host.enter(|| Peer::connect(at("127.0.0.1", 8000)));
    assert_eq!(pooled.exchange(&http::chat_request()).content(), MASKED);
    drop(guard);
    eventually("its port is free, and shut", || {
        let socket = network.host.enter(|| Socket::new(Domain::IPV4, Type::STREAM, None)).unwrap();
        socket.bind(&at("127.0.0.1", server.seen().peers[0].port()).into()).is_ok()
            && socket.connect(&at("127.0.0.1", 8000).into()).is_err()
    });
    assert_eq!(server.seen().peers.len(), 1);
}

#[test]
fn clients_queue_on_the_stored_listeners_through_a_crash() {
    on_both_drivers(|driver| {
        let Some(network) = Network::new() else { return };
        let mut service = Service::new(&policy("refuse"));
        let _server = serve(&network.host);
        let systemd = UnixDatagram::bind(service.path("notify")).unwrap();
        let mut daemon = service.daemon(&format!("run --threads 1 --driver {driver}"));
        let guard = network.host.enter(|| {
            Guard::launch(
                daemon.env("NOTIFY_SOCKET", service.path("notify")),
                tempfile::tempdir().unwrap(),
            )
        });
        systemd.set_read_timeout(Some(PATIENCE)).unwrap();
        let mut told = String::new();
        let mut stored = Vec::new();
        while !told.contains("WATCHDOG=1") {
            let mut text = [0; 256];
            let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
            let mut control = RecvAncillaryBuffer::new(&mut space);
            let length = recvmsg(
                &systemd,
                &mut [IoSliceMut::new(&mut text)],
                &mut control,
                RecvFlags::CMSG_CLOEXEC,
            )
            .unwrap()
            .bytes;
            told += str::from_utf8(&text[..length]).unwrap();
            if let Some(RecvAncillaryMessage::ScmRights(files)) = control.drain().next() {
                stored.extend(files);
            }
        }
        assert!(told.contains("READY=1"), "{told}");
        drop(guard);
        std::thread::sleep(std::time::Duration::from_millis(300));
        let mut waiting = [Network::HOST_V4, Network::HOST_V6]
            .map(|host| network.remote.enter(|| Peer::connect(at(host, 8000))));
        for client in &mut waiting {
            client.send(http::chat_request());
        }

        let name = told.split("FDNAME=").nth(1).unwrap().lines().next().unwrap();
        let mut shell = Command::new("sh");
        shell
            .args(["-c", r#"LISTEN_PID=$$ exec "$0" "$@" 3<&0 4<&1"#])
            .arg(daemon.get_program())
            .args(daemon.get_args());
        shell
            .env("LISTEN_FDS", "2")
            .env("LISTEN_FDNAMES", format!("{name}:{name}"))
            .stdin(stored.remove(0))
            .stdout(stored.remove(0));
        let _guard = network.host.enter(|| Guard::launch(&mut shell, tempfile::tempdir().unwrap()));
        assert_eq!(waiting.map(|mut client| client.message().unwrap().content()), [MASKED; 2]);
        service.upgrade();
    });
}

#[test]
fn reloads_and_upgrades_under_load_disturb_no_stream() {
    on_both_drivers(|driver| {
        for (words, when_down) in [
            ("run", "refuse"),
            ("run", "pass"),
            ("proxy --listen 127.0.0.1:8080 --upstream 127.0.0.1:8000", "pass"),
        ] {
            let Some(network) = Network::new() else { return };
            let mut service = Service::new(&policy(when_down));
            network.host.enter(|| {
                let _server = load::serve(at("0.0.0.0", 8000));
                let mut first = service.start(&format!("{words} --driver {driver}"));
                let address = at("127.0.0.1", if words == "run" { 8000 } else { 8080 });
                load::during(address, || {
                    service.set_policy(&format!("{}# again", policy(when_down)));
                    service.ok("reload");
                    service.upgrade();
                    // Only the new process can find this wrong, and the running one must go on.
                    service.set_policy(&format!(
                        "{}tls = {{ cert_file = 'policy.toml', key_file = 'policy.toml' }}",
                        policy(when_down)
                    ));
                    assert_eq!([service.cli("upgrade").0, service.cli("reload").0], [1, 1]);
                    service.set_policy(&policy(when_down));
                    service.upgrade();
                })
                .assert_undisturbed();
                eventually("the first has left", || first.has_exited());
                assert_eq!(service.states(), "protected");
                service.ok("audit verify");
            });
        }
    });
}

#[test]
fn a_connection_that_predates_the_guard_is_closed_or_reported() {
    for mode in ["enforce", "monitor"] {
        let Some(network) = Network::new() else { return };
        let service = Service::new(&format!("mode = '{mode}'\n{}", policy("pass")));
        let _server = serve(&network.host);
        let mut pooled = [Network::HOST_V4, Network::HOST_V6]
            .map(|host| network.remote.enter(|| Peer::connect(at(host, 8000))));
        assert!(
            pooled
                .iter_mut()
                .all(|client| client.exchange(&http::chat_request()).content() == CANARY)
        );
        let _guard = network.host.enter(|| service.start("run"));
        service.wait_for_record("2 connections predate the guard");
        if mode == "monitor" {
            assert_eq!(
                (
                    pooled[0].exchange(&http::chat_request()).content().as_str(),
                    service.states().as_str()
                ),
                (CANARY, "bypassed")
            );
            service.set_policy(&policy("pass"));
            service.ok("reload");
        }
        assert_eq!(pooled.map(|mut client| client.wait_for_end()), [End::Reset; 2]);
        assert_eq!(service.states(), "protected");
    }
}

/// As Docker publishes a port: the host's `8000 + number` leads to the container's 8000.
fn container(network: &Network, number: u16, name: &str) -> (Namespace, Upstream, Process) {
    let inside = Namespace::new();
    let host = &network.host;
    host.run(&format!("ip link add c{number} type veth peer name eth0 netns {}", inside.path()));
    host.run(&format!("ip address add 10.0.{number}.1/24 dev c{number}"));
    host.run(&format!("ip link set c{number} up"));
    inside.run(&format!("ip address add 10.0.{number}.2/24 dev eth0"));
    inside.run("ip link set eth0 up");
    inside.run(&format!("ip route add default via 10.0.{number}.1"));
    host.enter(|| std::fs::write("/proc/sys/net/ipv4/ip_forward", "1")).unwrap();
    host.run(
        "nft add table ip nat ; add chain ip nat in { type nat hook prerouting priority -100 ; }",
    );
    host.run(&format!(
        "nft add rule ip nat in iif eth0 tcp dport {} dnat to 10.0.{number}.2:8000",
        8000 + number
    ));
    let process =
        Process(inside.enter(|| Command::new("sleep").arg0(name).arg("120").spawn().unwrap()));
    let server = serve(&inside);
    (inside, server, process)
}

#[test]
fn servers_are_followed_into_their_containers_and_across_restarts() {
    on_both_drivers(|driver| {
        let Some(network) = Network::new() else { return };
        let service = Service::new(&policy("refuse"));
        let name = format!("server-{}-{driver}", std::process::id());
        let _proxy = serve(&network.host);
        let first = container(&network, 0, &name);
        let _second = container(&network, 1, &name);
        let third = container(&network, 2, "other");
        let replies =
            || [8000, 8001, 8002].map(|port| ask(&network.remote, at(Network::HOST_V4, port)));
        let guard = network.host.enter(|| service.start(&format!("run --driver {driver}")));
        assert_eq!(
            (replies(), service.states().as_str(), service.cli("status").0),
            ([CANARY; 3].map(String::from), "bypassed", 3)
        );

        let tables =
            format!("process = '{name}'\n[[protect]]\nport = 8000\nnetns = '{}'", third.0.path());
        service.set_policy(&(policy("refuse") + &tables));
        service.ok("reload");
        assert_eq!(
            (replies(), service.states().as_str()),
            ([MASKED; 3].map(String::from), "protected protected protected")
        );
        assert_eq!(
            ask(&network.host, at("127.0.0.1", 8000)),
            CANARY,
            "the host's own port is no longer named"
        );

        drop(first);
        eventually("the guard lets the namespace go", || {
            !network.host.run("ip link").contains("c0@")
        });
        let _restarted = container(&network, 0, &name);
        eventually("it is followed", || service.states() == "protected protected protected");
        assert_eq!(replies(), [MASKED; 3]);
        guard.stop();
        assert_eq!(replies(), [SHUT; 3]);
    });
}

#[test]
fn the_doctor_finds_an_unguarded_server_in_another_namespace() {
    let Some(network) = Network::new() else { return };
    let service = Service::new("[[protect]]\nport = 8000");
    let mut server = Command::new("sleep");
    let listener = network.remote.enter(|| std::net::TcpListener::bind("0.0.0.0:8123").unwrap());
    let _server = Process(network.remote.enter(|| {
        server
            .arg0("tritonserver")
            .arg("60")
            .stdin(std::os::fd::OwnedFd::from(listener))
            .spawn()
            .unwrap()
    }));
    let _guard = network.host.enter(|| service.start("run"));
    let (code, output) = network.host.enter(|| service.cli("doctor"));
    assert!(
        code == 3 && output.contains("fix: streamguard protect 8123 --process tritonserver"),
        "{output}"
    );
    assert!(
        output.contains("ok    kernel") && output.contains("port 8000 of host: no_server"),
        "{output}"
    );
    service.set_policy(&format!("[[protect]]\nport = 8123\nnetns = '{}'", network.remote.path()));
    service.ok("reload");
    assert!(!service.cli("doctor").1.contains("protect 8123"));
}

#[test]
fn the_doctor_finds_the_other_doors_of_a_guarded_server_and_of_its_runner() {
    let Some(network) = Network::new() else { return };
    let service = Service::new("[[protect]]\nport = 8000");
    let _guard = network.host.enter(|| service.start("run"));
    let listener = |at| std::os::fd::OwnedFd::from(std::net::TcpListener::bind(at).unwrap());
    let _server = Process(network.host.enter(|| {
        // The shell stands for a server of an unknown kind, and its child for a runner.
        let script = "(exec -a llama-server sleep 60 >&2 2>&-) & exec 2>&-; wait";
        let mut shell = Command::new("bash");
        shell.arg0("my-server").args(["-c", script]).process_group(0);
        shell.stdin(listener("0.0.0.0:8000")).stdout(listener("0.0.0.0:8001"));
        shell.stderr(listener("127.0.0.1:40123")).spawn().unwrap()
    }));
    let report = || network.host.enter(|| service.cli("doctor").1);
    eventually("the runner is found", || {
        let report = report();
        let is_runner = |line: &str| line.contains("port 40123") && line.contains("any local user");
        report.lines().any(is_runner)
            && report.contains("my-server listens unprotected on port 8001")
    });
}

#[test]
fn a_gap_does_not_claim_that_new_containers_were_shut() {
    let Some(network) = Network::new() else { return };
    let table = format!("[[protect]]\nport = 8000\nnetns = '{}'", network.remote.path());
    let service = Service::new(&format!("when_down = 'refuse'\n{table}"));
    let start = || network.host.enter(|| service.start("run"));
    start().stop();
    let _guard = start();
    service.wait_for_record("shut in the 1 namespaces known before, and open in any other");
}
