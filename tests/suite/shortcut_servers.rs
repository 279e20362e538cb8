//! Real servers notice nothing of the shortcut. These need no model, so an emulator can run them.

use std::net::{SocketAddr, TcpStream};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use guard_tests::client::Peer;
use guard_tests::guard::Process;
use guard_tests::netns::{Namespace, has_root};
use guard_tests::service::Service;
use guard_tests::{CHECK_OFF, PATIENCE, tool};

use crate::tls::issue;

const TAKES_IT: (&str, u64) = ("ShortcutWrites", 30);
/// Reads the body of two replies that come over one connection.
const PYTHON_CLIENT: &str = "
import http.client, ssl, sys
tls = {'context': ssl.create_default_context(cafile='a.ca')} if sys.argv[1] == 'https' else {}
client = (http.client.HTTPSConnection if tls else http.client.HTTPConnection)('localhost', 8000, **tls)
for _ in range(2):
    client.request('GET', '/')
    print(client.getresponse().read().decode())";

/// `ask` must get the same with and without the guard, while the kernel's `counter` passes `least`.
fn compare(
    service: &Service,
    server: &mut Command,
    (counter, least): (&str, u64),
    ask: impl Fn() -> String + Sync,
) {
    if !has_root() {
        return;
    }
    Namespace::new().enter(|| {
        server.current_dir(service.path("")).process_group(0);
        let _server = Process(server.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap());
        let start = Instant::now();
        while TcpStream::connect(address()).is_err() {
            assert!(start.elapsed() < 15 * PATIENCE, "{server:?} did not start");
            std::thread::sleep(Duration::from_millis(100));
        }
        let direct = ask();
        let _guard = service.start("run");
        // A connection joins at the daemon's next turn, for which an emulator can be too slow.
        let has_many = |_| {
            assert_eq!(ask(), direct);
            service.json("status")[0]["kernel"][counter].as_u64() >= Some(least)
        };
        assert!((0..5).any(has_many));
    });
}

fn service(protect: &str) -> Service {
    Service::new(&format!("{CHECK_OFF}\n[[protect]]\nport = 8000\n{protect}"))
}

fn address() -> SocketAddr {
    ([127, 0, 0, 1], 8000).into()
}

/// So many replies on one connection are as good as a stream.
fn get_often(path: &str) -> String {
    let mut client = Peer::connect(address());
    let request = format!("GET {path} HTTP/1.1\r\nHost: localhost\r\n\r\n");
    let get = |_| {
        let reply = client.exchange(request.as_bytes());
        assert_eq!(reply.status(), 200);
        std::thread::sleep(Duration::from_millis(15));
        reply.text()
    };
    (0..80).map(get).collect()
}

#[test]
fn uvicorn_with_and_without_tls() {
    let Some(python) = tool("STREAMGUARD_TEST_PYTHON") else { return };
    for (scheme, protect, flags) in [
        ("http", "", ""),
        (
            "https",
            "tls = { cert_file = 'a.crt', key_file = 'a.key' }",
            "--ssl-certfile a.crt --ssl-keyfile a.key",
        ),
    ] {
        let service = service(protect);
        issue(&service, "a");
        std::fs::write(service.path("app.py"), include_str!("../python/counting_app.py")).unwrap();
        let mut server = Command::new(&python);
        server.args("-m uvicorn app:app --lifespan off".split(' ')).args(flags.split_whitespace());
        compare(&service, &mut server, TAKES_IT, || {
            let mut client = Command::new(&python);
            client.args(["-c", PYTHON_CLIENT, scheme]).current_dir(service.path(""));
            let output = client.stderr(Stdio::inherit()).output().unwrap();
            let text = String::from_utf8(output.stdout).unwrap();
            assert_eq!(text.matches("\"99,\"").count(), 2);
            text
        });
    }
}

#[test]
fn ollama_which_is_written_in_go() {
    let Some(program) = tool("STREAMGUARD_TEST_OLLAMA") else { return };
    let service = service("");
    let mut server = Command::new(program);
    server.arg("serve").env_clear().env("HOME", service.path(""));
    server.envs([("OLLAMA_HOST", "127.0.0.1:8000"), ("OLLAMA_NO_CLOUD", "1")]);
    compare(&service, &mut server, TAKES_IT, || get_often("/api/version"));
}

#[test]
fn llama_server_whose_sockets_block_and_stay_on_tcp() {
    let Some(program) = tool("STREAMGUARD_TEST_LLAMA_SERVER") else { return };
    let service = service("");
    let mut server = Command::new(program);
    server.args(["--port", "8000", "--offline"]).env("HOME", service.path(""));
    compare(&service, &mut server, ("ShortcutRefused", 1), || get_often("/health"));
}
