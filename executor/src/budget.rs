//! The memory and the disk that an executor's owner allows all its ranks together.

use std::sync::Arc;

use cmde_protocol::Incarnation;
use dashmap::DashMap;

/// For each rank: what it uses, and how much of that its job has reserved.
#[derive(Clone, Default)]
pub struct Budget(Arc<DashMap<Incarnation, [u64; 2]>>);

impl Budget {
    /// Whether all together are over `most_bytes`, and this rank is furthest beyond its reservation.
    pub fn is_overdrawn_by(
        &self,
        incarnation: Incarnation,
        [bytes, reserved_bytes]: [u64; 2],
        most_bytes: u64,
    ) -> bool {
        self.0.insert(incarnation, [bytes, reserved_bytes]);
        let uses = Vec::from_iter(self.0.iter().map(|entry| (*entry.key(), *entry.value())));
        // Of ranks that are as far beyond, the last is chosen, so that all threads agree.
        let excess = |(incarnation, [bytes, reserved]): &(Incarnation, [u64; 2])| {
            (i128::from(*bytes) - i128::from(*reserved), *incarnation)
        };
        uses.iter().map(|(_, [bytes, _])| bytes).sum::<u64>() > most_bytes
            && uses.iter().map(excess).max().is_some_and(|(_, worst)| worst == incarnation)
    }

    pub fn forget(&self, incarnation: Incarnation) {
        self.0.remove(&incarnation);
    }
}

#[cfg(test)]
mod tests {
    use cmde_protocol::{AttemptId, IncarnationNumber, Rank};

    use super::*;

    #[test]
    fn a_rank_that_keeps_to_its_reservation_is_not_the_one_to_go() {
        let [large, greedy] = [0, 1].map(|rank| Incarnation {
            attempt: AttemptId(1),
            rank: Rank(rank),
            number: IncarnationNumber(1),
        });
        let budget = Budget::default();
        assert!(!budget.is_overdrawn_by(large, [80, 90], 100));
        assert!(budget.is_overdrawn_by(greedy, [30, 0], 100));
        assert!(!budget.is_overdrawn_by(large, [85, 90], 100));
    }
}
