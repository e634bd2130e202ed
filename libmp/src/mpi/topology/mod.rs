//! Process topologies. Ranks are never reordered, since any of them may move.

pub mod cartesian;
pub mod graph;

use cartesian::Grid;
use graph::{Edges, Graph};

use crate::mpi::communicator::founding::{self, Made};
use crate::mpi::{Communicator, Mpi, Result, Shared};

pub enum Topology {
    Cartesian(Grid),
    Graph(Graph),
    /// The sources and the destinations.
    Distributed([Edges; 2]),
}

pub fn of(comm: &Communicator) -> Result<&Topology> {
    let topology = comm.topology.as_deref();
    topology.ok_or_else(|| error!(Topology, "the communicator has no topology"))
}

/// This rank's place in a topology of `nodes` ranks, if it has one.
pub fn map(comm: &Communicator, nodes: usize) -> Result<Option<usize>> {
    comm.check_intra()?;
    let size = comm.size();
    let fits = nodes <= size;
    ensure!(fits, Argument, "the topology has {nodes} ranks, and the communicator only {size}");
    Ok((comm.rank < nodes).then_some(comm.rank))
}

fn attach(mpi: Mpi, old: &Shared<Communicator>, nodes: usize, topology: Topology) -> Result<Made> {
    founding::split(mpi, old, map(old, nodes)?.map(|_| 0), 0, Some(topology))
}

impl Topology {
    /// The sources and the destinations of a neighbourhood collective. `None` is beyond an edge.
    pub fn neighbours(&self, rank: usize) -> [Vec<Option<usize>>; 2] {
        match self {
            Self::Cartesian(grid) => [(); 2].map(|()| grid.neighbours(rank)),
            Self::Graph(graph) => [(); 2]
                .map(|()| graph.neighbours(rank).iter().map(|&rank| Some(rank as usize)).collect()),
            Self::Distributed(edges) => edges.each_ref().map(|edges| edges.ranks.clone()),
        }
    }
}
