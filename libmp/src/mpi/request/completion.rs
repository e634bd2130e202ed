//! Waits and tests.

use cmde_protocol::observation::Answer;

use super::{Request, active};
use crate::abi::arguments::{List, Numbers, Out, Statuses};
use crate::abi::mpich::*;
use crate::engine::{Question, RequestId};
use crate::mpi::error::{Error, Result, count};
use crate::mpi::handle::Handle;
use crate::mpi::progress;
use crate::mpi::state::Mpi;

#[derive(Clone, Copy, PartialEq)]
pub enum How {
    Wait,
    Test,
    /// A test that leaves the requests as they are.
    Peek,
}

/// The requests that one call asks about.
pub struct Asked {
    mpi: Mpi,
    how: How,
    handles: List<Handle<Request>>,
    /// `None` for each that is null or inactive.
    ids: Vec<Option<RequestId>>,
}

impl Asked {
    #[inline]
    pub fn new(mpi: Mpi, how: How, length: i64, handles: List<Handle<Request>>) -> Result<Self> {
        let id = |place| Ok(active(mpi, handles.get(place)?)?.map(|active| active.id));
        Ok(Self { mpi, how, handles, ids: (0..count(length)?).map(id).collect::<Result<_>>()? })
    }

    fn has_none_active(&self) -> bool {
        self.ids.iter().all(Option::is_none)
    }

    /// For a request that is complete, or not active.
    fn conclude(&self, place: usize) -> Result<(Status, Result)> {
        let (mpi, handle) = (self.mpi, self.handles.get(place)?);
        let Some(active) = active(mpi, handle)? else { return Ok((Status::empty(), Ok(()))) };
        if self.how == How::Peek {
            return Ok(active.status(mpi));
        }
        if super::with(mpi, handle, |request| {
            request.active.take().and(request.starter.as_ref()).is_none()
        })? {
            mpi.requests.borrow_mut().remove(handle.place());
            self.handles.set(place, Handle::null())?;
        }
        Ok(active.conclude(mpi))
    }

    fn conclude_one(&self, place: usize, status: Statuses) -> Result {
        let (found, result) = self.conclude(place)?;
        status.set(0, found)?;
        if self.ids[place].is_none() {
            status.set_error(0, MPI_SUCCESS)?;
        }
        result
    }

    /// The error fields are written only if one has failed.
    fn conclude_many(
        &self,
        places: impl ExactSizeIterator<Item = usize>,
        statuses: Statuses,
    ) -> Result {
        let mut first_error = None::<Error>;
        for (index, place) in places.enumerate() {
            let (status, result) = self.conclude(place)?;
            statuses.set(index, status)?;
            if result.is_err() && first_error.is_none() {
                (0..index).try_for_each(|earlier| statuses.set_error(earlier, MPI_SUCCESS))?;
            }
            let code = result.as_ref().map_or_else(|error| error.code, |()| MPI_SUCCESS);
            first_error = first_error.or(result.err());
            if first_error.is_some() || self.ids[place].is_none() {
                statuses.set_error(index, code)?;
            }
        }
        first_error.map_or(Ok(()), |error| Err(Error { code: MPI_ERR_IN_STATUS, ..error }))
    }

    /// Waiting for named requests is no race, and so makes no observation.
    fn are_all_complete(&self) -> Result<bool> {
        if self.how != How::Wait {
            return Ok(self.has_none_active()
                || progress::poll(self.mpi, Question::All(&self.ids), false).is_some());
        }
        for place in 0..self.ids.len() {
            active(self.mpi, self.handles.get(place)?)?.inspect(|active| active.wait(self.mpi));
        }
        Ok(true)
    }

    /// `tell` hears whether it is complete before any error is returned, and so in `all`.
    #[inline]
    pub fn one(self, status: Statuses, tell: impl FnOnce(bool)) -> Result {
        status.check()?;
        let is_complete = self.are_all_complete()?;
        tell(is_complete);
        if is_complete { self.conclude_one(0, status) } else { Ok(()) }
    }

    pub fn all(self, statuses: Statuses, tell: impl FnOnce(bool)) -> Result {
        if !self.ids.is_empty() {
            statuses.check()?;
        }
        let is_complete = self.are_all_complete()?;
        tell(is_complete);
        if is_complete { self.conclude_many(0..self.ids.len(), statuses) } else { Ok(()) }
    }

    fn complete_places(&self, question: Question<'_>) -> Vec<u32> {
        match progress::poll(self.mpi, question, self.how == How::Wait) {
            Some(Answer::Complete(places)) => places,
            _ => Vec::new(),
        }
    }

    pub fn any(self, status: Statuses, which: Out<i32>, flag: Option<Out<i32>>) -> Result {
        status.check()?;
        let tell = |place, is_complete: bool| {
            which.set(place);
            flag.inspect(|flag| flag.set(is_complete.into()));
        };
        if self.has_none_active() {
            tell(MPI_UNDEFINED, true);
            return status.set(0, Status::empty()).and(status.set_error(0, MPI_SUCCESS));
        }
        let place = self.complete_places(Question::Any(&self.ids)).pop();
        tell(place.map_or(MPI_UNDEFINED, |place| place as i32), place.is_some());
        place.map_or(Ok(()), |place| self.conclude_one(place as usize, status))
    }

    pub fn some(self, outcount: Out<i32>, indices: Numbers, statuses: Statuses) -> Result {
        if self.has_none_active() {
            outcount.set(MPI_UNDEFINED);
            return Ok(());
        }
        statuses.check()?;
        let places = self.complete_places(Question::Some(&self.ids));
        outcount.set(places.len() as i32);
        indices.write(places.iter().map(|&place| place.into()))?;
        self.conclude_many(places.iter().map(|&place| place as usize), statuses)
    }
}
