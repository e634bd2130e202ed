//! Which rank goes where. Ranks that have lost their process come first, and then the queue in order.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use cmde_protocol::control::{Order, Start};
use cmde_protocol::cpu::Features;
use cmde_protocol::status::{EventKind, JobState};
use cmde_protocol::{ComponentId, Epoch, JobId, Life, Rank, Role};

use super::Dispatcher;
use crate::records::{Part, RankRecord};

const NO_SLOT: &str = "no executor has a free slot; it goes on when one joins";

/// Never holds a zero.
type FreeSlots = BTreeMap<ComponentId, u32>;

fn take(free: &mut FreeSlots, executor: ComponentId) {
    if let Some(left) = free.remove(&executor).filter(|&slots| slots > 1) {
        free.insert(executor, left - 1);
    }
}

impl Dispatcher {
    pub(super) fn place(&mut self) {
        let mut free: FreeSlots = self
            .linked(Role::Executor)
            .filter(|member| member.slots > 0)
            .map(|member| (member.id, member.slots))
            .collect();
        let running: Vec<JobId> = self.running_jobs();
        for (_, executor) in running.iter().flat_map(|id| self.jobs[id].placed()) {
            take(&mut free, executor);
        }
        for id in running {
            self.place_ranks(id, &mut free);
        }
        let waiting = self.jobs.values().filter(|job| job.record.state == JobState::Pending);
        let mut is_blocked = false;
        for id in waiting.map(|job| job.record.id).collect::<Vec<_>>() {
            let obstacle = self.missing_savepoint(id).or_else(|| {
                let reason = if is_blocked {
                    "an earlier job is waiting".into()
                } else {
                    self.obstacle(id, &free)?
                };
                is_blocked = true;
                Some(reason)
            });
            let Some(reason) = obstacle else {
                self.begin_attempt(id);
                self.place_ranks(id, &mut free);
                continue;
            };
            let now_ms = self.now_ms;
            let job = self.job(id);
            if job.record.reason.as_ref() != Some(&reason) {
                job.note(now_ms, EventKind::Waiting, format!("the job waits: {reason}"));
                job.edit().reason = Some(reason);
            }
        }
    }

    /// Hosts come back one by one, and a savepoint that is tried too soon would be given up.
    fn missing_savepoint(&mut self, id: JobId) -> Option<String> {
        let savepoint = self.jobs[&id].saves.kept.last()?;
        let is_there = savepoint.keys().all(|key| {
            self.images.holders(key).next().is_some() || self.images.damaged.contains(&key)
        });
        let has_store = self.up(Role::CheckpointServer).next().is_some();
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

    fn obstacle(&self, id: JobId, free: &FreeSlots) -> Option<String> {
        let job = &self.jobs[&id];
        let ranks =
            job.spec.ranks - job.record.ranks.iter().filter(|rank| rank.finished).count() as u32;
        let slots: u32 = self.up(Role::Executor).map(|member| member.slots).sum();
        if !self.linked(Role::ChannelMemory).any(|member| {
            !self.is_avoided(member.id) && self.is_vouched_for(&self.presence[&member.id])
        }) {
            Some("no channel memory has joined".into())
        } else if slots < ranks {
            Some(format!(
                "it needs {ranks} slots, and the cluster has {slots}; it starts when more executors join"
            ))
        } else {
            (free.values().sum::<u32>() < ranks).then(|| format!("it needs {ranks} free slots"))
        }
    }

    /// Gives a new incarnation to each rank that needs one. Ranks that share an executor share
    /// memory, so they go where most of the job already is, and else where most of it would fit.
    fn place_ranks(&mut self, id: JobId, free: &mut FreeSlots) {
        let now_ms = self.now_ms;
        let offers: BTreeMap<_, _> =
            self.linked(Role::Executor).map(|member| (member.id, member.cpu)).collect();
        let job = self.job(id);
        let Some(attempt) = job.plan().map(|plan| plan.attempt).filter(|_| !job.is_ending()) else {
            return;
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
            let able = free.iter().rev().filter(|(executor, _)| offers[executor].covers(needs));
            let Some((&executor, _)) =
                able.max_by_key(|(executor, slots)| (hosted.get(executor), **slots))
            else {
                let lacked = free
                    .keys()
                    .map(|executor| needs.without(offers[executor]))
                    .min_by_key(|lacked| lacked.count());
                let reason = lacked.map_or(NO_SLOT.into(), |lacked| {
                    format!("its image needs a processor with {}, which no executor with a free slot has; it goes on when one joins", lacked.names().join(", "))
                });
                if job.record.ranks[rank.index()].reason.as_ref() != Some(&reason) {
                    job.note(now_ms, EventKind::Waiting, format!("rank {rank} waits: {reason}"))
                        .rank = Some(rank.0);
                    job.edit().ranks[rank.index()].reason = Some(reason);
                }
                continue;
            };
            // A library that is loaded after a restore looks at the new processor.
            let needs = needs | (offers[&executor] & job.record.cpu);
            take(free, executor);
            *hosted.entry(executor).or_default() += 1;
            let record = &mut job.edit().ranks[rank.index()];
            (record.incarnation.0, record.needs) = (record.incarnation.0 + 1, needs);
            (record.sent, record.consumed) = Default::default();
            (record.executor, record.reason) = (Some(executor), Some("it is starting".into()));
            started.push((Life { attempt, rank, incarnation: record.incarnation }, executor));
        }
        self.start_ranks(id, started);
    }

    fn start_ranks(&mut self, id: JobId, lives: Vec<(Life, ComponentId)>) {
        if lives.is_empty() {
            return;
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
            let start = Start {
                life,
                job: id,
                spec: job.spec.clone(),
                hard_clocks: job.record.hard_clocks,
                saved,
                cpu: job.record.ranks[life.rank.index()].needs,
            };
            self.order(executor, Order::Start(Box::new(start)));
        }
    }
}
