//! Fetching an image. Each chunk is checked against its name, and any server may supply it.

use std::collections::VecDeque;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;

use bytes::Bytes;
use cmde_protocol::limits::PAYLOAD_BYTES;
use cmde_protocol::pool::Buffer;
use cmde_protocol::store::{ChunkHash, Reply, Request, Shelf};
use cmde_protocol::{ComponentId, Rank};
use cmde_transport::{StoreLink, Stores};
use tokio::sync::mpsc::Sender;

use super::{CHUNKS_IN_FLIGHT, Manifest, Turns, in_order_for};
use crate::process::Notice;
use crate::supervisor::Fetched;

/// From the disk of a server on this host.
const READS_AT_ONCE: usize = 3;

#[derive(Debug)]
pub enum Missing {
    /// A checkpoint server that may have it does not answer. It is named if no link to it can be made.
    OutOfReach(String, Option<ComponentId>),
    Damaged(String),
}

impl From<Missing> for Notice {
    fn from(missing: Missing) -> Self {
        match missing {
            Missing::OutOfReach(cause, server) => {
                let reason = format!("its image is out of reach: {cause}");
                match server {
                    Some(server) => Self::Unreached(server, reason),
                    None => Self::Delayed(reason),
                }
            }
            Missing::Damaged(cause) => Self::DamagedImage(cause),
        }
    }
}

pub struct Sources {
    /// The one that gave the last chunk is first.
    stores: VecDeque<StoreLink>,
    /// Why a server that might have the image could not be asked.
    out_of_reach: Option<Missing>,
}

impl Sources {
    pub async fn connect(stores: &Stores, rank: Rank) -> Self {
        let servers = in_order_for(stores, rank, 0).concat();
        let awaits_return = stores.listed.borrow().awaits_return;
        let awaited = awaits_return.then_some("a checkpoint server that may have it is lost");
        let none = servers.is_empty().then_some("no checkpoint server is up").or(awaited);
        let out_of_reach = none.map(|cause| Missing::OutOfReach(cause.into(), None));
        let mut sources = Self { stores: VecDeque::new(), out_of_reach };
        for server in &servers {
            match stores.connect(server).await {
                Ok(store) => sources.stores.push_back(store),
                Err(cause) => {
                    sources.out_of_reach = Some(Missing::OutOfReach(cause, Some(server.id)))
                }
            }
        }
        sources
    }

    async fn get(&mut self, hash: ChunkHash) -> Result<Bytes, Missing> {
        for _ in 0..self.stores.len() {
            let Some(mut store) = self.stores.pop_front() else { break };
            match store.call(Request::Get(hash)).await {
                Ok((Reply::Chunk, bytes)) if blake3::hash(&bytes) == hash => {
                    self.stores.push_front(store);
                    return Ok(bytes);
                }
                Ok(_) => self.stores.push_back(store),
                Err(cause) => self.out_of_reach = Some(Missing::OutOfReach(cause, None)),
            }
        }
        // An image is given up only when every server that is up has been asked.
        let damaged = "a chunk of it is missing or damaged on every checkpoint server";
        Err(self.out_of_reach.take().unwrap_or(Missing::Damaged(damaged.into())))
    }

    /// Keeps these from being freed, for as long as this lives.
    pub async fn lease(&mut self, chunks: Vec<ChunkHash>) {
        for store in &mut self.stores {
            // A failure shows when the chunks are asked for.
            let _ = store.call(Request::Lease(chunks.clone())).await;
        }
    }

    pub async fn manifest(&mut self, chunks: &[ChunkHash]) -> Result<Manifest, Missing> {
        let mut sealed = Vec::new();
        for hash in chunks {
            sealed.extend_from_slice(&self.get(*hash).await?);
        }
        Manifest::open(&sealed).map_err(|error| Missing::Damaged(error.to_string()))
    }

    /// Gives `take` each chunk in turn, until it returns false. One server is asked for several
    /// ahead, for as long as it has them.
    pub async fn each(
        &mut self,
        mut chunks: &[ChunkHash],
        mut take: impl AsyncFnMut(Bytes) -> bool,
    ) -> Result<(), Missing> {
        if let Some(store) = self.stores.front_mut()
            && let Ok((Reply::Shelf(shelf), _)) = store.call(Request::Locate).await
        {
            let (mut unread, mut reads) = (chunks.iter(), VecDeque::new());
            loop {
                let read = |&hash| {
                    let shelf = shelf.clone();
                    tokio::task::spawn_blocking(move || from_shelf(&shelf, hash))
                };
                reads.extend(unread.by_ref().take(READS_AT_ONCE - reads.len()).map(read));
                // The server is asked for the rest, and so learns of the damage.
                let Some(read) = reads.pop_front() else { break };
                let Ok(Some(bytes)) = read.await else { break };
                chunks = if take(bytes).await { &chunks[1..] } else { return Ok(()) };
            }
        }
        while !chunks.is_empty() {
            if let Some(mut store) = self.stores.pop_front() {
                let (mut asked, mut is_sound) = (0, true);
                let outcome: Result<bool, String> = async {
                    loop {
                        while is_sound && asked < chunks.len().min(CHUNKS_IN_FLIGHT) {
                            store.send(Request::Get(chunks[asked]), Bytes::new()).await?;
                            asked += 1;
                        }
                        let Some(left) = asked.checked_sub(1) else { return Ok(true) };
                        let (reply, bytes) = store.receive().await?;
                        is_sound =
                            is_sound && reply == Reply::Chunk && blake3::hash(&bytes) == chunks[0];
                        (asked, chunks) = (left, &chunks[usize::from(is_sound)..]);
                        if is_sound && !take(bytes).await {
                            return Ok(false);
                        }
                    }
                }
                .await;
                match outcome {
                    Ok(true) => self.stores.push_front(store),
                    Ok(false) => break,
                    Err(cause) => self.out_of_reach = Some(Missing::OutOfReach(cause, None)),
                }
            }
            let Some((hash, rest)) = chunks.split_first() else { break };
            chunks = if take(self.get(*hash).await?).await { rest } else { &[] };
        }
        Ok(())
    }
}

fn from_shelf(shelf: &Shelf, hash: ChunkHash) -> Option<Bytes> {
    let name = blake3::Hash::from_bytes(hash).to_hex();
    let file = File::open(Path::new(&shelf.directory).join(name.as_str())).ok()?;
    let len = file.metadata().ok()?.len().checked_sub(shelf.offset);
    let len = len.filter(|&len| len <= PAYLOAD_BYTES as u64)?;
    let mut buffer = Buffer::new(len as usize);
    file.read_exact_at(buffer.as_mut(), shelf.offset).ok()?;
    Some(buffer.freeze()).filter(|bytes| blake3::hash(bytes) == hash)
}

pub async fn download_chunk(stores: Stores, rank: Rank, hash: ChunkHash) -> Notice {
    Sources::connect(&stores, rank).await.get(hash).await.map_or_else(Notice::from, Notice::Chunk)
}

pub async fn download(
    stores: Stores,
    turns: Turns,
    rank: Rank,
    manifest: Vec<ChunkHash>,
    sink: Sender<Fetched>,
) {
    let mut sources = Sources::connect(&stores, rank).await;
    let outcome = async {
        let manifest = sources.manifest(&manifest).await?;
        let chunks = manifest.chunks();
        // If the thread has stopped listening, it has its own failure to tell.
        let _ = sink.send(Fetched::Manifest(Box::new(manifest))).await;
        // The turn lasts from when the thread has taken the manifest until it has taken all chunks.
        let is_drained = async || drop(sink.reserve_many(CHUNKS_IN_FLIGHT).await);
        is_drained().await;
        let (_turn, sink) = (turns.for_downloading().await, sink.clone());
        let take = async move |chunk| sink.send(Fetched::Chunk(chunk)).await.is_ok();
        sources.each(&chunks, take).await?;
        is_drained().await;
        Ok::<_, Missing>(())
    };
    if let Err(missing) = outcome.await {
        let _ = sink.send(Fetched::Failed(missing.into())).await;
    }
}
