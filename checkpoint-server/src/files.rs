//! The store on disk: a file for each chunk, and one for each image that lists its chunks.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

use bytes::Bytes;
use cmde_protocol::codec::{self, Format};
use cmde_protocol::limits::PAYLOAD_BYTES;
use cmde_protocol::pool::Buffer;
use cmde_protocol::store::{ChunkHash, ImageKey, Shelf};

use crate::catalogue::Chunks;

/// `EIO`.
const BAD_BLOCK: i32 = 5;
const CHUNK: Format = Format { name: "chunk", magic: *b"CMDC", version: 1 };
const LISTING: Format = Format { name: "image listing", magic: *b"CMDL", version: 1 };

#[derive(Clone)]
pub struct Files {
    chunks: PathBuf,
    images: PathBuf,
    /// Whether a write waits for the disk.
    sync: bool,
}

impl Files {
    pub fn open(directory: &Path, sync: bool) -> io::Result<Self> {
        let files =
            Self { chunks: directory.join("chunks"), images: directory.join("images"), sync };
        fs::create_dir_all(&files.chunks)?;
        fs::create_dir_all(&files.images)?;
        Ok(files)
    }

    fn chunk_path(&self, hash: &ChunkHash) -> PathBuf {
        self.chunks.join(blake3::Hash::from_bytes(*hash).to_hex().as_str())
    }

    pub fn shelf(&self) -> io::Result<Shelf> {
        Ok(Shelf {
            directory: std::path::absolute(&self.chunks)?.into(),
            offset: codec::seal(CHUNK, &(), &[]).len() as u64,
        })
    }

    fn listing_path(&self, key: ImageKey) -> PathBuf {
        self.images.join(match key {
            ImageKey::Image { attempt, rank, id } => format!("{attempt}-{rank}-{id}"),
            ImageKey::Saved { savepoint, rank } => format!("savepoint-{savepoint}-{rank}"),
        })
    }

    /// A file has its name only once it is whole, so a chunk that exists can be relied on.
    fn write(&self, path: &Path, parts: [&[u8]; 2]) -> io::Result<()> {
        let mut file = tempfile::NamedTempFile::new_in(&self.chunks)?;
        parts.iter().try_for_each(|part| file.as_file_mut().write_all(part))?;
        if self.sync {
            file.as_file().sync_data()?;
        }
        file.persist(path).map(drop).map_err(|error| error.error)
    }

    fn sync_directory(&self, directory: &Path) -> io::Result<()> {
        if self.sync { File::open(directory)?.sync_all() } else { Ok(()) }
    }

    pub fn has_chunk(&self, hash: &ChunkHash) -> bool {
        self.chunk_path(hash).exists()
    }

    /// Unlike `!has_chunk`, it is false when the disk will not tell.
    pub fn lacks_chunk(&self, hash: &ChunkHash) -> bool {
        matches!(self.chunk_path(hash).try_exists(), Ok(false))
    }

    pub fn put_chunk(&self, hash: &ChunkHash, chunk: &[u8]) -> io::Result<()> {
        if blake3::hash(chunk) != *hash {
            return Err(io::Error::other("a chunk does not match its name"));
        }
        self.write(&self.chunk_path(hash), [&codec::seal(CHUNK, &(), chunk), chunk])
    }

    /// A damaged chunk is removed, so that the next upload stores it afresh.
    pub fn chunk(&self, hash: &ChunkHash) -> io::Result<Bytes> {
        let read = || {
            let mut file = File::open(self.chunk_path(hash))?;
            // One that is longer than any chunk is found damaged.
            let mut buffer =
                Buffer::new(file.metadata()?.len().min(2 * PAYLOAD_BYTES as u64) as usize);
            file.read_exact(buffer.as_mut()).map(|()| buffer.freeze())
        };
        let bytes = read().inspect_err(|error| {
            if error.raw_os_error() == Some(BAD_BLOCK) {
                self.remove(&[], &[*hash]);
            }
        })?;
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
        self.sync_directory(&self.chunks)?;
        self.write(&self.listing_path(key), [&codec::seal(LISTING, &(key, chunks), &[]), &[]])?;
        self.sync_directory(&self.images)
    }

    /// A file that will not go is left for the sweep at the next start.
    pub fn remove(&self, images: &[ImageKey], chunks: &[ChunkHash]) {
        let listings = images.iter().map(|&key| self.listing_path(key));
        for path in listings.chain(chunks.iter().map(|hash| self.chunk_path(hash))) {
            let _ = fs::remove_file(path);
        }
    }

    /// The images that an earlier process stored.
    pub fn listings(&self) -> io::Result<Vec<(ImageKey, Chunks)>> {
        let mut listings = Vec::new();
        for entry in fs::read_dir(&self.images)? {
            let path = entry?.path();
            match codec::unseal(LISTING, &fs::read(&path)?) {
                Ok((listing, _)) => listings.push(listing),
                // Going on would sweep a newer release's chunks away.
                Err(error @ codec::Error::Version { .. }) => return Err(io::Error::other(error)),
                Err(error) => {
                    tracing::warn!("dropping the image {}: {error}", path.display());
                    fs::remove_file(path)?;
                }
            }
        }
        Ok(listings)
    }

    /// Removes what uploads that never ended have left.
    pub fn sweep(&self, is_held: impl Fn(&ChunkHash) -> bool) -> io::Result<()> {
        for entry in fs::read_dir(&self.chunks)? {
            let entry = entry?;
            if !blake3::Hash::from_hex(entry.file_name().as_encoded_bytes())
                .is_ok_and(|hash| is_held(hash.as_bytes()))
            {
                fs::remove_file(entry.path())?;
            }
        }
        Ok(())
    }
}
