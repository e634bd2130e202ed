//! What a rank hands to its executor, in order.

use std::ops::Range;

use crate::{IncarnationNumber, Rank};

#[derive(Clone, Debug, PartialEq)]
pub enum Outbound<'a> {
    /// An encoded fragment, to be released once this incarnation's first `needs` determinants are stable.
    Fragment {
        needs: u64,
        bytes: &'a [u8],
    },
    /// An encoded fragment that its receiver already has, through shared memory.
    Delivered {
        to: IncarnationNumber,
        bytes: &'a [u8],
    },
    /// An encoded fragment that is on a direct path to that incarnation. If it `needs` any determinants, the
    /// rank holds it, and writes it there if it sees them become stable.
    Direct {
        to: IncarnationNumber,
        needs: u64,
        bytes: &'a [u8],
    },
    /// The path from this peer is not bringing the next fragment, which the channel has.
    Overdue(Rank),
    /// The rank takes no more from the path with this serial, and has had no fragment from `reach` on.
    PathClosed {
        serial: u32,
        reach: u64,
    },
    /// The rank cannot encrypt on this processor.
    TakesNoPaths,
    /// The rank's nth program has taken its part of the determinants to replay.
    Attached(u32),
    /// An encoded [`crate::determinant::Determinant`], with the round in which it was made.
    Determinant {
        round: u64,
        bytes: &'a [u8],
    },
    /// The rank stands still until its determinants are stable.
    AwaitsStability,
    /// The rank dropped these payloads, and the channel must keep them.
    Parked(Rank, Range<u64>),
    /// The rank has these payloads again.
    Unparked(Rank, Range<u64>),
    Fetch(Rank, Range<u64>),
    /// The text says how the replay differs from the log.
    Diverged(&'a [u8]),
    /// The same, from a rank that goes on.
    Strayed(&'a [u8]),
    /// An encoded [`crate::stall::Stall`].
    Stalled(&'a [u8]),
    /// An encoded [`crate::pmi::Request`].
    Request(&'a [u8]),
    RacingThreads,
}

impl Outbound<'_> {
    /// Whether the executor should be woken for a record that is no fragment.
    #[inline]
    pub fn is_urgent(&self) -> bool {
        matches!(
            self,
            Self::Fetch(..)
                | Self::Diverged(_)
                | Self::Overdue(_)
                | Self::PathClosed { .. }
                | Self::Request(_)
                | Self::RacingThreads
        )
    }
}
