//! Error handlers, and raising an error on one.

use crate::abi::callbacks::UserHandler;
use crate::abi::mpich::*;
use crate::mpi::error::{Error, Result};
use crate::mpi::handle::{Entry, Handle, Kind, Object, Shared, kind};
use crate::mpi::runtime;
use crate::mpi::state::Mpi;

pub enum Errhandler {
    Fatal,
    Return,
    /// With the C type of what it is for.
    User(UserHandler, &'static str),
}

kind!(Errhandler: i32 = "MPI_Errhandler", MPI_ERRHANDLER_NULL, 0x9400_0000, MPI_ERR_ARG, errhandlers);

pub fn predefine(mpi: Mpi) {
    // MPICH's C++ library throws when a code comes back.
    for (handle, errhandler) in [
        (MPI_ERRORS_ARE_FATAL, Errhandler::Fatal),
        (MPI_ERRORS_ABORT, Errhandler::Fatal),
        (MPI_ERRORS_RETURN, Errhandler::Return),
        (MPIR_ERRORS_THROW_EXCEPTIONS, Errhandler::Return),
    ] {
        mpi.errhandlers.predefine(handle, "", errhandler);
    }
    mpi.file_errhandler.replace(Some(mpi.errhandlers.predefined(MPI_ERRORS_RETURN)));
}

pub fn create<T: Kind>(function: UserHandler) -> Shared<Errhandler> {
    Entry::new(Errhandler::User(function, T::C_TYPE))
}

pub fn check_suits<T: Kind>(errhandler: Shared<Errhandler>) -> Result<Option<Shared<Errhandler>>> {
    if let Errhandler::User(_, owner) = **errhandler {
        ensure!(owner == T::C_TYPE, MPI_ERR_ARG, "the error handler was made for an {owner}");
    }
    Ok(Some(errhandler))
}

pub fn set<T: Object>(entry: &Entry<T>, errhandler: Shared<Errhandler>) -> Result {
    entry.errhandler.replace(check_suits::<T>(errhandler)?);
    Ok(())
}

pub fn get<T: Object>(mpi: Mpi, entry: &Entry<T>) -> Shared<Errhandler> {
    entry
        .errhandler
        .borrow()
        .clone()
        .unwrap_or_else(|| mpi.errhandlers.predefined(MPI_ERRORS_ARE_FATAL))
}

/// The object that an error is raised on.
#[derive(Clone)]
pub struct Blame {
    pub handle: i64,
    /// `None` stands for `MPI_ERRORS_ARE_FATAL`.
    pub errhandler: Option<Shared<Errhandler>>,
}

impl Blame {
    pub fn of<T: Object>(entry: &Entry<T>) -> Option<Self> {
        Some(Self {
            handle: entry.handle.get().value(),
            errhandler: entry.errhandler.borrow().clone(),
        })
    }

    /// For an error that concerns no object. MPI 3.1 names the world, and MPI 4 `MPI_COMM_SELF`.
    fn by_default(mpi: Mpi) -> Option<Self> {
        let candidates = [MPI_COMM_WORLD, MPI_COMM_SELF]
            .map(|handle| mpi.communicators.get(Handle::new(handle)));
        candidates
            .iter()
            .flatten()
            .filter_map(|entry| Self::of(entry))
            .find(|blame| blame.errhandler.is_some())
    }
}

/// Returns the code for the caller, unless the job ends.
#[cold]
pub fn raise(mpi: Mpi, function: &str, blame: Option<Blame>, mut error: Error) -> i32 {
    let blame = error.blame.take().map(|blame| *blame).or(blame).or_else(|| Blame::by_default(mpi));
    let (handle, errhandler) = blame.map_or((0, None), |blame| (blame.handle, blame.errhandler));
    mpi.codes.borrow_mut().remember(function, &error);
    match errhandler.as_ref().map(|errhandler| &***errhandler) {
        None | Some(Errhandler::Fatal) => runtime::die(function, &error),
        Some(Errhandler::Return) => {}
        Some(Errhandler::User(handler, owner)) => handler.call(mpi, owner, handle, error.code),
    }
    error.code
}

/// The program raises an error itself.
pub fn call(mpi: Mpi, function: &str, blame: Option<Blame>, code: i32) {
    let cause = mpi.codes.borrow().meaning(code).unwrap_or_default();
    raise(
        mpi,
        function,
        blame,
        Error::new(code, format!("the program raised code {code}: {}", cause.escape_ascii())),
    );
}
