//! Builds the eBPF objects. They are committed, so that `cargo install` works on stable Rust.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Result, ensure};

use crate::shell::{self, Run, cargo};
use crate::tools;

pub(crate) fn rebuild() -> Result<()> {
    for_bpf("build")?.run()?;
    for (program, path) in OBJECTS {
        let object = stripped(program)?;
        fs::write(path, &object)?;
        eprintln!("xtask: wrote {path}, {} bytes", object.len());
    }
    Ok(())
}

/// Lints the programs, and fails unless the source gives the committed objects byte for byte.
pub(crate) fn check() -> Result<()> {
    for_bpf("clippy")?.args(["--", "-D", "warnings"]).run()?;
    for_bpf("build")?.run()?;
    for (program, path) in OBJECTS {
        ensure!(
            stripped(program)? == fs::read(path)?,
            "{path} is stale: run `cargo xtask ebpf` and commit it"
        );
    }
    Ok(())
}

fn stripped(program: &str) -> Result<Vec<u8>> {
    let built = shell::target().join("bpfel-unknown-none/bpf").join(program);
    let stripped = built.with_extension("o");
    let host = Command::new("rustc").args(["--print", "host-tuple"]).read()?;
    let objcopy = tools::sysroot()?.join("lib/rustlib").join(host).join("bin/rust-objcopy");
    Command::new(objcopy).arg("--strip-debug").args([&built, &stripped]).run()?;
    Ok(fs::read(stripped)?)
}

fn for_bpf(subcommand: &str) -> Result<Command> {
    let version = tools::rust_version()?;
    ensure!(version == RUST, "the eBPF object is reproducible only on Rust {RUST}, not {version}");
    let source = tools::rust_source()?;
    let mut flags = vec![
        format!("-Clinker={}", tools::bpf_linker()?.display()),
        "-Cdebuginfo=2".to_owned(),
        "-Clink-arg=--btf".to_owned(),
        // Linux 6.1 counts each frame in steps of 32 bytes, and a call to memset as one more.
        "-Clink-arg=--llvm-args=-bpf-stack-size=448".to_owned(),
        // Only tracing programs depend on the architecture; fixing it keeps the object the same.
        "--cfg=bpf_target_arch=\"x86_64\"".to_owned(),
    ];
    // BTF names source files, and must not name this machine's folders.
    let mut remap = |from: PathBuf, to| {
        flags.push(format!("--remap-path-prefix={}={to}", from.display()));
    };
    remap(shell::root().into(), "streamguard");
    remap(source.clone(), "rust");
    let cargo_home = std::env::var_os("CARGO_HOME").map(PathBuf::from);
    let cargo_home = cargo_home.unwrap_or(tools::home()?.join(".cargo"));
    let registries = fs::read_dir(cargo_home.join("registry/src"))?;
    for entry in registries {
        remap(entry?.path(), "crates");
    }

    let mut command = cargo(subcommand);
    command
        .args("--locked -p guard-ebpf --features bpf --profile bpf".split(' '))
        .args(["--target", "bpfel-unknown-none", "-Zbuild-std=core"])
        .env("RUSTC_BOOTSTRAP", "1")
        .env("__CARGO_TESTS_ONLY_SRC_ROOT", source)
        .env("CARGO_ENCODED_RUSTFLAGS", flags.join("\x1f"));
    Ok(command)
}

const OBJECTS: [(&str, &str); 2] = [
    ("guard-ebpf", "guard-user/src/kernel/guard.bpf.o"),
    ("gate", "guard-user/src/kernel/gate.bpf.o"),
];
pub(crate) const RUST: &str = "1.95.0";
