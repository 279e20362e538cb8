//! The suite's tests of what the kernel does, on the guest's kernel.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

pub(super) const BOOTS: [fn(); 1] = [boot];

fn boot() {
    // A certificate in the tests has this name.
    std::fs::write("/etc/hosts", "127.0.0.1 localhost\n").unwrap();
    let mut suite = Command::new("/root/suite");
    suite.args(["--test-threads=1", "shortcut", "kernel::the_kernel_resets", "packets::"]).envs([
        ("CI", "1"),
        ("STREAMGUARD_TEST_PYTHON", "/usr/bin/python3"),
        ("STREAMGUARD_TEST_LLAMA_SERVER", "/opt/llama/bin/llama-server"),
        ("STREAMGUARD_TEST_OLLAMA", "/opt/ollama/bin/ollama"),
    ]);
    let mut suite = suite.stdout(Stdio::piped()).spawn().unwrap();
    for line in BufReader::new(suite.stdout.take().unwrap()).lines() {
        println!("vm: {}", line.unwrap());
    }
    assert!(suite.wait().unwrap().success());
    assert_eq!(crate::sh("dmesg | grep -E 'WARNING:|BUG:' || true"), "");
}
