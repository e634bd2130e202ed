use super::prelude::*;
use crate::mpi::Numbers;
use crate::mpi::topology::cartesian::{self, dimensions};
use crate::mpi::topology::graph::{self, Edges};
use crate::mpi::topology::{self, Topology};

type NewComm = New<Communicator>;

/// `None` for `MPI_UNWEIGHTED`.
fn weighted(weights: Numbers) -> Option<Numbers> {
    (!is_unweighted(weights.base.value() as usize)).then_some(weights)
}

fn read_edges(comm: &Communicator, degree: i64, ranks: Numbers, weights: Numbers) -> Result<Edges> {
    let ranks = ranks.read(graph::amount(degree)?)?.into_iter();
    let ranks = ranks.map(|rank| (rank != MPI_PROC_NULL.into()).then_some(rank));
    Edges::read(comm, ranks, weighted(weights))
}

fn tell_edges(edges: &Edges, room: i32, ranks: Numbers, weights: Numbers) -> Result {
    let numbers: Vec<i64> = edges.ranks.iter().copied().map(values::peer_number).collect();
    graph::tell(&numbers, room, ranks)?;
    let weights = edges.weights.as_ref().zip(weighted(weights));
    weights.map_or(Ok(()), |(own, array)| graph::tell(own, room, array))
}

pub fn list(all: &mut impl Listing) {
    functions! { all, mpi, Initialized:
        MPI_Topo_test(comm: Comm, topology: Out<i32>) = match comm.topology.as_deref() {
            None => MPI_UNDEFINED,
            Some(Topology::Cartesian(_)) => MPI_CART,
            Some(Topology::Graph(_)) => MPI_GRAPH,
            Some(Topology::Distributed(_)) => MPI_DIST_GRAPH,
        } => topology;
        MPI_Dims_create(nnodes: Int, ndims: i32, dims: List<Int>)
            = dims.write(cartesian::balance(nnodes, dims.read(dimensions(ndims)?)?)?)?;
        MPI_Cart_create(comm: Comm, ndims: i32, dims: Const<Int>, periods: Const<Int>, reorder: i32, made: NewComm)
            = cartesian::create(mpi, &comm, dims.read(dimensions(ndims)?)?, periods.read(dimensions(ndims)?)?)? => made;
        MPI_Cart_map(comm: Comm, ndims: i32, dims: Const<Int>, periods: Const<Int>, rank: Out<i32>)
            = topology::map(&comm, cartesian::nodes(&dims.read(dimensions(ndims)?)?)?)? => rank;
        MPI_Cart_sub(comm: Comm, remain: Const<Int>, made: NewComm)
            = cartesian::sub(mpi, &comm, remain.read(cartesian::of(&comm)?.sides.len())?)? => made;
        MPI_Cartdim_get(comm: Comm, ndims: Out<i32>) = cartesian::of(&comm)?.sides.len() => ndims;
        MPI_Cart_get(comm: Comm, maxdims: i32, dims: List<Int>, periods: List<Int>, coords: List<Int>) = {
            let grid = cartesian::of(&comm)?.within(maxdims)?;
            dims.write(grid.sides.iter().copied())?;
            periods.write(grid.is_periodic.iter().map(|&flag| flag.into()))?;
            coords.write(grid.coordinates(comm.rank))?
        };
        MPI_Cart_rank(comm: Comm, coords: Const<Int>, rank: Out<i32>)
            = cartesian::of(&comm).and_then(|grid| grid.rank(&coords.read(grid.sides.len())?))? => rank;
        MPI_Cart_coords(comm: Comm, rank: Int, maxdims: i32, coords: List<Int>)
            = coords.write(cartesian::of(&comm)?.within(maxdims)?.coordinates(comm.local.place(rank)?))?;
        MPI_Cart_shift(comm: Comm, direction: i32, disp: Int, source: Out<i32>, dest: Out<i32>) = {
            let [from, to] = cartesian::of(&comm)?.shift(comm.rank, direction, disp)?.map(values::peer_number);
            (from, to)
        } => (source, dest);

        MPI_Graph_create(comm: Comm, nnodes: i32, ends: Const<Int>, edges: Const<Int>, reorder: i32, made: NewComm)
            = graph::create(mpi, &comm, nnodes, ends, edges)? => made;
        MPI_Graph_map(comm: Comm, nnodes: Int, ends: Const<Int>, edges: Const<Int>, rank: Out<i32>)
            = topology::map(&comm, graph::amount(nnodes)?)? => rank;
        MPI_Graphdims_get(comm: Comm, nnodes: Out<i32>, nedges: Out<i32>)
            = graph::of(&comm).map(|graph| (graph.index.len(), graph.edges.len()))? => (nnodes, nedges);
        MPI_Graph_get(comm: Comm, maxends: i32, maxedges: i32, ends: List<Int>, edges: List<Int>) = {
            graph::tell(&graph::of(&comm)?.index, maxends, ends)?;
            graph::tell(&graph::of(&comm)?.edges, maxedges, edges)?
        };
        MPI_Graph_neighbors_count(comm: Comm, rank: i32, count: Out<i32>) = graph::neighbours_of(&comm, rank)?.len() => count;
        MPI_Graph_neighbors(comm: Comm, rank: i32, most: i32, neighbors: List<Int>)
            = graph::tell(graph::neighbours_of(&comm, rank)?, most, neighbors)?;

        MPI_Dist_graph_create_adjacent(
            comm: Comm, indegree: Int, sources: Const<Int>, sourceweights: Const<Int>,
            outdegree: Int, destinations: Const<Int>, destweights: Const<Int>, info: Hints, reorder: i32, made: NewComm
        ) = {
            let incoming = read_edges(&comm, indegree, sources, sourceweights)?;
            graph::create_adjacent(mpi, &comm, [incoming, read_edges(&comm, outdegree, destinations, destweights)?])?
        } => made;
        MPI_Dist_graph_create(
            comm: Comm, n: i32, sources: Const<Int>, degrees: Const<Int>, destinations: Const<Int>, weights: Const<Int>,
            info: Hints, reorder: i32, made: NewComm
        ) = graph::create_distributed(mpi, &comm, n, [sources, degrees, destinations], weighted(weights))? => made;
        MPI_Dist_graph_neighbors_count(comm: Comm, indegree: Out<i32>, outdegree: Out<i32>, weighted: Out<i32>) = {
            let [incoming, outgoing] = graph::distributed(&comm)?;
            (incoming.ranks.len(), outgoing.ranks.len(), incoming.weights.is_some())
        } => (indegree, outdegree, weighted);
        MPI_Dist_graph_neighbors(
            comm: Comm, maxindegree: i32, sources: List<Int>, sourceweights: List<Int>,
            maxoutdegree: i32, destinations: List<Int>, destweights: List<Int>
        ) = {
            let [incoming, outgoing] = graph::distributed(&comm)?;
            tell_edges(incoming, maxindegree, sources, sourceweights)?;
            tell_edges(outgoing, maxoutdegree, destinations, destweights)?
        };
    }
}
