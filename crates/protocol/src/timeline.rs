//! What a job went through. The dispatcher stores these, so a change is one of its state's format.

use serde::{Deserialize, Serialize};

use crate::chaos::Fault;
use crate::setback::Setback;
use crate::{ComponentId, Rank};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TimelineEvent {
    /// In milliseconds since 1970.
    pub at_ms: u64,
    pub what: What,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum What {
    Rank(Rank, Turn),
    /// An attempt begins, or is over without a result.
    AllWait,
    /// A fault has taken all ranks back.
    WentBack {
        /// `None` in a timeline of release 0.1.0.
        cause: Option<Setback>,
        lost_ms: u64,
    },
    Savepoint,
    /// As a scenario would have it, and with all that it has hit.
    Fault {
        fault: Fault,
        ranks: Vec<Rank>,
        components: Vec<ComponentId>,
    },
    ServerLost(ComponentId),
    /// Every new mirror has been filled.
    Copied,
    NewDispatcher,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Turn {
    /// A later incarnation has been given an executor.
    Placed,
    Started {
        replays: bool,
    },
    CaughtUp,
    Image,
    Died {
        lost_ms: u64,
    },
    HandedOver,
    Finished,
    /// It is in the group of this rank from now on.
    Joined(Rank),
    /// It goes back because of this member of its group.
    WentBack {
        with: Rank,
        lost_ms: u64,
    },
}
