//! Which rank goes where. Ranks that have lost their process come first, and then the queue in order.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use cmde_protocol::control::{Order, Start};
use cmde_protocol::cpu::Features;
use cmde_protocol::status::EventKind;
use cmde_protocol::timeline::{Turn, What};
use cmde_protocol::{ComponentId, Epoch, JobId, Life, Rank, Role};

use super::backfill::{Backfill, Lease};
use super::rooms::{Demand, Room, Rooms};
use super::{Dispatcher, Job};
use crate::records::{MemberRecord, Part, RankRecord};

/// The seats that were taken, and what those that are still lacking need of a processor.
type Placed = (Vec<ComponentId>, Vec<Features>);

fn rooms_of<'a>(executors: impl Iterator<Item = &'a MemberRecord>) -> Rooms {
    Rooms(executors.map(|one| (one.id, Room::new(one.slots, one.memory_bytes))).collect())
}

impl Job {
    pub(super) fn seats(&self) -> Vec<ComponentId> {
        match self.spec.script() {
            Some(_) => self.record.seats.clone(),
            None => self.record.ranks.iter().filter_map(|rank| rank.executor).collect(),
        }
    }
}

impl Dispatcher {
    pub(super) fn present_rooms(&self) -> Rooms {
        rooms_of(self.up(Role::Executor))
    }

    /// Of the executors that can be given new work.
    pub(super) fn open_rooms(&self) -> Rooms {
        rooms_of(self.linked(Role::Executor))
    }

    pub(super) fn demand(&self, id: JobId) -> Demand {
        let Job { spec, record, .. } = &self.jobs[&id];
        let is_fit = |member: &&MemberRecord| {
            spec.resources.is_content_with(&member.labels) && member.abilities.lack(spec).is_none()
        };
        Demand {
            ranks: spec.seats() - record.ranks.iter().filter(|rank| rank.finished).count() as u32,
            each: Room::seat(spec),
            executors: self.up(Role::Executor).filter(is_fit).map(|one| one.id).collect(),
            time_ms: self.time_left_ms(id),
        }
    }

    fn lease(&self, id: JobId) -> Lease {
        let job = &self.jobs[&id];
        let until_ms = self.time_left_ms(id).map(|ms| self.now_ms + ms);
        Lease { seats: job.seats(), each: Room::seat(&job.spec), until_ms }
    }

    /// A step takes no room but its script's, for as long as that holds it.
    pub(super) fn leases(&self) -> Vec<Lease> {
        let holds_room = |job: &&Job| match job.record.step {
            Some(step) => {
                self.jobs.get(&step.script).is_none_or(|script| script.record.seats.is_empty())
            }
            None => job.record.current.is_some() || !job.record.seats.is_empty(),
        };
        self.jobs.values().filter(holds_room).map(|job| self.lease(job.record.id)).collect()
    }

    pub(super) fn place(&mut self) {
        let mut backfill = Backfill::new(self.now_ms, self.open_rooms(), self.leases());
        for id in self.running_jobs() {
            if self.jobs.get(&id).is_some_and(|job| job.record.step.is_none() && !job.is_ending()) {
                let rooms = backfill.free().clone();
                self.seat(id, rooms, &mut backfill);
            }
        }
        self.start_queued(backfill);
    }

    /// `lease` is `None` for a script that has kept its seats.
    pub(super) fn start(&mut self, id: JobId, lease: Option<Lease>, backfill: &mut Backfill) {
        // The images of one that has run may need other processors than the lease has.
        let lease = lease.filter(|_| self.jobs[&id].record.started_ms.is_none());
        let rooms =
            lease.map_or(backfill.free().clone(), |lease| Rooms::of(&lease.seats, lease.each));
        self.begin_attempt(id);
        self.seat(id, rooms, backfill);
    }

    /// Gives a running job what it lacks, from `rooms`. Where that is not enough, no new job gets any.
    fn seat(&mut self, id: JobId, mut rooms: Rooms, backfill: &mut Backfill) {
        let job = &self.jobs[&id];
        let is_whole = job.record.ranks.iter().all(|rank| rank.finished || rank.executor.is_some());
        if is_whole && job.spec.script().is_none() {
            return;
        }
        let (demand, until_ms) = (self.demand(id), self.lease(id).until_ms);
        let (seats, lacking) = match job.spec.script() {
            None => self.place_ranks(id, &demand, &mut rooms),
            Some(_) => self.seat_script(id, &demand, &rooms),
        };
        backfill.occupy(Lease { seats, each: demand.each, until_ms });
        for needs in lacking {
            let all = rooms_of(self.linked(Role::Executor).filter(|one| one.cpu.covers(needs)));
            backfill.withheld.extend(all.vacancies(&demand).map(|(executor, _)| executor));
        }
    }

    /// Replaces the seats that a script has lost, and places it and its steps on them.
    fn seat_script(&mut self, id: JobId, demand: &Demand, rooms: &Rooms) -> Placed {
        let staying = self.up(Role::Executor).filter(|member| member.drain_until_ms.is_none());
        let staying = BTreeSet::from_iter(staying.map(|member| member.id));
        let mut seats = self.jobs[&id].record.seats.clone();
        seats.retain(|executor| staying.contains(executor));
        let ranks = demand.ranks.saturating_sub(seats.len() as u32);
        let fresh = rooms.choose(&Demand { ranks, ..demand.clone() });
        seats.extend(&fresh);
        if seats != self.jobs[&id].record.seats {
            self.job(id).edit().seats = seats.clone();
        }
        let (mut own, open) = (Rooms::of(&seats, demand.each), self.open_rooms());
        own.0.retain(|executor, _| open.0.contains_key(executor));
        // The script itself mostly waits, so it leaves all of the room to its steps.
        self.place_ranks(id, demand, &mut own.clone());
        self.place_steps(id, own);
        let is_short = fresh.len() < ranks as usize;
        (fresh, is_short.then(Features::default).into_iter().collect())
    }

    /// Hosts come back one by one, and a savepoint that is tried too soon would be given up.
    pub(super) fn missing_savepoint(&mut self, id: JobId) -> Option<String> {
        let savepoint = self.jobs[&id].saves.kept.last()?;
        let is_there = savepoint.keys().all(|key| {
            self.images.holders(key).next().is_some() || self.images.damaged.contains(&key)
        });
        let has_store = self.up(Role::CheckpointServer).next().is_some();
        let have_all_spoken = self.missed.keys().all(|id| id.role != Role::CheckpointServer)
            && self
                .up(Role::CheckpointServer)
                .all(|one| self.presence.get(&one.id).is_some_and(|its| its.has_settled));
        let is_there = is_there || (self.jobs[&id].is_from_backup && have_all_spoken);
        let (now_ms, grace_ms) = (self.now_ms, self.grace_ms());
        let until_ms = &mut self.job(id).awaits_savepoint_until_ms;
        let is_there = is_there && has_store;
        if is_there || !has_store {
            *until_ms = None;
        }
        let waits =
            !is_there && (!has_store || *until_ms.get_or_insert(now_ms + grace_ms) > now_ms);
        waits.then(|| "no checkpoint server that is up has all of its savepoint".into())
    }

    /// Gives a new incarnation to each rank that needs one. Ranks that share an executor share
    /// memory, so they go where most of the job already is, and else where most of it would fit.
    pub(super) fn place_ranks(&mut self, id: JobId, demand: &Demand, free: &mut Rooms) -> Placed {
        let (now_ms, mut lacking) = (self.now_ms, Vec::new());
        let offers: BTreeMap<_, _> =
            self.linked(Role::Executor).map(|member| (member.id, member.cpu)).collect();
        let ability =
            self.up(Role::Executor).find_map(|one| one.abilities.lack(&self.jobs[&id].spec));
        let no_slot = || match ability {
            None => "no executor has a free slot; it goes on when one joins".into(),
            Some(ability) => {
                format!("no executor with a free slot {ability}; it goes on when one joins")
            }
        };
        let job = self.job(id);
        let Some(attempt) = job.plan().map(|plan| plan.attempt).filter(|_| !job.is_ending()) else {
            return Placed::default();
        };
        let mut hosted: BTreeMap<ComponentId, u32> = BTreeMap::new();
        job.placed()
            .into_iter()
            .for_each(|(_, executor)| *hosted.entry(executor).or_default() += 1);
        let mut started = Vec::new();
        let is_from_savepoint =
            job.record.current.as_ref().is_some_and(|attempt| attempt.origin.is_some());
        let needs = |record: &RankRecord| {
            if is_from_savepoint || !record.images.is_empty() {
                record.needs
            } else {
                Features::default()
            }
        };
        let unplaced = (0..)
            .map(Rank)
            .zip(&job.record.ranks)
            .filter(|(_, record)| !record.finished && record.executor.is_none());
        let mut unplaced: Vec<_> = unplaced.map(|(rank, record)| (rank, needs(record))).collect();
        // Those with the least choice choose first.
        unplaced.sort_by_key(|(_, needs)| Reverse(needs.count()));
        for (rank, needs) in unplaced {
            let able =
                free.vacancies(demand).filter(|(executor, _)| offers[executor].covers(needs));
            let Some((executor, _)) = able
                .max_by_key(|&(executor, seats)| (hosted.get(&executor), seats, Reverse(executor)))
            else {
                lacking.push(needs);
                let lacked = free
                    .vacancies(demand)
                    .map(|(executor, _)| needs.without(offers[&executor]))
                    .min_by_key(|lacked| lacked.count());
                let reason = lacked.map_or_else(no_slot, |lacked| {
                    format!("its image needs a processor with {}, which no executor with a free slot has; it goes on when one joins", lacked.names().join(", "))
                });
                if job.record.ranks[rank.index()].reason.as_ref() != Some(&reason) {
                    job.note_of_rank(
                        now_ms,
                        rank,
                        EventKind::Waiting,
                        format!("rank {rank} waits: {reason}"),
                    );
                    job.edit().ranks[rank.index()].reason = Some(reason);
                }
                continue;
            };
            // A library that is loaded after a restore looks at the new processor.
            let needs = needs | (offers[&executor] & job.record.cpu);
            free.take(&[executor], demand.each);
            *hosted.entry(executor).or_default() += 1;
            let record = &mut job.edit().ranks[rank.index()];
            (record.incarnation.0, record.needs) = (record.incarnation.0 + 1, needs);
            (record.sent, record.consumed) = Default::default();
            (record.executor, record.reason) = (Some(executor), Some("it is starting".into()));
            started.push((Life { attempt, rank, incarnation: record.incarnation }, executor));
            if record.incarnation.0 > 1 || is_from_savepoint {
                job.mark(now_ms, What::Rank(rank, Turn::Placed));
            }
        }
        let seats = started.iter().map(|(_, executor)| *executor).collect();
        self.start_ranks(id, started);
        lacking.dedup();
        (seats, lacking)
    }

    fn start_ranks(&mut self, id: JobId, lives: Vec<(Life, ComponentId)>) {
        if lives.is_empty() {
            return;
        }
        if let Some(attempt) = &mut self.job(id).edit().current {
            attempt.executors.extend(lives.iter().map(|(_, executor)| executor));
        }
        // Channels are laid out when it is known where their ranks are.
        if self.jobs[&id].plan().is_some_and(|plan| plan.epoch < Epoch::FIRST) {
            self.arrange(id);
        } else {
            let executors: BTreeSet<_> = lives.iter().map(|(_, executor)| *executor).collect();
            let Some(order) = self.jobs[&id].plan().cloned().map(Order::Plan) else { return };
            executors.into_iter().for_each(|executor| self.order(executor, order.clone()));
            self.arrange_soon();
        }
        for (life, executor) in lives {
            let job = &self.jobs[&id];
            let origin = job.record.current.as_ref().and_then(|attempt| attempt.origin);
            let savepoint = job.saves.kept.iter().find(|savepoint| Some(savepoint.id) == origin);
            let saved = match savepoint.and_then(|savepoint| savepoint.parts.get(&life.rank)) {
                Some(Part::Running(saved)) => Some((**saved).clone()),
                _ => None,
            };
            let mut spec = job.spec.clone();
            if job.record.goes_back_whole {
                // Only its savepoints are ever restored, so it takes other images just to trim logs.
                spec.checkpoint_every_ms = Some(u64::MAX);
            }
            let start = Start {
                life,
                job: id,
                spec,
                hard_clocks: job.record.hard_clocks,
                saved,
                cpu: job.record.ranks[life.rank.index()].needs,
                has_changed_files: job.record.file_changers.contains(&life.rank),
            };
            self.order(executor, Order::Start(Box::new(start)));
        }
        self.arm(id);
    }
}
