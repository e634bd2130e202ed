//! Cuts: the images of a group of ranks at one moment, with the messages in flight between them. A
//! savepoint is the cut of all ranks.

use serde::{Deserialize, Serialize};

use crate::channel::ImageRecord;
use crate::fragment::Mark;
use crate::store::ChunkHash;
use crate::terminal::Position;
use crate::{Rank, SavepointId};

/// How long a job's ranks have to come to their cut. Hundreds of them may share a core.
pub fn cut_ms(ranks: u32) -> u64 {
    4_000 + 30 * u64::from(ranks)
}

/// What the dispatcher asks of each rank, in this order.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Instruction {
    /// End the image that is under way, and begin no other. Of earlier savepoints, these are `kept`.
    Prepare {
        kept: Vec<SavepointId>,
        /// The cut is of one group, and serves only this attempt.
        is_partial: bool,
        sharers: Option<crate::pmi::Sharers>,
    },
    /// Take an image, and stay stopped.
    Cut,
    /// Every rank is cut. Run on, unless told to `stay`, and store what was on its way.
    Store {
        arriving: Vec<(Rank, Mark)>,
        stay: bool,
    },
    /// For a member of a group: the cut is stored whole, so its image counts.
    Commit,
    Abandon,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Progress {
    Prepared,
    Cut { sent: Vec<(Rank, Mark)>, consumed: Vec<(Rank, Mark)>, output: [Position; 2] },
    Stored(Box<SavedRank>),
    Failed(String),
}

/// One rank's part of a savepoint.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SavedRank {
    pub image: ImageRecord,
    /// What each peer had sent it by the cut.
    pub arriving: Vec<(Rank, Mark)>,
    /// Chunks of the fragments among those that the image does not hold.
    pub in_flight: Vec<ChunkHash>,
}
