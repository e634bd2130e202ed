//! The executor's ends of a rank's pipes.

use std::io;
use std::os::fd::OwnedFd;
use std::task::{Context, Poll};

use cmde_mailbox::DOORBELL_FD;
use cmde_protocol::limits::MIB;
use cmde_snapshot::Given;
use cmde_transport::Alarm;
use rustix::buffer::spare_capacity;
use rustix::fs::{OFlags, fcntl_setfl};
use rustix::pipe::{PipeFlags, fcntl_getpipe_size, pipe_with};
use tokio::io::unix::AsyncFd;

pub struct Pipes {
    pub doorbell: Reading,
    /// Standard output, then standard error.
    pub output: [Reading; 2],
    input: Option<AsyncFd<OwnedFd>>,
    /// The rank's own end, which tells how much it has left unread.
    input_far_end: OwnedFd,
}

/// `None` once every writer has gone.
pub struct Reading(Option<AsyncFd<OwnedFd>>, Alarm);

fn watched(end: OwnedFd) -> io::Result<Option<AsyncFd<OwnedFd>>> {
    fcntl_setfl(&end, OFlags::NONBLOCK)?;
    watch(end).map(Some)
}

#[allow(deprecated, reason = "unsound only for a descriptor that it does not own")]
pub fn watch(descriptor: OwnedFd) -> io::Result<AsyncFd<OwnedFd>> {
    AsyncFd::new(descriptor)
}

impl Pipes {
    /// Adds the rank's ends to `given`.
    pub fn new(given: &mut Given) -> io::Result<Self> {
        let mut from_rank = |number, flags| Reading::new(given, number, flags);
        let doorbell = from_rank(DOORBELL_FD, PipeFlags::NONBLOCK)?;
        let output = [from_rank(1, PipeFlags::empty())?, from_rank(2, PipeFlags::empty())?];
        let (input_far_end, input) = pipe_with(PipeFlags::CLOEXEC)?;
        given.push((0, input_far_end.try_clone()?));
        Ok(Self { doorbell, output, input: watched(input)?, input_far_end })
    }

    pub fn unread_input(&self) -> usize {
        rustix::io::ioctl_fionread(&self.input_far_end).unwrap_or(0) as usize
    }

    pub fn close_input(&mut self) {
        self.input = None;
    }

    /// Writes what fits, or has the task woken when something would.
    pub fn poll_write_input(&self, context: &mut Context<'_>, bytes: &[u8]) -> Option<usize> {
        loop {
            let Poll::Ready(Ok(mut ready)) = self.input.as_ref()?.poll_write_ready(context) else {
                return None;
            };
            if let Ok(written) = ready.try_io(|pipe| Ok(rustix::io::write(pipe, bytes)?)) {
                return written.ok();
            }
        }
    }
}

impl Reading {
    /// Adds the writing end to `given`.
    pub fn new(given: &mut Given, number: i32, flags: PipeFlags) -> io::Result<Self> {
        let (ours, theirs) = pipe_with(PipeFlags::CLOEXEC | flags)?;
        given.push((number, theirs));
        Ok(Self(watched(ours)?, Alarm::default()))
    }

    /// Whether there may be something to read, in which case the caller must drain it. If not, the
    /// task is woken when there is.
    pub fn poll(&mut self, context: &mut Context<'_>) -> bool {
        let Self(Some(pipe), alarm) = self else { return false };
        let Poll::Ready(Ok(mut ready)) =
            alarm.poll(context, |context| pipe.poll_read_ready(context))
        else {
            return false;
        };
        ready.clear_ready();
        true
    }

    /// For a pipe that never holds more than a few bytes, which say nothing.
    pub fn discard(&mut self) {
        self.0.take_if(|pipe| rustix::io::read(pipe, &mut [0; 256]) == Ok(0));
    }

    /// Empties the pipe, in one read of its whole capacity. A writer that is blocked in a long write
    /// tells of more only if it finds the pipe empty, so a read of less could leave both waiting.
    pub fn drain(&mut self) -> Vec<u8> {
        let Some(pipe) = &self.0 else { return Vec::new() };
        let mut bytes = Vec::with_capacity(fcntl_getpipe_size(pipe).unwrap_or(MIB));
        if rustix::io::read(pipe, spare_capacity(&mut bytes)) == Ok(0) {
            self.0 = None;
        }
        bytes
    }
}
