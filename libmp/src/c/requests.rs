//! Waiting for requests, testing them, and what they leave in a status.

use std::rc::Rc;

use cmde_protocol::Rank;
use cmde_protocol::observation::Answer;

use super::arguments::{In, Out, Request, Statuses, count};
use super::runtime::{self, CommObject, Objects, REQUEST_KIND, with};
use crate::abi::*;
use crate::engine::{Completion, NoSink, Question, RequestId};
use crate::error::{Error, Result};
use crate::session::Session;

/// Gives the program a handle to a request.
#[inline]
pub fn hold(objects: &mut Objects, id: RequestId, comm: Rc<CommObject>) -> Request {
    if objects.requests.len() <= id.0 {
        objects.requests.resize(id.0 + 1, None);
    }
    objects.requests[id.0] = Some(comm);
    Request(runtime::handle(REQUEST_KIND, id.0))
}

/// `None` for `MPI_REQUEST_NULL`.
#[inline]
fn look_up(
    objects: &Objects,
    Request(handle): Request,
) -> Result<Option<(RequestId, Rc<CommObject>)>> {
    if handle == MPI_REQUEST_NULL {
        return Ok(None);
    }
    let held = runtime::place(REQUEST_KIND, handle)
        .and_then(|place| Some((RequestId(place), objects.requests.get(place)?.clone()?)));
    held.map(Some).ok_or_else(|| not_a_request(handle))
}

fn not_a_request(handle: i32) -> Error {
    Error::new(MPI_ERR_REQUEST, format!("{handle:#x} is not an active request"))
}

fn look_up_all(
    objects: &Objects,
    n: i32,
    requests: Out<Request>,
) -> Result<Vec<Option<RequestId>>> {
    (0..count(n)?)
        .map(|index| Ok(look_up(objects, requests.at(index).get()?)?.map(|(id, _)| id)))
        .collect()
}

fn empty_status() -> Status {
    Status::new(MPI_ANY_SOURCE, MPI_ANY_TAG, 0, false)
}

/// Fills in a status, and fails if the message was cut short.
#[inline]
pub fn report(
    completion: Completion,
    comm: &CommObject,
    statuses: Statuses,
    index: usize,
) -> Result {
    match completion {
        Completion::Sent => statuses.set(index, empty_status()),
        Completion::Cancelled => {
            statuses.set(index, Status::new(MPI_ANY_SOURCE, MPI_ANY_TAG, 0, true))
        }
        Completion::NoPeer => {
            statuses.set(index, Status::new(MPI_PROC_NULL, MPI_ANY_TAG, 0, false))
        }
        Completion::Received { envelope, bytes } => {
            let source = comm
                .communicator
                .rank_of(Rank(envelope.source))
                .map_or(MPI_UNDEFINED, |rank| rank as i32);
            statuses.set(index, Status::new(source, envelope.tag, bytes, false))?;
            if bytes < envelope.message_bytes {
                return Err(Error {
                    handler: Some(comm.errhandler.get()),
                    ..Error::truncated(envelope.message_bytes, bytes)
                });
            }
            Ok(())
        }
    }
}

/// Waits for one request, frees it, and fills in the status at `index`.
#[inline]
fn finish(
    session: &mut Session,
    objects: &mut Objects,
    request: Out<Request>,
    statuses: Statuses,
    index: usize,
) -> Result {
    let Some((id, comm)) = look_up(objects, request.get()?)? else {
        return statuses.set(index, empty_status());
    };
    objects.requests[id.0] = None;
    request.set(Request(MPI_REQUEST_NULL))?;
    report(session.wait(id), &comm, statuses, index)
}

/// Finishes the requests at `places`. If any fails, each status gets its own error code.
fn finish_many(
    session: &mut Session,
    objects: &mut Objects,
    requests: Out<Request>,
    places: impl Iterator<Item = usize>,
    statuses: Statuses,
) -> Result {
    let mut first_failure: Option<Error> = None;
    for (index, place) in places.enumerate() {
        match finish(session, objects, requests.at(place), statuses, index) {
            Ok(()) if first_failure.is_some() => statuses.set_error(index, MPI_SUCCESS)?,
            Ok(()) => {}
            Err(error) => {
                statuses.set_error(index, error.class)?;
                if first_failure.is_none() {
                    (0..index).try_for_each(|earlier| statuses.set_error(earlier, MPI_SUCCESS))?;
                    first_failure = Some(error);
                }
            }
        }
    }
    first_failure.map_or(Ok(()), |error| Err(Error { class: MPI_ERR_IN_STATUS, ..error }))
}

/// The places of the complete requests. Empty if none is active, and `None` if none is complete.
fn poll(
    session: &mut Session,
    question: Question<'_>,
    ids: &[Option<RequestId>],
    blocking: bool,
) -> Option<Vec<u32>> {
    if ids.iter().all(Option::is_none) {
        return Some(Vec::new());
    }
    match session.poll(question, blocking)? {
        Answer::Complete(places) => Some(places),
        Answer::AllComplete | Answer::Found(_) => Some(Vec::new()),
    }
}

pub fn wait(request: Out<Request>, status: Statuses) -> Result {
    with(|session, objects| finish(session, objects, request, status, 0))
}

pub fn waitall(n: i32, requests: Out<Request>, statuses: Statuses) -> Result {
    with(|session, objects| {
        (0..count(n)?)
            .try_for_each(|index| look_up(objects, requests.at(index).get()?).map(drop))?;
        finish_many(session, objects, requests, 0..count(n)?, statuses)
    })
}

pub fn test(request: Out<Request>, flag: Out<i32>, status: Statuses) -> Result {
    with(|session, objects| {
        let ids = [look_up(objects, request.get()?)?.map(|(id, _)| id)];
        let complete = poll(session, Question::All(&ids), &ids, false).is_some();
        flag.set(complete.into())?;
        if complete { finish(session, objects, request, status, 0) } else { Ok(()) }
    })
}

pub fn testall(n: i32, requests: Out<Request>, flag: Out<i32>, statuses: Statuses) -> Result {
    with(|session, objects| {
        let ids = look_up_all(objects, n, requests)?;
        let complete = poll(session, Question::All(&ids), &ids, false).is_some();
        flag.set(complete.into())?;
        finish_many(session, objects, requests, 0..if complete { ids.len() } else { 0 }, statuses)
    })
}

/// Blocks if it has no `flag`.
fn any(
    n: i32,
    requests: Out<Request>,
    index: Out<i32>,
    flag: Option<Out<i32>>,
    status: Statuses,
) -> Result {
    with(|session, objects| {
        let ids = look_up_all(objects, n, requests)?;
        index.set(MPI_UNDEFINED)?;
        let places = poll(session, Question::Any(&ids), &ids, flag.is_none());
        flag.map_or(Ok(()), |flag| flag.set(places.is_some().into()))?;
        match places.as_deref() {
            None => Ok(()),
            Some([]) => status.set(0, empty_status()),
            Some(&[place, ..]) => {
                index.set(place as i32)?;
                finish(session, objects, requests.at(place as usize), status, 0)
            }
        }
    })
}

pub fn waitany(n: i32, requests: Out<Request>, index: Out<i32>, status: Statuses) -> Result {
    any(n, requests, index, None, status)
}

pub fn testany(
    n: i32,
    requests: Out<Request>,
    index: Out<i32>,
    flag: Out<i32>,
    status: Statuses,
) -> Result {
    any(n, requests, index, Some(flag), status)
}

pub fn some<const BLOCKING: bool>(
    n: i32,
    requests: Out<Request>,
    outcount: Out<i32>,
    indices: Out<i32>,
    statuses: Statuses,
) -> Result {
    with(|session, objects| {
        let ids = look_up_all(objects, n, requests)?;
        let Some(places) = poll(session, Question::Some(&ids), &ids, BLOCKING) else {
            return outcount.set(0);
        };
        outcount.set(if places.is_empty() { MPI_UNDEFINED } else { places.len() as i32 })?;
        for (index, &place) in places.iter().enumerate() {
            indices.at(index).set(place as i32)?;
        }
        finish_many(
            session,
            objects,
            requests,
            places.into_iter().map(|place| place as usize),
            statuses,
        )
    })
}

pub fn get_status(request: Request, flag: Out<i32>, status: Statuses) -> Result {
    with(|session, objects| {
        let Some((id, comm)) = look_up(objects, request)? else {
            flag.set(1)?;
            return status.set(0, empty_status());
        };
        let completion = session
            .poll(Question::All(&[Some(id)]), false)
            .and_then(|_| session.engine.completion(id));
        flag.set(completion.is_some().into())?;
        completion.map_or(Ok(()), |completion| report(completion, &comm, status, 0))
    })
}

pub fn free(request: Out<Request>) -> Result {
    with(|session, objects| {
        let (id, _) =
            look_up(objects, request.get()?)?.ok_or_else(|| not_a_request(MPI_REQUEST_NULL))?;
        objects.requests[id.0] = None;
        session.engine.release(id);
        request.set(Request(MPI_REQUEST_NULL))
    })
}

pub fn cancel(request: Out<Request>) -> Result {
    with(|session, objects| {
        let (id, _) =
            look_up(objects, request.get()?)?.ok_or_else(|| not_a_request(MPI_REQUEST_NULL))?;
        session.progress(&mut NoSink);
        session.engine.cancel(id);
        Ok(())
    })
}

pub fn test_cancelled(status: In<Status>, flag: Out<i32>) -> Result {
    flag.set(status.get()?.is_cancelled().into())
}
