//! Every function, by the chapters of the standard. `abi/listing.rs` says how a line is read.

mod collectives;
mod communicators;
pub mod datatypes;
pub mod environment;
mod files;
mod one_sided;
mod point_to_point;
mod processes;

mod topologies;
pub mod unsupported;

pub(super) use super::{arguments, callbacks, errors, face, results, values};
use crate::abi::listing::Listing;

/// What every part of the table uses.
pub mod prelude {
    pub(in super::super) use super::arguments::*;
    pub(in super::super) use super::callbacks::*;
    pub(in super::super) use super::errors::{self, When, codes};
    pub(in super::super) use super::face::{self, *};
    pub(in super::super) use super::results::Store;
    pub(in super::super) use super::values::{self, Numbered};
    #[allow(unused_imports)]
    pub(in super::super) use crate::abi::listing::{Listing, Prototype};
    pub(in super::super) use crate::mpi::error::count as checked;
    pub(in super::super) use crate::mpi::info::hints;
    pub(in super::super) use crate::mpi::request::Active;
    pub(in super::super) use crate::mpi::{
        Communicator, Datatype, Error, Given, Id, Ids, Info, Mpi, Result,
    };

    pub type Comm = Valid<Communicator>;
    pub type Type = Handle<Datatype>;
    pub type Group = Valid<crate::mpi::communicator::group::Group>;
    pub type Op = Handle<crate::mpi::operation::Operation>;
    pub type Request = Handle<crate::mpi::request::Request>;
    pub type Errhandler = Valid<crate::mpi::environment::errhandler::Errhandler>;
    pub type Win = Valid<crate::mpi::one_sided::Window>;
    /// An info object that may be null.
    pub type Hints = Handle<Info>;

    /// An array that the call only reads.
    pub type Const<T> = List<T, true>;
}

pub fn list(all: &mut impl Listing) {
    point_to_point::list(all);
    datatypes::list(all);
    collectives::list(all);
    communicators::list(all);
    topologies::list(all);
    environment::list(all);
    processes::list(all);

    one_sided::list(all);
    files::list(all);
    unsupported::list(all);
}
