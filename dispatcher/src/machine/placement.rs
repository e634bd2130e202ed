//! Which rank goes where. Ranks that have lost their process come first, and then the queue in order.

use std::collections::BTreeMap;

use cmde_protocol::control::{Order, Plan, Start};
use cmde_protocol::status::{EventKind, JobState};
use cmde_protocol::{AttemptId, ComponentId, JobId, Life, Role};

use super::Dispatcher;
use crate::records::{Attempt, MemberRecord, RankRecord};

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
        let running: Vec<JobId> = self.running.values().copied().collect();
        for (_, executor) in running.iter().flat_map(|id| self.jobs[id].placed()) {
            take(&mut free, executor);
        }
        for id in running {
            self.place_ranks(id, &mut free);
        }
        let waiting = self.jobs.values().filter(|job| job.record.current.is_none());
        let mut is_blocked = false;
        for id in waiting.map(|job| job.record.id).collect::<Vec<_>>() {
            let obstacle = if is_blocked {
                Some("an earlier job is waiting".into())
            } else {
                self.obstacle(id, &free)
            };
            let Some(reason) = obstacle else {
                self.begin_attempt(id);
                self.place_ranks(id, &mut free);
                continue;
            };
            is_blocked = true;
            let now_ms = self.now_ms;
            let job = self.job(id);
            if job.record.reason.as_ref() != Some(&reason) {
                job.note(now_ms, EventKind::Waiting, format!("the job waits: {reason}"));
                job.edit().reason = Some(reason);
            }
        }
    }

    fn obstacle(&self, id: JobId, free: &FreeSlots) -> Option<String> {
        let ranks = self.jobs[&id].spec.ranks;
        let slots: u32 = self.up(Role::Executor).map(|member| member.slots).sum();
        if self.linked(Role::ChannelMemory).next().is_none() {
            Some("no channel memory has joined".into())
        } else if slots < ranks {
            Some(format!(
                "it needs {ranks} slots, and the cluster has {slots}; it starts when more executors join"
            ))
        } else {
            (free.values().sum::<u32>() < ranks).then(|| format!("it needs {ranks} free slots"))
        }
    }

    fn begin_attempt(&mut self, id: JobId) {
        self.cluster.last_attempt.0 += 1;
        self.cluster_is_dirty = true;
        let (attempt, now_ms) = (self.cluster.last_attempt, self.now_ms);
        let ring: Vec<_> = self.linked(Role::ChannelMemory).map(MemberRecord::server).collect();
        let has_store = self.up(Role::CheckpointServer).next().is_some();
        self.running.insert(attempt, id);
        let job = self.job(id);
        let plan = Plan {
            attempt,
            ranks: job.spec.ranks,
            ring,
            log_quota_bytes: job.spec.log_quota_bytes,
        };
        if job.record.started_ms.is_none() {
            job.record.faults_due_ms = job
                .spec
                .chaos
                .iter()
                .map(|fault| Some(now_ms.saturating_add(fault.at_ms)))
                .collect();
        }
        (job.opened_by, job.terminal) = Default::default();
        let record = job.edit();
        (record.state, record.reason) = (JobState::Running, None);
        record.started_ms.get_or_insert(now_ms);
        record.ranks = vec![RankRecord::default(); plan.ranks as usize];
        record.current =
            Some(Attempt { plan: plan.clone(), is_open: false, cursors: Vec::new(), ending: None });
        if plan.ring.len() == 1 {
            job.note(
                now_ms,
                EventKind::Warning,
                "there is only one channel memory, so each channel has one copy".into(),
            );
        }
        if !has_store {
            job.note(
                now_ms,
                EventKind::Warning,
                "there is no checkpoint server, so ranks take no images until one joins".into(),
            );
        }
        for server in &plan.ring {
            self.order(server.id, Order::Open(plan.clone()));
        }
    }

    /// Gives a new incarnation to each rank that needs one. Ranks that share an executor share
    /// memory, so they go where most of the job already is, and else where most of it would fit.
    fn place_ranks(&mut self, id: JobId, free: &mut FreeSlots) {
        let now_ms = self.now_ms;
        let job = self.job(id);
        let Some(attempt) = job.plan().map(|plan| plan.attempt).filter(|_| !job.is_ending()) else {
            return;
        };
        let mut hosted: BTreeMap<ComponentId, u32> = BTreeMap::new();
        job.placed()
            .into_iter()
            .for_each(|(_, executor)| *hosted.entry(executor).or_default() += 1);
        let mut started = Vec::new();
        for rank in (0..job.spec.ranks).map(cmde_protocol::Rank) {
            let record = &job.record.ranks[rank.index()];
            if record.finished || record.executor.is_some() {
                continue;
            }
            let best =
                free.iter().rev().max_by_key(|(executor, slots)| (hosted.get(executor), **slots));
            let Some((&executor, _)) = best else {
                if record.reason.as_deref() != Some(NO_SLOT) {
                    job.edit().ranks[rank.index()].reason = Some(NO_SLOT.into());
                    job.note(now_ms, EventKind::Waiting, format!("rank {rank} waits: {NO_SLOT}"))
                        .rank = Some(rank.0);
                }
                continue;
            };
            take(free, executor);
            *hosted.entry(executor).or_default() += 1;
            let record = &mut job.edit().ranks[rank.index()];
            record.incarnation.0 += 1;
            (record.executor, record.reason) = (Some(executor), Some("it is starting".into()));
            started.push((Life { attempt, rank, incarnation: record.incarnation }, executor));
        }
        self.start_ranks(id, started);
    }

    fn start_ranks(&mut self, id: JobId, lives: Vec<(Life, ComponentId)>) {
        let job = &self.jobs[&id];
        let Some(Attempt { plan, is_open: true, .. }) = &job.record.current else { return };
        let start = |life| Start {
            life,
            job: id,
            spec: job.spec.clone(),
            plan: plan.clone(),
            hard_clocks: job.record.hard_clocks,
        };
        for (start, executor) in
            lives.into_iter().map(|(life, executor)| (start(life), executor)).collect::<Vec<_>>()
        {
            self.order(executor, Order::Start(Box::new(start)));
        }
    }

    pub(super) fn handle_opened(&mut self, server: ComponentId, attempt: AttemptId) {
        let Some(&id) = self.running.get(&attempt) else { return };
        let job = self.job(id);
        job.opened_by.insert(server);
        let Some(current) = job
            .record
            .current
            .as_mut()
            .filter(|current| !current.is_open && current.ending.is_none())
        else {
            return;
        };
        if current.plan.ring.iter().all(|server| job.opened_by.contains(&server.id)) {
            (current.is_open, job.is_dirty) = (true, true);
            let placed = job.placed();
            self.subscribe_to_terminal(id);
            self.start_ranks(id, placed);
        }
    }
}
