//! A group of ranks with a context of its own, and the making of new ones.

use cmde_protocol::Rank;
use rustc_hash::FxHashMap;

use crate::collective::Collective;
use crate::error::Result;
use crate::session::Session;

/// Each communicator has two contexts: this one for the program, and the next for collectives.
const CONTEXT_STEP: u64 = 2;

pub struct Communicator {
    pub context: u64,
    pub rank: usize,
    members: Vec<Rank>,
    places: FxHashMap<Rank, usize>,
}

/// The lowest context that this rank has never used.
pub struct FreeContext(u64);

impl Communicator {
    fn new(context: u64, members: Vec<Rank>, own: Rank) -> Self {
        let places: FxHashMap<_, _> = members.iter().copied().zip(0..).collect();
        Self { context, rank: places[&own], members, places }
    }

    /// `MPI_COMM_WORLD` and `MPI_COMM_SELF`.
    pub fn predefined(own: Rank, ranks: u32) -> ([Self; 2], FreeContext) {
        let world = Self::new(0, (0..ranks).map(Rank).collect(), own);
        ([world, Self::new(CONTEXT_STEP, vec![own], own)], FreeContext(2 * CONTEXT_STEP))
    }

    #[inline]
    pub fn size(&self) -> usize {
        self.members.len()
    }

    /// By their ranks in this communicator.
    #[inline]
    pub fn members(&self) -> &[Rank] {
        &self.members
    }

    #[inline]
    pub fn rank_of(&self, member: Rank) -> Option<usize> {
        self.places.get(&member).copied()
    }

    /// Collective. The new context is the highest that any member offers, so that it depends on
    /// the program alone. Groups of different colours may share it, since they share no rank.
    pub fn split(
        &self,
        session: &mut Session,
        free: &mut FreeContext,
        colour: Option<i32>,
        key: i32,
    ) -> Result<Option<Self>> {
        let mut offers = vec![[0i64; 3]; self.size()];
        offers[self.rank] = [free.0 as i64, colour.map_or(-1, i64::from), key.into()];
        let bounds: Vec<usize> =
            (0..=self.size()).map(|rank| rank * size_of::<[i64; 3]>()).collect();
        Collective::new(session, self)
            .all_gather(bytemuck::cast_slice_mut(&mut offers), &bounds)?;
        let context = offers.iter().map(|[context, ..]| *context as u64).fold(free.0, u64::max);
        free.0 = context + CONTEXT_STEP;
        Ok(colour.map(|colour| {
            let mut ranks: Vec<usize> =
                (0..self.size()).filter(|&rank| offers[rank][1] == colour.into()).collect();
            ranks.sort_by_key(|&rank| offers[rank][2]);
            Self::new(
                context,
                ranks.into_iter().map(|rank| self.members[rank]).collect(),
                self.members[self.rank],
            )
        }))
    }
}
