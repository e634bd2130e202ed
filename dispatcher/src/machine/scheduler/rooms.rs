//! Cores and memory: what executors have, and what jobs ask of them.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use cmde_protocol::ComponentId;
use cmde_protocol::job::JobSpec;

/// More than any machine has, and little enough to add up.
const MOST_BYTES: u64 = 1 << 48;

/// Negative where an executor has come back with less than its ranks take.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Room {
    cores: i64,
    memory_bytes: i64,
}

impl Room {
    pub fn new(cores: u32, memory_bytes: u64) -> Self {
        Self { cores: cores.into(), memory_bytes: memory_bytes.min(MOST_BYTES) as i64 }
    }

    /// What each rank of the job takes.
    pub fn of_rank(spec: &JobSpec) -> Self {
        let memory_bytes = spec.resources.memory_bytes.unwrap_or(0) / u64::from(spec.ntasks());
        Self::new(spec.resources.cores_per_rank, memory_bytes)
    }

    fn placements(self, each: Room) -> u32 {
        let by_memory = self.memory_bytes.checked_div(each.memory_bytes).unwrap_or(i64::MAX);
        (self.cores / each.cores).min(by_memory).max(0) as u32
    }
}

#[derive(Clone, Debug)]
pub struct Demand {
    pub ranks: u32,
    pub each: Room,
    /// Those with the labels that it asks for.
    pub executors: Vec<ComponentId>,
    /// What is left of its time limit.
    pub time_ms: Option<u64>,
    /// If it needs devices: for how many ranks each executor has them.
    pub caps: Option<BTreeMap<ComponentId, u32>>,
}

#[derive(Clone, Debug, Default)]
pub struct Rooms(pub BTreeMap<ComponentId, Room>);

impl Rooms {
    /// Just enough for a rank on each of `placements`.
    pub fn of(placements: &[ComponentId], each: Room) -> Self {
        let mut rooms =
            Self(placements.iter().map(|&executor| (executor, Room::default())).collect());
        rooms.give_back(placements, each);
        rooms
    }

    pub fn take(&mut self, placements: &[ComponentId], each: Room) {
        self.give_back(placements, Room { cores: -each.cores, memory_bytes: -each.memory_bytes });
    }

    pub fn give_back(&mut self, placements: &[ComponentId], each: Room) {
        for executor in placements {
            self.0.entry(*executor).and_modify(|room| {
                room.cores += each.cores;
                room.memory_bytes += each.memory_bytes;
            });
        }
    }

    /// The executors that have room for any of its ranks, and for how many.
    pub fn vacancies<'a>(
        &'a self,
        demand: &'a Demand,
    ) -> impl Iterator<Item = (ComponentId, u32)> + 'a {
        let cap = |id: &ComponentId| {
            demand.caps.as_ref().map_or(u32::MAX, |caps| caps.get(id).copied().unwrap_or(0))
        };
        let placements = move |id: &ComponentId| {
            Some((*id, self.0.get(id)?.placements(demand.each).min(cap(id))))
        };
        demand.executors.iter().filter_map(placements).filter(|(_, placements)| *placements > 0)
    }

    /// Leaves no more room than the demand has devices for, so that it can be taken rank by rank.
    pub fn cap(&mut self, demand: &Demand) {
        for (executor, &cap) in demand.caps.iter().flatten() {
            self.0
                .entry(*executor)
                .and_modify(|room| room.cores = room.cores.min(i64::from(cap) * demand.each.cores));
        }
    }

    pub fn placements(&self, demand: &Demand) -> u32 {
        self.vacancies(demand).map(|(_, placements)| placements).sum()
    }

    pub fn fits(&self, demand: &Demand) -> bool {
        self.placements(demand) >= demand.ranks
    }

    /// An executor for as many of its ranks as fit. Ranks that share one share memory, so as few as can be.
    pub fn choose(&self, demand: &Demand) -> Vec<ComponentId> {
        let mut vacancies = Vec::from_iter(self.vacancies(demand));
        vacancies.sort_by_key(|&(_, placements)| Reverse(placements));
        let each_placement =
            |(executor, placements)| std::iter::repeat_n(executor, placements as usize);
        vacancies.into_iter().flat_map(each_placement).take(demand.ranks as usize).collect()
    }
}
