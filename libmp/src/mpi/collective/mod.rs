//! The collectives. Every receive names its source and every algorithm depends on sizes alone, so
//! a blocking one makes no observation, and a reduction always combines in one order.
//!
//! `moving`, `reducing` and `neighbours` check a call's arguments and give a [`Plan`], which serves
//! its blocking, nonblocking and persistent forms alike. `movement` and `reduction` have the algorithms.

pub mod blocks;
pub mod movement;
pub mod moving;
pub mod neighbours;
pub mod reducing;
mod reduction;
pub mod team;

use std::rc::Rc;

use cmde_protocol::Rank;

use crate::abi::mpich::*;
use crate::mpi::communicator::Communicator;
use crate::mpi::environment::errhandler::Blame;
use crate::mpi::error::{Error, Result};
use crate::mpi::handle::Shared;
use crate::mpi::progress::{self, Work};
use crate::mpi::request::{Active, Request};
use crate::mpi::state::Mpi;

/// A collective that can be carried out any number of times.
pub struct Plan(Rc<dyn Rounds>);

trait Rounds {
    /// On the stack, which saves a blocking call an allocation.
    fn run(&self, mpi: Mpi) -> Result;
    fn work(self: Rc<Self>) -> Work<Status>;
}

impl<F: AsyncFn() -> Result + 'static> Rounds for F {
    fn run(&self, mpi: Mpi) -> Result {
        progress::run(mpi, self())
    }

    fn work(self: Rc<Self>) -> Work<Status> {
        Box::pin(async move { self().await.map(|()| Status::empty()) })
    }
}

impl Plan {
    #[inline]
    fn new(carry_out: impl AsyncFn() -> Result + 'static) -> Self {
        Self(Rc::new(carry_out))
    }

    fn idle() -> Self {
        Self::new(async || Ok(()))
    }

    #[inline]
    pub fn run(self, mpi: Mpi) -> Result {
        // A rank that has no one to wait for serves all the same.
        progress::serve(mpi, None);
        self.0.run(mpi)
    }

    pub fn start(&self, mpi: Mpi, communicator: &Shared<Communicator>) -> Active {
        Active::spawn(mpi, Blame::of(communicator), self.0.clone().work())
    }

    pub fn persistent(self, mpi: Mpi, communicator: Shared<Communicator>) -> Request {
        Request::persistent(move || Ok(self.start(mpi, &communicator)))
    }
}

/// What the `root` argument makes of this rank.
#[derive(Clone, Copy, PartialEq)]
enum Role {
    /// On an intracommunicator, with the root's rank.
    Within(usize),
    // The rest are on an intercommunicator.
    Root,
    Bystander,
    Facing(Rank),
}

impl Role {
    fn of(communicator: &Communicator, root: i32) -> Result<Self> {
        let place = communicator
            .peers()
            .place(root.into())
            .map_err(|error| Error { code: MPI_ERR_ROOT, ..error });
        Ok(match (&communicator.remote, root) {
            (None, _) => Self::Within(place?),
            (Some(_), MPI_ROOT) => Self::Root,
            (Some(_), MPI_PROC_NULL) => Self::Bystander,
            (Some(remote), _) => Self::Facing(remote.members[place?]),
        })
    }
}
