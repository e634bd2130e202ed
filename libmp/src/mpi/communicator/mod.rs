//! Communicators: a group, or two, and a number that no other communicator of the job has.

pub mod founding;
pub mod group;
pub mod sessions;

use std::cell::Cell;
use std::rc::Rc;

use cmde_protocol::Rank;
use cmde_protocol::piece::Purpose;
use group::Group;

use crate::abi::mpich::*;
use crate::mpi::attribute;
use crate::mpi::collective::team::Team;
use crate::mpi::error::Result;
use crate::mpi::handle::{Entry, Handle, Shared, kind};
use crate::mpi::info::Info;
use crate::mpi::point_to_point::buffered::Attachment;
use crate::mpi::state::Mpi;
use crate::mpi::topology::Topology;

/// The numbers of the communicators that exist from the start. [`founding`] gives out higher ones.
pub const WORLD: u64 = 0;
const SELF: u64 = 1;
/// Stands in until an `MPI_Comm_idup` is complete.
const UNNUMBERED: u64 = 2;

pub struct Communicator {
    pub number: Cell<u64>,
    pub rank: usize,
    pub local: Shared<Group>,
    pub remote: Option<Shared<Group>>,
    /// Both groups of an intercommunicator, in an order that both agree on.
    everyone: Shared<Group>,
    pub topology: Option<Rc<Topology>>,
    pub hints: Info,
    pub send_buffer: Attachment,
    /// Each collective has a tag of its own, so that several can be under way.
    collectives_begun: Cell<i32>,
}

kind!(Communicator: i32 = "MPI_Comm", MPI_COMM_NULL, 0x8400_0000, MPI_ERR_COMM, communicators);

pub fn predefine(mpi: Mpi) {
    let (own, ranks) = {
        let session = mpi.session();
        (session.mailbox.rank(), session.mailbox.ranks())
    };
    mpi.groups.predefine(MPI_GROUP_EMPTY, "", Group::new([]));
    for (handle, name, number, members) in [
        (MPI_COMM_WORLD, "MPI_COMM_WORLD", WORLD, 0..ranks),
        (MPI_COMM_SELF, "MPI_COMM_SELF", SELF, own.0..own.0 + 1),
    ] {
        let communicator = Communicator::new(mpi, number, group::of(mpi, members.map(Rank)), None);
        mpi.communicators.predefine(handle, name, communicator.expect("a rank is in both"));
    }
}

impl Communicator {
    /// `None` for a rank that is not in `local`.
    fn new(
        mpi: Mpi,
        number: u64,
        local: Shared<Group>,
        remote: Option<Shared<Group>>,
    ) -> Option<Self> {
        let rank = local.rank_of(mpi.session().engine.rank())?;
        let everyone = match &remote {
            None => local.clone(),
            Some(remote) if local.members[0] < *remote.members.first()? => {
                group::of(mpi, local.union(remote))
            }
            Some(remote) => group::of(mpi, remote.union(&local)),
        };
        Some(Self {
            number: number.into(),
            rank,
            local,
            remote,
            everyone,
            topology: None,
            hints: Info::default(),
            send_buffer: Attachment::default(),
            collectives_begun: Cell::new(0),
        })
    }

    #[inline]
    pub fn size(&self) -> usize {
        self.local.size()
    }

    /// Those whom a rank in a send or receive refers to.
    #[inline]
    pub fn peers(&self) -> &Shared<Group> {
        self.remote.as_ref().unwrap_or(&self.local)
    }

    #[inline]
    pub fn context(&self, purpose: Purpose) -> u64 {
        purpose.context(self.number.get())
    }

    pub fn remote(&self) -> Result<&Shared<Group>> {
        let Some(remote) = &self.remote else {
            fail!(MPI_ERR_COMM, "this needs an intercommunicator")
        };
        Ok(remote)
    }

    pub fn check_intra(&self) -> Result {
        ensure!(self.remote.is_none(), MPI_ERR_COMM, "this cannot be done on an intercommunicator");
        Ok(())
    }

    /// Begins a collective within the local group.
    #[inline]
    pub fn team(&self, mpi: Mpi) -> Team {
        let tag = self.collectives_begun.get();
        self.collectives_begun.set(tag.wrapping_add(1));
        Team {
            mpi,
            group: self.local.clone(),
            rank: self.rank,
            context: self.context(Purpose::Collective),
            tag,
        }
    }

    /// Begins a collective of both groups.
    pub fn whole_team(&self, mpi: Mpi) -> Team {
        let team = self.team(mpi);
        let rank = self
            .everyone
            .rank_of(self.local.members[self.rank])
            .expect("everyone has the local group");
        Team { group: self.everyone.clone(), rank, ..team }
    }

    pub fn compare(&self, other: &Self) -> i32 {
        match self.local.compare(&other.local).max(self.peers().compare(other.peers())) {
            _ if self.number == other.number => MPI_IDENT,
            _ if self.remote.is_some() != other.remote.is_some() => MPI_UNEQUAL,
            MPI_IDENT => MPI_CONGRUENT,
            unlike => unlike,
        }
    }

    /// It inherits the error handler.
    pub fn child_of(self, parent: &Entry<Self>) -> Shared<Self> {
        let child = Entry::new(self);
        child.errhandler.replace(parent.errhandler.borrow().clone());
        child
    }
}

/// Local: numbers are never used again, so nothing has to be agreed on.
pub fn free(mpi: Mpi, handle: Handle<Communicator>) -> Result<Handle<Communicator>> {
    attribute::delete_with_last(mpi, handle)?;
    mpi.communicators.free(handle)
}
