//! Messages from one rank to another. A source or tag of `None` takes any.

use cmde_libmp::abi::mpich::{self, MPI_ANY_SOURCE, MPI_ANY_TAG, MPI_PROC_NULL};
use cmde_protocol::codec;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::library::{self, Posted, int};
use crate::{Communicator, Element, Error, Result};

/// What is known of a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Status {
    pub source: usize,
    pub tag: u32,
    pub bytes: usize,
}

fn status_of(call: impl FnOnce(&mut mpich::Status) -> Result) -> Result<Status> {
    let mut status = mpich::Status::default();
    call(&mut status)?;
    let bytes = status.bytes() as usize;
    Ok(Status { source: status.source as usize, tag: status.tag as u32, bytes })
}

fn pattern(from: impl Into<Option<usize>>, tag: impl Into<Option<u32>>) -> Result<(i32, i32)> {
    Ok((
        from.into().map_or(Ok(MPI_ANY_SOURCE), int)?,
        tag.into().map_or(Ok(MPI_ANY_TAG), |tag| int(tag as usize))?,
    ))
}

impl Communicator {
    /// Returns without waiting for the receive, unless the receiver's log is over its quota.
    pub fn send<T: Element>(&self, to: usize, tag: u32, data: &[T]) -> Result {
        library::send(data, int(to)?, int(tag as usize)?, self.handle)
    }

    /// The message may be shorter than `buffer`, but not longer.
    pub fn receive<T: Element>(
        &self,
        from: impl Into<Option<usize>>,
        tag: impl Into<Option<u32>>,
        buffer: &mut [T],
    ) -> Result<Status> {
        let (from, tag) = pattern(from, tag)?;
        status_of(|status| library::receive(buffer, from, tag, self.handle, status))
    }

    /// Sends to one rank while it receives from another. Here `None` is nobody, as at a grid's edge.
    pub fn shift<T: Element>(
        &self,
        tag: u32,
        to: Option<usize>,
        data: &[T],
        from: Option<usize>,
        buffer: &mut [T],
    ) -> Result {
        let [to, from] = [to, from].map(|rank| rank.map_or(Ok(MPI_PROC_NULL), int));
        let status = &mut mpich::Status::default();
        library::exchange(data, to?, buffer, from?, int(tag as usize)?, self.handle, status)
    }

    /// Waits for a message, and leaves it to be received.
    pub fn probe(
        &self,
        from: impl Into<Option<usize>>,
        tag: impl Into<Option<u32>>,
    ) -> Result<Status> {
        let (from, tag) = pattern(from, tag)?;
        status_of(|status| library::probe(from, tag, self.handle, status))
    }

    pub fn try_probe(
        &self,
        from: impl Into<Option<usize>>,
        tag: impl Into<Option<u32>>,
    ) -> Result<Option<Status>> {
        let ((from, tag), mut found) = (pattern(from, tag)?, 0);
        let status =
            status_of(|status| library::try_probe(from, tag, self.handle, &mut found, status))?;
        Ok((found != 0).then_some(status))
    }

    /// Posts a receive into `buffer`, and returns at once.
    pub fn start_receive<T: Element>(
        &self,
        from: impl Into<Option<usize>>,
        tag: impl Into<Option<u32>>,
        buffer: Vec<T>,
    ) -> Result<Receiving<T>> {
        let (from, tag) = pattern(from, tag)?;
        Ok(Receiving(Posted::new(buffer, from, tag, self.handle)?, std::marker::PhantomData))
    }

    /// A replay must encode the value to the same bytes, so prefer `BTreeMap` to a map whose order
    /// depends on addresses.
    pub fn send_value<T: Serialize>(&self, to: usize, tag: u32, value: &T) -> Result {
        self.send(to, tag, &encode(value)?)
    }

    pub fn receive_value<T: DeserializeOwned>(
        &self,
        from: impl Into<Option<usize>>,
        tag: impl Into<Option<u32>>,
    ) -> Result<(T, Status)> {
        let status = self.probe(from, tag)?;
        let mut bytes = vec![0u8; status.bytes];
        self.receive(status.source, status.tag, &mut bytes)?;
        Ok((decode(&bytes)?, status))
    }
}

pub(crate) fn encode<T: Serialize>(value: &T) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    codec::try_encode_into(value, &mut bytes).map_err(|error| Error::Value(error.to_string()))?;
    Ok(bytes)
}

pub(crate) fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    codec::decode(bytes).map_err(|error| Error::Value(error.to_string()))
}

/// A receive that is under way. Dropping it cancels it.
pub struct Receiving<T: Element>(Posted<T>, std::marker::PhantomData<*const ()>);

impl<T: Element> Receiving<T> {
    pub fn is_complete(&self) -> Result<bool> {
        self.0.is_complete()
    }

    /// Returns the buffer, cut to the message's length.
    pub fn wait(mut self) -> Result<(Vec<T>, Status)> {
        let status = status_of(|status| self.0.wait(status))?;
        Ok(self.message(status))
    }

    /// Waits for any of `all` and removes it, keeping the others' order. `None` if there is none.
    pub fn wait_any(all: &mut Vec<Self>) -> Result<Option<(Vec<T>, Status)>> {
        let (mut posted, mut place): (Vec<_>, _) =
            (all.iter_mut().map(|receiving| &mut receiving.0).collect(), None);
        let status =
            status_of(|status| Posted::wait_any(&mut posted, status).map(|found| place = found))?;
        Ok(place.map(|place| all.remove(place).message(status)))
    }

    fn message(mut self, status: Status) -> (Vec<T>, Status) {
        let mut buffer = self.0.take_buffer();
        buffer.truncate(status.bytes / size_of::<T>());
        (buffer, status)
    }
}
