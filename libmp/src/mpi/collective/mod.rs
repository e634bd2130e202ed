//! The collectives. Every receive names its source and every algorithm depends on sizes alone, so
//! a blocking one makes no determinant, and a reduction always combines in one order.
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

use crate::mpi::progress::{self, Work};
use crate::mpi::request::status::Status;
use crate::mpi::request::{Active, Request};
use crate::mpi::{Blame, Class, Communicator, Mpi, Result, Shared};

/// A collective that can be carried out any number of times.
pub struct Plan(Rc<dyn Rounds>);

trait Rounds {
    /// Keeps the future on the stack, which saves a blocking call an allocation.
    fn run(&self, mpi: Mpi) -> Result;
    fn work(self: Rc<Self>) -> Work<Status>;
}

impl<F: AsyncFn() -> Result + 'static> Rounds for F {
    fn run(&self, mpi: Mpi) -> Result {
        progress::run(mpi, self())
    }

    fn work(self: Rc<Self>) -> Work<Status> {
        Box::pin(async move { self().await.map(|()| Status::EMPTY) })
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

    pub fn start(&self, mpi: Mpi, comm: &Shared<Communicator>) -> Active {
        Active::spawn(mpi, Blame::of(comm), self.0.clone().work())
    }

    pub fn persistent(self, mpi: Mpi, comm: Shared<Communicator>) -> Request {
        Request::persistent(move || Ok(self.start(mpi, &comm)))
    }
}

/// The `root` argument. Only an intercommunicator takes the last two.
#[derive(Clone, Copy)]
pub enum Root {
    Rank(i32),
    ThisRank,
    /// Another rank of this rank's group.
    InThisGroup,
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
    fn of(comm: &Communicator, root: Root) -> Result<Self> {
        let rank = match root {
            Root::ThisRank => return Ok(Self::Root),
            Root::InThisGroup => return Ok(Self::Bystander),
            Root::Rank(rank) => rank,
        };
        let place = comm.peers().place(rank.into());
        let place = place.map_err(|error| error.of_class(Class::Root))?;
        let facing = comm.remote.as_ref().map(|remote| remote.members[place]);
        Ok(facing.map_or(Self::Within(place), Self::Facing))
    }
}
