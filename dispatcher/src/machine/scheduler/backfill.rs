//! EASY backfill. The first job that has to wait is promised the earliest time at which the running
//! jobs' limits make room for it, and later ones may start if that keeps the promise.

use std::collections::BTreeSet;

use cmde_protocol::ComponentId;

use super::rooms::{Demand, Room, Rooms};

/// What a job holds, and until when at the latest.
#[derive(Clone, Debug)]
pub struct Lease {
    pub placements: Vec<ComponentId>,
    pub each: Room,
    pub until_ms: Option<u64>,
}

struct Promise {
    demand: Demand,
    /// `None` if it needs the end of a job that has no limit.
    at_ms: Option<u64>,
    /// What is free by then.
    rooms: Rooms,
}

/// What a job waits for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Wait {
    /// It is first in line.
    Room,
    ItsTurn,
    Recovery,
}

pub struct Backfill {
    now_ms: u64,
    free: Rooms,
    leases: Vec<Lease>,
    /// One for each group of executors that jobs wait for, as partitions have a line each.
    promises: Vec<Promise>,
    /// Kept for ranks that have lost their process.
    pub withheld: BTreeSet<ComponentId>,
}

impl Promise {
    fn is_over_by(&self, until_ms: Option<u64>) -> bool {
        until_ms.is_some_and(|until_ms| self.at_ms.is_none_or(|at_ms| until_ms <= at_ms))
    }

    fn is_on(&self, executor: &ComponentId) -> bool {
        self.demand.executors.contains(executor)
    }

    fn allows(&self, lease: &Lease) -> bool {
        // Jobs with no limit end in any order, so nothing is known to be spare.
        let leaves_enough = || {
            let mut rooms = self.rooms.clone();
            rooms.take(&lease.placements, lease.each);
            self.at_ms.is_some() && rooms.fits(&self.demand)
        };
        self.is_over_by(lease.until_ms)
            || !lease.placements.iter().any(|executor| self.is_on(executor))
            || leaves_enough()
    }
}

impl Backfill {
    pub fn new(now_ms: u64, mut all: Rooms, leases: Vec<Lease>) -> Self {
        leases.iter().for_each(|lease| all.take(&lease.placements, lease.each));
        Self { now_ms, free: all, leases, promises: Vec::new(), withheld: BTreeSet::new() }
    }

    pub fn free(&self) -> &Rooms {
        &self.free
    }

    /// Jobs are to be offered in the queue's order. One that starts must then `occupy` its placements.
    pub fn admit(&mut self, demand: &Demand) -> Result<Lease, Wait> {
        let is_promised =
            |executor: &ComponentId| self.promises.iter().any(|promise| promise.is_on(executor));
        let fits = self.free.fits(demand);
        for avoids_promised in [false, true].into_iter().filter(|_| fits) {
            let mut demand = demand.clone();
            demand.executors.retain(|executor| {
                !(self.withheld.contains(executor) || (avoids_promised && is_promised(executor)))
            });
            let until_ms = demand.time_ms.map(|ms| self.now_ms + ms);
            let lease =
                Lease { placements: self.free.choose(&demand), each: demand.each, until_ms };
            if lease.placements.len() == demand.ranks as usize
                && self.promises.iter().all(|promise| promise.allows(&lease))
            {
                return Ok(lease);
            }
        }
        if demand.executors.iter().any(is_promised) {
            return Err(Wait::ItsTurn);
        }
        self.promise(demand);
        let is_withheld = demand.executors.iter().any(|executor| self.withheld.contains(executor));
        Err(if is_withheld { Wait::Recovery } else { Wait::Room })
    }

    fn promise(&mut self, demand: &Demand) {
        self.leases.sort_by_key(|lease| lease.until_ms.unwrap_or(u64::MAX));
        let (mut rooms, mut at_ms) = (self.free.clone(), Some(self.now_ms));
        for ending in self.leases.chunk_by(|one, next| one.until_ms == next.until_ms) {
            if rooms.fits(demand) {
                break;
            }
            ending.iter().for_each(|lease| rooms.give_back(&lease.placements, lease.each));
            at_ms = ending[0].until_ms;
        }
        self.promises.push(Promise { demand: demand.clone(), at_ms, rooms });
    }

    pub fn occupy(&mut self, lease: Lease) {
        self.free.take(&lease.placements, lease.each);
        for promise in self.promises.iter_mut().filter(|one| !one.is_over_by(lease.until_ms)) {
            promise.rooms.take(&lease.placements, lease.each);
        }
        self.leases.push(lease);
    }

    /// When each of `queue` starts, if every job runs to its limit and no other comes.
    pub fn forecast(mut self, queue: &[Demand]) -> Vec<Option<u64>> {
        let mut starts = vec![None; queue.len()];
        loop {
            for (demand, start) in queue.iter().zip(&mut starts) {
                if start.is_none()
                    && let Ok(lease) = self.admit(demand)
                {
                    *start = Some(self.now_ms);
                    self.occupy(lease);
                }
            }
            let next_ms = self.leases.iter().filter_map(|lease| lease.until_ms).min();
            let Some(next_ms) = next_ms.filter(|_| starts.contains(&None)) else { return starts };
            for ended in self.leases.extract_if(.., |lease| lease.until_ms == Some(next_ms)) {
                self.free.give_back(&ended.placements, ended.each);
            }
            (self.now_ms, self.promises) = (next_ms, Vec::new());
        }
    }
}
