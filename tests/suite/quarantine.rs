//! Repeat offenders.

use std::net::{SocketAddr, TcpStream};
use std::sync::Arc;
use std::time::Duration;

use guard_engine::Host;
use guard_tests::client::Peer;
use guard_tests::guard::Guard;
use guard_tests::memory::{Link, policy};
use guard_tests::netns::{Namespace, Network};
use guard_tests::upstream::Upstream;
use guard_tests::{ABORT_CANARY, CANARY, chat, eventually, http};

#[test]
fn a_key_is_shut_out_for_a_time_unless_it_is_shared() {
    let shared = "shared_keys = '6ab9f1eb8f7d3388f4f9d586f66e99fd54080df2c446f0e58668b09c08a16dd0'";
    let behind_a_balancer = format!("{shared}\nload_balancers = '192.0.2.0/24'");
    // What the offender's key and another one at its address then get.
    for (settings, statuses) in [
        ("", [403, 200]),
        ("by = 'address'", [403, 403]),
        (shared, [403, 403]),
        (&behind_a_balancer, [200, 200]),
    ] {
        let host = Arc::new(Host::new(policy(&format!(
            "{ABORT_CANARY}[quarantine]\noffences = 2\nwithin_ms = 60000\nfor_ms = 300000\n{settings}"
        ))));
        let ask = |seconds, key, text| {
            let mut link = Link::to(&host);
            let request = http::post_with("/a", &format!("Authorization: Bearer {key}\r\n"), "{}");
            link.wait(Duration::from_secs(seconds))
                .client_sends(request)
                .server_sends(http::sse(chat::stream([text])));
            link.reply().status()
        };
        assert_eq!(
            [ask(0, "k1", CANARY), ask(100, "k1", CANARY), ask(101, "k1", "fine")],
            [422, 422, 200]
        );
        assert_eq!(ask(102, "k1", CANARY), 422);
        assert_eq!([ask(103, "k1", "fine"), ask(103, "k2", "fine")], statuses, "{settings}");
        assert_eq!(ask(403, "k1", "fine"), 200);
    }
}

#[test]
fn an_address_is_dropped_in_the_kernel_for_a_time_but_loopback_never() {
    let Some(network) = Network::new() else { return };
    let _server = network.host.enter(|| {
        Upstream::start_at(([0, 0, 0, 0], 8000).into(), |_, peer| {
            drop(peer.try_send(http::sse(chat::stream([CANARY]))))
        })
    });
    let policy = format!("{ABORT_CANARY}[quarantine]\noffences = 1\nfor_ms = 5000");
    let guard = network.host.enter(|| Guard::start(&mut Guard::run_command("auto", 8000), &policy));
    let status = |from: &Namespace, host: &str| {
        let address: SocketAddr = format!("{host}:8000").parse().unwrap();
        let stream =
            from.enter(|| TcpStream::connect_timeout(&address, Duration::from_millis(300))).ok()?;
        Some(Peer::new(stream).exchange(&http::chat_request()).status())
    };
    assert_eq!([(); 2].map(|()| status(&network.host, "127.0.0.1")), [Some(422); 2]);
    assert_eq!(status(&network.remote, Network::HOST_V4), Some(422));
    eventually("it cannot connect", || status(&network.remote, Network::HOST_V4).is_none());
    eventually("its time is up", || status(&network.remote, Network::HOST_V4) == Some(422));
    assert!(!guard.stop().contains("Quarantined=0"));
}
