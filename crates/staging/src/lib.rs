//! The files that travel with a job: choosing them, sending them to the staging store, and bringing them back.

pub mod bundle;
mod cache;
mod names;
mod selection;
mod store;

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use bytes::Bytes;
pub use cache::Cache;
use cmde_protocol::staging::CHUNK_BYTES;
use cmde_protocol::store::ChunkHash;
pub use names::Names;
pub use selection::{Patterns, inputs};
pub use store::StagingStore;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// A later try may succeed.
    #[error("the dispatcher's staging store fails: {0}")]
    StagingStore(String),
    #[error("{}: {cause}", path.display())]
    File { path: PathBuf, cause: io::Error },
    #[error("{0}")]
    Refused(String),
}

pub fn at(path: &Path) -> impl Fn(io::Error) -> Error {
    |cause| Error::File { path: path.into(), cause }
}

pub fn chunks_of(file: File) -> impl Iterator<Item = io::Result<(ChunkHash, Bytes)>> {
    std::iter::from_fn(move || {
        let mut chunk = Vec::new();
        match (&file).take(CHUNK_BYTES as u64).read_to_end(&mut chunk) {
            Ok(0) => None,
            read => Some(read.map(|_| (blake3::hash(&chunk).into(), chunk.into()))),
        }
    })
}
