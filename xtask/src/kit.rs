//! The folder that measures models of Llama Guard's shapes, here or on a GPU host.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, ensure};

use crate::shell::{self, Run};
use crate::{cuda, sidecar, tools};

/// Builds the folder that is copied to a GPU host.
pub(crate) fn build(has_cuda: bool) -> Result<()> {
    let cuda = has_cuda.then(cuda::for_kit).transpose()?;
    let folder = assemble("gpu-kit", cuda.as_deref())?;
    let size = Command::new("du").arg("-sb").arg(&folder).read()?;
    let mebibytes = size.split('\t').next().unwrap_or_default().parse::<f64>()? / 1_048_576.0;
    println!("{} has {mebibytes:.1} MiB. Copy it, and run: python3 run.py", folder.display());
    ensure!(mebibytes < 50.0, "the kit should stay under 50 MiB");
    Ok(())
}

/// Measures the 1B's shape at 4 and 8 bits on this host's CPU.
pub(crate) fn bench() -> Result<()> {
    let script = assemble("bench-guard", None)?.join("run.py");
    Command::new("python3").arg(script).args(["--device", "cpu", "--models", "1b-4", "1b-8"]).run()
}

fn assemble(name: &str, cuda_sidecar: Option<&Path>) -> Result<PathBuf> {
    let built = sidecar::build_benchmarks()?;
    let folder = shell::target().join(name);
    if folder.exists() {
        fs::remove_dir_all(&folder)?;
    }
    fs::create_dir_all(&folder)?;
    let programs = tempfile::tempdir()?;
    for program in ["streamguard", "gpu-verdict", "verdict-bench"] {
        copy_stripped(&built.join(program), &programs.path().join(program))?;
    }
    if let Some(sidecar) = cuda_sidecar {
        copy_stripped(sidecar, &programs.path().join("gpu-verdict-cuda"))?;
    }
    let mut archive = Command::new("tar");
    archive.arg("-czf").arg(folder.join("programs.tar.gz")).arg("-C").arg(programs.path());
    archive.arg(".").run()?;
    let templates = tools::llama_guard_templates()?;
    Command::new("cp")
        .arg("--recursive")
        .args(["run.py", "generate.py", "gguf_file.py"].map(|file| format!("tests/kit/{file}")))
        .args(
            ["logits.json", "deberta-shared"]
                .map(|file| Path::new(sidecar::CLASSIFIERS).join(file)),
        )
        .args(["1b", "8b"].map(|size| templates.join(format!("llama-guard-3-{size}.jinja"))))
        .args([&tools::llama_tokenizer()?, &folder])
        .run()?;
    Ok(folder)
}

fn copy_stripped(from: &Path, to: &Path) -> Result<()> {
    Command::new("strip").arg(from).arg("-o").arg(to).run()
}
