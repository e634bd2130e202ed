//! Recovery groups: ranks that are imaged at one cut and go back together.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::savepoint::SavedRank;
use crate::{IncarnationNumber, Rank, SavepointId};

/// In order of rank, each with its present incarnation, or with the next if it has no executor.
pub type Members = Vec<(Rank, IncarnationNumber)>;

/// What an incarnation is told of its group when it starts.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Membership {
    pub members: Members,
    /// Set if the group has lost a member, and all of it goes back.
    pub rollback: Option<Rollback>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Rollback {
    /// With none, the rank goes back to an image of its own, from before it joined.
    pub cut: Option<Box<GroupCut>>,
    pub void: Void,
}

/// One rank's part of a cut.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct GroupCut {
    pub id: SavepointId,
    /// The group as it was then. Their messages to one another go back with them.
    pub ranks: Vec<Rank>,
    pub saved: SavedRank,
}

/// The fragments of a rank's determinants that no replay may use, since their causes were lost.
/// The last range ends where the stream did at the last rollback, even if it is empty.
pub type Void = Vec<Range<u64>>;

/// A record among a member's determinants. Those before fragment `closed` count, if each of these
/// members' streams has reached its end: they then have all their causes.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Closure {
    pub closed: u64,
    pub ends: Vec<(Rank, u64)>,
}

/// How a member's determinants end, once it has been fenced.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Tail {
    /// The fragments before this count for certain.
    pub closed: u64,
    /// Only the last closure can be incomplete, since a round begins when the one before has ended.
    pub last: Option<Closure>,
    pub end: u64,
}

impl Tail {
    /// `end_of` knows the members that go back. The rounds of any other were complete at its exit.
    pub fn void(&self, end_of: impl Fn(Rank) -> Option<u64>) -> Range<u64> {
        let is_reached = |&(rank, end): &(Rank, u64)| end_of(rank).is_none_or(|known| known >= end);
        let last = self.last.as_ref().filter(|last| last.ends.iter().all(is_reached));
        last.map_or(0, |last| last.closed).max(self.closed).min(self.end)..self.end
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_round_counts_only_if_every_member_has_its_part() {
        let last = Some(Closure { closed: 7, ends: vec![(Rank(0), 9), (Rank(1), 4)] });
        let tail = Tail { closed: 5, last, end: 11 };
        let with = |other| tail.void(|rank| if rank == Rank(0) { Some(11) } else { other });
        assert_eq!([Some(4), None, Some(3)].map(with), [7..11, 7..11, 5..11]);
    }
}
