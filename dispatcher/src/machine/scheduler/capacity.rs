//! The room that executors have, that jobs hold and ask for, and that is lacking.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::path::Path;

use cmde_protocol::access::Abilities;
use cmde_protocol::client::{Shape, Shortfall};
use cmde_protocol::cpu::Features;
use cmde_protocol::devices::{Device, Need};
use cmde_protocol::job::{JobSpec, Resources};
use cmde_protocol::limits::RANKS;
use cmde_protocol::{ComponentId, JobId, Role};

use super::{Backfill, Demand, Lease, Room, Rooms};
use crate::machine::{Job, Jobs, Membership};
use crate::records::MemberRecord;

/// Enough to fill any number of allocations that a scheduler gives.
const JOBS_PLACED: usize = 4_096;

pub fn rooms_of<'a>(executors: impl Iterator<Item = &'a MemberRecord>) -> Rooms {
    Rooms(executors.map(|one| (one.id, Room::new(one.slots, one.memory_bytes))).collect())
}

fn is_labelled(resources: &Resources, labels: &[String]) -> bool {
    resources.labels.iter().all(|any| any.iter().any(|label| labels.contains(label)))
}

/// What the executor would need for this job, and what the job's owner can do about that.
pub fn lacked_ability(executor: &MemberRecord, spec: &JobSpec) -> Option<&'static str> {
    let Abilities { has_apptainer, shared, .. } = &executor.abilities;
    let holds_directory = |top: &OsString| Path::new(&spec.directory).starts_with(top);
    if spec.container.is_some() && !has_apptainer {
        Some("has Apptainer and is unconfined")
    } else if spec.inputs.is_none()
        && shared.as_ref().is_some_and(|tops| !tops.iter().any(holds_directory))
    {
        Some("shares its directory, which `--files private` would not need")
    } else {
        None
    }
}

fn ranks_for(need: &Need, devices: &[&Device]) -> u32 {
    need.sets_among(devices).saturating_mul(need.ranks_to_a_set).min(RANKS)
}

/// How many ranks it needs room for.
fn unfinished(job: &Job) -> u32 {
    let own = if job.spec.conduct.overlaps { 0 } else { job.spec.ntasks() };
    let all = own.max(job.ranks_in_slots().count() as u32);
    all - job.ranks_in_slots().filter(|rank| rank.finished).count() as u32
}

#[derive(Clone, Copy)]
pub struct Capacity<'a> {
    jobs: &'a Jobs,
    members: &'a Membership,
    now_ms: u64,
}

impl<'a> Capacity<'a> {
    pub fn new(jobs: &'a Jobs, members: &'a Membership, now_ms: u64) -> Self {
        Self { jobs, members, now_ms }
    }

    pub fn backfill(&self) -> Backfill {
        Backfill::new(self.now_ms, self.open_rooms(), self.leases())
    }

    pub fn present_rooms(&self) -> Rooms {
        rooms_of(self.members.up(Role::Executor))
    }

    /// Of the executors that can be given new work.
    pub fn open_rooms(&self) -> Rooms {
        rooms_of(self.members.linked(Role::Executor))
    }

    pub fn demand(&self, id: JobId) -> Demand {
        let spec = &self.jobs[&id].spec;
        let is_fit = |member: &&MemberRecord| {
            is_labelled(&spec.resources, &member.labels) && lacked_ability(member, spec).is_none()
        };
        Demand {
            ranks: unfinished(&self.jobs[&id]),
            each: Room::of_rank(spec),
            executors: self.members.up(Role::Executor).filter(is_fit).map(|one| one.id).collect(),
            time_ms: self.jobs[&id].time_left_ms(self.now_ms),
            caps: spec.resources.devices.as_ref().filter(|_| spec.step_of.is_none()).map(|need| {
                let cap = |one: &MemberRecord| {
                    (one.id, ranks_for(need, &Vec::from_iter(&one.abilities.devices)))
                };
                self.members.up(Role::Executor).map(cap).collect()
            }),
        }
    }

    /// Each executor's devices that no other job holds.
    pub fn devices_for(&self, id: JobId) -> BTreeMap<ComponentId, Vec<&'a Device>> {
        let all = self
            .members
            .up(Role::Executor)
            .map(|one| (one.id, Vec::from_iter(&one.abilities.devices)));
        let mut free = BTreeMap::from_iter(all);
        for job in self.jobs.begun().filter(|job| !job.record.devices.is_empty() && job.id() != id)
        {
            for executor in BTreeSet::from_iter(job.placements()) {
                free.entry(executor).and_modify(|free| {
                    free.retain(|device| job.devices_on(executor).all(|held| held != *device))
                });
            }
        }
        free
    }

    /// The demand, with caps for the devices that it could have now beside those that it has.
    pub fn with_free_devices(&self, id: JobId, mut demand: Demand) -> Demand {
        let job = &self.jobs[&id];
        if let Some((caps, need)) = demand.caps.as_mut().zip(job.spec.resources.devices.as_ref()) {
            *caps = self
                .devices_for(id)
                .into_iter()
                .map(|(executor, free)| (executor, ranks_for(need, &free)))
                .collect();
            job.placements().into_iter().for_each(|executor| {
                _ = caps.entry(executor).and_modify(|cap| *cap = cap.saturating_sub(1))
            });
        }
        demand
    }

    pub fn lease(&self, id: JobId) -> Lease {
        let job = &self.jobs[&id];
        let until_ms = self.jobs[&id].time_left_ms(self.now_ms).map(|ms| self.now_ms + ms);
        Lease { placements: job.placements(), each: Room::of_rank(&job.spec), until_ms }
    }

    /// A step takes no room but its script's, for as long as that holds it.
    fn leases(&self) -> Vec<Lease> {
        let holds_as_script = |job: &Job| !job.record.script_placements().is_empty();
        let holds_room = |job: &&Job| match job.record.step() {
            Some(step) => !self.jobs.get(&step.script).is_some_and(holds_as_script),
            None => job.record.current().is_some() || holds_as_script(job),
        };
        self.jobs.begun().filter(holds_room).map(|job| self.lease(job.record.id)).collect()
    }

    /// Why the executors that are `present` could not hold the job even if they were empty. Such
    /// a job holds up no other.
    pub fn misfit(&self, id: JobId, demand: &Demand, present: &Rooms) -> Option<String> {
        let (resources, ranks) = (&self.jobs[&id].spec.resources, demand.ranks);
        if present.fits(demand) {
            return None;
        }
        let (placements, cores) = (present.placements(demand), resources.cores_per_rank);
        let labels = Vec::from_iter(resources.labels.iter().map(|any| any.join(" or ")));
        let place = match labels.is_empty() {
            true => "the cluster".into(),
            false => format!("the partition {}", labels.join(" and ")),
        };
        let mut labelled =
            self.members.up(Role::Executor).filter(|one| is_labelled(resources, &one.labels));
        let unable = labelled.find_map(|one| lacked_ability(one, &self.jobs[&id].spec));
        let lack = if let Some(lack) = unable {
            format!(
                "{place} has room for {placements} of its {ranks} ranks on an executor that {lack}"
            )
        } else if !labels.is_empty() && demand.executors.is_empty() {
            format!("no executor is labelled {}", labels.join(" and "))
        } else if let Some(need) = &resources.devices {
            let sets = need.sets_for(ranks);
            format!(
                "it needs {need} with {} slots, {sets} times, and {place} has room for {}",
                cores * need.ranks_to_a_set,
                placements / need.ranks_to_a_set.max(1)
            )
        } else if let Some(bytes) = resources.memory_bytes {
            let mib = (bytes / u64::from(ranks.max(1))) >> 20;
            format!(
                "it has {ranks} ranks of {cores} slots and {mib} MiB each, and {place} can hold {placements}"
            )
        } else if cores == 1 {
            format!("it needs {ranks} slots, and {place} has {placements}")
        } else {
            format!("it has {ranks} ranks of {cores} slots each, and {place} can hold {placements}")
        };
        Some(format!("{lack}; it starts when more executors join"))
    }

    /// The running jobs that have lost some of their room, in the order in which they get it, with what they lack.
    fn lacking(&self) -> impl Iterator<Item = (JobId, Demand)> {
        let running = self.jobs.running().filter(|job| job.seeks_its_own_room());
        running.filter_map(|job| {
            let ranks = unfinished(job).saturating_sub(job.placements().len() as u32);
            (ranks > 0).then(|| (job.id(), Demand { ranks, ..self.demand(job.id()) }))
        })
    }

    /// Jobs that each hold a part of their room can keep one another waiting for ever. Returns those that have
    /// to give theirs up, so that an earlier one becomes whole.
    pub fn in_the_way(&self) -> Vec<JobId> {
        let mut lacking = Vec::from_iter(self.lacking());
        if lacking.len() < 2 {
            return Vec::new();
        }
        // Whole jobs end by themselves, so their room counts as free.
        let (mut rooms, mut first_to_fit) = (self.open_rooms(), None);
        for (place, (id, demand)) in lacking.iter_mut().enumerate() {
            let needs =
                self.and_steps(*id).flat_map(|job| &job.record.ranks).map(|rank| rank.needs);
            let needs = needs.fold(Features::default(), |all, needs| all | needs);
            demand
                .executors
                .retain(|&one| self.members.get(one).is_some_and(|one| one.cpu.covers(needs)));
            self.held_by(*id).for_each(|lease| rooms.take(&lease.placements, lease.each));
            first_to_fit = first_to_fit.or(rooms.fits(demand).then_some(place));
        }
        let is_deadlock = !lacking.iter().any(|(_, demand)| rooms.fits(demand));
        let Some(first) = first_to_fit.filter(|_| is_deadlock) else { return Vec::new() };
        let wanted = &lacking[first].1.executors;
        let competes =
            |id: &JobId| self.demand(*id).executors.iter().any(|one| wanted.contains(one));
        lacking[first + 1..].iter().map(|(id, _)| *id).filter(competes).collect()
    }

    fn and_steps(&self, id: JobId) -> impl Iterator<Item = &Job> {
        let is_a_step = move |job: &&Job| job.record.step().is_some_and(|step| step.script == id);
        self.jobs.running().filter(is_a_step).chain([&self.jobs[&id]])
    }

    /// A script that has given up its room may have steps there yet.
    fn held_by(&self, id: JobId) -> impl Iterator<Item = Lease> {
        let has_room = !self.jobs[&id].placements().is_empty();
        let holders = self.and_steps(id).filter(move |job| (job.id() == id) == has_room);
        holders.map(|job| self.lease(job.id()))
    }

    /// The ranks that running jobs lack, and then each job or task that could begin.
    fn waiting(&self) -> impl Iterator<Item = (JobId, Demand)> {
        let queued = self.jobs.open().filter(|job| job.is_queued()).map(Job::id);
        let queued = queued
            .flat_map(|id| std::iter::repeat_n((id, self.demand(id)), self.jobs.startable(id)));
        self.lacking().chain(queued).take(JOBS_PLACED)
    }

    /// How many more executors the waiting work could use, for `cmde allocate`. It is placed on the free
    /// slots, and then on executors that are not there yet.
    pub fn shortfall(&self, shape: &Shape) -> Shortfall {
        let unborn = |number| ComponentId { role: Role::Executor, number: u32::MAX - number };
        let unborn = Vec::from_iter((0..shape.most.min(JOBS_PLACED as u32)).map(unborn));
        let (mut rooms, mut used) = (self.open_rooms(), BTreeSet::new());
        for lease in self.leases() {
            rooms.take(&lease.placements, lease.each);
            used.extend(lease.placements);
        }
        let room = Room::new(shape.slots, shape.memory_bytes.unwrap_or(u64::MAX));
        let (mut empty, mut too_large) = (self.present_rooms(), None);
        for rooms in [&mut rooms, &mut empty] {
            rooms.0.extend(unborn.iter().map(|&executor| (executor, room)));
        }
        for (id, mut demand) in self.waiting() {
            if is_labelled(&self.jobs[&id].spec.resources, &shape.labels) {
                demand.executors.extend(&unborn);
                if let Some((caps, need)) =
                    demand.caps.as_mut().zip(self.jobs[&id].spec.resources.devices.as_ref())
                {
                    caps.extend(
                        unborn
                            .iter()
                            .map(|&one| (one, ranks_for(need, &Vec::from_iter(&shape.devices)))),
                    );
                }
                too_large = too_large.or((!empty.fits(&demand)).then_some(id));
            }
            // In this order, so that each new one is filled before the next.
            let placements = rooms.vacancies(&demand).flat_map(|(executor, placements)| {
                std::iter::repeat_n(executor, placements as usize)
            });
            let placements = Vec::from_iter(placements.take(demand.ranks as usize));
            if placements.len() == demand.ranks as usize || self.jobs[&id].plan().is_some() {
                rooms.take(&placements, demand.each);
                used.extend(placements);
            }
        }
        let present = self.members.linked(Role::Executor).map(|member| member.id);
        Shortfall {
            too_large,
            executors: unborn.iter().filter(|executor| used.contains(executor)).count() as u32,
            idle: present.filter(|executor| !used.contains(executor)).collect(),
        }
    }
}
