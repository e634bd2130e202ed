//! Error handlers, and raising an error on one.

use std::any::Any;

use crate::mpi::error::Code;
use crate::mpi::object::{Kind, Object, Place};
use crate::mpi::{Entry, Error, Id, Mpi, Result, Shared};

/// A handler of the program's. `owner` is the object that the error is raised on.
pub trait HandlerFunction: Any {
    /// Returns the code that the function has left in its argument.
    fn call(&self, mpi: Mpi, owner: Place, code: Code) -> Code;
}

pub enum Errhandler {
    Fatal,
    Return,
    /// With the C type of the objects that the function is for.
    User(Box<dyn HandlerFunction>, &'static str),
}

kind!(Errhandler = "MPI_Errhandler", Argument, errhandlers);

impl Id<Errhandler> {
    pub const FATAL: Self = Self::predefined(0);
    pub const ABORT: Self = Self::predefined(1);
    pub const RETURN: Self = Self::predefined(2);
    /// The handler of the C++ bindings, which throw when a code comes back.
    pub const THROW: Self = Self::predefined(3);
}

pub fn predefine(mpi: Mpi) {
    for (handle, errhandler) in [
        (Id::FATAL, Errhandler::Fatal),
        (Id::ABORT, Errhandler::Fatal),
        (Id::RETURN, Errhandler::Return),
        (Id::THROW, Errhandler::Return),
    ] {
        mpi.errhandlers.predefine(handle, "", errhandler);
    }
    mpi.file_errhandler.replace(Some(mpi.errhandlers.predefined(Id::RETURN)));
}

pub fn create<T: Kind>(function: impl HandlerFunction) -> Shared<Errhandler> {
    Entry::new(Errhandler::User(Box::new(function), T::C_TYPE))
}

pub fn check_suits<T: Kind>(errhandler: Shared<Errhandler>) -> Result<Option<Shared<Errhandler>>> {
    if let Errhandler::User(_, owner) = **errhandler {
        ensure!(owner == T::C_TYPE, Argument, "the error handler was made for an {owner}");
    }
    Ok(Some(errhandler))
}

pub fn set<T: Object>(entry: &Entry<T>, errhandler: Shared<Errhandler>) -> Result {
    entry.errhandler.replace(check_suits::<T>(errhandler)?);
    Ok(())
}

pub fn get<T: Object>(mpi: Mpi, entry: &Entry<T>) -> Shared<Errhandler> {
    entry.errhandler.borrow().clone().unwrap_or_else(|| mpi.errhandlers.predefined(Id::FATAL))
}

/// The object that an error is raised on.
#[derive(Clone)]
pub struct Blame {
    pub owner: Place,
    /// `None` stands for `MPI_ERRORS_ARE_FATAL`.
    pub errhandler: Option<Shared<Errhandler>>,
}

impl Blame {
    pub fn of<T: Object>(entry: &Entry<T>) -> Option<Self> {
        Some(Self { owner: entry.id.get().place, errhandler: entry.errhandler.borrow().clone() })
    }

    /// The object for an error that concerns none. MPI 3.1 names the world, and MPI 4 `MPI_COMM_SELF`.
    fn by_default(mpi: Mpi) -> Option<Self> {
        let candidates = [Id::WORLD, Id::SELF].map(|handle| mpi.communicators.get(handle));
        let mut blames = candidates.iter().flatten().filter_map(|entry| Self::of(entry));
        blames.find(|blame| blame.errhandler.is_some())
    }
}

/// Gives the error to its handler. Returns the code for the caller, or `None` if the error is fatal.
#[cold]
pub fn handle(mpi: Mpi, blame: Option<Blame>, error: &Error) -> Option<Code> {
    let blame = error.blame.clone().or(blame).or_else(|| Blame::by_default(mpi));
    let Blame { owner, errhandler } = blame?;
    match &**errhandler? {
        Errhandler::Fatal => None,
        Errhandler::Return => Some(error.code),
        Errhandler::User(function, _) => Some(function.call(mpi, owner, error.code)),
    }
}
