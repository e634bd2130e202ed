//! The real state machines of the dispatcher, the channel memories, the executors and libmp, in one
//! thread and in virtual time. A seed fixes the cluster, the program, every delay and every fault.
//!
//! `scenario` and `program` draw what is run, and `world` runs it. `network`, `paths`, `process`, `mailbox`,
//! `srun`, `images` and `store` stand in for links, direct paths, a rank's process and a disk; `dispatcher`, `channel_memory`,
//! `executor` and `client` for the shells, `destinations` for where output ends up, and `files` for a
//! shared file system. `faults` injects faults, and `checkers` judge from outside.

mod channel_memory;
mod checkers;
mod client;
mod destinations;
mod dispatcher;
mod executor;
mod faults;
mod files;
mod images;
mod mailbox;
mod network;
mod paths;
mod process;
mod program;
mod scenario;
mod srun;
mod store;
mod world;

use std::collections::BTreeMap;
use std::fmt;

pub use cmde_protocol::clause::Clause;
pub use cmde_protocol::job::Recovery;

#[derive(Clone, Copy, Default)]
pub struct Options {
    /// In place of the few that the seed draws.
    pub ranks: Option<u32>,
    pub without: Option<Clause>,
    /// In place of the one that the seed draws.
    pub recovery: Option<Recovery>,
    /// Whether ranks get direct paths, in place of what the seed draws.
    pub has_paths: Option<bool>,
    /// No job spawns, or asks for a shared window.
    pub has_fixed_ranks: bool,
    /// Print every frame and fault.
    pub trace: bool,
}

/// How often each fault was injected and each rare thing happened.
pub type Marks = BTreeMap<String, u64>;

/// What a seed that has passed leaves.
#[derive(Debug, PartialEq)]
pub struct Trace {
    pub marks: Marks,
    /// Of every frame that arrived, with its time and its two ends.
    pub hash: u64,
}

#[derive(Debug, PartialEq)]
pub struct Failure {
    pub seed: u64,
    pub cause: String,
}

impl fmt::Display for Failure {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "seed {} fails: {}", self.seed, self.cause)
    }
}

pub fn run(seed: u64, options: Options) -> Result<Trace, Failure> {
    cmde_protocol::clause::REMOVED.set(options.without);
    let outcome = std::panic::catch_unwind(|| {
        let scenario = scenario::Scenario::draw(seed, options);
        let reference = scenario
            .program
            .is_determinate
            .then(|| world::World::new(scenario.without_faults(), false).run());
        let reference = reference.transpose().map_err(|cause| format!("with no fault, {cause}"))?;
        let outcome = world::World::new(scenario, options.trace).run()?;
        reference.map_or(Ok(()), |reference| checkers::same_result(&reference, &outcome))?;
        Ok(outcome.trace)
    });
    outcome
        .unwrap_or_else(|_| Err("a state machine panicked".into()))
        .map_err(|cause| Failure { seed, cause })
}
