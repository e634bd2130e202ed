//! What a rank tells of itself when it has been blocked for a while, so that a deadlock shows.

use serde::{Deserialize, Serialize};

use crate::Rank;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Stall {
    /// Completes "rank 3 waits for …".
    pub waits_for: String,
    /// A send waits for room in a channel, which images may yet make.
    pub is_throttled: bool,
    /// The log says that an earlier incarnation got further.
    pub is_short_of_log: bool,
    /// By sender, the first fragment of a parked payload that is to come back from the channel. One
    /// that a direct path brought may never get there, if its sender's replay diverges.
    pub refetching: Vec<(Rank, u64)>,
    /// In order of rank.
    pub peers: Vec<(Rank, Traffic)>,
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
