//! A rank's end of a direct path, and the *courier* by which its executor hands that over.
//!
//! The calls are made without libc, so that they leave `errno` alone, and none of them is watched.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, IntoRawFd, OwnedFd, RawFd};
use std::time::Duration;

use cmde_protocol::codec;
use cmde_protocol::limits::PATHS;
use cmde_protocol::path::Grant;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketFlags, SocketType,
};

use crate::COURIER_FD;

/// Paths come and go by timing, which must not change the numbers that the program's files get.
const DESCRIPTORS: Range<RawFd> = 896..960;
const GRANT_BYTES: usize = 128;
const SENDING: SendFlags = SendFlags::DONTWAIT.union(SendFlags::NOSIGNAL);

/// One end of a stream of bytes, which never blocks. An error means that it has ended.
pub trait Wire: Clone {
    /// Returns how much of the two parts there was room for.
    fn write(&mut self, parts: [&[u8]; 2]) -> io::Result<usize>;
    /// Returns zero if nothing has come.
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize>;
    /// A bit for each of up to [`PATHS`] wires, set if it may have something to read.
    fn readable<'a>(wires: impl Iterator<Item = &'a Self>) -> u64
    where
        Self: 'a;
    /// For a wire that has no room: whether the network holds it up, and not its reader.
    fn is_congested(&self) -> bool;
    fn close(self);
}

/// It is not closed when it is dropped, since after a restore its number is no longer its own.
#[derive(Clone, Copy)]
pub struct Socket(RawFd);

impl Socket {
    fn descriptor<'a>(self) -> BorrowedFd<'a> {
        // SAFETY: a program must leave the descriptor open, and libmp forgets it at a restore.
        unsafe { BorrowedFd::borrow_raw(self.0) }
    }
}

fn zero_if_blocked(outcome: rustix::io::Result<usize>) -> io::Result<usize> {
    match outcome {
        Err(Errno::AGAIN | Errno::INTR) => Ok(0),
        outcome => Ok(outcome?),
    }
}

/// Returns a bit for each socket that is ready.
fn poll_all(sockets: impl Iterator<Item = (Socket, bool)>, timeout: Duration) -> u64 {
    let mut sockets = sockets.take(PATHS + 1);
    let (mut count, unused) = (0, (Socket(COURIER_FD), false));
    let mut all: [PollFd; PATHS + 1] = std::array::from_fn(|_| {
        let (socket, wants_room) = sockets.next().inspect(|_| count += 1).unwrap_or(unused);
        let room = if wants_room { PollFlags::OUT } else { PollFlags::empty() };
        PollFd::from_borrowed_fd(socket.descriptor(), PollFlags::IN | room)
    });
    // A signal ends the sleep as news would.
    let _ = poll(&mut all[..count], Timespec::try_from(timeout).ok().as_ref());
    let bit = |(place, one): (usize, &PollFd)| u64::from(!one.revents().is_empty()) << place;
    all[..count].iter().enumerate().map(bit).sum()
}

impl Wire for Socket {
    fn write(&mut self, parts: [&[u8]; 2]) -> io::Result<usize> {
        let (socket, control) = (self.descriptor(), &mut SendAncillaryBuffer::default());
        zero_if_blocked(match parts {
            [all, []] => net::send(socket, all, SENDING),
            _ => net::sendmsg(socket, &parts.map(IoSlice::new), control, SENDING),
        })
    }

    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        match net::recv(self.descriptor(), into, RecvFlags::DONTWAIT) {
            Ok((0, _)) => Err(io::ErrorKind::UnexpectedEof.into()),
            outcome => zero_if_blocked(outcome.map(|(bytes, _)| bytes)),
        }
    }

    fn readable<'a>(wires: impl Iterator<Item = &'a Self>) -> u64 {
        poll_all(wires.map(|socket| (*socket, false)), Duration::ZERO)
    }

    /// TCP has bytes in flight unless the reader's window is shut. A Unix socket knows no such count.
    fn is_congested(&self) -> bool {
        use rustix::ioctl::{Getter, Opcode, ioctl};
        const QUEUED: Opcode = libc::TIOCOUTQ as Opcode;
        const UNSENT: Opcode = libc::SIOCOUTQNSD as Opcode;
        // SAFETY: each request writes one integer.
        let counts = unsafe {
            let queued = ioctl(self.descriptor(), Getter::<QUEUED, i32>::new());
            (queued, ioctl(self.descriptor(), Getter::<UNSENT, i32>::new()))
        };
        matches!(counts, (Ok(queued), Ok(unsent)) if queued > unsent)
    }

    fn close(self) {
        // A child of `fork` may have the socket too, and the peer has to learn of the end.
        let _ = net::shutdown(self.descriptor(), net::Shutdown::Both);
        // SAFETY: the descriptor is this socket's, which is not used again.
        unsafe { rustix::io::close(self.0) }
    }
}

/// The executor's end, and the rank's.
pub fn courier() -> io::Result<(OwnedFd, OwnedFd)> {
    Ok(net::socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?)
}

pub fn wake(courier: &OwnedFd) {
    // A full courier has woken the rank already.
    let _ = net::send(courier, &[0], SENDING);
}

pub fn hand_over(courier: &OwnedFd, grant: &Grant, path: &OwnedFd) -> io::Result<()> {
    let (mut room, paths) =
        ([MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))], [path.as_fd()]);
    let mut control = SendAncillaryBuffer::new(&mut room);
    control.push(SendAncillaryMessage::ScmRights(&paths));
    net::sendmsg(courier, &[IoSlice::new(&codec::encode(grant))], &mut control, SENDING)?;
    Ok(())
}

/// The next path in the rank's courier. Wake-ups are passed over.
pub fn take_over() -> Option<(Grant, Option<Socket>)> {
    loop {
        let (mut bytes, mut room) =
            ([0; GRANT_BYTES], [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))]);
        let (mut control, flags) =
            (RecvAncillaryBuffer::new(&mut room), RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC);
        let (courier, parts) =
            (Socket(COURIER_FD).descriptor(), &mut [IoSliceMut::new(&mut bytes)]);
        match net::recvmsg(courier, parts, &mut control, flags).ok()?.bytes {
            0 => return None,
            1 => {}
            len => {
                let path = control.drain().find_map(|message| match message {
                    RecvAncillaryMessage::ScmRights(mut paths) => paths.next(),
                    _ => None,
                });
                return Some((codec::decode(&bytes[..len]).ok()?, path.and_then(set_aside)));
            }
        }
    }
}

fn set_aside(path: OwnedFd) -> Option<Socket> {
    let moved = rustix::io::fcntl_dupfd_cloexec(path, DESCRIPTORS.start).ok()?;
    DESCRIPTORS.contains(&moved.as_raw_fd()).then(|| Socket(moved.into_raw_fd()))
}

/// Sleeps until a socket is ready or the courier has something, and returns whether that has.
pub fn sleep(sockets: impl Iterator<Item = (Socket, bool)>, timeout: Duration) -> bool {
    poll_all([(Socket(COURIER_FD), false)].into_iter().chain(sockets), timeout) & 1 != 0
}
