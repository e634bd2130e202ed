//! What a user asks to have run.

use std::ffi::OsString;

use serde::{Deserialize, Serialize};

use crate::chaos::{Fault, Target};
use crate::cpu::Level;
use crate::limits;

/// Exit statuses that cmde itself gives.
pub mod exit_status {
    pub const USAGE: i32 = 2;
    pub const GAVE_UP: i32 = 125;
    pub const NOT_EXECUTABLE: i32 = 126;
    pub const NO_PROGRAM: i32 = 127;
    /// Plus the number of a fatal signal.
    pub const SIGNAL: i32 = 128;
    /// As for a program that was ended by SIGTERM.
    pub const CANCELLED: i32 = SIGNAL + 15;
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Program {
    /// A file, and the name that the user called it by.
    File { path: OsString, name: OsString },
    /// A workload inside the executor's own binary.
    Builtin(String),
}

/// How a process is started.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Launch {
    pub program: OsString,
    /// `argv[0]`.
    pub name: OsString,
    pub arguments: Vec<OsString>,
    pub environment: Vec<(OsString, OsString)>,
    pub directory: OsString,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Route {
    /// Ranks of one executor read each other's messages from shared memory.
    Auto,
    /// Every message is delivered from its channel memory.
    Channel,
}

/// What follows a replay that does not repeat what had been done.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum OnDivergence {
    Restart,
    Fail,
    Ignore,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct JobSpec {
    pub name: String,
    pub program: Program,
    pub arguments: Vec<OsString>,
    pub directory: OsString,
    pub environment: Vec<(OsString, OsString)>,
    pub ranks: u32,
    pub route: Route,
    pub checkpoint_every_ms: Option<u64>,
    pub savepoint_every_ms: Option<u64>,
    pub on_divergence: OnDivergence,
    pub channel_copies: u32,
    pub log_quota_bytes: u64,
    pub cpu_level: Level,
    /// Where what its ranks do to files is kept for an undo. `None` if files stay as they are.
    pub journal: Option<OsString>,
    pub chaos: Vec<Fault>,
    pub chaos_seed: u64,
    /// The submitter stays: it feeds standard input, and the job is cancelled if it goes.
    pub attached: bool,
}

impl JobSpec {
    /// A job with every option at its default.
    pub fn new(name: String, program: Program, ranks: u32) -> Self {
        Self {
            name,
            program,
            arguments: Vec::new(),
            directory: "/".into(),
            environment: Vec::new(),
            ranks,
            route: Route::Auto,
            checkpoint_every_ms: None,
            savepoint_every_ms: None,
            on_divergence: OnDivergence::Restart,
            channel_copies: 2,
            log_quota_bytes: limits::DEFAULT_LOG_QUOTA_BYTES,
            cpu_level: Level::Common,
            journal: None,
            chaos: Vec::new(),
            chaos_seed: 0,
            attached: false,
        }
    }

    pub fn check(&self) -> Result<(), String> {
        if !(1..=limits::RANKS).contains(&self.ranks) {
            return Err(format!(
                "a job needs 1 to {} ranks: change -n {}",
                limits::RANKS,
                self.ranks
            ));
        }
        if self.name.len() > 1024 {
            return Err("a job's name may have 1024 bytes: choose a shorter one".into());
        }
        if self.log_quota_bytes < limits::MIN_LOG_QUOTA_BYTES {
            return Err(format!(
                "--log-quota must be at least {}M",
                limits::MIN_LOG_QUOTA_BYTES >> 20
            ));
        }
        if self.checkpoint_every_ms == Some(0) {
            return Err("--checkpoint-every must be at least 1ms".into());
        }
        if self.savepoint_every_ms == Some(0) {
            return Err("--savepoint-every must be at least 1ms".into());
        }
        if !(1..=limits::CHANNEL_COPIES).contains(&self.channel_copies) {
            return Err(format!("--channel-copies must be 1 to {}", limits::CHANNEL_COPIES));
        }
        for fault in &self.chaos {
            if let Target::Rank(Some(rank)) = fault.target
                && rank.0 >= self.ranks
            {
                let last = self.ranks - 1;
                return Err(format!("--chaos names rank {rank}, but the ranks are 0 to {last}"));
            }
        }
        Ok(())
    }
}
