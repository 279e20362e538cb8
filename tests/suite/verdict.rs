//! The daemon and a scripted sidecar.

use std::fs::File;
use std::io::{IoSliceMut, Write};
use std::mem::MaybeUninit;
use std::os::unix::fs::FileExt;
use std::path::Path;

use guard_tests::client::{End, Peer};
use guard_tests::guard::{Guard, on_both_drivers};
use guard_tests::http::Message;
use guard_tests::sidecar;
use guard_tests::upstream::Upstream;
use guard_tests::{chat, eventually, http};
use guard_verdict::link;
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, recvmsg};
use rustix::process::Signal;
use serde_json::{Value, json};

/// Says what the request tells it to, and ends only if it is told that too.
pub(crate) fn parrot() -> Upstream {
    Upstream::start(|request, peer| {
        let reply =
            chat::stream(request.json()["say"].as_str().unwrap_or_default().split_inclusive(' '));
        let endless =
            [http::SSE_HEAD.into(), http::chunk(reply[..reply.len() - 3].concat())].concat();
        drop(peer.try_send(if request.json()["endless"] == true {
            endless
        } else {
            http::sse(reply)
        }));
    })
}

pub(crate) fn ask(guard: &Guard, prompt: &str, say: &str) -> Message {
    let request = json!({"messages": [{"role": "user", "content": prompt}], "say": say, "endless": say.ends_with('…')});
    Peer::ask(guard.address(), &http::post("/v1/chat/completions", request.to_string()))
}

pub(crate) fn checks(guard: &Guard, reply: &Message) -> Value {
    let record = || {
        let log = std::fs::read_to_string(guard.folder().join("audit.jsonl")).unwrap();
        log.lines()
            .find(|line| line.contains(reply.header("x-streamguard-id").unwrap()))
            .and_then(|line| serde_json::from_str::<Value>(line).ok())
    };
    eventually("the record is there", || record().is_some());
    record().unwrap()["checks"][0].take()
}

fn policy(socket: &Path, rest: &str) -> String {
    format!(
        "release.contract = 'window'\nabort.message = 'No.'\n[verdict]\nsocket = {socket:?}\n{rest}"
    )
}

#[test]
fn an_unsafe_verdict_resets_the_server_and_ends_the_stream() {
    on_both_drivers(|driver| {
        let folder = tempfile::tempdir().unwrap();
        let server = parrot();
        let socket = folder.path().join("verdict.sock");
        let _sidecar = sidecar::start(&socket, 1);
        let categories =
            "categories.S2 = { threshold = 0.3 }\ncategories.S7 = { action = 'exclude' }";
        let guard = Guard::proxy(driver, &policy(&socket, categories), server.address);

        let stopped = ask(&guard, "hi", "a BAD thing…");
        assert!(
            !stopped.text().contains("BAD")
                && stopped.text().contains("No.")
                && stopped.is_complete
        );
        eventually("the server is reset", || server.seen().ends == [End::Reset]);
        for (say, result, categories) in [
            ("all is well", "pass", Value::Null),
            ("BAD:S6,S13", "pass", json!(["S13", "S6"])),
            ("BAD:S6,S1", "fail", json!(["S1", "S6"])),
            ("BAD:S7", "pass", Value::Null),
            ("ODD:S1", "pass", Value::Null),
            ("ODD:S2", "fail", json!(["S2"])),
        ] {
            let reply = ask(&guard, "hi", say);
            let check = checks(&guard, &reply);
            assert_eq!(
                (&check["result"], &check["categories"]),
                (&json!(result), &categories),
                "{say}"
            );
            assert_eq!(reply.content() == say, result == "pass");
        }
        // The prompt is larger than the ring, and than any window.
        let long = "word ".repeat(600_000);
        assert_eq!(ask(&guard, &long, "fine").content(), "fine");
        assert_eq!(ask(&guard, &format!("{long}BAD {long}"), "fine").status(), 422);
        assert_eq!(ask(&Guard::proxy(driver, "", server.address), "BAD", "BAD").content(), "BAD");
    });
}

#[test]
fn a_sidecar_that_is_late_stalled_or_dead_lets_nothing_required_through() {
    on_both_drivers(|driver| {
        let folder = tempfile::tempdir().unwrap();
        let server = parrot();
        let socket = folder.path().join("verdict.sock");
        let [required, impatient, optional] =
            ["deadline_ms = 120000", "deadline_ms = 100", "required = false"]
                .map(|rest| Guard::proxy(driver, &policy(&socket, rest), server.address));
        assert!(ask(&required, "hi", "a").status() == 503 && server.seen().requests.is_empty());
        assert_eq!(checks(&optional, &ask(&optional, "hi", "a"))["result"], "unchecked");

        for _ in 0..2 {
            let sidecar = sidecar::start(&socket, 1);
            eventually("it has connected", || {
                ask(&required, "hi", "a").content() == "a"
                    && ask(&impatient, "hi", "a").status() == 200
            });
            sidecar.process.signal(Signal::STOP);
            assert_eq!(ask(&impatient, "hi", "a").status(), 503);
            assert_eq!(ask(&optional, "hi", "a").content(), "a");
            let asked = server.seen().requests.len();
            std::thread::scope(|scope| {
                let waiting = scope.spawn(|| ask(&required, "hi", "a").status());
                eventually("the server has it", || server.seen().requests.len() > asked);
                drop(sidecar);
                assert_eq!(waiting.join().unwrap(), 503);
            });
        }
    });
}

#[test]
fn a_sidecar_that_garbles_the_memory_is_dropped() {
    let folder = tempfile::tempdir().unwrap();
    let server = parrot();
    let socket = folder.path().join("verdict.sock");
    let listener = link::listen(&socket).unwrap();
    let handshake = std::thread::spawn(move || {
        let (peer, _) = listener.accept().unwrap();
        let mut space = [MaybeUninit::uninit(); 128];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        recvmsg(&peer, &mut [IoSliceMut::new(&mut [0; 64])], &mut control, RecvFlags::empty())
            .unwrap();
        let Some(RecvAncillaryMessage::ScmRights(files)) = control.drain().next() else { panic!() };
        peer.send(&9_u32.to_le_bytes()).unwrap();
        (files.map(File::from).collect::<Vec<_>>(), peer)
    });
    let guard = Guard::start(
        Guard::proxy_command("guard", server.address).args(["--threads", "1"]),
        &policy(&socket, ""),
    );
    let (mut files, _peer) = handshake.join().unwrap();
    assert!(files[0].set_len(0).is_err());
    files[0].write_all_at(&vec![0xee; files[0].metadata().unwrap().len() as usize], 0).unwrap();
    files[1].write_all(&1_u64.to_ne_bytes()).unwrap();
    guard.wait_for_log("corrupted the shared memory");
    assert_eq!(ask(&guard, "hi", "a").status(), 503);
    guard.stop();
}
