//! Follows each guide of the manual, in a network of its own with a scripted server on port 8000.
//!
//! A block whose first line is `# NAME` is saved under that name. In a `console` block, a line
//! after `$` is run, and the lines below it must be in its output, where `…` stands for anything.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;
use std::process::Command;

use guard_tests::guard::{Guard, binary};
use guard_tests::netns::Network;
use guard_tests::upstream::Upstream;
use guard_tests::{PATIENCE, chat, http, tool};
use regex::Regex;
use serde_json::json;

#[test]
fn every_guide_works_as_it_is_written() {
    let Some(helm) = tool("STREAMGUARD_TEST_HELM") else { return };
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("..");
    for guide in fs::read_dir(root.join("docs/guides")).unwrap().flatten() {
        let Some(network) = Network::new() else { return };
        let folder = tempfile::tempdir().unwrap();
        let guard =
            format!("{} --state-dir {}/state", binary("guard").display(), folder.path().display());
        for (name, program) in
            [("streamguard", &*guard), ("sudo", ""), ("helm", helm.to_str().unwrap())]
        {
            let path = folder.path().join(name);
            fs::write(&path, format!("#!/bin/sh\nexec {program} \"$@\"\n")).unwrap();
            fs::set_permissions(path, fs::Permissions::from_mode(0o755)).unwrap();
        }
        symlink(root.join("packaging"), folder.path().join("packaging")).unwrap();
        let text = fs::read_to_string(guide.path()).unwrap();
        let commands = network.host.enter(|| follow(&text, folder.path()));
        assert!(commands > 0, "{guide:?} has no commands");
    }
}

/// Returns how many commands it has run.
fn follow(guide: &str, folder: &Path) -> usize {
    let _server = Upstream::start_at(([127, 0, 0, 1], 8000).into(), |request, peer| {
        let prompt = request.json()["messages"][0]["content"].clone();
        let text = prompt.as_str().unwrap().trim_start_matches("Repeat this: ");
        let reply =
            json!({"choices": [{"index": 0, "message": {"role": "assistant", "content": text}}]});
        peer.send(match request.json()["stream"] == true {
            true => http::sse(chat::stream(chat::pieces(text, 3))),
            false => http::reply(200, "application/json", reply.to_string()),
        });
    });
    let mut daemons = Vec::new();
    let mut count = 0;
    for (language, block) in
        guide.split("```").skip(1).step_by(2).filter_map(|it| it.split_once('\n'))
    {
        if let Some((name, _)) = block.strip_prefix("# ").and_then(|it| it.split_once('\n')) {
            fs::write(folder.join(name), block).unwrap();
        }
        for step in format!("\n{block}")
            .replace("\\\n", "")
            .split("\n$ ")
            .skip(1)
            .filter(|_| language == "console")
        {
            let (line, expected) = step.split_once('\n').unwrap_or((step, ""));
            let shell = |line: &str| {
                let mut shell = Command::new("bash");
                shell.args(["-c", line]).current_dir(folder);
                shell.env(
                    "PATH",
                    format!("{}:{}", folder.display(), std::env::var("PATH").unwrap()),
                );
                shell
            };
            match line.strip_suffix(" &") {
                Some(line) => daemons.push(Guard::launch(
                    &mut shell(&format!("exec {line}")),
                    tempfile::tempdir().unwrap(),
                )),
                None => expect(
                    &mut shell(&format!("{{ {line}\n}} 2>&1")),
                    expected,
                    line.contains(" audit"),
                ),
            }
            count += 1;
        }
    }
    count
}

/// A record is written a moment after its reply, so a command that reads the log may be repeated.
fn expect(command: &mut Command, expected: &str, may_repeat: bool) {
    let line = |line: &str| regex::escape(line.trim()).replace('…', ".*");
    let pattern = Regex::new(&Vec::from_iter(expected.lines().map(line)).join("(?s:.*)")).unwrap();
    let start = std::time::Instant::now();
    loop {
        let output = command.output().unwrap();
        let printed = String::from_utf8_lossy(&output.stdout);
        if output.status.success() && pattern.is_match(&printed) {
            return;
        }
        assert!(
            may_repeat && start.elapsed() < PATIENCE,
            "{command:?}: {}\n{printed}\nand not\n{expected}",
            output.status
        );
    }
}
