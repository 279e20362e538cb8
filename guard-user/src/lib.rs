//! The `streamguard` program: sockets, the kernel's hooks and the command line.
//!
//! It moves bytes. What may be released is decided in `guard-engine` alone.

mod audit;
mod cli;
mod clock;
mod control;
mod daemon;
mod demo;
mod kernel;
mod logging;
mod metrics;
mod plain;
mod pool;
mod relay;
mod verdict;

pub use cli::main;
