//! Boots Debian with real systemd, and lets `tests/vm` take the packages through their life there.

mod guest;

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;

use self::guest::Guest;
use crate::image::Image;
use crate::shell::{self, Run, cargo};
use crate::{dist, package, tools};

#[derive(Clone, Copy, ValueEnum)]
pub(crate) enum Scenario {
    /// The package's life under systemd
    Systemd,
    /// Servers under Docker, guarded by the package and by the image
    Docker,
    /// A one-node cluster, guarded by the Helm chart
    Kubernetes,
    /// The tests of the shortcut and the ceilings, on the oldest kernel that is supported
    Kernel,
}

pub(crate) fn run(scenario: Scenario) -> Result<()> {
    ensure!(rustix::process::geteuid().is_root(), "this needs root");
    cargo("build --locked --workspace --bin vm-guest").run()?;
    match scenario {
        Scenario::Systemd => systemd(),
        Scenario::Docker => docker(),
        Scenario::Kubernetes => kubernetes(),
        Scenario::Kernel => kernel(),
    }
}

fn systemd() -> Result<()> {
    let guest = Guest::new("systemd", tools::debian("debian", "bookworm", "")?)?;
    guest.add(&package::daemon()?, "root/streamguard.deb")?;
    guest.add(&guest.program(), "usr/local/bin/vllm")?;
    guest.enable("serve", "ExecStart=/usr/local/bin/vllm serve")?;
    guest.run(&["-cpu max -smp 2 -m 2048"; 3], "")
}

fn docker() -> Result<()> {
    let packages = "docker.io,docker-compose,apparmor,nftables";
    let guest = Guest::new("docker", tools::debian("debian-docker", "bookworm", packages)?)?;
    guest.add(&package::daemon()?, "root/streamguard.deb")?;
    add_images(&guest, &["vllm"])?;
    guest.add("packaging/compose.yaml".as_ref(), "root/compose.yaml")?;
    guest.add("docs/containers.md".as_ref(), "root/containers.md")?;
    guest.run(&[ONE_CORE; 4], "")
}

fn kubernetes() -> Result<()> {
    let packages =
        "containerd,runc,containernetworking-plugins,iptables,conntrack,openssl,curl,etcd-server";
    let guest = Guest::new("kubernetes", tools::debian("debian-kubernetes", "trixie", packages)?)?;
    let programs = tools::conda("kubernetes", &["kubernetes-server=1.34", "kubernetes-node=1.34"])?
        .join("bin");
    for name in
        ["kube-apiserver", "kube-controller-manager", "kube-scheduler", "kube-proxy", "kubelet"]
    {
        guest.add(&programs.join(name), "usr/local/bin")?;
    }
    guest.add(&tools::helm()?, "usr/local/bin")?;
    guest.add("packaging/helm/streamguard".as_ref(), "root/chart")?;
    guest.add("tests/vm/cluster.sh".as_ref(), "root")?;
    add_images(&guest, &["vllm", "pause"])?;
    guest.run(&[ONE_CORE; 2], "apparmor=0")
}

fn kernel() -> Result<()> {
    let packages = "nftables,ethtool,python3-uvicorn";
    let guest = Guest::new("kernel", tools::debian("debian-kernel", "bookworm", packages)?)?;
    let built =
        cargo("test --workspace --locked --test suite --no-run --message-format json").read()?;
    let executable = |line: &str| {
        let artifact: serde_json::Value = serde_json::from_str(line).ok()?;
        let path = artifact["executable"].as_str()?;
        (artifact["target"]["name"] == "suite").then(|| PathBuf::from(path))
    };
    let suite = built.lines().find_map(executable).context("cargo has built no suite")?;
    Command::new("strip").arg(suite).arg("-o").arg(guest.path("root/suite")).run()?;
    guest.add(&dist::daemon()?, "root/guard")?;
    // They find their libraries beside themselves.
    for (program, to) in [(tools::llama_server()?, "opt/llama"), (tools::ollama()?, "opt/ollama")] {
        let environment = program.ancestors().nth(2).context("no environment")?;
        Command::new("cp").arg("-a").arg(environment).arg(guest.path(to)).run()?;
    }
    guest.run(&["-cpu max -smp 2 -m 4096"], "")
}

/// Adds the daemon's image, and the guest's own program under each of these names.
fn add_images(guest: &Guest, names: &[&str]) -> Result<()> {
    guest.add(&package::daemon_image()?, "root/streamguard.tar")?;
    for &name in names {
        let image = Image { name, program: &guest.program(), arguments: &[] };
        image.write(&guest.path(Path::new("root").join(name).with_extension("tar")))?;
    }
    Ok(())
}

fn built_program() -> PathBuf {
    shell::target().join("debug/vm-guest")
}

/// The clock counts instructions, so the guest sees a 1 GHz core however slow the emulator is. By
/// the wall's clock, Kubernetes would spend that core on its timers and retries. Go's programs are
/// far slower on two emulated cores, and on a CPU with more features.
const ONE_CORE: &str = "-cpu Nehalem -smp 1 -m 4096 -icount shift=0";
