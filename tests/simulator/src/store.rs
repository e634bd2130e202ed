//! A checkpoint server: its real catalogue over a modelled disk. An image is one chunk, and moves
//! in one step.

use std::collections::BTreeMap;
use std::rc::Rc;

use bytes::Bytes;
use cmde_checkpoint_server::{Catalogue, Chunks};
use cmde_protocol::control::{Order, Stores};
use cmde_protocol::store::{ChunkHash, IMAGE_COPIES, ImageKey};
use cmde_protocol::{ComponentId, Frame, Message};

use crate::network::{Signal, node_of};
use crate::process::Process;
use crate::world::{Event, Machine, NodeId, World};

#[derive(Clone)]
pub enum Chunk {
    Image(Rc<Process>),
    Fragments(Bytes),
    Damaged,
}

#[derive(Default)]
pub struct Store {
    pub catalogue: Catalogue,
    pub disk: BTreeMap<ChunkHash, Chunk>,
}

pub enum Missing {
    /// With the server that did not answer, if one was asked.
    OutOfReach(Option<ComponentId>),
    Everywhere,
}

impl Store {
    fn commit(&mut self, key: ImageKey, chunks: &[(ChunkHash, Chunk)]) {
        for (hash, chunk) in chunks {
            self.disk.entry(*hash).or_insert_with(|| chunk.clone());
        }
        self.catalogue.commit(key, &chunks.iter().map(|(hash, _)| *hash).collect::<Chunks>());
    }

    fn get(&mut self, hash: ChunkHash) -> Option<Chunk> {
        if matches!(self.disk.get(&hash), Some(Chunk::Damaged)) {
            self.disk.remove(&hash);
            self.catalogue.lose(hash);
        }
        self.disk.get(&hash).cloned()
    }
}

impl World {
    pub fn store_hears(&mut self, node: NodeId, store: &mut Store, signal: Signal) {
        match signal {
            Signal::Up => {
                self.report_join(node, Vec::new());
                store.catalogue.tell_afresh();
            }
            Signal::Frame(Frame { message: Message::Order(Order::LiveImages(live)), .. }) => store
                .catalogue
                .collect(&live)
                .1
                .iter()
                .for_each(|hash| drop(store.disk.remove(hash))),
            Signal::Frame(Frame {
                message: Message::Order(Order::CopyImage { key, from }),
                ..
            }) => self.soon(60, node, Event::CopyImage(key, node_of(&from))),
            // These concern only the real server's links, which the world models.
            Signal::Frame(Frame {
                message:
                    Message::Order(
                        Order::Welcome(_) | Order::Drain { .. } | Order::Keys(_) | Order::Stores(_),
                    ),
                ..
            })
            | Signal::Down { .. } => {}
            Signal::Frame(frame) => unreachable!("a checkpoint server was sent {frame:?}"),
        }
        self.tell_news(node, store);
    }

    fn tell_news(&mut self, node: NodeId, store: &mut Store) {
        store.catalogue.take_news().into_iter().for_each(|news| self.report(node, news));
    }

    /// `None` if the server does not answer.
    fn call<T>(
        &mut self,
        from: NodeId,
        server: NodeId,
        work: impl FnOnce(&mut Store) -> T,
    ) -> Option<T> {
        let mut answer = None;
        if self.can_reach(from, server) && self.nodes[server].frozen_until_ms <= self.now_ms {
            self.with_machine(server, |world, machine| {
                if let Machine::Store(store) = machine {
                    answer = Some(work(store));
                    world.tell_news(server, store);
                }
            });
        }
        answer
    }

    fn has_room(&self, server: NodeId) -> bool {
        self.nodes[server].disk_full_until_ms <= self.now_ms
    }

    pub fn copy_image(&mut self, node: NodeId, store: &mut Store, key: ImageKey, from: NodeId) {
        let read = |source: &mut Store| {
            let hashes = source.catalogue.listing(key)?.clone();
            hashes
                .into_iter()
                .map(|hash| Some((hash, source.get(hash)?)))
                .collect::<Option<Vec<_>>>()
        };
        if let Some(chunks) = self.call(node, from, read).flatten().filter(|_| self.has_room(node))
        {
            store.commit(key, &chunks);
            self.tell_news(node, store);
            self.mark("an image was copied again");
        }
    }

    /// Tries the servers from the `first` on, and returns whether any took the image.
    pub fn upload(
        &mut self,
        node: NodeId,
        stores: &Stores,
        first: usize,
        key: ImageKey,
        chunks: &[(ChunkHash, Chunk)],
    ) -> bool {
        let servers = if stores.staying.is_empty() { &stores.leaving } else { &stores.staying };
        let mut copies = 0;
        for server in servers.iter().cycle().skip(first).take(servers.len()).map(node_of) {
            if copies < IMAGE_COPIES && self.has_room(server) {
                copies += usize::from(
                    self.call(node, server, |store| store.commit(key, chunks)).is_some(),
                );
            }
        }
        copies > 0
    }

    pub fn download(
        &mut self,
        node: NodeId,
        stores: &Stores,
        hash: ChunkHash,
    ) -> Result<Chunk, Missing> {
        let servers = Vec::from_iter(stores.staying.iter().chain(&stores.leaving));
        let mut missing = if servers.is_empty() || stores.awaits_return {
            Missing::OutOfReach(None)
        } else {
            Missing::Everywhere
        };
        for server in servers {
            match self.call(node, node_of(server), |store| store.get(hash)) {
                Some(Some(chunk)) => return Ok(chunk),
                Some(None) => {}
                None => missing = Missing::OutOfReach(Some(server.id)),
            }
        }
        Err(missing)
    }
}
