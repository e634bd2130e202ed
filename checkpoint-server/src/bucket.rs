//! The store in S3.
//!
//! ```text
//! owner                the cluster's name, and a number of the one server that may write here
//! chunks/HASH-NUMBER   each write has a name of its own, so that a late delete cannot hit a later one
//! images/NAME          an image's list of chunks
//! ```

use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use cmde_protocol::codec;
use cmde_protocol::store::{ChunkHash, ImageKey, Shelf};
use dashmap::DashMap;
use futures_util::{StreamExt, TryStreamExt, stream};
use object_store::aws::AmazonS3Builder;
use object_store::path::Path;
use object_store::prefix::PrefixStore;
use object_store::{BackoffConfig, ObjectStore, PutPayload, RetryConfig};
use tokio::runtime::Handle;
use tokio::sync::mpsc;

use crate::medium::{CHUNK, Medium, listing_name};

/// With one more request's own time, within what an executor waits for an answer.
const RETRY_FOR: Duration = Duration::from_secs(45);
const LONGEST_PAUSE: Duration = Duration::from_secs(3);
const DELETED_AT_ONCE: usize = 1_000;
const REQUESTS_AT_ONCE: usize = 8;
const OWNER: &str = "owner";
pub const TAKEN_OVER: &str =
    "another checkpoint server has taken its --store over: give each a prefix of its own";

#[derive(Clone)]
pub struct BucketAddress {
    bucket: String,
    prefix: Path,
}

impl std::str::FromStr for BucketAddress {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let parse = || {
            let (bucket, prefix) = text.strip_prefix("s3://")?.split_once('/')?;
            let prefix = Path::parse(prefix).ok()?;
            let is_sound = !bucket.is_empty() && !prefix.as_ref().is_empty();
            is_sound.then(|| Self { bucket: bucket.into(), prefix })
        };
        parse().ok_or("write s3://BUCKET/PREFIX, with a prefix of this server's own")
    }
}

#[derive(Clone)]
struct Objects {
    store: Arc<dyn ObjectStore>,
    /// What this process has written as the owner.
    claim: Bytes,
}

pub struct Bucket {
    objects: Objects,
    /// Only this server writes here, so it knows what is there.
    chunks: DashMap<ChunkHash, Path>,
    refuse: mpsc::UnboundedSender<Path>,
    runtime: Handle,
}

fn trouble(error: object_store::Error) -> io::Error {
    let kind = match error {
        object_store::Error::NotFound { .. } => ErrorKind::NotFound,
        _ => ErrorKind::NotConnected,
    };
    // Each of its causes would repeat S3's whole answer.
    let text = error.to_string();
    let code = text.split_once("<Code>").and_then(|(_, rest)| rest.split('<').next());
    io::Error::new(kind, [text.split('<').next(), code].into_iter().flatten().collect::<String>())
}

fn listing_path(key: ImageKey) -> Path {
    Path::from_iter(["images", &listing_name(key)])
}

impl Objects {
    async fn get(&self, path: &Path) -> io::Result<Bytes> {
        self.store.get(path).await.map_err(trouble)?.bytes().await.map_err(trouble)
    }

    async fn put(&self, path: &Path, payload: impl Into<PutPayload>) -> io::Result<()> {
        self.store.put(path, payload.into()).await.map(drop).map_err(trouble)
    }

    async fn list(&self, directory: &str) -> io::Result<Vec<Path>> {
        let objects = self.store.list(Some(&directory.into()));
        objects.map_ok(|object| object.location).try_collect().await.map_err(trouble)
    }

    async fn check_claim(&self) -> io::Result<()> {
        match self.get(&OWNER.into()).await? == self.claim {
            true => Ok(()),
            false => Err(io::Error::new(ErrorKind::ResourceBusy, TAKEN_OVER)),
        }
    }

    async fn delete(self, mut refuse: mpsc::UnboundedReceiver<Path>) {
        let mut batch = Vec::new();
        while refuse.recv_many(&mut batch, DELETED_AT_ONCE).await > 0 {
            let paths = std::mem::take(&mut batch);
            if self.check_claim().await.is_ok() {
                let delete = |path| {
                    let store = self.store.clone();
                    async move { drop(store.delete(&path).await) }
                };
                stream::iter(paths).for_each_concurrent(REQUESTS_AT_ONCE, delete).await;
            }
        }
    }
}

impl Bucket {
    /// The endpoint and the keys come from the usual `AWS_` variables.
    pub fn open(
        BucketAddress { bucket, prefix }: BucketAddress,
        cluster_name: &str,
    ) -> io::Result<Self> {
        let backoff = BackoffConfig { max_backoff: LONGEST_PAUSE, ..BackoffConfig::default() };
        let retry = RetryConfig { backoff, max_retries: usize::MAX, retry_timeout: RETRY_FOR };
        let s3 = AmazonS3Builder::from_env().with_bucket_name(bucket).with_retry(retry).build();
        let claim = format!("{cluster_name} {:016x}\n", cmde_transport::random()).into();
        let objects =
            Objects { store: Arc::new(PrefixStore::new(s3.map_err(trouble)?, prefix)), claim };
        let (runtime, (refuse, refused)) = (Handle::current(), mpsc::unbounded_channel());
        let paths = runtime.block_on(async {
            let is_foreign = match objects.get(&OWNER.into()).await {
                Ok(claim) => !claim.starts_with(cluster_name.as_bytes()),
                Err(error) if error.kind() == ErrorKind::NotFound => {
                    objects.store.list(None).try_next().await.map_err(trouble)?.is_some()
                }
                Err(error) => return Err(error),
            };
            if is_foreign {
                return Err(io::Error::other(
                    "it holds another cluster's images, or other files: choose an empty prefix",
                ));
            }
            objects.put(&OWNER.into(), objects.claim.clone()).await?;
            objects.list("chunks").await
        })?;
        runtime.spawn(objects.clone().delete(refused));
        let bucket = Self { objects, chunks: DashMap::new(), refuse, runtime };
        for path in paths {
            let hash = path
                .filename()
                .and_then(|name| blake3::Hash::from_hex(name.split('-').next()?).ok());
            hash.into_iter().for_each(|hash| bucket.note(hash.into(), path.clone()));
        }
        Ok(bucket)
    }

    /// Of two copies the first stays, since it may be being read.
    fn note(&self, hash: ChunkHash, path: Path) {
        if *self.chunks.entry(hash).or_insert(path.clone()) != path {
            let _ = self.refuse.send(path);
        }
    }
}

impl Medium for Bucket {
    fn has_chunk(&self, hash: &ChunkHash) -> bool {
        self.chunks.contains_key(hash)
    }

    fn lacks_chunk(&self, hash: &ChunkHash) -> bool {
        !self.has_chunk(hash)
    }

    fn remove(&self, images: &[ImageKey], chunks: &[ChunkHash]) {
        let chunks = chunks.iter().filter_map(|hash| Some(self.chunks.remove(hash)?.1));
        let listings = images.iter().copied().map(listing_path);
        listings.chain(chunks).for_each(|path| _ = self.refuse.send(path));
    }

    fn shelf(&self) -> Option<Shelf> {
        None
    }

    fn put_chunk(&self, hash: &ChunkHash, chunk: Bytes) -> io::Result<()> {
        let name = format!("{}-{:016x}", blake3::Hash::from_bytes(*hash), cmde_transport::random());
        let (path, header) = (Path::from_iter(["chunks", &name]), codec::seal(CHUNK, &(), &chunk));
        let payload = PutPayload::from_iter([Bytes::from(header), chunk]);
        self.runtime.block_on(self.objects.put(&path, payload)).map(|()| self.note(*hash, path))
    }

    fn sealed_chunk(&self, hash: &ChunkHash) -> io::Result<Bytes> {
        let path = self.chunks.get(hash).ok_or(ErrorKind::NotFound)?.clone();
        self.runtime.block_on(self.objects.get(&path)).inspect_err(|error| {
            // A bucket that is away may answer so for everything.
            if error.kind() == ErrorKind::NotFound
                && self.runtime.block_on(self.objects.get(&OWNER.into())).is_ok()
            {
                self.chunks.remove(hash);
            }
        })
    }

    fn put_listing(&self, key: ImageKey, sealed: Vec<u8>) -> io::Result<()> {
        self.runtime.block_on(async {
            self.objects.put(&listing_path(key), sealed).await?;
            self.objects.check_claim().await
        })
    }

    fn read_listings(&self, is_kept: &mut dyn FnMut(&[u8]) -> io::Result<bool>) -> io::Result<()> {
        self.runtime.block_on(async {
            let read =
                async |path: Path| self.objects.get(&path).await.map(|sealed| (path, sealed));
            let paths = self.objects.list("images").await?;
            let mut listings = stream::iter(paths).map(read).buffered(REQUESTS_AT_ONCE);
            while let Some((path, sealed)) = listings.try_next().await? {
                if !is_kept(&sealed)? {
                    let _ = self.refuse.send(path);
                }
            }
            Ok(())
        })
    }

    fn sweep(&self, is_held: &dyn Fn(&ChunkHash) -> bool) -> io::Result<()> {
        let hashes = self.chunks.iter().map(|chunk| *chunk.key());
        self.remove(&[], &Vec::from_iter(hashes.filter(|hash| !is_held(hash))));
        Ok(())
    }
}
