//! The medium and its catalogue together: what uploads, downloads and copies do to them.

use std::io;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use bytes::Bytes;
use cmde_protocol::store::{ChunkHash, ImageKey, LiveImages, Shelf};
use tokio::sync::{Notify, watch};
use tokio::task::JoinSet;

use crate::catalogue::{Catalogue, Chunks};
use crate::medium::{Medium, Place};

const FREED_AT_ONCE: usize = 32;
/// For each upload. A disk takes several flushes in little more than the time of one.
const WRITTEN_AT_ONCE: usize = 8;

/// Chunks are removed only under the catalogue's lock, so that a lease is never given on one that
/// is about to go.
#[derive(Clone)]
pub struct Store {
    medium: Arc<dyn Medium>,
    catalogue: Arc<Mutex<Catalogue>>,
    /// Rung when the catalogue may have news.
    pub changed: Arc<Notify>,
    /// Why the last write failed, until a whole image has been written again.
    pub trouble: watch::Sender<Option<String>>,
}

/// The chunks that one upload or copy holds, until it is dropped.
pub struct Lease {
    store: Store,
    chunks: Chunks,
    has_written: bool,
    writes: JoinSet<io::Result<()>>,
}

impl Store {
    /// It blocks.
    pub fn open(place: Place, cluster_name: &str) -> io::Result<Self> {
        let medium = place.open(cluster_name)?;
        let mut catalogue = Catalogue::default();
        for (key, chunks) in medium.listings()? {
            catalogue.commit(key, &chunks);
        }
        catalogue.check(|hash| medium.has_chunk(hash));
        medium.sweep(&|hash| catalogue.is_held(hash))?;
        let catalogue = Arc::new(Mutex::new(catalogue));
        Ok(Self { medium, catalogue, changed: Arc::default(), trouble: watch::Sender::new(None) })
    }

    pub fn catalogue(&self) -> MutexGuard<'_, Catalogue> {
        self.catalogue.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Keeps the wait for the disk away from the heartbeats.
    async fn on_disk<T: Send + 'static>(
        &self,
        work: impl FnOnce(&(dyn Medium + 'static)) -> io::Result<T> + Send + 'static,
    ) -> io::Result<T> {
        let medium = self.medium.clone();
        tokio::task::spawn_blocking(move || work(&*medium)).await?
    }

    fn note_trouble(&self, error: &io::Error) {
        let is_news =
            self.trouble.borrow().is_none() || error.kind() == io::ErrorKind::ResourceBusy;
        if error.kind() != io::ErrorKind::Other && is_news {
            tracing::warn!("cannot write to the disk: {error}");
            self.trouble.send_replace(Some(error.to_string()));
        }
    }

    pub fn shelf(&self) -> Option<Shelf> {
        self.medium.shelf()
    }

    pub fn lease(&self) -> Lease {
        Lease {
            store: self.clone(),
            chunks: Chunks::new(),
            has_written: false,
            writes: JoinSet::new(),
        }
    }

    /// `None` if it is missing or damaged. Any other failure may pass.
    pub async fn get(&self, hash: ChunkHash) -> io::Result<Option<Bytes>> {
        match self.on_disk(move |medium| medium.chunk(&hash)).await {
            Err(error) if self.medium.lacks_chunk(&hash) => {
                tracing::info!("cannot give a chunk: {error}");
                self.catalogue().lose(hash);
                self.changed.notify_one();
                Ok(None)
            }
            chunk => chunk.map(Some),
        }
    }

    /// An injected fault: one bit is flipped, under a checksum that agrees.
    pub async fn damage(&self, hash: ChunkHash) {
        let flip = move |medium: &(dyn Medium + 'static)| {
            let mut chunk = medium.chunk(&hash)?.to_vec();
            chunk.iter_mut().take(1).for_each(|byte| *byte ^= 1);
            medium.remove(&[], &[hash]);
            medium.put_chunk(&hash, chunk.into())
        };
        match self.on_disk(flip).await {
            Ok(()) => tracing::info!("injected fault: a chunk has been damaged"),
            Err(error) => tracing::info!("there is no chunk to damage: {error}"),
        }
    }

    pub fn collect(&self, live: &LiveImages) {
        let (images, chunks) = self.catalogue().collect(live);
        self.medium.remove(&images, &[]);
        self.free(chunks);
    }

    /// A few at a time, so that a large job's end does not silence the heartbeats.
    fn free(&self, chunks: Vec<ChunkHash>) {
        let store = self.clone();
        tokio::spawn(async move {
            for batch in chunks.chunks(FREED_AT_ONCE) {
                store.remove_unless_held(batch);
                tokio::task::yield_now().await;
            }
        });
    }

    fn remove_unless_held(&self, chunks: &[ChunkHash]) {
        let catalogue = self.catalogue();
        let unheld = chunks.iter().copied().filter(|hash| !catalogue.is_held(hash));
        self.medium.remove(&[], &Vec::from_iter(unheld));
    }
}

impl Lease {
    /// Returns those of the chunks that are not stored.
    pub fn extend(&mut self, mut hashes: Vec<ChunkHash>) -> Vec<ChunkHash> {
        let mut catalogue = self.store.catalogue();
        hashes.iter().for_each(|&hash| catalogue.lease(&mut self.chunks, hash));
        hashes.retain(|hash| !self.store.medium.has_chunk(hash));
        hashes
    }

    /// A failure may show only at a later call.
    pub async fn put(&mut self, hash: ChunkHash, chunk: Bytes) -> io::Result<()> {
        if !self.chunks.contains(&hash) {
            return Err(io::Error::other("a chunk came without a lease"));
        }
        self.has_written = true;
        let medium = self.store.medium.clone();
        self.writes.spawn_blocking(move || match blake3::hash(&chunk) == hash {
            true => medium.put_chunk(&hash, chunk),
            false => Err(io::Error::other("a chunk does not match its name")),
        });
        self.await_writes(WRITTEN_AT_ONCE - 1).await
    }

    async fn await_writes(&mut self, left: usize) -> io::Result<()> {
        while self.writes.len() > left
            && let Some(written) = self.writes.join_next().await
        {
            written?.inspect_err(|error| self.store.note_trouble(error))?;
        }
        Ok(())
    }

    pub async fn commit(&mut self, key: ImageKey) -> io::Result<()> {
        self.await_writes(0).await?;
        let (store, chunks) = (&self.store, self.chunks.clone());
        let written = store.on_disk(move |medium| medium.commit(key, &chunks)).await;
        written.inspect_err(|error| store.note_trouble(error))?;
        store.catalogue().commit(key, &self.chunks);
        store.changed.notify_one();
        store.trouble.send_if_modified(|trouble| self.has_written && trouble.take().is_some());
        Ok(())
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let store = self.store.clone();
        let chunks = std::mem::take(&mut self.chunks);
        let mut writes = std::mem::take(&mut self.writes);
        // A chunk that was freed before it was written would stay for ever.
        tokio::spawn(async move {
            while writes.join_next().await.is_some() {}
            let chunks = store.catalogue().release(chunks);
            store.free(chunks);
            store.changed.notify_one();
        });
    }
}
