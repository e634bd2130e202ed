//! How long ranks run between faults, from which executors work out how often to checkpoint.

use std::collections::VecDeque;

use cmde_protocol::control::Order;
use cmde_protocol::limits::PRESUMED_LIFE_MS;

/// The estimate rests on so many incidents, so that it follows a change in how often machines fail.
const INCIDENTS: usize = 8;
/// Ranks that die so close together have gone with one host, or one rack.
const INCIDENT_MS: u64 = 1_000;

struct Incident {
    at_ms: u64,
    deaths: u64,
    /// How long all ranks together had run since the incident before.
    rank_ms: u64,
}

/// Since this dispatcher started, over all jobs.
#[derive(Default)]
pub struct FaultRate {
    incidents: VecDeque<Incident>,
    /// Since the last incident.
    rank_ms: u64,
    counted_to_ms: Option<u64>,
    told_ms: Option<u64>,
}

impl FaultRate {
    pub fn order(&self) -> Order {
        Order::MeanLife { ms: self.told_ms.unwrap_or(PRESUMED_LIFE_MS) }
    }

    pub fn note_death(&mut self, at_ms: u64) {
        match self.incidents.back_mut() {
            Some(last) if at_ms < last.at_ms + INCIDENT_MS => last.deaths += 1,
            _ => {
                let rank_ms = std::mem::take(&mut self.rank_ms);
                self.incidents.push_back(Incident { at_ms, deaths: 1, rank_ms });
                self.incidents.drain(..self.incidents.len().saturating_sub(INCIDENTS));
            }
        }
    }

    /// One early fault is believed at once. If it was chance, the estimate soon grows again.
    pub fn mean_life_ms(&self) -> u64 {
        let sum = |part: fn(&Incident) -> u64| self.incidents.iter().map(part).sum::<u64>();
        let rank_ms = self.rank_ms + sum(|incident| incident.rank_ms);
        rank_ms.checked_div(sum(|incident| incident.deaths)).unwrap_or(rank_ms + PRESUMED_LIFE_MS)
    }

    /// Counts the time that `ranks` have run, and says whether the estimate has moved by a quarter.
    pub fn advance(&mut self, now_ms: u64, ranks: u64) -> bool {
        let since_ms = self.counted_to_ms.replace(now_ms).unwrap_or(now_ms);
        self.rank_ms += ranks * now_ms.saturating_sub(since_ms);
        let (ms, told_ms) = (self.mean_life_ms(), self.told_ms.unwrap_or(PRESUMED_LIFE_MS));
        let has_moved = ms.abs_diff(told_ms) > told_ms / 4;
        if has_moved {
            self.told_ms = Some(ms);
        }
        has_moved
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_estimate_follows_a_storm_and_the_calm_after_it() {
        let (mut rate, mut now_ms) = (FaultRate::default(), 0);
        let mut after = |ms: u64, deaths: u32| {
            now_ms += ms;
            rate.advance(now_ms, 4);
            (0..deaths).for_each(|_| rate.note_death(now_ms));
            rate.advance(now_ms, 4);
            rate.mean_life_ms()
        };
        assert_eq!(after(0, 0), PRESUMED_LIFE_MS);
        assert_eq!(after(1_000_000, 2), 2_000_000, "a host with two ranks");
        assert_eq!((0..INCIDENTS).map(|_| after(3_000, 1)).last(), Some(12_000));
        assert_eq!(after(976_000, 0), 500_000);
        assert_eq!(rate.order(), Order::MeanLife { ms: 500_000 });
    }
}
