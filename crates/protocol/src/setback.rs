//! Why all ranks of a job have to go back. The dispatcher stores these in timelines, so a change is one
//! of its state's format.

use serde::{Deserialize, Serialize};

use crate::terminal::Stream;
use crate::{ComponentId, Owner, Rank};

/// A text in one of these is only ever shown.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, thiserror::Error)]
pub enum Setback {
    #[error("every copy of the channel of {0} was lost")]
    ChannelLost(Owner),
    #[error("{0} has no whole copy of the channel of {1}")]
    NoWholeCopy(ComponentId, Owner),
    #[error("rank {0} has no usable image, and its log no longer reaches back to its start")]
    NoUsableImage(Rank),
    #[error("rank {0} cannot use its part of the savepoint: {1}")]
    UnusableSavepoint(Rank, String),
    #[error("the determinants of rank {0} cannot be read: {1}")]
    UnreadableDeterminants(Rank, String),
    #[error("the output of rank {0} cannot be read: {1}")]
    UnreadableOutput(Rank, String),
    #[error("{0}")]
    FileConflict(String),
    #[error("a replay diverged: {0}")]
    Diverged(String),
    #[error(
        "a replay diverged: the standard {} of rank {rank} is not what it was before, by line {line}",
        if *stream == Stream::Stdout { "output" } else { "error" }
    )]
    OtherOutput { rank: Rank, stream: Stream, line: u64 },
    #[error("a rank is lost, and the program does not repeat itself")]
    NoReplay,
    #[error("the dispatcher has been restored from a backup")]
    Backup,
    #[error("a rank has left its executor, and all ranks are one group")]
    OneGroup,
    #[error("a rank is lost, and the program's threads call MPI at the same time")]
    RacingThreads,
    #[error("a rank that shares a window's memory has left its executor")]
    SharedWindow,
    #[error("a fault has parted ranks that are to share a window's memory")]
    Parted,
    #[error(
        "a group has lost a member, and its ranks that have exited have given their slots to others"
    )]
    SlotsPassedOn,
    #[error(
        "every rank waits after a replay, which may need an answer from a rank that has exited"
    )]
    AnswerLost,
    #[error("rank {0} is lost, and its log had been dropped at twice --log-quota")]
    LogDropped(Rank),
    #[error("the cluster had stopped")]
    ClusterStopped,
}
