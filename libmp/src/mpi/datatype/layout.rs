//! Where a datatype's bytes lie. It is a tree as small as the calls that made it, in which any
//! stretch of a message is found without going through what comes before.

use std::ops::Range;
use std::rc::Rc;

use super::element::Element;
use crate::mpi::Result;

/// How deeply datatypes may be nested, since walking one takes stack.
const DEPTH: usize = 1000;
/// No size or displacement goes beyond this, so that sums of a few do not overflow.
const REACH: i128 = 1 << 60;

#[derive(Clone)]
pub struct Layout {
    shape: Shape,
    /// The bytes that it has in a message.
    pub size: usize,
    pub elements: usize,
    pub bounds: Range<i64>,
    /// The bounds of its data alone.
    pub true_bounds: Range<i64>,
    /// Whether each bound was set on purpose, and so prevails in whatever is made of this.
    is_marked: [bool; 2],
    alignment: i64,
    /// The predefined type that it consists of, if there is just one.
    pub unit: Option<Element>,
    /// Its bytes lie side by side, in their order.
    is_dense: bool,
    pub has_padding: bool,
    depth: usize,
}

#[derive(Clone)]
enum Shape {
    Basic,
    Repeated {
        stride: i64,
        block: Block,
    },
    /// Each block comes with where it starts in a message. No block is empty.
    Blocks(Rc<[(usize, Block)]>),
}

#[derive(Clone)]
pub struct Block {
    pub displacement: i64,
    pub count: usize,
    pub layout: Rc<Layout>,
}

impl Block {
    fn size(&self) -> usize {
        self.count * self.layout.size
    }
}

pub fn within_reach(value: i128) -> Result<i64> {
    ensure!(
        value.abs() <= REACH,
        Count,
        "a size or displacement comes to {value} bytes, and the limit is 2^60"
    );
    Ok(value as i64)
}

/// The parts of `range` in each stretch of `size` bytes, with the stretch's number.
#[inline]
fn cut(range: Range<usize>, size: usize) -> impl Iterator<Item = (i64, Range<usize>)> {
    (range.start / size..range.end.div_ceil(size)).map(move |index| {
        let start = index * size;
        (index as i64, range.start.saturating_sub(start)..size.min(range.end - start))
    })
}

impl Layout {
    pub fn empty() -> Self {
        Self {
            shape: Shape::Basic,
            size: 0,
            elements: 0,
            bounds: 0..0,
            true_bounds: 0..0,
            is_marked: [false; 2],
            alignment: 1,
            unit: None,
            is_dense: true,
            has_padding: false,
            depth: 0,
        }
    }

    /// `MPI_LB` or `MPI_UB`.
    pub fn marker(is_upper: bool) -> Self {
        Self { is_marked: [!is_upper, is_upper], ..Self::empty() }
    }

    /// The layout of one element. `size_of` says how large each element is in the wanted representation.
    pub fn of(element: Element, size_of: fn(Element) -> usize) -> Self {
        if let Element::Pair(&value, &index) = element {
            let blocks = [(0, value), (size_of(value).max(size_of(index)) as i64, index)].map(
                |(displacement, part)| Block {
                    displacement,
                    count: 1,
                    layout: Self::of(part, size_of).into(),
                },
            );
            let pair = Self::blocks(blocks).expect("a pair is small").aligned();
            return Self { unit: Some(element), ..pair };
        }
        let size = size_of(element);
        Self {
            size,
            elements: 1,
            bounds: 0..size as i64,
            true_bounds: 0..size as i64,
            alignment: size_of(element.scalar()) as i64,
            unit: Some(element),
            has_padding: element.has_padding(),
            ..Self::empty()
        }
    }

    pub fn repeated(times: usize, stride: i64, block: Block) -> Result<Self> {
        let mut once = Self::blocks([block.clone()])?;
        if times == 0 || (once.size == 0 && once.is_marked == [false; 2]) {
            return Ok(Self::empty());
        }
        once.is_dense &= times == 1 || stride == once.size as i64;
        once = once.spread(times, stride, 0)?;
        Ok(Self { shape: Shape::Repeated { stride, block }, ..once })
    }

    /// The figures, but not the shape, of `times` of these.
    fn spread(&self, times: usize, stride: i64, displacement: i64) -> Result<Self> {
        let last = i128::from(within_reach((times as i128 - 1) * i128::from(stride))?);
        let moved = |bounds: &Range<i64>| -> Result<Range<i64>> {
            let at =
                |bound: i64, by| within_reach(i128::from(bound) + i128::from(displacement) + by);
            Ok(at(bounds.start, last.min(0))?..at(bounds.end, last.max(0))?)
        };
        Ok(Self {
            size: within_reach(times as i128 * self.size as i128)? as usize,
            elements: times * self.elements,
            bounds: moved(&self.bounds)?,
            true_bounds: if self.size == 0 { 0..0 } else { moved(&self.true_bounds)? },
            ..self.clone()
        })
    }

    pub fn blocks(blocks: impl IntoIterator<Item = Block>) -> Result<Self> {
        let (mut all, mut kept) = (None::<Self>, Vec::new());
        for block in blocks {
            let of = &block.layout;
            if block.count == 0 || (of.size == 0 && of.is_marked == [false; 2]) {
                continue;
            }
            let mut next = of.spread(block.count, of.extent(), block.displacement)?;
            next.is_dense = of.is_contiguous(block.count);
            if of.size > 0 {
                kept.push((all.as_ref().map_or(0, |all| all.size), block));
            }
            all = Some(if let Some(all) = all { all.followed_by(next)? } else { next });
        }
        let all = all.unwrap_or_else(Self::empty);
        ensure!(all.depth < DEPTH, Datatype, "datatypes may be nested {DEPTH} deep at most");
        Ok(Self { shape: Shape::Blocks(kept.into()), depth: all.depth + 1, ..all })
    }

    fn followed_by(self, next: Self) -> Result<Self> {
        let marks = |side: usize| (self.is_marked[side], next.is_marked[side]);
        let bound = |side: usize, ours: i64, theirs: i64| match marks(side) {
            (true, false) => ours,
            (false, true) => theirs,
            _ if side == 0 => ours.min(theirs),
            _ => ours.max(theirs),
        };
        let bounds = bound(0, self.bounds.start, next.bounds.start)
            ..bound(1, self.bounds.end, next.bounds.end);
        let is_marked = [0, 1].map(|side| self.is_marked[side] || next.is_marked[side]);
        if self.size == 0 || next.size == 0 {
            return Ok(Self { bounds, is_marked, ..if self.size == 0 { next } else { self } });
        }
        let (ours, theirs) = (&self.true_bounds, &next.true_bounds);
        Ok(Self {
            shape: Shape::Basic,
            size: within_reach((self.size + next.size) as i128)? as usize,
            elements: self.elements + next.elements,
            bounds,
            true_bounds: ours.start.min(theirs.start)..ours.end.max(theirs.end),
            is_marked,
            alignment: self.alignment.max(next.alignment),
            unit: self.unit.filter(|_| self.unit == next.unit),
            is_dense: self.is_dense && next.is_dense && ours.end == theirs.start,
            has_padding: self.has_padding || next.has_padding,
            depth: self.depth.max(next.depth),
        })
    }

    /// Rounds the extent up, as a C compiler does for a struct.
    pub fn aligned(mut self) -> Self {
        if !self.is_marked[1] {
            self.bounds.end += (-self.extent()).rem_euclid(self.alignment);
        }
        self
    }

    pub fn resized(&self, lower: i64, extent: i64) -> Result<Self> {
        let bounds =
            within_reach(lower.into())?..within_reach(i128::from(lower) + i128::from(extent))?;
        Ok(Self { bounds, is_marked: [true; 2], ..self.clone() })
    }

    #[inline]
    pub fn extent(&self) -> i64 {
        self.bounds.end - self.bounds.start
    }

    /// Whether an array of these is one run of bytes.
    #[inline]
    pub fn is_contiguous(&self, count: usize) -> bool {
        self.is_dense && (count <= 1 || self.extent() == self.size as i64)
    }

    /// Where its last element begins, if none begins before the one before it. With `is_strict`, none may overlap
    /// that one either.
    pub fn last_start_if_ascending(&self, is_strict: bool) -> Option<i64> {
        // The last start among so many of these, whose first lies at `first`.
        let row = |count: usize, stride: i64, (first, last, end): (i64, i64, i64)| {
            let least = if is_strict { end } else { last };
            (count <= 1 || first + stride >= least).then(|| last + (count as i64 - 1) * stride)
        };
        let of_block = |Block { displacement, count, layout }: &Block| {
            let Range { start, end } = layout.true_bounds;
            let last = row(
                *count,
                layout.extent(),
                (start, layout.last_start_if_ascending(is_strict)?, end),
            )?;
            let end = end + (*count as i64 - 1) * layout.extent();
            Some((displacement + start, displacement + last, displacement + end))
        };
        match &self.shape {
            _ if self.size == 0 => Some(0),
            Shape::Basic => Some(self.true_bounds.start),
            Shape::Repeated { stride, block } => {
                row(self.size / block.size(), *stride, of_block(block)?)
            }
            Shape::Blocks(blocks) => {
                let follow = |(last, end): (i64, i64), (_, block): &(usize, Block)| {
                    let (first, next_last, next_end) = of_block(block)?;
                    (first >= if is_strict { end } else { last }).then_some((next_last, next_end))
                };
                blocks.iter().try_fold((i64::MIN, i64::MIN), follow).map(|(last, _)| last)
            }
        }
    }

    /// The memory that the data of an array of these reach over.
    pub fn span(&self, count: usize) -> Result<Range<i64>> {
        if count == 0 {
            return Ok(0..0);
        }
        Ok(self.spread(count, self.extent(), 0)?.true_bounds)
    }

    /// Gives the displacement and length of each run, in these bytes of an array's message.
    pub fn runs(&self, range: Range<usize>, mut visit: impl FnMut(i64, usize)) {
        self.walk::<false>(0, range, &mut |at, len, _| visit(at, len));
    }

    /// The start and length of each run from `base`, with those that touch made one.
    pub fn joined_runs(&self, base: i64, range: Range<usize>) -> Vec<[i64; 2]> {
        let mut runs: Vec<[i64; 2]> = Vec::new();
        self.runs(range, |at, len| match runs.last_mut() {
            Some([start, length]) if *start + *length == base + at => *length += len as i64,
            _ => runs.push([base + at, len as i64]),
        });
        runs
    }

    /// Gives the element of each run, its length, and how far into an element it begins.
    pub fn typed_runs(&self, range: Range<usize>, mut visit: impl FnMut(Element, usize, usize)) {
        self.walk::<true>(0, range, &mut |_, len, (layout, skipped)| {
            layout.unit.into_iter().for_each(|element| visit(element, len, skipped));
        });
    }

    fn walk<const TYPED: bool>(
        &self,
        base: i64,
        range: Range<usize>,
        visit: &mut impl FnMut(i64, usize, (&Self, usize)),
    ) {
        if range.is_empty() {
            return;
        }
        let is_one_run = match TYPED {
            true => self.unit.is_some_and(|unit| !matches!(unit, Element::Pair(..))),
            false => self.is_dense,
        };
        let start = |base: i64, range: &Range<usize>| {
            base.wrapping_add(self.true_bounds.start + range.start as i64)
        };
        if is_one_run && (TYPED || self.is_contiguous(2)) {
            return visit(start(base, &range), range.len(), (self, range.start));
        }
        for (index, range) in cut(range, self.size) {
            let base = base.wrapping_add(index.wrapping_mul(self.extent()));
            match &self.shape {
                Shape::Repeated { stride, block } if !is_one_run => {
                    for (index, range) in cut(range, block.size()) {
                        let base = base.wrapping_add(block.displacement + index * stride);
                        block.layout.walk::<TYPED>(base, range, visit);
                    }
                }
                Shape::Blocks(blocks) if !is_one_run => {
                    let first = blocks.partition_point(|(start, _)| *start <= range.start) - 1;
                    let blocks = blocks[first..].iter();
                    for (start, block) in blocks.take_while(|(start, _)| *start < range.end) {
                        let part =
                            range.start.saturating_sub(*start)..block.size().min(range.end - start);
                        let base = base.wrapping_add(block.displacement);
                        block.layout.walk::<TYPED>(base, part, visit);
                    }
                }
                _ => visit(start(base, &range), range.len(), (self, range.start)),
            }
        }
    }

    /// How many elements these first bytes of an array's message hold. `None` if they end within one.
    pub fn elements_in(&self, bytes: usize) -> Option<usize> {
        self.measure(bytes, |layout| layout.size, |layout| layout.elements)
    }

    /// How many bytes these first elements of an array's message take.
    pub fn bytes_of(&self, elements: usize) -> Option<usize> {
        self.measure(elements, |layout| layout.elements, |layout| layout.size)
    }

    fn measure(
        &self,
        amount: usize,
        given: fn(&Self) -> usize,
        wanted: fn(&Self) -> usize,
    ) -> Option<usize> {
        if amount == 0 {
            return Some(0);
        }
        let mut total = amount.checked_div(given(self))?.checked_mul(wanted(self))?;
        let mut rest = amount % given(self);
        match &self.shape {
            Shape::Basic => (rest == 0).then_some(total),
            Shape::Repeated { block, .. } => {
                total.checked_add(block.layout.measure(rest, given, wanted)?)
            }
            Shape::Blocks(blocks) => {
                for (_, block) in blocks.iter() {
                    let part = rest.min(block.count * given(&block.layout));
                    total = total.checked_add(block.layout.measure(part, given, wanted)?)?;
                    rest -= part;
                }
                Some(total)
            }
        }
    }

    /// Clears the padding in `packed`, which begins `offset` bytes into an array's message.
    pub fn clear_padding(&self, offset: usize, packed: &mut [u8]) {
        if self.has_padding {
            let mut done = 0;
            self.typed_runs(offset..offset + packed.len(), |element, len, skipped| {
                element.clear_padding(&mut packed[done..done + len], skipped);
                done += len;
            });
        }
    }
}
