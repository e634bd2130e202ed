//! Messages to and from checkpoint servers.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::channel::ImageRecord;
use crate::{AttemptId, ImageId, Rank, SavepointId};

/// The BLAKE3 hash of a chunk, which is its name.
pub type ChunkHash = [u8; 32];

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum ImageKey {
    Image {
        attempt: AttemptId,
        rank: Rank,
        id: ImageId,
    },
    /// A rank's image in a savepoint, with the messages that were on their way to it.
    Saved {
        savepoint: SavepointId,
        rank: Rank,
    },
}

/// An image that a rank could be restored from.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct KeptImage {
    pub id: ImageId,
    pub manifest: Vec<ChunkHash>,
    pub bytes: u64,
}

impl From<&ImageRecord> for KeptImage {
    fn from(record: &ImageRecord) -> Self {
        Self { id: record.id, manifest: record.manifest.clone(), bytes: record.bytes }
    }
}

/// How many servers hold each image, where there are so many.
pub const IMAGE_COPIES: usize = 2;

/// A link carries at most one upload, whose leases end with the link.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Request {
    /// Keep these chunks for my upload, and answer with those that are `Missing`.
    Lease(Vec<ChunkHash>),
    /// The payload is a leased chunk. Not answered, unless it fails.
    Put(ChunkHash),
    /// Make the leased chunks `Durable`, as this image.
    Commit(ImageKey),
    Get(ChunkHash),
    /// Answer with the `Shelf`, if we are on one host.
    Locate,
    /// Answer with the image's chunks, as a `Listing`.
    List(ImageKey),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Reply {
    Missing(Vec<ChunkHash>),
    Listing(Vec<ChunkHash>),
    Durable,
    /// The payload is the chunk.
    Chunk,
    Shelf(Shelf),
    Absent,
    Failed(String),
}

/// Where a server keeps its chunks, for a reader that can spare it the work.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Shelf {
    /// Each file is named by its hash in hexadecimal.
    pub directory: std::ffi::OsString,
    /// Where in its file a chunk begins.
    pub offset: u64,
}

/// The images that must be kept, as the dispatcher last knew them.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct LiveImages {
    /// Attempts from this one on had not begun.
    pub next_attempt: AttemptId,
    /// For each rank of each running attempt, the images in its channel, oldest first.
    pub attempts: BTreeMap<AttemptId, Vec<Vec<ImageId>>>,
    /// Savepoints from this one on had not begun.
    pub next_savepoint: SavepointId,
    /// Those that are kept or under way.
    pub savepoints: BTreeSet<SavepointId>,
}

impl LiveImages {
    pub fn contains(&self, key: ImageKey) -> bool {
        match key {
            ImageKey::Saved { savepoint, .. } => {
                savepoint >= self.next_savepoint || self.savepoints.contains(&savepoint)
            }
            ImageKey::Image { attempt, rank, id } => match self.attempts.get(&attempt) {
                None => attempt >= self.next_attempt,
                // An image newer than all known ones may be on its way into the channel.
                Some(ranks) => ranks
                    .get(rank.index())
                    .is_some_and(|kept| kept.contains(&id) || kept.last() < Some(&id)),
            },
        }
    }
}
