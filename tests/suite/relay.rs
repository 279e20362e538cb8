//! The two drivers, over real sockets.

use std::io::Write;
use std::net::{Shutdown, TcpListener};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;
use std::time::Duration;

use guard_tests::client::{End, Peer};
use guard_tests::guard::{Guard, on_both_drivers};
use guard_tests::http::{self, SSE_HEAD, chunk};
use guard_tests::upstream::Upstream;
use guard_tests::{CANARY, MASK_CANARY, chat, eventually};
use seccompiler::{BpfProgram, SeccompAction, SeccompFilter};

fn echo() -> Upstream {
    Upstream::start(|request, peer| match request.path() {
        "/empty" => peer.send("HTTP/1.1 204 No Content\r\n\r\n"),
        _ if request.head.starts_with("HEAD") => {
            peer.send("HTTP/1.1 200 OK\r\nContent-Length: 12\r\n\r\n")
        }
        "/stream" => peer.send(http::sse(chat::stream([request.text()]))),
        _ => peer.send(http::reply(200, "text/plain", &request.body)),
    })
}

fn one_thread(driver: &str, upstream: &Upstream) -> Guard {
    let mut command = Guard::proxy_command("guard", upstream.address);
    Guard::start(command.args(["--driver", driver, "--threads", "1"]), "")
}

#[test]
fn one_connection_carries_every_kind_of_exchange() {
    on_both_drivers(|driver| {
        let upstream = echo();
        let guard = Guard::proxy(driver, MASK_CANARY, upstream.address);
        let mut client = Peer::connect(guard.address());
        assert_eq!(client.exchange(&http::post("/stream", CANARY)).content(), "[REDACTED]");
        assert_eq!(client.exchange(b"GET /empty HTTP/1.1\r\n\r\n").status(), 204);

        client.send("HEAD / HTTP/1.1\r\n\r\n");
        let head = client.until(|_| true).unwrap();
        assert_eq!((head.header("content-length"), head.body.len()), (Some("12"), 0));
        client.received.clear();

        let chunked = b"POST / HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nhe\r\n3\r\nllo\r\n0\r\n\r\n";
        assert_eq!(client.exchange(chunked).text(), "hello");
        let expecting = b"POST / HTTP/1.1\r\nExpect: 100-continue\r\nContent-Length: 2\r\n\r\n";
        assert_eq!(client.exchange(expecting).status(), 100);
        assert_eq!(client.exchange(b"hi").text(), "hi");

        client.send([http::post("/stream", "one"), http::post("/", "two")].concat());
        assert_eq!(
            [client.message().unwrap().content(), client.message().unwrap().text()],
            ["one", "two"]
        );

        let seen = upstream.seen();
        assert_eq!((seen.peers.len(), seen.requests.len()), (1, 7));
        assert_eq!(seen.requests[0].header("x-forwarded-for"), Some("127.0.0.1"));
    });
}

#[test]
fn http_1_0_gets_no_chunks_and_keeps_alive_only_on_request() {
    on_both_drivers(|driver| {
        let upstream = echo();
        let guard = Guard::proxy(driver, "", upstream.address);
        let mut client = Peer::connect(guard.address());
        let kept = client
            .exchange(b"POST / HTTP/1.0\r\nConnection: keep-alive\r\nContent-Length: 2\r\n\r\nhi");
        assert_eq!((kept.text().as_str(), kept.header("connection")), ("hi", Some("keep-alive")));
        let last = client.exchange(b"POST /stream HTTP/1.0\r\nContent-Length: 2\r\n\r\nhi");
        assert_eq!((last.text(), client.end), (chat::stream(["hi"]).concat(), Some(End::Closed)));
    });
}

#[test]
fn an_oversized_upload_gets_its_413_and_never_reaches_the_server() {
    on_both_drivers(|driver| {
        let upstream = echo();
        let guard = Guard::proxy(driver, "[limits]\nrequest_bytes = '1MiB'", upstream.address);
        assert_eq!(
            Peer::ask(guard.address(), &http::post("/", vec![b'x'; 20 << 20])).status(),
            413
        );
        assert!(upstream.seen().peers.is_empty());
        assert_eq!(
            Peer::ask(guard.address(), &http::post("/", vec![b'x'; 1 << 20])).body.len(),
            1 << 20
        );
    });
}

#[test]
fn a_server_that_is_down_gives_502() {
    on_both_drivers(|driver| {
        let unused =
            socket2::Socket::new(socket2::Domain::IPV4, socket2::Type::STREAM, None).unwrap();
        unused.bind(&std::net::SocketAddr::from(([127, 0, 0, 1], 0)).into()).unwrap();
        let guard = Guard::proxy(driver, "", unused.local_addr().unwrap().as_socket().unwrap());
        let reply = Peer::ask(guard.address(), &http::chat_request());
        assert_eq!(reply.status(), 502);
        assert!(reply.text().contains("connection refused"), "{}", reply.text());
    });
}

#[test]
fn tls_and_http_2_are_refused_by_name_where_the_server_has_neither() {
    on_both_drivers(|driver| {
        let upstream = Upstream::replying(http::reply(400, "text/plain", ""));
        let guard = Guard::proxy(driver, "", upstream.address);
        for (opening, name) in [
            (&b"\x16\x03\x01\x02\x00\x01"[..], "speaks TLS"),
            (b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", "speaks HTTP/2"),
        ] {
            let mut client = Peer::connect(guard.address());
            client.send(opening);
            client.wait_for_end();
            guard.wait_for_log(name);
        }
        assert_eq!(upstream.seen().peers.len(), 1);
    });
}

#[test]
fn when_the_client_leaves_a_silent_server_is_reset() {
    on_both_drivers(|driver| {
        let upstream = Upstream::start(|_, _| {});
        let guard = Guard::proxy(driver, "", upstream.address);
        let idle = guard.tcp_sockets();
        for (round, how) in [Shutdown::Write, Shutdown::Both].into_iter().enumerate() {
            let mut client = Peer::connect(guard.address());
            client.send(http::chat_request());
            eventually("the server has the request", || upstream.seen().requests.len() > round);
            assert!(guard.tcp_sockets() >= idle + 2);
            client.stream.shutdown(how).unwrap();
            eventually("the server is reset", || {
                upstream.seen().ends == vec![End::Reset; round + 1]
            });
        }
        eventually("every socket is closed", || guard.tcp_sockets() == idle);
    });
}

#[test]
fn connections_to_the_server_leave_no_port_in_time_wait() {
    on_both_drivers(|driver| {
        let upstream = echo();
        let guard = Guard::proxy(driver, "", upstream.address);
        for round in 0..100 {
            let headers = if round % 2 == 0 { "Connection: close\r\n" } else { "" };
            assert_eq!(
                Peer::ask(guard.address(), &http::post_with("/", headers, "hi")).text(),
                "hi"
            );
        }
        eventually("the server's connections have ended", || upstream.seen().ends.len() == 100);
        let sockets = std::fs::read_to_string("/proc/net/tcp").unwrap();
        for peer in upstream.seen().peers {
            let time_wait =
                format!("0100007F:{:04X} 0100007F:{:04X} 06", peer.port(), upstream.address.port());
            assert!(!sockets.contains(&time_wait));
        }
    });
}

/// Waits until `progress` has stood still for a while, and returns it.
fn stalled(progress: &AtomicUsize) -> usize {
    let mut last = usize::MAX;
    while std::mem::replace(&mut last, progress.load(Ordering::SeqCst)) != last || last == 0 {
        thread::sleep(Duration::from_millis(500));
    }
    last
}

#[test]
fn a_client_that_does_not_read_pauses_its_server_and_nobody_else() {
    const BLOCKS: usize = 1000;
    on_both_drivers(|driver| {
        let block = |number: usize| chat::token(&format!("{number:x}, {}", "word ".repeat(13_000)));
        let written = Arc::new(AtomicUsize::new(0));
        let progress = written.clone();
        let upstream = Upstream::start(move |request, peer| {
            peer.send(SSE_HEAD);
            for number in 0..if request.path() == "/long" { BLOCKS } else { 0 } {
                peer.send(chunk(block(number)));
                progress.fetch_add(1, Ordering::SeqCst);
            }
            peer.send([chunk(chat::DONE), chunk("")].concat());
        });
        let guard = one_thread(driver, &upstream);
        let mut slow = Peer::connect(guard.address());
        slow.send(http::post("/long", ""));
        assert!(stalled(&written) < BLOCKS * 3 / 4);
        assert!(Peer::ask(guard.address(), &http::chat_request()).is_complete);
        let expected = (0..BLOCKS).map(block).collect::<String>() + chat::DONE;
        assert!(slow.message().unwrap().body == expected.as_bytes());
    });
}

#[test]
fn a_server_that_does_not_answer_pauses_a_pipelining_client() {
    const BLOCKS: usize = 2000;
    on_both_drivers(|driver| {
        let deaf = TcpListener::bind("127.0.0.1:0").unwrap();
        let guard = Guard::proxy(driver, "", deaf.local_addr().unwrap());
        let client = Peer::connect(guard.address());
        let written = AtomicUsize::new(0);
        thread::scope(|scope| {
            scope.spawn(|| {
                let request = http::post("/", [b'x'; 64 * 1024]);
                while written.load(Ordering::SeqCst) < BLOCKS
                    && (&client.stream).write_all(&request).is_ok()
                {
                    written.fetch_add(1, Ordering::SeqCst);
                }
            });
            assert!(stalled(&written) < BLOCKS / 2);
            client.stream.shutdown(Shutdown::Both).unwrap();
        });
    });
}

#[test]
fn more_streams_than_receive_buffers_all_arrive_whole() {
    on_both_drivers(|driver| {
        let upstream = echo();
        let guard = one_thread(driver, &upstream);
        let mut clients: Vec<_> = (0..100).map(|_| Peer::connect(guard.address())).collect();
        let text = |number| format!("stream {number:x}, ").repeat(5000);
        // Frozen, so that all of it is waiting when the ring next looks.
        guard.process.signal(rustix::process::Signal::STOP);
        for (number, client) in clients.iter_mut().enumerate() {
            client.send(http::post("/stream", text(number)));
        }
        guard.process.signal(rustix::process::Signal::CONT);
        for (number, client) in clients.iter_mut().enumerate() {
            assert!(client.message().unwrap().content() == text(number));
        }
    });
}

#[test]
fn tokio_takes_over_where_io_uring_is_forbidden_and_says_so() {
    let upstream = echo();
    assert!(Guard::proxy("auto", "", upstream.address).log().contains("driver: io_uring"));

    let address = upstream.address;
    let sandboxed = thread::spawn(move || {
        let rules = [(libc::SYS_io_uring_setup, Vec::new())].into();
        let denied = SeccompAction::Errno(libc::EPERM as u32);
        let filter = SeccompFilter::new(
            rules,
            SeccompAction::Allow,
            denied,
            std::env::consts::ARCH.try_into().unwrap(),
        );
        seccompiler::apply_filter(&BpfProgram::try_from(filter.unwrap()).unwrap()).unwrap();
        Guard::proxy("auto", MASK_CANARY, address)
    });
    let guard = sandboxed.join().unwrap();
    assert!(guard.log().contains("the tokio driver takes over: it is disabled"));
    assert_eq!(Peer::ask(guard.address(), &http::post("/stream", CANARY)).content(), "[REDACTED]");
}

#[test]
fn batched_tokens_are_masked_and_the_last_before_a_silence_still_leaves() {
    let tokens = chat::pieces(&format!("{CANARY} and more. ").repeat(20), 2);
    let upstream = Upstream::start(move |_, peer| {
        peer.send(SSE_HEAD);
        for token in &tokens {
            peer.send(chunk(chat::token(token)));
            thread::sleep(Duration::from_micros(200));
        }
    });
    for (source, word) in [(MASK_CANARY, "[REDACTED]"), ("", CANARY)] {
        let mut command = Guard::proxy_command("guard", upstream.address);
        command.args(["--driver", "io-uring", "--threads", "1", "--batch", "5000"]);
        let guard = Guard::start(&mut command, source);
        let mut clients: Vec<_> = (0..8).map(|_| Peer::connect(guard.address())).collect();
        for client in &mut clients {
            client.send(http::chat_request());
        }
        let expected = format!("{word} and more. ").repeat(20);
        for client in &mut clients {
            let reply = client.until(|reply| reply.content().len() >= expected.len());
            assert_eq!(reply.unwrap().content(), expected);
        }
    }
}
