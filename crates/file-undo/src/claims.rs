//! The job's claims, in one file that all its ranks share.
//!
//! It is a hash table of buckets in levels, each four times as large as the one before. A key whose
//! bucket is full goes to the next level, under the same lock. On NFS, to take that lock is also what
//! brings other hosts' changes in.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::time::Duration;

use bytemuck::{Pod, Zeroable};
use nix::errno::Errno;
use nix::fcntl::{FcntlArg, fcntl};
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::claim::Claim;
use crate::place::{Place, attempt_of, open_or_create, outwait};
use crate::{FileId, Halt, system};

const FIRST_BUCKETS: u64 = 64;
const BUCKET_BYTES: u64 = 1024;
const SLOTS: usize = BUCKET_BYTES as usize / size_of::<Slot>();
/// Locks lie far beyond the data, and each attempt has its own: a frozen executor may hold one.
const LOCKS: u64 = 1 << 62;
const LOCK_PATIENCE: Duration = Duration::from_secs(20);

/// A replay may have yet to get past the object.
pub const REPLAYED: u32 = 1;
/// The file under this name has been moved there, and the mover's undo needs it.
pub const CARRIED: u32 = 2;

/// Stands for an object that ranks use.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Key(u64);

impl Key {
    /// All installed software, which every rank is taken to look at.
    pub const INSTALLED: Self = Self(1);

    pub fn of(kind: u64, bytes: &[u8]) -> Self {
        // Zero marks a free slot.
        Self(xxh3_64_with_seed(bytes, kind).max(2))
    }

    pub fn name(path: &Path) -> Self {
        Self::of(0, path.as_os_str().as_encoded_bytes())
    }

    pub fn listing(directory: &Path) -> Self {
        Self::of(1, directory.as_os_str().as_encoded_bytes())
    }

    pub fn attributes(id: FileId) -> Self {
        Self::of(5, &id.0.to_le_bytes())
    }

    pub fn contents(id: FileId) -> Self {
        Self::of(2, &id.0.to_le_bytes())
    }
}

#[derive(Clone, Copy, PartialEq, Pod, Zeroable)]
#[repr(C)]
struct Slot {
    key: u64,
    attempt: u64,
    claim: Claim,
}

pub struct Claims {
    file: File,
    attempt: u64,
}

impl Claims {
    pub fn open(place: &Place, stamp: u64) -> io::Result<Self> {
        Ok(Self { file: open_or_create(&place.job.join("claims"))?, attempt: attempt_of(stamp) })
    }

    /// Versions order the undo records of different ranks, so none may be given again after a crash.
    pub fn sync(&self) -> io::Result<()> {
        self.file.sync_data()
    }

    pub fn get(&self, key: Key) -> Result<Claim, Halt> {
        self.update(key, |claim| Ok(*claim))
    }

    /// What `work` has changed is stored only if it succeeds.
    pub fn update<T>(
        &self,
        key: Key,
        work: impl FnOnce(&mut Claim) -> Result<T, Halt>,
    ) -> Result<T, Halt> {
        // A file system without locks lets everyone in.
        let is_held =
            || matches!(self.set_lock(key, libc::F_WRLCK), Err(Errno::EAGAIN | Errno::EACCES));
        if !outwait(LOCK_PATIENCE, is_held) {
            return Err(Halt::Conflict(
                "an executor has stopped while it held the journal's lock".into(),
            ));
        }
        let outcome = self.update_locked(key, work);
        let _ = self.set_lock(key, libc::F_UNLCK);
        outcome
    }

    fn set_lock(&self, key: Key, kind: i32) -> Result<i32, Errno> {
        let byte = LOCKS + self.attempt * FIRST_BUCKETS + key.0 % FIRST_BUCKETS;
        let range = libc::flock {
            l_type: kind as i16,
            l_whence: 0,
            l_start: byte as i64,
            l_len: 1,
            l_pid: 0,
        };
        fcntl(&self.file, FcntlArg::F_OFD_SETLK(&range))
    }

    fn update_locked<T>(
        &self,
        key: Key,
        work: impl FnOnce(&mut Claim) -> Result<T, Halt>,
    ) -> Result<T, Halt> {
        let (offset, mut slot) = self.find(key)?;
        if slot.attempt > self.attempt {
            return Err(Halt::Fenced);
        } else if slot.attempt < self.attempt {
            slot.claim.begin_attempt();
        }
        let mut claim = slot.claim;
        let result = work(&mut claim)?;
        if claim != slot.claim {
            let slot = Slot { key: key.0, attempt: self.attempt, claim };
            self.file.write_all_at(bytemuck::bytes_of(&slot), offset)?;
        }
        Ok(result)
    }

    /// The key's slot, or the free one that it would take.
    fn find(&self, key: Key) -> io::Result<(u64, Slot)> {
        let (mut first, mut buckets) = (0, FIRST_BUCKETS);
        loop {
            let start = (first + key.0 % buckets) * BUCKET_BYTES;
            let bytes = system::read(&self.file, start..start + BUCKET_BYTES)?;
            for (place, bytes) in bytes.chunks(size_of::<Slot>()).take(SLOTS).enumerate() {
                let slot: Slot = bytemuck::pod_read_unaligned(bytes);
                if slot.key == key.0 || slot.key == 0 {
                    return Ok((start + (place * size_of::<Slot>()) as u64, slot));
                }
            }
            (first, buckets) = (first + buckets, 4 * buckets);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::claim::Use;

    #[test]
    fn keys_beyond_the_first_level_keep_their_own_claims() {
        let directory = tempfile::tempdir().unwrap();
        let claims = Claims::open(&Place::new(directory.path(), 0), 0).unwrap();
        let key = |user: u32| Key::of(0, &user.to_le_bytes());
        for user in 0..5_000 {
            assert_eq!(
                claims.update(key(user), |claim| Ok(claim.note(user, Use::Change))).unwrap(),
                1
            );
        }
        assert!((0..5_000).all(|user| claims.get(key(user)).unwrap().last_changer() == Some(user)));
    }
}
