//! Why a job does not complete.

use cmde_protocol::job::exit_status;
use cmde_protocol::limits::STAGED_BYTES;
use cmde_protocol::setback::Setback;
use cmde_protocol::status::JobState;
use cmde_protocol::{JobId, Rank};
use serde::{Deserialize, Serialize};

use super::Outcome;

/// Deaths of a rank, or attempts, in a row with no progress, after which a job is given up.
pub const FRUITLESS_TRIES: u32 = 10;

/// A text in one of these is only ever shown.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, thiserror::Error)]
pub enum Failure {
    /// A rank has ended with this status, or cannot run.
    #[error("{1}")]
    Rank(i32, String),
    #[error("the program is in deadlock, with no message in flight: {0}")]
    Deadlock(String),
    #[error(
        "a replay diverged: {0}; the program depends on something that is not logged, such as a race between threads"
    )]
    Diverged(String),
    #[error("a replay diverged: {0}; it cannot go on from there, so try --on-divergence restart")]
    DivergedTooFar(String),
    #[error(
        "{0}, in the last of {FRUITLESS_TRIES} attempts with no new savepoint: `cmde status {1}` tells if it cannot take one; if it can, try a shorter --savepoint-every"
    )]
    FruitlessAttempts(Setback, JobId),
    #[error(
        "rank {rank} died {FRUITLESS_TRIES} times with no progress: {}, or checkpoint more often",
        if *are_injected { "inject faults less often" } else { "see whether it runs out of memory" }
    )]
    FruitlessDeaths { rank: Rank, are_injected: bool },
    #[error("the job reached its time limit of {} s: raise --time", *ms as f64 / 1e3)]
    TimeLimit { ms: u64 },
    #[error("the job used {used} MiB of memory, over its limit of {limit} MiB: raise --mem")]
    MemoryLimit { used: u64, limit: u64 },
    #[error("the job has printed more than the {} GiB that are kept for `cmde fetch`: run it with `--files shared`", STAGED_BYTES >> 30)]
    TooMuchOutput,
    #[error("the job has printed more than the {} GiB that are kept in its --state: have the program write a file", STAGED_BYTES >> 30)]
    TooMuchKeptOutput,
    #[error("the log of rank {0} has reached its limit of {size} GiB with messages that it has not received: have the senders wait, or raise --log-quota", size = .1 >> 30)]
    LogLimit(Rank, u64),
    #[error("the dispatcher has lost some of the job's standard input: {0}; run the job again")]
    InputLost(String),
    #[error("{0}")]
    TooMuchInput(String),
    /// The files of `-o` and `-e` are not whole.
    #[error("{0}")]
    OutputFiles(String),
    #[error(
        "{0}, and its script has read that already: run the job again, without srun's --unbuffered and with a program that can be checkpointed"
    )]
    OutputReadByScript(Setback),
    #[error(
        "a replay of the script diverged: it asks for another run where it had started job {0}, which cannot be undone; submit it again"
    )]
    OtherStep(JobId),
    #[error(
        "the script has gone back, and job {0} has printed more than is kept for it: have that run write to a file"
    )]
    StepOutputDropped(JobId),
    #[error("{0}; submit the script again")]
    StepOutputLost(String),
    #[error("the job was cancelled")]
    Cancelled,
    #[error("the job was cancelled, because its `cmde run` has gone")]
    SubmitterGone,
    #[error(
        "the job was cancelled: it was to run if job {job} {}, and that ended as {}",
        if *end == JobState::Completed { "failed" } else { "completed" }, end.name()
    )]
    Dependency { job: JobId, end: JobState },
    #[error("its array was cancelled")]
    ArrayHalted(Outcome),
    #[error("the run was cancelled, because its srun was told to end")]
    SrunEnded,
    #[error("the run was cancelled, because its srun has gone")]
    SrunGone,
    #[error("the run was cancelled, because its script has ended")]
    ScriptEnded,
}

impl Failure {
    /// Whether the job's ranks get a signal, and time to end by themselves.
    pub fn gives_grace(&self) -> bool {
        use Failure::*;
        matches!(self, TimeLimit { .. } | Cancelled | ArrayHalted(_) | SrunEnded | ScriptEnded)
    }

    pub fn outcome(&self) -> Outcome {
        use Failure::*;
        match *self {
            Rank(status, _) => Outcome::failed(status),
            ArrayHalted(outcome) => outcome,
            TimeLimit { .. } => {
                Outcome { state: JobState::Timeout, exit_code: exit_status::TIMEOUT }
            }
            MemoryLimit { .. } => {
                Outcome { state: JobState::OutOfMemory, exit_code: exit_status::OUT_OF_MEMORY }
            }
            Cancelled | SubmitterGone | Dependency { .. } | SrunEnded | SrunGone | ScriptEnded => {
                Outcome::CANCELLED
            }
            _ => Outcome::GAVE_UP,
        }
    }
}
