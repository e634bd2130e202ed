//! The layouts of parts of arrays with several dimensions.

use std::rc::Rc;

use super::layout::{Block, Layout, within_reach};
use crate::mpi::Result;

#[derive(Clone, Copy)]
pub enum Order {
    C,
    Fortran,
}

/// How one dimension is dealt out, with the length of its blocks unless that is the default.
#[derive(Clone, Copy)]
pub enum Distribution {
    Whole,
    Block(Option<i64>),
    Cyclic(Option<i64>),
}

/// Which indices of one dimension belong: `length` in a row from `first`, again every `period`.
struct Share {
    size: i64,
    first: i64,
    length: i64,
    period: i64,
}

fn nest(mut shares: Vec<Share>, order: Option<Order>, old: &Rc<Layout>) -> Result<Layout> {
    ensure!(!shares.is_empty(), Argument, "an array needs at least one dimension");
    match order {
        Some(Order::C) => shares.reverse(),
        Some(Order::Fortran) => {}
        None => fail!(Argument, "the order must be MPI_ORDER_C or MPI_ORDER_FORTRAN"),
    }
    let mut inner = old.clone();
    for Share { size, first, length, period } in shares {
        let bytes = |indices: i64| within_reach(i128::from(indices) * i128::from(inner.extent()));
        let row = |at, count: i64| -> Result<Block> {
            Ok(Block { displacement: bytes(at)?, count: count as usize, layout: inner.clone() })
        };
        let room = (size - first).max(0);
        let whole_rows = room / period;
        let stride = bytes(period.min(size))?;
        let rows = Layout::repeated(whole_rows as usize, stride, row(0, length.min(size))?)?;
        let rows = Block { layout: rows.into(), ..row(first.min(size), 1)? };
        let last = row(size - room % period, length.min(room % period))?;
        inner = Layout::blocks([rows, last])?.resized(0, bytes(size)?)?.into();
    }
    Ok(Rc::unwrap_or_clone(inner))
}

pub fn subarray(
    sizes: &[i64],
    subsizes: &[i64],
    starts: &[i64],
    order: Option<Order>,
    old: &Rc<Layout>,
) -> Result<Layout> {
    let shares = sizes.iter().zip(subsizes).zip(starts).map(|((&size, &length), &first)| {
        ensure!(
            (0..=size).contains(&length) && (0..=size - length).contains(&first),
            Argument,
            "{length} elements from {first} do not lie within a dimension of {size}"
        );
        Ok(Share { size, first, length, period: size.max(1) })
    });
    nest(shares.collect::<Result<_>>()?, order, old)
}

pub fn distributed(
    (ranks, rank): (i64, i64),
    [sizes, grid]: [&[i64]; 2],
    ways: &[Option<Distribution>],
    order: Option<Order>,
    old: &Rc<Layout>,
) -> Result<Layout> {
    let cells =
        grid.iter().try_fold(1i64, |cells, &side| cells.checked_mul(side).filter(|_| side > 0));
    ensure!(cells == Some(ranks), Argument, "a grid of {grid:?} does not have {ranks} processes");
    ensure!((0..ranks).contains(&rank), Rank, "there is no rank {rank} among {ranks}");
    let mut remaining = ranks;
    let shares = (0..sizes.len()).map(|axis| {
        let (size, side) = (within_reach(sizes[axis].into())?, grid[axis]);
        remaining /= side;
        let length = match ways[axis] {
            Some(Distribution::Whole) => size,
            Some(Distribution::Block(None)) => (size + side - 1) / side,
            Some(Distribution::Cyclic(None)) => 1,
            Some(Distribution::Block(Some(length))) if length * side >= size => length,
            Some(Distribution::Cyclic(Some(length))) => length,
            _ => 0,
        };
        let is_possible = size >= 0 && (length > 0 || size == 0);
        ensure!(is_possible, Argument, "dimension {axis} cannot be distributed in that way");
        let period = within_reach(i128::from(length.max(1)) * i128::from(side))?;
        Ok(Share { size, first: rank / remaining % side * length, length, period })
    });
    nest(shares.collect::<Result<_>>()?, order, old)
}
