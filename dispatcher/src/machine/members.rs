//! Who is in the cluster: joins, heartbeats and losses.

use std::collections::BTreeMap;

use cmde_protocol::access::KeyId;
use cmde_protocol::control::{Join, Order, Report, Welcome};
use cmde_protocol::limits::RANKS;
use cmde_protocol::timeline::What;
use cmde_protocol::{ComponentId, Life, LinkId, Role, Server};

use super::{Dispatcher, Send};
use crate::records::MemberRecord;

const HEARTBEATS_IN_TIMEOUT: u64 = 5;
/// A local link that closes has almost always lost its process. This allows for the exception.
const LOCAL_GRACE_MS: u64 = 1_000;
const LOST_MEMBERS_KEPT: usize = 1_000;
const MEMBERS: usize = 20_000;

/// Kept for each member that is up.
#[derive(Default)]
pub(super) struct Presence {
    pub link: Option<LinkId>,
    pub deadline_ms: u64,
    /// A heartbeat has followed its join, so all that comes with a join is in.
    pub has_settled: bool,
    pub is_dismissed: bool,
    pub disk_trouble: Option<String>,
    /// The channel memories that it cannot reach, and since when.
    pub unreached: BTreeMap<ComponentId, u64>,
    /// Who cannot reach it, and until when it is avoided.
    pub avoided: Option<(ComponentId, u64)>,
    pub heard_ms: u64,
}

impl Dispatcher {
    /// Gives those that the last dispatcher counted on time to call this one.
    pub(super) fn take_office(&mut self, own: Join) {
        for server in self.rings().map(|server| server.id).collect::<Vec<_>>() {
            self.missed.insert(server, self.now_ms + self.grace_ms());
        }
        let deadline_ms = self.now_ms + self.settings.timeout_ms;
        for member in self.cluster.members.iter_mut().filter(|member| member.is_up) {
            if member.id.role == Role::Dispatcher {
                member.is_up = false;
            } else {
                self.presence.insert(member.id, Presence { deadline_ms, ..Presence::default() });
            }
        }
        self.enrol(&own);
        self.mark_running_jobs(What::NewDispatcher);
    }

    fn mark_running_jobs(&mut self, what: What) {
        let now_ms = self.now_ms;
        self.running_jobs().into_iter().for_each(|id| self.job(id).mark(now_ms, what.clone()));
    }

    fn enrol(&mut self, join: &Join) -> ComponentId {
        self.cluster_is_dirty = true;
        let members = &mut self.cluster.members;
        if let Some(member) = members.iter_mut().find(|member| {
            (member.id.role, member.instance) == (join.role, join.instance)
                && member.key == join.key
        }) {
            member.is_up = true;
            return member.id;
        }
        let last = members
            .iter()
            .filter(|member| member.id.role == join.role)
            .map(|member| member.id.number)
            .max();
        let id = ComponentId { role: join.role, number: last.unwrap_or(0) + 1 };
        let Join { instance, home, pid, .. } = *join;
        let host = join.host.chars().take(255).collect();
        members.push(MemberRecord {
            id,
            instance,
            home,
            host,
            pid,
            address: join.address.clone(),
            slots: join.slots.min(RANKS),
            cpu: join.cpu,
            memory_bytes: join.memory_bytes,
            labels: join.labels.clone(),
            abilities: join.abilities.clone(),
            key: join.key,
            is_up: true,
            drain_until_ms: None,
        });
        // Only one of this role goes, and the new one is above it, so that no number comes twice.
        if members.len() > self.presence.len() + LOST_MEMBERS_KEPT
            && let Some(oldest) = members.iter().position(|member| {
                !member.is_up && member.id.role == id.role && !self.missed.contains_key(&member.id)
            })
        {
            members.remove(oldest);
        }
        id
    }

    fn member_at(&self, link: LinkId) -> Option<ComponentId> {
        self.presence.iter().find(|(_, presence)| presence.link == Some(link)).map(|(id, _)| *id)
    }

    pub fn handle_report(&mut self, link: LinkId, report: Report) {
        let from = match (self.member_at(link), &report) {
            (Some(from), _) => from,
            (None, Report::Join(join))
                if !matches!(join.role, Role::Dispatcher | Role::Client)
                    && self.presence.len() < MEMBERS =>
            {
                return self.admit(link, join);
            }
            // Sent as the link came up, ahead of the join. What matters is repeated after it.
            (None, Report::Heartbeat(_)) => return,
            (None, _) => return self.ready.sends.push(Send::Close(link)),
        };
        let was_silent =
            self.presence.get(&from).is_some_and(|presence| !self.is_vouched_for(presence));
        if was_silent && from.role == Role::ChannelMemory {
            (self.arrange_at_ms, self.should_place) = (self.now_ms, true);
        }
        let Some(presence) = self.presence.get_mut(&from) else { return };
        presence.heard_ms = self.now_ms;
        if !presence.is_dismissed {
            presence.deadline_ms = self.now_ms + self.settings.timeout_ms;
        }
        match (report, from.role) {
            (Report::Heartbeat(unreached), _) => {
                self.should_place |= !presence.has_settled && from.role == Role::CheckpointServer;
                presence.has_settled = true;
                self.handle_reach(from, unreached);
            }
            (Report::Leaving { within_ms }, _) => drop(self.drain(from, within_ms)),
            (Report::DiskTrouble(cause), Role::ChannelMemory | Role::CheckpointServer) => {
                presence.disk_trouble = cause.map(|cause| cause.chars().take(255).collect());
                self.arrange_soon();
            }
            (Report::Filled { channel, mirror, pairing }, Role::ChannelMemory) => {
                self.handle_filled(from, channel, mirror, pairing)
            }
            (Report::Images { attempt, rank, term, kept, committed }, Role::ChannelMemory) => {
                self.handle_images(attempt, rank, term, kept, committed)
            }
            (Report::Holding { images, are_whole }, Role::CheckpointServer) => {
                self.handle_holding(from, images, are_whole)
            }
            (
                Report::Diverged(attempt, _)
                | Report::Strayed(attempt, _)
                | Report::Unrecoverable(attempt, _)
                | Report::UnusableSavepoint { life: Life { attempt, .. }, .. },
                _,
            ) if !self.may_speak_of(from, attempt) => {}
            (Report::Diverged(attempt, how), _) => self.handle_divergence(attempt, &how),
            (Report::Strayed(attempt, how), _) => self.handle_strayed(attempt, &how),
            (Report::Unrecoverable(attempt, cause), _) => {
                self.handle_unrecoverable(attempt, &cause)
            }
            (Report::UnusableSavepoint { life, cause, is_damaged }, Role::Executor) => {
                self.handle_unusable_savepoint(life, &cause, is_damaged)
            }
            (Report::Transcribed { job, serial, outcome, at_ms }, Role::Executor) => {
                self.handle_transcribed(link, job, serial, outcome, at_ms)
            }
            (Report::Rank(life, report), Role::Executor) => {
                self.handle_rank_report(from, life, report)
            }
            _ => self.ready.sends.push(Send::Close(link)),
        }
    }

    fn admit(&mut self, link: LinkId, join: &Join) {
        let id = self.enrol(join);
        tracing::info!("{id} has joined, as process {} on {}", join.pid, join.host);
        let deadline_ms = self.now_ms + self.settings.timeout_ms;
        let earlier = self.presence.insert(
            id,
            Presence {
                link: Some(link),
                deadline_ms,
                heard_ms: self.now_ms,
                ..Presence::default()
            },
        );
        self.ready.sends.extend(earlier.and_then(|presence| presence.link).map(Send::Close));
        let concerns = |attempt| {
            id.role == Role::ChannelMemory || join.lives.iter().any(|life| life.attempt == attempt)
        };
        let plans = self.running.values().filter_map(|job| self.jobs[job].plan());
        let welcome = Welcome {
            id,
            heartbeat_ms: self.settings.timeout_ms / HEARTBEATS_IN_TIMEOUT,
            plans: plans.filter(|plan| concerns(plan.attempt)).cloned().collect(),
            last_attempt: self.cluster.last_attempt,
            forgotten_jobs: self.cluster.forgotten_jobs.clone(),
        };
        self.order(id, Order::Welcome(welcome));
        self.missed.remove(&id);
        self.lose_forerunners(id, join.home);
        match id.role {
            Role::Executor => {
                self.order(id, Order::Stores(self.stores()));
                self.order(id, self.fault_rate.order());
                self.reconcile(id, &join.lives);
                self.release_the_living(&join.lives);
            }
            Role::ChannelMemory => self.arrange_at_ms = self.now_ms,
            _ => {
                self.forget_holdings(id);
                self.announce_stores();
            }
        }
        let draining = self
            .up(id.role)
            .find(|member| member.id == id)
            .and_then(|member| member.drain_until_ms);
        if let Some(until_ms) = draining {
            self.order(id, Order::Drain { within_ms: until_ms.saturating_sub(self.now_ms) });
        }
        self.should_place = true;
    }

    /// Those that had the same directory before have ended, so there is no need to wait for them.
    fn lose_forerunners(&mut self, id: ComponentId, home: u64) {
        let has_link =
            |member| self.presence.get(&member).is_some_and(|presence| presence.link.is_some());
        let same = self.cluster.members.iter().filter(|member| {
            (member.id.role, member.home, member.key) == (id.role, home, self.key_of(id))
        });
        for old in same.map(|member| member.id).filter(|&old| !has_link(old)).collect::<Vec<_>>() {
            if self.presence.contains_key(&old) {
                self.lose(old, 0);
            }
            self.missed.remove(&old);
        }
    }

    pub(super) fn member_left(&mut self, link: LinkId, is_local: bool) {
        match self.member_at(link) {
            Some(id) if self.presence[&id].is_dismissed => self.lose(id, 0),
            Some(id) if is_local => self.lose(id, LOCAL_GRACE_MS),
            Some(id) => drop(
                self.presence
                    .entry(id)
                    .and_modify(|presence| (presence.link, presence.has_settled) = (None, false)),
            ),
            None => {}
        }
    }

    pub fn handle_revoked(&mut self, key: KeyId) {
        let members = self.cluster.members.iter().filter(|member| member.key == Some(key));
        for id in Vec::from_iter(members.filter(|member| member.is_up).map(|member| member.id)) {
            self.lose(id, 0);
            self.missed.remove(&id);
        }
        self.announce_stores();
    }

    pub(super) fn expire_members(&mut self) {
        let now_ms = self.now_ms;
        let silent = self.presence.iter().filter(|(_, presence)| presence.deadline_ms <= now_ms);
        for (id, is_dismissed) in
            silent.map(|(id, presence)| (*id, presence.is_dismissed)).collect::<Vec<_>>()
        {
            self.lose(id, if is_dismissed { 0 } else { self.grace_ms() });
        }
        let count = self.missed.len();
        self.missed.retain(|_, until_ms| *until_ms > now_ms);
        if self.missed.len() < count {
            self.announce_stores();
            self.arrange_at_ms = now_ms;
        }
    }

    /// `grace_ms` is how long a channel's last copy is waited for.
    fn lose(&mut self, id: ComponentId, grace_ms: u64) {
        tracing::info!("{id} is lost");
        // If it is only frozen, it will find the link closed, and join again.
        let link = self.presence.remove(&id).and_then(|presence| presence.link);
        self.ready.sends.extend(link.map(Send::Close));
        let members = self.cluster.members.iter_mut();
        members.filter(|member| member.id == id).for_each(|member| member.is_up = false);
        (self.cluster_is_dirty, self.should_place) = (true, true);
        if id.role != Role::Executor {
            self.mark_running_jobs(What::ServerLost(id));
        }
        match id.role {
            Role::Executor => self.handle_executor_lost(id, &[]),
            Role::ChannelMemory => self.handle_channel_memory_lost(id, grace_ms),
            _ => {
                // Its disk outlives its process, so it is worth waiting for a restart.
                let restart_ms = if grace_ms == 0 { 0 } else { 2 * self.settings.timeout_ms };
                self.missed.insert(id, self.now_ms + grace_ms.max(restart_ms));
                self.forget_holdings(id);
                self.announce_stores();
            }
        }
    }

    /// Whether it has spoken within half of the timeout.
    pub(super) fn is_heard(&self, presence: &Presence) -> bool {
        presence.link.is_some() && self.now_ms - presence.heard_ms <= self.settings.timeout_ms / 2
    }

    /// Whether another copy may be dropped on the strength of this one's.
    pub(super) fn is_vouched_for(&self, presence: &Presence) -> bool {
        self.is_heard(presence) && presence.heard_ms >= self.doubted_at_ms
    }

    pub(super) fn doubt_channel_memories(&mut self) {
        (self.doubted_at_ms, self.arrange_at_ms) = (self.now_ms, self.now_ms);
    }

    pub(super) fn up(&self, role: Role) -> impl Iterator<Item = &MemberRecord> {
        self.cluster.members.iter().filter(move |member| member.is_up && member.id.role == role)
    }

    /// Those that can be given new work.
    pub(super) fn linked(&self, role: Role) -> impl Iterator<Item = &MemberRecord> {
        self.up(role).filter(|member| {
            member.drain_until_ms.is_none()
                && self.presence.get(&member.id).is_some_and(|presence| presence.link.is_some())
        })
    }

    pub(super) fn broadcast(&mut self, role: Role, order: &Order) {
        for id in self.up(role).map(|member| member.id).collect::<Vec<_>>() {
            self.order(id, order.clone());
        }
    }
}

impl MemberRecord {
    pub(super) fn server(&self) -> Server {
        Server { id: self.id, address: self.address.clone() }
    }
}
