//! A channel memory that the dispatcher hears but others cannot reach would hold its channels still
//! for ever. So it is avoided for a while, and its copies are moved.

use cmde_protocol::{ComponentId, Role};

use super::Membership;
use crate::machine::Timers;

/// Then the server is tried again, which costs another timeout if nothing has changed.
const AVOIDED_FOR_GRACES: u64 = 10;

impl Membership {
    /// `unreached` are the channel memories to which `from` has no link, though it wants one. Returns
    /// whether this is the first heartbeat since its join.
    pub fn note_heartbeat(
        &mut self,
        from: ComponentId,
        mut unreached: Vec<ComponentId>,
        timers: &mut Timers,
    ) -> bool {
        let (now_ms, timeout_ms) = (timers.now_ms(), self.timeout_ms);
        // The time counts only while the server itself is there.
        unreached.retain(|&server| self.is_heard(server, now_ms));
        let Some(presence) = self.presence.get_mut(&from) else { return false };
        let is_first = !std::mem::replace(&mut presence.has_settled, true);
        let since = |server| (server, presence.unreached.get(&server).copied().unwrap_or(now_ms));
        presence.unreached = unreached.into_iter().map(since).collect();
        let overdue =
            presence.unreached.iter().filter(|(_, since_ms)| now_ms - **since_ms >= timeout_ms);
        for server in overdue.map(|(server, _)| *server).collect::<Vec<_>>() {
            // Of two that cannot reach each other, the newer is avoided.
            let is_mutual = self.presence[&server].unreached.contains_key(&from);
            let is_to_blame =
                self.presence[&from].avoided.is_some() || (is_mutual && from > server);
            let until_ms = now_ms + AVOIDED_FOR_GRACES * self.grace_ms();
            if let Some(presence) = self.presence.get_mut(&server).filter(|_| !is_to_blame)
                && presence.avoided.is_none()
            {
                tracing::warn!("{from} cannot reach {server}");
                presence.avoided = Some((from, until_ms));
                self.doubt_channel_memories(timers);
            }
        }
        is_first
    }

    pub fn forgive(&mut self, timers: &mut Timers) {
        let now_ms = timers.now_ms();
        for presence in self.presence.values_mut() {
            if presence.avoided.take_if(|(_, until_ms)| *until_ms <= now_ms).is_some() {
                timers.arrange_soon();
            }
        }
    }

    /// A server is avoided only while there is another.
    pub fn is_avoided(&self, server: ComponentId) -> bool {
        let is_marked =
            |id| self.presence.get(&id).is_some_and(|presence| presence.avoided.is_some());
        is_marked(server) && self.linked(Role::ChannelMemory).any(|other| !is_marked(other.id))
    }
}
