//! Layouts, against type maps that are spelled out byte by byte.

use std::rc::Rc;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::arrays::{self, Distribution, Order};
use super::element::{Element, Precision};
use super::external32;
use super::layout::{Block, Layout};
use super::named::NAMED;
use crate::mpi::Class;

/// A layout, and the displacement of each byte of its message.
#[derive(Clone)]
struct Model(Rc<Layout>, Vec<i64>);

impl std::fmt::Debug for Model {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.1.fmt(formatter)
    }
}

impl Model {
    fn array(&self, displacement: i64, count: usize) -> Vec<i64> {
        let starts = (0..count as i64).map(|index| displacement + index * self.0.extent());
        starts.flat_map(|start| self.1.iter().map(move |at| start + at)).collect()
    }

    fn block(&self, displacement: i64, count: usize) -> Block {
        Block { displacement, count, layout: self.0.clone() }
    }
}

fn basic(element: Element) -> Rc<Layout> {
    Layout::of(element, Element::size).into()
}

fn models() -> impl Strategy<Value = Model> {
    let leaf = prop_oneof![Just(1), Just(2), Just(8)]
        .prop_map(|size| Model(basic(Element::Signed(size)), (0..size as i64).collect()));
    leaf.prop_recursive(3, 24, 3, |old| {
        prop_oneof![
            (old.clone(), 0..4usize, 0..3usize, -4..5i64).prop_map(
                |(old, times, count, stride)| {
                    let stride = stride * old.0.size as i64;
                    let bytes =
                        (0..times as i64).flat_map(|index| old.array(index * stride, count));
                    Model(
                        Layout::repeated(times, stride, old.block(0, count)).unwrap().into(),
                        bytes.collect(),
                    )
                }
            ),
            proptest::collection::vec((old.clone(), -2..6i64, 0..3usize), 0..4).prop_map(|parts| {
                let blocks = parts.iter().map(|(old, at, count)| old.block(2 * at, *count));
                let bytes = parts.iter().flat_map(|(old, at, count)| old.array(2 * at, *count));
                Model(Layout::blocks(blocks).unwrap().aligned().into(), bytes.collect())
            }),
            (old, -4..4i64, -8..17i64).prop_map(|(old, lower, extent)| Model(
                old.0.resized(lower, extent).unwrap().into(),
                old.1
            )),
        ]
    })
}

fn displacements(layout: &Layout, range: std::ops::Range<usize>) -> Vec<i64> {
    let mut found = Vec::new();
    layout.runs(range, |at, len| found.extend(at..at + len as i64));
    found
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 2000, ..ProptestConfig::default() })]

    #[test]
    fn any_stretch_of_a_message_lies_where_the_type_map_says(
        model in models(),
        ends in any::<[proptest::sample::Index; 2]>(),
    ) {
        let (layout, expected) = (&model.0, model.array(0, 3));
        let [one, other] = ends.map(|end| end.index(expected.len() + 1));
        let range = one.min(other)..one.max(other);
        prop_assert_eq!(displacements(layout, range.clone()), &expected[range]);
        let reach = expected.iter().min().zip(expected.iter().max());
        prop_assert_eq!(layout.span(3).unwrap(), reach.map_or(0..0, |(low, high)| *low..high + 1));
        for elements in 0..=2 * layout.elements {
            prop_assert_eq!(layout.elements_in(layout.bytes_of(elements).unwrap()), Some(elements));
        }
    }

    #[test]
    fn the_ranks_of_a_distributed_array_share_it_out_in_blocks(size in 1..30i64, block in 1..8i64, side in 1..5i64) {
        let (cyclic, order) = ([Some(Distribution::Cyclic(Some(block)))], Some(Order::C));
        for rank in 0..side {

            let layout = arrays::distributed((side, rank), [&[size], &[side]], &cyclic, order, &basic(Element::Byte)).unwrap();
            let expected: Vec<i64> = (0..size).filter(|index| index / block % side == rank).collect();
            prop_assert_eq!((displacements(&layout, 0..layout.size), layout.extent()), (expected, size));
        }
    }
}

#[test]
fn padding_never_travels_wherever_a_fragment_begins() {
    for &(name, element) in NAMED.iter().filter(|(.., element)| element.has_padding()) {
        let layout = basic(element);
        let mut whole = vec![1; 3 * layout.size];
        layout.clear_padding(0, &mut whole);
        assert_eq!(whole[..16], [1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 0, 0, 0, 0, 0, 0], "{name}");
        for cut in 0..whole.len() {
            let mut rest = vec![1; whole.len() - cut];
            layout.clear_padding(cut, &mut rest);
            assert_eq!(rest, whole[cut..], "{name} cut at {cut}");
        }
    }
}

#[test]
fn external32_has_the_standards_bytes() {
    let converts = |element, native: &[u8], external: &[u8]| {
        let layout = basic(element);
        assert_eq!(external32::encode(&layout, native).unwrap(), external);
        assert_eq!(external32::decode(&layout, external, native.len()).unwrap(), native);
    };
    converts(Element::Long, &(-2i64).to_le_bytes(), &[0xff, 0xff, 0xff, 0xfe]);
    converts(
        Element::Complex(Precision::Single),
        &[1, 2, 3, 4, 5, 6, 7, 8],
        &[4, 3, 2, 1, 8, 7, 6, 5],
    );
    let (extended, quadruple) = (0xbfff_c000u128 << 48, 0xbfff_8000u128 << 96);
    converts(Element::Real(Precision::Extended), &extended.to_le_bytes(), &quadruple.to_be_bytes());
    let too_large = external32::encode(&basic(Element::Long), &(1i64 << 40).to_le_bytes());
    assert_eq!(too_large.unwrap_err().code, Class::Conversion.into());
}
