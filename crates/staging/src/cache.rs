//! The chunks that an executor has fetched, so that many tasks cost one transfer.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::SystemTime;

use bytes::Bytes;
use cmde_protocol::store::ChunkHash;

#[derive(Clone)]
pub struct Cache {
    directory: PathBuf,
    limit_bytes: u64,
    /// What may be added before it has to be measured again.
    room_bytes: Arc<AtomicU64>,
}

impl Cache {
    pub fn new(directory: PathBuf, limit_bytes: u64) -> Self {
        Self { directory, limit_bytes, room_bytes: Arc::default() }
    }

    fn path(&self, hash: ChunkHash) -> PathBuf {
        self.directory.join(blake3::Hash::from_bytes(hash).to_hex().as_str())
    }

    pub(crate) fn get(&self, hash: ChunkHash) -> Option<Bytes> {
        let chunk = fs::read(self.path(hash)).ok().filter(|chunk| blake3::hash(chunk) == hash)?;
        let _ = File::open(self.path(hash)).and_then(|file| file.set_modified(SystemTime::now()));
        Some(chunk.into())
    }

    pub(crate) fn put(&self, hash: ChunkHash, chunk: &[u8]) -> io::Result<()> {
        fs::create_dir_all(&self.directory)?;
        let mut file = tempfile::NamedTempFile::new_in(&self.directory)?;
        file.write_all(chunk)?;
        file.persist(self.path(hash))?;
        let take = |room: u64| room.checked_sub(chunk.len() as u64);
        match self.room_bytes.fetch_update(Ordering::Relaxed, Ordering::Relaxed, take) {
            Ok(_) => Ok(()),
            Err(_) => self.make_room(),
        }
    }

    /// Frees a quarter of it at least, of what was used longest ago.
    fn make_room(&self) -> io::Result<()> {
        let described = |entry: fs::DirEntry| {
            let metadata = entry.metadata().ok()?;
            Some((metadata.modified().ok()?, metadata.len(), entry.path()))
        };
        let mut chunks = Vec::from_iter(self.directory.read_dir()?.flatten().filter_map(described));
        chunks.sort();
        let mut bytes: u64 = chunks.iter().map(|(_, len, _)| len).sum();
        for (_, len, path) in chunks {
            if bytes > self.limit_bytes / 4 * 3 && fs::remove_file(path).is_ok() {
                bytes -= len;
            }
        }
        self.room_bytes.store(self.limit_bytes.saturating_sub(bytes), Ordering::Relaxed);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_keeps_to_its_limit_and_gives_nothing_damaged() {
        let directory = tempfile::tempdir().unwrap();
        let cache = Cache::new(directory.path().into(), 1_000);
        let hash = |byte| blake3::hash(&[byte; 100]).into();
        (0..50).for_each(|byte| cache.put(hash(byte), &[byte; 100]).unwrap());
        let kept = Vec::from_iter((0..50).filter(|&byte| cache.get(hash(byte)).is_some()));
        assert!((7..=10).contains(&kept.len()), "{kept:?}");
        fs::write(cache.path(hash(kept[0])), "damaged").unwrap();
        assert_eq!(cache.get(hash(kept[0])), None);
    }
}
