//! Project tasks. Each installs what it lacks.

mod api;
mod bench;
mod cuda;
mod dist;
mod ebpf;
mod eval;
mod fuzz;
mod image;
mod kit;
mod mutants;
mod package;
mod servers;
mod shell;
mod sidecar;
mod test;
mod tools;
mod vm;

use std::process::Command;

use clap::{Args, Parser};

use crate::shell::Run;

#[derive(Parser)]
#[command(name = "cargo xtask")]
enum Task {
    /// Run formatting, lints and all tests
    Test {
        /// Run only the tests whose names contain this
        filter: Option<String>,
    },
    /// Check that the released Rust API still stands
    Api(api::Options),
    /// Rebuild the committed eBPF objects
    Ebpf,
    /// Make the tests' stand-in models again, and record their scores
    Adapter {
        /// Only these
        stand_ins: Vec<sidecar::StandIn>,
    },
    /// Build gpu-verdict for NVIDIA GPUs
    Cuda,
    /// Make a folder that measures the guard model on a GPU host with no network
    GpuKit {
        /// Leave out the CUDA build, which takes most of an hour on two cores; the kit then runs only on a CPU
        #[arg(long)]
        no_cuda: bool,
    },
    /// Build the .debs, a tarball, container images and the Helm chart
    Package {
        /// With the sidecar for NVIDIA GPUs
        #[arg(long)]
        cuda: bool,
    },
    /// Take the packages through their life in a virtual machine; needs root
    Vm {
        #[arg(default_value = "systemd")]
        scenario: vm::Scenario,
    },
    /// Drive real vLLM, SGLang and Triton through the guard; needs root
    Servers(servers::Options),
    /// Record what nemoguardrails makes of the tests' Colang programs
    Oracle,
    /// Measure speed and memory, beside nginx and others
    Bench(bench::Options),
    /// Measure what the detectors find and wrongly touch, beside Presidio and detect-secrets
    #[command(disable_help_flag = true)]
    Eval(ForwardedArguments),
    /// Check the promises over a million seeded schedules
    #[command(disable_help_flag = true)]
    Simulate(ForwardedArguments),
    /// Keep 10,000 streams open through a million requests
    #[command(disable_help_flag = true)]
    Soak(ForwardedArguments),
    /// Fuzz each parser for ten minutes
    Fuzz(fuzz::Options),
    /// Run cargo-mutants on the gate and the detectors
    Mutants(mutants::Options),
}

/// These arguments go to the program that does the task.
#[derive(Args)]
struct ForwardedArguments {
    #[arg(allow_hyphen_values = true)]
    arguments: Vec<std::ffi::OsString>,
}

fn main() -> anyhow::Result<()> {
    std::env::set_current_dir(shell::root())?;
    match Task::parse() {
        Task::Test { filter } => test::run(filter.as_deref()),
        Task::Api(options) => api::run(&options),
        Task::Ebpf => ebpf::rebuild(),
        Task::Adapter { stand_ins } => sidecar::make_stand_ins(&stand_ins),
        Task::Cuda => cuda::for_package().map(|binary| println!("{}", binary.display())),
        Task::GpuKit { no_cuda } => kit::build(!no_cuda),
        Task::Package { cuda } => package::all(cuda),
        Task::Vm { scenario } => vm::run(scenario),
        Task::Servers(options) => servers::run(options),
        Task::Oracle => beside_nemo("record", "dev"),
        Task::Bench(bench::Options { part: Some(bench::Part::Flows), .. }) => {
            beside_nemo("time", "release")
        }
        Task::Bench(bench::Options { part: Some(bench::Part::Sidecar(part)), .. }) => {
            sidecar::bench(&part)
        }
        Task::Bench(bench::Options { part: Some(bench::Part::Vllm), .. }) => servers::time_vllm(),
        Task::Bench(bench::Options {
            part: Some(bench::Part::Train { workload, guard }), ..
        }) => bench::train(workload, &guard),
        // The load generator is part of this program, and must not be what is measured.
        Task::Bench(_) if cfg!(debug_assertions) => {
            shell::cargo("run --quiet --profile dist -p xtask --")
                .args(std::env::args_os().skip(1))
                .run()
        }
        Task::Bench(options) => bench::run(&options),
        Task::Eval(forwarded) => eval::equip(&mut rig("eval", forwarded))?.run(),
        Task::Simulate(forwarded) => rig("simulate", forwarded).run(),
        Task::Soak(forwarded) => rig("soak", forwarded).arg("--guard").arg(dist::daemon()?).run(),
        Task::Mutants(options) => mutants::run(options),
        Task::Fuzz(options) => fuzz::run(options),
    }
}

/// Builds the command that runs a program of the tests' package.
fn rig(name: &str, forwarded: ForwardedArguments) -> Command {
    let mut command = shell::cargo("run --quiet --release -p guard-tests --bin");
    command.args([name, "--"]).args(forwarded.arguments);
    command
}

fn beside_nemo(task: &str, profile: &str) -> anyhow::Result<()> {
    let oracle = tools::venv("oracle", "tests/flows/requirements.txt")?;
    shell::cargo("run --quiet -p guard-tests --bin flows-peer --profile")
        .args([profile, "--", task])
        .env("STREAMGUARD_ORACLE_PYTHON", oracle.join("python"))
        .run()
}
