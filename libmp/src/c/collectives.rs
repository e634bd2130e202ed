//! The blocking collectives: from the program's buffers to packed blocks and back.

#![allow(clippy::too_many_arguments)]

use super::arguments::{Array, Comm, Datatype, In, Input, Op, Output, count};
use super::runtime::with;
use crate::abi::MPI_ERR_ROOT;
use crate::collective::{Collective, bounds, check_size};
use crate::engine::Sink;
use crate::error::{Error, Result};
use crate::operation::Reduction;

#[inline]
fn collectively(comm: Comm, call: impl FnOnce(&mut Collective<'_>) -> Result) -> Result {
    with(|session, objects| call(&mut Collective::new(session, &objects.comm(comm)?.communicator)))
}

fn valid_root(collective: &Collective<'_>, root: i32) -> Result<usize> {
    let valid = usize::try_from(root).ok().filter(|&root| root < collective.size);
    valid.ok_or_else(|| {
        Error::new(
            MPI_ERR_ROOT,
            format!("the root is {root}, but the ranks are 0 to {}", collective.size - 1),
        )
    })
}

fn fill(mut array: Array, bytes: &[u8]) -> Result {
    check_size(bytes.len(), array.bytes())?;
    array.write(0, bytes);
    Ok(())
}

/// One array for each rank.
struct Blocks(Vec<Array>);

impl Blocks {
    fn even(ranks: usize, n: i32, array: impl Fn(usize) -> Result<Array>) -> Result<Self> {
        let first = array(count(n)?)?;
        let stride = count(n)? * first.element.extent();
        Ok(Self((0..ranks).map(|rank| first.displaced((rank * stride) as isize)).collect()))
    }

    /// Displacements are in elements.
    fn varying(
        ranks: usize,
        counts: In<i32>,
        displacements: In<i32>,
        array: impl Fn(usize) -> Result<Array>,
    ) -> Result<Self> {
        let block = |rank| {
            let array = array(count(counts.at(rank)?)?)?;
            Ok(array.displaced(displacements.at(rank)? as isize * array.element.extent() as isize))
        };
        (0..ranks).map(block).collect::<Result<_>>().map(Self)
    }

    /// Displacements are in bytes.
    fn typed(
        ranks: usize,
        (counts, displacements, types): (In<i32>, In<i32>, In<Datatype>),
        array: impl Fn(usize, Datatype) -> Result<Array>,
    ) -> Result<Self> {
        let block = |rank| match count(counts.at(rank)?)? {
            // The type of an empty block is commonly left null.
            0 => array(0, Datatype(crate::abi::MPI_BYTE)),
            n => Ok(array(n, types.at(rank)?)?.displaced(displacements.at(rank)? as isize)),
        };
        (0..ranks).map(block).collect::<Result<_>>().map(Self)
    }

    fn bounds(&self) -> Vec<usize> {
        bounds(self.0.iter().map(Array::bytes))
    }

    fn packed(&self) -> Vec<u8> {
        self.0.iter().map(Array::packed).collect::<Vec<_>>().concat()
    }

    fn fill(&self, bytes: &[u8]) -> Result {
        self.0
            .iter()
            .zip(self.bounds().windows(2))
            .try_for_each(|(&array, block)| fill(array, &bytes[block[0]..block[1]]))
    }

    /// What a rank contributes: its send buffer, or with `MPI_IN_PLACE` its own block.
    fn contribution(
        &self,
        rank: usize,
        sendbuf: Input,
        sendcount: i32,
        sendtype: Datatype,
    ) -> Result<Array> {
        if sendbuf.is_in_place() {
            Ok(self.0[rank])
        } else {
            sendbuf.array(count(sendcount)?, sendtype)
        }
    }
}

pub fn barrier(comm: Comm) -> Result {
    collectively(comm, |collective| collective.barrier())
}

pub fn bcast(buffer: Output, n: i32, datatype: Datatype, root: i32, comm: Comm) -> Result {
    collectively(comm, |collective| {
        let (root, mut array) = (valid_root(collective, root)?, buffer.array(count(n)?, datatype)?);
        if collective.rank == root {
            // The root's buffer may be in read-only memory.
            collective.pass_down(root, &array.packed());
            return Ok(());
        }
        array.update(|bytes| collective.broadcast(root, bytes))
    })
}

pub fn gather(
    sendbuf: Input,
    sendcount: i32,
    sendtype: Datatype,
    recvbuf: Output,
    recvcount: i32,
    recvtype: Datatype,
    root: i32,
    comm: Comm,
) -> Result {
    collectively(comm, |collective| {
        let root = valid_root(collective, root)?;
        if collective.rank != root {
            let own = sendbuf.array(count(sendcount)?, sendtype)?;
            return collective
                .gather(root, &own.packed(), &bounds(vec![own.bytes(); collective.size]))
                .map(drop);
        }
        let blocks = Blocks::even(collective.size, recvcount, |n| recvbuf.array(n, recvtype))?;
        let own = blocks.contribution(root, sendbuf, sendcount, sendtype)?;
        let all = collective.gather(root, &own.packed(), &blocks.bounds())?;
        blocks.fill(&all.unwrap_or_default())
    })
}

/// Only the root knows the sizes, so every rank sends to it directly.
pub fn gatherv(
    sendbuf: Input,
    sendcount: i32,
    sendtype: Datatype,
    recvbuf: Output,
    recvcounts: In<i32>,
    displs: In<i32>,
    recvtype: Datatype,
    root: i32,
    comm: Comm,
) -> Result {
    collectively(comm, |collective| {
        let root = valid_root(collective, root)?;
        if collective.rank != root {
            collective.send(root, &sendbuf.array(count(sendcount)?, sendtype)?.packed());
            return Ok(());
        }
        let mut blocks =
            Blocks::varying(collective.size, recvcounts, displs, |n| recvbuf.array(n, recvtype))?;
        let own = blocks.contribution(root, sendbuf, sendcount, sendtype)?.packed().into_owned();
        fill(blocks.0[root], &own)?;
        let mut others = blocks.0.iter_mut().enumerate().filter(|(rank, _)| *rank != root);
        others.try_for_each(|(rank, block)| block.update(|bytes| collective.receive(rank, bytes)))
    })
}

pub fn scatter(
    sendbuf: Input,
    sendcount: i32,
    sendtype: Datatype,
    recvbuf: Output,
    recvcount: i32,
    recvtype: Datatype,
    root: i32,
    comm: Comm,
) -> Result {
    collectively(comm, |collective| {
        let root = valid_root(collective, root)?;
        let own = || recvbuf.array(count(recvcount)?, recvtype);
        if collective.rank != root {
            return fill(
                own()?,
                &collective.scatter(root, &[], &bounds(vec![own()?.bytes(); collective.size]))?,
            );
        }
        let blocks = Blocks::even(collective.size, sendcount, |n| sendbuf.array(n, sendtype))?;
        let block = collective.scatter(root, &blocks.packed(), &blocks.bounds())?;
        if recvbuf.is_in_place() { Ok(()) } else { fill(own()?, &block) }
    })
}

pub fn scatterv(
    sendbuf: Input,
    sendcounts: In<i32>,
    displs: In<i32>,
    sendtype: Datatype,
    recvbuf: Output,
    recvcount: i32,
    recvtype: Datatype,
    root: i32,
    comm: Comm,
) -> Result {
    collectively(comm, |collective| {
        let root = valid_root(collective, root)?;
        let own = || recvbuf.array(count(recvcount)?, recvtype);
        if collective.rank != root {
            return own()?.update(|bytes| collective.receive(root, bytes));
        }
        let blocks =
            Blocks::varying(collective.size, sendcounts, displs, |n| sendbuf.array(n, sendtype))?;
        for (rank, block) in blocks.0.iter().enumerate().filter(|(rank, _)| *rank != root) {
            collective.send(rank, &block.packed());
        }
        let block = blocks.0[root].packed().into_owned();
        if recvbuf.is_in_place() { Ok(()) } else { fill(own()?, &block) }
    })
}

fn gather_everywhere(
    collective: &mut Collective<'_>,
    blocks: &Blocks,
    sendbuf: Input,
    sendcount: i32,
    sendtype: Datatype,
) -> Result {
    let (rank, bounds) = (collective.rank, blocks.bounds());
    let own = blocks.contribution(rank, sendbuf, sendcount, sendtype)?;
    check_size(own.bytes(), blocks.0[rank].bytes())?;
    let mut all = vec![0; bounds[collective.size]];
    all[bounds[rank]..bounds[rank + 1]].copy_from_slice(&own.packed());
    collective.all_gather(&mut all, &bounds)?;
    blocks.fill(&all)
}

pub fn allgather(
    sendbuf: Input,
    sendcount: i32,
    sendtype: Datatype,
    recvbuf: Output,
    recvcount: i32,
    recvtype: Datatype,
    comm: Comm,
) -> Result {
    collectively(comm, |collective| {
        let blocks = Blocks::even(collective.size, recvcount, |n| recvbuf.array(n, recvtype))?;
        gather_everywhere(collective, &blocks, sendbuf, sendcount, sendtype)
    })
}

pub fn allgatherv(
    sendbuf: Input,
    sendcount: i32,
    sendtype: Datatype,
    recvbuf: Output,
    recvcounts: In<i32>,
    displs: In<i32>,
    recvtype: Datatype,
    comm: Comm,
) -> Result {
    collectively(comm, |collective| {
        let blocks =
            Blocks::varying(collective.size, recvcounts, displs, |n| recvbuf.array(n, recvtype))?;
        gather_everywhere(collective, &blocks, sendbuf, sendcount, sendtype)
    })
}

pub fn alltoall(
    sendbuf: Input,
    sendcount: i32,
    sendtype: Datatype,
    recvbuf: Output,
    recvcount: i32,
    recvtype: Datatype,
    comm: Comm,
) -> Result {
    collectively(comm, |collective| {
        let mut received = recvbuf.array(count(recvcount)? * collective.size, recvtype)?;
        if sendbuf.is_in_place() {
            return received.update(|bytes| collective.all_to_all(&Vec::from(&*bytes), bytes));
        }
        let sent = sendbuf.array(count(sendcount)? * collective.size, sendtype)?;
        sent.check_apart(&received)?;
        received.update(|bytes| collective.all_to_all(&sent.packed(), bytes))
    })
}

/// `sent` is `None` for `MPI_IN_PLACE`.
fn exchange_blocks(
    collective: &mut Collective<'_>,
    sent: Option<Blocks>,
    received: &Blocks,
) -> Result {
    let (sent, bounds) = (sent.as_ref().unwrap_or(received), received.bounds());
    let mut all = vec![0; bounds[collective.size]];
    collective.all_to_all_directly(&sent.packed(), &sent.bounds(), &mut all, &bounds)?;
    received.fill(&all)
}

pub fn alltoallv(
    sendbuf: Input,
    sendcounts: In<i32>,
    sdispls: In<i32>,
    sendtype: Datatype,
    recvbuf: Output,
    recvcounts: In<i32>,
    rdispls: In<i32>,
    recvtype: Datatype,
    comm: Comm,
) -> Result {
    collectively(comm, |collective| {
        let ranks = collective.size;
        let sent = (!sendbuf.is_in_place())
            .then(|| Blocks::varying(ranks, sendcounts, sdispls, |n| sendbuf.array(n, sendtype)));
        let received = Blocks::varying(ranks, recvcounts, rdispls, |n| recvbuf.array(n, recvtype))?;
        exchange_blocks(collective, sent.transpose()?, &received)
    })
}

pub fn alltoallw(
    sendbuf: Input,
    sendcounts: In<i32>,
    sdispls: In<i32>,
    sendtypes: In<Datatype>,
    recvbuf: Output,
    recvcounts: In<i32>,
    rdispls: In<i32>,
    recvtypes: In<Datatype>,
    comm: Comm,
) -> Result {
    collectively(comm, |collective| {
        let ranks = collective.size;
        let sent = (!sendbuf.is_in_place()).then(|| {
            Blocks::typed(ranks, (sendcounts, sdispls, sendtypes), |n, datatype| {
                sendbuf.array(n, datatype)
            })
        });
        let received = Blocks::typed(ranks, (recvcounts, rdispls, recvtypes), |n, datatype| {
            recvbuf.array(n, datatype)
        })?;
        exchange_blocks(collective, sent.transpose()?, &received)
    })
}

/// What a rank contributes to a reduction, and the operation on it.
#[inline]
fn operand(
    sendbuf: Input,
    recvbuf: Output,
    n: usize,
    datatype: Datatype,
    op: Op,
) -> Result<(Array, Reduction)> {
    let array = if sendbuf.is_in_place() {
        recvbuf.array(n, datatype)?
    } else {
        sendbuf.array(n, datatype)?
    };
    Ok((array, Reduction::new(op.0, array.element)?))
}

/// The receive buffer with this rank's contribution in it, and the operation on it.
#[inline]
fn accumulator(
    sendbuf: Input,
    recvbuf: Output,
    n: i32,
    datatype: Datatype,
    op: Op,
) -> Result<(Array, Reduction)> {
    let (own, reduction) = operand(sendbuf, recvbuf, count(n)?, datatype, op)?;
    let result = recvbuf.array(count(n)?, datatype)?;
    if !sendbuf.is_in_place() {
        own.check_apart(&result)?;
        fill(result, &own.packed())?;
    }
    Ok((result, reduction))
}

pub fn reduce(
    sendbuf: Input,
    recvbuf: Output,
    n: i32,
    datatype: Datatype,
    op: Op,
    root: i32,
    comm: Comm,
) -> Result {
    collectively(comm, |collective| {
        let root = valid_root(collective, root)?;
        let (own, reduction) = operand(sendbuf, recvbuf, count(n)?, datatype, op)?;
        let result = collective.reduce(root, own.packed().into_owned(), reduction)?;
        result.map_or(Ok(()), |result| fill(recvbuf.array(count(n)?, datatype)?, &result))
    })
}

pub fn allreduce(
    sendbuf: Input,
    recvbuf: Output,
    n: i32,
    datatype: Datatype,
    op: Op,
    comm: Comm,
) -> Result {
    collectively(comm, |collective| {
        let (mut result, reduction) = accumulator(sendbuf, recvbuf, n, datatype, op)?;
        result.update(|bytes| collective.all_reduce(bytes, reduction))
    })
}

pub fn scan(
    sendbuf: Input,
    recvbuf: Output,
    n: i32,
    datatype: Datatype,
    op: Op,
    comm: Comm,
) -> Result {
    collectively(comm, |collective| {
        let (mut result, reduction) = accumulator(sendbuf, recvbuf, n, datatype, op)?;
        result.update(|bytes| collective.scan(bytes, reduction)).map(drop)
    })
}

pub fn exscan(
    sendbuf: Input,
    recvbuf: Output,
    n: i32,
    datatype: Datatype,
    op: Op,
    comm: Comm,
) -> Result {
    collectively(comm, |collective| {
        let (own, reduction) = operand(sendbuf, recvbuf, count(n)?, datatype, op)?;
        let result = collective.scan(&mut own.packed().into_owned(), reduction)?;
        result.map_or(Ok(()), |result| fill(recvbuf.array(count(n)?, datatype)?, &result))
    })
}

fn reduce_to_blocks(
    sendbuf: Input,
    recvbuf: Output,
    count_of: impl Fn(usize) -> Result<i32>,
    datatype: Datatype,
    op: Op,
    comm: Comm,
) -> Result {
    collectively(comm, |collective| {
        let counts: Vec<usize> =
            (0..collective.size).map(|rank| count(count_of(rank)?)).collect::<Result<_>>()?;
        let (own, reduction) = operand(sendbuf, recvbuf, counts.iter().sum(), datatype, op)?;
        let bounds = bounds(counts.iter().map(|n| n * own.element.size()));
        let block = collective.reduce_scatter(own.packed().into_owned(), &bounds, reduction)?;
        fill(recvbuf.array(counts[collective.rank], datatype)?, &block)
    })
}

pub fn reduce_scatter(
    sendbuf: Input,
    recvbuf: Output,
    recvcounts: In<i32>,
    datatype: Datatype,
    op: Op,
    comm: Comm,
) -> Result {
    reduce_to_blocks(sendbuf, recvbuf, |rank| recvcounts.at(rank), datatype, op, comm)
}

pub fn reduce_scatter_block(
    sendbuf: Input,
    recvbuf: Output,
    recvcount: i32,
    datatype: Datatype,
    op: Op,
    comm: Comm,
) -> Result {
    reduce_to_blocks(sendbuf, recvbuf, |_| Ok(recvcount), datatype, op, comm)
}

pub fn reduce_local(inbuf: Input, inoutbuf: Output, n: i32, datatype: Datatype, op: Op) -> Result {
    let (lower, mut higher) =
        (inbuf.array(count(n)?, datatype)?, inoutbuf.array(count(n)?, datatype)?);
    let reduction = Reduction::new(op.0, lower.element)?;
    lower.check_apart(&higher)?;
    higher.update(|bytes| {
        reduction.combine(&lower.packed(), bytes);
        Ok(())
    })
}
