//! Who is in the cluster: joins, heartbeats and losses.

use cmde_protocol::control::{Join, Order, Report};
use cmde_protocol::limits::{HEARTBEAT_MS, RANKS};
use cmde_protocol::store::LiveImages;
use cmde_protocol::{AttemptId, ComponentId, LinkId, Role, Server};

use super::{Dispatcher, Send};
use crate::records::MemberRecord;

const SILENCE_MS: u64 = 5 * HEARTBEAT_MS;
/// A server whose link breaks has this long to call again, since losing it costs far more than
/// losing an executor, whose ranks are simply fenced.
const SERVER_REDIAL_MS: u64 = 1_000;
const LOST_MEMBERS_KEPT: usize = 1_000;
const MEMBERS: usize = 20_000;

/// Kept for each member that is up.
pub(super) struct Presence {
    pub link: Option<LinkId>,
    pub deadline_ms: u64,
}

impl Dispatcher {
    /// Gives those that were up under the last dispatcher time to call this one.
    pub(super) fn take_office(&mut self, own: Join) {
        for member in self.cluster.members.iter_mut().filter(|member| member.is_up) {
            if member.id.role == Role::Dispatcher {
                member.is_up = false;
            } else {
                self.presence.insert(
                    member.id,
                    Presence { link: None, deadline_ms: self.now_ms + SILENCE_MS },
                );
            }
        }
        self.enrol(&own);
    }

    fn enrol(&mut self, join: &Join) -> ComponentId {
        self.cluster_is_dirty = true;
        let members = &mut self.cluster.members;
        if let Some(member) = members
            .iter_mut()
            .find(|member| (member.id.role, member.instance) == (join.role, join.instance))
        {
            member.is_up = true;
            return member.id;
        }
        let last = members
            .iter()
            .filter(|member| member.id.role == join.role)
            .map(|member| member.id.number)
            .max();
        let id = ComponentId { role: join.role, number: last.unwrap_or(0) + 1 };
        let Join { instance, pid, .. } = *join;
        let host = join.host.chars().take(255).collect();
        members.push(MemberRecord {
            id,
            instance,
            host,
            pid,
            address: join.address.clone(),
            slots: join.slots.min(RANKS),
            is_up: true,
        });
        // Only one of this role goes, and the new one is above it, so that no number comes twice.
        if members.len() > self.presence.len() + LOST_MEMBERS_KEPT
            && let Some(oldest) =
                members.iter().position(|member| !member.is_up && member.id.role == id.role)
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
            (None, Report::Heartbeat) => return,
            (None, _) => return self.ready.sends.push(Send::Close(link)),
        };
        self.presence
            .insert(from, Presence { link: Some(link), deadline_ms: self.now_ms + SILENCE_MS });
        match (report, from.role) {
            (Report::Heartbeat, _) => {}
            (Report::Opened(attempt), Role::ChannelMemory) => self.handle_opened(from, attempt),
            (Report::Images { attempt, rank, kept, committed }, Role::ChannelMemory) => {
                self.handle_images(attempt, rank, kept, committed)
            }
            (Report::Diverged(attempt, how), _) => self.handle_divergence(attempt, &how),
            (Report::Unrecoverable(attempt, cause), _) => self.begin_again(attempt, &cause),
            (Report::Rank(life, report), Role::Executor) => {
                self.handle_rank_report(from, life, report)
            }
            _ => self.ready.sends.push(Send::Close(link)),
        }
    }

    fn admit(&mut self, link: LinkId, join: &Join) {
        let id = self.enrol(join);
        tracing::info!("{id} has joined, as process {} on {}", join.pid, join.host);
        let earlier = self
            .presence
            .insert(id, Presence { link: Some(link), deadline_ms: self.now_ms + SILENCE_MS });
        self.ready.sends.extend(earlier.and_then(|presence| presence.link).map(Send::Close));
        self.order(id, Order::Welcome { id, attempts: self.running.keys().copied().collect() });
        match id.role {
            Role::Executor => {
                self.order(id, Order::CheckpointServers(self.servers(Role::CheckpointServer)));
                self.reconcile(id, &join.lives);
            }
            Role::ChannelMemory => {
                let plans = self.running.values().filter_map(|job| self.jobs[job].plan());
                for plan in plans
                    .filter(|plan| plan.ring.iter().any(|server| server.id == id))
                    .cloned()
                    .collect::<Vec<_>>()
                {
                    self.order(id, Order::Open(plan));
                }
            }
            _ => self.announce_checkpoint_servers(),
        }
        self.should_place = true;
    }

    pub(super) fn member_left(&mut self, link: LinkId) {
        match self.member_at(link) {
            Some(id) if id.role == Role::Executor => self.lose(id),
            Some(id) => {
                let deadline_ms = self.now_ms + SERVER_REDIAL_MS;
                self.presence.insert(id, Presence { link: None, deadline_ms });
            }
            None => {}
        }
    }

    pub(super) fn expire_members(&mut self) {
        let silent =
            self.presence.iter().filter(|(_, presence)| presence.deadline_ms <= self.now_ms);
        for id in silent.map(|(id, _)| *id).collect::<Vec<_>>() {
            self.lose(id);
        }
    }

    fn lose(&mut self, id: ComponentId) {
        tracing::info!("{id} is lost");
        // If it is only frozen, it will find the link closed, and join again.
        self.ready
            .sends
            .extend(self.presence.remove(&id).and_then(|presence| presence.link).map(Send::Close));
        self.cluster
            .members
            .iter_mut()
            .filter(|member| member.id == id)
            .for_each(|member| member.is_up = false);
        (self.cluster_is_dirty, self.should_place) = (true, true);
        match id.role {
            Role::Executor => self.handle_executor_lost(id, &[]),
            Role::ChannelMemory => self.handle_channel_memory_lost(id),
            _ => self.announce_checkpoint_servers(),
        }
    }

    pub(super) fn up(&self, role: Role) -> impl Iterator<Item = &MemberRecord> {
        self.cluster.members.iter().filter(move |member| member.is_up && member.id.role == role)
    }

    /// Those that can be given new work.
    pub(super) fn linked(&self, role: Role) -> impl Iterator<Item = &MemberRecord> {
        self.up(role).filter(|member| {
            self.presence.get(&member.id).is_some_and(|presence| presence.link.is_some())
        })
    }

    fn servers(&self, role: Role) -> Vec<Server> {
        self.up(role).map(MemberRecord::server).collect()
    }

    pub(super) fn broadcast(&mut self, role: Role, order: &Order) {
        for id in self.up(role).map(|member| member.id).collect::<Vec<_>>() {
            self.order(id, order.clone());
        }
    }

    fn announce_checkpoint_servers(&mut self) {
        self.broadcast(
            Role::Executor,
            &Order::CheckpointServers(self.servers(Role::CheckpointServer)),
        );
        self.live_images_changed = true;
    }

    pub(super) fn publish_live_images(&mut self) {
        let images =
            |job| self.jobs[job].record.ranks.iter().map(|rank| rank.images.clone()).collect();
        let attempts = self.running.iter().map(|(attempt, job)| (*attempt, images(job))).collect();
        let next_attempt = AttemptId(self.cluster.last_attempt.0 + 1);
        self.broadcast(
            Role::CheckpointServer,
            &Order::LiveImages(LiveImages { next_attempt, attempts }),
        );
    }
}

impl MemberRecord {
    pub(super) fn server(&self) -> Server {
        Server { id: self.id, address: self.address.clone() }
    }
}
