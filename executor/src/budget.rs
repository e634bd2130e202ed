//! The memory and the disk that an executor's owner allows all its ranks together.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use cmde_protocol::Life;

/// For each rank: what it uses, and how much of that its job has reserved.
#[derive(Clone, Default)]
pub struct Budget(Arc<Mutex<BTreeMap<Life, [u64; 2]>>>);

impl Budget {
    fn uses(&self) -> MutexGuard<'_, BTreeMap<Life, [u64; 2]>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Whether all together are over `most_bytes`, and this rank is furthest beyond its reservation.
    pub fn is_overdrawn_by(
        &self,
        life: Life,
        [bytes, reserved_bytes]: [u64; 2],
        most_bytes: u64,
    ) -> bool {
        let mut uses = self.uses();
        uses.insert(life, [bytes, reserved_bytes]);
        let worst = uses
            .iter()
            .max_by_key(|(_, [bytes, reserved])| i128::from(*bytes) - i128::from(*reserved));
        uses.values().map(|[bytes, _]| bytes).sum::<u64>() > most_bytes
            && worst.is_some_and(|(worst, _)| *worst == life)
    }

    pub fn forget(&self, life: Life) {
        self.uses().remove(&life);
    }
}

#[cfg(test)]
mod tests {
    use cmde_protocol::{AttemptId, Incarnation, Rank};

    use super::*;

    #[test]
    fn a_rank_that_keeps_to_its_reservation_is_not_the_one_to_go() {
        let [large, greedy] = [0, 1].map(|rank| Life {
            attempt: AttemptId(1),
            rank: Rank(rank),
            incarnation: Incarnation(1),
        });
        let budget = Budget::default();
        assert!(!budget.is_overdrawn_by(large, [80, 90], 100));
        assert!(budget.is_overdrawn_by(greedy, [30, 0], 100));
        assert!(!budget.is_overdrawn_by(large, [85, 90], 100));
    }
}
