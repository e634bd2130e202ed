//! A channel memory that the dispatcher hears but others cannot reach would hold its channels still
//! for ever. So it is avoided for a while, and its copies are moved.

use cmde_protocol::{ComponentId, Role};

use super::Dispatcher;

/// Then it is tried again, which costs another timeout if nothing has changed.
const AVOIDED_FOR_GRACES: u64 = 10;

impl Dispatcher {
    /// `unreached` are the channel memories to which `from` has no link, though it wants one.
    pub(super) fn handle_reach(&mut self, from: ComponentId, unreached: Vec<ComponentId>) {
        let (now_ms, timeout_ms) = (self.now_ms, self.settings.timeout_ms);
        // The time counts only while the server itself is there.
        let is_there = |server: &ComponentId| {
            self.presence.get(server).is_some_and(|presence| self.is_heard(presence))
        };
        let unreached: Vec<_> = unreached.into_iter().filter(is_there).collect();
        let Some(presence) = self.presence.get_mut(&from) else { return };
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
                self.doubt_channel_memories();
            }
        }
    }

    pub(super) fn forgive(&mut self) {
        let now_ms = self.now_ms;
        let mut all = self.presence.values_mut();
        if all
            .any(|presence| presence.avoided.take_if(|(_, until_ms)| *until_ms <= now_ms).is_some())
        {
            self.arrange_soon();
        }
    }

    /// A server is avoided only while there is another.
    pub(super) fn is_avoided(&self, server: ComponentId) -> bool {
        let is_marked =
            |id| self.presence.get(&id).is_some_and(|presence| presence.avoided.is_some());
        is_marked(server) && self.linked(Role::ChannelMemory).any(|other| !is_marked(other.id))
    }
}
