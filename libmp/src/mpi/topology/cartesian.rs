//! Grids, whose last dimension varies fastest.

use super::Topology;
use crate::mpi::communicator::founding::{self, Made};
use crate::mpi::{Communicator, Mpi, Result, Shared};

pub struct Grid {
    pub sides: Vec<i64>,
    pub is_periodic: Vec<bool>,
}

pub fn of(comm: &Communicator) -> Result<&Grid> {
    let Topology::Cartesian(grid) = super::of(comm)? else {
        fail!(Topology, "the topology is not Cartesian")
    };
    Ok(grid)
}

pub fn dimensions(count: i32) -> Result<usize> {
    ensure!(count >= 0, Dimensions, "there cannot be {count} dimensions");
    Ok(count as usize)
}

pub fn nodes(sides: &[i64]) -> Result<usize> {
    let is_possible = sides.iter().all(|&side| side >= 0);
    ensure!(is_possible, Dimensions, "a grid cannot have the sides {sides:?}");
    Ok(sides.iter().fold(1, |nodes: usize, &side| nodes.saturating_mul(side as usize)))
}

pub fn create(
    mpi: Mpi,
    old: &Shared<Communicator>,
    sides: Vec<i64>,
    periods: Vec<i64>,
) -> Result<Made> {
    let is_periodic = periods.iter().map(|&period| period != 0).collect();
    super::attach(mpi, old, nodes(&sides)?, Topology::Cartesian(Grid { sides, is_periodic }))
}

pub fn sub(mpi: Mpi, old: &Shared<Communicator>, remains: Vec<i64>) -> Result<Made> {
    let grid = of(old)?;
    let (coordinates, axes) = (grid.coordinates(old.rank), 0..grid.sides.len());
    let (kept, dropped): (Vec<_>, Vec<_>) = axes.partition(|&axis| remains[axis] != 0);
    let colour =
        dropped.iter().fold(0, |colour, &axis| colour * grid.sides[axis] + coordinates[axis]);
    let (sides, is_periodic) =
        kept.iter().map(|&axis| (grid.sides[axis], grid.is_periodic[axis])).unzip();
    let topology = Topology::Cartesian(Grid { sides, is_periodic });
    founding::split(mpi, old, Some(colour), 0, Some(topology))
}

impl Grid {
    pub fn coordinates(&self, rank: usize) -> Vec<i64> {
        let (mut coordinates, mut rest) = (self.sides.clone(), rank as i64);
        for side in coordinates.iter_mut().rev() {
            (*side, rest) = (rest % *side, rest / *side);
        }
        coordinates
    }

    fn rank_at(&self, coordinates: &[i64]) -> Option<usize> {
        let mut axes = coordinates.iter().zip(&self.sides).zip(&self.is_periodic);
        axes.try_fold(0, |rank, ((&at, &side), &is_periodic)| {
            (is_periodic || (0..side).contains(&at))
                .then(|| rank * side as usize + at.rem_euclid(side) as usize)
        })
    }

    pub fn rank(&self, coordinates: &[i64]) -> Result<usize> {
        let outside = || error!(Argument, "{coordinates:?} is outside a grid of {:?}", self.sides);
        self.rank_at(coordinates).ok_or_else(outside)
    }

    fn moved(&self, rank: usize, axis: usize, by: i64) -> Option<usize> {
        let mut coordinates = self.coordinates(rank);
        coordinates[axis] += by;
        self.rank_at(&coordinates)
    }

    /// The source and the destination of a shift. `None` is beyond an edge.
    pub fn shift(&self, rank: usize, axis: i32, by: i64) -> Result<[Option<usize>; 2]> {
        ensure!((axis as usize) < self.sides.len(), Dimensions, "the grid has no dimension {axis}");
        Ok([-by, by].map(|by| self.moved(rank, axis as usize, by)))
    }

    pub(super) fn neighbours(&self, rank: usize) -> Vec<Option<usize>> {
        let axes = 0..self.sides.len();
        axes.flat_map(|axis| [-1, 1].map(|by| self.moved(rank, axis, by))).collect()
    }

    /// Checks that the program's arrays have room for every dimension.
    pub fn within(&self, room: i32) -> Result<&Self> {
        let axes = self.sides.len();
        ensure!(i64::from(room) >= axes as i64, Argument, "the grid has {axes} dimensions");
        Ok(self)
    }
}

/// Fills in the sides that are zero, as evenly as can be and the largest first.
pub fn balance(nodes: i64, mut sides: Vec<i64>) -> Result<Vec<i64>> {
    ensure!(nodes > 0, Argument, "a grid cannot have {nodes} nodes");
    let given =
        self::nodes(&sides.iter().copied().filter(|&side| side != 0).collect::<Vec<_>>())? as i64;
    let free = sides.iter().filter(|&&side| side == 0).count();
    let fills = given > 0 && nodes % given == 0 && (free > 0 || nodes == given);
    ensure!(fills, Dimensions, "{nodes} nodes do not fill a grid of {sides:?}");
    let rest = nodes / given;
    let small = (1..=rest.isqrt()).filter(|divisor| rest % divisor == 0);
    let mut divisors: Vec<i64> = small.flat_map(|divisor| [divisor, rest / divisor]).collect();
    divisors.sort_unstable();
    divisors.dedup();
    let mut best = None;
    // No `int` has more than 31 prime factors.
    search(rest, free.min(32), &divisors, &mut Vec::new(), &mut best);
    let mut found = best.unwrap_or_default().into_iter();
    sides.iter_mut().filter(|side| **side == 0).for_each(|side| *side = found.next().unwrap_or(1));
    Ok(sides)
}

/// Tries each way to go on from `chosen`, and keeps the one whose ends differ least.
fn search(
    rest: i64,
    free: usize,
    divisors: &[i64],
    chosen: &mut Vec<i64>,
    best: &mut Option<Vec<i64>>,
) {
    let spread =
        |sides: &[i64]| sides.first().zip(sides.last()).map_or(0, |(most, least)| most - least);
    if best.as_ref().is_some_and(|best| spread(chosen) >= spread(best)) {
        return;
    }
    if free == 0 {
        return *best = Some(chosen.clone());
    }
    for (place, &side) in divisors.iter().enumerate() {
        if rest % side == 0 && side.saturating_pow(free as u32) >= rest {
            chosen.push(side);
            search(rest / side, free - 1, &divisors[..=place], chosen, best);
            chosen.pop();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::balance;

    #[test]
    fn sides_are_as_even_as_can_be() {
        assert_eq!(balance(6, vec![0, 3, 0]).unwrap(), [2, 3, 1]);
        assert_eq!(balance(72, vec![0, 0]).unwrap(), [9, 8]);
        assert_eq!(balance(3696, vec![0, 0, 0]).unwrap(), [21, 16, 11]);
        assert_eq!(
            balance(2_095_133_040, vec![0; 40]).unwrap().iter().product::<i64>(),
            2_095_133_040
        );
        assert!(balance(7, vec![0, 3, 0]).is_err());
    }
}
