//! The links that a component keeps to channel memories, by their ids.

use std::collections::BTreeMap;

use cmde_protocol::{ComponentId, Frame, LinkId, Server};

use crate::Hub;

#[derive(Default)]
pub struct Servers {
    links: BTreeMap<ComponentId, LinkId>,
}

impl Servers {
    /// Dials those of `wanted` that are new, and hangs up on all others.
    pub fn keep<'a>(&mut self, hub: &mut Hub, wanted: impl IntoIterator<Item = &'a Server>) {
        let mut old = std::mem::take(&mut self.links);
        for Server { id, address } in wanted {
            self.links.entry(*id).or_insert_with(|| {
                old.remove(id).unwrap_or_else(|| hub.dial(address.clone(), id.role))
            });
        }
        old.into_values().for_each(|link| hub.forget(link));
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
        self.links.iter().find(|(_, known)| **known == link).map(|(id, _)| *id)
    }
}
