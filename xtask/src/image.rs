//! Builds container images, with no container engine.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};
use serde_json::{Value, json};

use crate::shell::Run;

/// An image of one program and the libraries that it needs. It has no shell.
pub(crate) struct Image<'a> {
    /// The program goes by this name too.
    pub(crate) name: &'a str,
    pub(crate) program: &'a Path,
    pub(crate) arguments: &'a [&'a str],
}

impl Image<'_> {
    pub(crate) fn tag(&self) -> String {
        format!("{}:{}", self.name, env!("CARGO_PKG_VERSION"))
    }

    /// Writes an OCI archive. `docker load` and `ctr images import` both read it.
    pub(crate) fn write(&self, archive: &Path) -> Result<()> {
        let root = tempfile::tempdir()?;
        self.fill(root.path())?;
        let layout = tempfile::tempdir()?;
        let layout = layout.path();
        let layer = layout.join("layer");
        tar(root.path(), &layer)?;
        let layer = add_blob(layout, &layer, "layer.v1.tar")?;
        let add_json = |document: Value, kind| {
            let path = layout.join("document");
            fs::write(&path, document.to_string())?;
            add_blob(layout, &path, kind)
        };
        let config = json!({
            "architecture": if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" },
            "os": "linux",
            "config": {"Entrypoint": [self.name], "Cmd": self.arguments, "Env": ["PATH=/usr/bin"]},
            "rootfs": {"type": "layers", "diff_ids": [layer["digest"]]},
        });
        let config = add_json(config, "config.v1+json")?;
        let manifest = json!({
            "schemaVersion": 2,
            "mediaType": format!("{MEDIA_TYPE}manifest.v1+json"),
            "config": config,
            "layers": [layer],
        });
        let mut manifest = add_json(manifest, "manifest.v1+json")?;
        // containerd finds an image only by its whole name.
        manifest["annotations"] = json!({
            "io.containerd.image.name": format!("docker.io/library/{}", self.tag()),
            "org.opencontainers.image.ref.name": env!("CARGO_PKG_VERSION"),
        });
        // Docker before version 25 reads only `manifest.json`.
        let for_docker = json!([
            {"Config": blob_path(&config), "RepoTags": [self.tag()], "Layers": [blob_path(&layer)]}
        ]);
        for (name, document) in [
            ("oci-layout", json!({"imageLayoutVersion": "1.0.0"})),
            ("index.json", json!({"schemaVersion": 2, "manifests": [manifest]})),
            ("manifest.json", for_docker),
        ] {
            fs::write(layout.join(name), document.to_string())?;
        }
        tar(layout, archive)
    }

    fn fill(&self, root: &Path) -> Result<()> {
        let programs = root.join("usr/bin");
        fs::create_dir_all(&programs)?;
        Command::new("strip").arg(self.program).arg("-o").arg(programs.join(self.name)).run()?;
        let libraries = Command::new("ldd").arg(self.program).read()?;
        let libraries = libraries.split_whitespace().filter(|word| word.starts_with('/'));
        let mut copy = Command::new("cp");
        copy.args(["--parents", "--dereference"]).args(libraries).args(HOST_FILES).arg(root).run()
    }
}

/// Moves a file among the blobs, and returns its descriptor.
fn add_blob(layout: &Path, file: &Path, kind: &str) -> Result<Value> {
    let sum = Command::new("sha256sum").arg(file).read()?;
    let descriptor = json!({
        "mediaType": format!("{MEDIA_TYPE}{kind}"),
        "digest": format!("sha256:{}", sum.get(..64).context("sha256sum has printed no sum")?),
        "size": file.metadata()?.len(),
    });
    fs::create_dir_all(layout.join("blobs/sha256"))?;
    fs::rename(file, layout.join(blob_path(&descriptor)))?;
    Ok(descriptor)
}

fn blob_path(descriptor: &Value) -> String {
    format!("blobs/{}", descriptor["digest"].as_str().unwrap_or_default().replace(':', "/"))
}

/// The same files give the same archive.
fn tar(folder: &Path, archive: &Path) -> Result<()> {
    let entries = fs::read_dir(folder)?.map(|entry| Ok(entry?.file_name()));
    let mut names = entries.collect::<Result<Vec<_>>>()?;
    names.sort();
    let mut tar = Command::new("tar");
    tar.args("--sort=name --mtime=@0 --owner=0 --group=0 --numeric-owner -cf".split(' '));
    tar.arg(archive).arg("-C").arg(folder).args(names).run()
}

const MEDIA_TYPE: &str = "application/vnd.oci.image.";
/// The roots for TLS, and the licences of the libraries.
const HOST_FILES: [&str; 3] = [
    "/etc/ssl/certs/ca-certificates.crt",
    "/usr/share/doc/libc6/copyright",
    "/usr/share/doc/libgcc-s1/copyright",
];
