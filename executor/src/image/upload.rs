//! Storing an image, and for a savepoint the messages that were on their way to its rank.

use std::sync::mpsc::Sender;

use bytes::Bytes;
use cmde_protocol::store::{ChunkHash, IMAGE_COPIES, ImageKey, Reply, Request};
use cmde_protocol::{ImageId, Life, Rank, SavepointId, codec};
use cmde_snapshot::{CHUNK_BYTES, Error};
use cmde_transport::{StoreLink, Stores};
use tokio::sync::mpsc;

use super::{CHUNKS_IN_FLIGHT, Manifest, in_order_for};
use crate::rank::{ImageFailure, StoredImage};
use crate::supervisor::{Captured, Command, Notice, Notices};

/// A chunk of messages, and whether it is the last.
pub type InFlight = (Option<(ChunkHash, Bytes)>, bool);

/// The servers that have taken all of the image so far. One is enough.
struct Copies(Vec<StoreLink>);

impl Copies {
    async fn connect(stores: &Stores, rank: Rank, failures: usize) -> Result<Self, ImageFailure> {
        let [staying, leaving] = in_order_for(stores, rank, failures);
        let (mut copies, mut cause) = (Self(Vec::new()), "no checkpoint server is up".to_owned());
        for server in if staying.is_empty() { leaving } else { staying } {
            if copies.0.len() < IMAGE_COPIES {
                match stores.connect(&server).await {
                    Ok(store) => copies.0.push(store),
                    Err(error) => cause = error,
                }
            }
        }
        copies.any_left(cause).map(|()| copies)
    }

    fn any_left(&self, cause: String) -> Result<(), ImageFailure> {
        if self.0.is_empty() { Err(ImageFailure { cause, passing: false }) } else { Ok(()) }
    }

    /// Leases `chunks` and sends those that are missing, and then commits if there is a `key`.
    async fn store(
        &mut self,
        chunks: &[(ChunkHash, Bytes)],
        key: Option<ImageKey>,
    ) -> Result<(), ImageFailure> {
        let mut cause = String::new();
        for mut store in std::mem::take(&mut self.0) {
            match store_on(&mut store, chunks, key).await {
                Ok(()) => self.0.push(store),
                Err(error) => cause = error,
            }
        }
        self.any_left(cause)
    }
}

async fn store_on(
    store: &mut StoreLink,
    chunks: &[(ChunkHash, Bytes)],
    key: Option<ImageKey>,
) -> Result<(), String> {
    let lease = Request::Lease(chunks.iter().map(|(hash, _)| *hash).collect());
    let (Reply::Missing(missing), _) = store.call(lease).await? else {
        return Err(store.strange());
    };
    for (hash, bytes) in chunks.iter().filter(|(hash, _)| missing.contains(hash)) {
        store.send(Request::Put(*hash), bytes.clone()).await?;
    }
    match key {
        Some(key) if store.call(Request::Commit(key)).await?.0 != Reply::Durable => {
            Err(store.strange())
        }
        _ => Ok(()),
    }
}

/// Has the rank's thread take an image, and tells when that is durable. `failures` counts the
/// uploads that have failed before.
pub async fn upload(
    stores: Stores,
    id: ImageId,
    failures: usize,
    supervisor: Sender<Command>,
    savepoint: Option<(SavepointId, mpsc::UnboundedReceiver<InFlight>)>,
    notices: Notices,
) {
    let (image, mut copies) =
        match store_image(&stores, notices.life, id, failures, supervisor).await {
            Ok(stored) => stored,
            Err(failure) => return notices.send(Notice::ImageStored(Err(failure))),
        };
    notices.send(Notice::ImageStored(Ok(image)));
    let Some((savepoint, mut in_flight)) = savepoint else { return };
    // The links still lease the image's chunks, so the second name covers those too.
    while let Some((chunk, is_last)) = in_flight.recv().await {
        let key = is_last.then_some(ImageKey::Saved { savepoint, rank: notices.life.rank });
        let outcome = copies.store(chunk.as_slice(), key).await;
        notices.send(Notice::InFlightStored(savepoint, outcome.map_err(|failure| failure.cause)));
    }
}

async fn store_image(
    stores: &Stores,
    Life { attempt, rank, .. }: Life,
    id: ImageId,
    failures: usize,
    supervisor: Sender<Command>,
) -> Result<(StoredImage, Copies), ImageFailure> {
    let failed = |error: Error| ImageFailure {
        passing: matches!(error, Error::NotNow(_) | Error::Ended),
        cause: error.to_string(),
    };
    let mut copies = Copies::connect(stores, rank, failures).await?;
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
            copies.store(&std::mem::take(&mut batch), None).await?;
        }
    };
    let sealed = Bytes::from(codec::seal(Manifest::FORMAT, &Manifest { description, chunks }, &[]));
    let parts: Vec<(ChunkHash, Bytes)> = sealed
        .chunks(CHUNK_BYTES)
        .map(|part| (blake3::hash(part).into(), sealed.slice_ref(part)))
        .collect();
    let manifest = parts.iter().map(|(hash, _)| *hash).collect();
    batch.extend(parts);
    copies.store(&batch, Some(ImageKey::Image { attempt, rank, id })).await?;
    Ok((StoredImage { manifest, bytes: total_bytes }, copies))
}
