//! A *step* is a run that a batch script starts with `srun`. It is a job of its own, on the slots
//! that the script holds.
//!
//! `srun` has no socket, so that the script can be checkpointed while it waits. It writes a
//! [`Question`] at its own place on the *step channel*, a sparse file in memory, and its ticket to the *bell*.
//! The executor passes it to the dispatcher, and writes the [`Answer`] beside it.

use std::ffi::OsString;

use serde::{Deserialize, Serialize};

use crate::client::Update;
use crate::codec::Format;
use crate::job::Program;
use crate::limits::BODY_BYTES;

pub const BELL_FD: i32 = 1006;
pub const STEP_CHANNEL_FD: i32 = 1007;
/// Set in a batch script, and not in its steps.
pub const VARIABLE: &str = "CMDE_SCRIPT";

pub const NOT_IN_PRIVATE: &str = "a script in a private directory cannot share it with the ranks of a run: submit it with `--files shared`, or submit the program itself with -n";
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
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Answer {
    pub ticket: Ticket,
    pub serial: u64,
    pub outcome: Result<Update, String>,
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
