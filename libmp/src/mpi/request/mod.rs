//! Requests: what the program holds for an operation that is under way, or that it can start again.

pub mod completion;
pub mod generalized;
pub mod status;

use std::cell::OnceCell;
use std::rc::Rc;

use generalized::Generalized;

use crate::engine::{Completion, RequestId};
use crate::mpi::error::count;
use crate::mpi::one_sided::access::Fetch;
use crate::mpi::progress::{self, Outcome, Work};
use crate::mpi::request::status::Status;
use crate::mpi::{Blame, Communicator, Id, Ids, Mpi, Result, Shared};

pub type Starter = Rc<dyn Fn() -> Result<Active>>;

pub struct Request {
    active: Option<Active>,
    /// Only a persistent request has one.
    starter: Option<Starter>,
}

kind!(Request = "MPI_Request", Request);

#[derive(Clone)]
pub struct Active {
    pub id: RequestId,
    pub ending: Ending,
}

/// How the status is come by, once the engine's request is complete.
#[derive(Clone)]
pub enum Ending {
    Message(Shared<Communicator>),
    Task(Outcome, Option<Blame>),
    Generalized(Rc<Generalized>),
    /// The window waits for the fetch too, so the fetch releases the engine's request itself.
    Fetch(Rc<Fetch>, Option<Blame>),
}

impl Active {
    pub fn done(mpi: Mpi, status: Status) -> Self {
        let id = mpi.endpoint().engine.completed_request(Completion::Sent);
        Self { id, ending: Ending::Task(Rc::new(OnceCell::from(Ok(status))), None) }
    }

    pub fn spawn(mpi: Mpi, blame: Option<Blame>, work: Work<Status>) -> Self {
        let (id, outcome) = progress::spawn(mpi, work);
        Self { id, ending: Ending::Task(outcome, blame) }
    }

    fn wait(&self, mpi: Mpi) {
        match &self.ending {
            Ending::Task(..) => progress::finish_task(mpi, self.id),
            Ending::Generalized(generalized) => generalized.wait(mpi),
            Ending::Message(_) | Ending::Fetch(..) => {}
        }
        progress::wait(mpi, self.id);
    }

    /// The request must be complete.
    fn status(&self, mpi: Mpi) -> (Status, Result) {
        let completion =
            || mpi.endpoint().engine.completion(self.id).expect("it has been waited for");
        match &self.ending {
            Ending::Message(comm) => status::of(completion(), comm),
            Ending::Task(outcome, blame) => match outcome.get().expect("its task has ended") {
                Ok(status) => (*status, Ok(())),
                Err(error) => (Status::EMPTY, Err(error.clone().blaming(blame.clone()))),
            },
            Ending::Generalized(generalized) => generalized.functions.query(mpi),
            Ending::Fetch(fetch, blame) => {
                (Status::EMPTY, fetch.check().map_err(|error| error.blaming(blame.clone())))
            }
        }
    }

    fn release(&self, mpi: Mpi) -> Result {
        if !matches!(self.ending, Ending::Fetch(..)) {
            mpi.endpoint().engine.release(self.id);
        }
        match &self.ending {
            Ending::Generalized(generalized) => generalized.functions.free(mpi),
            _ => Ok(()),
        }
    }

    /// Waits, as the blocking form of its call does.
    #[inline]
    pub fn finish(self, mpi: Mpi) -> (Status, Result) {
        self.wait(mpi);
        self.conclude(mpi)
    }

    #[inline(always)]
    fn conclude(self, mpi: Mpi) -> (Status, Result) {
        let Ending::Message(comm) = &self.ending else { return self.conclude_work(mpi) };
        let completion = mpi.endpoint().engine.conclude(self.id);
        status::of(completion, comm)
    }

    #[inline(never)]
    fn conclude_work(self, mpi: Mpi) -> (Status, Result) {
        let (status, result) = self.status(mpi);
        (status, result.and(self.release(mpi)))
    }
}

impl From<Active> for Request {
    #[inline(always)]
    fn from(active: Active) -> Self {
        Self { active: Some(active), starter: None }
    }
}

impl Request {
    pub fn persistent(starter: impl Fn() -> Result<Active> + 'static) -> Self {
        Self { active: None, starter: Some(Rc::new(starter)) }
    }

    #[inline(always)]
    pub fn hold(self, mpi: Mpi) -> Result<Id<Self>> {
        let mut requests = mpi.requests.borrow_mut();
        let handle = Id::next_in(&requests)?;
        requests.insert(self);
        Ok(handle)
    }
}

#[inline(always)]
fn with<T>(mpi: Mpi, handle: Id<Request>, look: impl FnOnce(&mut Request) -> T) -> Result<T> {
    mpi.requests.borrow_mut().get_mut(handle.key()).map(look).ok_or_else(|| handle.invalid())
}

/// `None` for a null or an inactive request.
#[inline]
fn active(mpi: Mpi, handle: Id<Request>) -> Result<Option<Active>> {
    if handle.is_null() { Ok(None) } else { with(mpi, handle, |request| request.active.clone()) }
}

pub fn start(mpi: Mpi, length: i64, handles: impl Ids<Request>) -> Result {
    for index in 0..count(length)? {
        let handle = handles.id(index)?;
        let starter = with(mpi, handle, |request| {
            request.starter.clone().filter(|_| request.active.is_none())
        })?;
        let Some(starter) = starter else {
            fail!(Request, "only a persistent request that is not active can be started")
        };
        let started = starter()?;
        with(mpi, handle, |request| request.active = Some(started))?;
    }
    Ok(())
}

pub fn cancel(mpi: Mpi, handle: Id<Request>) -> Result {
    match with(mpi, handle, |request| request.active.clone())? {
        Some(Active { id, ending: Ending::Message(_) }) => mpi.endpoint().engine.cancel(id),
        Some(Active { ending: Ending::Generalized(generalized), .. }) => generalized.cancel(mpi)?,
        // Any other operation completes all the same, as a send does.
        Some(_) => {}
        None => fail!(Request, "the request is not active"),
    }
    Ok(())
}

/// An operation that is under way goes on without its request.
pub fn free(mpi: Mpi, handle: Id<Request>) -> Result<Id<Request>> {
    let active = with(mpi, handle, |request| request.active.clone())?;
    if let Some(Active { ending: Ending::Generalized(generalized), .. }) = &active
        && generalized.outlives_its_handle()
    {
        return Ok(Id::NULL);
    }
    let freed = mpi.requests.borrow_mut().remove(handle.key());
    freed.active.map_or(Ok(()), |active| active.release(mpi))?;
    Ok(Id::NULL)
}
