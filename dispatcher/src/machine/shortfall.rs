//! How many more executors the waiting work could use, for `cmde allocate`.

use std::collections::BTreeSet;

use cmde_protocol::client::{Shape, Shortfall};
use cmde_protocol::{ComponentId, JobId, Role};

use super::Dispatcher;
use super::rooms::{Demand, Room};

/// Enough to fill any number of allocations that a scheduler gives.
const JOBS_SEATED: usize = 4_096;

impl Dispatcher {
    /// The ranks that running jobs lack, and then each job or task that could begin.
    fn waiting(&self) -> impl Iterator<Item = (JobId, Demand)> {
        let running = self
            .running
            .values()
            .filter(|id| self.jobs[id].record.step.is_none() && !self.jobs[id].is_ending());
        let lacking = running.map(|&id| {
            let (demand, seated) = (self.demand(id), self.jobs[&id].seats().len() as u32);
            (id, Demand { ranks: demand.ranks.saturating_sub(seated), ..demand })
        });
        let queued = self.jobs.iter().filter(|(_, job)| job.is_queued());
        let queued = queued
            .flat_map(|(&id, _)| std::iter::repeat_n((id, self.demand(id)), self.startable(id)));
        lacking.filter(|(_, demand)| demand.ranks > 0).chain(queued).take(JOBS_SEATED)
    }

    /// Seats what waits on the free slots, and then on executors that are not there yet.
    pub(super) fn shortfall(&self, shape: &Shape) -> Shortfall {
        let unborn = |number| ComponentId { role: Role::Executor, number: u32::MAX - number };
        let unborn = Vec::from_iter((0..shape.most.min(JOBS_SEATED as u32)).map(unborn));
        let (mut rooms, mut used) = (self.open_rooms(), BTreeSet::new());
        for lease in self.leases() {
            rooms.take(&lease.seats, lease.each);
            used.extend(lease.seats);
        }
        let room = Room::new(shape.slots, shape.memory_bytes.unwrap_or(u64::MAX));
        let (mut empty, mut too_large) = (self.present_rooms(), None);
        for rooms in [&mut rooms, &mut empty] {
            rooms.0.extend(unborn.iter().map(|&executor| (executor, room)));
        }
        for (id, mut demand) in self.waiting() {
            if self.jobs[&id].spec.resources.is_content_with(&shape.labels) {
                demand.executors.extend(&unborn);
                too_large = too_large.or((!empty.fits(&demand)).then_some(id));
            }
            // In this order, so that each new one is filled before the next.
            let seats = rooms
                .vacancies(&demand)
                .flat_map(|(executor, seats)| std::iter::repeat_n(executor, seats as usize));
            let seats = Vec::from_iter(seats.take(demand.ranks as usize));
            if seats.len() == demand.ranks as usize || self.jobs[&id].plan().is_some() {
                rooms.take(&seats, demand.each);
                used.extend(seats);
            }
        }
        let present = self.linked(Role::Executor).map(|member| member.id);
        Shortfall {
            too_large,
            executors: unborn.iter().filter(|executor| used.contains(executor)).count() as u32,
            idle: present.filter(|executor| !used.contains(executor)).collect(),
        }
    }
}
