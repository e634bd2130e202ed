//! What members report, and what follows when one joins, leaves or is lost.

use std::collections::BTreeSet;

use cmde_protocol::access::KeyId;
use cmde_protocol::control::{Join, Order, Report, Welcome};
use cmde_protocol::status::EventKind;
use cmde_protocol::timeline::What;
use cmde_protocol::{ComponentId, Incarnation, LinkId, Role};

use super::{Dispatcher, Send, Timer};
use crate::records::Failure;

impl Dispatcher {
    pub fn handle_report(&mut self, link: LinkId, report: Report) {
        let from = match (self.members.at(link), &report) {
            (Some(from), _) => from,
            (None, Report::Join(join)) if self.members.may_admit(join.role) => {
                return self.admit(link, join);
            }
            // Sent as the link came up, ahead of the join. What matters is repeated after it.
            (None, Report::Heartbeat(_) | Report::Busy) => return,
            (None, _) => return self.ready.sends.push(Send::Close(link)),
        };
        if from.role == Role::ChannelMemory && !self.members.is_vouched_for(from, self.now_ms()) {
            self.timers.arrange_now();
            self.scheduler.wake();
        }
        self.members.note_heard(from, &mut self.timers);
        match (report, from.role) {
            (Report::Heartbeat(unreached), _) => self.handle_heartbeat(from, unreached),
            (Report::Busy, _) => {}
            (Report::Overflow(attempt, rank, bytes), Role::ChannelMemory) => {
                let id = self.jobs.in_attempt(attempt);
                id.into_iter().for_each(|id| self.conclude(id, Failure::LogLimit(rank, bytes)));
            }
            (Report::Leaving { within_ms }, _) => drop(self.drain(from, within_ms)),
            (Report::DiskTrouble(cause), Role::ChannelMemory | Role::CheckpointServer) => {
                self.members.note_disk_trouble(from, cause);
                self.timers.arrange_soon();
            }
            (Report::Filled { channel, mirror, pairing }, Role::ChannelMemory) => {
                self.handle_filled(from, channel, mirror, pairing)
            }
            (Report::Images { attempt, rank, term, kept, committed }, Role::ChannelMemory) => {
                self.handle_images(attempt, rank, term, kept, committed)
            }
            (Report::Holding { images, are_whole }, Role::CheckpointServer) => {
                self.images.note_holding(from, images, are_whole, &self.jobs);
                self.retry_missing_savepoints();
            }
            (
                Report::Diverged(attempt, _)
                | Report::Strayed(attempt, _)
                | Report::Unrecoverable(attempt, _)
                | Report::UnusableSavepoint { incarnation: Incarnation { attempt, .. }, .. },
                _,
            ) if !self.may_speak_of(from, attempt) => {}
            (Report::Diverged(attempt, how), _) => self.handle_divergence(attempt, &how),
            (Report::Strayed(attempt, how), _) => self.handle_strayed(attempt, &how),
            (Report::Unrecoverable(attempt, cause), _) => self.handle_unrecoverable(attempt, cause),
            (Report::UnusableSavepoint { incarnation, cause, is_damaged }, Role::Executor) => {
                self.handle_unusable_savepoint(incarnation, &cause, is_damaged)
            }
            (Report::Transcribed { job, serial, outcome, at_ms }, Role::Executor) => {
                self.handle_transcribed(link, job, serial, outcome, at_ms)
            }
            (Report::Rank(incarnation, report), Role::Executor) => {
                self.handle_rank_report(from, incarnation, report)
            }
            _ => self.ready.sends.push(Send::Close(link)),
        }
    }

    fn handle_heartbeat(&mut self, from: ComponentId, unreached: Vec<ComponentId>) {
        let jobs =
            self.jobs.running().filter(|job| !unreached.is_empty() && job.has_a_rank_on(from));
        let servers = jobs.flat_map(|job| job.plan()).flat_map(|plan| &plan.servers);
        let needed = BTreeSet::from_iter(servers.map(|server| server.id)).len();
        let is_first = self.members.note_heartbeat(from, unreached, needed, &mut self.timers);
        (is_first && from.role == Role::CheckpointServer).then(|| self.scheduler.wake());
        if self.members.is_cut_off(from) {
            self.take_ranks_from(from, &[], "cannot reach the channel memories, and is given up");
        }
    }

    fn admit(&mut self, link: LinkId, join: &Join) {
        let id = self.members.admit(link, join, &mut self.timers, &mut self.ready);
        let concerns = |attempt| {
            id.role == Role::ChannelMemory
                || join.incarnations.iter().any(|incarnation| incarnation.attempt == attempt)
        };
        let plans = self.jobs.running().filter_map(|job| job.plan());
        let welcome = Welcome {
            id,
            heartbeat_ms: self.members.heartbeat_ms(),
            plans: plans.filter(|plan| concerns(plan.attempt)).cloned().collect(),
            last_attempt: self.numbers.last_attempt,
            forgotten_jobs: self.numbers.forgotten_jobs.clone(),
        };
        self.order(id, Order::Welcome(welcome));
        self.members.forerunners(id, join.home).into_iter().for_each(|old| self.lose_for_good(old));
        match id.role {
            Role::Executor => {
                self.order(id, Order::Stores(self.members.stores()));
                self.order(id, self.fault_rate.order());
                self.reconcile(id, &join.incarnations);
                self.release_the_living(&join.incarnations);
            }
            Role::ChannelMemory => self.timers.arrange_now(),
            _ => self.forget_images_of(id),
        }
        if let Some(until_ms) = self.members.get(id).and_then(|member| member.drain_until_ms) {
            self.order(id, Order::Drain { within_ms: until_ms.saturating_sub(self.now_ms()) });
        }
        self.scheduler.wake();
    }

    pub(super) fn member_left(&mut self, link: LinkId, is_local: bool) {
        if let Some(id) = self.members.at(link)
            && let Some(grace_ms) = self.members.note_link_down(id, is_local)
        {
            self.lose(id, grace_ms);
        }
    }

    pub fn handle_revoked(&mut self, key: KeyId) {
        let revoked = self.members.all().filter(|member| member.key == Some(key) && member.is_up);
        for id in Vec::from_iter(revoked.map(|member| member.id)) {
            self.lose_for_good(id);
        }
        self.announce_stores();
    }

    pub(super) fn expire_members(&mut self) {
        for (id, grace_ms) in self.members.silent(&self.timers) {
            self.lose(id, grace_ms);
        }
        let overdue =
            self.timers.due(|timer| if let Timer::Return(id) = timer { Some(id) } else { None });
        if !overdue.is_empty() {
            overdue.into_iter().for_each(|id| self.members.stop_missing(id, &mut self.timers));
            self.announce_stores();
            self.timers.arrange_now();
        }
    }

    /// The member is known never to come back, so nothing waits for it.
    pub(super) fn lose_for_good(&mut self, id: ComponentId) {
        self.members.is_up(id).then(|| self.lose(id, 0));
        self.members.stop_missing(id, &mut self.timers);
    }

    /// `grace_ms` is how long a channel's last copy is waited for.
    fn lose(&mut self, id: ComponentId, grace_ms: u64) {
        let now_ms = self.now_ms();
        self.members.lose(id, grace_ms, &mut self.timers, &mut self.ready);
        self.scheduler.wake();
        if id.role == Role::Executor {
            return self.handle_executor_lost(id, &[]);
        }
        self.jobs.mark_running(now_ms, What::ServerLost(id));
        if id.role == Role::CheckpointServer {
            return self.forget_images_of(id);
        }
        self.timers.arrange_now();
        let users = self.jobs.running().filter(|job| job.uses_channel_memory(id));
        for job in Vec::from_iter(users.map(|job| job.id())) {
            self.job(job).note(
                now_ms,
                EventKind::ChannelMemoryLost,
                format!("channel memory {id} was lost"),
            );
        }
    }

    /// The checkpoint server has gone, or will tell again what it has.
    fn forget_images_of(&mut self, server: ComponentId) {
        self.images.forget(server);
        self.announce_stores();
    }

    fn announce_stores(&mut self) {
        let order = Order::Stores(self.members.stores());
        self.broadcast(Role::Executor, &order);
        self.broadcast(Role::CheckpointServer, &order);
        self.images.note_change();
        self.timers.arrange_soon();
    }

    /// A member that is to leave is let go when it holds nothing, or after `within_ms`.
    pub(super) fn drain(&mut self, id: ComponentId, within_ms: u64) -> Result<(), String> {
        if self.members.drain(id, self.timers.now_ms().saturating_add(within_ms))? {
            self.order(id, Order::Drain { within_ms });
            match id.role {
                Role::CheckpointServer => self.announce_stores(),
                Role::ChannelMemory => self.members.doubt_channel_memories(&mut self.timers),
                _ => {}
            }
        }
        Ok(())
    }

    pub(super) fn dismiss_drained(&mut self) {
        let is_needed = |id: ComponentId| match id.role {
            Role::Executor => self.jobs.running().any(|job| job.has_a_rank_on(id)),
            Role::ChannelMemory => self.jobs.running().any(|job| job.uses_channel_memory(id)),
            _ => self.images.are_left_on(id, &self.jobs, &self.members),
        };
        let is_done = |&(id, until_ms): &_| until_ms <= self.now_ms() || !is_needed(id);
        for (id, _) in Vec::from_iter(self.members.draining().filter(is_done)) {
            self.members.dismiss(id, &mut self.timers, &mut self.ready);
        }
    }
}
