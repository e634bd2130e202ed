//! Fetching an image. Each chunk is checked against its name, and any server may supply it.

use std::collections::VecDeque;

use bytes::Bytes;
use cmde_protocol::Rank;
use cmde_protocol::store::{ChunkHash, Reply, Request};
use cmde_transport::{StoreLink, Stores};
use tokio::sync::mpsc::Sender;

use super::{Manifest, in_order_for};
use crate::supervisor::{Fetched, Notice};

struct Sources {
    /// The one that gave the last chunk is first.
    stores: VecDeque<StoreLink>,
    /// Why a server that might have the image could not be asked.
    out_of_reach: Option<String>,
}

impl Sources {
    async fn connect(stores: &Stores, rank: Rank) -> Self {
        let servers = in_order_for(stores, rank, 0).concat();
        let awaited = stores
            .listed
            .borrow()
            .awaits_return
            .then_some("a checkpoint server that may have it is lost");
        let none = servers
            .is_empty()
            .then_some("no checkpoint server is up")
            .or(awaited)
            .map(String::from);
        let mut sources = Self { stores: VecDeque::new(), out_of_reach: none };
        for server in &servers {
            match stores.connect(server).await {
                Ok(store) => sources.stores.push_back(store),
                Err(cause) => sources.out_of_reach = Some(cause),
            }
        }
        sources
    }

    async fn get(&mut self, hash: ChunkHash) -> Result<Bytes, Notice> {
        for _ in 0..self.stores.len() {
            let Some(mut store) = self.stores.pop_front() else { break };
            match store.call(Request::Get(hash)).await {
                Ok((Reply::Chunk, bytes)) if blake3::hash(&bytes) == hash => {
                    self.stores.push_front(store);
                    return Ok(bytes);
                }
                Ok(_) => self.stores.push_back(store),
                Err(cause) => self.out_of_reach = Some(cause),
            }
        }
        // An image is given up only when every server that is up has been asked.
        Err(match self.out_of_reach.take() {
            Some(cause) => Notice::ImageOutOfReach(cause),
            None => Notice::DamagedImage(
                "a chunk of it is missing or damaged on every checkpoint server".into(),
            ),
        })
    }
}

pub async fn download_chunk(stores: Stores, rank: Rank, hash: ChunkHash) -> Notice {
    Sources::connect(&stores, rank)
        .await
        .get(hash)
        .await
        .map_or_else(|failure| failure, Notice::Chunk)
}

pub async fn download(stores: Stores, rank: Rank, manifest: Vec<ChunkHash>, sink: Sender<Fetched>) {
    let mut sources = Sources::connect(&stores, rank).await;
    let send = async |part| sink.send(part).await.map_err(|_| Notice::KilledAtLaunch);
    let outcome = async {
        let mut sealed = Vec::new();
        for hash in manifest {
            sealed.extend_from_slice(&sources.get(hash).await?);
        }
        let Manifest { description, chunks } =
            Manifest::open(&sealed).map_err(|error| Notice::DamagedImage(error.to_string()))?;
        send(Fetched::Description(description)).await?;
        for (extent, hash) in chunks {
            send(Fetched::Chunk(extent, sources.get(hash).await?)).await?;
        }
        Ok(Fetched::Done)
    };
    // If the thread has stopped listening, it has its own failure to tell.
    let _ = send(outcome.await.unwrap_or_else(Fetched::Failed)).await;
}
