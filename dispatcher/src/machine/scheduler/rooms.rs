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
    pub fn seat(spec: &JobSpec) -> Self {
        let memory_bytes = spec.resources.memory_bytes.unwrap_or(0) / u64::from(spec.seats());
        Self::new(spec.resources.cores_per_rank, memory_bytes)
    }

    fn seats(self, each: Room) -> u32 {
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
}

#[derive(Clone, Debug, Default)]
pub struct Rooms(pub BTreeMap<ComponentId, Room>);

impl Rooms {
    /// Just enough for a rank on each of `seats`.
    pub fn of(seats: &[ComponentId], each: Room) -> Self {
        let mut rooms = Self(seats.iter().map(|&executor| (executor, Room::default())).collect());
        rooms.give_back(seats, each);
        rooms
    }

    pub fn take(&mut self, seats: &[ComponentId], each: Room) {
        self.give_back(seats, Room { cores: -each.cores, memory_bytes: -each.memory_bytes });
    }

    pub fn give_back(&mut self, seats: &[ComponentId], each: Room) {
        for executor in seats {
            self.0.entry(*executor).and_modify(|room| {
                room.cores += each.cores;
                room.memory_bytes += each.memory_bytes;
            });
        }
    }

    /// The executors that have room for any of its ranks, and for how many.
    pub fn vacancies(&self, demand: &Demand) -> impl Iterator<Item = (ComponentId, u32)> {
        let seats = |id: &ComponentId| Some((*id, self.0.get(id)?.seats(demand.each)));
        demand.executors.iter().filter_map(seats).filter(|(_, seats)| *seats > 0)
    }

    pub fn seats(&self, demand: &Demand) -> u32 {
        self.vacancies(demand).map(|(_, seats)| seats).sum()
    }

    pub fn fits(&self, demand: &Demand) -> bool {
        self.seats(demand) >= demand.ranks
    }

    /// An executor for as many of its ranks as fit. Ranks that share one share memory, so as few as can be.
    pub fn choose(&self, demand: &Demand) -> Vec<ComponentId> {
        let mut vacancies = Vec::from_iter(self.vacancies(demand));
        vacancies.sort_by_key(|&(_, seats)| Reverse(seats));
        let each_seat = |(executor, seats)| std::iter::repeat_n(executor, seats as usize);
        vacancies.into_iter().flat_map(each_seat).take(demand.ranks as usize).collect()
    }
}
