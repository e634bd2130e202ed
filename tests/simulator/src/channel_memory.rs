//! A channel memory's shell, and a disk that can be full.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::io;
use std::rc::Rc;

use bytes::Bytes;
use cmde_channel_memory::{Action, ChannelMemory, Spill, Spilled};
use cmde_protocol::channel::{Mirror, Request};
use cmde_protocol::{ChannelId, Frame, Message};

use crate::checkers;
use crate::network::{Peer, Signal, Target, targets};
use crate::world::{NodeId, World};

/// Whether each node's disk is full.
pub type Disks = BTreeMap<NodeId, Disk>;

#[derive(Clone, Default)]
pub struct Disk(Rc<Cell<bool>>);

struct OnDisk(Bytes);

impl Spill for Disk {
    fn store(&mut self, bytes: &[u8]) -> io::Result<Box<dyn Spilled>> {
        if self.0.get() {
            return Err(io::ErrorKind::StorageFull.into());
        }
        Ok(Box::new(OnDisk(Bytes::copy_from_slice(bytes))))
    }
}

impl Spilled for OnDisk {
    fn load(&self) -> io::Result<Bytes> {
        Ok(self.0.clone())
    }
}

/// The one channel that a signal can change. Checking all would be quadratic in the job's size.
fn channel_of(signal: &Signal) -> Option<ChannelId> {
    let Signal::Frame(Frame { message, .. }) = signal else { return None };
    if let Message::ChannelRequest(Request { channel, .. })
    | Message::Mirror(Mirror { channel, .. }) = message
    {
        return Some(*channel);
    }
    None
}

impl World {
    pub fn new_channel_memory(&mut self, node: NodeId) -> ChannelMemory {
        ChannelMemory::new(Box::new(self.disk.entry(node).or_default().clone()))
    }

    pub fn channel_memory_hears(
        &mut self,
        node: NodeId,
        memory: &mut ChannelMemory,
        peer: Peer,
        signal: Signal,
    ) {
        self.disk[&node].0.set(self.nodes[node].disk_full_until_ms > self.now_ms);
        let (mut is_large, channel) = (false, channel_of(&signal));
        match (peer, signal) {
            (Peer::Dialled(Target::Dispatcher), Signal::Up) => self.report_join(node, Vec::new()),
            (Peer::Dialled(Target::Server(server, _)), Signal::Up) => {
                memory.handle_connected(server)
            }
            (Peer::Dialled(target), Signal::Frame(Frame { message, .. })) => {
                match (target, message) {
                    (Target::Dispatcher, Message::Order(order)) => {
                        memory.handle_order(order);
                        self.keep_links(node, targets(memory.peers()));
                    }
                    (Target::Server(server, _), Message::Mirror(answer)) => {
                        memory.handle_answer(server, answer)
                    }
                    other => unreachable!("a channel memory was sent {other:?}"),
                }
            }
            (Peer::Accepted(link), Signal::Frame(frame)) => {
                is_large = frame.payload.len() > 4096;
                memory.handle_frame(link, frame)
            }
            (Peer::Accepted(link), Signal::Down { .. }) => memory.handle_link_down(link),
            // A dialled link is made again, and what it has lost is sent again when it is up.
            (Peer::Dialled(Target::Dispatcher | Target::Server(..)), Signal::Down { .. }) => {}
            (Peer::Accepted(_), Signal::Up) => {
                unreachable!("only a caller hears that a link is up")
            }
        }
        for action in memory.take_actions() {
            match action {
                Action::Send(link, frame) => self.send(node, Peer::Accepted(link), frame),
                Action::ToMirror(server, frame) => self.send_to_server(node, server, frame),
                Action::Report(report) => self.report(node, report),
                Action::Close(link) => self.close(node, link),
            }
        }
        match channel {
            Some(channel) => memory.check_invariants_of(channel),
            None => memory.check_invariants(),
        }
        if is_large {
            checkers::logs_are_bounded(self, node, memory);
        }
    }
}
