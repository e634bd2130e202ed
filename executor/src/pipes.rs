//! The executor's ends of a rank's pipes.

use std::io;
use std::os::fd::OwnedFd;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use cmde_mailbox::DOORBELL_FD;
use cmde_protocol::limits::{KIB, MIB};
use cmde_snapshot::Given;
use cmde_transport::Alarm;
use rustix::buffer::spare_capacity;
use rustix::fs::{OFlags, fcntl_setfl};
use rustix::pipe::{PipeFlags, fcntl_getpipe_size, fcntl_setpipe_size, pipe_with};
use tokio::io::unix::AsyncFd;
use tokio::time::{Instant, Sleep};

/// So much output within this time is a flood.
const FLOOD: (usize, Duration) = (32 * KIB, Duration::from_millis(4));
const USUAL_PIPE_BYTES: usize = 64 * KIB;
const FLOODED_PIPE_BYTES: usize = MIB;
const FLOODS_REST: Duration = Duration::from_millis(1);
/// So many reads within this time are a trickle.
const TRICKLE: (u32, Duration) = (40, Duration::from_millis(200));
const TRICKLES_REST: Duration = Duration::from_millis(20);

pub struct Pipes {
    pub doorbell: Reading,
    /// Standard output, then standard error.
    pub output: [Printing; 2],
    input: Option<AsyncFd<OwnedFd>>,
    /// The rank's own end, which tells how much it has left unread.
    input_far_end: OwnedFd,
}

/// A pipe from the rank. Its end is `None` once every writer has gone.
pub struct Reading(Option<AsyncFd<OwnedFd>>, Alarm);

/// A pipe of output. Each read costs a turn of every process on its way. So the pipe is left to fill between
/// reads when lines trickle in one by one, and in a flood, for which it is enlarged.
pub struct Printing {
    reading: Reading,
    /// The pipe, while it is left to fill. It is out of the event loop, which each write would wake.
    resting: Option<(OwnedFd, Pin<Box<Sleep>>)>,
    /// The bytes that have come since this time.
    recent: (usize, Instant),
    is_enlarged: bool,
    /// The reads since this time. `None` if a trickle is not gathered.
    recent_reads: Option<(u32, Instant)>,
}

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
        // Standard error is read at once, and standard output with it, so that their order is kept.
        let output = [
            Printing::new(from_rank(1, PipeFlags::empty())?, true),
            Printing::new(from_rank(2, PipeFlags::empty())?, false),
        ];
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
        let polled = alarm.poll(context, |context| pipe.poll_read_ready(context));
        let Poll::Ready(Ok(mut ready)) = polled else { return false };
        ready.clear_ready();
        true
    }

    pub fn drain(&mut self) -> Vec<u8> {
        let Some(pipe) = &self.0 else { return Vec::new() };
        let bytes = drain(pipe.get_ref());
        self.0.take_if(|_| bytes.is_none());
        bytes.unwrap_or_default()
    }
}

/// Empties the pipe, in one read of its whole capacity. A writer that is blocked in a long write
/// tells of more only if it finds the pipe empty, so a read of less could leave both waiting.
/// `None` once every writer has gone.
fn drain(pipe: &OwnedFd) -> Option<Vec<u8>> {
    let mut bytes = Vec::with_capacity(fcntl_getpipe_size(pipe).unwrap_or(MIB));
    (rustix::io::read(pipe, spare_capacity(&mut bytes)) != Ok(0)).then_some(bytes)
}

impl Printing {
    fn new(reading: Reading, gathers_a_trickle: bool) -> Self {
        let recent_reads = gathers_a_trickle.then_some((0, Instant::now()));
        Self {
            reading,
            resting: None,
            recent: (0, Instant::now()),
            is_enlarged: false,
            recent_reads,
        }
    }

    /// Like [`Reading::poll`], and also true when a rest has ended.
    pub fn poll(&mut self, context: &mut Context<'_>) -> bool {
        let Some((pipe, mut rest)) = self.resting.take() else { return self.reading.poll(context) };
        if rest.as_mut().poll(context).is_pending() {
            self.resting = Some((pipe, rest));
            return false;
        }
        #[allow(deprecated, reason = "unsound only for a descriptor that it does not own")]
        match AsyncFd::try_new(pipe) {
            Ok(pipe) => self.reading = Reading(Some(pipe), Alarm::default()),
            Err(error) => self.rest(error.into_parts().0, FLOODS_REST),
        }
        true
    }

    fn rest(&mut self, pipe: OwnedFd, time: Duration) {
        self.resting = Some((pipe, Box::pin(tokio::time::sleep(time))));
    }

    /// Counts a read of so many bytes. A trickle lasts as long as each rest ends in a small one.
    fn is_trickling(&mut self, bytes: usize, now: Instant) -> bool {
        let Some((reads, since)) = &mut self.recent_reads else { return false };
        if now > *since + TRICKLE.1 || bytes >= USUAL_PIPE_BYTES / 4 {
            (*reads, *since) = (0, now);
        }
        *reads += u32::from(bytes > 0);
        let is_trickling = bytes > 0 && *reads >= TRICKLE.0;
        if is_trickling {
            (*reads, *since) = (TRICKLE.0, now);
        }
        is_trickling
    }

    /// The pipe must be polled afterwards, or the end of a rest would wake nobody.
    pub fn drain(&mut self) -> Vec<u8> {
        if let Some((pipe, _)) = &self.resting {
            return drain(pipe).unwrap_or_default();
        }
        let (bytes, now) = (self.reading.drain(), Instant::now());
        if now > self.recent.1 + FLOOD.1 {
            self.recent = (0, now);
        }
        self.recent.0 += bytes.len();
        let is_flooded = self.recent.0 >= FLOOD.0;
        if let Some(pipe) = self.reading.0.as_ref().filter(|_| is_flooded != self.is_enlarged) {
            // A user has only so much room for pipes.
            let size = if is_flooded { FLOODED_PIPE_BYTES } else { USUAL_PIPE_BYTES };
            self.is_enlarged ^= fcntl_setpipe_size(pipe, size).is_ok();
        }
        let rest = match (is_flooded, self.is_trickling(bytes.len(), now)) {
            (true, _) if self.is_enlarged && bytes.len() < FLOODED_PIPE_BYTES / 2 => {
                Some(FLOODS_REST)
            }
            (false, true) => Some(TRICKLES_REST),
            _ => None,
        };
        if let Some((time, pipe)) = rest.and_then(|time| Some((time, self.reading.0.take()?))) {
            self.rest(pipe.into_inner(), time);
        }
        bytes
    }
}
