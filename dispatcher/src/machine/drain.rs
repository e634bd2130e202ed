//! A component that is to leave is given no new work, and is let go when it holds nothing.

use cmde_protocol::control::Order;
use cmde_protocol::{ComponentId, Role};

use super::Dispatcher;

/// A component that has been told to leave is taken for gone after this.
const FAREWELL_MS: u64 = 1_000;

impl Dispatcher {
    pub(super) fn drain(&mut self, id: ComponentId, within_ms: u64) -> Result<(), String> {
        if id.role == Role::Dispatcher {
            return Err(
                "a dispatcher has nothing to hand over: end it, and start one on the same state"
                    .into(),
            );
        }
        let until_ms = self.now_ms.saturating_add(within_ms);
        let member = self.cluster.members.iter_mut().find(|member| member.id == id);
        let member = member
            .ok_or_else(|| format!("there is no {id}: `cmde status` lists the components"))?;
        if member.is_up {
            member.drain_until_ms =
                Some(member.drain_until_ms.map_or(until_ms, |known| known.min(until_ms)));
            self.cluster_is_dirty = true;
            self.order(id, Order::Drain { within_ms });
            match id.role {
                Role::CheckpointServer => self.announce_stores(),
                Role::ChannelMemory => self.doubt_channel_memories(),
                _ => {}
            }
        }
        Ok(())
    }

    fn is_needed(&self, id: ComponentId) -> bool {
        let mut running = self.running.values();
        match id.role {
            Role::Executor => running.any(|job| {
                self.jobs[job].record.ranks.iter().any(|rank| rank.executor == Some(id))
            }),
            Role::ChannelMemory => running.any(|&job| self.uses_channel_memory(job, id)),
            _ => self.has_images_to_hand_over(id),
        }
    }

    pub(super) fn dismiss_drained(&mut self) {
        let now_ms = self.now_ms;
        let members = self.cluster.members.iter().filter(|member| member.is_up);
        let draining = members.filter_map(|member| Some((member.id, member.drain_until_ms?)));
        let done = draining.filter(|&(id, until_ms)| {
            !self.presence[&id].is_dismissed && (until_ms <= now_ms || !self.is_needed(id))
        });
        for (id, _) in done.collect::<Vec<_>>() {
            self.order(id, Order::Leave);
            self.presence.entry(id).and_modify(|presence| {
                (presence.is_dismissed, presence.deadline_ms) = (true, now_ms + FAREWELL_MS)
            });
        }
    }
}
