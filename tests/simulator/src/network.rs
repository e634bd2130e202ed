//! Links as the transport gives them: in order, until they break, and then dialled again. What was
//! in flight on a broken link may or may not arrive, and each end hears of the break in its own time.

use std::collections::{BTreeMap, BTreeSet};

use cmde_protocol::control::Order;
use cmde_protocol::{Address, ComponentId, Frame, LinkId, Message, Role, Server};
use rand::Rng;

use crate::scenario::TIMEOUT_MS;
use crate::world::{Event, NodeId, World};

/// How long a link between hosts is silent before it counts as broken.
pub const IDLE_MS: u64 = TIMEOUT_MS * 4 / 5;
const SLOWEST_REDIAL_MS: u64 = 250;

/// Whom a node dials. The dispatcher is at one address, whichever process it is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Target {
    Dispatcher,
    Server(ComponentId, NodeId),
}

/// A link, as a node knows it.
#[derive(Clone, Copy, Debug)]
pub enum Peer {
    Dialled(Target),
    Accepted(LinkId),
}

#[derive(Debug)]
#[expect(clippy::large_enum_variant, reason = "nearly all are frames")]
pub enum Signal {
    Up,
    Frame(Frame),
    Down { is_local: bool },
}

struct Link {
    /// The caller first.
    ends: [NodeId; 2],
    target: Target,
    is_open: [bool; 2],
    /// When the last thing sent to each end arrives.
    busy_until_ms: [u64; 2],
    /// Frames that would arrive after this do not.
    broken_at_ms: Option<u64>,
}

#[derive(Default)]
pub struct Network {
    links: Vec<Link>,
    /// The link that each caller has made, and whether it knows of it yet.
    dials: BTreeMap<(NodeId, Target), Option<(usize, bool)>>,
    /// A node, the one that it cannot reach or `None` for all, and until when.
    cuts: Vec<(NodeId, Option<NodeId>, u64)>,
}

pub fn node_of(server: &Server) -> NodeId {
    node_at(&server.address)
}

pub fn node_at(address: &Address) -> NodeId {
    address.unix.as_ref().and_then(|name| name.parse().ok()).expect("addresses are node numbers")
}

impl World {
    pub fn can_reach(&self, from: NodeId, to: NodeId) -> bool {
        let parts = |&(one, other, until_ms): &(NodeId, Option<NodeId>, u64)| {
            let is_between = |near, far| one == near && other.is_none_or(|other| other == far);
            until_ms > self.now_ms && (is_between(from, to) || is_between(to, from))
        };
        self.nodes[to].is_alive && !self.network.cuts.iter().any(parts)
    }

    /// Whether a partition has ever been between these two alone.
    pub fn were_parted(&self, one: NodeId, other: NodeId) -> bool {
        let pairs = [(one, Some(other)), (other, Some(one))];
        self.network.cuts.iter().any(|&(near, far, _)| pairs.contains(&(near, far)))
    }

    pub fn dial(&mut self, node: NodeId, target: Target) {
        if let std::collections::btree_map::Entry::Vacant(place) =
            self.network.dials.entry((node, target))
        {
            place.insert(None);
            self.schedule(0, node, Event::Dial(target, 5));
        }
    }

    /// Dials those of `wanted` that are new, and hangs up on all other servers.
    pub fn keep_links(&mut self, node: NodeId, wanted: BTreeSet<Target>) {
        let own =
            self.network.dials.range((node, Target::Dispatcher)..(node + 1, Target::Dispatcher));
        let old = own
            .map(|((_, target), _)| *target)
            .filter(|target| *target != Target::Dispatcher && !wanted.contains(target));
        for target in old.collect::<Vec<_>>() {
            if let Some((link, _)) = self.network.dials.remove(&(node, target)).flatten() {
                self.network.links[link].is_open[0] = false;
                self.break_link(link, 0, false);
            }
        }
        wanted.into_iter().for_each(|target| self.dial(node, target));
    }

    pub fn try_dial(&mut self, node: NodeId, target: Target, pause_ms: u64) {
        if self.network.dials.get(&(node, target)) != Some(&None) {
            return;
        }
        let server = match target {
            Target::Dispatcher => self.dispatcher,
            Target::Server(_, server) => server,
        };
        if !self.can_reach(node, server) {
            return self.schedule(
                pause_ms,
                node,
                Event::Dial(target, SLOWEST_REDIAL_MS.min(2 * pause_ms)),
            );
        }
        let link = self.network.links.len();
        self.network.links.push(Link {
            ends: [node, server],
            target,
            is_open: [true; 2],
            busy_until_ms: [0; 2],
            broken_at_ms: None,
        });
        self.network.dials.insert((node, target), Some((link, false)));
        self.carry(link, 0, Signal::Up);
    }

    fn carry(&mut self, index: usize, to: usize, signal: Signal) {
        let link = &mut self.network.links[index];
        let is_mirror = link.ends.iter().all(|&end| self.nodes[end].role == Role::ChannelMemory);
        let latency_ms =
            if is_mirror { self.scenario.mirror_latency_ms } else { self.scenario.latency_ms };
        let at_ms =
            link.busy_until_ms[to].max(self.now_ms + self.random.random_range(0..=latency_ms));
        link.busy_until_ms[to] = at_ms;
        let node = link.ends[to];
        self.schedule(
            at_ms - self.now_ms,
            node,
            Event::Arrive { link: index, end: to, at_ms, signal },
        );
    }

    fn link_of(&self, node: NodeId, peer: Peer) -> Option<(usize, usize)> {
        let (link, end) = match peer {
            Peer::Dialled(target) => (
                self.network.dials.get(&(node, target)).copied()?.filter(|(_, is_up)| *is_up)?.0,
                0,
            ),
            Peer::Accepted(LinkId(link)) => (link as usize, 1),
        };
        self.network.links[link].is_open[end].then_some((link, end))
    }

    pub fn is_up(&self, node: NodeId, target: Target) -> bool {
        self.link_of(node, Peer::Dialled(target)).is_some()
    }

    /// Dropped if the link is down.
    pub fn send(&mut self, node: NodeId, peer: Peer, frame: impl Into<Frame>) {
        let frame = frame.into();
        let is_of_paths = matches!(frame.message, Message::Order(Order::Places(_)));
        if let Some((link, end)) = self.link_of(node, peer)
            && (self.scenario.has_paths || !is_of_paths)
        {
            self.carry(link, 1 - end, Signal::Frame(frame));
        }
    }

    pub fn send_to_server(&mut self, node: NodeId, server: ComponentId, frame: Frame) {
        let mut known = self
            .network
            .dials
            .range((node, Target::Server(server, 0))..=(node, Target::Server(server, NodeId::MAX)));
        if let Some((&(_, target), _)) = known.next() {
            self.send(node, Peer::Dialled(target), frame);
        }
    }

    pub fn reaches_anyone(&self, node: NodeId) -> bool {
        let mut own =
            self.network.dials.range((node, Target::Dispatcher)..(node + 1, Target::Dispatcher));
        own.any(|(&(_, target), _)| self.is_up(node, target))
    }

    pub fn unreached(&self, node: NodeId) -> Vec<ComponentId> {
        let own =
            self.network.dials.range((node, Target::Dispatcher)..(node + 1, Target::Dispatcher));
        let down = own.map(|((_, target), _)| *target).filter(|&target| !self.is_up(node, target));
        down.filter_map(|target| if let Target::Server(id, _) = target { Some(id) } else { None })
            .collect()
    }

    pub fn close(&mut self, node: NodeId, link: LinkId) {
        if let Some((link, _)) = self.link_of(node, Peer::Accepted(link)) {
            self.break_link(link, 0, self.scenario.is_local);
        }
    }

    /// The ends hear of it within `notice_ms`.
    pub fn break_link(&mut self, index: usize, notice_ms: u64, is_local: bool) {
        let link = &mut self.network.links[index];
        if link.broken_at_ms.is_some() {
            return;
        }
        let last_ms =
            link.busy_until_ms.into_iter().fold(self.now_ms, u64::max).min(self.now_ms + 200);
        let broken_at_ms =
            *link.broken_at_ms.insert(self.random.random_range(self.now_ms..=last_ms));
        for (end, node) in link.ends.into_iter().enumerate() {
            let delay_ms = self.random.random_range(0..=notice_ms.max(broken_at_ms - self.now_ms));
            self.schedule(
                delay_ms,
                node,
                Event::Arrive { link: index, end, at_ms: 0, signal: Signal::Down { is_local } },
            );
        }
    }

    /// The links that are whole, with their ends.
    pub fn links(&self) -> impl Iterator<Item = (usize, [NodeId; 2])> {
        let whole =
            self.network.links.iter().enumerate().filter(|(_, link)| link.broken_at_ms.is_none());
        whole.map(|(index, link)| (index, link.ends))
    }

    /// Holds up what goes to one end: 0 is the caller.
    pub fn stall_link(&mut self, link: usize, end: usize, for_ms: u64) {
        let busy_until_ms = &mut self.network.links[link].busy_until_ms[end];
        *busy_until_ms = (self.now_ms + for_ms).max(*busy_until_ms);
    }

    pub fn cut_off(&mut self, node: NodeId, from: Option<NodeId>, for_ms: u64) {
        self.network.cuts.push((node, from, self.now_ms + for_ms));
        let across = self.links().filter(|(_, ends)| {
            ends.contains(&node) && from.is_none_or(|from| ends.contains(&from))
        });
        for (link, _) in across.collect::<Vec<_>>() {
            self.break_link(link, IDLE_MS, false);
        }
    }

    /// What the node is to hear, if anything, and from which node.
    pub fn arrive(
        &mut self,
        index: usize,
        end: usize,
        at_ms: u64,
        signal: &Signal,
    ) -> Option<(Peer, NodeId)> {
        let link = &mut self.network.links[index];
        if !link.is_open[end] || link.broken_at_ms.is_some_and(|broken_at_ms| broken_at_ms < at_ms)
        {
            return None;
        }
        link.is_open[end] = !matches!(signal, Signal::Down { .. });
        let (target, [caller, server]) = (link.target, link.ends);
        if end == 1 {
            return Some((Peer::Accepted(LinkId(index as u64)), caller));
        }
        match signal {
            Signal::Up => drop(self.network.dials.insert((caller, target), Some((index, true)))),
            Signal::Frame(_) => {}
            Signal::Down { .. } => {
                self.network.dials.insert((caller, target), None);
                self.schedule(5, caller, Event::Dial(target, 10));
            }
        }
        Some((Peer::Dialled(target), server))
    }
}

pub fn targets<'a>(servers: impl Iterator<Item = &'a Server>) -> BTreeSet<Target> {
    servers.map(|server| Target::Server(server.id, node_of(server))).collect()
}
