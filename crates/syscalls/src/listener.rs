//! Taking watched calls from the kernel, and answering them.

use std::io::{self, IoSliceMut};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};

use libc::*;
use nix::errno::Errno;
use nix::sys::socket::{ControlMessageOwned, MsgFlags, recvmsg};

use crate::filter::AUDIT_ARCH_X86_64;
use crate::{Call, Caller, table};

/// `SECCOMP_USER_NOTIF_FD_SYNC_WAKE_UP`: the caller and the listener take turns on one core.
const SYNC_WAKE_UP: u64 = 1;

pub struct Listener(OwnedFd);

/// A call that waits for its reply.
pub struct Notification {
    id: u64,
    pub caller: Caller,
    pub call: Call,
}

pub enum Reply {
    /// The kernel makes the call.
    Continue,
    Return(i64),
    Fail(i32),
    /// The call returns a descriptor of this opening.
    Descriptor {
        file: OwnedFd,
        closes_on_exec: bool,
        /// One that is free, or else the lowest is taken.
        number: Option<i32>,
    },
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Listener {
    /// From [`crate::Filter::install`]. `None` if the process has ended before that.
    pub fn receive(socket: &OwnedFd) -> io::Result<Option<Self>> {
        let (mut errno, mut room) = ([0; 4], nix::cmsg_space!(RawFd));
        let (mut parts, flags) = ([IoSliceMut::new(&mut errno)], MsgFlags::MSG_CMSG_CLOEXEC);
        let message = recvmsg::<()>(socket.as_raw_fd(), &mut parts, Some(&mut room), flags)?;
        let Some(ControlMessageOwned::ScmRights(numbers)) = message.cmsgs()?.next() else {
            return match i32::from_ne_bytes(errno) {
                0 => Ok(None),
                errno => Err(io::Error::from_raw_os_error(errno)),
            };
        };
        // SAFETY: the descriptor has just been given to us, and the request takes a plain number.
        // Before Linux 6.6 it fails, and calls are only slower.
        unsafe {
            ioctl(numbers[0], SECCOMP_IOCTL_NOTIF_SET_FLAGS, SYNC_WAKE_UP);
            Ok(Some(Self(OwnedFd::from_raw_fd(numbers[0]))))
        }
    }

    fn request<T>(&self, request: Ioctl, argument: &mut T) -> Result<i32, Errno> {
        // SAFETY: each caller passes the type that its request works on.
        Errno::result(unsafe { ioctl(self.0.as_raw_fd(), request, std::ptr::from_mut(argument)) })
    }

    /// For when the listener is readable. `None` if the call has been interrupted meanwhile.
    pub fn next(&self) -> Option<Notification> {
        // SAFETY: it holds only integers, and the kernel wants them zero.
        let mut notice: seccomp_notif = unsafe { std::mem::zeroed() };
        self.request(SECCOMP_IOCTL_NOTIF_RECV, &mut notice).ok()?;
        let seccomp_notif { id, pid, data, .. } = notice;
        let call = match data.arch {
            AUDIT_ARCH_X86_64 => table::decode(data.nr.into(), data.args),
            _ => Call::Foreign,
        };
        Some(Notification { id, caller: Caller::new(pid as i32), call })
    }

    /// False once the caller has been interrupted or killed.
    pub fn is_waiting(&self, notification: &Notification) -> bool {
        self.request(SECCOMP_IOCTL_NOTIF_ID_VALID, &mut { notification.id }).is_ok()
    }

    /// Returns whether the caller was still waiting. If not, it makes the call again or has ended.
    pub fn reply(&self, notification: &Notification, reply: Reply) -> bool {
        let id = notification.id;
        let (val, errno, flags) = match reply {
            Reply::Continue => (0, 0, SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32),
            Reply::Return(value) => (value, 0, 0),
            Reply::Fail(errno) => (0, errno, 0),
            Reply::Descriptor { file, closes_on_exec, number } => {
                let mut addition = seccomp_notif_addfd {
                    id,
                    flags: number.map_or(0, |_| SECCOMP_ADDFD_FLAG_SETFD as u32),
                    srcfd: file.as_raw_fd() as u32,
                    newfd: number.unwrap_or(0) as u32,
                    newfd_flags: if closes_on_exec { O_CLOEXEC as u32 } else { 0 },
                };
                let added = self.request(SECCOMP_IOCTL_NOTIF_ADDFD, &mut addition).or_else(|_| {
                    // The number may be above the process's limit.
                    (addition.flags, addition.newfd) = (0, 0);
                    self.request(SECCOMP_IOCTL_NOTIF_ADDFD, &mut addition)
                });
                match added {
                    Ok(number) => (number.into(), 0, 0),
                    Err(errno) => (0, errno as i32, 0),
                }
            }
        };
        let mut response = seccomp_notif_resp { id, val, error: -errno, flags };
        self.request(SECCOMP_IOCTL_NOTIF_SEND, &mut response).is_ok()
    }
}

/// Has each read of a socket wait for all that it asks for, so that it can stand in for a device.
pub fn fill_every_read(socket: impl AsFd) -> io::Result<()> {
    let (socket, most) = (socket.as_fd().as_raw_fd(), i32::MAX);
    // SAFETY: the option is an integer, as long as is said.
    let outcome =
        unsafe { setsockopt(socket, SOL_SOCKET, SO_RCVLOWAT, (&raw const most).cast(), 4) };
    Ok(Errno::result(outcome).map(drop)?)
}
