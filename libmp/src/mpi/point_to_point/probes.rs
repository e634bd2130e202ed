//! Probes, and receiving the message that a matched probe has taken.

use super::pattern;
use crate::abi::arguments::{InOut, Statuses};
use crate::abi::mpich::*;
use crate::engine::{ArrivalId, Question};
use crate::mpi::communicator::Communicator;
use crate::mpi::datatype::buffer::Given;
use crate::mpi::environment::errhandler::Blame;
use crate::mpi::error::{Error, Result};
use crate::mpi::handle::{Handle, Shared, kind};
use crate::mpi::progress;
use crate::mpi::request::{Active, Ending, status};
use crate::mpi::session::Destination;
use crate::mpi::state::Mpi;

pub struct Message {
    arrival: ArrivalId,
    communicator: Shared<Communicator>,
}

kind!(Message: i32 = "MPI_Message", MPI_MESSAGE_NULL, 0xec00_0000, MPI_ERR_REQUEST);

pub struct Probe {
    pub source: i32,
    pub tag: i32,
    pub communicator: Shared<Communicator>,
    pub blocking: bool,
}

enum Found {
    Nothing,
    NoPeer,
    Message(ArrivalId),
}

impl Probe {
    fn find(&self, mpi: Mpi, status: Statuses) -> Result<Found> {
        status.check()?;
        let Some(pattern) = pattern(&self.communicator, self.source, self.tag)? else {
            return status.set(0, status::of_no_peer()).map(|()| Found::NoPeer);
        };
        progress::serve(mpi, self.blocking.then_some(Question::Probe(pattern)));
        let mut session = mpi.session();
        let Some(arrival) = session.probe(pattern, self.blocking) else {
            return Ok(Found::Nothing);
        };
        let envelope = session.engine.envelope(arrival);
        status.set(0, status::of_message(&envelope, envelope.message_bytes, &self.communicator))?;
        Ok(Found::Message(arrival))
    }

    pub fn look(self, mpi: Mpi, status: Statuses) -> Result<bool> {
        Ok(!matches!(self.find(mpi, status)?, Found::Nothing))
    }

    /// The handle is null if there is no message.
    pub fn take(self, mpi: Mpi, status: Statuses) -> Result<Handle<Message>> {
        Ok(match self.find(mpi, status)? {
            Found::Nothing => Handle::null(),
            Found::NoPeer => Handle::new(MPI_MESSAGE_NO_PROC),
            Found::Message(arrival) => {
                let mut messages = mpi.messages.borrow_mut();
                let handle = Handle::next_in(&messages)?;
                mpi.session().engine.set_aside(arrival);
                messages.insert(Message { arrival, communicator: self.communicator });
                handle
            }
        })
    }
}

pub fn receive(mpi: Mpi, given: Given, message: InOut<Handle<Message>>) -> Result<Active> {
    let (handle, mut messages) = (message.get(), mpi.messages.borrow_mut());
    if handle.value() == MPI_MESSAGE_NO_PROC.into() {
        message.set(Handle::null());
        return Ok(Active::done(mpi, status::of_no_peer()));
    }
    let communicator = &messages.get(handle.place()).ok_or_else(|| handle.invalid())?.communicator;
    let buffer = given.check(mpi).map_err(|error: Error| error.blaming(Blame::of(communicator)))?;
    let Message { arrival, communicator } = messages.remove(handle.place());
    message.set(Handle::null());
    let id = mpi.session().engine.post_probed(arrival, Destination::Program(buffer));
    Ok(Active { id, ending: Ending::Message(communicator) })
}
