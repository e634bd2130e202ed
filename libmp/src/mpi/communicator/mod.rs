//! Communicators: a group, or two, and a number that no other communicator of the job has.

pub mod founding;
pub mod group;
pub mod sessions;
pub mod spawn;

use std::cell::Cell;
use std::rc::Rc;

use cmde_protocol::Rank;
use cmde_protocol::fragment::Purpose;
use group::Group;

use crate::mpi::collective::Kind;
use crate::mpi::collective::team::Team;
use crate::mpi::communicator::group::Likeness;
use crate::mpi::point_to_point::buffered::Attachment;
use crate::mpi::topology::Topology;
use crate::mpi::{Entry, Id, Info, Mpi, Result, Shared, attribute};

/// The numbers of the communicators that exist from the start. [`founding`] gives out higher ones.
pub const WORLD: u64 = 0;
const SELF: u64 = 1;
/// Stands in until an `MPI_Comm_idup` is complete.
const UNNUMBERED: u64 = 2;
/// The low bits of a collective's tag, which tell its kind.
const KIND_BITS: u32 = 4;
const _: () = assert!(Kind::COUNT <= 1 << KIND_BITS);

/// The standard's hints, which have this default.
const ASSERTIONS: [&str; 4] = [
    "mpi_assert_no_any_tag",
    "mpi_assert_no_any_source",
    "mpi_assert_exact_length",
    "mpi_assert_allow_overtaking",
];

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
    collectives_begun: [Cell<i32>; Kind::COUNT],
}

kind!(Communicator = "MPI_Comm", Communicator, communicators);

impl Id<Communicator> {
    pub const WORLD: Self = Self::predefined(0);
    pub const SELF: Self = Self::predefined(1);
}

pub fn predefine(mpi: Mpi) {
    let own = mpi.endpoint().engine.rank();
    let world = mpi.endpoint().mailbox.world();
    mpi.groups.predefine(Id::EMPTY, "", Group::new([]));
    for (id, name, number, members) in [
        (Id::WORLD, "MPI_COMM_WORLD", WORLD, world.first.0..world.first.0 + world.ranks),
        (Id::SELF, "MPI_COMM_SELF", SELF, own.0..own.0 + 1),
    ] {
        let comm = Communicator::new(mpi, number, group::of(mpi, members.map(Rank)), None);
        mpi.communicators.predefine(id, name, comm.expect("a rank is in both"));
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
        let rank = local.rank_of(mpi.endpoint().engine.rank())?;
        let everyone = match &remote {
            None => local.clone(),
            Some(remote) if local.members[0] < *remote.members.first()? => {
                group::of(mpi, local.union(remote))
            }
            Some(remote) => group::of(mpi, remote.union(&local)),
        };
        mpi.endpoint().engine.meet(*everyone.members.iter().max()?);
        Some(Self {
            number: number.into(),
            rank,
            local,
            remote,
            everyone,
            topology: None,
            hints: Info::of(ASSERTIONS.map(|key| (key, "false".into()))),
            send_buffer: Attachment::default(),
            collectives_begun: Default::default(),
        })
    }

    #[inline]
    pub fn size(&self) -> usize {
        self.local.size()
    }

    /// The group that a rank in a send or receive refers to.
    #[inline]
    pub fn peers(&self) -> &Shared<Group> {
        self.remote.as_ref().unwrap_or(&self.local)
    }

    #[inline]
    pub fn context(&self, purpose: Purpose) -> u64 {
        purpose.context(self.number.get())
    }

    pub fn remote(&self) -> Result<&Shared<Group>> {
        self.remote.as_ref().ok_or_else(|| error!(Communicator, "this needs an intercommunicator"))
    }

    pub fn check_intra(&self) -> Result {
        ensure!(self.remote.is_none(), Communicator, "this cannot be done on an intercommunicator");
        Ok(())
    }

    /// For the next collective of this kind within the local group, if that comes to [begin](Self::begin).
    #[inline]
    pub fn next_team(&self, mpi: Mpi, kind: Kind) -> Team {
        let tag = self.collectives_begun[kind as usize].get() << KIND_BITS | kind as i32;
        Team::new(mpi, self.local.clone(), self.rank, self.context(Purpose::Collective), tag)
    }

    #[inline]
    pub fn begin(&self, team: &Team) {
        self.collectives_begun[team.tag as usize % (1 << KIND_BITS)]
            .update(|begun| begun.wrapping_add(1));
    }

    pub fn with_both_groups(&self, team: Team) -> Team {
        let rank = self
            .everyone
            .rank_of(self.local.members[self.rank])
            .expect("everyone has the local group");
        Team::new(team.mpi, self.everyone.clone(), rank, team.context, team.tag)
    }

    /// Begins a collective of the library's own within the local group. The call's arguments must have been checked.
    pub fn team(&self, mpi: Mpi) -> Team {
        let team = self.next_team(mpi, Kind::Internal);
        self.begin(&team);
        team
    }

    /// The same for both groups, and of any kind.
    pub fn whole_team(&self, mpi: Mpi, kind: Kind) -> Team {
        let team = self.next_team(mpi, kind);
        self.begin(&team);
        self.with_both_groups(team)
    }

    pub fn compare(&self, other: &Self) -> Likeness {
        match self.local.compare(&other.local).max(self.peers().compare(other.peers())) {
            _ if self.number == other.number => Likeness::Identical,
            _ if self.remote.is_some() != other.remote.is_some() => Likeness::Unequal,
            Likeness::Identical => Likeness::Congruent,
            unlike => unlike,
        }
    }

    /// The child inherits its parent's error handler.
    pub fn child_of(self, parent: &Entry<Self>) -> Shared<Self> {
        let child = Entry::new(self);
        child.errhandler.replace(parent.errhandler.borrow().clone());
        child
    }
}

/// Freeing is local: numbers are never used again, so nothing has to be agreed on.
pub fn free(mpi: Mpi, id: Id<Communicator>) -> Result<Id<Communicator>> {
    attribute::delete_with_last(mpi, id)?;
    mpi.parent.update(|parent| parent.filter(|parent| *parent != id));
    mpi.communicators.free(id)
}
