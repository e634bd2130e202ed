//! A reaper that outlives its process tree, to hold another. To start one, with its namespaces, takes
//! several times as long as a short program runs.

use std::fs::File;
use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::os::unix::net::UnixStream;
use std::rc::Rc;

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sched::{sched_getaffinity, sched_setaffinity};
use nix::sys::signal::{Signal, kill};
use nix::sys::wait::waitpid;
use nix::unistd::Pid;
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, recvmsg};
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg};

use crate::Given;

/// Above what a rank is given.
const MOST_GIVEN: usize = 32;
const ROOM: usize = rustix::cmsg_space!(ScmRights(MOST_GIVEN));

/// It has no processes, and none of their descriptors. Like a process tree, it belongs to one thread.
pub struct SpareReaper {
    pub(crate) id: Pid,
    /// `None` once a process tree has it.
    pub(crate) control: Option<Rc<UnixStream>>,
    pub(crate) numbers: Vec<RawFd>,
    /// How many seccomp filters it runs under.
    pub(crate) filters: Option<u64>,
}

impl SpareReaper {
    /// Gives it the next process tree's descriptors, and this thread's cores.
    pub(crate) fn engage(&mut self, given: &Given) -> io::Result<Rc<UnixStream>> {
        let fits = given.iter().map(|(number, _)| number).eq(&self.numbers);
        let control = self.control.as_ref().filter(|_| fits).ok_or(Errno::EINVAL)?;
        sched_setaffinity(self.id, &sched_getaffinity(Pid::from_raw(0))?)?;
        let files = Vec::from_iter(given.iter().map(|(_, file)| file.as_fd()));
        let mut room = [MaybeUninit::uninit(); ROOM];
        let mut rights = SendAncillaryBuffer::new(&mut room);
        rights.push(SendAncillaryMessage::ScmRights(&files)).then_some(()).ok_or(Errno::EINVAL)?;
        sendmsg(control, &[IoSlice::new(&[1])], &mut rights, SendFlags::NOSIGNAL)?;
        Ok(self.control.take().ok_or(Errno::EINVAL)?)
    }
}

impl Drop for SpareReaper {
    fn drop(&mut self) {
        if self.control.take().is_some() && kill(self.id, Signal::SIGKILL).is_ok() {
            while waitpid(self.id, None) == Err(Errno::EINTR) {}
        }
    }
}

/// In a reaper that may become a spare.
pub struct Tenancy {
    /// Of the descriptors that each process tree is given.
    numbers: Vec<RawFd>,
    /// Keeps those numbers taken between two process trees.
    placeholder: File,
    /// Tells of any change of the mounts since it was opened.
    mounts: File,
}

impl Tenancy {
    pub fn begin(numbers: Vec<RawFd>) -> io::Result<Self> {
        let (placeholder, mounts) = (File::open("/dev/null")?, File::open("/proc/self/mounts")?);
        Ok(Self { numbers, placeholder, mounts })
    }

    fn place(file: impl AsFd, number: RawFd) -> bool {
        // SAFETY: the reaper makes no use of what it holds at that number.
        unsafe { libc::dup2(file.as_fd().as_raw_fd(), number) >= 0 }
    }

    /// Lets go of the ended process tree's descriptors. False if that may have left mounts behind.
    pub fn vacate(&self) -> bool {
        let mut mounts = [PollFd::new(self.mounts.as_fd(), PollFlags::POLLPRI)];
        poll(&mut mounts, PollTimeout::ZERO) == Ok(0)
            && self.numbers.iter().all(|&number| Self::place(&self.placeholder, number))
    }

    /// False if anything comes but the next process tree's descriptors.
    pub fn await_next(&self, socket: &UnixStream) -> bool {
        let mut room = [MaybeUninit::uninit(); ROOM];
        let mut rights = RecvAncillaryBuffer::new(&mut room);
        let _ = recvmsg(socket, &mut [IoSliceMut::new(&mut [0])], &mut rights, RecvFlags::empty());
        let Some(RecvAncillaryMessage::ScmRights(files)) = rights.drain().next() else {
            return false;
        };
        files.len() == self.numbers.len()
            && files.zip(&self.numbers).all(|(file, &number)| Self::place(file, number))
    }
}
