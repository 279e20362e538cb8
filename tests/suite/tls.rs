//! TLS between curl, the guard and a Python server, both of which use OpenSSL.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

use guard_tests::guard::{Process, on_both_drivers};
use guard_tests::netns::Network;
use guard_tests::service::Service;
use guard_tests::{CANARY, CHECK_OFF, MASK_CANARY, chat, http, tool};
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};

use crate::upgrade::{LONG_PAUSE, document};

/// Writes `NAME.ca`, and a certificate `NAME.crt` for localhost that it has signed, with `NAME.key`.
pub(crate) fn issue(service: &Service, name: &str) {
    let mut authority = CertificateParams::default();
    let key = KeyPair::generate().unwrap();
    authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    authority.distinguished_name.push(DnType::CommonName, name);
    let authority = CertifiedIssuer::self_signed(authority, KeyPair::generate().unwrap()).unwrap();
    let certificate = CertificateParams::new(["localhost".to_owned()])
        .unwrap()
        .signed_by(&key, &authority)
        .unwrap();
    for (ending, pem) in
        [("ca", authority.pem()), ("crt", certificate.pem()), ("key", key.serialize_pem())]
    {
        std::fs::write(service.path(&format!("{name}.{ending}")), pem).unwrap();
    }
}

fn serve(service: &Service, client_ca: &[&str]) -> Option<(Process, u16)> {
    let filler = "word ".repeat(20_000);
    serve_reply(service, client_ca, &http::sse(chat::stream([&filler, &CANARY[..5], &CANARY[5..]])))
}

fn serve_reply(service: &Service, client_ca: &[&str], reply: &[u8]) -> Option<(Process, u16)> {
    std::fs::write(service.path("reply"), reply).unwrap();
    let mut python = Command::new(tool("STREAMGUARD_TEST_PYTHON")?);
    python
        .arg(concat!(env!("CARGO_MANIFEST_DIR"), "/python/tls_server.py"))
        .args(["a.crt", "a.key", "reply"])
        .args(client_ca);
    let mut server = Process(
        python
            .current_dir(service.path(""))
            .stdout(Stdio::piped())
            .stderr(Stdio::null())
            .spawn()
            .unwrap(),
    );
    let port = BufReader::new(server.0.stdout.take().unwrap()).lines().next().unwrap().unwrap();
    Some((server, port.parse().unwrap()))
}

/// Two large requests on one connection.
fn curl(service: &Service, port: u16, options: &str) -> &'static str {
    let url = format!("https://localhost:{port}/v1/chat/completions");
    let mut curl = Command::new("curl");
    std::fs::write(service.path("body"), format!("{{\"prompt\":\"{}\"}}", "a ".repeat(200_000)))
        .unwrap();
    curl.args("-q -4 -sS --noproxy * --max-time 20 --data-binary @body".split(' '))
        .args(options.split(' '))
        .args([&url, &url]);
    let output = curl.current_dir(service.path("")).output().unwrap();
    match String::from_utf8(output.stdout).unwrap() {
        text if text.contains(&CANARY[..5]) => "leaked",
        text if output.status.success()
            && text.matches("[REDACTED]").count() == 2
            && text.len() > 200_000 =>
        {
            "masked"
        }
        text if text.contains("bad_gateway") => "502",
        text if text.is_empty() && output.status.code() != Some(28) => "refused",
        text => {
            panic!("{}: {}", &text[..text.len().min(300)], String::from_utf8_lossy(&output.stderr))
        }
    }
}

fn policy(port: u16, name: &str, more: &str) -> String {
    format!(
        "{MASK_CANARY}[[protect]]\nport = {port}\ntls = {{ cert_file = '{name}.crt', key_file = '{name}.key'{more} }}"
    )
}

#[test]
fn a_server_that_speaks_tls_is_guarded_in_place_and_its_certificate_reloads() {
    on_both_drivers(|driver| {
        let Some(network) = Network::new() else { return };
        let service = Service::new("");
        for name in ["a", "b"] {
            issue(&service, name);
        }
        network.host.enter(|| {
            let Some((_server, port)) = serve(&service, &[]) else { return };
            assert_eq!(curl(&service, port, "--cacert a.ca"), "leaked");
            service.set_policy(&policy(port, "a", ""));
            let _guard = service.start(&format!("run --driver {driver}"));
            for options in
                ["--cacert a.ca", "--cacert a.ca --tls-max 1.2", "--cacert a.ca --http1.0"]
            {
                assert_eq!(curl(&service, port, options), "masked", "{options}");
            }
            service.set_policy(&policy(port, "b", "").replace("b.key", "a.key"));
            assert!(service.cli("reload").1.contains("does not belong"));
            service.set_policy(&policy(port, "b", ""));
            service.ok("reload");
            assert_eq!(
                ["--cacert a.ca", "--cacert b.ca"].map(|options| curl(&service, port, options)),
                ["refused", "masked"]
            );
        });
    });
}

#[test]
fn a_slow_reader_gets_all_of_its_reply_through_an_upgrade() {
    let body = document(12_000_000);
    on_both_drivers(|driver| {
        let mut service = Service::new("");
        issue(&service, "a");
        let reply = http::reply(200, "application/json", &body);
        let Some((_server, port)) = serve_reply(&service, &[], &reply) else { return };
        service.set_policy(&format!("{CHECK_OFF}\n{}", policy(port, "a", "")));
        let guard = service.start(&format!(
            "proxy --driver {driver} --listen 127.0.0.1:0 --upstream 127.0.0.1:{port}"
        ));
        let mut curl = Command::new("curl");
        curl.args("-q -4 -sS --noproxy * --max-time 90 --data {} --cacert a.ca".split(' '))
            .arg(format!("https://localhost:{}/v1/chat/completions", guard.address().port()));
        // It stops reading while nobody takes its output.
        let mut client =
            Process(curl.current_dir(service.path("")).stdout(Stdio::piped()).spawn().unwrap());
        service.wait_for_record("completed");
        service.upgrade();
        std::thread::sleep(LONG_PAUSE);
        let received = std::io::read_to_string(client.0.stdout.take().unwrap()).unwrap();
        assert_eq!(received.len(), body.len());
    });
}

#[test]
fn clients_show_a_certificate_where_the_server_asks_and_a_proxy_knows_its_server() {
    on_both_drivers(|driver| {
        let service = Service::new("");
        for name in ["a", "b", "c"] {
            issue(&service, name);
        }
        let Some((_server, port)) = serve(&service, &["c.ca"]) else { return };
        let mutual =
            ", client_ca_file = 'c.ca', client_cert_file = 'c.crt', client_key_file = 'c.key'";
        for (name, more, outcomes) in [
            ("a", mutual, ["masked", "refused", "refused"]),
            ("a", "", ["502"; 3]),
            ("b", mutual, ["502", "refused", "refused"]),
        ] {
            service.set_policy(&policy(port, name, more));
            let guard = service.start(&format!(
                "proxy --driver {driver} --listen 127.0.0.1:0 --upstream 127.0.0.1:{port}"
            ));
            let ask = |options| {
                curl(&service, guard.address().port(), &format!("--cacert {name}.ca{options}"))
            };
            assert_eq!(
                [" --cert c.crt --key c.key", " --cert b.crt --key b.key", ""].map(ask),
                outcomes,
                "{name}{more}"
            );
        }
    });
}
