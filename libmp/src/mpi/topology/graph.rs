//! Graphs that every rank knows whole, and those of which each knows its own edges.

use bytemuck::{cast_slice, pod_collect_to_vec};

use super::Topology;
use crate::mpi::collective::team::Team;
use crate::mpi::communicator::founding::Made;
use crate::mpi::progress::run;
use crate::mpi::{Communicator, Mpi, Numbers, Result, Shared};

pub struct Graph {
    /// Where each node's edges end.
    pub index: Vec<i64>,
    pub edges: Vec<i64>,
}

pub struct Edges {
    /// `None` stands for `MPI_PROC_NULL`.
    pub ranks: Vec<Option<usize>>,
    pub weights: Option<Vec<i64>>,
}

/// A number of nodes or edges that the program has given.
pub fn amount(amount: i64) -> Result<usize> {
    ensure!(amount >= 0, Argument, "there cannot be {amount} nodes or edges");
    Ok(amount as usize)
}

pub fn of(comm: &Communicator) -> Result<&Graph> {
    let Topology::Graph(graph) = super::of(comm)? else {
        fail!(Topology, "the topology is not a graph")
    };
    Ok(graph)
}

pub fn distributed(comm: &Communicator) -> Result<&[Edges; 2]> {
    let Topology::Distributed(edges) = super::of(comm)? else {
        fail!(Topology, "the topology is not a distributed graph")
    };
    Ok(edges)
}

pub fn create(
    mpi: Mpi,
    old: &Shared<Communicator>,
    nodes: i32,
    index: Numbers,
    edges: Numbers,
) -> Result<Made> {
    let index = index.read(amount(nodes.into())?)?;
    let is_ascending = index.is_sorted() && index.first().is_none_or(|&first| first >= 0);
    ensure!(is_ascending, Argument, "the index must not fall");
    let edges = edges.read(index.last().map_or(0, |&end| end as usize))?;
    let are_valid = edges.iter().all(|edge| (0..nodes.into()).contains(edge));
    ensure!(are_valid, Argument, "an edge leads to no node");
    super::attach(mpi, old, index.len(), Topology::Graph(Graph { index, edges }))
}

impl Graph {
    pub(super) fn neighbours(&self, rank: usize) -> &[i64] {
        let start = rank.checked_sub(1).map_or(0, |before| self.index[before]);
        &self.edges[start as usize..self.index[rank] as usize]
    }
}

pub fn neighbours_of(comm: &Communicator, rank: i32) -> Result<&[i64]> {
    Ok(of(comm)?.neighbours(comm.local.place(rank.into())?))
}

/// Writes as many as the program has room for.
pub fn tell(values: &[i64], room: i32, array: Numbers) -> Result {
    array.write(values.iter().copied().take(amount(room.into())?))
}

impl Edges {
    pub fn read(
        comm: &Communicator,
        ranks: impl Iterator<Item = Option<i64>>,
        weights: Option<Numbers>,
    ) -> Result<Self> {
        let ranks = ranks.map(|rank| rank.map(|rank| comm.local.place(rank)).transpose());
        let ranks = ranks.collect::<Result<Vec<_>>>()?;
        let weights = weights.map(|weights| weights.read(ranks.len())).transpose()?;
        let are_valid = weights.iter().flatten().all(|&weight| weight >= 0);
        ensure!(are_valid, Argument, "a weight is negative");
        Ok(Self { ranks, weights })
    }
}

pub fn create_adjacent(mpi: Mpi, old: &Shared<Communicator>, edges: [Edges; 2]) -> Result<Made> {
    super::attach(mpi, old, old.size(), Topology::Distributed(edges))
}

/// Any rank may name any edge, so each is sent to its two ends.
pub fn create_distributed(
    mpi: Mpi,
    old: &Shared<Communicator>,
    nodes: i32,
    [sources, degrees, destinations]: [Numbers; 3],
    weights: Option<Numbers>,
) -> Result<Made> {
    old.check_intra()?;
    let nodes = amount(nodes.into())?;
    let degrees = degrees.read(nodes)?.into_iter().map(amount).collect::<Result<Vec<_>>>()?;
    let destinations = destinations.read(degrees.iter().sum())?;
    let named = Edges::read(old, destinations.iter().copied().map(Some), weights)?;
    let sources = sources.read(nodes)?.into_iter().zip(degrees);
    let mut letters = vec![Vec::new(); old.size()];
    for (edge, source) in
        sources.flat_map(|(source, degree)| std::iter::repeat_n(source, degree)).enumerate()
    {
        let (destination, weight) =
            (destinations[edge], named.weights.as_ref().map_or(0, |weights| weights[edge]));
        letters[old.local.place(source)?].push([1, destination, weight]);
        letters[old.local.place(destination)?].push([0, source, weight]);
    }
    let mut own = [(); 2]
        .map(|()| Edges { ranks: Vec::new(), weights: named.weights.as_ref().map(|_| Vec::new()) });
    for [side, rank, weight] in run(mpi, deliver(&old.team(mpi), &letters))? {
        own[side as usize].ranks.push(Some(rank as usize));
        own[side as usize].weights.iter_mut().for_each(|weights| weights.push(weight));
    }
    create_adjacent(mpi, old, own)
}

/// Returns what was addressed to this rank, in the order of the senders.
async fn deliver(team: &Team, letters: &[Vec<[i64; 3]>]) -> Result<Vec<[i64; 3]>> {
    let sizes: Vec<usize> = letters.iter().map(|letter| size_of_val(&letter[..])).collect();
    let sizes: Vec<usize> =
        pod_collect_to_vec(&team.all_to_all(cast_slice(&sizes).to_vec()).await?);
    let (mut sending, mut received) = (team.round(), Vec::new());
    for (rank, letter) in letters.iter().enumerate().filter(|(_, letter)| !letter.is_empty()) {
        sending.send(team.member(rank), cast_slice::<_, u8>(letter));
    }
    for (rank, size) in sizes.into_iter().enumerate().filter(|(_, size)| *size > 0) {
        received.extend(team.receive(team.member(rank), size).await?);
    }
    sending.finish().await?;
    Ok(pod_collect_to_vec(&received))
}
