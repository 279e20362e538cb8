//! The audit log's chain, its disk and its copy at a SIEM.

use std::fs;
use std::io::{BufRead, BufReader};
use std::net::{TcpListener, TcpStream};
use std::process::{Command, Stdio};

use guard_tests::client::Peer;
use guard_tests::disk::Disk;
use guard_tests::guard::{Guard, Process};
use guard_tests::netns::has_root;
use guard_tests::service::Service;
use guard_tests::upstream::Upstream;
use guard_tests::{chat, eventually, http, tool};
use rustix::process::Signal;

use crate::control::proxy;

fn server() -> Upstream {
    Upstream::replying(http::sse(chat::stream(["a"])))
}

/// Gives its id, once it has been recorded.
fn ask(service: &Service, guard: &Guard) -> String {
    let id = Peer::ask(guard.address(), &http::chat_request())
        .header("x-streamguard-id")
        .unwrap()
        .to_owned();
    service.wait_for_record(&id);
    id
}

#[test]
fn the_chain_runs_across_rotations_and_restarts_and_shows_any_damage() {
    let service = Service::new("[audit]\nrotate_bytes = 2500\nkeep = 3");
    let server = server();
    let first = proxy(&service, "auto", &server);
    ask(&service, &first);
    let mut follower =
        Process(service.command("audit --follow --json").stdout(Stdio::piped()).spawn().unwrap());
    let mut followed =
        BufReader::new(follower.0.stdout.take().unwrap()).lines().map(Result::unwrap);
    drop(first);
    let guard = proxy(&service, "auto", &server);
    for _ in 0..21 {
        let id = ask(&service, &guard);
        assert!(followed.any(|line| line.contains(&id)));
    }
    guard.stop();
    let files = fs::read_dir(service.path("state")).unwrap().map(|entry| entry.unwrap().path());
    let mut files: Vec<_> = files
        .filter(|path| path.extension().is_some_and(|extension| extension == "jsonl"))
        .collect();
    files.sort();
    let report = service.json("audit verify").remove(0);
    assert!(
        files.len() == 4
            && report["ok"] == true
            && report["records"].as_u64() < report["seq"].as_u64(),
        "{report}"
    );
    service.ok(&format!("audit verify --anchor {}", report["hash"].as_str().unwrap()));
    assert_eq!(service.cli("audit verify --anchor 00").0, 3);

    let without_first = |text: &str| text.split_once('\n').unwrap().1.to_owned();
    type Damage<'a> = &'a dyn Fn(&str) -> String;
    let damages: [(_, Damage<'_>, _); 7] = [
        (1, &|text| text.replacen("completed", "withheld", 1), "has been edited"),
        (1, &without_first, "have been removed"),
        (0, &|_| String::new(), "have been removed"),
        (2, &|text| text.replacen("\"}\n", "\n", 1), "is torn"),
        (1, &|text| text.to_owned() + text, "out of order"),
        (3, &|text| text[..text.len() - 9].to_owned(), "the last record is torn"),
        (
            3,
            &|text| text[..text.trim_end().rfind('\n').map_or(0, |at| at + 1)].to_owned(),
            "the last records",
        ),
    ];
    for (file, damage, complaint) in damages {
        let text = fs::read_to_string(&files[file]).unwrap();
        fs::write(&files[file], damage(&text)).unwrap();
        let (code, output) = service.cli("audit verify");
        assert!(code == 3 && output.contains(complaint), "{complaint}: {output}");
        fs::write(&files[file], text).unwrap();
    }
    // A new daemon does not heal the chain over a cut.
    fs::write(&files[3], "").unwrap();
    proxy(&service, "auto", &server).stop();
    assert!(service.cli("audit verify").1.contains("have been removed"));
}

#[test]
fn the_follower_and_the_chain_survive_copytruncate() {
    let service = Service::new("");
    let server = server();
    let guard = proxy(&service, "auto", &server);
    let current = service.path("state/audit.jsonl");
    let output = fs::File::create(service.path("followed")).unwrap();
    let follower =
        Process(service.command("audit --follow --json").stdout(output).spawn().unwrap());
    let mut copied = String::new();
    let has_all = |copied: &str| {
        let all = copied.to_owned() + &fs::read_to_string(&current).unwrap();
        fs::read_to_string(service.path("followed")).unwrap() == all
    };
    // The follower is frozen meanwhile, so the file may be longer than before when it looks again.
    for (copy, before, after) in
        [("state/audit.jsonl.1", 2, 5), ("elsewhere", 0, 1), ("elsewhere", 0, 3)]
    {
        ask(&service, &guard);
        eventually("it has followed", || has_all(&copied));
        follower.signal(Signal::STOP);
        for _ in 0..before {
            ask(&service, &guard);
        }
        fs::copy(&current, service.path(copy)).unwrap();
        copied += &fs::read_to_string(&current).unwrap();
        fs::write(&current, "").unwrap();
        for _ in 0..after {
            ask(&service, &guard);
        }
        follower.signal(Signal::CONT);
    }
    eventually("it has followed", || has_all(&copied));
    guard.stop();
    fs::write(&current, copied + &fs::read_to_string(&current).unwrap()).unwrap();
    service.ok("audit verify");
}

#[test]
fn a_full_disk_drops_and_counts_records_or_refuses_requests() {
    for when_full in ["drop", "refuse"].into_iter().filter(|_| has_root()) {
        let service = Service::new(&format!("audit.when_full = '{when_full}'"));
        let server = server();
        let disk = Disk::mount(service.path("state"));
        let guard = proxy(&service, "auto", &server);
        ask(&service, &guard);
        disk.fill();
        let mut asked = 1;
        let mut status = || {
            asked += 1;
            Peer::ask(guard.address(), &http::chat_request()).status()
        };
        eventually("the disk is full", || {
            status() > 0 && guard.log().contains("cannot write the audit log")
        });
        eventually("it acts on that", || status() == if when_full == "drop" { 200 } else { 503 });
        disk.free();
        eventually("it has recovered", || {
            guard.log().contains("is written again") && status() == 200
        });
        let dropped = service.json("status")[0]["audit_dropped"].as_u64().unwrap() as usize;
        eventually("each is written or counted", || {
            service.json("audit --caller 127.0.0.1").len() + dropped == asked
        });
        assert_eq!(
            [dropped > 0, service.ok("audit").contains("could not be written")],
            [when_full == "drop"; 2]
        );
        service.ok("audit verify");
    }
}

#[test]
fn rsyslog_gets_every_line_even_after_it_was_down() {
    let Some(rsyslog) = tool("STREAMGUARD_TEST_RSYSLOG") else { return };
    for (scheme, driver) in [
        ("tcp", ""),
        ("tls", r#"StreamDriver.Name="gtls" StreamDriver.Mode="1" StreamDriver.AuthMode="anon""#),
    ] {
        let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
        let service = Service::new(&format!(
            "[audit]\nsyslog = '{scheme}://localhost:{}'\nsyslog_ca_file = 'a.ca'",
            address.port()
        ));
        crate::tls::issue(&service, "a");
        let config = format!(
            r#"global(DefaultNetstreamDriverCAFile="{0}a.ca" DefaultNetstreamDriverCertFile="{0}a.crt" DefaultNetstreamDriverKeyFile="{0}a.key")
            module(load="imtcp" {driver})
            input(type="imtcp" address="127.0.0.1" port="{1}")
            template(name="t" type="string" string="%protocol-version% %syslogfacility% %app-name% %msgid% %msg%\n")
            if $inputname == "imtcp" then action(type="omfile" file="{0}received" template="t")"#,
            service.path("").display(),
            address.port()
        );
        fs::write(service.path("rsyslog.conf"), config).unwrap();
        let start = || {
            let mut command = Command::new(&rsyslog);
            let process = Process(
                command
                    .args(["-n", "-iNONE", "-f"])
                    .arg(service.path("rsyslog.conf"))
                    .stderr(Stdio::null())
                    .spawn()
                    .unwrap(),
            );
            eventually("rsyslog listens", || TcpStream::connect(address).is_ok());
            process
        };
        let has_all = || {
            let received = fs::read_to_string(service.path("received")).unwrap_or_default();
            received.replace("1 13 streamguard audit \u{feff}", "") == service.ok("audit --json")
        };
        let server = server();
        let siem = start();
        let guard = proxy(&service, "auto", &server);
        ask(&service, &guard);
        eventually("the lines have come", has_all);
        drop(siem);
        ask(&service, &guard);
        let _siem = start();
        eventually("the later lines have come", has_all);
    }
}
