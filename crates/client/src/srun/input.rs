//! A step's standard input. Its start goes with the command, and the rest follows as ranks ask for it, in whole
//! fragments, so that a replay cuts it at the same places.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::AsFd;

use anyhow::{Context, Result};
use cmde_protocol::client::Update;
use cmde_protocol::limits::{FRAGMENT_BYTES, STEP_INPUT_BYTES};
use cmde_protocol::step::More;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use rustix::thread::Timespec;

const FAILURE: &str = "cannot read standard input";

/// Reads past no buffer, since [`Input`] goes on from where this stops.
pub fn start_of_input() -> Result<Vec<u8>> {
    let (mut start, stream) = (Vec::new(), File::from(io::stdin().as_fd().try_clone_to_owned()?));
    stream.take(STEP_INPUT_BYTES as u64).read_to_end(&mut start).context(FAILURE)?;
    Ok(start)
}

#[derive(Default)]
pub struct Input {
    /// The number of the fragment that `partial` begins.
    next: u64,
    partial: Vec<u8>,
    /// The fragments just before that, which the dispatcher is not known to have.
    unstored: Vec<Vec<u8>>,
    stored: u64,
    wanted: u64,
    has_ended: bool,
}

impl Input {
    /// `None` if the start is all that there is.
    pub fn after(start: &[u8]) -> Option<Self> {
        let next = (STEP_INPUT_BYTES / FRAGMENT_BYTES) as u64;
        (start.len() == STEP_INPUT_BYTES).then(|| Self { next, ..Self::default() })
    }

    /// Takes what is wanted and has come, and returns whether there is a new fragment to send.
    pub fn read(&mut self) -> Result<bool> {
        let (stream, before) = (io::stdin(), self.unstored.len());
        let has_come = || {
            poll(&mut [PollFd::new(&stream, PollFlags::IN)], Some(&Timespec::default())) == Ok(1)
        };
        while !self.has_ended && self.next < self.wanted.max(self.stored) && has_come() {
            let mut buffer = vec![0; FRAGMENT_BYTES - self.partial.len()];
            let len = match rustix::io::read(&stream, &mut buffer[..]) {
                Err(Errno::INTR | Errno::AGAIN) => break,
                read => read.context(FAILURE)?,
            };
            self.partial.extend(&buffer[..len]);
            if len == 0 || len == buffer.len() {
                let fragment = std::mem::take(&mut self.partial);
                self.has_ended = fragment.is_empty();
                self.unstored.extend((self.next >= self.stored).then_some(fragment));
                self.next += 1;
            }
        }
        Ok(self.unstored.len() > before)
    }

    /// A restored `srun` reads all that its forerunner had, or what writes to it would be cut short.
    pub fn catch_up(&mut self) -> Result<()> {
        self.wanted = 0;
        while !self.has_ended && self.next < self.stored {
            let _ = poll(&mut [PollFd::new(&io::stdin(), PollFlags::IN)], None);
            self.read()?;
        }
        Ok(())
    }

    fn first_unstored(&self) -> u64 {
        self.next - self.unstored.len() as u64
    }

    pub fn tell(&self, more: &mut More) {
        more.input = Some((self.first_unstored(), self.unstored.clone()));
        more.input_wanted = Some(self.wanted);
    }

    pub fn hear(&mut self, update: &Update) {
        (self.stored, self.wanted) = (update.input_stored, update.input_wanted);
        let now_stored = self.stored.saturating_sub(self.first_unstored()) as usize;
        self.unstored.drain(..now_stored.min(self.unstored.len()));
    }
}
