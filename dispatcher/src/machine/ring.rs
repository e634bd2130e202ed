//! The epochs of each attempt's ring. Each is stored before anyone hears of it.

use std::collections::BTreeSet;

use cmde_protocol::control::Order;
use cmde_protocol::status::EventKind;
use cmde_protocol::timeline::What;
use cmde_protocol::{ChannelId, ComponentId, Epoch, JobId, Role};

use super::Dispatcher;
use super::layout::{Health, Layout, Servers};
use crate::records::{Cluster, MemberRecord};

/// Mirrors are filled many at a time, and what follows from that shares one epoch.
const GATHER_MS: u64 = 50;

fn host_of(cluster: &Cluster, id: ComponentId) -> Option<&str> {
    cluster.members.iter().find(|member| member.id == id).map(|member| &member.host[..])
}

impl Dispatcher {
    pub(super) fn arrange_soon(&mut self) {
        self.arrange_at_ms = self.arrange_at_ms.min(self.now_ms + GATHER_MS);
    }

    pub(super) fn arrange_if_due(&mut self) {
        if self.arrange_at_ms <= self.now_ms {
            self.arrange_at_ms = u64::MAX;
            self.running_jobs().into_iter().for_each(|id| self.arrange(id));
        }
    }

    fn health(&self, member: &MemberRecord) -> Option<Health> {
        Some(match self.presence.get(&member.id) {
            None => self.missed.get(&member.id).map(|_| Health::Missed)?,
            Some(presence) if !self.is_vouched_for(presence) => Health::Silent,
            Some(_) if member.drain_until_ms.is_some() || self.is_avoided(member.id) => {
                Health::Draining
            }
            Some(_) => Health::Linked,
        })
    }

    /// Makes a new epoch, if the job's channels are not where they should be.
    pub(super) fn arrange(&mut self, id: JobId) {
        let job = &self.jobs[&id];
        let Some(old) = job.plan() else { return };
        let members =
            || self.cluster.members.iter().filter(|member| member.id.role == Role::ChannelMemory);
        let servers: Servers = members()
            .filter_map(|member| Some((member.id, (self.health(member)?, &member.host[..]))))
            .collect();
        let is_one_host = servers
            .values()
            .all(|(_, host)| Some(host) == servers.values().next().map(|(_, first)| first));
        let mut plan = old.clone();
        plan.epoch.0 += 1;
        let mut layout = Layout::new(&servers, job.spec.channel_copies, plan.epoch, &plan.channels);
        for ((place, copies), owner) in plan.channels.iter_mut().enumerate().zip(old.owners()) {
            let executor = job.record.ranks.get(place).and_then(|rank| rank.executor);
            let home = executor
                .filter(|_| !is_one_host)
                .and_then(|executor| host_of(&self.cluster, executor));
            // Each attempt starts one server further on, so that small jobs spread over the ring.
            if layout.improve(copies, old.attempt.0 as usize + place, home).is_err() {
                return self.begin_again(
                    old.attempt,
                    &format!("every copy of the channel of {owner} was lost"),
                );
            }
        }
        let is_stranded = plan.channels.iter().any(|copies| {
            copies.holders.iter().all(|holder| holder.is_leaving)
                && self.linked(Role::ChannelMemory).next().is_none()
        });
        let has_changed = plan.channels != old.channels;
        let used: BTreeSet<_> = plan
            .channels
            .iter()
            .flat_map(|copies| &copies.holders)
            .map(|holder| holder.server)
            .collect();
        plan.servers = members()
            .filter(|member| used.contains(&member.id))
            .map(MemberRecord::server)
            .collect();
        let job = self.job(id);
        job.saves.set_stranded(is_stranded);
        if has_changed && let Some(attempt) = &mut job.edit().current {
            attempt.plan = plan.clone();
            let executors: BTreeSet<_> =
                job.placed().into_iter().map(|(_, executor)| executor).collect();
            let order = Order::Plan(plan);
            self.broadcast(Role::ChannelMemory, &order);
            executors.into_iter().for_each(|executor| self.order(executor, order.clone()));
            self.arrange_soon();
        }
        self.review_warnings(id);
    }

    pub(super) fn handle_filled(
        &mut self,
        primary: ComponentId,
        channel: ChannelId,
        mirror: ComponentId,
        pairing: Epoch,
    ) {
        let Some(&id) = self.running.get(&channel.attempt) else { return };
        let (now_ms, job) = (self.now_ms, self.job(id));
        let Some(plan) = job.record.current.as_mut().map(|attempt| &mut attempt.plan) else {
            return;
        };
        let Some(copies) = plan.place(channel.owner).map(|place| &mut plan.channels[place]) else {
            return;
        };
        let place = copies.holders.iter().position(|holder| {
            holder.server == mirror && copies.pairing(holder) == pairing && !holder.is_filled
        });
        if let Some(place) = place.filter(|_| copies.holders[0].server == primary) {
            (copies.holders[place].is_filled, job.is_dirty) = (true, true);
            let mut holders = plan.channels.iter().flat_map(|copies| &copies.holders);
            if plan.epoch > Epoch::FIRST && holders.all(|holder| holder.is_filled) {
                job.mark(now_ms, What::Copied);
            }
            self.arrange_soon();
        }
    }

    pub(super) fn uses_channel_memory(&self, id: JobId, server: ComponentId) -> bool {
        self.jobs[&id].plan().is_some_and(|plan| plan.servers.iter().any(|used| used.id == server))
    }

    pub(super) fn handle_channel_memory_lost(&mut self, server: ComponentId, grace_ms: u64) {
        let now_ms = self.now_ms;
        self.missed.insert(server, now_ms + grace_ms);
        self.arrange_at_ms = now_ms;
        for id in self.running_jobs() {
            if self.uses_channel_memory(id, server) {
                self.job(id).note(
                    now_ms,
                    EventKind::ChannelMemoryLost,
                    format!("channel memory {server} was lost"),
                );
            }
        }
    }
}
