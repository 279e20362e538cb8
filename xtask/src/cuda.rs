//! Builds gpu-verdict for NVIDIA GPUs.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;

use crate::shell::{self, Run, cargo};
use crate::tools;

/// Builds the sidecar of the packages, which has cuBLAS inside and needs only a driver.
pub(crate) fn for_package() -> Result<PathBuf> {
    let toolkit = toolkit("cuda", &["cuda-version=12.8", "libcublas-static"])?;
    // The bindings look for the libraries there.
    if !toolkit.join("lib64").exists() {
        symlink(LIBRARIES, toolkit.join("lib64"))?;
    }
    let target = shell::target().join("cuda");
    build(&toolkit, &target, PACKAGE_ARCHITECTURES)?.env("CUDA_LIBRARY_PATH", &toolkit).run()?;
    Ok(target.join("release/gpu-verdict"))
}

/// Builds a sidecar that uses its host's cuBLAS 13, and has only the kernels of the kit's models.
pub(crate) fn for_kit() -> Result<PathBuf> {
    let toolkit = toolkit("cuda-13", &["cuda-version=13.0"])?;
    let libraries = toolkit.join(LIBRARIES);
    let target = shell::target().join("kit");
    // The bindings always link cuBLAS statically, so they are given empty archives.
    let stubs = target.join("stubs");
    if !stubs.exists() {
        let folder = stubs.join("lib64");
        fs::create_dir_all(&folder)?;
        symlink(libraries.join("libcudart_static.a"), folder.join("libcudart_static.a"))?;
        for name in ["cublas_static", "cublasLt_static", "culibos"] {
            fs::write(folder.join(format!("lib{name}.a")), "!<arch>\n")?;
        }
    }
    build(&toolkit, &target, KIT_ARCHITECTURES)?
        .env("CUDA_LIBRARY_PATH", stubs)
        .env("STREAMGUARD_GPU_KIT", "1")
        .args(["--", "-C"])
        .arg(format!("link-arg={}", libraries.join("libcublas.so").display()))
        .run()?;
    Ok(target.join("release/gpu-verdict"))
}

/// Each build has a folder of its own, so that other builds of llama.cpp stay.
fn build(toolkit: &Path, target: &Path, architectures: &str) -> Result<Command> {
    const VARIABLE: &str = "CMAKE_CUDA_ARCHITECTURES";
    tools::llama_build_tools()?;
    let mut command =
        cargo("rustc --release --locked -p gpu-verdict --bin gpu-verdict --features cuda");
    command
        .arg("--target-dir")
        .arg(target)
        .env("CUDACXX", toolkit.join("bin/nvcc"))
        .env("CUDAToolkit_ROOT", toolkit)
        .env(VARIABLE, std::env::var_os(VARIABLE).unwrap_or_else(|| architectures.into()));
    Ok(command)
}

fn toolkit(name: &str, packages: &[&str]) -> Result<PathBuf> {
    tools::conda(
        name,
        &[packages, &["cuda-nvcc-impl", "cuda-driver-dev", "libcublas-dev"]].concat(),
    )
}

/// Machine code for the V100, the T4, Ampere with Ada, and Hopper runs on any driver for CUDA 12.
/// Later GPUs compile Hopper's portable code, and their drivers are new enough for that.
const PACKAGE_ARCHITECTURES: &str = "70-real;75-real;80-real;90-real;90-virtual";
/// The kit is for an H100 or H200. Each further architecture adds to its size.
const KIT_ARCHITECTURES: &str = "90-real";
const LIBRARIES: &str = "targets/x86_64-linux/lib";
