//! The .debs, the tarball, the container images and the Helm chart.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;

use crate::image::Image;
use crate::shell::{self, Run, cargo};
use crate::{cuda, dist, tools};

/// Builds all packages into `target/package`.
pub(crate) fn all(has_cuda: bool) -> Result<()> {
    let folder = shell::target().join("package");
    if folder.exists() {
        fs::remove_dir_all(&folder)?;
    }
    let (binary, target) = if has_cuda {
        (cuda::for_package()?, shell::target().join("cuda"))
    } else {
        tools::llama_build_tools()?;
        cargo("build --release --locked -p gpu-verdict").run()?;
        (shell::target().join("release/gpu-verdict"), shell::target())
    };
    let debs = [daemon()?, deb("gpu-verdict", &binary, ("release", &target))?];

    // The tarball has the same files, for hosts without dpkg.
    let name = format!("streamguard-{}-{}", env!("CARGO_PKG_VERSION"), std::env::consts::ARCH);
    for deb in &debs {
        Command::new("dpkg-deb").arg("--extract").arg(deb).arg(folder.join(&name)).run()?;
    }
    Command::new("tar")
        .current_dir(&folder)
        .args([
            "--owner=0",
            "--group=0",
            "--remove-files",
            "-czf",
            &format!("{name}.tar.gz"),
            &name,
        ])
        .run()?;
    daemon_image()?;
    image(&Image { name: "gpu-verdict", program: &binary, arguments: &["serve"] })?;
    let mut helm = Command::new(tools::helm()?);
    helm.args(["package", "packaging/helm/streamguard", "--destination"]).arg(&folder).read()?;
    for file in fs::read_dir(folder)?.flatten() {
        println!("{}", file.path().display());
    }
    Ok(())
}

pub(crate) fn daemon() -> Result<PathBuf> {
    deb("guard-user", &dist::daemon()?, ("dist", &dist::target()?))
}

pub(crate) fn daemon_image() -> Result<PathBuf> {
    let arguments = &[
        "run",
        "--policy=/etc/streamguard/policy.toml",
        "--watch",
        "--take-over",
        "--boot-unit=/run/streamguard/units",
    ];
    image(&Image { name: "streamguard", program: &dist::daemon()?, arguments })
}

fn image(image: &Image<'_>) -> Result<PathBuf> {
    let folder = shell::target().join("package");
    fs::create_dir_all(&folder)?;
    let archive = folder.join(format!("{}.oci.tar", image.tag().replace(':', "-")));
    image.write(&archive)?;
    Ok(archive)
}

fn deb(package: &str, binary: &Path, (profile, target): (&str, &Path)) -> Result<PathBuf> {
    tools::system("dpkg-shlibdeps", "dpkg-dev")?;
    let manual = binary.with_file_name("manual");
    let folder = shell::target().join("package");
    fs::create_dir_all(&manual).and(fs::create_dir_all(&folder))?;
    Command::new(binary).arg("manual").arg(manual).run()?;
    let mut deb = Command::new(tools::cargo_tool("cargo-deb", "3.8.0")?);
    deb.args(["--no-build", "--profile", profile, "-p", package, "--output"])
        .arg(folder.join(""))
        .env("CARGO_TARGET_DIR", target);
    Ok(deb.read()?.into())
}
