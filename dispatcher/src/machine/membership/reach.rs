//! A channel memory that the dispatcher hears but others cannot reach would hold its channels still
//! for ever. So it is avoided for a while, and its copies are moved. An executor that reaches none of its
//! channel memories is *cut off*: it is avoided instead, and its ranks are moved.

use cmde_protocol::{ComponentId, Role};

use super::Membership;
use crate::machine::Timers;

/// Then the server is tried again, which costs another timeout if nothing has changed.
const AVOIDED_FOR_GRACES: u64 = 10;
/// Shorter, since its ranks may have no other slots.
const CUT_OFF_FOR_GRACES: u64 = 2;

impl Membership {
    /// `unreached` are the channel memories to which `from` has no link, though it wants one, and
    /// `needed` how many its ranks use. Returns whether this is the first heartbeat since its join.
    pub fn note_heartbeat(
        &mut self,
        from: ComponentId,
        mut unreached: Vec<ComponentId>,
        needed: usize,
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
        let (overdue, unreached) =
            (Vec::from_iter(overdue.map(|(server, _)| *server)), presence.unreached.len());
        if self.is_itself_to_blame(from, unreached, needed) {
            if overdue.len() == unreached {
                tracing::warn!("{from} cannot reach its channel memories");
                let until_ms = Some(now_ms + CUT_OFF_FOR_GRACES * self.grace_ms());
                self.presence
                    .entry(from)
                    .and_modify(|presence| presence.cut_off_until_ms = until_ms);
            }
            return is_first;
        }
        for server in overdue {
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

    /// An executor is blamed only while there is another, and not for one server that could be replaced.
    fn is_itself_to_blame(&self, executor: ComponentId, unreached: usize, needed: usize) -> bool {
        let usable = self.linked(Role::ChannelMemory).filter(|one| !self.is_avoided(one.id));
        let reaches_none = needed > 0 && unreached >= needed && (needed > 1 || usable.count() <= 1);
        (reaches_none || self.is_cut_off(executor) && unreached > 0)
            && self.linked(Role::Executor).any(|other| other.id != executor)
    }

    pub fn is_cut_off(&self, executor: ComponentId) -> bool {
        self.presence.get(&executor).is_some_and(|presence| presence.cut_off_until_ms.is_some())
    }

    /// Returns whether an executor can be given ranks again.
    pub fn forgive(&mut self, timers: &mut Timers) -> bool {
        let (now_ms, mut is_any_back) = (timers.now_ms(), false);
        for presence in self.presence.values_mut() {
            if presence.avoided.take_if(|(_, until_ms)| *until_ms <= now_ms).is_some() {
                timers.arrange_soon();
            }
            is_any_back |=
                presence.cut_off_until_ms.take_if(|until_ms| *until_ms <= now_ms).is_some();
        }
        is_any_back
    }

    /// A server is avoided only while there is another.
    pub fn is_avoided(&self, server: ComponentId) -> bool {
        let is_marked =
            |id| self.presence.get(&id).is_some_and(|presence| presence.avoided.is_some());
        is_marked(server) && self.linked(Role::ChannelMemory).any(|other| !is_marked(other.id))
    }
}
