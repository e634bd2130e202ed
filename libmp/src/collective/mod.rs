//! The blocking collectives, on packed bytes. Every receive names its source and every algorithm
//! depends on sizes alone, so a collective makes no observation and always combines in one order.
//!
//! `bounds` has one more entry than there are ranks: rank r's block is `bounds[r]..bounds[r + 1]`.

mod movement;
mod reduction;

use crate::abi::MPI_ERR_COUNT;
use crate::communicator::Communicator;
use crate::engine::{Completion, Pattern, RequestId};
use crate::error::{Error, Result};
use crate::session::{Route, Session};

pub struct Collective<'a> {
    session: &'a mut Session,
    communicator: &'a Communicator,
    pub rank: usize,
    pub size: usize,
}

/// The bounds of blocks of these sizes, end to end.
pub fn bounds(sizes: impl IntoIterator<Item = usize>) -> Vec<usize> {
    let ends = sizes.into_iter().scan(0, |end, size| {
        *end += size;
        Some(*end)
    });
    std::iter::once(0).chain(ends).collect()
}

/// 1, 2, 4 and so on, below `limit`.
fn doublings(limit: usize) -> impl DoubleEndedIterator<Item = usize> {
    (0..limit.next_power_of_two().trailing_zeros()).map(|power| 1 << power)
}

impl<'a> Collective<'a> {
    pub fn new(session: &'a mut Session, communicator: &'a Communicator) -> Self {
        Self { session, rank: communicator.rank, size: communicator.size(), communicator }
    }

    fn after(&self, distance: usize) -> usize {
        (self.rank + distance) % self.size
    }

    fn before(&self, distance: usize) -> usize {
        (self.rank + self.size - distance) % self.size
    }

    fn start_send(&mut self, to: usize, bytes: &[u8]) -> RequestId {
        let route = Route {
            destination: self.communicator.members()[to],
            context: self.communicator.context + 1,
            tag: 0,
        };
        self.session.start_send(route, bytes, false)
    }

    pub fn send(&mut self, to: usize, bytes: &[u8]) {
        let request = self.start_send(to, bytes);
        self.session.wait(request);
    }

    pub fn receive(&mut self, from: usize, mut buffer: &mut [u8]) -> Result {
        let source = Some(self.communicator.members()[from]);
        let pattern = Pattern { context: self.communicator.context + 1, source, tag: None };
        match self.session.receive(pattern, &mut buffer) {
            Completion::Received { envelope, .. } => {
                check_size(envelope.message_bytes as usize, buffer.len())
            }
            _ => Ok(()),
        }
    }

    fn exchange(&mut self, to: usize, bytes: &[u8], from: usize, buffer: &mut [u8]) -> Result {
        let request = self.start_send(to, bytes);
        let received = self.receive(from, buffer);
        self.session.wait(request);
        received
    }
}

/// The two sides of a collective must agree exactly on how much passes between them.
pub fn check_size(sent: usize, expected: usize) -> Result {
    match sent.cmp(&expected) {
        std::cmp::Ordering::Equal => Ok(()),
        std::cmp::Ordering::Greater => Err(Error::truncated(sent as u64, expected as u64)),
        std::cmp::Ordering::Less => Err(Error::new(
            MPI_ERR_COUNT,
            format!("{sent} bytes were sent where {expected} are expected: make the counts agree"),
        )),
    }
}
