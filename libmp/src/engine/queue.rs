//! A queue of receives or of messages, in which the earliest that fits is found quickly.

use std::collections::{BTreeMap, VecDeque};

use super::Pattern;

/// Up to this many are searched one by one, which is quicker than keeping an index.
const SEARCHED: usize = 16;

/// With `MESSAGES`, entries have no wildcards and searches may. Without, it is the other way round.
/// Each entry has an *order*, which no other has, and which grows from one to the next.
#[derive(Clone)]
pub(super) struct Queue<T, const MESSAGES: bool> {
    older: BTreeMap<(Pattern, u64), T>,
    newer: VecDeque<(Pattern, u64, T)>,
}

/// The patterns that take a message, if `WANTED`, or else the one given.
fn widened<const WANTED: bool>(exact: Pattern) -> impl Iterator<Item = Pattern> {
    let no_tag = Pattern { tag: None, ..exact };
    let all =
        [exact, no_tag, Pattern { source: None, ..exact }, Pattern { source: None, ..no_tag }];
    all.into_iter().take(if WANTED { 4 } else { 1 })
}

impl<T: Copy, const MESSAGES: bool> Queue<T, MESSAGES> {
    pub fn new() -> Self {
        Self { older: BTreeMap::new(), newer: VecDeque::new() }
    }

    #[inline]
    pub fn push(&mut self, pattern: Pattern, order: u64, item: T) {
        self.newer.push_back((pattern, order, item));
        if self.newer.len() > SEARCHED
            && let Some((pattern, order, item)) = self.newer.pop_front()
        {
            self.older.extend(widened::<MESSAGES>(pattern).map(|key| ((key, order), item)));
        }
    }

    #[inline]
    pub fn remove(&mut self, pattern: Pattern, order: u64) {
        match self.newer.iter().position(|entry| entry.1 == order) {
            Some(place) => drop(self.newer.remove(place)),
            None => {
                widened::<MESSAGES>(pattern).for_each(|key| _ = self.older.remove(&(key, order)))
            }
        }
    }

    #[inline]
    pub fn first(&self, sought: Pattern) -> Option<T> {
        let fits =
            |entry: &Pattern| if MESSAGES { sought.takes(entry) } else { entry.takes(&sought) };
        let among_newer = || self.newer.iter().find(|entry| fits(&entry.0)).map(|entry| entry.2);
        if self.older.is_empty() {
            return among_newer();
        }
        let keys = widened::<true>(sought).take(if MESSAGES { 1 } else { 4 });
        let firsts = keys.filter_map(|key| self.older.range((key, 0)..=(key, u64::MAX)).next());
        firsts.min_by_key(|((_, order), _)| order).map(|(_, item)| *item).or_else(among_newer)
    }
}

impl<T: Copy> Queue<T, false> {
    /// In no particular order.
    pub fn items(&self) -> impl Iterator<Item = T> {
        self.newer.iter().map(|entry| entry.2).chain(self.older.values().copied())
    }
}

#[cfg(test)]
mod tests {
    use cmde_protocol::Rank;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn agrees_with_a_list<const MESSAGES: bool>(calls: &[(bool, u64, u32, i32, bool, bool)]) {
        let (mut queue, mut list) = (Queue::<u64, MESSAGES>::new(), Vec::new());
        for (order, &(pushes, context, source, tag, any_source, any_tag)) in (0..).zip(calls) {
            let is_exact = pushes == MESSAGES;
            let pattern = Pattern {
                context,
                source: (is_exact || !any_source).then_some(Rank(source)),
                tag: (is_exact || !any_tag).then_some(tag),
            };
            if pushes {
                queue.push(pattern, order, order);
                list.push((pattern, order));
                continue;
            }
            let place = list.iter().position(|(entry, _)| match MESSAGES {
                true => pattern.takes(entry),
                false => entry.takes(&pattern),
            });
            let expected = place.map(|place| list.remove(place));
            assert_eq!(queue.first(pattern), expected.map(|(_, order)| order));
            expected.inspect(|&(entry, order)| queue.remove(entry, order));
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 64, ..ProptestConfig::default() })]

        #[test]
        fn the_earliest_that_fits_is_found(calls in proptest::collection::vec(
            (proptest::bool::weighted(0.65), 0..2u64, 0..3u32, 0..3i32, any::<bool>(), any::<bool>()),
            0..400,
        )) {
            agrees_with_a_list::<true>(&calls);
            agrees_with_a_list::<false>(&calls);
        }
    }
}
