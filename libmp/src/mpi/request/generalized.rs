//! Requests for work that the program does itself.

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

use super::{Active, Ending, Request};
use crate::abi::callbacks::RequestFunctions;
use crate::abi::mpich::Status;
use crate::mpi::error::{Result, check_callback};
use crate::mpi::handle::Handle;
use crate::mpi::runtime;
use crate::mpi::state::Mpi;

pub struct Generalized {
    pub functions: RequestFunctions,
    is_complete: Cell<bool>,
    is_freed: Cell<bool>,
}

impl Generalized {
    /// Only another thread can complete it, and that needs the lock.
    pub(super) fn wait(&self, mpi: Mpi) {
        while !self.is_complete.get() {
            runtime::outside(mpi, || std::thread::sleep(Duration::from_micros(200)));
        }
    }

    pub(super) fn query(&self, mpi: Mpi) -> (Status, Result) {
        let mut status = Status::empty();
        let code = self.functions.query(mpi, &mut status);
        (status, check_callback(code, "query"))
    }

    pub(super) fn free(&self, mpi: Mpi) -> Result {
        check_callback(self.functions.free(mpi), "free")
    }

    pub(super) fn cancel(&self, mpi: Mpi) -> Result {
        check_callback(self.functions.cancel(mpi, self.is_complete.get()), "cancel")
    }

    /// Notes that the program has freed it. It may still complete it through a copy of the handle.
    pub(super) fn outlives_its_handle(&self) -> bool {
        self.is_freed.set(true);
        !self.is_complete.get()
    }
}

pub fn start(mpi: Mpi, functions: RequestFunctions) -> Active {
    let generalized = Generalized { functions, is_complete: false.into(), is_freed: false.into() };
    Active {
        id: mpi.session().engine.own_request(),
        ending: Ending::Generalized(Rc::new(generalized)),
    }
}

pub fn get(mpi: Mpi, handle: Handle<Request>) -> Result<(Active, Rc<Generalized>)> {
    match super::active(mpi, handle)? {
        Some(ref active @ Active { ending: Ending::Generalized(ref generalized), .. }) => {
            Ok((active.clone(), generalized.clone()))
        }
        _ => fail!(MPI_ERR_REQUEST, "the request is not a generalized one"),
    }
}

pub fn complete(mpi: Mpi, handle: Handle<Request>) -> Result {
    let (active, generalized) = get(mpi, handle)?;
    ensure!(
        !generalized.is_complete.replace(true),
        MPI_ERR_REQUEST,
        "the request is complete already"
    );
    mpi.session().engine.complete_own(active.id);
    if generalized.is_freed.get() {
        super::free(mpi, handle)?;
    }
    Ok(())
}
