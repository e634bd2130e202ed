//! Storing an image.

use std::sync::mpsc::Sender;

use bytes::Bytes;
use cmde_protocol::store::{ChunkHash, ImageKey, Reply, Request};
use cmde_protocol::{Frame, Server, codec};
use cmde_snapshot::{CHUNK_BYTES, Error};
use cmde_transport::Network;
use tokio::sync::mpsc;

use super::{CHUNKS_IN_FLIGHT, MANIFEST, Manifest, Store, in_time};
use crate::rank::{ImageFailure, StoredImage};
use crate::supervisor::{Captured, Command};

const COPIES: usize = 2;

/// The servers that have taken all of the image so far. One is enough.
struct Copies(Vec<Store>);

fn lasting(cause: String) -> ImageFailure {
    ImageFailure { cause, passing: false }
}

impl Copies {
    async fn connect(network: &Network, servers: &[Server]) -> Result<Self, ImageFailure> {
        let (mut stores, mut cause) = (Vec::new(), String::new());
        for server in servers {
            if stores.len() < COPIES {
                match Store::connect(network, server).await {
                    Ok(store) => stores.push(store),
                    Err(error) => cause = error,
                }
            }
        }
        Self::of(stores, cause)
    }

    fn of(stores: Vec<Store>, cause: String) -> Result<Self, ImageFailure> {
        if stores.is_empty() { Err(lasting(cause)) } else { Ok(Self(stores)) }
    }

    /// Leases `chunks` and sends those that are missing, and then commits if there is a `key`.
    async fn store(
        self,
        chunks: &[(ChunkHash, Bytes)],
        key: Option<ImageKey>,
    ) -> Result<Self, ImageFailure> {
        let (mut stores, mut cause) = (Vec::new(), String::new());
        for mut store in self.0 {
            match store_on(&mut store, chunks, key).await {
                Ok(()) => stores.push(store),
                Err(error) => cause = error,
            }
        }
        Self::of(stores, cause)
    }
}

async fn store_on(
    store: &mut Store,
    chunks: &[(ChunkHash, Bytes)],
    key: Option<ImageKey>,
) -> Result<(), String> {
    let unexpected = || "a checkpoint server gave a strange answer".to_owned();
    let (Reply::Missing(missing), _) =
        store.call(Request::Lease(chunks.iter().map(|(hash, _)| *hash).collect())).await?
    else {
        return Err(unexpected());
    };
    for (hash, bytes) in chunks.iter().filter(|(hash, _)| missing.contains(hash)) {
        in_time(store.0.writer.send(Frame::carrying(Request::Put(*hash), bytes.clone()))).await?;
    }
    match key {
        Some(key) if store.call(Request::Commit(key)).await?.0 != Reply::Durable => {
            Err(unexpected())
        }
        _ => Ok(()),
    }
}

/// Has the rank's thread take an image, and returns once that is durable.
pub async fn upload(
    network: Network,
    servers: Vec<Server>,
    key: ImageKey,
    supervisor: Sender<Command>,
) -> Result<StoredImage, ImageFailure> {
    let failed = |error: Error| ImageFailure {
        passing: matches!(error, Error::NotNow(_) | Error::Ended),
        cause: error.to_string(),
    };
    let mut copies = Copies::connect(&network, &servers).await?;
    let (sink, mut captured) = mpsc::channel(CHUNKS_IN_FLIGHT);
    supervisor.send(Command::Capture(sink)).map_err(|_| failed(Error::Ended))?;
    let (mut chunks, mut batch, mut total_bytes) = (Vec::new(), Vec::new(), 0);
    let description = loop {
        match captured.recv().await.unwrap_or(Captured::Failed(Error::Ended)) {
            Captured::Failed(error) => return Err(failed(error)),
            Captured::Done(description) => break description,
            Captured::Chunk(extent, hash, bytes) => {
                total_bytes += bytes.len() as u64;
                chunks.push((extent, hash));
                batch.push((hash, bytes));
            }
        }
        if batch.len() == CHUNKS_IN_FLIGHT {
            copies = copies.store(&std::mem::take(&mut batch), None).await?;
        }
    };
    let sealed = Bytes::from(codec::seal(MANIFEST, &Manifest { description, chunks }, &[]));
    let parts: Vec<(ChunkHash, Bytes)> = sealed
        .chunks(CHUNK_BYTES)
        .map(|part| (blake3::hash(part).into(), sealed.slice_ref(part)))
        .collect();
    let manifest = parts.iter().map(|(hash, _)| *hash).collect();
    batch.extend(parts);
    copies.store(&batch, Some(key)).await?;
    Ok(StoredImage { manifest, bytes: total_bytes })
}
