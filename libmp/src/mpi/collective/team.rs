//! The ranks of one collective, and the rounds of messages that it consists of.

use std::cell::RefCell;
use std::cmp::Ordering;

use cmde_protocol::Rank;
use smallvec::SmallVec;

use crate::engine::{Completion, Pattern, RequestId};
use crate::mpi::endpoint::{Destination, Part, Payload, Route};
use crate::mpi::error::zeroed;
use crate::mpi::{Buffer, Error, Group, Mpi, Result, Shared, progress};

#[derive(Clone)]
pub struct Team {
    pub mpi: Mpi,
    pub group: Shared<Group>,
    pub rank: usize,
    pub context: u64,
    pub tag: i32,
    /// Set for a collective of the program's, whose ranks may disagree on sizes. Others depend on this rank's later
    /// rounds, so it goes on after an error, and keeps the first.
    failure: Option<RefCell<Option<Error>>>,
}

/// Sends and receives that are under way together.
pub struct Round<'a> {
    team: &'a Team,
    /// Most rounds are a send and a receive.
    requests: SmallVec<[RequestId; 2]>,
    /// Whether a message may be shorter than the program's buffer. It may not if it is passed on.
    pub is_lenient: bool,
}

/// The two sides of a collective must agree on how much passes between them.
#[inline]
pub fn check_size(sent: usize, expected: usize) -> Result {
    match sent.cmp(&expected) {
        Ordering::Equal => Ok(()),
        Ordering::Greater => Err(Error::truncated(sent as u64, expected as u64)),
        Ordering::Less if sent == 0 => fail!(
            Other,
            "another rank has failed in this collective, or has sent nothing: make the counts agree"
        ),
        Ordering::Less => fail!(
            Count,
            "{sent} bytes were sent where {expected} are expected: make the counts agree"
        ),
    }
}

/// As [`check_size`], for a receiver that may have room to spare.
pub fn check_fits(sent: usize, room: usize) -> Result {
    check_size(sent, room.min(sent))
}

impl Round<'_> {
    #[inline]
    fn route(&self, destination: Rank) -> Route {
        Route { destination, context: self.team.context, tag: self.team.tag }
    }

    /// `message` is free on return.
    #[inline]
    pub fn send(&mut self, to: Rank, message: &(impl Payload + ?Sized)) {
        let (route, mpi) = (self.route(to), self.team.mpi);
        if self.team.has_failed() {
            // An empty message makes a receiver fail too, where that would take this rank's data for right.
            return self.requests.push(mpi.endpoint().start_copied_send(route, &[][..]));
        }
        self.requests.push(match mpi.tasks.is_in_background() {
            true => mpi.endpoint().start_copied_send(route, message),
            false => mpi.endpoint().send_now(route, message, false),
        });
    }

    /// `block` must stay as it is until the round is finished. A slow receiver then holds up no other.
    #[inline]
    pub fn lend(&mut self, to: Rank, block: &Buffer) {
        self.requests.push(self.team.mpi.endpoint().start_send(self.route(to), block, false));
    }

    pub fn receive_part(&mut self, from: Rank, part: Part) {
        self.receive(from, Destination::Part(Box::new(part)))
    }

    #[inline]
    pub fn receive(&mut self, from: Rank, destination: Destination) {
        let pattern =
            Pattern { context: self.team.context, source: Some(from), tag: Some(self.team.tag) };
        self.requests.push(self.team.mpi.endpoint().engine.post(pattern, destination, false));
    }

    /// Returns the bytes of the last receive that was not into the program's memory.
    pub async fn finish(self) -> Result<Vec<u8>> {
        let mpi = self.team.mpi;
        if !self.requests.is_empty() {
            progress::settle(mpi, &self.requests).await;
        }
        let (mut own, mut result) = (Vec::new(), Ok(()));
        for &request in &self.requests {
            let (Completion::Received { envelope, .. }, Some(destination)) =
                mpi.endpoint().finish(request)
            else {
                continue;
            };
            let sent = envelope.message_bytes as usize;
            let expected = match destination {
                Destination::Program(buffer) if self.is_lenient => buffer.bytes().min(sent),
                Destination::Program(buffer) => buffer.bytes(),
                Destination::Part(part) => part.bytes(),
                Destination::Own(bytes) => {
                    own = bytes;
                    own.len()
                }
            };
            result = result.and(check_size(sent, expected));
        }
        self.team.defer(result).map(|()| own)
    }
}

impl Team {
    #[inline]
    pub fn new(mpi: Mpi, group: Shared<Group>, rank: usize, context: u64, tag: i32) -> Self {
        Self { mpi, group, rank, context, tag, failure: None }
    }

    #[inline]
    pub(super) fn deferring_errors(self) -> Self {
        Self { failure: Some(RefCell::new(None)), ..self }
    }

    #[inline]
    pub(super) fn defer(&self, result: Result) -> Result {
        match (result, &self.failure) {
            (Err(error), Some(failure)) => _ = failure.borrow_mut().get_or_insert(error),
            (result, _) => result?,
        }
        Ok(())
    }

    #[inline]
    pub(super) fn has_failed(&self) -> bool {
        self.failure.as_ref().is_some_and(|failure| failure.borrow().is_some())
    }

    #[inline]
    pub(super) fn take_failure(&self) -> Result {
        self.failure.as_ref().and_then(RefCell::take).map_or(Ok(()), Err)
    }

    #[inline]
    pub fn size(&self) -> usize {
        self.group.size()
    }

    #[inline]
    pub fn member(&self, rank: usize) -> Rank {
        self.group.members[rank]
    }

    pub(super) fn after(&self, distance: usize) -> Rank {
        self.member((self.rank + distance) % self.size())
    }

    pub(super) fn before(&self, distance: usize) -> Rank {
        self.after(self.size() - distance)
    }

    #[inline]
    pub fn round(&self) -> Round<'_> {
        Round { team: self, requests: SmallVec::new(), is_lenient: false }
    }

    pub async fn send(&self, to: Rank, message: &(impl Payload + ?Sized)) -> Result {
        let mut round = self.round();
        round.send(to, message);
        round.finish().await.map(drop)
    }

    pub async fn receive(&self, from: Rank, bytes: usize) -> Result<Vec<u8>> {
        let mut round = self.round();
        round.receive(from, Destination::Own(zeroed(bytes)?));
        round.finish().await
    }

    pub async fn receive_into(&self, from: Rank, buffer: &Buffer) -> Result {
        let mut round = self.round();
        round.receive(from, Destination::Program(buffer.clone()));
        round.finish().await.map(drop)
    }

    /// Returns how many bytes were sent, whether or not they fit.
    pub(super) async fn receive_any_size(&self, from: Rank, destination: Destination) -> usize {
        let mut round = self.round();
        round.receive(from, destination);
        progress::settle(self.mpi, &round.requests).await;
        let (Completion::Received { envelope, .. }, _) =
            self.mpi.endpoint().finish(round.requests[0])
        else {
            unreachable!("it is a receive")
        };
        envelope.message_bytes as usize
    }

    /// Returns `room`, filled.
    pub async fn exchange(
        &self,
        to: Rank,
        message: &[u8],
        from: Rank,
        room: Vec<u8>,
    ) -> Result<Vec<u8>> {
        let mut round = self.round();
        round.receive(from, Destination::Own(room));
        round.send(to, message);
        round.finish().await
    }
}
