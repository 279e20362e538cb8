//! The relay and the engine allocate nothing for an event once a stream is under way.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::process::Stdio;

use guard_tests::client::Peer;
use guard_tests::guard::{Guard, on_both_drivers};
use guard_tests::http::{self, SSE_HEAD, chunk};
use guard_tests::{MASK_CANARY, chat};

#[test]
fn no_allocation_per_event_in_steady_state() {
    // Prose, escapes, and tokens that are held and then cleared.
    let tokens =
        ["The", " year", " 20", "24", " was", " DEMO_", "day", " \"né\"", "\n", " s", "ky", "."];
    let sentence: Vec<u8> = tokens.iter().flat_map(|text| chunk(chat::token(text))).collect();
    on_both_drivers(|driver| {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let mut command = Guard::proxy_command("guard-counted", listener.local_addr().unwrap());
        let mut guard = Guard::start(
            command.args(["--driver", driver]).stdin(Stdio::piped()).stdout(Stdio::piped()),
            MASK_CANARY,
        );
        let mut question = guard.process.0.stdin.take().unwrap();
        let mut answers = BufReader::new(guard.process.0.stdout.take().unwrap()).lines();
        let mut allocations = || {
            writeln!(question).unwrap();
            answers.next().unwrap().unwrap().parse::<u64>().unwrap()
        };

        let at_start = allocations();
        let mut client = Peer::connect(guard.address());
        client.send(http::chat_request());
        let mut server = Peer::new(listener.accept().unwrap().0);
        server.send(SSE_HEAD);
        let mut stream = |sentences: usize| {
            for _ in 0..sentences {
                // In two writes, so that one event is cut and its tail has to be kept.
                server.send(&sentence[..1000]);
                assert!(client.read(guard_tests::PATIENCE));
                server.send(&sentence[1000..]);
                while !client.received.ends_with(format!("{}\r\n", chat::token(".")).as_bytes()) {
                    assert!(client.read(guard_tests::PATIENCE));
                }
                client.received.clear();
            }
        };
        stream(100);
        let warm = allocations();
        assert!(warm > at_start, "the counter does not count");
        stream(500);
        // Periodic work may allocate a few times. Any one kind of event would do so 500 times.
        let more = allocations() - warm;
        assert!(more < 50, "{more} allocations");
    });
}
