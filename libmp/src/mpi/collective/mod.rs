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

use crate::mpi::collective::team::Team;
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

struct Planned<F>(Team, F);

impl<F: AsyncFn(&Team) -> Result> Planned<F> {
    async fn carry_out(&self) -> Result {
        let outcome = self.1(&self.0).await;
        self.0.take_failure().and(outcome)
    }
}

impl<F: AsyncFn(&Team) -> Result + 'static> Rounds for Planned<F> {
    fn run(&self, mpi: Mpi) -> Result {
        progress::run(mpi, self.carry_out())
    }

    fn work(self: Rc<Self>) -> Work<Status> {
        Box::pin(async move { self.carry_out().await.map(|()| Status::EMPTY) })
    }
}

/// Each kind has tags of its own. So when one rank's call is refused and that rank does not make it again, its
/// calls of other kinds still match their peers'.
#[derive(Clone, Copy)]
pub enum Kind {
    /// What the library does for its own ends.
    Internal,
    Finalize,
    Duplicate,
    Split,
    /// The making of a window or a file.
    PrivateCopy,
    Barrier,
    Broadcast,
    Gather,
    Scatter,
    AllGather,
    AllToAll,
    Neighbours,
    Reduce,
    AllReduce,
    ReduceScatter,
    Scan,
}

impl Kind {
    pub const COUNT: usize = Self::Scan as usize + 1;
}

impl Plan {
    /// Comes after all checks of the arguments, since a call that is refused has not begun.
    #[inline]
    fn new(
        team: Team,
        comm: &Communicator,
        carry_out: impl AsyncFn(&Team) -> Result + 'static,
    ) -> Self {
        comm.begin(&team);
        Self(Rc::new(Planned(team.deferring_errors(), carry_out)))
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
