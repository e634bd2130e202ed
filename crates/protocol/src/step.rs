//! A *step* is a run that a batch script starts with `srun`. It is a job of its own, on the slots
//! that the script holds.
//!
//! `srun` has no socket, so that the script can be checkpointed while it waits. It writes a
//! [`Question`] at its own place on the *step channel*, a sparse file in memory, and its ticket to the *bell*.
//! The executor passes it to the dispatcher, and writes the [`Answer`] beside it.

use std::ffi::OsString;

use serde::{Deserialize, Serialize};

use crate::client::Update;
use crate::codec::{self, Format};
use crate::conduct::{Conduct, Signal};
use crate::devices::Need;
use crate::job::{JobSpec, Program};
use crate::limits::BODY_BYTES;
use crate::{JobId, staging};

pub const BELL_FD: i32 = 1006;
pub const STEP_CHANNEL_FD: i32 = 1007;
/// Set in a batch script, and not in its steps.
pub const VARIABLE: &str = "CMDE_SCRIPT";

/// Set in a script: the directory that has cmde under each of the [`LAUNCHERS`].
pub const LAUNCHERS_VARIABLE: &str = "CMDE_LAUNCHERS";
/// Inside a script, a program of one of these names gives way to cmde.
pub const LAUNCHERS: [&str; 9] =
    ["srun", "mpirun", "mpiexec", "orterun", "prterun", "sbatch", "squeue", "scancel", "scontrol"];

pub const FORMAT: Format = Format { name: "step's note", magic: *b"CMDD", version: 1 };

/// Drawn by `srun`, and the same after its restore and in a replay.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Ticket(pub u64);

impl Ticket {
    /// The offsets on the step channel of its question and its answer. Each is a length, then a sealed note.
    pub fn places(self) -> [u64; 2] {
        let room = BODY_BYTES as u64;
        let first = self.0 % ((1 << 61) / room) * 2 * room;
        [first, first + room]
    }
}

/// What is not here is as the script's job has it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Command {
    pub name: String,
    pub program: Program,
    pub arguments: Vec<OsString>,
    pub directory: OsString,
    pub environment: Vec<(OsString, OsString)>,
    pub ranks: Option<u32>,
    pub cores: Option<u32>,
    pub container: Option<OsString>,
    pub input: Vec<u8>,
}

/// Asks for what is new about a step. It may be repeated.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Question {
    pub ticket: Ticket,
    pub serial: u64,
    /// Given in the first question on each step channel. It starts the step, unless that has been done.
    pub command: Option<Box<Command>>,
    pub output: u64,
    pub event: u64,
    /// The step is to be cancelled.
    pub gives_up: bool,
    pub more: More,
}

/// What the `srun` of release 0.1.0, which may be in a stored image, does not say.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct More {
    /// Given with the command.
    pub options: Option<Box<Options>>,
    /// Whole fragments of input from this number on. An empty one is the last.
    pub input: Option<(u64, Vec<Vec<u8>>)>,
    /// While it has more input: the demand that it has heard of.
    pub input_wanted: Option<u64>,
    /// All that it has been sent to pass on.
    pub signals: Vec<i32>,
    /// In place of a command.
    pub errand: Option<Errand>,
    /// From the executor: the number of the last job that the script, in its present memory, has submitted.
    pub last_submitted: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Options {
    pub conduct: Conduct,
    pub time_ms: Option<u64>,
    pub warning: Option<(Signal, u64)>,
    pub devices: Option<Need>,
    /// The command has only the start of the input.
    pub has_more_input: bool,
    /// The script's private directory, which its executor has sent.
    pub files: Option<Vec<staging::File>>,
}

/// What `sbatch`, `squeue`, `scancel` and `scontrol` ask, about the jobs of the script's account. The answer's output is encoded.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Errand {
    /// Answered with the job's id.
    Submit(Box<JobSpec>),
    /// Answered with a [`Queue`], which has this job even if it has ended.
    Queue(Option<JobId>),
    Signal(JobId, Signal),
    Release(JobId),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Queue {
    pub jobs: Vec<Queued>,
    /// The slots and the labels of each executor.
    pub executors: Vec<(u32, Vec<String>)>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Queued {
    pub id: JobId,
    pub name: String,
    pub is_running: bool,
    pub reason: Option<String>,
    pub exit_code: Option<i32>,
    pub run_ms: u64,
    pub limit_ms: Option<u64>,
    pub left_ms: Option<u64>,
    pub nodes: u32,
    pub cores: u32,
    pub partition: String,
    pub directory: OsString,
    pub command: String,
}

impl Question {
    pub fn first(ticket: Ticket) -> Self {
        Self {
            ticket,
            serial: 1,
            command: None,
            output: 0,
            event: 0,
            gives_up: false,
            more: More::default(),
        }
    }

    pub fn open(sealed: &[u8]) -> Result<Self, codec::Error> {
        codec::unseal(FORMAT, sealed).map(|(question, _)| question).or_else(|_| {
            let ((ticket, serial, command, output, event, gives_up), _) =
                codec::unseal(FORMAT, sealed)?;
            Ok(Self { ticket, serial, command, output, event, gives_up, more: More::default() })
        })
    }

    /// Whether it starts a job, which may then use the script's files.
    pub fn starts_a_job(&self) -> bool {
        self.command.is_some() || matches!(self.more.errand, Some(Errand::Submit(_)))
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Answer {
    pub ticket: Ticket,
    pub serial: u64,
    pub outcome: Result<Update, String>,
    /// The step, and its number among its script's.
    pub step: Option<(JobId, u32)>,
}

impl Answer {
    /// The step goes in the payload, which the `srun` of release 0.1.0 passes over.
    pub fn seal(&self) -> Vec<u8> {
        let payload = codec::encode(&self.step);
        [codec::seal(FORMAT, &(self.ticket, self.serial, &self.outcome), &payload), payload]
            .concat()
    }

    pub fn open(sealed: &[u8]) -> Result<Self, codec::Error> {
        let ((ticket, serial, outcome), payload) = codec::unseal(FORMAT, sealed)?;
        Ok(Self { ticket, serial, outcome, step: codec::decode(payload)? })
    }
}

#[cfg(test)]
mod tests {
    use crate::status::EventKind::{Cancelled, Failed, NewAttempt, ReplayDiffers, Warning};

    #[test]
    fn events_keep_the_numbers_that_a_released_srun_knows() {
        let numbers =
            [NewAttempt, Warning, ReplayDiffers, Failed, Cancelled].map(|kind| kind as u8);
        assert_eq!(numbers, [10, 11, 12, 13, 14]);
    }
}
