//! A virtual machine with no network, made from a folder.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use tempfile::TempDir;

use crate::shell::{self, Run};
use crate::tools;

pub(super) struct Guest {
    scenario: &'static str,
    base: PathBuf,
    folder: TempDir,
}

impl Guest {
    /// At each boot it runs the checks of `scenario`, and then stops.
    pub(super) fn new(scenario: &'static str, base: PathBuf) -> Result<Self> {
        let guest = Self { scenario, base, folder: tempfile::tempdir()? };
        Command::new("cp")
            .arg("-a")
            .arg(&guest.base)
            .arg(guest.folder.path().join("root"))
            .run()?;
        Command::new("strip").arg(super::built_program()).arg("-o").arg(guest.program()).run()?;
        let check = format!(
            "ExecStart=/usr/local/bin/vm-guest {scenario}\n\
             StandardOutput=tty\nTTYPath=/dev/ttyS0\nExecStopPost=systemctl --no-block reboot"
        );
        guest.enable("check", &check)?;
        Ok(guest)
    }

    pub(super) fn path(&self, inside: impl AsRef<Path>) -> PathBuf {
        self.folder.path().join("root").join(inside)
    }

    pub(super) fn program(&self) -> PathBuf {
        self.path("usr/local/bin/vm-guest")
    }

    pub(super) fn add(&self, from: &Path, to: &str) -> Result<()> {
        Command::new("cp").args(["--recursive", "--dereference"]).arg(from).arg(self.path(to)).run()
    }

    pub(super) fn enable(&self, name: &str, service: &str) -> Result<()> {
        let unit = format!("[Service]\n{service}\n[Install]\nWantedBy=multi-user.target\n");
        fs::write(self.path(format!("etc/systemd/system/{name}.service")), unit)?;
        Command::new("chroot")
            .arg(self.path(""))
            .args(["systemctl", "--quiet", "enable", name])
            .run()
    }

    /// Boots it once with each of these options for QEMU.
    pub(super) fn run(&self, boots: &[&str], kernel_options: &str) -> Result<()> {
        let qemu = tools::system("qemu-system-x86_64", "qemu-system-x86")?;
        let disk = self.folder.path().join("disk");
        let mut format = Command::new(tools::system("mke2fs", "e2fsprogs")?);
        format.args(["-qt", "ext4", "-d"]).arg(self.path("")).arg(&disk).arg("6G").run()?;
        let console = shell::target().join(format!("vm-{}.log", self.scenario));
        let mut log = fs::File::create(&console)?;
        for (boot, options) in (1..).zip(boots) {
            let mut machine = Command::new("timeout");
            machine.args(["--foreground", "7200"]).arg(&qemu).args(options.split(' '));
            machine.args("-accel tcg -nic none -display none -no-reboot -serial stdio".split(' '));
            machine.arg("-kernel").arg(self.base.join("vmlinuz"));
            machine.arg("-initrd").arg(self.base.join("initrd.img"));
            machine.arg("-append").arg(format!("{KERNEL_OPTIONS} {kernel_options}"));
            machine
                .arg("-drive")
                .arg(format!("file={},format=raw,if=virtio,cache=unsafe", disk.display()));
            let mut machine = machine.stdin(Stdio::null()).stdout(Stdio::piped()).spawn()?;
            let mut has_passed = false;
            for line in BufReader::new(machine.stdout.take().context("no console")?).split(b'\n') {
                let line = String::from_utf8_lossy(&line?).into_owned();
                writeln!(log, "{line}")?;
                if let Some((_, report)) = line.split_once("vm: ") {
                    println!("{report}");
                    has_passed |= report.starts_with(&format!("boot {boot} has passed"));
                }
            }
            machine.wait()?;
            ensure!(has_passed, "boot {boot} has failed; see {}", console.display());
        }
        Ok(())
    }
}

/// Docker and Kubernetes would spend much of an emulated core on collecting their garbage.
const KERNEL_OPTIONS: &str = "root=/dev/vda rw quiet console=ttyS0 tsc=reliable mitigations=off \
                              systemd.setenv=GOGC=400 \
                              systemd.mask=serial-getty@ttyS0.service";
