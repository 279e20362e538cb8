//! The shortcut from a server to the daemon. `cargo xtask vm kernel` runs these on Linux 6.1.

use std::io::{ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpListener};
use std::thread;
use std::time::Duration;

use guard_tests::client::Peer;
use guard_tests::guard::{Guard, on_both_drivers};
use guard_tests::http::{self, Message};
use guard_tests::netns::Network;
use guard_tests::service::Service;
use guard_tests::{ABORT_CANARY, CANARY, CHECK_OFF, MASK_CANARY, PATIENCE, chat, eventually};
use rustix::process::Signal;
use socket2::{Domain, Protocol, SockRef, Socket, Type};

const OFF: &str = "shortcut = false\n";
const UNFRAMED_HEAD: &str = "HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\n\r\n";

/// A guarded port, whose server the test plays by hand.
struct Rig {
    guard: Guard,
    service: Service,
    listener: TcpListener,
    network: Network,
    /// Its streams are expected to join.
    joins: bool,
    is_blocking: bool,
}

/// Both ends of a reply that is under way.
struct Stream {
    client: Peer,
    server: Peer,
    is_chunked: bool,
    /// The text of all tokens so far.
    sent: String,
}

impl Rig {
    fn new(driver: &str, policy: &str) -> Option<Self> {
        Self::listening(driver, policy, Protocol::TCP)
    }

    fn listening(driver: &str, policy: &str, protocol: Protocol) -> Option<Self> {
        let network = Network::new()?;
        let service = Service::new(&format!("{CHECK_OFF}\n{policy}"));
        let (listener, guard) = network.host.enter(|| {
            let listener = Socket::new(Domain::IPV6, Type::STREAM, Some(protocol)).unwrap();
            listener.bind(&at("[::]").into()).unwrap();
            listener.listen(8).unwrap();
            (listener.into(), service.start(&format!("run --driver {driver} --protect 8000")))
        });
        Some(Self { guard, service, listener, network, joins: policy != OFF, is_blocking: false })
    }

    fn stream(&self) -> Stream {
        self.stream_at(Network::HOST_V4, http::SSE_HEAD)
    }

    /// Returns once the connection has joined, if it is expected to.
    fn stream_at(&self, host: &str, head: &str) -> Stream {
        let mut client = self.network.remote.enter(|| Peer::connect(at(host)));
        client.send(http::chat_request());
        let mut server = Peer::new(self.listener.accept().unwrap().0);
        server.stream.set_read_timeout(Some(PATIENCE)).unwrap();
        server.message().unwrap();
        server.send(head);
        let is_chunked = head.contains("chunked");
        let mut stream = Stream { client, server, is_chunked, sent: String::new() };
        // Only such a socket may join. Afterwards the tests find one that blocks easier to use.
        stream.server.stream.set_nonblocking(!self.is_blocking).unwrap();
        stream.say_in_step(20);
        // Asking for the status has the daemon take its turn.
        eventually("it has joined", || {
            !self.joins
                || (self.count("ShortcutJoined") > 0 && self.packets_for(&mut stream, 2) == 0)
        });
        stream.server.stream.set_nonblocking(false).unwrap();
        stream
    }

    /// Counts the packets between the server and the daemon, while `tokens` more pass.
    fn packets_for(&self, stream: &mut Stream, tokens: usize) -> usize {
        let packets = || {
            let read = || std::fs::read_to_string("/proc/thread-self/net/dev").unwrap();
            let table = self.network.host.enter(read);
            let row = table.split_once("lo:").unwrap().1;
            row.split_whitespace().nth(1).unwrap().parse::<usize>().unwrap()
        };
        let before = packets();
        stream.say_in_step(tokens);
        packets() - before
    }

    fn count(&self, counter: &str) -> u64 {
        self.service.json("status")[0]["kernel"][counter].as_u64().unwrap()
    }

    fn frozen<T>(&self, work: impl FnOnce() -> T) -> T {
        self.guard.process.signal(Signal::STOP);
        let result = work();
        self.guard.process.signal(Signal::CONT);
        result
    }
}

impl Stream {
    fn event(&self, text: &str) -> Vec<u8> {
        let event = chat::token(text);
        if self.is_chunked { http::chunk(event) } else { event.into() }
    }

    fn say(&mut self, text: &str) {
        self.server.send(self.event(text));
        self.sent += text;
    }

    /// Each token is numbered, so that any change of order shows.
    fn say_next(&mut self, padding: usize) {
        self.say(&format!("{}{:padding$},", self.sent.len(), ""));
    }

    fn say_in_step(&mut self, tokens: usize) {
        for _ in 0..tokens {
            self.say_next(0);
            self.catch_up();
        }
    }

    fn catch_up(&mut self) {
        let last = self.sent.rsplit_terminator(',').next().unwrap().trim();
        let has_last = |reply: &Message| {
            let end = &reply.body[reply.body.len().saturating_sub(20_000)..];
            String::from_utf8_lossy(end).contains(&format!("\"{last}")) && end.ends_with(b"\n\n")
        };
        assert!(self.client.until(has_last).is_some_and(|reply| has_last(&reply)));
    }

    fn finish(&mut self) -> Message {
        self.server.send([http::chunk(chat::DONE), http::chunk("")].concat());
        self.client.message().unwrap()
    }

    #[track_caller]
    fn assert_arrives_whole(&mut self) {
        let reply = self.finish();
        assert!(reply.is_complete && reply.content() == self.sent);
    }
}

fn at(host: &str) -> SocketAddr {
    format!("{host}:8000").parse().unwrap()
}

#[test]
fn tokens_skip_tcp_and_are_masked_all_the_same() {
    on_both_drivers(|driver| {
        // Go's servers listen with Multipath TCP.
        for (protocol, rules, expected) in
            [(Protocol::TCP, "", CANARY), (Protocol::MPTCP, MASK_CANARY, "[REDACTED]")]
        {
            let Some(rig) = Rig::listening(driver, rules, protocol) else { return };
            for host in [Network::HOST_V4, Network::HOST_V6] {
                let mut stream = rig.stream_at(host, http::SSE_HEAD);
                // The last ACK for what went by TCP may still come.
                assert!(rig.packets_for(&mut stream, 50) <= 1, "{host}, {protocol:?}");
                let clean = stream.sent.clone();
                chat::pieces(CANARY, 3).iter().for_each(|piece| stream.say(piece));
                assert_eq!(stream.finish().content(), clean + expected);
            }
            assert_eq!(rig.service.json("status")[0]["ports"][0]["path"], "shortcut");
            assert!(rig.service.ok("status").contains("by the shortcut"));
        }
    });
}

#[test]
fn a_key_turns_it_off_and_a_reload_on_again() {
    let Some(mut rig) = Rig::new("auto", OFF) else { return };
    let mut stream = rig.stream();
    assert!(rig.service.ok("status").contains("by TCP: the policy has shortcut = false"));
    assert!(rig.packets_for(&mut stream, 50) >= 50);
    rig.joins = true;
    rig.service.set_policy(CHECK_OFF);
    rig.service.ok("reload");
    assert!(rig.packets_for(&mut rig.stream(), 50) <= 1);
}

#[test]
fn bytes_keep_their_order_across_each_switch() {
    on_both_drivers(|driver| {
        let Some(rig) = Rig::new(driver, "") else { return };
        let mut stream = rig.stream();
        let mut rng = fastrand::Rng::with_seed(21);
        for round in 0..60 {
            // Nagle's algorithm leaves bytes in the server's queue, where no hook sees them.
            stream.server.stream.set_nodelay(rng.bool()).unwrap();
            let mut burst = || {
                for _ in 0..rng.usize(1..40) {
                    stream.say_next(if rng.u8(..20) == 0 { 5000 } else { 0 });
                }
            };
            if round % 2 == 0 {
                rig.frozen(burst)
            } else {
                burst()
            }
            if round % 3 == 0 {
                stream.catch_up();
            }
        }
        stream.assert_arrives_whole();
        assert!(rig.count("ShortcutWrites") > 50);
    });
}

#[test]
fn a_paused_daemon_or_client_pushes_back_on_the_server() {
    on_both_drivers(|driver| {
        let Some(rig) = Rig::new(driver, "") else { return };
        for is_daemon_paused in [true, false] {
            let mut stream = rig.stream();
            SockRef::from(&stream.server.stream).set_send_buffer_size(32 << 10).unwrap();
            stream.server.stream.set_write_timeout(Some(Duration::from_secs(2))).unwrap();
            let redirected = rig.count("ShortcutWrites");
            let mut fill = || loop {
                let text = format!("{}{:2000},", stream.sent.len(), "");
                let event = stream.event(&text);
                stream.sent += &text;
                assert!(stream.sent.len() < 12 << 20, "nothing pushes back");
                match stream.server.stream.write(&event) {
                    Ok(length) if length == event.len() => {}
                    Ok(length) => break event[length..].to_vec(),
                    Err(error) if error.kind() == ErrorKind::WouldBlock => break event,
                    Err(error) => panic!("{error}"),
                }
            };
            let unsent = if is_daemon_paused { rig.frozen(fill) } else { fill() };
            if is_daemon_paused {
                assert_eq!(rig.count("ShortcutWrites") - redirected, 16);
            }
            let Stream { client, server, sent, .. } = &mut stream;
            server.stream.set_write_timeout(Some(PATIENCE)).unwrap();
            let reply = thread::scope(|scope| {
                scope.spawn(|| server.send([unsent, http::chunk("")].concat()));
                client.message().unwrap()
            });
            assert!(reply.content() == *sent);
        }
    });
}

#[test]
fn a_fin_or_a_reset_comes_after_the_last_token_as_it_does_by_tcp() {
    on_both_drivers(|driver| {
        let endings = |policy| {
            let rig = Rig::new(driver, policy)?;
            let mut endings = Vec::new();
            // With 30 tokens, the last ones go by TCP.
            for (resets, tokens) in [(false, 5), (false, 30), (true, 0), (true, 5), (true, 30)] {
                let mut stream = rig.stream_at(Network::HOST_V4, UNFRAMED_HEAD);
                let (mut client, sent) = rig.frozen(|| {
                    (0..tokens).for_each(|_| stream.say_next(0));
                    stream.server.send(chat::finish(0) + chat::DONE);
                    let socket = SockRef::from(&stream.server.stream);
                    let linger = resets.then_some(Duration::ZERO);
                    // A reset would destroy what the server has not yet sent, on either path.
                    thread::sleep(Duration::from_millis(100));
                    socket.set_linger(linger).unwrap();
                    drop(stream.server);
                    // The daemon's kernel answers meanwhile, and gets another reset.
                    thread::sleep(Duration::from_millis(100));
                    (stream.client, stream.sent)
                });
                let reply = client.message().unwrap();
                assert_eq!(reply.content(), sent, "{resets}, {tokens}");
                endings.push(reply.is_complete);
            }
            Some((endings, rig.count("ResetDeferred")))
        };
        let (Some(by_tcp), Some(by_shortcut)) = (endings(OFF), endings("")) else { return };
        assert_eq!(by_tcp, (vec![true, true, false, false, false], 0));
        assert!(by_shortcut.0 == by_tcp.0 && by_shortcut.1 >= 3, "{by_shortcut:?}");
    });
}

#[test]
fn an_abort_resets_the_server_before_the_client_hears_of_it() {
    on_both_drivers(|driver| {
        let Some(rig) = Rig::new(driver, ABORT_CANARY) else { return };
        let mut stream = rig.stream();
        assert!(rig.packets_for(&mut stream, 10) <= 1);
        let clean = stream.sent.clone();
        stream.say(CANARY);
        assert_eq!(stream.client.message().unwrap().content(), clean);
        let error = stream.server.try_send("more").unwrap_err();
        assert_eq!(error.kind(), ErrorKind::ConnectionReset);
    });
}

#[test]
fn the_limits_and_the_kernels_ceilings_hold() {
    let limits = "limits = { request_bytes = 4096, response_bytes = 100_000 }";
    let Some(rig) = Rig::new("auto", limits) else { return };
    let mut stream = rig.stream();
    assert!(rig.packets_for(&mut stream, 10) <= 1);
    stream.client.send([b'x'; 1000]);
    rig.frozen(|| {
        let error = stream.client.try_send(vec![b'x'; 16 << 20]).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::ConnectionReset);
    });
    eventually("the server is reset", || stream.server.try_send(stream.event("word")).is_err());

    let mut stream = rig.stream();
    eventually("the reply is cut", || stream.server.try_send(stream.event("word")).is_err());
    let reply = stream.client.message().unwrap();
    assert!(!reply.is_complete && reply.body.len() < 101_000);
}

#[test]
fn after_kill_9_the_server_is_reset_and_the_client_gets_nothing_more() {
    on_both_drivers(|driver| {
        let Some(rig) = Rig::new(driver, MASK_CANARY) else { return };
        let mut stream = rig.stream();
        assert!(rig.packets_for(&mut stream, 10) <= 1);
        let clean = stream.sent.clone();
        rig.guard.process.signal(Signal::STOP);
        stream.say(CANARY);
        rig.guard.process.signal(Signal::KILL);
        let mut error = None;
        eventually("the server's write fails", || {
            error = stream.server.try_send(stream.event(CANARY)).err().map(|error| error.kind());
            error.is_some()
        });
        assert!(matches!(error, Some(ErrorKind::ConnectionReset | ErrorKind::BrokenPipe)));
        assert_eq!(stream.client.message().unwrap().content(), clean);
    });
}

#[test]
fn an_upgrade_loses_none_of_the_bytes_that_wait_on_it() {
    let Some(mut rig) = Rig::new("auto", "") else { return };
    // With small buffers, a client that does not read soon pauses the daemon.
    for (namespace, buffer) in [(&rig.network.host, "wmem"), (&rig.network.remote, "rmem")] {
        let path = format!("/proc/sys/net/ipv4/tcp_{buffer}");
        namespace.enter(|| std::fs::write(path, "16384 16384 16384").unwrap());
    }
    let mut earlier = rig.stream();
    let mut redirected = 0;
    eventually("the shortcut is full", || {
        (0..4).for_each(|_| earlier.say_next(3000));
        let writes = rig.count("ShortcutWrites");
        std::mem::replace(&mut redirected, writes) == writes
    });
    rig.service.upgrade();
    for stream in [&mut rig.stream(), &mut earlier] {
        stream.catch_up();
        stream.say_in_step(5);
        stream.assert_arrives_whole();
    }
}

#[test]
fn two_connections_from_one_port_never_get_each_others_bytes() {
    let Some(mut rig) = Rig::new("auto", "") else { return };
    let range = "/proc/sys/net/ipv4/ip_local_port_range";
    rig.network.host.enter(|| std::fs::write(range, "20000 20000").unwrap());
    let mut streams = [Network::HOST_V4, Network::HOST_V6].map(|host| {
        let stream = rig.stream_at(host, http::SSE_HEAD);
        assert_eq!(stream.server.stream.peer_addr().unwrap().port(), 20_000);
        rig.joins = false;
        stream
    });
    for _ in 0..20 {
        streams[0].say("first,");
        streams[1].say("second,");
    }
    streams.iter_mut().for_each(Stream::assert_arrives_whole);
    assert_eq!(rig.count("ShortcutJoined"), 1);
}

#[test]
fn the_servers_socket_works_as_any_other_does() {
    let Some(rig) = Rig::new("auto", "") else { return };
    let mut stream = rig.stream();
    assert!(rig.packets_for(&mut stream, 10) <= 1);
    stream.assert_arrives_whole();
    let Stream { mut client, mut server, .. } = stream;

    client.send(http::chat_request());
    let mut peeked = [0; 4096];
    let length = server.stream.peek(&mut peeked).unwrap();
    assert_eq!(rustix::io::ioctl_fionread(&server.stream).unwrap(), length as u64);
    assert_eq!(server.message().unwrap().length, length);

    // The kernel takes these writes only in part.
    server.stream.set_nonblocking(true).unwrap();
    let body = Vec::from_iter((0..8 << 20).map(|at: u32| b'a' + (at % 23) as u8));
    let wire = http::reply(200, "text/plain", &body);
    let reply = thread::spawn(move || client.message().unwrap());
    let mut rest = &wire[..];
    while !rest.is_empty() {
        match server.stream.write(rest) {
            Ok(length) => rest = &rest[length..],
            Err(error) if error.kind() == ErrorKind::WouldBlock => thread::yield_now(),
            Err(error) => panic!("{error}"),
        }
    }
    assert!(reply.join().unwrap().body == body);
}

#[test]
fn a_server_whose_sockets_block_stays_on_tcp() {
    let Some(mut rig) = Rig::new("auto", "") else { return };
    (rig.is_blocking, rig.joins) = (true, false);
    let Stream { client, mut server, .. } = rig.stream();
    eventually("it is refused", || rig.count("ShortcutRefused") == 1);
    assert!(rig.service.ok("status").contains("by TCP: the server uses blocking sockets"));
    // On the shortcut, this read would end as if it had timed out.
    let reader = thread::spawn(move || server.stream.read(&mut [0]).map_err(|error| error.kind()));
    thread::sleep(Duration::from_millis(200));
    drop(client);
    assert_eq!(reader.join().unwrap(), Err(ErrorKind::ConnectionReset));
}
