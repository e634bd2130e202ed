//! Waits and tests.

use cmde_protocol::determinant::Answer;
use smallvec::SmallVec;

use super::{Request, active};
use crate::engine::{Question, RequestId};
use crate::mpi::error::count;
use crate::mpi::request::status::{Status, StatusOut};
use crate::mpi::{Class, Error, Id, Ids, Mpi, Numbers, Result, progress};

#[derive(Clone, Copy, PartialEq)]
pub enum How {
    Wait,
    Test,
    /// A test that leaves the requests as they are.
    Peek,
}

/// The requests that one call asks about.
pub struct Asked<L> {
    mpi: Mpi,
    how: How,
    handles: L,
    /// `None` for each that is null or inactive.
    ids: SmallVec<[Option<RequestId>; 16]>,
}

impl<L: Ids<Request>> Asked<L> {
    #[inline]
    pub fn new(mpi: Mpi, how: How, length: i64, handles: L) -> Result<Self> {
        let (mut ids, id_of) =
            (SmallVec::new(), |request: &mut Request| Some(request.active.as_ref()?.id));
        for place in 0..count(length)? {
            let handle = handles.id(place)?;
            ids.push(if handle.is_null() { None } else { super::with(mpi, handle, id_of)? });
        }
        Ok(Self { mpi, how, handles, ids })
    }

    fn has_none_active(&self) -> bool {
        self.ids.iter().all(Option::is_none)
    }

    /// Gives the outcome of a request that is complete or inactive, and frees it unless it persists.
    fn conclude(&self, place: usize) -> Result<(Status, Result)> {
        let (mpi, handle) = (self.mpi, self.handles.id(place)?);
        let Some(active) = active(mpi, handle)? else { return Ok((Status::EMPTY, Ok(()))) };
        if self.how == How::Peek {
            return Ok(active.status(mpi));
        }
        if super::with(mpi, handle, |request| {
            request.active.take().and(request.starter.as_ref()).is_none()
        })? {
            mpi.requests.borrow_mut().remove(handle.key());
            self.handles.set_id(place, Id::NULL)?;
        }
        Ok(active.conclude(mpi))
    }

    fn conclude_one(&self, place: usize, status: impl StatusOut) -> Result {
        let (found, result) = self.conclude(place)?;
        status.set(0, found)?;
        if self.ids[place].is_none() {
            status.set_error(0, None)?;
        }
        result
    }

    /// The error fields are written only if one has failed.
    fn conclude_many(
        &self,
        places: impl ExactSizeIterator<Item = usize>,
        statuses: impl StatusOut,
    ) -> Result {
        let mut first_error = None::<Error>;
        for (index, place) in places.enumerate() {
            let (status, result) = self.conclude(place)?;
            statuses.set(index, status)?;
            if result.is_err() && first_error.is_none() {
                (0..index).try_for_each(|earlier| statuses.set_error(earlier, None))?;
            }
            let code = result.as_ref().err().map(|error| error.code);
            first_error = first_error.or(result.err());
            if first_error.is_some() || self.ids[place].is_none() {
                statuses.set_error(index, code)?;
            }
        }
        first_error.map_or(Ok(()), |error| Err(Error { code: Class::InStatus.into(), ..error }))
    }

    /// Waiting for named requests is no race, and so makes no determinant.
    fn are_all_complete(&self) -> Result<bool> {
        if self.how != How::Wait {
            return Ok(self.has_none_active()
                || progress::poll(self.mpi, Question::All(&self.ids), false).is_some());
        }
        for place in 0..self.ids.len() {
            active(self.mpi, self.handles.id(place)?)?.inspect(|active| active.wait(self.mpi));
        }
        Ok(true)
    }

    /// Here and in the calls below, `tell` hears what is complete before any error is returned.
    #[inline]
    pub fn one(self, status: impl StatusOut, tell: impl FnOnce(bool)) -> Result {
        status.check()?;
        let is_complete = self.are_all_complete()?;
        tell(is_complete);
        if is_complete { self.conclude_one(0, status) } else { Ok(()) }
    }

    pub fn all(self, statuses: impl StatusOut, tell: impl FnOnce(bool)) -> Result {
        if !self.ids.is_empty() {
            statuses.check()?;
        }
        let is_complete = self.are_all_complete()?;
        tell(is_complete);
        if is_complete { self.conclude_many(0..self.ids.len(), statuses) } else { Ok(()) }
    }

    fn poll(&self, question: Question<'_>) -> Option<Answer> {
        progress::poll(self.mpi, question, self.how == How::Wait)
    }

    pub fn any(self, status: impl StatusOut, tell: impl FnOnce(Option<usize>, bool)) -> Result {
        status.check()?;
        if self.has_none_active() {
            tell(None, true);
            return status.set(0, Status::EMPTY).and(status.set_error(0, None));
        }
        let place = match self.poll(Question::Any(&self.ids)) {
            Some(Answer::Chosen(place)) => Some(place),
            _ => None,
        };
        tell(place.map(|place| place as usize), place.is_some());
        place.map_or(Ok(()), |place| self.conclude_one(place as usize, status))
    }

    pub fn some(
        self,
        indices: Numbers,
        statuses: impl StatusOut,
        tell: impl FnOnce(Option<usize>),
    ) -> Result {
        if self.has_none_active() {
            tell(None);
            return Ok(());
        }
        statuses.check()?;
        let places = match self.poll(Question::Some(&self.ids)) {
            Some(Answer::Complete(places)) => places,
            _ => Vec::new(),
        };
        tell(Some(places.len()));
        indices.write(places.iter().map(|&place| place.into()))?;
        self.conclude_many(places.iter().map(|&place| place as usize), statuses)
    }
}
