//! Steering and ceilings, each in network namespaces of its own.

use std::io::{ErrorKind, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::time::Duration;

use guard_tests::client::{End, Peer};
use guard_tests::guard::{Guard, on_both_drivers};
use guard_tests::netns::{Namespace, Network};
use guard_tests::upstream::Upstream;
use guard_tests::{CANARY, MASK_CANARY, PATIENCE, chat, eventually, http};
use rustix::process::{PidfdFlags, PidfdGetfdFlags, Signal, pidfd_getfd, pidfd_open};
use socket2::{Domain, Socket, Type};

const PORT: u16 = 8000;
const SMALL_LIMITS: &str = "[limits]\nrequest_bytes = 4096\nresponse_bytes = 4096";
/// The limit and the slack.
const CEILING: usize = 4096 + 16 * 1024;

fn with_xdp() -> String {
    format!("xdp = true\n{SMALL_LIMITS}")
}

fn at(host: &str) -> SocketAddr {
    format!("{host}:{PORT}").parse().unwrap()
}

fn serve(namespace: &Namespace, address: SocketAddr) -> Upstream {
    namespace.enter(|| {
        Upstream::start_at(address, |request, peer| match request.path() {
            "/echo" => peer.send(http::reply(200, "text/plain", &request.body)),
            _ => peer.send(http::sse(chat::stream(chat::pieces(CANARY, 4)))),
        })
    })
}

fn guard(namespace: &Namespace, driver: &str, policy: &str) -> Guard {
    namespace.enter(|| Guard::start(&mut Guard::run_command(driver, PORT), policy))
}

fn connect(namespace: &Namespace, address: SocketAddr) -> Peer {
    namespace.enter(|| Peer::connect(address))
}

fn ask(namespace: &Namespace, address: SocketAddr) -> String {
    connect(namespace, address).exchange(&http::chat_request()).content()
}

/// A client by each way that packets can come: veth and loopback, IPv4 and IPv6.
fn ways(network: &Network) -> [(&Namespace, SocketAddr); 4] {
    [
        (&network.remote, at(Network::HOST_V4)),
        (&network.remote, at(Network::HOST_V6)),
        (&network.host, at("127.0.0.1")),
        (&network.host, at("[::1]")),
    ]
}

fn counter(log: &str, name: &str) -> u64 {
    log.split(&format!(" {name}="))
        .nth(1)
        .unwrap()
        .split_whitespace()
        .next()
        .unwrap()
        .parse()
        .unwrap()
}

#[test]
fn every_client_is_steered_and_a_stop_or_a_kill_leaves_the_port_as_it_was() {
    on_both_drivers(|driver| {
        let Some(network) = Network::new() else { return };
        let server = serve(&network.host, at("[::]"));
        let other_port = serve(&network.host, "0.0.0.0:8001".parse().unwrap());
        let own_addresses =
            [(&network.host, at(Network::HOST_V4)), (&network.host, at(Network::HOST_V6))];
        let everyone_gets = |text: &str| {
            for (client, address) in ways(&network).into_iter().chain(own_addresses) {
                assert_eq!(ask(client, address), text, "{address}");
            }
        };
        everyone_gets(CANARY);

        let running = guard(&network.host, driver, MASK_CANARY);
        everyone_gets("[REDACTED]");
        let requests = server.seen().requests;
        let forwarded: Vec<_> =
            requests[6..8].iter().map(|request| request.header("x-forwarded-for")).collect();
        assert_eq!(forwarded, [Some(Network::REMOTE_V4), Some(Network::REMOTE_V6)]);
        assert_eq!(
            ask(
                &network.remote,
                SocketAddr::new(at(Network::HOST_V4).ip(), other_port.address.port())
            ),
            CANARY
        );
        assert!(counter(&running.stop(), "Steered") >= 6);
        everyone_gets(CANARY);

        let killed = guard(&network.host, driver, &format!("xdp = true\n{MASK_CANARY}"));
        everyone_gets("[REDACTED]");
        drop(killed);
        everyone_gets(CANARY);
        assert!(!network.host.run("ip link show eth0").contains("xdp"));
    });
}

#[test]
fn a_loopback_only_server_stays_private() {
    on_both_drivers(|driver| {
        let Some(network) = Network::new() else { return };
        let server = serve(&network.host, at("127.0.0.1"));
        let _guard = guard(&network.host, driver, MASK_CANARY);
        for host in [Network::HOST_V4, Network::HOST_V6] {
            assert_eq!(
                connect(&network.remote, at(host)).exchange(&http::chat_request()).status(),
                502
            );
        }
        assert!(server.seen().peers.is_empty());
        assert_eq!(ask(&network.host, at("127.0.0.1")), "[REDACTED]");
    });
}

#[test]
fn a_local_user_cannot_claim_the_daemons_exemption() {
    on_both_drivers(|driver| {
        let Some(network) = Network::new() else { return };
        let listener = network.host.enter(|| TcpListener::bind(at("127.0.0.1")).unwrap());
        let guard = guard(&network.host, driver, MASK_CANARY);
        let dial_from = |source: SocketAddr| {
            let socket = network.host.enter(|| Socket::new(Domain::IPV4, Type::STREAM, None))?;
            socket.set_reuse_address(true)?;
            socket.set_reuse_port(true)?;
            socket.bind(&source.into())?;
            socket.connect(&at("127.0.0.1").into())?;
            std::io::Result::Ok(Peer::new(socket.into()))
        };

        let mut client = connect(&network.host, at("127.0.0.1"));
        client.send(http::chat_request());
        let (connection, exempt) = listener.accept().unwrap();
        assert_eq!(dial_from(exempt).err().map(|error| error.kind()), Some(ErrorKind::AddrInUse));

        // The server resets the connection while the daemon cannot remove its entry.
        guard.process.signal(Signal::STOP);
        socket2::SockRef::from(&connection).set_linger(Some(Duration::ZERO)).unwrap();
        drop(connection);
        assert_eq!(dial_from(exempt).err().map(|error| error.kind()), Some(ErrorKind::AddrInUse));
        guard.process.signal(Signal::CONT);
        assert_eq!(client.message().unwrap().status(), 502);

        // Once the port is free, the exemption is gone.
        let mut heir = None;
        eventually("the port is free", || {
            heir = dial_from(exempt).ok();
            heir.is_some()
        });
        heir.as_mut().unwrap().send(http::chat_request());
        let mut server = Peer::new(listener.accept().unwrap().0);
        assert_eq!(server.message().unwrap().header("x-forwarded-for"), Some("127.0.0.1"));
    });
}

#[test]
fn the_daemons_own_listeners_serve_nobody() {
    let Some(network) = Network::new() else { return };
    let _guard = guard(&network.host, "auto", "");
    let listening = network.host.run("ss -Hltn4");
    let mut client =
        connect(&network.host, listening.split_whitespace().nth(3).unwrap().parse().unwrap());
    client.wait_for_end();
    assert!(client.received.is_empty());
}

#[test]
fn a_second_daemon_on_one_port_is_refused() {
    let Some(network) = Network::new() else { return };
    let _first = guard(&network.host, "auto", "");
    let second = network.host.enter(|| Guard::run_command("auto", PORT).output().unwrap());
    assert!(String::from_utf8_lossy(&second.stderr).contains("already protects port 8000"));
}

#[test]
fn the_server_can_restart_while_guarded() {
    on_both_drivers(|driver| {
        let Some(network) = Network::new() else { return };
        let _guard = guard(&network.host, driver, MASK_CANARY);
        let mut pooled = connect(&network.remote, at(Network::HOST_V4));
        for _ in 0..3 {
            let server = network.host.enter(|| {
                Upstream::start_at(at("0.0.0.0"), |_, peer| {
                    peer.send(http::sse(chat::stream([CANARY])));
                    peer.stream.shutdown(Shutdown::Write).unwrap();
                })
            });
            assert_eq!(pooled.exchange(&http::chat_request()).content(), "[REDACTED]");
            eventually("the server's connection has ended", || !server.seen().ends.is_empty());
            drop(server);
            assert_eq!(
                connect(&network.remote, at(Network::HOST_V4))
                    .exchange(&http::chat_request())
                    .status(),
                502
            );
        }
    });
}

/// Freezes the daemon, so that only the kernel can answer, and floods it by each way.
fn flood_a_frozen_daemon(network: &Network, guard: Guard) {
    let server = serve(&network.host, at("[::]"));
    guard.process.signal(Signal::STOP);
    let mut modest = Vec::new();
    for (namespace, address) in ways(network) {
        let mut within = connect(namespace, address);
        within.send(http::post("/echo", [b'x'; 4000]));
        modest.push(within);

        let mut flood = connect(namespace, address);
        flood.send([b'x'; CEILING]);
        assert!(!flood.read(Duration::from_millis(50)), "{address} was cut below its ceiling");
        flood.send([b'x'; 1000]);
        assert_eq!(flood.wait_for_end(), End::Reset, "{address}");

        // In one write, the segment that crosses the ceiling may also fill the window.
        let mut bulk = connect(namespace, address);
        let error = bulk.try_send(vec![b'x'; 16 << 20]).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::ConnectionReset, "{address}");
    }
    guard.process.signal(Signal::CONT);
    for mut client in modest {
        assert_eq!(client.message().unwrap().body.len(), 4000);
    }
    eventually("each hit is logged", || {
        guard.log().matches(&format!("at its request ceiling of {CEILING} bytes")).count() == 8
    });
    assert_eq!(server.seen().requests.len(), 4);
    let log = guard.stop();
    for name in ["RequestDeferred", "RequestDropped", "ResetSent"] {
        assert!(counter(&log, name) >= 4, "{log}");
    }
}

#[test]
fn the_kernel_resets_a_request_past_its_ceiling_while_the_daemon_is_frozen() {
    on_both_drivers(|driver| {
        let Some(network) = Network::new() else { return };
        let guard = guard(&network.host, driver, &with_xdp());
        assert!(guard.log().contains("eth0: requests are capped in XDP"));
        flood_a_frozen_daemon(&network, guard);
    });
}

#[test]
fn with_a_larger_limit_the_same_flood_is_not_reset() {
    let Some(network) = Network::new() else { return };
    let guard = guard(&network.host, "auto", "");
    guard.process.signal(Signal::STOP);
    let mut flood = connect(&network.remote, at(Network::HOST_V4));
    flood.send([b'x'; CEILING + 1000]);
    assert!(!flood.read(Duration::from_secs(2)));
}

#[test]
fn another_xdp_program_is_left_in_place_and_tc_does_the_work() {
    let Some(network) = Network::new() else { return };
    let _owner =
        network.host.enter(|| Guard::start(&mut Guard::run_command("auto", 9000), "xdp = true"));
    let program =
        || network.host.run("ip link show eth0").split("prog/xdp").nth(1).map(str::to_owned);
    let before = program();
    let guard = guard(&network.host, "auto", &with_xdp());
    assert!(guard.log().contains("ingress (it has another XDP program"));
    flood_a_frozen_daemon(&network, guard);
    assert!(before.is_some() && before == program());
}

#[test]
fn xdp_gives_way_to_tc_at_a_reload() {
    let Some(network) = Network::new() else { return };
    let guard = guard(&network.host, "auto", &with_xdp());
    assert!(network.host.run("ip link show eth0").contains("xdp"));
    std::fs::write(guard.folder().join("policy.toml"), SMALL_LIMITS).unwrap();
    guard.process.signal(Signal::HUP);
    guard.wait_for_log("reloaded");
    assert!(!network.host.run("ip link show eth0").contains("xdp"));
    flood_a_frozen_daemon(&network, guard);
}

#[test]
fn an_interface_that_may_be_a_nic_gets_tc_even_when_it_comes_later() {
    let Some(network) = Network::new() else { return };
    let guard = guard(&network.host, "auto", "xdp = true");
    network.host.run("ip link add br0 type bridge");
    guard.wait_for_log("ingress (XDP would cost it GRO)");
    assert!(!network.host.run("ip link show br0").contains("xdp"));
}

/// Writes to each client from behind the daemon's back, as a daemon gone wrong would.
fn overrun_replies(network: &Network, guard: Guard) {
    let server = network.host.enter(|| Upstream::start_at(at("[::]"), |_, _| {}));
    let daemon = pidfd_open(guard.process.pid(), PidfdFlags::empty()).unwrap();
    for (round, (namespace, address)) in ways(network).into_iter().enumerate() {
        let mut client = connect(namespace, address);
        client.send(http::chat_request());
        eventually("the server has the request", || server.seen().requests.len() > round);
        let sockets = (0..100)
            .filter_map(|fd| pidfd_getfd(&daemon, fd, PidfdGetfdFlags::empty()).ok())
            .map(TcpStream::from);
        let mut sockets =
            sockets.filter(|socket| socket.peer_addr().ok() == client.stream.local_addr().ok());
        let mut socket = sockets.next().unwrap();

        guard.process.signal(Signal::STOP);
        socket.write_all(&[b'x'; CEILING]).unwrap();
        while client.received.len() < CEILING {
            assert!(
                client.read(PATIENCE) && client.end.is_none(),
                "{address} was cut below its ceiling"
            );
        }
        socket.write_all(&[b'x'; 5000]).unwrap();
        assert_eq!(
            (client.wait_for_end(), client.received.len()),
            (End::Reset, CEILING),
            "{address}"
        );

        drop(socket);
        guard.process.signal(Signal::CONT);
        eventually("generation is stopped", || server.seen().ends == vec![End::Reset; round + 1]);
    }
    guard.wait_for_log("at its reply ceiling");
    assert!(counter(&guard.stop(), "ReplyDropped") >= 4);
}

#[test]
fn the_kernel_resets_a_reply_past_its_ceiling() {
    on_both_drivers(|driver| {
        let Some(network) = Network::new() else { return };
        overrun_replies(&network, guard(&network.host, driver, SMALL_LIMITS));
    });
}

#[test]
fn resets_have_right_checksums_when_nothing_is_offloaded() {
    let Some(network) = Network::new() else { return };
    for namespace in [&network.host, &network.remote] {
        namespace.run("ethtool -K eth0 tx off rx off");
    }
    overrun_replies(&network, guard(&network.host, "auto", SMALL_LIMITS));
    for policy in [SMALL_LIMITS, &with_xdp()] {
        flood_a_frozen_daemon(&network, guard(&network.host, "auto", policy));
    }
}

#[test]
fn without_tcx_both_ceilings_work_through_clsact_and_a_stop_removes_them() {
    let Some(network) = Network::new() else { return };
    let start = || {
        network.host.enter(|| {
            Guard::start(
                Guard::run_command("auto", PORT).env("STREAMGUARD_NO_TCX", "1"),
                SMALL_LIMITS,
            )
        })
    };
    let filters =
        || network.host.run("tc filter show dev eth0 egress").matches("name sg_reply_tc").count();
    drop(start());
    let guard = start();
    assert_eq!(filters(), 1, "the killed daemon's filter is replaced");
    overrun_replies(&network, guard);
    flood_a_frozen_daemon(&network, start());
    assert_eq!(filters(), 0);
}

#[test]
fn the_ceiling_moves_for_each_request_and_for_a_413() {
    on_both_drivers(|driver| {
        let Some(network) = Network::new() else { return };
        let _server = serve(&network.host, at("[::]"));
        let guard = guard(&network.host, driver, SMALL_LIMITS);
        for (namespace, address) in ways(&network) {
            // The daemon's own connection carries as much, and has no ceiling.
            let mut client = connect(namespace, address);
            for _ in 0..30 {
                assert_eq!(client.exchange(&http::post("/echo", [b'x'; 4096])).body.len(), 4096);
            }
            assert_eq!(client.exchange(&http::post("/echo", vec![b'x'; 8 << 20])).status(), 413);
        }
        assert_eq!(counter(&guard.stop(), "ResetSent"), 0);
    });
}

#[test]
fn retransmits_are_free() {
    let Some(network) = Network::new() else { return };
    let _server = serve(&network.host, at("[::]"));
    let guard = guard(&network.host, "auto", "[limits]\nrequest_bytes = '10KiB'");
    // The request fits one segment, so each retransmit repeats all of it.
    network.remote.run("ip link set eth0 mtu 16000");
    network.host.run("ip link set eth0 mtu 16000");
    let mut client = connect(&network.remote, at(Network::HOST_V4));
    // Each copy passes the hook, and is then thrown away by the firewall.
    network.host.run(
        "nft add table inet test ; add chain inet test in { type filter hook input priority 0 ; }",
    );
    network.host.run("nft add rule inet test in iif eth0 tcp dport 8000 counter drop");
    client.send(http::post("/echo", [b'x'; 7000]));
    let dropped = || {
        network
            .host
            .run("nft list chain inet test in")
            .split("bytes ")
            .nth(1)
            .unwrap()
            .split(' ')
            .next()
            .unwrap()
            .parse::<usize>()
            .unwrap()
    };
    eventually("more than the ceiling has been sent", || dropped() > 27 * 1024);
    network.host.run("nft flush chain inet test in");
    assert_eq!(client.message().unwrap().body.len(), 7000);
    assert_eq!(counter(&guard.stop(), "RequestDeferred"), 0);
}
