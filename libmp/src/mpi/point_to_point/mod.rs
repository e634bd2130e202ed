//! Sends and receives, in every mode and form.

pub mod buffered;
pub mod probes;

use cmde_mailbox::RankSide;
use cmde_protocol::fragment::Purpose;

use crate::engine::{Completion, Pattern, RequestId};
use crate::mpi::endpoint::{Destination, Route};
use crate::mpi::request::status::{self, StatusOut};
use crate::mpi::request::{Active, Ending, Request};
use crate::mpi::{Blame, Buffer, Communicator, Given, Mpi, Result, Shared, progress};

/// A ready send is treated as a standard one.
#[derive(Clone, Copy, PartialEq)]
pub enum Mode {
    Standard,
    Synchronous,
    Buffered,
}

#[inline]
pub fn valid_tag(tag: i32) -> Result<i32> {
    ensure!(tag >= 0, Tag, "the tag is {tag}, and must not be negative");
    Ok(tag)
}

/// Whom a receive or a probe names.
#[derive(Clone, Copy)]
pub enum Source {
    Any,
    /// `MPI_PROC_NULL`.
    Nobody,
    /// A rank as the program gave it, which may not exist.
    Rank(i32),
}

/// A `tag` of `None` takes any. Returns `None` if the source is nobody.
#[inline(always)]
fn pattern(comm: &Communicator, source: Source, tag: Option<i32>) -> Result<Option<Pattern>> {
    let tag = tag.map(valid_tag).transpose()?;
    let source = match source {
        Source::Nobody => return Ok(None),
        Source::Any => None,
        Source::Rank(rank) => Some(comm.peers().member(rank)?),
    };
    Ok(Some(Pattern { context: comm.context(Purpose::Program), source, tag }))
}

/// A send whose arguments have been checked.
pub struct Send {
    mpi: Mpi,
    mode: Mode,
    buffer: Buffer,
    /// `None` for `MPI_PROC_NULL`.
    route: Option<Route>,
    comm: Shared<Communicator>,
}

impl Send {
    #[inline(always)]
    pub fn new(
        mpi: Mpi,
        mode: Mode,
        given: Given,
        dest: Option<i32>,
        tag: i32,
        comm: Shared<Communicator>,
    ) -> Result<Self> {
        let (buffer, tag) = (given.check(mpi)?, valid_tag(tag)?);
        let destination = dest.map(|dest| comm.peers().member(dest)).transpose()?;
        let context = comm.context(Purpose::Program);
        let route = destination.map(|destination| Route { destination, context, tag });
        Ok(Self { mpi, mode, buffer, route, comm })
    }

    #[inline(always)]
    fn hand_over(&self) -> Result<RequestId> {
        let mut endpoint = self.mpi.endpoint();
        let Some(route) = self.route else {
            return Ok(endpoint.engine.completed_request(Completion::Sent));
        };
        if self.mode != Mode::Buffered {
            return Ok(endpoint.start_send(route, &self.buffer, self.mode == Mode::Synchronous));
        }
        let room = buffered::room(self.mpi, &self.comm, self.buffer.bytes())?;
        let most_bytes = room.saturating_add(endpoint.mailbox.unexpected_budget_bytes() as usize);
        drop(endpoint);
        progress::await_copies_within(self.mpi, most_bytes);
        let mut endpoint = self.mpi.endpoint();
        let sending = endpoint.start_copied_send(route, &self.buffer);
        endpoint.engine.release(sending);
        Ok(endpoint.engine.completed_request(Completion::Sent))
    }

    #[inline(always)]
    pub fn run(self) -> Result {
        let sending = match (self.mode, self.route) {
            (Mode::Standard, Some(route)) => self.mpi.endpoint().send(route, &self.buffer),
            _ => Some(self.hand_over()?),
        };
        if let Some(sending) = sending {
            progress::finish(self.mpi, sending);
        }
        Ok(())
    }

    #[inline(always)]
    pub fn start(&self) -> Result<Active> {
        Ok(Active { id: self.hand_over()?, ending: Ending::Message(self.comm.clone()) })
    }

    pub fn persistent(self) -> Request {
        Request::persistent(move || {
            self.start().map_err(|error| error.blaming(Blame::of(&self.comm)))
        })
    }
}

#[inline(always)]
fn post(mpi: Mpi, buffer: Buffer, pattern: Option<Pattern>, is_cancellable: bool) -> RequestId {
    let engine = &mut mpi.endpoint().engine;
    match pattern {
        Some(pattern) => engine.post(pattern, Destination::Program(buffer), is_cancellable),
        None => engine.completed_request(Completion::NoPeer),
    }
}

/// A receive whose arguments have been checked.
#[derive(Clone)]
pub struct Receive {
    mpi: Mpi,
    buffer: Buffer,
    pattern: Option<Pattern>,
    comm: Shared<Communicator>,
}

impl Receive {
    #[inline(always)]
    pub fn new(
        mpi: Mpi,
        given: Given,
        source: Source,
        tag: Option<i32>,
        comm: Shared<Communicator>,
    ) -> Result<Self> {
        let buffer = given.check(mpi)?;
        Ok(Self { mpi, buffer, pattern: pattern(&comm, source, tag)?, comm })
    }

    #[inline(always)]
    fn post(self, is_cancellable: bool) -> Active {
        let id = post(self.mpi, self.buffer, self.pattern, is_cancellable);
        Active { id, ending: Ending::Message(self.comm) }
    }

    #[inline(always)]
    pub fn run(self, status: impl StatusOut) -> Result {
        status.check()?;
        let Self { mpi, buffer, pattern, comm } = self;
        let id = post(mpi, buffer, pattern, false);
        progress::wait(mpi, id);
        let completion = mpi.endpoint().engine.conclude(id);
        status.report(status::of(completion, &comm))
    }

    #[inline(always)]
    pub fn start(self) -> Active {
        self.post(true)
    }

    pub fn persistent(self) -> Request {
        Request::persistent(move || Ok(self.clone().start()))
    }
}

/// A send and a receive at once. With `replaces`, they have one buffer.
pub struct Exchange {
    pub send: Send,
    pub receive: Receive,
    pub replaces: bool,
}

impl Exchange {
    /// The receive is posted first if it can be, so that its message goes straight to its place.
    fn begin(self) -> Result<(RequestId, Active)> {
        if let (true, Send { mpi, buffer, route: Some(route), .. }) = (self.replaces, &self.send) {
            let sending = mpi.endpoint().start_copied_send(*route, buffer);
            return Ok((sending, self.receive.post(false)));
        }
        let receiving = self.receive.post(false);
        Ok((self.send.hand_over()?, receiving))
    }

    pub fn run(self, status: impl StatusOut) -> Result {
        status.check()?;
        let mpi = self.send.mpi;
        let (sending, receiving) = self.begin()?;
        progress::finish(mpi, sending);
        status.report(receiving.finish(mpi))
    }

    #[inline(always)]
    pub fn start(self) -> Result<Active> {
        let (mpi, comm) = (self.send.mpi, self.send.comm.clone());
        let (sending, Active { id: receiving, .. }) = self.begin()?;
        let blame = Blame::of(&comm);
        let work = async move {
            progress::settle(mpi, &[sending, receiving]).await;
            mpi.endpoint().finish(sending);
            let (status, result) = status::of(mpi.endpoint().finish(receiving).0, &comm);
            result.map(|()| status)
        };
        Ok(Active::spawn(mpi, blame, Box::pin(work)))
    }
}
