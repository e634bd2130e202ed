//! The fuzz target's checks on seeded input that is nearly right, which is where decoders go wrong.

use cmde_executor::Manifest;
use cmde_fuzz::Step;
use cmde_protocol::channel::{Cut, Entry, ImageRecord, RequestBody, Source};
use cmde_protocol::fragment::Mark;
use cmde_protocol::{ImageId, IncarnationNumber, Rank, codec};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

/// Small numbers are the tags and lengths that let a decoder go on.
fn plausible_bytes() -> impl Strategy<Value = Vec<u8>> {
    vec(prop_oneof![40 => Just(0u8), 6 => 1..4u8, 1 => any::<u8>()], 0..400)
}

fn step() -> impl Strategy<Value = Step> {
    let number = || prop_oneof![9 => 0..12u64, 1 => Just(u64::MAX)];
    (0..10u8, 0..3u8, 0..2u8, number(), number()).prop_map(
        |(kind, incarnation, sender, first, second)| {
            let (rank, source) = (Rank(sender.into()), Source::Rank(Rank(sender.into())));
            let id = ImageId {
                incarnation: IncarnationNumber(incarnation.into()),
                number: second as u32,
            };
            let ends = vec![(rank, Mark { next: first, hash: 0 })];
            let cut = Cut {
                consumed: ends.clone(),
                parked: vec![(rank, second..first)],
                ..Cut::default()
            };
            let image = Box::new(ImageRecord { id, manifest: Vec::new(), bytes: second, cut });
            let body = match kind {
                0 => RequestBody::Log(Entry::Image(image)),
                1 if second % 4 == 0 => RequestBody::Log(Entry::Resume { ends, image }),
                1 => RequestBody::Log(Entry::Saved),
                2 => RequestBody::Log(Entry::Trim(vec![(source, first)])),
                3 if second % 2 == 0 => RequestBody::Fetch(source, first..second),
                3 => RequestBody::Read(rank, first..second),
                4 if second % 2 == 0 => RequestBody::Subscribe(vec![(source, first)]),
                4 => RequestBody::Log(Entry::Fence(Default::default())),
                _ => RequestBody::Log(Entry::Append { source, delivered: None }),
            };
            (incarnation, body, Err((sender, first as u8, second as u8)))
        },
    )
}

fn flip(mut bytes: Vec<u8>, at: usize, bit: u8) -> Vec<u8> {
    let at = at % bytes.len();
    bytes[at] ^= 1 << bit;
    bytes
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 2_000, max_global_rejects: 100_000, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn a_frame_reads_back_the_same_and_not_with_a_bit_flipped(bytes in plausible_bytes(), at: usize, bit in 0..8u8) {
        let sent = cmde_fuzz::frame(&bytes);
        prop_assume!(sent.is_some());
        prop_assert!(cmde_fuzz::read_frame(&flip(sent.unwrap(), at, bit)).is_err());
    }

    #[test]
    fn an_image_opens_the_same_and_not_with_a_bit_flipped(bytes in plausible_bytes(), at: usize, bit in 0..8u8) {
        // A path begins with the tag of its platform.
        let stored = cmde_fuzz::image(&[&[0, 1, b'/', 0, 1, b'/'], &bytes[..]].concat());
        prop_assume!(stored.is_some());
        prop_assert!(Manifest::open(&flip(stored.unwrap(), at, bit)).is_err());
    }

    #[test]
    fn any_entries_leave_all_copies_of_a_log_alike(steps in vec(step(), 0..60), at: usize, bit in 0..8u8) {
        let mut bytes = Vec::new();
        steps.iter().for_each(|step| codec::encode_into(step, &mut bytes));
        prop_assert_eq!(cmde_fuzz::log(&bytes), cmde_fuzz::apply(steps));
        bytes.push(0);
        cmde_fuzz::log(&flip(bytes, at, bit));
    }
}
