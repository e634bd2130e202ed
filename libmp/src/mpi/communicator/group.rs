//! Ordered sets of ranks.

use cmde_protocol::Rank;
use rustc_hash::FxHashMap;

use crate::mpi::{Entry, Id, Mpi, Result, Shared};

pub struct Group {
    /// As the job numbers them.
    pub members: Vec<Rank>,
    places: FxHashMap<Rank, usize>,
}

kind!(Group = "MPI_Group", Group, groups);

impl Id<Group> {
    pub const EMPTY: Self = Self::predefined(0);
}

/// How alike two groups or communicators are, the likest first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Likeness {
    Identical,
    Congruent,
    Similar,
    Unequal,
}

/// A group with no members is `MPI_GROUP_EMPTY`.
pub fn of(mpi: Mpi, members: impl IntoIterator<Item = Rank>) -> Shared<Group> {
    let group = Group::new(members);
    if group.size() == 0 { mpi.groups.predefined(Id::EMPTY) } else { Entry::new(group) }
}

impl Group {
    pub fn new(members: impl IntoIterator<Item = Rank>) -> Self {
        let members: Vec<Rank> = members.into_iter().collect();
        Self { places: members.iter().copied().zip(0..).collect(), members }
    }

    #[inline]
    pub fn size(&self) -> usize {
        self.members.len()
    }

    #[inline]
    pub fn rank_of(&self, member: Rank) -> Option<usize> {
        // Most groups are the world, or begin as it does.
        match self.members.get(member.index()) == Some(&member) {
            true => Some(member.index()),
            false => self.places.get(&member).copied(),
        }
    }

    /// Checks a rank that the program has given.
    #[inline]
    pub fn place(&self, rank: i64) -> Result<usize> {
        usize::try_from(rank).ok().filter(|&place| place < self.size()).ok_or_else(|| {
            let last = self.size() as i64 - 1;
            error!(Rank, "there is no rank {rank}: the ranks are 0 to {last}")
        })
    }

    #[inline]
    pub fn member(&self, rank: i32) -> Result<Rank> {
        Ok(self.members[self.place(rank.into())?])
    }

    /// Its members that are in `other`, or that are not.
    pub fn filtered(&self, other: &Self, are_in: bool) -> impl Iterator<Item = Rank> {
        let members = self.members.iter().copied();
        members.filter(move |&member| other.rank_of(member).is_some() == are_in)
    }

    pub fn union(&self, other: &Self) -> impl Iterator<Item = Rank> {
        self.members.iter().copied().chain(other.filtered(self, false))
    }

    pub fn contains(&self, other: &Self) -> bool {
        other.filtered(self, false).next().is_none()
    }

    pub fn compare(&self, other: &Self) -> Likeness {
        match self.size() == other.size() && self.contains(other) {
            true if self.members == other.members => Likeness::Identical,
            true => Likeness::Similar,
            false => Likeness::Unequal,
        }
    }

    /// The members at these ranks, or all the others.
    pub fn select(&self, ranks: Vec<i64>, includes: bool) -> Result<Vec<Rank>> {
        let named = ranks.iter().map(|&rank| self.member(rank as i32));
        let named = Self::new(named.collect::<Result<Vec<_>>>()?);
        ensure!(named.places.len() == named.size(), Rank, "a rank is named twice");
        Ok(if includes { named.members } else { self.filtered(&named, false).collect() })
    }

    /// Spells out triples of first, last and stride.
    pub fn ranges(&self, triples: Vec<i64>) -> Result<Vec<i64>> {
        let mut ranks = Vec::new();
        for &[first, last, stride] in triples.as_chunks().0 {
            ensure!(
                stride != 0 && (last - first) * stride >= 0,
                Argument,
                "a stride of {stride} does not lead from {first} to {last}"
            );
            for rank in (0..=(last - first) / stride).map(|step| first + step * stride) {
                ranks.push(self.place(rank)? as i64);
            }
            ensure!(ranks.len() <= self.size(), Rank, "a rank is named twice");
        }
        Ok(ranks)
    }
}
