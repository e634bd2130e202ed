//! A ring in real shared memory, on one thread. `tests/loom/` has the interleavings.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use crate::mapping::Mapping;
use crate::ring_buffer::{Corrupt, Reader, RingBuffer, Writer};

const DATA: usize = 4096;
const CAPACITY: usize = 1024;

fn memory() -> (Arc<Mapping>, impl Fn() -> RingBuffer) {
    let mapping = Arc::new(Mapping::create("test", DATA + CAPACITY).unwrap().0);
    (mapping.clone(), move || RingBuffer::new(mapping.clone(), 0, DATA, CAPACITY))
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn it_is_a_queue_even_if_each_step_is_a_new_process(steps in vec((vec(any::<u8>(), 0..490), 0..3usize), 0..99)) {
        let (_, ring) = memory();
        let mut model = VecDeque::new();
        for (bytes, take) in steps {
            let (first, second) = bytes.split_at(bytes.len() / 3);
            if Writer::new(ring()).push(7, 9, [first, second]) {
                model.push_back(bytes);
            } else {
                prop_assert!(!model.is_empty());
            }
            let taken: Vec<_> = Reader::new(ring())
                .read(|batch| batch.take(take).map(|record| record.bytes.to_vec()).collect())
                .unwrap();
            prop_assert_eq!(taken, model.drain(..take.min(model.len())).collect::<Vec<_>>());
        }
    }
}

#[test]
fn a_reader_that_keeps_up_leaves_most_pages_untouched_and_one_that_lags_gets_them() {
    const LARGE: usize = 256 << 10;
    let mapping = Arc::new(Mapping::create("test", DATA + LARGE).unwrap().0);
    let ring = || RingBuffer::new(mapping.clone(), 0, DATA, LARGE).spaced().preferring(8 << 10);
    let (mut writer, mut reader) = (Writer::new(ring()), Reader::new(ring()));
    let mut words =
        || reader.read(|batch| Vec::from_iter(batch.map(|record| record.word))).unwrap();
    for word in 0..10_000 {
        assert!(writer.push(1, word, [&[7; 100], &[]]));
        assert_eq!(words(), [word]);
    }
    let is_untouched = |at| mapping.view::<AtomicU64>(DATA + at).load(Ordering::Relaxed) == 0;
    assert!((12 << 10..LARGE).step_by(64).all(is_untouched));
    // The first burst may have met an early wrap, and then the second begins behind it.
    let bursts = [0; 2].map(|_| {
        let pushed = (0..).take_while(|&word| writer.push(1, word, [&[7; 100], &[]])).count();
        assert!(words().into_iter().eq(0..pushed as u64));
        pushed
    });
    assert!(bursts.contains(&(LARGE / 128)), "{bursts:?}");
}

#[test]
fn a_forged_length_or_cursor_is_refused() {
    for offset in [0, DATA] {
        let (mapping, ring) = memory();
        assert!(Writer::new(ring()).push(1, 2, [b"abc", b""]));
        mapping.view::<AtomicU64>(offset).store(1 << 20, Ordering::Relaxed);
        assert_eq!(Reader::new(ring()).read(|batch| batch.count()), Err(Corrupt));
    }
}
