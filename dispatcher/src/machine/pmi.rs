//! What ranks ask of the dispatcher: more ranks, and memory in common. A rank repeats its request until it has
//! the reply, and a replay may make it again. So each has its effect once, and is stored before it is answered.

use std::collections::BTreeSet;

use cmde_protocol::control::Order;
use cmde_protocol::job::{Application, Recovery};
use cmde_protocol::limits::{RANKS, RANKS_BEYOND_SLOTS};
use cmde_protocol::pmi::{Call, Refusal, Reply, Request};
use cmde_protocol::setback::Setback;
use cmde_protocol::{ComponentId, Incarnation, JobId, Rank};

use super::Dispatcher;

impl Dispatcher {
    /// A savepoint that is under way has its ranks and their groups fixed, so requests wait for its end.
    pub(super) fn serve_requests(&mut self, id: JobId) {
        let job = self.job(id);
        if job.saves.is_under_way() || job.is_stopping() {
            return;
        }
        for (asker, request) in std::mem::take(&mut job.requests) {
            let Some((_, executor)) = self.jobs.current(asker) else { continue };
            let Request { serial, ref call } = request;
            let reply = match call {
                Call::Spawn(_) if self.jobs[&id].saves.holds_spawns(self.timers.now_ms()) => None,
                Call::Spawn(applications) => self.spawn(id, asker, serial, applications),
                Call::Node => self.bind_neighbours(id, asker, executor),
                Call::Share(ranks) => self.share(id, asker, ranks),
            };
            match reply {
                Some(reply) => self.order(executor, Order::Reply(asker, serial, reply)),
                None => _ = self.job(id).requests.insert(asker, request),
            }
        }
    }

    /// The new ranks wait for room as those do that have lost their process.
    fn spawn(
        &mut self,
        id: JobId,
        parent: Incarnation,
        serial: u32,
        applications: &[Application],
    ) -> Option<Reply> {
        let (job, key) = (&self.jobs[&id], (parent.rank, serial));
        if let Some(known) =
            job.record.spawns.iter().find(|spawn| (spawn.parent, spawn.serial) == key)
        {
            if known.applications == applications {
                return Some(Ok(known.ranks.start));
            }
            let how =
                format!("rank {} spawns other programs than it had spawned before", parent.rank);
            self.handle_divergence(parent.attempt, &how);
            return None;
        }
        let count =
            Application::ranks_of(applications).filter(|&count| count > 0).unwrap_or(u32::MAX);
        let (first, spawned) = job.record.ranks.split_at(job.spec.ranks as usize);
        let [first, spawned] =
            [first, spawned].map(|ranks| ranks.iter().filter(|rank| !rank.finished).count() as u32);
        let script = job.record.step().filter(|_| !job.spec.oversubscribes);
        let room_in_script =
            script.map(|step| self.room_for_a_step(step.script, job.spec.resources.cores_per_rank));
        Some(if job.record.is_script() {
            Err(Refusal::IsAScript)
        } else if count > RANKS - job.ranks()
            || (job.spec.oversubscribes && spawned + count > RANKS_BEYOND_SLOTS)
        {
            Err(Refusal::TooManyRanks)
        } else if room_in_script.is_some_and(|room| first + count > room) {
            Err(Refusal::NoRoomInScript)
        } else {
            let now_ms = self.now_ms();
            let first = self.job(id).add_world(key, applications, count, now_ms);
            self.arrange_channels(id);
            self.scheduler.wake();
            Ok(first)
        })
    }

    /// Under the other settings any rank may move by itself, so each is told that it has no neighbours.
    fn bind_neighbours(
        &mut self,
        id: JobId,
        asker: Incarnation,
        executor: ComponentId,
    ) -> Option<Reply> {
        let job = self.job(id);
        if !matches!(job.spec.recovery, Recovery::Executor | Recovery::Job) {
            return Some(Ok(asker.rank.0));
        }
        // All ranks that ask together have the same answer, whatever has been placed beside them meanwhile.
        if job.node(asker.rank).is_none() {
            let is_free =
                |(one, host): &(Incarnation, _)| *host == executor && job.node(one.rank).is_none();
            let ranks = job.placed().into_iter().filter(is_free).map(|(one, _)| one.rank).collect();
            job.bind(&ranks, false);
        }
        job.node(asker.rank).map(|node| Ok(node.first.0))
    }

    fn share(&mut self, id: JobId, asker: Incarnation, named: &[Rank]) -> Option<Reply> {
        let job = &self.jobs[&id];
        let named = named.iter().copied().filter(|rank| rank.0 < job.ranks()).chain([asker.rank]);
        let node = job.with_their_nodes(named.collect());
        let mut group = BTreeSet::new();
        for &rank in &node {
            if !group.contains(&rank) {
                group.extend(job.group_of(rank));
            }
        }
        // An executor can have only a rank that runs join a group.
        if !group.iter().all(|rank| self.can_be_cut(&job.record.ranks[rank.index()])) {
            return None;
        }
        let hosts = |ranks: &BTreeSet<Rank>| {
            BTreeSet::from_iter(
                ranks.iter().filter_map(|rank| job.record.ranks[rank.index()].executor),
            )
        };
        let (homes, hosts) = (hosts(&node), hosts(&group));
        if homes.len() > 1 {
            return self.bring_together(id, asker, &node);
        }
        if group != job.group_of(asker.rank) {
            group.iter().for_each(|&rank| self.abandon_cut(id, rank));
            let (now_ms, job) = (self.now_ms(), self.job(id));
            job.join(&group, *homes.first()?, now_ms);
            let members = job.members(group);
            hosts
                .into_iter()
                .for_each(|host| self.order(host, Order::Join(asker.attempt, members.clone())));
        }
        // Only a savepoint stops all sharers at one moment.
        self.abandon_cut(id, asker.rank);
        let job = self.job(id);
        job.bind(&node, true);
        job.edit().saves_often = true;
        Some(Ok(0))
    }

    /// Ranks that began on one executor must not be refused their window because a fault has parted them.
    fn bring_together(
        &mut self,
        id: JobId,
        asker: Incarnation,
        node: &BTreeSet<Rank>,
    ) -> Option<Reply> {
        let job = &self.jobs[&id];
        let homes = BTreeSet::from_iter(
            node.iter().map(|rank| job.record.ranks[rank.index()].first_executor),
        );
        // A rank that would be spawned again would have forgotten its node.
        let is_saved = node.last().is_some_and(|last| last.0 < job.saved_ranks());
        if homes.len() > 1 || !is_saved {
            return Some(Err(Refusal::Apart));
        }
        let shares_memory = node.iter().any(|&rank| job.shares_memory(rank));
        self.job(id).bind(node, shares_memory);
        self.begin_again(asker.attempt, Setback::Parted);
        None
    }

    pub(super) fn handle_racing_threads(&mut self, id: JobId) {
        let job = self.job(id);
        if !job.record.has_racing_threads {
            (job.edit().has_racing_threads, job.edit().saves_often) = (true, true);
        }
    }
}
