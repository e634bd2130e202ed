//! What a rank learns from the dispatcher and asks of it, as it would of a process manager.

use serde::{Deserialize, Serialize};

use crate::Rank;
use crate::job::Application;

/// A rank's `MPI_COMM_WORLD`: the ranks that the job began with, or those of one spawn.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct World {
    pub first: Rank,
    pub ranks: u32,
    /// `MPI_APPNUM`.
    pub application: u32,
    pub universe_size: u32,
    /// The root of the spawn.
    pub parent: Option<Rank>,
}

/// A rank repeats it until it has the reply.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Request {
    /// Counts the rank's requests from 1, and so is the same in a replay.
    pub serial: u32,
    pub call: Call,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Call {
    /// Add these ranks to the job. The reply is the first of them.
    Spawn(Vec<Application>),
    /// The reply is a rank. Those that get the same one are kept on one executor.
    Node,
    /// Let these ranks share memory. The reply is zero.
    Share(Vec<Rank>),
}

pub type Reply = Result<u32, Refusal>;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, thiserror::Error)]
pub enum Refusal {
    #[error(
        "a job may have {} ranks in its whole life, and a private cluster {} spawned ones at a time: keep the children, and give them more work",
        crate::limits::RANKS,
        crate::limits::RANKS_BEYOND_SLOTS
    )]
    TooManyRanks,
    #[error("the script holds no room for so many more ranks: submit it with a larger --ntasks")]
    NoRoomInScript,
    #[error("a program that no launcher has started cannot spawn: start it with srun or mpiexec")]
    IsAScript,
    #[error(
        "the ranks are not on one executor: use a communicator from MPI_Comm_split_type, under `--recovery executor` or `job`"
    )]
    Apart,
}

impl Refusal {
    const ALL: [Self; 4] = [Self::TooManyRanks, Self::NoRoomInScript, Self::IsAScript, Self::Apart];
}

/// A reply with its serial, as one word of the mailbox. No rank's number has the highest bit of 32.
pub fn to_word(serial: u32, reply: Reply) -> u64 {
    u64::from(serial) << 32 | u64::from(reply.unwrap_or_else(|refusal| !(refusal as u32)))
}

pub fn from_word(word: u64) -> (u32, Reply) {
    let refusal = Refusal::ALL.get(!(word as u32) as usize);
    ((word >> 32) as u32, refusal.map_or(Ok(word as u32), |refusal| Err(*refusal)))
}

/// The ranks that have shared windows on one executor, and are imaged and restored at one moment.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Sharers {
    /// As [`Call::Node`] gives it.
    pub node: Rank,
    /// Without those that have finished.
    pub ranks: u32,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_reply_comes_through_its_word() {
        for reply in Refusal::ALL.map(Err).into_iter().chain([0, crate::limits::RANKS].map(Ok)) {
            assert_eq!(from_word(to_word(u32::MAX, reply)), (u32::MAX, reply));
        }
    }
}
