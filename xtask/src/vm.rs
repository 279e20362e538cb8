//! Boots Debian with real systemd, and lets `tests/vm` take the package through its life there.

use std::fs;
use std::process::Command;

use anyhow::{Result, ensure};

use crate::shell::{self, Run, cargo};
use crate::{package, tools};

pub(crate) fn run() -> Result<()> {
    ensure!(rustix::process::geteuid().is_root(), "this needs root");
    let base = tools::debian()?;
    let qemu = tools::system("qemu-system-x86_64", "qemu-system-x86")?;
    let deb = package::daemon()?;
    let folder = tempfile::tempdir()?;
    cargo("build --locked -p guard-tests --bin vm-guest").run()?;

    let root = folder.path().join("root");
    let disk = folder.path().join("disk");
    let console = shell::target().join("vm.log");
    Command::new("cp").arg("-a").arg(&base).arg(&root).run()?;
    fs::copy(deb, root.join("root/streamguard.deb"))?;
    Command::new("strip")
        .arg("-o")
        .arg(root.join("usr/local/bin/vllm"))
        .arg(shell::target().join("debug/vm-guest"))
        .run()?;
    for (name, extra) in [
        ("serve", ""),
        (
            "check",
            "StandardOutput=tty\nTTYPath=/dev/ttyS0\nExecStopPost=systemctl --no-block reboot\n",
        ),
    ] {
        let unit = format!(
            "[Service]\nExecStart=/usr/local/bin/vllm {name}\n{extra}[Install]\nWantedBy=multi-user.target\n"
        );
        fs::write(root.join(format!("etc/systemd/system/{name}.service")), unit)?;
        Command::new("chroot").arg(&root).args(["systemctl", "--quiet", "enable", name]).run()?;
    }
    Command::new(tools::system("mke2fs", "e2fsprogs")?)
        .args(["-qt", "ext4", "-d"])
        .arg(&root)
        .arg(&disk)
        .arg("2G")
        .run()?;

    for boot in 1..=3 {
        let mut machine = Command::new("timeout");
        machine.arg("900").arg(&qemu).args(
            "-accel tcg -cpu max -smp 2 -m 2048 -nic none -display none -no-reboot".split(' '),
        );
        machine
            .arg("-kernel")
            .arg(base.join("vmlinuz"))
            .arg("-initrd")
            .arg(base.join("initrd.img"));
        machine.args([
            "-append",
            "root=/dev/vda rw quiet console=ttyS0 systemd.mask=serial-getty@ttyS0.service",
        ]);
        machine.arg("-drive").arg(format!("file={},format=raw,if=virtio", disk.display()));
        machine.arg("-serial").arg(format!("file:{}", console.display())).run()?;
        let log = String::from_utf8_lossy(&fs::read(&console)?).into_owned();
        for (_, line) in log.lines().filter_map(|line| line.split_once("vm: ")) {
            println!("{line}");
        }
        ensure!(
            log.contains(&format!("vm: boot {boot} has passed")),
            "boot {boot} has failed; see {}",
            console.display()
        );
    }
    Ok(())
}
