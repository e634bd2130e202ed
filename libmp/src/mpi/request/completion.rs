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

/// Of a request that is null or inactive.
const NO_OUTCOME: (Status, Result) = (Status::EMPTY, Ok(()));

/// The requests that one call asks about.
pub struct Asked<L> {
    mpi: Mpi,
    how: How,
    handles: L,
    /// `None` for each that is null or inactive.
    ids: SmallVec<[Option<RequestId>; 8]>,
}

impl<L: Ids<Request>> Asked<L> {
    #[inline(always)]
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
    #[inline(always)]
    fn conclude(&self, place: usize) -> Result<(Status, Result)> {
        let (mpi, handle) = (self.mpi, self.handles.id(place)?);
        if self.how == How::Peek {
            return Ok(active(mpi, handle)?.map_or(NO_OUTCOME, |active| active.status(mpi)));
        } else if handle.is_null() {
            return Ok(NO_OUTCOME);
        }
        let take = |request: &mut Request| (request.active.take(), request.starter.is_some());
        let (Some(active), persists) = super::with(mpi, handle, take)? else {
            return Ok(NO_OUTCOME);
        };
        if !persists {
            mpi.requests.borrow_mut().remove(handle.key());
            self.handles.set_id(place, Id::NULL)?;
        }
        Ok(active.conclude(mpi))
    }

    #[inline(always)]
    fn conclude_one(&self, place: usize, status: impl StatusOut) -> Result {
        let (found, result) = self.conclude(place)?;
        status.set(0, found)?;
        if self.ids[place].is_none() {
            status.set_error(0, None)?;
        }
        result
    }

    /// By the standard, the error fields are written only if one has failed.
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
            if first_error.is_some() || self.ids[place].is_none() || self.mpi.is_lenient.get() {
                statuses.set_error(index, code)?;
            }
        }
        first_error.map_or(Ok(()), |error| Err(error.of_class(Class::InStatus)))
    }

    /// Waiting for named requests is no race, and so makes no determinant.
    fn are_all_complete(&self) -> Result<bool> {
        if self.how != How::Wait {
            return Ok(self.has_none_active()
                || progress::poll(self.mpi, Question::All(&self.ids), false).is_some());
        }
        (0..self.ids.len()).try_for_each(|place| self.wait_at(place)).map(|()| true)
    }

    fn wait_at(&self, place: usize) -> Result {
        active(self.mpi, self.handles.id(place)?)?.inspect(|active| active.wait(self.mpi));
        Ok(())
    }

    /// Here and in the calls below, `tell` hears what is complete before any error is returned.
    #[inline(always)]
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

    #[inline(always)]
    fn poll(&self, question: Question<'_>) -> Option<Answer> {
        progress::poll(self.mpi, question, self.how == How::Wait)
    }

    #[inline(always)]
    pub fn any(self, status: impl StatusOut, tell: impl FnOnce(Option<usize>, bool)) -> Result {
        status.check()?;
        let mut places = (0..self.ids.len()).filter(|&place| self.ids[place].is_some());
        let Some(first) = places.next() else {
            tell(None, true);
            return status.set(0, Status::EMPTY).and(status.set_error(0, None));
        };
        // The last one left is no race.
        let place = if self.how == How::Wait && places.next().is_none() {
            self.wait_at(first).map(|()| Some(first))?
        } else if let Some(Answer::Chosen(place)) = self.poll(Question::Any(&self.ids)) {
            Some(place as usize)
        } else {
            None
        };
        tell(place, place.is_some());
        place.map_or(Ok(()), |place| self.conclude_one(place, status))
    }

    /// `indices` has the array, and the index that its language gives to a first element.
    pub fn some(
        self,
        (indices, first): (Numbers, usize),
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
        indices.write(places.iter().map(|&place| i64::from(place) + first as i64))?;
        self.conclude_many(places.iter().map(|&place| place as usize), statuses)
    }
}
