//! Probes, and receiving the message that a matched probe has taken.

use super::pattern;
use crate::engine::{ArrivalId, Question};
use crate::mpi::endpoint::Destination;
use crate::mpi::point_to_point::Source;
use crate::mpi::request::status::{self, Status, StatusOut};
use crate::mpi::request::{Active, Ending};
use crate::mpi::{Blame, Communicator, Error, Given, Id, Ids, Mpi, Result, Shared, progress};

pub struct Message {
    arrival: ArrivalId,
    comm: Shared<Communicator>,
}

kind!(Message = "MPI_Message", Request);

impl Id<Message> {
    /// What a matched probe of `MPI_PROC_NULL` gives.
    pub const NO_PEER: Self = Self::predefined(0);
}

pub struct Probe {
    pub source: Source,
    pub tag: Option<i32>,
    pub comm: Shared<Communicator>,
    pub blocking: bool,
}

enum Found {
    Nothing,
    NoPeer,
    Message(ArrivalId),
}

impl Probe {
    fn find(&self, mpi: Mpi, status: impl StatusOut) -> Result<Found> {
        status.check()?;
        let Some(pattern) = pattern(&self.comm, self.source, self.tag)? else {
            return status.set(0, Status::NO_PEER).map(|()| Found::NoPeer);
        };
        let awaited = self.blocking.then_some(Question::Probe(pattern));
        let found = progress::serve_and_block(mpi, awaited, |endpoint| {
            endpoint.probe(pattern, self.blocking)
        });
        let Some(arrival) = found else {
            return Ok(Found::Nothing);
        };
        let envelope = mpi.endpoint().engine.envelope(arrival);
        status.set(0, status::of_message(&envelope, envelope.message_bytes, &self.comm))?;
        Ok(Found::Message(arrival))
    }

    pub fn look(self, mpi: Mpi, status: impl StatusOut) -> Result<bool> {
        Ok(!matches!(self.find(mpi, status)?, Found::Nothing))
    }

    /// The handle is null if there is no message.
    pub fn take(self, mpi: Mpi, status: impl StatusOut) -> Result<Id<Message>> {
        Ok(match self.find(mpi, status)? {
            Found::Nothing => Id::NULL,
            Found::NoPeer => Id::NO_PEER,
            Found::Message(arrival) => {
                let mut messages = mpi.messages.borrow_mut();
                let id = Id::next_in(&messages)?;
                mpi.endpoint().engine.set_aside(arrival);
                messages.insert(Message { arrival, comm: self.comm });
                id
            }
        })
    }
}

pub fn receive(mpi: Mpi, given: Given, message: impl Ids<Message>) -> Result<Active> {
    let (id, mut messages) = (message.id(0)?, mpi.messages.borrow_mut());
    if id == Id::NO_PEER {
        message.set_id(0, Id::NULL)?;
        return Ok(Active::done(mpi, Status::NO_PEER));
    }
    let comm = &messages.get(id.key()).ok_or_else(|| id.invalid())?.comm;
    let buffer = given.check(mpi).map_err(|error: Error| error.blaming(Blame::of(comm)))?;
    let Message { arrival, comm } = messages.remove(id.key());
    message.set_id(0, Id::NULL)?;
    let request = mpi.endpoint().engine.post_probed(arrival, Destination::Program(buffer));
    Ok(Active { id: request, ending: Ending::Message(comm) })
}
