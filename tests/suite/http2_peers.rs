//! curl, httpx and grpcio through the daemon, to nginx and to a tonic server.

use std::net::{TcpListener, TcpStream};
use std::process::{Command, Stdio};
use std::time::Duration;

use guard_tests::client::End;
use guard_tests::guard::{Guard, Process, on_both_drivers};
use guard_tests::kserve::Parrot;
use guard_tests::netns::{Network, has_root};
use guard_tests::service::Service;
use guard_tests::upstream::Upstream;
use guard_tests::{
    ABORT_CANARY, CANARY, CHECK_OFF, MASK_CANARY, chat, eventually, http, python, tool,
};
use serde_json::{Value, json};

use crate::tls::issue;

/// nginx stands before a model that says each prompt back, a token at a time.
struct Nginx {
    model: Upstream,
    /// The first takes HTTP/2 by prior knowledge, the second by ALPN, and the third speaks only
    /// HTTP/1 over TLS.
    ports: [u16; 3],
    _process: Process,
}

impl Nginx {
    fn start(service: &Service) -> Option<Self> {
        let model = Upstream::start(|request, peer| {
            let tokens = chat::pieces(request.json()["prompt"].as_str().unwrap(), 3);
            let events = chat::stream(tokens).into_iter().chain([String::new()]).map(http::chunk);
            for bytes in [http::SSE_HEAD.into()].into_iter().chain(events) {
                // This notices a reset too.
                if peer.read(Duration::from_millis(5)) || peer.try_send(bytes).is_err() {
                    peer.end.get_or_insert(End::Reset);
                    break;
                }
            }
        });
        issue(service, "a");
        let free = [(); 3].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
        let ports = free.map(|listener| listener.local_addr().unwrap().port());
        let temporary = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"];
        let temporary = temporary.map(|name| format!("{name}_temp_path {name};")).concat();
        let [plain, tls, old] = ports;
        let settings = format!(
            "daemon off; master_process off; pid nginx.pid; events {{}}
             http {{ access_log off; {temporary} server {{
                 listen 127.0.0.1:{plain} http2; listen 127.0.0.1:{old} ssl;
                 listen 127.0.0.1:{tls} ssl http2; listen 127.0.0.2:{tls} ssl http2;
                 ssl_certificate a.crt; ssl_certificate_key a.key;
                 location / {{
                     proxy_pass http://{}; proxy_http_version 1.1; proxy_buffering off;
                     proxy_set_header X-Seen '$server_protocol $ssl_server_name $host $server_addr';
                 }}
             }} }}",
            model.address
        );
        std::fs::write(service.path("nginx.conf"), settings).unwrap();
        let mut nginx = Command::new(tool("STREAMGUARD_TEST_NGINX")?);
        nginx.args(["-e", "nginx.log", "-c", "nginx.conf", "-p"]).arg(service.path(""));
        let process = Process(nginx.spawn().unwrap());
        eventually("nginx listens", || TcpStream::connect(("127.0.0.1", old)).is_ok());
        Some(Self { model, ports, _process: process })
    }

    /// The protocol, the SNI, the host and the address of the last request.
    fn seen(&self) -> String {
        self.model.seen().requests.pop().unwrap().header("x-seen").unwrap().to_owned()
    }
}

/// Prints the reply, and then the version of HTTP.
fn curl_command(service: &Service, options: &str, url: &str, prompt: &str) -> Command {
    let mut curl = Command::new("curl");
    curl.args("-q -4 -sSN --noproxy * --max-time 60 --cacert a.ca -w %{http_version}".split(' '));
    curl.args(options.split_whitespace()).arg(format!("{url}/v1/completions"));
    curl.arg("--data").arg(json!({"prompt": prompt}).to_string()).current_dir(service.path(""));
    curl
}

/// Gives the text, and the version of HTTP.
fn curl(service: &Service, options: &str, url: &str, prompt: &str) -> (String, String) {
    let output = curl_command(service, options, url, prompt).output().unwrap();
    let output = String::from_utf8(output.stdout).unwrap();
    let version = output.rsplit(['\n', '}']).next().unwrap().to_owned();
    (if output.starts_with("data:") { content(&output) } else { output }, version)
}

fn content(body: &str) -> String {
    http::Message { body: body.into(), ..Default::default() }.content()
}

fn call(arguments: &[&str], environment: &[(&str, &str)]) -> Option<Value> {
    Some(python::http2(&tool("STREAMGUARD_TEST_PYTHON")?, arguments, environment))
}

fn text(seen: &Value) -> String {
    seen["texts"].as_array().into_iter().flatten().filter_map(Value::as_str).collect()
}

fn tls_tables(ports: &[u16]) -> String {
    let table = |port| {
        format!("[[protect]]\nport = {port}\ntls = {{ cert_file = 'a.crt', key_file = 'a.key' }}\n")
    };
    ports.iter().map(table).collect()
}

#[test]
fn curl_gets_what_nginx_offers_on_each_port_in_place() {
    on_both_drivers(|driver| {
        let Some(network) = Network::new() else { return };
        network.host.enter(|| {
            let service = Service::new("");
            let Some(nginx) = Nginx::start(&service) else { return };
            let [plain, tls, old] = nginx.ports;
            let ask_all = |prompt: &str| {
                [
                    ("--http2-prior-knowledge", format!("http://127.0.0.1:{plain}")),
                    ("", format!("https://localhost:{tls}")),
                    ("--tls-max 1.2", format!("https://localhost:{tls}")),
                    ("--http1.1", format!("https://localhost:{tls}")),
                    ("", format!("https://localhost:{old}")),
                ]
                .map(|(options, url)| curl(&service, options, &url, prompt))
            };
            let all = |text: &str| {
                ["2", "2", "2", "1.1", "1.1"].map(|it| (text.to_owned(), it.to_owned()))
            };
            assert_eq!(ask_all(CANARY), all(CANARY));
            service.set_policy(&format!("{MASK_CANARY}{}", tls_tables(&[tls, old])));
            let _guard = service.start(&format!("run --driver {driver} --protect {plain}"));
            assert_eq!(ask_all(CANARY), all("[REDACTED]"));
            assert_eq!(ask_all("DEMO_CAN"), all("DEMO_CAN"));
        });
    });
}

#[test]
fn httpx_has_one_stream_aborted_and_its_neighbours_finish_on_the_same_connection() {
    on_both_drivers(|driver| {
        let service = Service::new("");
        let Some(nginx) = Nginx::start(&service) else { return };
        let ca = service.path("a.ca").display().to_string();
        let clean = "a long and harmless reply ".repeat(8);
        let prompts = [clean.clone(), format!("so {CANARY}{}", " on".repeat(9999)), clean.clone()];
        let bodies = prompts.map(|prompt| json!({"prompt": prompt}).to_string());
        for (port, scheme, environment) in [
            (nginx.ports[0], "http", &[][..]),
            (nginx.ports[1], "https", &[("SSL_CERT_FILE", &*ca)]),
        ] {
            service.set_policy(&format!("{ABORT_CANARY}{}", tls_tables(&nginx.ports[1..2])));
            let guard = service.start(&format!(
                "proxy --driver {driver} --listen 127.0.0.1:0 --upstream 127.0.0.1:{port}"
            ));
            let url = format!("{scheme}://localhost:{}/v1/completions", guard.address().port());
            let arguments = ["httpx", &url, &bodies[0], &bodies[1], &bodies[2]];
            let Some(Value::Array(replies)) = call(&arguments, environment) else { return };
            let texts = replies.iter().map(|reply| content(reply["body"].as_str().unwrap()));
            assert_eq!(Vec::from_iter(texts), [&clean, "so ", &clean]);
            assert!(
                replies
                    .iter()
                    .all(|it| it["version"] == "HTTP/2" && it["port"] == replies[0]["port"])
            );
            let stopped = || nginx.model.seen().ends.len() == nginx.model.seen().peers.len();
            eventually("generation has stopped", stopped);
        }
    });
}

#[test]
fn a_stream_is_listed_and_outlasts_an_upgrade() {
    on_both_drivers(|driver| {
        let mut service = Service::new(MASK_CANARY);
        let Some(nginx) = Nginx::start(&service) else { return };
        let mut old = service.start(&format!(
            "proxy --driver {driver} --listen 127.0.0.1:0 --upstream 127.0.0.1:{}",
            nginx.ports[0]
        ));
        let url = format!("http://{}", old.address());
        let filler = "word ".repeat(600);
        let Some(python) = tool("STREAMGUARD_TEST_PYTHON") else { return };
        let route = format!("{url}/v1/completions");
        let body = json!({"prompt": format!("{filler}{CANARY}")}).to_string();
        let httpx =
            std::thread::spawn(move || python::http2(&python, &["httpx", &route, &body], &[]));
        let is_listed = |count| service.ok("streams").matches("/v1/completions").count() == count;
        eventually("httpx's stream is listed", || is_listed(1));
        let mut command =
            curl_command(&service, "--http2-prior-knowledge", &url, &format!("{filler}{CANARY}"));
        let client = command.stdout(Stdio::piped()).spawn().unwrap();
        let client = std::thread::spawn(|| client.wait_with_output().unwrap());
        eventually("both streams are listed", || is_listed(2));
        service.upgrade();
        assert_eq!(curl(&service, "--http2-prior-knowledge", &url, CANARY).0, "[REDACTED]");
        let output = client.join().unwrap();
        assert!(output.status.success());
        assert_eq!(content(str::from_utf8(&output.stdout).unwrap()), format!("{filler}[REDACTED]"));
        let replies = httpx.join().unwrap();
        assert_eq!(content(replies[0]["body"].as_str().unwrap()), format!("{filler}[REDACTED]"));
        eventually("the old daemon has left", || old.has_exited());
    });
}

#[test]
fn grpcio_is_masked_refused_and_cancelled_in_place() {
    on_both_drivers(|driver| {
        let Some(network) = Network::new() else { return };
        network.host.enter(|| {
            let server = Parrot::start();
            let address = server.address.to_string();
            let secret = format!("so {CANARY} it is");
            let [first, second] = [format!("a={secret}"), "b=so DEMO_CAN".to_owned()];
            let stream = ["stream", &address, "m", &first, &second];
            let Some(open) = call(&stream, &[]) else { return };
            assert_eq!(text(&open["a"]), secret);

            let guard =
                Guard::start(&mut Guard::run_command(driver, server.address.port()), MASK_CANARY);
            let call =
                |arguments: &[&str]| call(arguments, &[("GRPC_COMPRESSION", "gzip")]).unwrap();
            let seen = call(&stream);
            assert_eq!(
                [text(&seen["a"]), text(&seen["b"])],
                ["so [REDACTED] it is", "so DEMO_CAN"]
            );
            assert_eq!(text(&call(&["infer", &address, "whole", &secret])), "so [REDACTED] it is");
            let failed = call(&["infer", &address, CANARY, "hi"]);
            assert_eq!(failed["error"], "[StatusCode.NOT_FOUND] unknown model: [REDACTED]");
            let managed = call(&["manage", &address, "m"]);
            let error = managed["error"].as_str().unwrap();
            assert!(managed["is_live"] == true && error.contains("UNIMPLEMENTED"));
            assert!(error.ends_with("/RepositoryModelUnload"), "{error}");
            guard.stop();

            server.generated();
            let _guard =
                Guard::start(&mut Guard::run_command(driver, server.address.port()), ABORT_CANARY);
            let seen = call(&["stream", &address, "m", &format!("{first}{}", " on".repeat(2000))]);
            assert!(
                text(&seen["a"]) == "so "
                    && seen["error"].as_str().unwrap().contains("PERMISSION_DENIED")
            );
            assert!((6..1000).contains(&server.generated()));
        });
    });
}

#[test]
fn a_hosted_api_is_verified_is_asked_by_its_name_and_sees_only_stand_ins() {
    const EMAILS: &str = "[[rule]]\ndetect = 'email'\naction = 'pseudonymize'";
    on_both_drivers(|driver| {
        let service = Service::new("");
        let Some(nginx) = Nginx::start(&service) else { return };
        issue(&service, "other");
        let [a, other] = ["a.ca", "other.ca"].map(|name| service.path(name).display().to_string());
        let ask = |policy: &str,
                   (host, port): (&str, u16),
                   flags: &str,
                   roots: &str,
                   options: &str| {
            service.set_policy(policy);
            let words = format!(
                "proxy --driver {driver} --listen 127.0.0.1:0 --upstream https://{host}:{port}/{flags}"
            );
            let mut daemon = service.daemon(&words);
            let guard =
                Guard::launch(daemon.env("SSL_CERT_FILE", roots), tempfile::tempdir().unwrap());
            curl(&service, options, &format!("http://{}", guard.address()), "I am ada@clinic.org").0
        };
        let api = ("localhost", nginx.ports[1]);
        let has_seen_it = || nginx.model.seen().requests.pop().unwrap().text().contains("clinic");
        for (policy, flags, roots, options, version) in [
            (EMAILS, "", &a, "", "1.1"),
            (EMAILS, &format!(" --upstream-ca {a}"), &other, "--http2-prior-knowledge", "2.0"),
            (CHECK_OFF, "", &a, "", "1.1"),
        ] {
            assert_eq!(ask(policy, api, flags, roots, options), "I am ada@clinic.org");
            assert_eq!(nginx.seen(), format!("HTTP/{version} localhost localhost 127.0.0.1"));
            assert_eq!(has_seen_it(), policy == CHECK_OFF);
        }
        for (server, flags, roots) in [
            (api, "", &other),
            (api, &format!(" --upstream-ca {other}"), &a),
            (("127.0.0.1", api.1), "", &a),
        ] {
            assert!(ask("", server, flags, roots, "").contains("cannot be reached"));
        }
        assert_eq!(nginx.model.seen().requests.len(), 3);
    });
}

#[test]
fn a_proxy_follows_its_server_s_name_and_skips_an_address_that_is_dead() {
    if !has_root() {
        return;
    }
    let service = Service::new("");
    let Some(nginx) = Nginx::start(&service) else { return };
    let hosts = service.path("hosts");
    let point_at = |addresses: &[&str]| {
        let lines = addresses.iter().map(|address| format!("{address} localhost\n"));
        std::fs::write(&hosts, String::from_iter(lines)).unwrap();
    };
    point_at(&["127.0.0.1"]);
    let daemon = service.daemon(&format!(
        "proxy --listen 127.0.0.1:0 --upstream https://localhost:{} --upstream-ca {}",
        nginx.ports[1],
        service.path("a.ca").display()
    ));
    let mut private = Command::new("unshare");
    private.args(["--mount", "sh", "-ec", r#"mount --bind "$0" /etc/hosts; exec "$@""#]);
    private.arg(&hosts).arg(daemon.get_program()).args(daemon.get_args()).env("RESOLV_MULTI", "on");
    let guard = Guard::launch(&mut private, tempfile::tempdir().unwrap());
    let address = guard.address();
    let reaches = |expected: &str| {
        curl(&service, "", &format!("http://{address}"), "hi").0 == "hi"
            && nginx.seen().ends_with(expected)
    };
    assert!(reaches("127.0.0.1"));
    point_at(&["127.0.0.3", "127.0.0.2"]);
    eventually("the new address is in use", || reaches("127.0.0.2"));
}

#[test]
fn a_wrong_upstream_is_refused_with_its_cause() {
    let service = Service::new("");
    for (upstream, cause) in [
        ("https://localhost/v1", "leave the path out"),
        ("ftp://localhost:21", "expected HOST:PORT or https://"),
        ("localhost", "expected HOST:PORT or https://"),
        ("https://localhost:99999", "expected HOST:PORT or https://"),
        ("https://localhost --upstream-ca /dev/null", "no certificate in PEM"),
        ("localhost:1 --upstream-ca /dev/null", "starts with https://"),
    ] {
        let (code, output) =
            service.cli(&format!("proxy --listen 127.0.0.1:0 --upstream {upstream}"));
        assert!(code != 0 && output.contains(cause), "{upstream}: {output}");
    }
}
