//! The state of what only the kernel holds: pipes, locks, eventfds and their like.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;

use nix::errno::Errno;
use nix::unistd::Pid;
use rustix::pipe::{SpliceFlags, fcntl_getpipe_size, fcntl_setpipe_size, tee};

use crate::description::{Lock, Object, Pipe, Watch};
use crate::{Context, Error, procfs, unsupported};

const COUNTER: &[u8] = b"anon_inode:[eventfd]";
const TIMER: &[u8] = b"anon_inode:[timerfd]";
const SIGNALS: &[u8] = b"anon_inode:[signalfd]";
const POLL: &[u8] = b"anon_inode:[eventpoll]";

pub fn is_known(name: &[u8]) -> bool {
    [COUNTER, TIMER, SIGNALS, POLL].contains(&name)
}

/// `info` is the descriptor's `fdinfo`.
pub fn describe(pid: Pid, name: &[u8], info: &str) -> Result<Object, Error> {
    Ok(match name {
        COUNTER => Object::Counter {
            count: procfs::field(info, "eventfd-count", 16)?,
            // Linux tells this from 6.5 on.
            is_semaphore: procfs::value(info, "eventfd-semaphore") == Some("1"),
        },
        TIMER => {
            let pairs =
                ["it_interval", "it_value"].map(|key| procfs::value(info, key).unwrap_or(""));
            let words =
                pairs.iter().flat_map(|pair| pair.split(|letter: char| !letter.is_ascii_digit()));
            let numbers: Vec<u64> = words.filter_map(|word| word.parse().ok()).collect();
            Object::Timer {
                clock: procfs::field(info, "clockid", 10)? as i32,
                expirations: procfs::field(info, "ticks", 10)?,
                times: numbers.try_into().map_err(|_| Errno::EINVAL).doing("parsing a timer")?,
            }
        }
        SIGNALS => Object::Signals { mask: procfs::field(info, "sigmask", 16)? },
        _ => match procfs::values(info, "tfd").map(|line| watch(pid, line)).collect() {
            Some(watches) => Object::Poll(watches),
            None => return unsupported("its epoll watches a descriptor that it has closed"),
        },
    })
}

/// From `5 events: 19 data: 7 pos:0 ino:61af sdev:7`.
fn watch(pid: Pid, line: &str) -> Option<Watch> {
    let words: Vec<&str> = line.split([' ', ':']).filter(|word| !word.is_empty()).collect();
    let hex = |place: usize| u64::from_str_radix(words.get(place)?, 16).ok();
    let descriptor = words.first()?.parse().ok()?;
    let inode = std::fs::metadata(format!("/proc/{pid}/fd/{descriptor}")).ok()?.ino();
    (inode == hex(8)?).then_some(Watch { descriptor, events: hex(2)? as u32, data: hex(4)? })
}

pub fn locks(info: &str) -> Result<Vec<Lock>, Error> {
    // From `1: POSIX ADVISORY WRITE 1234 08:01:77 0 EOF`.
    let parse = |line: &str| {
        let [_, kind, _, mode, _, _, start, end] = line.split_whitespace().collect::<Vec<_>>()[..]
        else {
            return None;
        };
        let command = match kind {
            "POSIX" => Some(libc::F_SETLK),
            "OFDLCK" => Some(libc::F_OFD_SETLK),
            "FLOCK" => None,
            _ => return None,
        };
        let start: u64 = start.parse().ok()?;
        let len = end.parse().map_or(0, |last: u64| last + 1 - start);
        Some(Lock { command, is_exclusive: mode == "WRITE", start, len })
    };
    let locks: Option<_> = procfs::values(info, "lock").map(parse).collect();
    locks.ok_or_else(|| Error::Unsupported("it holds a lease on a file".into()))
}

/// Leaves what is in it unread.
pub fn pipe(place: &Path) -> io::Result<Pipe> {
    let theirs = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(place)?;
    let (capacity, mut unread) = (fcntl_getpipe_size(&theirs)?, Vec::new());
    let waiting = rustix::io::ioctl_fionread(&theirs)? as usize;
    if waiting > 0 {
        let (mut reader, writer) = io::pipe()?;
        fcntl_setpipe_size(&writer, capacity)?;
        if tee(&theirs, writer, waiting, SpliceFlags::NONBLOCK)? != waiting {
            return Err(Errno::ENOBUFS.into());
        }
        unread.resize(waiting, 0);
        reader.read_exact(&mut unread)?;
    }
    Ok(Pipe { capacity: capacity as u64, unread })
}
