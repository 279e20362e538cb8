//! Formatting, lints and all tests.

use std::process::Command;
use std::thread;

use anyhow::{Result, ensure};

use crate::shell::{Run, cargo, find};
use crate::{ebpf, tools};

/// With a filter, runs only the tests whose names contain it.
pub(crate) fn run(filter: Option<&str>) -> Result<()> {
    tools::llama_build_tools()?;
    if let Some(filter) = filter {
        return equipped_tests()?.arg(filter).run();
    }
    cargo("fmt --all --check").run()?;
    // rustfmt does not follow the macro that declares these modules.
    let dialects = std::fs::read_dir("guard-engine/src/dialect/formats")?.flatten();
    cargo("fmt --check --").args(dialects.map(|entry| entry.path())).run()?;
    // Downloads leave the cores idle.
    let mut tests = thread::scope(|scope| {
        let tests = scope.spawn(equipped_tests);
        cargo("clippy --workspace --all-targets --locked -- -D warnings").run()?;
        tests.join().expect("the installation has panicked")
    })?;
    lint_python()?;
    if tools::rust_version()? == ebpf::RUST {
        crate::api::check()?;
        ebpf::check()?;
    } else {
        let reason =
            format!("the API and the eBPF object can be checked only on Rust {}", ebpf::RUST);
        ensure!(std::env::var_os("CI").is_none(), reason);
        eprintln!("\n!!! NOT RUN: {reason}\n");
    }
    tests.run()
}

/// Installs the programs and models that the tests use, and tells the tests where they are.
fn equipped_tests() -> Result<Command> {
    let python = tools::python()?;
    let mut tests = cargo("test --workspace --locked --no-fail-fast");
    if rustix::process::geteuid().is_root() {
        for (program, package) in [("ip", "iproute2"), ("nft", "nftables"), ("ethtool", "ethtool")]
        {
            tools::system(program, package)?;
        }
        tests.env("STREAMGUARD_TEST_RSYSLOG", tools::system("rsyslogd", "rsyslog")?);
        tools::system(
            &format!("/usr/lib/{}-linux-gnu/rsyslog/lmnsd_gtls.so", std::env::consts::ARCH),
            "rsyslog-gnutls",
        )?;
        tests.env("STREAMGUARD_TEST_NGINX", tools::system("nginx", "nginx-light")?);
        tests.env("STREAMGUARD_TEST_OLLAMA", tools::ollama()?);
        tests.env("STREAMGUARD_TEST_CHROMIUM", tools::system("chromium", "chromium")?);
        tests.env(
            "STREAMGUARD_TEST_MARKED",
            tools::system("/usr/share/javascript/marked/marked.min.js", "libjs-marked")?,
        );
    }
    tools::system("curl", "curl")?;
    if let Some(daemon) = tools::released_daemon()? {
        tests.env("STREAMGUARD_TEST_RELEASED", daemon);
    }
    if find("apt-get").is_some() {
        tests.env("STREAMGUARD_TEST_PROMTOOL", tools::promtool()?);
    }
    tests.env("STREAMGUARD_TEST_MODEL", tools::model(tools::CHAT_MODEL)?);
    tests.env("STREAMGUARD_TEST_EMBEDDINGS", tools::model(tools::EMBEDDING_MODEL)?);
    tests.env("STREAMGUARD_TEST_TEMPLATES", tools::llama_guard_templates()?);
    tests.env("STREAMGUARD_TEST_LLAMA_SERVER", tools::llama_server()?);
    tests.env("STREAMGUARD_TEST_HELM", tools::helm()?);
    tests.env("STREAMGUARD_TEST_PYTHON", python.join("python"));
    Ok(tests)
}

fn lint_python() -> Result<()> {
    let python = tools::python()?;
    Command::new(python.join("ruff")).args(["format", "--check", "tests", "gpu-verdict"]).run()?;
    Command::new(python.join("ruff")).args(["check", "tests", "gpu-verdict"]).run()?;
    Command::new(python.join("mypy")).args(["--strict", "tests/python", "tests/kit"]).run()?;
    // The peers and PyTorch are too large to install for a check of types.
    Command::new(python.join("mypy"))
        .args([
            "--strict",
            "--ignore-missing-imports",
            "tests/eval",
            "tests/flows",
            "tests/models",
            "gpu-verdict/recipe",
        ])
        .run()?;
    // The shims derive from classes of the servers, which are not installed either.
    Command::new(python.join("mypy"))
        .args(["--strict", "--ignore-missing-imports", "--allow-subclassing-any", "tests/servers"])
        .run()
}
