//! The commands, as a user runs them.

use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use guard_tests::guard::binary;
use guard_tests::netns::has_root;
use guard_tests::{ABORT_CANARY, CHECK_OFF};
use serde_json::{Value, json};

/// The exit code, standard output and standard error.
fn run(command: &mut Command, input: &[u8]) -> (i32, String, String) {
    let mut child = command
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    let _may_not_read = child.stdin.take().unwrap().write_all(input);
    let output = child.wait_with_output().unwrap();
    (
        output.status.code().unwrap(),
        String::from_utf8(output.stdout).unwrap(),
        String::from_utf8(output.stderr).unwrap(),
    )
}

fn scan(policy: &str, arguments: &[&str], input: &[u8]) -> (i32, String, String) {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("policy.toml"), policy).unwrap();
    std::fs::write(folder.path().join("input.txt"), input).unwrap();
    run(
        Command::new(binary("guard"))
            .args(["scan", "--policy", "policy.toml"])
            .args(arguments)
            .current_dir(&folder),
        input,
    )
}

fn without_privileges(arguments: &[&str]) -> (i32, String, String) {
    if !rustix::process::geteuid().is_root() {
        return run(Command::new(binary("guard")).args(arguments), b"");
    }
    let folder = tempfile::tempdir().unwrap();
    std::fs::set_permissions(&folder, std::fs::Permissions::from_mode(0o755)).unwrap();
    // By another process: a file that this one has open for writing could not be run.
    assert!(Command::new("cp").arg(binary("guard")).arg(folder.path()).status().unwrap().success());
    run(Command::new(folder.path().join("guard")).args(arguments).uid(65534).gid(65534), b"")
}

#[test]
fn scan_masks_files_and_standard_input() {
    let text = "é 4111 1111 1111 1111\r\nend 4111";
    let utf16: Vec<u8> =
        format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    for arguments in [&[][..], &["-"], &["input.txt"]] {
        for input in [text.as_bytes(), &utf16] {
            assert_eq!(
                scan("", arguments, input),
                (0, "é [REDACTED]\r\nend 4111".into(), String::new())
            );
        }
    }
    assert_eq!(scan(CHECK_OFF, &[], text.as_bytes()).1, text);
}

#[test]
fn scan_stops_at_an_abort() {
    let (code, out, error) = scan(ABORT_CANARY, &[], b"before DEMO_CANARY_7Q9 after");
    assert_eq!((code, out.as_str()), (3, "before "));
    assert!(error.contains("\"canary\"") && !error.contains("DEMO"));
}

#[test]
fn scan_jsonl_gives_findings_in_code_points() {
    let input = "\u{feff}{\"id\":1,\"text\":\"😀 219-09-9999\"}\r\n\n{\"text\":\"ok\"}\n{\"text\":\"a DEMO_CANARY_7Q9 b\"}";
    let (code, out, _) = scan(ABORT_CANARY, &["--jsonl"], input.as_bytes());
    let rows: Vec<Value> = out.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    let expected = [
        json!({"text": "😀 [REDACTED]", "findings": [{"rule": "ssn", "start": 2, "end": 13}]}),
        json!({"text": "ok", "findings": []}),
        json!({"text": "a ", "findings": [{"rule": "canary", "start": 2, "end": 17}], "aborted": true}),
    ];
    assert_eq!((code, rows), (0, expected.to_vec()));
}

#[test]
fn a_minted_canary_is_new_and_its_rule_works() {
    let mint = || run(Command::new(binary("guard")).args(["policy", "canary", "--json"]), b"").1;
    let minted: Value = serde_json::from_str(&mint()).unwrap();
    let canary = minted["canary"].as_str().unwrap();
    let rule = minted["rule"].as_str().unwrap();
    assert!(!mint().contains(canary));
    let spelled = guard_tests::chat::pieces(canary, 1).join(" ");
    assert_eq!(scan(rule, &[], spelled.as_bytes()).0, 3);
    assert_eq!(scan(rule, &[], b"ZQ and so on").0, 0);
}

#[test]
fn mistakes_are_named() {
    let guard =
        |arguments: &str| run(Command::new(binary("guard")).args(arguments.split(' ')), b"");
    let taken = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    for ((code, _, error), cause) in [
        (scan("", &["--jsonl"], b"{\"text\":\"\"}\n\"219-09-9999\""), "standard input: line 2"),
        (scan("", &["missing.txt"], b""), "missing.txt: No such file"),
        (scan("\nmod = 1", &[], b""), "policy.toml: line 2"),
        (guard("run"), "no port to guard"),
        (guard("proxy --listen 8080 --upstream 127.0.0.1:1"), "expected HOST:PORT"),
        (guard("proxy --listen 127.0.0.1:9 --upstream localhost:9"), "would call itself"),
        (
            guard(&format!(
                "proxy --listen {} --upstream 127.0.0.1:1",
                taken.local_addr().unwrap()
            )),
            "already in use",
        ),
        (without_privileges(&["run", "--protect", "8000"]), "needs root"),
    ] {
        assert!(
            code != 0 && error.contains(cause) && !error.contains("219-09"),
            "{cause}: {error}"
        );
    }
}

fn shows_all_three((code, out, error): (i32, String, String), mode: &str) {
    assert_eq!(code, 0, "{error}");
    let (before, after) = out.split_once(mode).expect(&out);
    assert!(
        before.contains("4|1|1|1")
            && before.contains("DEMO")
            && before.contains("read 8388608 bytes"),
        "{out}"
    );
    assert!(
        after.contains("[REDACTED]")
            && after.contains("content_filter")
            && after.contains("HTTP 413"),
        "{out}"
    );
    assert!(!after.contains("4|1") && !after.contains("DEMO"), "{out}");
}

#[test]
fn the_demo_guards_a_port_in_place_as_root() {
    if has_root() {
        shows_all_three(run(Command::new(binary("guard")).arg("demo"), b""), "streamguard run");
    }
}

#[test]
fn the_demo_falls_back_to_the_proxy_and_says_so() {
    let outcome = without_privileges(&["demo"]);
    assert!(outcome.1.starts_with("No privileges"));
    shows_all_three(outcome, "streamguard proxy");
}
