//! A file in a private directory. It has its *home* with the first rank of its communicator, which serves the others'
//! accesses as it would a window's. The directory is part of that rank's images, so nothing else is logged.

use std::cell::Cell;
use std::fs::{self, File};
use std::io;
use std::io::Read;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use bytemuck::{bytes_of, cast_slice, pod_collect_to_vec, pod_read_unaligned};
use cmde_protocol::Rank;
use cmde_protocol::staging::{AS_GIVEN_S, STALE};
use xxhash_rust::xxh3::Xxh3;

use super::storage::{Run, Storage, error_of};
use crate::mpi::endpoint::Destination;
use crate::mpi::error::zeroed;
use crate::mpi::one_sided::access::expect;
use crate::mpi::one_sided::target::{self, Command, FILE_READ, FILE_SIZE, FILE_WRITE};
use crate::mpi::{Mpi, Result, progress};

/// An answer begins with the number of an error, and that of the bytes which follow.
type Head = [u64; 2];

pub struct Home {
    mpi: Mpi,
    path: PathBuf,
    /// The rank that has the file, unless this one has, and the number that it serves the file under.
    server: Cell<Option<(Rank, u64)>>,
}

/// Returns the answer to a command, which `rest` follows.
pub fn serve(path: &Path, command: &Command, rest: &[u8]) -> Vec<u8> {
    let (runs, mut data) = rest.split_at(command.runs as usize * size_of::<[u64; 2]>());
    let mut answer = vec![0; size_of::<Head>()];
    let mut carry_out = || {
        if command.verb == FILE_SIZE {
            return path.metadata().map(|file| answer.extend(file.len().to_ne_bytes()));
        }
        let file = File::options()
            .read(command.verb == FILE_READ)
            .write(command.verb == FILE_WRITE)
            .open(path)?;
        let end = file.metadata()?.len();
        for [start, len] in pod_collect_to_vec::<u8, [u64; 2]>(runs) {
            if command.verb == FILE_WRITE {
                let part;
                (part, data) = data.split_at(len as usize);
                file.write_all_at(part, start)?;
                continue;
            }
            let (done, there) = (answer.len(), len.min(end.saturating_sub(start)));
            answer.resize(done + there as usize, 0);
            file.read_exact_at(&mut answer[done..], start)?;
            if there < len {
                break;
            }
        }
        Ok(())
    };
    let number =
        carry_out().err().map_or(0, |error: io::Error| error.raw_os_error().unwrap_or(libc::EIO));
    let head: Head = [number as u64, (answer.len() - size_of::<Head>()) as u64];
    answer[..size_of::<Head>()].copy_from_slice(bytes_of(&head));
    answer
}

impl Home {
    pub fn new(mpi: Mpi, path: PathBuf) -> Self {
        Self { mpi, path, server: None.into() }
    }

    /// The size of this rank's own copy.
    pub fn own_size(&self) -> Option<u64> {
        self.path.metadata().ok().filter(|file| file.is_file()).map(|file| file.len())
    }

    /// Whether this rank has a copy that is not simply the input which it was given.
    pub fn has_written_own(&self) -> bool {
        self.path.metadata().is_ok_and(|file| file.is_file() && file.mtime() != AS_GIVEN_S as i64)
    }

    /// Of this rank's own copy. With none, the opening fails later.
    pub fn own_hash(&self) -> Result<i64> {
        let Some(mut file) = File::open(&self.path).ok().filter(|_| self.own_size().is_some())
        else {
            return Ok(0);
        };
        let (mut hasher, mut buffer) = (Box::new(Xxh3::new()), zeroed(1 << 16)?);
        while let len @ 1.. = self.checked(file.read(&mut buffer))? {
            hasher.update(&buffer[..len]);
        }
        Ok((hasher.digest() >> 1) as i64)
    }

    /// From now on another rank has the file. If it `writes`, this rank's own copy must not be taken for it afterwards.
    pub fn move_to(&self, server: Rank, number: u64, writes: bool) -> Result {
        self.server.set(Some((server, number)));
        let stale = [STALE.as_ref(), self.path.file_name().unwrap_or_default()]
            .join(std::ffi::OsStr::new(""));
        let put_aside = || fs::rename(&self.path, self.path.with_file_name(stale));
        self.checked((writes && self.own_size().is_some()).then(put_aside).transpose()).map(drop)
    }

    fn checked<T>(&self, outcome: io::Result<T>) -> Result<T> {
        outcome.map_err(|error| error_of(&self.path, error.raw_os_error().unwrap_or(libc::EIO)))
    }

    fn ask(&self, verb: u16, runs: &[Run], data: &[u8], most_bytes: usize) -> Result<Vec<u8>> {
        let window = self.server.get().map_or(0, |(_, number)| number);
        let command = Command {
            window,
            verb,
            wants_answer: 1,
            runs: runs.len() as u64,
            ..Command::default()
        };
        let runs = Vec::from_iter(runs.iter().map(|&(start, len)| [start, len as u64]));
        let message = [bytes_of(&command), cast_slice(&runs), data].concat();
        let mut answer = match self.server.get() {
            None => serve(&self.path, &command, &message[size_of::<Command>()..]),
            Some((server, _)) => {
                let answer = expect(
                    self.mpi,
                    window,
                    server,
                    Destination::Own(zeroed(size_of::<Head>() + most_bytes)?),
                );
                self.mpi.endpoint().send_and_forget(target::route(server), &message[..]);
                let (_, Some(Destination::Own(answer))) = progress::finish(self.mpi, answer) else {
                    unreachable!("it was posted so")
                };
                answer
            }
        };
        let [number, len]: Head = pod_read_unaligned(answer.drain(..size_of::<Head>()).as_slice());
        answer.truncate(len as usize);
        if number == 0 { Ok(answer) } else { Err(error_of(&self.path, number as i32)) }
    }
}

/// Only the first rank creates, deletes and resizes.
impl Storage for Home {
    fn create(&self, is_exclusive: bool) -> Result {
        self.checked(
            File::options()
                .write(true)
                .create(true)
                .truncate(false)
                .create_new(is_exclusive)
                .open(&self.path),
        )
        .map(drop)
    }

    fn delete(&self) -> Result {
        self.checked(fs::remove_file(&self.path))
    }

    fn begin(&self, reads: bool, writes: bool) -> Result<u64> {
        if self.server.get().is_some() {
            return Ok(0);
        }
        match self.checked(
            File::options()
                .read(reads)
                .write(writes)
                .open(&self.path)
                .and_then(|file| file.metadata()),
        )? {
            file if file.is_dir() => Err(error_of(&self.path, libc::EISDIR)),
            file => Ok(file.len()),
        }
    }

    fn size(&self) -> Result<u64> {
        Ok(pod_read_unaligned(&self.ask(FILE_SIZE, &[], &[], size_of::<u64>())?))
    }

    fn resize(&self, size: u64, may_shrink: bool) -> Result {
        let size = if may_shrink { size } else { size.max(self.size()?) };
        self.checked(
            File::options().write(true).open(&self.path).and_then(|file| file.set_len(size)),
        )
    }

    fn read(&self, runs: &[Run], _: bool) -> Result<Vec<u8>> {
        self.ask(FILE_READ, runs, &[], runs.iter().map(|(_, len)| len).sum())
    }

    fn write(&self, runs: &[Run], data: &[u8], _: bool) -> Result {
        self.ask(FILE_WRITE, runs, data, 0).map(drop)
    }

    /// A write is answered when its home has it, and an image is what keeps it.
    fn sync(&self) -> Result {
        Ok(())
    }
}
