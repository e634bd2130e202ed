//! The store on disk: a file for each chunk, and one for each image that lists its chunks.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

use bytes::Bytes;
use cmde_protocol::codec;
use cmde_protocol::limits::PAYLOAD_BYTES;
use cmde_protocol::pool::Buffer;
use cmde_protocol::store::{ChunkHash, ImageKey, Shelf};

use crate::medium::{CHUNK, Medium, listing_name};

/// `EIO`.
const BAD_BLOCK: i32 = 5;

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

    /// A file has its name only once it is whole, so a chunk that exists can be relied on.
    fn write(&self, path: &Path, parts: [&[u8]; 2]) -> io::Result<()> {
        let mut file = tempfile::NamedTempFile::new_in(&self.chunks)?;
        cmde_transport::check_room(&file, parts[0].len() + parts[1].len())?;
        parts.iter().try_for_each(|part| file.as_file_mut().write_all(part))?;
        if self.sync {
            file.as_file().sync_data()?;
        }
        file.persist(path).map(drop).map_err(|error| error.error)
    }

    fn sync_directory(&self, directory: &Path) -> io::Result<()> {
        if self.sync { File::open(directory)?.sync_all() } else { Ok(()) }
    }
}

impl Medium for Files {
    fn has_chunk(&self, hash: &ChunkHash) -> bool {
        self.chunk_path(hash).exists()
    }

    fn lacks_chunk(&self, hash: &ChunkHash) -> bool {
        matches!(self.chunk_path(hash).try_exists(), Ok(false))
    }

    fn remove(&self, images: &[ImageKey], chunks: &[ChunkHash]) {
        let listings = images.iter().map(|&key| self.images.join(listing_name(key)));
        for path in listings.chain(chunks.iter().map(|hash| self.chunk_path(hash))) {
            let _ = fs::remove_file(path);
        }
    }

    fn shelf(&self) -> Option<Shelf> {
        Some(Shelf {
            directory: std::path::absolute(&self.chunks).ok()?.into(),
            offset: codec::seal(CHUNK, &(), &[]).len() as u64,
        })
    }

    fn put_chunk(&self, hash: &ChunkHash, chunk: Bytes) -> io::Result<()> {
        self.write(&self.chunk_path(hash), [&codec::seal(CHUNK, &(), &chunk), &chunk])
    }

    fn sealed_chunk(&self, hash: &ChunkHash) -> io::Result<Bytes> {
        let read = || {
            let mut file = File::open(self.chunk_path(hash))?;
            // One that is longer than any chunk is found damaged.
            let mut buffer =
                Buffer::new(file.metadata()?.len().min(2 * PAYLOAD_BYTES as u64) as usize);
            file.read_exact(buffer.as_mut()).map(|()| buffer.freeze())
        };
        read().inspect_err(|error| {
            if error.raw_os_error() == Some(BAD_BLOCK) {
                self.remove(&[], &[*hash]);
            }
        })
    }

    fn put_listing(&self, key: ImageKey, sealed: Vec<u8>) -> io::Result<()> {
        self.sync_directory(&self.chunks)?;
        self.write(&self.images.join(listing_name(key)), [&sealed, &[]])?;
        self.sync_directory(&self.images)
    }

    fn read_listings(&self, is_kept: &mut dyn FnMut(&[u8]) -> io::Result<bool>) -> io::Result<()> {
        for entry in fs::read_dir(&self.images)? {
            let path = entry?.path();
            if !is_kept(&fs::read(&path)?)? {
                fs::remove_file(path)?;
            }
        }
        Ok(())
    }

    fn sweep(&self, is_held: &dyn Fn(&ChunkHash) -> bool) -> io::Result<()> {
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
