//! The arguments that a datatype was made from. They give its layout, and are told again on request.

use std::rc::Rc;

use super::element::{Element, Precision};
use super::layout::{Block, Layout, within_reach};
use super::{Datatype, arrays};
use crate::mpi::datatype::arrays::{Distribution, Order};
use crate::mpi::error::count;
use crate::mpi::{Entry, Ids, Mpi, Numbers, Result, Shared};

/// Which function made a datatype.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Combiner {
    Named,
    Dup,
    Contiguous,
    Vector,
    Hvector,
    Indexed,
    Hindexed,
    IndexedBlock,
    HindexedBlock,
    Struct,
    Subarray,
    Darray,
    F90Real,
    F90Complex,
    F90Integer,
    Resized,
}

/// Which of the arrays of `MPI_Type_get_contents` an argument is told in.
#[derive(Clone, Copy, PartialEq)]
enum Slot {
    Integer,
    Address,
    LargeCount,
}

#[derive(Clone)]
pub struct Recipe {
    combiner: Combiner,
    /// Whether the recipe came through a `_c` function.
    is_large: bool,
    /// As the program gave them, in the order of the call.
    arguments: Vec<(Slot, Rc<[i64]>)>,
    /// What the arguments of an array's constructor mean. `None` for a number that means nothing.
    order: Option<Order>,
    distributions: Vec<Option<Distribution>>,
    types: Vec<Shared<Datatype>>,
    depth: usize,
}

/// Dropping a datatype takes stack for each that it was made from.
const DEPTH: usize = 1000;

impl Recipe {
    pub fn new(combiner: Combiner, is_large: bool) -> Self {
        let (arguments, order, distributions, types, depth) = Default::default();
        Self { combiner, is_large, arguments, order, distributions, types, depth }
    }

    pub fn arranged(self, order: Option<Order>, distributions: Vec<Option<Distribution>>) -> Self {
        Self { order, distributions, ..self }
    }

    fn with(mut self, slot: Slot, may_be_large: bool, values: impl Into<Rc<[i64]>>) -> Self {
        let slot = if self.is_large && may_be_large { Slot::LargeCount } else { slot };
        self.arguments.push((slot, values.into()));
        self
    }

    pub fn integers(self, values: impl Into<Rc<[i64]>>) -> Self {
        self.with(Slot::Integer, false, values)
    }

    pub fn counts(self, values: impl Into<Rc<[i64]>>) -> Self {
        self.with(Slot::Integer, true, values)
    }

    pub fn addresses(self, values: impl Into<Rc<[i64]>>) -> Self {
        self.with(Slot::Address, true, values)
    }

    pub fn of(mut self, types: impl Into<Vec<Shared<Datatype>>>) -> Result<Shared<Datatype>> {
        self.types = types.into();
        let depths = self.types.iter().filter_map(|old| Some(old.recipe.as_ref()?.depth));
        self.depth = 1 + depths.max().unwrap_or(0);
        ensure!(self.depth <= DEPTH, Datatype, "datatypes may be nested {DEPTH} deep at most");
        let olds: Vec<_> = self.types.iter().map(|old| old.layout.clone()).collect();
        let layout = self.layout(&olds)?.into();
        let is_committed = self.is_fortran_kind().into();
        Ok(Entry::new(Datatype { layout, recipe: Some(self), is_committed }))
    }

    pub fn is_fortran_kind(&self) -> bool {
        matches!(self.combiner, Combiner::F90Integer | Combiner::F90Real | Combiner::F90Complex)
    }

    fn layout(&self, olds: &[Rc<Layout>]) -> Result<Layout> {
        let arguments: Vec<&[i64]> = self.arguments.iter().map(|(_, values)| &values[..]).collect();
        let block = |displacement, length, old: &Rc<Layout>| -> Result<Block> {
            Ok(Block { displacement, count: count(length)?, layout: old.clone() })
        };
        // In extents of the old type, unless the constructor takes bytes.
        let scaled = |distance: i64| match self.combiner {
            Combiner::Vector | Combiner::Indexed | Combiner::IndexedBlock => {
                within_reach(i128::from(distance) * i128::from(olds[0].extent()))
            }
            _ => within_reach(distance.into()),
        };
        match (self.combiner, &arguments[..]) {
            (Combiner::Dup, &[]) => Ok((*olds[0]).clone()),
            (Combiner::Resized, &[&[lower, extent]]) => olds[0].resized(lower, extent),
            (Combiner::Contiguous, &[&[length]]) => Layout::blocks([block(0, length, &olds[0])?]),
            (Combiner::Vector | Combiner::Hvector, &[&[times, length], &[stride]]) => {
                let stride = if times > 1 && length > 0 { scaled(stride)? } else { 0 };
                Layout::repeated(count(times)?, stride, block(0, length, &olds[0])?)
            }
            (Combiner::Subarray, &[_, sizes, subsizes, starts, _]) => {
                arrays::subarray(sizes, subsizes, starts, self.order, &olds[0])
            }
            (Combiner::Darray, &[&[ranks, rank, _], sizes, _, _, grid, _]) => {
                let ways = &self.distributions;
                arrays::distributed((ranks, rank), [sizes, grid], ways, self.order, &olds[0])
            }
            (_, &[numbers]) if self.is_fortran_kind() => {
                Ok(Layout::of(self.fortran_element(numbers)?, Element::size))
            }
            // What is left are lists of blocks, which may share one length or one type. An empty one may lie anywhere.
            (_, &[_, lengths, displacements]) => {
                let parts =
                    displacements.iter().zip(lengths.iter().cycle()).zip(olds.iter().cycle());
                let blocks = parts.map(|((&at, &length), old)| {
                    block(if length == 0 { 0 } else { scaled(at)? }, length, old)
                });
                let layout = Layout::blocks(blocks.collect::<Result<Vec<_>>>()?)?;
                Ok(if self.combiner == Combiner::Struct { layout.aligned() } else { layout })
            }
            _ => fail!(Internal, "combiner {:?} has the wrong arguments", self.combiner),
        }
    }

    /// The narrowest of gfortran's kinds that has this many digits and this range of exponents.
    fn fortran_element(&self, numbers: &[i64]) -> Result<Element> {
        use Precision::*;
        let found = match *numbers {
            [range] => [(2, 1), (4, 2), (9, 4), (18, 8), (38, 16)]
                .into_iter()
                .find(|(most, _)| range <= *most)
                .map(|(_, size)| Element::Signed(size)),
            _ => [(6, 37, Single), (15, 307, Double), (18, 4931, Extended), (33, 4931, Quadruple)]
                .into_iter()
                .find(|(digits, range, _)| numbers[0] <= *digits && numbers[1] <= *range)
                .map(|(.., precision)| match self.combiner {
                    Combiner::F90Real => Element::Real(precision),
                    _ => Element::Complex(precision),
                }),
        };
        found.ok_or_else(|| error!(Argument, "Fortran has no kind as wide as {numbers:?}"))
    }

    fn told_in(&self, slot: Slot) -> Vec<i64> {
        let arguments = self.arguments.iter().filter(|argument| argument.0 == slot);
        arguments.flat_map(|(_, values)| values.iter().copied()).collect()
    }
}

/// The layout that `datatype` has if each predefined type in it has the one that `leaf` gives.
pub fn rebuilt(
    datatype: &Shared<Datatype>,
    leaf: &dyn Fn(&Shared<Datatype>, Element) -> Result<Layout>,
) -> Result<Rc<Layout>> {
    let recipe = datatype.recipe.as_ref().filter(|recipe| !recipe.is_fortran_kind());
    Ok(match (recipe, datatype.layout.unit) {
        (None, None) => datatype.layout.clone(),
        (None, Some(element)) => leaf(datatype, element)?.into(),
        (Some(recipe), _) => {
            let olds = recipe.types.iter().map(|old| rebuilt(old, leaf));
            recipe.layout(&olds.collect::<Result<Vec<_>>>()?)?.into()
        }
    })
}

/// MPI 3.1 has no way to tell of a count beyond `int`, so such a type is told as the struct that a
/// program for MPI 3.1 would have made.
pub fn contiguous(is_large: bool, length: i64, old: Shared<Datatype>) -> Result<Shared<Datatype>> {
    let most = i64::from(i32::MAX);
    if length <= most || length / most > most {
        return Recipe::new(Combiner::Contiguous, is_large).counts([length]).of([old]);
    }
    let (times, rest) = (length / most, length % most);
    let vector = Recipe::new(Combiner::Vector, false).counts([times, most]).counts([most]);
    let bulk = vector.of([old.clone()])?;
    let bulk_bytes = within_reach(i128::from(times * most) * i128::from(old.layout.extent()))?;
    let parts = Recipe::new(Combiner::Struct, false).counts([2]).counts([1, 1]);
    parts.addresses([0, bulk_bytes]).of([bulk, contiguous(false, rest, old)?])
}

pub fn fortran_kind(mpi: Mpi, combiner: Combiner, numbers: &[i32]) -> Result<Shared<Datatype>> {
    let numbers: Vec<i64> = numbers.iter().map(|&number| number.into()).collect();
    let mut kinds = mpi.fortran_kinds.borrow_mut();
    let is_it =
        |recipe: &Recipe| recipe.combiner == combiner && recipe.told_in(Slot::Integer) == numbers;
    if let Some(known) = kinds.iter().find(|kind| kind.recipe.as_ref().is_some_and(is_it)) {
        return Ok(known.clone());
    }
    let made = Recipe::new(combiner, false).integers(numbers).of([])?;
    kinds.push(made.clone());
    Ok(made)
}

const SLOTS: [Slot; 3] = [Slot::Integer, Slot::Address, Slot::LargeCount];

/// `is_large` says whether the caller can be told of large counts.
fn recipe_for(datatype: &Datatype, is_large: bool) -> Result<Option<&Recipe>> {
    let recipe = datatype.recipe.as_ref();
    ensure!(
        is_large || recipe.is_none_or(|recipe| !recipe.is_large),
        Datatype,
        "the datatype was made with large counts: ask with the function that ends in _c"
    );
    Ok(recipe)
}

/// How many integers, addresses, large counts and datatypes there are, and the combiner.
pub fn envelope(
    datatype: &Datatype,
    is_large: bool,
) -> Result<(usize, usize, usize, usize, Combiner)> {
    let Some(recipe) = recipe_for(datatype, is_large)? else {
        return Ok((0, 0, 0, 0, Combiner::Named));
    };
    let [integers, addresses, counts] = SLOTS.map(|slot| recipe.told_in(slot).len());
    Ok((integers, addresses, counts, recipe.types.len(), recipe.combiner))
}

/// Each array comes with how much it has room for.
pub fn contents(
    mpi: Mpi,
    datatype: &Datatype,
    numbers: &[(Numbers, i64)],
    (types, room): (impl Ids<Datatype>, i64),
) -> Result {
    let Some(recipe) = recipe_for(datatype, numbers.len() == SLOTS.len())? else {
        fail!(Datatype, "a named datatype has no contents")
    };
    let too_small = "an array is too small: MPI_Type_get_envelope tells the sizes";
    ensure!(recipe.types.len() as i64 <= room, Argument, "{too_small}");
    for (&(array, room), slot) in numbers.iter().zip(SLOTS) {
        let values = recipe.told_in(slot);
        ensure!(values.len() as i64 <= room, Argument, "{too_small}");
        array.write(values)?;
    }
    let mut olds = recipe.types.iter().enumerate();
    olds.try_for_each(|(place, old)| types.set_id(place, mpi.datatypes.share(old)?))
}
