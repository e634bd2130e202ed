//! What a store needs of the place that it keeps things in, and the formats that all places share.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use bytes::Bytes;
use cmde_protocol::codec::{self, Format};
use cmde_protocol::store::{ChunkHash, ImageKey, Shelf};

use crate::bucket::{Bucket, BucketAddress};
use crate::catalogue::Chunks;
use crate::files::Files;

pub const CHUNK: Format = Format { name: "chunk", magic: *b"CMDC", version: 1 };
const LISTING: Format = Format { name: "image listing", magic: *b"CMDL", version: 1 };

pub enum Place {
    /// Without `sync`, images do not outlive a loss of power.
    Directory {
        path: PathBuf,
        sync: bool,
    },
    Bucket(BucketAddress),
}

impl Place {
    /// It blocks.
    pub(crate) fn open(self, cluster_name: &str) -> io::Result<Arc<dyn Medium>> {
        Ok(match self {
            Self::Directory { path, sync } => Arc::new(Files::open(&path, sync)?),
            Self::Bucket(address) => Arc::new(Bucket::open(address, cluster_name)?),
        })
    }
}

/// The first four are quick, and the rest block. An error of the kind `Other` is the caller's, and
/// any other the medium's own trouble.
pub trait Medium: Send + Sync {
    fn has_chunk(&self, hash: &ChunkHash) -> bool;
    /// Unlike `!has_chunk`, it is false when the medium will not tell.
    fn lacks_chunk(&self, hash: &ChunkHash) -> bool;
    /// What will not go is left for the sweep at the next start.
    fn remove(&self, images: &[ImageKey], chunks: &[ChunkHash]);
    fn shelf(&self) -> Option<Shelf>;

    /// The chunk is known to match its name.
    fn put_chunk(&self, hash: &ChunkHash, chunk: Bytes) -> io::Result<()>;
    /// With its header, and not yet checked.
    fn sealed_chunk(&self, hash: &ChunkHash) -> io::Result<Bytes>;
    /// Its chunks are all stored. When this returns, they and it are durable.
    fn put_listing(&self, key: ImageKey, sealed: Vec<u8>) -> io::Result<()>;
    /// Gives `is_kept` each listing that an earlier process stored, and removes those that are not.
    fn read_listings(&self, is_kept: &mut dyn FnMut(&[u8]) -> io::Result<bool>) -> io::Result<()>;
    /// Removes what uploads that never ended have left.
    fn sweep(&self, is_held: &dyn Fn(&ChunkHash) -> bool) -> io::Result<()>;
}

pub fn listing_name(key: ImageKey) -> String {
    match key {
        ImageKey::Image { attempt, rank, id } => format!("{attempt}-{rank}-{id}"),
        ImageKey::Saved { savepoint, rank } => format!("savepoint-{savepoint}-{rank}"),
    }
}

impl dyn Medium {
    /// A damaged chunk is removed, so that the next upload stores it afresh.
    pub fn chunk(&self, hash: &ChunkHash) -> io::Result<Bytes> {
        let bytes = self.sealed_chunk(hash)?;
        match codec::unseal::<()>(CHUNK, &bytes) {
            Ok(((), chunk)) => Ok(bytes.slice_ref(chunk)),
            Err(error) => {
                if !matches!(error, codec::Error::Version { .. }) {
                    self.remove(&[], &[*hash]);
                }
                Err(io::Error::other(error))
            }
        }
    }

    pub fn commit(&self, key: ImageKey, chunks: &Chunks) -> io::Result<()> {
        if !chunks.iter().all(|hash| self.has_chunk(hash)) {
            return Err(io::Error::other("a chunk of the image was never stored"));
        }
        self.put_listing(key, codec::seal(LISTING, &(key, chunks), &[]))
    }

    pub fn listings(&self) -> io::Result<Vec<(ImageKey, Chunks)>> {
        let mut listings = Vec::new();
        self.read_listings(&mut |sealed| match codec::unseal(LISTING, sealed) {
            Ok((listing, _)) => {
                listings.push(listing);
                Ok(true)
            }
            // Going on would sweep a newer release's chunks away.
            Err(error @ codec::Error::Version { .. }) => Err(io::Error::other(error)),
            Err(error) => {
                tracing::warn!("dropping an image: {error}");
                Ok(false)
            }
        })?;
        Ok(listings)
    }
}
