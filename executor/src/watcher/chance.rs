//! A rank's random bytes. They are drawn from the job's secret, so a replay and a later attempt get the
//! same ones, and an image needs only to count them.
//!
//! `getrandom` has a stream for each command line and length, so that processes and libraries which
//! race do not take one another's bytes. The random devices are one stream, read from a socket.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use cmde_protocol::control::Start;
use cmde_protocol::control_page::RANDOM_FD;
use cmde_snapshot::Given;
use cmde_syscalls::{Caller, MOST_BYTES, Reply, STAND_INS};
use nix::libc;
use serde::{Deserialize, Serialize};

/// Any further ones share a stream.
const STREAMS: usize = 4096;
const OVERFLOW: u64 = 0;
const DEVICE: u64 = 1;
const BLOCK_BYTES: usize = 64 * 1024;

/// The part of an image.
#[derive(Clone, Serialize, Deserialize)]
pub struct Chance {
    secret: [u8; 32],
    /// By stream.
    draws: BTreeMap<u64, u64>,
    /// How much has been read from the devices, once one has been opened.
    device_bytes: Option<u64>,
    /// By process or thread: the nanoseconds of processor time that it was last told of, and what is
    /// added to the kernel's count, which a restore sets back.
    times: BTreeMap<u64, [u64; 2]>,
}

impl Chance {
    pub fn new(Start { spec, job, incarnation, .. }: &Start) -> io::Result<Self> {
        let mut entropy = spec.entropy;
        if entropy == [0; 32] {
            rustix::rand::getrandom(&mut entropy, rustix::rand::GetRandomFlags::empty())?;
        }
        let secret =
            blake3::keyed_hash(&entropy, format!("{job} {}", incarnation.rank).as_bytes()).into();
        Ok(Self { secret, draws: BTreeMap::new(), device_bytes: None, times: BTreeMap::new() })
    }

    fn bytes(&self, stream: u64, draw: u64) -> blake3::OutputReader {
        let words = [stream, draw].map(u64::to_le_bytes);
        blake3::Hasher::new_keyed(&self.secret).update(words.as_flattened()).finalize_xof()
    }
}

pub struct Source {
    /// Its `device_bytes` are those that have been written to the socket.
    chance: Chance,
    ours: Arc<UnixStream>,
    theirs: OwnedFd,
}

/// Stands for the caller's command line and these bytes. Its id may be another in a replay.
pub fn stream_of(caller: Caller, kind: &[u8]) -> u64 {
    let command = std::fs::read(caller.path("cmdline")).unwrap_or_default();
    let hash = blake3::Hasher::new().update(kind).update(&command).finalize();
    u64::from_le_bytes(*hash.as_bytes().first_chunk().expect("a hash is longer")).max(DEVICE + 1)
}

/// None for a process that may be about to take it, or that has closed its input to open another.
pub fn free_stand_in(caller: Caller) -> Option<i32> {
    let is_free = |number: &i32| !caller.path(format_args!("fd/{number}")).is_symlink();
    STAND_INS.rev().find(is_free).filter(|_| is_free(&STAND_INS.start) && !is_free(&0))
}

impl Source {
    pub fn new(chance: Chance, given: &mut Given) -> io::Result<Self> {
        let (ours, theirs) = UnixStream::pair()?;
        ours.set_nonblocking(true)?;
        cmde_syscalls::fill_every_read(&theirs)?;
        given.push((RANDOM_FD, theirs.try_clone()?.into()));
        Ok(Self { chance, ours: ours.into(), theirs: theirs.into() })
    }

    pub fn now(&self) -> io::Result<Chance> {
        let unread = rustix::io::ioctl_fionread(&self.theirs)?;
        let device_bytes = self.chance.device_bytes.map(|written| written - unread);
        Ok(Chance { device_bytes, ..self.chance.clone() })
    }

    pub fn draw(&mut self, caller: Caller, into: u64, len: u64, flags: u32) -> Reply {
        // The kernel says which flags it knows.
        if len == 0 || flags & !(libc::GRND_NONBLOCK | libc::GRND_RANDOM | libc::GRND_INSECURE) != 0
        {
            return Reply::Continue;
        }
        let (stream, draws) = (stream_of(caller, &len.to_le_bytes()), &self.chance.draws);
        let stream =
            if draws.len() < STREAMS || draws.contains_key(&stream) { stream } else { OVERFLOW };
        let count = self.chance.draws.entry(stream).or_default();
        let (draw, len) = (std::mem::replace(count, *count + 1), len.min(MOST_BYTES));
        let (mut bytes, mut block) =
            (self.chance.bytes(stream, draw), vec![0; BLOCK_BYTES.min(len as usize)]);
        for start in (0..len).step_by(BLOCK_BYTES) {
            let block = &mut block[..BLOCK_BYTES.min((len - start) as usize)];
            bytes.fill(block);
            if caller.write(into + start, block).is_err() {
                return Reply::Continue;
            }
        }
        Reply::Return(len as i64)
    }

    /// In place of a random device.
    pub fn open_stream(&mut self) -> io::Result<OwnedFd> {
        self.chance.device_bytes.get_or_insert(0);
        self.fill_stream();
        self.theirs.try_clone()
    }

    /// Whether the caller has the stream at this one of the [`STAND_INS`].
    pub fn is_at(&self, caller: Caller, descriptor: i32) -> bool {
        let identity =
            |file: BorrowedFd| rustix::fs::fstat(file).ok().map(|it| (it.st_dev, it.st_ino));
        STAND_INS.contains(&descriptor)
            && caller
                .file(descriptor)
                .is_ok_and(|file| identity(file.as_fd()) == identity(self.theirs.as_fd()))
    }

    /// What must be filled when it has room.
    pub fn stream(&self) -> Option<Arc<UnixStream>> {
        self.chance.device_bytes.map(|_| self.ours.clone())
    }

    pub fn fill_stream(&mut self) {
        let (mut bytes, mut block) = (self.chance.bytes(DEVICE, 0), [0; BLOCK_BYTES]);
        let Some(written) = &mut self.chance.device_bytes else { return };
        bytes.set_position(*written);
        bytes.fill(&mut block);
        *written += (&*self.ours).write(&block).unwrap_or(0) as u64;
    }

    /// A processor time that never goes back, for the process or thread with this key.
    pub fn steady_time(&mut self, key: u64, nanoseconds: u64) -> u64 {
        let [last, added] = self.time(key);
        *added = (*added).max(last.saturating_sub(nanoseconds));
        *last = nanoseconds + *added;
        *last
    }

    /// One that stands still rather than go back.
    pub fn at_least(&mut self, key: u64, nanoseconds: u64) -> u64 {
        let [last, _] = self.time(key);
        *last = nanoseconds.max(*last);
        *last
    }

    fn time(&mut self, key: u64) -> &mut [u64; 2] {
        let times = &mut self.chance.times;
        if times.len() == STREAMS && !times.contains_key(&key) {
            times.pop_first();
        }
        times.entry(key).or_default()
    }
}
