//! Requests for work that the program does itself.

use std::any::Any;
use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

use super::{Active, Ending, Request};
use crate::mpi::request::status::Status;
use crate::mpi::{Id, Mpi, Result, runtime};

/// The program's functions for one request.
pub trait RequestFunctions: Any {
    fn query(&self, mpi: Mpi) -> (Status, Result);
    fn free(&self, mpi: Mpi) -> Result;
    fn cancel(&self, mpi: Mpi, is_complete: bool) -> Result;
}

pub struct Generalized {
    pub functions: Box<dyn RequestFunctions>,
    is_complete: Cell<bool>,
    is_freed: Cell<bool>,
}

impl Generalized {
    /// Only another thread can complete the request, and that needs the lock.
    pub(super) fn wait(&self, mpi: Mpi) {
        while !self.is_complete.get() {
            runtime::outside(mpi, || std::thread::sleep(Duration::from_micros(200)));
        }
    }

    pub(super) fn cancel(&self, mpi: Mpi) -> Result {
        self.functions.cancel(mpi, self.is_complete.get())
    }

    /// Notes that the program has freed the request, which it may still complete through a copy of the handle.
    pub(super) fn outlives_its_handle(&self) -> bool {
        self.is_freed.set(true);
        !self.is_complete.get()
    }
}

pub fn start(mpi: Mpi, functions: impl RequestFunctions) -> Active {
    let functions = Box::new(functions);
    let generalized = Generalized { functions, is_complete: false.into(), is_freed: false.into() };
    let id = mpi.endpoint().engine.own_request();
    Active { id, ending: Ending::Generalized(Rc::new(generalized)) }
}

pub fn get(mpi: Mpi, id: Id<Request>) -> Result<(Active, Rc<Generalized>)> {
    match super::active(mpi, id)? {
        Some(ref active @ Active { ending: Ending::Generalized(ref generalized), .. }) => {
            Ok((active.clone(), generalized.clone()))
        }
        _ => fail!(Request, "the request is not a generalized one"),
    }
}

pub fn complete(mpi: Mpi, id: Id<Request>) -> Result {
    let (active, generalized) = get(mpi, id)?;
    ensure!(!generalized.is_complete.replace(true), Request, "the request is complete already");
    mpi.endpoint().engine.complete_own(active.id);
    if generalized.is_freed.get() {
        super::free(mpi, id)?;
    }
    Ok(())
}
