//! What a rank tells of itself when it has been blocked for a while, so that a deadlock shows.

use serde::{Deserialize, Serialize};

use crate::{Rank, codec};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Stall {
    /// Completes "rank 3 waits for …".
    pub waits_for: String,
    /// A send waits for room in a channel, which images may yet make.
    pub is_throttled: bool,
    /// The log says that an earlier incarnation got further.
    pub is_short_of_log: bool,
    /// In order of rank.
    pub peers: Vec<(Rank, Traffic)>,
    /// By sender, the first fragment of a parked payload that is to come back from the channel. One
    /// that a direct path brought may never get there, if its sender's replay diverges.
    pub refetching: Vec<(Rank, u64)>,
    pub manner: Manner,
}

/// Only a rank that is blocked is certain not to go on by itself. The others' stalls are *tentative*.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum Manner {
    #[default]
    Blocked,
    Polling,
    /// One thread is blocked, and another may yet call MPI.
    BesideThreads,
}

impl Stall {
    /// The library of release 0.1.0 ends at `peers`. Zeros stand for the defaults of the fields after that.
    pub fn decode(bytes: &[u8]) -> Result<Self, codec::Error> {
        codec::decode_next(&mut &[bytes, &[0; 16]].concat()[..])
    }

    pub fn is_tentative(&self) -> bool {
        self.manner != Manner::Blocked
    }
}

/// What has passed between a rank and one peer since the job began.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Traffic {
    pub sent: u64,
    pub consumed: u64,
    /// The peer's synchronous sends that have met their receives here.
    pub granted: u64,
    /// This rank's synchronous sends to the peer that are complete.
    pub acknowledged: u64,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stall_of_the_first_release_is_read() {
        let peers = vec![(Rank(1), Traffic { sent: 3, ..Traffic::default() })];
        let stall = Stall::decode(&codec::encode(&("rank 1", false, true, &peers))).unwrap();
        assert_eq!((stall.peers, stall.refetching, stall.manner), (peers, vec![], Manner::Blocked));
        assert!(stall.is_short_of_log);
    }
}
