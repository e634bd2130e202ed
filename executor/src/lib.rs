//! An executor: it starts, watches, snapshots and restores ranks, and carries their traffic.
//!
//! [`rank`] is the state machine of one incarnation, and [`host`] of them all; neither does I/O.
//! `hosted` joins one to a real process, whose own thread is in `supervisor`; `image` moves images; `shell` is the event loop.

mod brake;
mod capture;
mod cores;
mod desk;
mod files;
pub mod host;
mod hosted;
mod image;
mod launch;
mod pipes;
mod processor;
pub mod rank;
mod shell;
mod supervisor;
mod transcript;
mod workspace;

use std::path::PathBuf;

use cmde_protocol::cpu::Features;
pub use image::{Manifest, Missing, Sources};
pub use launch::BUILTIN_COMMAND;
pub use shell::serve;

#[derive(Clone)]
pub struct Config {
    /// How many cores it gives to ranks.
    pub slots: u32,
    pub memory_bytes: u64,
    pub labels: Vec<String>,
    /// Its own, for what outlives it.
    pub state_directory: PathBuf,
    /// Holds `libmpi.so.12` under each of its names.
    pub library_directory: PathBuf,
    pub has_namespaces: bool,
    /// What it offers ranks of its processor.
    pub cpu: Features,
}
