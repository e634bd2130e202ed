//! How long ranks run between faults, from which executors work out how often to checkpoint.

use cmde_protocol::Role;
use cmde_protocol::control::Order;
use cmde_protocol::limits::PRESUMED_LIFE_MS;

use super::Dispatcher;

/// Since this dispatcher started, over all jobs.
#[derive(Default)]
pub(super) struct FaultRate {
    pub faults: u64,
    rank_ms: u64,
    counted_to_ms: Option<u64>,
    told_ms: Option<u64>,
}

impl FaultRate {
    pub fn order(&self) -> Order {
        Order::MeanLife { ms: self.told_ms.unwrap_or(PRESUMED_LIFE_MS) }
    }
}

impl Dispatcher {
    /// Executors are told when the estimate has moved by a quarter.
    pub(super) fn review_fault_rate(&mut self) {
        let ranks: u64 = self.running.values().map(|id| u64::from(self.jobs[id].spec.ranks)).sum();
        let rate = &mut self.fault_rate;
        let since_ms = rate.counted_to_ms.replace(self.now_ms).unwrap_or(self.now_ms);
        rate.rank_ms += ranks * self.now_ms.saturating_sub(since_ms);
        let (ms, told_ms) = (
            (rate.rank_ms + PRESUMED_LIFE_MS) / (rate.faults + 1),
            rate.told_ms.unwrap_or(PRESUMED_LIFE_MS),
        );
        if ms.abs_diff(told_ms) > told_ms / 4 {
            rate.told_ms = Some(ms);
            self.broadcast(Role::Executor, &self.fault_rate.order());
        }
    }
}
