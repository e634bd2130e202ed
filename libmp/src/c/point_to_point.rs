//! Sends, receives and probes.

use std::rc::Rc;

use cmde_protocol::Rank;

use super::arguments::{
    Array, Comm, Datatype, In, Input, Message, Out, Output, Request, Statuses, count,
};
use super::requests::{self, report};
use super::runtime::{self, CommObject, Objects, REQUEST_KIND, with};
use crate::abi::*;
use crate::communicator::Communicator;
use crate::datatype;
use crate::engine::{Completion, NoSink, Pattern, RequestId};
use crate::error::{Error, Result};
use crate::session::{Route, Session};

#[inline]
fn member(communicator: &Communicator, rank: i32) -> Result<Rank> {
    let member = usize::try_from(rank).ok().and_then(|rank| communicator.members().get(rank));
    member.copied().ok_or_else(|| {
        Error::new(
            MPI_ERR_RANK,
            format!("there is no rank {rank}: the ranks are 0 to {}", communicator.size() - 1),
        )
    })
}

#[inline]
fn valid_tag(tag: i32) -> Result<i32> {
    if tag < 0 {
        return Err(Error::new(MPI_ERR_TAG, format!("the tag is {tag}, and must not be negative")));
    }
    Ok(tag)
}

/// `None` for `MPI_PROC_NULL`.
#[inline]
fn route(communicator: &Communicator, dest: i32, tag: i32) -> Result<Option<Route>> {
    let tag = valid_tag(tag)?;
    if dest == MPI_PROC_NULL {
        return Ok(None);
    }
    Ok(Some(Route { destination: member(communicator, dest)?, context: communicator.context, tag }))
}

/// `None` for `MPI_PROC_NULL`.
#[inline]
fn pattern(communicator: &Communicator, source: i32, tag: i32) -> Result<Option<Pattern>> {
    let tag = if tag == MPI_ANY_TAG { None } else { Some(valid_tag(tag)?) };
    let source = match source {
        MPI_PROC_NULL => return Ok(None),
        MPI_ANY_SOURCE => None,
        rank => Some(member(communicator, rank)?),
    };
    Ok(Some(Pattern { context: communicator.context, source, tag }))
}

#[inline]
fn start_send(
    session: &mut Session,
    route: Option<Route>,
    array: &Array,
    synchronous: bool,
) -> RequestId {
    match route {
        Some(route) => session.start_send(route, &array.packed(), synchronous),
        None => session.engine.completed_request(Completion::Sent),
    }
}

#[inline]
fn receive(session: &mut Session, pattern: Option<Pattern>, array: &mut Array) -> Completion {
    pattern.map_or(Completion::NoPeer, |pattern| session.receive(pattern, array))
}

pub fn send<const SYNCHRONOUS: bool>(
    buf: Input,
    n: i32,
    datatype: Datatype,
    dest: i32,
    tag: i32,
    comm: Comm,
) -> Result {
    with(|session, objects| {
        let route = route(&objects.comm(comm)?.communicator, dest, tag)?;
        let request = start_send(session, route, &buf.array(count(n)?, datatype)?, SYNCHRONOUS);
        session.wait(request);
        Ok(())
    })
}

pub fn isend<const SYNCHRONOUS: bool>(
    buf: Input,
    n: i32,
    datatype: Datatype,
    dest: i32,
    tag: i32,
    comm: Comm,
    request: Out<Request>,
) -> Result {
    with(|session, objects| {
        let comm = objects.comm(comm)?;
        let (route, array) =
            (route(&comm.communicator, dest, tag)?, buf.array(count(n)?, datatype)?);
        request.set(Request(MPI_REQUEST_NULL))?;
        request.set(requests::hold(objects, start_send(session, route, &array, SYNCHRONOUS), comm))
    })
}

pub fn recv(
    buf: Output,
    n: i32,
    datatype: Datatype,
    source: i32,
    tag: i32,
    comm: Comm,
    status: Statuses,
) -> Result {
    with(|session, objects| {
        let comm = objects.comm(comm)?;
        let pattern = pattern(&comm.communicator, source, tag)?;
        report(receive(session, pattern, &mut buf.array(count(n)?, datatype)?), &comm, status, 0)
    })
}

pub fn irecv(
    buf: Output,
    n: i32,
    datatype: Datatype,
    source: i32,
    tag: i32,
    comm: Comm,
    request: Out<Request>,
) -> Result {
    with(|session, objects| {
        let comm = objects.comm(comm)?;
        let (pattern, array) =
            (pattern(&comm.communicator, source, tag)?, buf.array(count(n)?, datatype)?);
        request.set(Request(MPI_REQUEST_NULL))?;
        let id = match pattern {
            Some(pattern) => session.engine.post(pattern, Some(Box::new(array)), &mut NoSink),
            None => session.engine.completed_request(Completion::NoPeer),
        };
        request.set(requests::hold(objects, id, comm))
    })
}

/// The whole of `sent` has been handed over before anything is received, so the two may be one.
fn exchange(
    sent: (Array, i32, i32),
    mut received: (Array, i32, i32),
    comm: Comm,
    status: Statuses,
) -> Result {
    with(|session, objects| {
        let comm = objects.comm(comm)?;
        let route = route(&comm.communicator, sent.1, sent.2)?;
        let pattern = pattern(&comm.communicator, received.1, received.2)?;
        let sending = start_send(session, route, &sent.0, false);
        let completion = receive(session, pattern, &mut received.0);
        session.wait(sending);
        report(completion, &comm, status, 0)
    })
}

#[allow(clippy::too_many_arguments)]
pub fn sendrecv(
    sendbuf: Input,
    sendcount: i32,
    sendtype: Datatype,
    dest: i32,
    sendtag: i32,
    recvbuf: Output,
    recvcount: i32,
    recvtype: Datatype,
    source: i32,
    recvtag: i32,
    comm: Comm,
    status: Statuses,
) -> Result {
    let sent = (sendbuf.array(count(sendcount)?, sendtype)?, dest, sendtag);
    exchange(sent, (recvbuf.array(count(recvcount)?, recvtype)?, source, recvtag), comm, status)
}

#[allow(clippy::too_many_arguments)]
pub fn sendrecv_replace(
    buf: Output,
    n: i32,
    datatype: Datatype,
    dest: i32,
    sendtag: i32,
    source: i32,
    recvtag: i32,
    comm: Comm,
    status: Statuses,
) -> Result {
    let array = buf.array(count(n)?, datatype)?;
    exchange((array, dest, sendtag), (array, source, recvtag), comm, status)
}

/// Every kind of probe: blocking if it has no `flag`, and matched if it has a `message`.
fn any_probe(
    source: i32,
    tag: i32,
    comm: Comm,
    flag: Option<Out<i32>>,
    message: Option<Out<Message>>,
    status: Statuses,
) -> Result {
    with(|session, objects| {
        let comm = objects.comm(comm)?;
        let set_message = |handle| message.map_or(Ok(()), |message| message.set(Message(handle)));
        let set_flag = |found: bool| flag.map_or(Ok(()), |flag| flag.set(found.into()));
        let Some(pattern) = pattern(&comm.communicator, source, tag)? else {
            set_flag(true)?;
            set_message(MPI_MESSAGE_NO_PROC)?;
            return report(Completion::NoPeer, &comm, status, 0);
        };
        set_message(MPI_MESSAGE_NULL)?;
        let found = session.probe(pattern, flag.is_none());
        set_flag(found.is_some())?;
        let Some(arrival) = found else { return Ok(()) };
        let envelope = session.engine.envelope(arrival);
        if message.is_some() {
            session.engine.set_aside(arrival);
            set_message(runtime::handle(
                REQUEST_KIND,
                objects.messages.insert((arrival, comm.clone())),
            ))?;
        }
        report(Completion::Received { envelope, bytes: envelope.message_bytes }, &comm, status, 0)
    })
}

pub fn probe(source: i32, tag: i32, comm: Comm, status: Statuses) -> Result {
    any_probe(source, tag, comm, None, None, status)
}

pub fn iprobe(source: i32, tag: i32, comm: Comm, flag: Out<i32>, status: Statuses) -> Result {
    any_probe(source, tag, comm, Some(flag), None, status)
}

pub fn mprobe(
    source: i32,
    tag: i32,
    comm: Comm,
    message: Out<Message>,
    status: Statuses,
) -> Result {
    any_probe(source, tag, comm, None, Some(message), status)
}

pub fn improbe(
    source: i32,
    tag: i32,
    comm: Comm,
    flag: Out<i32>,
    message: Out<Message>,
    status: Statuses,
) -> Result {
    any_probe(source, tag, comm, Some(flag), Some(message), status)
}

fn post_probed(
    session: &mut Session,
    objects: &mut Objects,
    array: Array,
    message: Out<Message>,
) -> Result<(RequestId, Rc<CommObject>)> {
    let Message(handle) = message.get()?;
    let posted = if handle == MPI_MESSAGE_NO_PROC {
        (session.engine.completed_request(Completion::NoPeer), objects.comm(Comm(MPI_COMM_WORLD))?)
    } else {
        let probed = runtime::place(REQUEST_KIND, handle)
            .and_then(|place| objects.messages.try_remove(place));
        let (arrival, comm) = probed.ok_or_else(|| {
            Error::new(MPI_ERR_REQUEST, format!("{handle:#x} is not a probed message"))
        })?;
        (session.engine.post_probed(arrival, Box::new(array)), comm)
    };
    message.set(Message(MPI_MESSAGE_NULL))?;
    Ok(posted)
}

pub fn mrecv(
    buf: Output,
    n: i32,
    datatype: Datatype,
    message: Out<Message>,
    status: Statuses,
) -> Result {
    with(|session, objects| {
        let (id, comm) = post_probed(session, objects, buf.array(count(n)?, datatype)?, message)?;
        report(session.wait(id), &comm, status, 0)
    })
}

pub fn imrecv(
    buf: Output,
    n: i32,
    datatype: Datatype,
    message: Out<Message>,
    request: Out<Request>,
) -> Result {
    with(|session, objects| {
        request.set(Request(MPI_REQUEST_NULL))?;
        let (id, comm) = post_probed(session, objects, buf.array(count(n)?, datatype)?, message)?;
        request.set(requests::hold(objects, id, comm))
    })
}

pub fn get_count(status: In<Status>, datatype: Datatype, count: Out<i32>) -> Result {
    let (bytes, size) = (status.get()?.bytes(), datatype::look_up(datatype.0)?.1.size() as u64);
    let whole = i32::try_from(bytes / size).ok().filter(|_| bytes.is_multiple_of(size));
    count.set(whole.unwrap_or(MPI_UNDEFINED))
}
