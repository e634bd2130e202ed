//! Messages to and from checkpoint servers.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::{AttemptId, ImageId, Rank};

/// The BLAKE3 hash of a chunk, which is its name.
pub type ChunkHash = [u8; 32];

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct ImageKey {
    pub attempt: AttemptId,
    pub rank: Rank,
    pub id: ImageId,
}

/// A link carries at most one upload, whose leases end with the link unless it was committed.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Request {
    /// Keep these chunks for my upload, and answer with those that are `Missing`.
    Lease(Vec<ChunkHash>),
    /// The payload is a leased chunk. Not answered, unless it fails.
    Put(ChunkHash),
    /// Make the leased chunks `Durable`, as this image.
    Commit(ImageKey),
    Get(ChunkHash),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Reply {
    Missing(Vec<ChunkHash>),
    Durable,
    /// The payload is the chunk.
    Chunk,
    Absent,
    Failed(String),
}

/// The images that must be kept, as the dispatcher last knew them.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct LiveImages {
    /// Attempts from this one on had not begun.
    pub next_attempt: AttemptId,
    /// For each rank of each running attempt, the images in its channel, oldest first.
    pub attempts: BTreeMap<AttemptId, Vec<Vec<ImageId>>>,
}

impl LiveImages {
    pub fn contains(&self, key: ImageKey) -> bool {
        let Some(ranks) = self.attempts.get(&key.attempt) else {
            return key.attempt >= self.next_attempt;
        };
        // An image newer than all known ones may be on its way into the channel.
        ranks
            .get(key.rank.index())
            .is_some_and(|kept| kept.contains(&key.id) || kept.last() < Some(&key.id))
    }
}
