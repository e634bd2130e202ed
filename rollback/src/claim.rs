//! Who uses the file at a path.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use bytemuck::{Pod, Zeroable};
use cmde_protocol::journal;
use xxhash_rust::xxh3::xxh3_128;

use crate::place::{PATIENCE, Place, lock_within, marker_of, open_or_create};

/// The last byte is the layout's version.
const MAGIC: [u8; 8] = *b"CMDECLM\x01";

/// More than one rank of the job writes it.
pub const SHARED: u32 = 1;
/// Another rank than its writer has read it.
pub const READ: u32 = 2;
/// Another job writes it.
pub const FOREIGN: u32 = 4;
/// MPI-IO writes it, and has its own way to replay.
pub const EXEMPT: u32 = 8;
/// It has been taken back, and not written since or not for long.
pub const UNDONE: u32 = 16;
/// A directory that was to go, and has others' files in it.
pub const LEFT: u32 = 32;
/// Its writer had it open at an image, and may be writing it unseen.
pub const OPEN: u32 = 64;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Claim {
    magic: [u8; 8],
    job: u64,
    /// Orders the entries about it in all ranks' logs.
    pub sequence: u64,
    pub writer: u32,
    pub flags: u32,
}

impl Claim {
    pub fn has(&self, flags: u32) -> bool {
        self.flags & flags != 0
    }
}

/// A claim, locked until this is dropped.
pub struct Held {
    file: File,
    pub claim: Claim,
}

pub fn directory(job: &Path) -> PathBuf {
    job.with_file_name("claims")
}

/// What stands for the names in a directory.
pub fn listing(directory: &Path) -> PathBuf {
    directory.join("*")
}

fn read(file: &File) -> Option<Claim> {
    let mut claim = Claim::zeroed();
    file.read_exact_at(bytemuck::bytes_of_mut(&mut claim), 0).ok()?;
    (claim.magic == MAGIC).then_some(claim)
}

fn is_of_a_live_job(claim: &Claim, any_job: &Path) -> bool {
    marker_of(&any_job.with_file_name(claim.job.to_string())).exists()
}

impl Place {
    fn claim_path(&self, path: &Path) -> PathBuf {
        directory(&self.job).join(format!("{:032x}", xxh3_128(path.as_os_str().as_encoded_bytes())))
    }

    /// If a rank of this job has claimed it.
    pub(crate) fn peek(&self, path: &Path) -> Option<Claim> {
        read(&File::open(self.claim_path(path)).ok()?)
            .filter(|claim| claim.job == journal::number(&self.job))
    }

    /// Makes one for this rank if there is none.
    pub(crate) fn hold(&self, path: &Path) -> io::Result<Held> {
        let file = open_or_create(&self.claim_path(path)).or_else(|_| {
            fs::create_dir_all(directory(&self.job))?;
            open_or_create(&self.claim_path(path))
        })?;
        lock_within(&file, PATIENCE);
        if file.metadata()?.nlink() == 0 {
            return self.hold(path);
        }
        let job = journal::number(&self.job);
        // What a script has made before a step, that step may take back to how it found it.
        let is_handed_on =
            |claim: &Claim| journal::is_script_of(claim.job, job) && !claim.has(OPEN | FOREIGN);
        let claim = match read(&file).filter(|claim| !is_handed_on(claim)) {
            Some(claim) if claim.job == job => claim,
            Some(claim) if is_of_a_live_job(&claim, &self.job) => {
                Claim { flags: claim.flags | FOREIGN, job, ..claim }
            }
            // It may have been this job's before, and left to one that has ended since.
            Some(claim) if claim.has(FOREIGN) => Claim { job, ..claim },
            _ => Claim { magic: MAGIC, job, sequence: 0, writer: self.rank, flags: 0 },
        };
        Ok(Held { file, claim })
    }
}

impl Held {
    pub fn save(&self) -> io::Result<()> {
        self.file.write_all_at(bytemuck::bytes_of(&self.claim), 0)
    }
}

/// Removes those of jobs that have ended. One that two jobs have had stays while any job does.
pub fn sweep(any_job: &Path) -> io::Result<()> {
    let is_the_last = fs::read_dir(any_job.with_file_name(""))?.count() <= 1;
    for entry in fs::read_dir(directory(any_job))? {
        let path = entry?.path();
        // The next job may be taking it over.
        let Ok(file) = File::options().read(true).write(true).open(&path) else { continue };
        let is_stale = |claim: Claim| {
            !is_of_a_live_job(&claim, any_job) && (is_the_last || !claim.has(FOREIGN))
        };
        if lock_within(&file, 1) && read(&file).map_or(is_the_last, is_stale) {
            let _ = fs::remove_file(path);
        }
    }
    if is_the_last { fs::remove_dir(directory(any_job)) } else { Ok(()) }
}
