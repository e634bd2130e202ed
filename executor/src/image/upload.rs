//! Storing an image, and for a savepoint the messages that were on their way to its rank.

use std::collections::BTreeSet;
use std::sync::mpsc::Sender;

use bytes::Bytes;
use cmde_protocol::store::{ChunkHash, IMAGE_COPIES, ImageKey, Reply, Request};
use cmde_protocol::{ImageId, Incarnation, Rank, codec};
use cmde_snapshot::{CHUNK_BYTES, Error, Layer};
use cmde_transport::{StoreLink, Stores};
use tokio::sync::mpsc;

use super::{CHUNKS_IN_FLIGHT, Manifest, in_order_for};
use crate::capture::Captured;
use crate::process::{Notice, Occasion};
use crate::rank::{ImageFailure, StoredImage};
use crate::supervisor::{Command, Notices};

/// A chunk of messages, and whether it is the last.
pub type InFlight = (Option<(ChunkHash, Bytes)>, bool);

/// A chunk comes without its bytes if the servers should have it from the last image.
type Chunk = (ChunkHash, Option<Bytes>);

/// Leases are asked for in batches of this many, or of [`CHUNKS_IN_FLIGHT`] that have their bytes.
const LEASED_AT_ONCE: usize = 4096;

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
    async fn store(&mut self, chunks: &[Chunk], key: Option<ImageKey>) -> Result<(), ImageFailure> {
        let mut cause = String::new();
        for mut store in std::mem::take(&mut self.0) {
            match store_on(&mut store, chunks, key).await {
                Ok(true) => self.0.push(store),
                Ok(false) => {
                    let cause = "a checkpoint server lacks its last image".into();
                    return Err(ImageFailure { cause, passing: true });
                }
                Err(error) => cause = error,
            }
        }
        self.any_left(cause)
    }
}

/// False if the server lacks a chunk whose bytes are not at hand.
async fn store_on(
    store: &mut StoreLink,
    chunks: &[Chunk],
    key: Option<ImageKey>,
) -> Result<bool, String> {
    let lease = Request::Lease(chunks.iter().map(|(hash, _)| *hash).collect());
    let (Reply::Missing(missing), _) = store.call(lease).await? else {
        return Err(store.strange());
    };
    for hash in BTreeSet::from_iter(missing) {
        let bytes = chunks.iter().find_map(|(name, bytes)| bytes.clone().filter(|_| *name == hash));
        let Some(bytes) = bytes else { return Ok(false) };
        store.send(Request::Put(hash), bytes).await?;
    }
    match key {
        Some(key) if store.call(Request::Commit(key)).await?.0 != Reply::Durable => {
            Err(store.strange())
        }
        _ => Ok(true),
    }
}

/// Has the rank's thread take an image, and tells when that is durable.
pub async fn upload(
    stores: Stores,
    id: ImageId,
    supervisor: Sender<Command>,
    occasion: Occasion,
    mut in_flight: mpsc::UnboundedReceiver<InFlight>,
    notices: Notices,
) {
    let savepoint = occasion.savepoint;
    let (image, mut copies) =
        match store_image(&stores, notices.incarnation, id, supervisor, occasion).await {
            Ok(stored) => stored,
            Err(failure) => return notices.send(Notice::ImageStored(Err(failure))),
        };
    notices.send(Notice::ImageStored(Ok(image)));
    let Some(savepoint) = savepoint else { return };
    // The links still lease the image's chunks, so the second name covers those too.
    while let Some((chunk, is_last)) = in_flight.recv().await {
        let key = is_last.then_some(ImageKey::Saved { savepoint, rank: notices.incarnation.rank });
        let outcome =
            copies.store(chunk.map(|(hash, bytes)| (hash, Some(bytes))).as_slice(), key).await;
        notices.send(Notice::InFlightStored(savepoint, outcome.map_err(|failure| failure.cause)));
    }
}

async fn store_image(
    stores: &Stores,
    Incarnation { attempt, rank, .. }: Incarnation,
    id: ImageId,
    supervisor: Sender<Command>,
    occasion: Occasion,
) -> Result<(StoredImage, Copies), ImageFailure> {
    let failed = |error: Error| ImageFailure {
        passing: matches!(error, Error::NotNow(_) | Error::Ended),
        cause: error.to_string(),
    };
    let mut copies = Copies::connect(stores, rank, occasion.failed_uploads).await?;
    let (sink, mut captured) = mpsc::channel(CHUNKS_IN_FLIGHT);
    supervisor.send(Command::Capture(occasion, sink)).map_err(|_| failed(Error::Ended))?;
    let (mut layers, mut batch, mut fresh) = (Vec::new(), Vec::new(), 0);
    let manifest = loop {
        match captured.recv().await.unwrap_or(Captured::Failed(Error::Ended)) {
            Captured::Failed(error) => return Err(failed(error)),
            Captured::Done(manifest) => break Manifest { layers, ..*manifest },
            Captured::EndOfTurn(_turn) => {
                if std::mem::take(&mut fresh) > 0 {
                    copies.store(&std::mem::take(&mut batch), None).await?;
                }
            }
            Captured::Layer(layer, bytes) => {
                fresh += usize::from(bytes.is_some());
                batch.push((layer.chunk, bytes));
                layers.push(layer);
            }
            Captured::OfAFile(hash, bytes) => {
                fresh += usize::from(bytes.is_some());
                batch.push((hash, bytes));
            }
        }
        if fresh == CHUNKS_IN_FLIGHT || batch.len() == LEASED_AT_ONCE {
            copies.store(&std::mem::take(&mut batch), None).await?;
            fresh = 0;
        }
    };
    let bytes = manifest.layers.iter().map(Layer::bytes).sum();
    let sealed = Bytes::from(codec::seal(Manifest::FORMAT, &manifest, &[]));
    let named = |part| (blake3::hash(part).into(), Some(sealed.slice_ref(part)));
    let parts: Vec<Chunk> = sealed.chunks(CHUNK_BYTES).map(named).collect();
    let manifest = parts.iter().map(|(hash, _)| *hash).collect();
    batch.extend(parts);
    copies.store(&batch, Some(ImageKey::Image { attempt, rank, id })).await?;
    Ok((StoredImage { manifest, bytes }, copies))
}
