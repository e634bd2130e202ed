//! The thread that has made a watched call: its memory and its descriptors.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, IoSlice, IoSliceMut};
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use bytemuck::Pod;
use nix::errno::Errno;
use nix::sys::uio::{RemoteIoVec, process_vm_readv, process_vm_writev};
use nix::unistd::Pid;
use rustix::fs::{Mode, OFlags};
use rustix::process::{PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open};

use crate::{Data, Name};

const PAGE_BYTES: u64 = 4096;
/// Few paths are longer, so one small read is usually enough.
const USUAL_PATH_BYTES: u64 = 256;
/// Linux reads or writes no more in one call.
pub const MOST_BYTES: u64 = 0x7fff_f000;

/// By the id that the listener's process sees.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Caller(i32);

/// The state of an open file description.
#[derive(Clone, Copy)]
pub struct Opening {
    pub flags: i32,
    pub position: u64,
    /// Its mount's id and its inode's number, from Linux 5.14.
    pub inode: Option<[u64; 2]>,
}

/// Tells the state of whatever a descriptor's number stands for when it is read.
pub struct OpeningSource(File);

/// A shared mapping that may be written.
pub struct Mapping {
    pub path: PathBuf,
    /// Of the address that was asked about, in the file.
    pub offset: u64,
}

fn whole(moved: usize, wanted: usize) -> io::Result<()> {
    if moved == wanted { Ok(()) } else { Err(Errno::EFAULT.into()) }
}

fn field<'a>(text: &'a str, key: &str) -> io::Result<&'a str> {
    let value = text.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix(':'));
    Ok(value.ok_or(Errno::ENOENT)?.trim())
}

/// From a line of `maps`.
pub fn range_of(line: &str) -> Option<Range<u64>> {
    let (start, end) = line.split(' ').next()?.split_once('-')?;
    Some(u64::from_str_radix(start, 16).ok()?..u64::from_str_radix(end, 16).ok()?)
}

impl OpeningSource {
    pub fn read(&self) -> io::Result<Opening> {
        let mut bytes = [0; 128];
        let len = self.0.read_at(&mut bytes, 0)?;
        // Linux gives these four first, in this order, each after its name and a tab.
        let mut lines = bytes[..len].split(|&byte| byte == b'\n');
        let mut next = |name: &[u8], radix| {
            let text = str::from_utf8(lines.next()?.strip_prefix(name)?).ok()?;
            i128::from_str_radix(text, radix).ok().map(|number| number as u64)
        };
        let (position, flags) =
            next(b"pos:\t", 10).zip(next(b"flags:\t", 8)).ok_or(Errno::ENOENT)?;
        let inode = next(b"mnt_id:\t", 10).zip(next(b"ino:\t", 10)).map(Into::into);
        Ok(Opening { flags: flags as i32, position, inode })
    }
}

impl Caller {
    pub fn new(id: i32) -> Self {
        Self(id)
    }

    pub fn id(self) -> i32 {
        self.0
    }

    /// Of an entry in its `/proc` directory.
    pub fn path(self, entry: impl std::fmt::Display) -> PathBuf {
        format!("/proc/{}/{entry}", self.0).into()
    }

    pub fn text(self, entry: &str) -> io::Result<String> {
        Ok(String::from_utf8_lossy(&fs::read(self.path(entry))?).into_owned())
    }

    /// The last number on a line of its `status`. For an id, that is the one that it sees itself.
    pub fn status<const N: usize>(self, keys: [&str; N]) -> io::Result<[u64; N]> {
        let text = self.text("status")?;
        let number = |key| {
            let words = field(&text, key).ok()?.split_whitespace();
            words.rev().find_map(|word| word.parse().ok())
        };
        Ok(keys.map(|key| number(key).unwrap_or(0)))
    }

    /// False if the thread has ended, or sleeps in a call that is no write.
    pub fn may_be_writing(self) -> bool {
        use libc::{
            SYS_copy_file_range, SYS_pwritev2, SYS_sendfile, SYS_splice, SYS_write, SYS_writev,
        };
        let writes =
            [SYS_write, SYS_writev, SYS_pwritev2, SYS_sendfile, SYS_splice, SYS_copy_file_range];
        // A thread that runs has a word there, and no number.
        let call = self.text("syscall").map(|text| text.split_whitespace().next().map(str::parse));
        call.is_ok_and(|call| !matches!(call, Some(Ok(number)) if !writes.contains(&number)))
    }

    pub fn read_into(self, address: u64, bytes: &mut [u8]) -> io::Result<()> {
        let remote = [RemoteIoVec { base: address as usize, len: bytes.len() }];
        let read = process_vm_readv(Pid::from_raw(self.0), &mut [IoSliceMut::new(bytes)], &remote);
        whole(read?, remote[0].len)
    }

    pub fn read<T: Pod>(self, address: u64) -> io::Result<T> {
        let mut value = T::zeroed();
        self.read_into(address, bytemuck::bytes_of_mut(&mut value)).map(|()| value)
    }

    pub fn write(self, address: u64, bytes: &[u8]) -> io::Result<()> {
        let remote = [RemoteIoVec { base: address as usize, len: bytes.len() }];
        let written = process_vm_writev(Pid::from_raw(self.0), &[IoSlice::new(bytes)], &remote);
        whole(written?, bytes.len())
    }

    /// The path as it is written, which is empty for a descriptor's own file.
    pub fn spelling(self, name: Name) -> io::Result<PathBuf> {
        if name.address == 0 {
            return Ok(PathBuf::new());
        }
        let mut bytes = Vec::new();
        loop {
            let (start, address) = (bytes.len(), name.address + bytes.len() as u64);
            if start >= libc::PATH_MAX as usize {
                return Err(Errno::ENAMETOOLONG.into());
            }
            // The next page may not be mapped.
            let len = USUAL_PATH_BYTES.min(PAGE_BYTES - address % PAGE_BYTES);
            bytes.resize(start + len as usize, 0);
            self.read_into(address, &mut bytes[start..])?;
            if let Some(end) = bytes[start..].iter().position(|&byte| byte == 0) {
                bytes.truncate(start + end);
                break;
            }
        }
        Ok(OsString::from_vec(bytes).into())
    }

    /// The address and length of each part that a write would take.
    pub fn parts(self, data: Data) -> io::Result<Vec<[u64; 2]>> {
        let mut parts = match data {
            Data::Buffer { address, len } => vec![[address, len]],
            Data::Vector { count, .. } if count > libc::UIO_MAXIOV as u64 => {
                return Err(Errno::EINVAL.into());
            }
            Data::Vector { address, count } => {
                let mut parts = vec![[0; 2]; count as usize];
                self.read_into(address, bytemuck::cast_slice_mut(&mut parts)).map(|()| parts)?
            }
        };
        let mut left = MOST_BYTES;
        for [_, len] in &mut parts {
            *len = left.min(*len);
            left -= *len;
        }
        Ok(parts)
    }

    /// The descriptor's file by `O_PATH`. To close a true copy would flush the file on NFS.
    pub fn file(self, descriptor: i32) -> io::Result<File> {
        let (path, flags) = (self.path(format_args!("fd/{descriptor}")), OFlags::PATH);
        Ok(rustix::fs::open(path, flags | OFlags::CLOEXEC, Mode::empty())?.into())
    }

    pub fn opening(self, descriptor: i32) -> io::Result<Opening> {
        self.opening_source(descriptor)?.read()
    }

    pub fn opening_source(self, descriptor: i32) -> io::Result<OpeningSource> {
        File::open(self.path(format_args!("fdinfo/{descriptor}"))).map(OpeningSource)
    }

    /// A copy of the descriptor, which shares its position.
    pub fn borrow(self, descriptor: i32) -> io::Result<OwnedFd> {
        let [process] = self.status(["Tgid"])?;
        let process = rustix::process::Pid::from_raw(process as i32).ok_or(Errno::ESRCH)?;
        let pidfd = pidfd_open(process, PidfdFlags::empty())?;
        Ok(pidfd_getfd(pidfd, descriptor, PidfdGetfdFlags::empty())?)
    }

    pub fn shared_mapping(self, address: u64) -> io::Result<Option<Mapping>> {
        let maps = fs::read(self.path("maps"))?;
        let mapping = |line: &[u8]| {
            let (head, path) = line.split_at(line.iter().position(|&byte| byte == b'/')?);
            let head = str::from_utf8(head).ok()?;
            let range = range_of(head).filter(|range| range.contains(&address))?;
            let [_, access, offset, ..] = head.split(' ').collect::<Vec<_>>()[..] else {
                return None;
            };
            let offset = u64::from_str_radix(offset, 16).ok()? + (address - range.start);
            let path = OsString::from_vec(path.into()).into();
            access.ends_with('s').then_some(Mapping { path, offset })
        };
        Ok(maps.split(|&byte| byte == b'\n').find_map(mapping))
    }
}
