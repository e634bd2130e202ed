//! The links that a component keeps to channel memories, by their ids.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use cmde_protocol::{ComponentId, Frame, LinkId, Server};

use crate::Hub;

/// A link is kept so long after its last use, for an array's next task.
const IDLE_PATIENCE: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Servers {
    links: BTreeMap<ComponentId, LinkId>,
    /// With the time of their last use.
    idle: BTreeMap<ComponentId, (LinkId, Instant)>,
}

impl Servers {
    /// Dials those of `wanted` that are new, and has no more use for any others.
    pub fn keep<'a>(&mut self, hub: &mut Hub, wanted: impl IntoIterator<Item = &'a Server>) {
        let mut old = std::mem::take(&mut self.links);
        for Server { id, address } in wanted {
            self.links.entry(*id).or_insert_with(|| {
                let known = old.remove(id).or_else(|| self.idle.remove(id).map(|(link, _)| link));
                known.unwrap_or_else(|| hub.dial(address.clone(), id.role))
            });
        }
        self.idle.extend(old.into_iter().map(|(id, link)| (id, (link, Instant::now()))));
        self.hang_up_idle(hub);
    }

    /// To be called now and then.
    pub fn hang_up_idle(&mut self, hub: &mut Hub) {
        self.idle.retain(|_, (link, since)| {
            let is_kept = hub.is_up(*link) && since.elapsed() < IDLE_PATIENCE;
            (!is_kept).then(|| hub.forget(*link));
            is_kept
        });
    }

    /// Dropped if the link is down: its owner sends what matters again when it comes up.
    pub fn send(&self, hub: &mut Hub, server: ComponentId, frame: Frame) {
        if let Some(&link) = self.links.get(&server) {
            hub.send(link, frame);
        }
    }

    pub fn send_to_all(&self, hub: &mut Hub, frame: &Frame) {
        self.links.values().for_each(|&link| hub.send(link, frame.clone()));
    }

    pub fn any_is_up(&self, hub: &Hub) -> bool {
        self.links.values().any(|&link| hub.is_up(link))
    }

    pub fn unreached(&self, hub: &Hub) -> Vec<ComponentId> {
        self.links.iter().filter(|(_, link)| !hub.is_up(**link)).map(|(id, _)| *id).collect()
    }

    pub fn behind(&self, link: LinkId) -> Option<ComponentId> {
        let idle = self.idle.iter().map(|(id, (link, _))| (id, link));
        self.links.iter().chain(idle).find(|(_, known)| **known == link).map(|(id, _)| *id)
    }
}
