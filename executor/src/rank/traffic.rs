//! What logging a rank's messages costs it, by peer. The prices are those of the benchmark's machine.

use std::collections::BTreeMap;

use cmde_protocol::Rank;

use super::outgoing::Queued;

const MESSAGE_NS: u64 = 200;
/// The hash, the copies, and the images that trim the log.
const BYTE_NS: u64 = 3;
/// A wait for determinants to be stable.
const WAIT_NS: u64 = 60_000;
const MS: u64 = 1_000_000;

/// A rank joins its neighbours when their logging has cost so much more than 2% of its time.
pub const JOIN_AFTER_NS: u64 = 4 * MS;
const NEAR_PERCENT: u64 = 2;
/// No more counts at one look, so that a short burst is no heavy traffic.
const NEAR_BURST_NS: u64 = 2 * MS;
/// Users are told when logging between executors has cost so much more than 10%.
const TELL_AFTER_NS: u64 = 500 * MS;
const FAR_PERCENT: u64 = 10;

/// Where a peer is, to the rank that sends to it.
pub enum Distance {
    Member,
    Neighbour,
    Far,
}

/// Each level rises with the cost, and sinks by its share of the time.
#[derive(Default)]
pub struct Traffic {
    unsettled_ns: BTreeMap<Rank, u64>,
    settled_ms: Option<u64>,
    near_level_ns: u64,
    /// Since that level was last zero.
    by_neighbour_ns: BTreeMap<Rank, u64>,
    /// The neighbours that the rank should join.
    heavy: Vec<Rank>,
    far_level_ns: u64,
    has_told: bool,
}

impl Traffic {
    pub fn charge(&mut self, peer: Rank, Queued { run, needs, .. }: &Queued) {
        let wait_ns = if *needs > 0 { WAIT_NS } else { 0 };
        *self.unsettled_ns.entry(peer).or_default() +=
            run.messages * MESSAGE_NS + run.bytes.len() as u64 * BYTE_NS + wait_ns;
    }

    /// A rank that shares its core with `sharers` has that much less time. Returns true the first time
    /// that logging between executors is dear.
    pub fn settle(
        &mut self,
        now_ms: u64,
        sharers: u64,
        join_after_ns: u64,
        distance: impl Fn(Rank) -> Distance,
    ) -> bool {
        let elapsed_ns =
            now_ms.saturating_sub(self.settled_ms.replace(now_ms).unwrap_or(now_ms)) * MS;
        self.near_level_ns = self.near_level_ns.saturating_sub(elapsed_ns * NEAR_PERCENT / 100);
        self.far_level_ns = self.far_level_ns.saturating_sub(elapsed_ns * FAR_PERCENT / 100);
        if self.near_level_ns == 0 {
            self.by_neighbour_ns.clear();
        }
        let (mut near_ns, mut far_ns) = (0, 0);
        for (peer, ns) in std::mem::take(&mut self.unsettled_ns) {
            match distance(peer) {
                Distance::Member => {}
                Distance::Neighbour => {
                    near_ns += ns * sharers;
                    *self.by_neighbour_ns.entry(peer).or_default() += ns;
                }
                Distance::Far => far_ns += ns * sharers,
            }
        }
        self.near_level_ns += near_ns.min(NEAR_BURST_NS + elapsed_ns * NEAR_PERCENT / 100);
        self.far_level_ns += far_ns.min(elapsed_ns);
        if self.near_level_ns > join_after_ns {
            // Those with half of an even share, at least.
            let costs = std::mem::take(&mut self.by_neighbour_ns);
            let least_ns = costs.values().sum::<u64>() / (2 * costs.len().max(1) as u64);
            self.heavy =
                costs.into_iter().filter(|(_, ns)| *ns >= least_ns).map(|(peer, _)| peer).collect();
            self.near_level_ns = 0;
        }
        self.far_level_ns > TELL_AFTER_NS && !std::mem::replace(&mut self.has_told, true)
    }

    pub fn heavy(&self) -> &[Rank] {
        &self.heavy
    }

    /// If the traffic goes on, they are found again.
    pub fn forget_heavy(&mut self) {
        self.heavy.clear();
    }
}

#[cfg(test)]
mod tests {
    use cmde_protocol::fragment::Mark;

    use super::*;
    use crate::rank::outgoing::Way;

    /// The time at which a rank that sends so many bytes in each look wants to join, and with whom.
    fn join(bytes: impl Fn(u64) -> [usize; 2]) -> Option<(u64, Vec<Rank>)> {
        let mut traffic = Traffic::default();
        (0..400).map(|look| 25 * look).find_map(|now_ms| {
            for (peer, bytes) in (1..).map(Rank).zip(bytes(now_ms)) {
                let run = Mark::default().extend_with_record(&vec![0; bytes]);
                traffic.charge(peer, &Queued { run, way: Way::Channel, needs: 0 });
            }
            traffic.settle(now_ms, 1, JOIN_AFTER_NS, |_| Distance::Neighbour);
            (!traffic.heavy().is_empty()).then(|| (now_ms, traffic.heavy().to_vec()))
        })
    }

    #[test]
    fn heavy_traffic_joins_soon_and_neither_light_traffic_nor_a_burst_ever_does() {
        assert_eq!(join(|_| [1 << 20, 100]), Some((50, vec![Rank(1)])));
        assert_eq!(join(|_| [1 << 19, 1 << 19]), Some((50, vec![Rank(1), Rank(2)])));
        assert_eq!(join(|_| [70_000, 70_000]), None, "that is 1.7% of the time");
        assert_eq!(join(|now_ms| [if now_ms % 1_000 == 0 { 1 << 22 } else { 0 }, 0]), None);
    }
}
