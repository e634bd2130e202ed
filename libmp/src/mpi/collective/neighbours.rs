//! The collectives among neighbours in a topology.

use super::Kind;
use super::Plan;
use super::blocks::Blocks;
use super::moving::{Transfers, directly};
use crate::mpi::topology::{self, Topology};
use crate::mpi::{Buffer, Communicator, Given, Mpi, Result};

pub fn all_gather(mpi: Mpi, own: Given, received: Blocks, comm: &Communicator) -> Result<Plan> {
    exchange(mpi, |count| Ok(vec![own.check(mpi)?; count]), received, comm)
}

pub fn all_to_all(mpi: Mpi, sent: Blocks, received: Blocks, comm: &Communicator) -> Result<Plan> {
    exchange(mpi, |count| sent.check(mpi, count), received, comm)
}

fn exchange(
    mpi: Mpi,
    sent: impl FnOnce(usize) -> Result<Vec<Buffer>>,
    received: Blocks,
    comm: &Communicator,
) -> Result<Plan> {
    let (team, topology) = (comm.next_team(mpi, Kind::Neighbours), topology::of(comm)?);
    let [sources, destinations] = topology.neighbours(team.rank);
    let sends: Vec<_> = destinations.iter().zip(sent(destinations.len())?).collect();
    let mut receives: Vec<_> = sources.iter().zip(received.check(mpi, sources.len())?).collect();
    if matches!(topology, Topology::Cartesian(_)) {
        // Where one rank is on both sides, what it sends downwards comes first, and from above.
        receives.chunks_mut(2).for_each(<[_]>::reverse);
    }
    let [sends, receives] = [sends, receives].map(|blocks| -> Transfers {
        let blocks = blocks.into_iter();
        blocks.filter_map(|(rank, block)| Some((team.member((*rank)?), block))).collect()
    });
    Ok(directly(team, comm, sends, receives, false))
}
