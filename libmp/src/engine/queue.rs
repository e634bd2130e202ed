//! A queue of receives or of messages, in which the earliest that fits is found quickly.

use std::cell::RefCell;
use std::collections::{BTreeMap, VecDeque};

use super::Pattern;

/// Up to this many are searched one by one. Only a search that goes further makes an index, so
/// what is taken in order needs none.
const SEARCHED: usize = 16;

/// With `MESSAGES`, entries have no wildcards and searches may. Without, it is the other way round.
/// Each entry has an *order*, which no other has, and which grows from one to the next.
#[derive(Clone)]
pub(super) struct Queue<T, const MESSAGES: bool> {
    older: RefCell<BTreeMap<(Pattern, u64), T>>,
    newer: RefCell<VecDeque<(Pattern, u64, T)>>,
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
        Self { older: RefCell::default(), newer: RefCell::default() }
    }

    #[inline(always)]
    pub fn push(&mut self, pattern: Pattern, order: u64, item: T) {
        self.newer.get_mut().push_back((pattern, order, item));
    }

    #[inline(always)]
    pub fn remove(&mut self, pattern: Pattern, order: u64) {
        let newer = self.newer.get_mut();
        if newer.front().is_some_and(|entry| entry.1 == order) {
            newer.pop_front();
            return;
        }
        match newer.binary_search_by_key(&order, |entry| entry.1) {
            Ok(place) => drop(newer.remove(place)),
            Err(_) => widened::<MESSAGES>(pattern)
                .for_each(|key| _ = self.older.get_mut().remove(&(key, order))),
        }
    }

    #[inline(always)]
    pub fn first(&self, sought: Pattern) -> Option<T> {
        if !self.older.borrow().is_empty()
            && let Some(item) = self.first_of_older(sought)
        {
            return Some(item);
        }
        let fits =
            |entry: &Pattern| if MESSAGES { sought.takes(entry) } else { entry.takes(&sought) };
        let mut newer = self.newer.borrow_mut();
        let found = newer.iter().take(SEARCHED).find(|entry| fits(&entry.0)).map(|entry| entry.2);
        if found.is_some() || newer.len() <= SEARCHED {
            return found;
        }
        self.index(&mut newer);
        self.first_of_older(sought)
    }

    #[cold]
    fn index(&self, newer: &mut VecDeque<(Pattern, u64, T)>) {
        let mut older = self.older.borrow_mut();
        for (pattern, order, item) in newer.drain(..) {
            older.extend(widened::<MESSAGES>(pattern).map(|key| ((key, order), item)));
        }
    }

    #[inline(never)]
    fn first_of_older(&self, sought: Pattern) -> Option<T> {
        let older = self.older.borrow();
        let keys = widened::<true>(sought).take(if MESSAGES { 1 } else { 4 });
        let firsts = keys.filter_map(|key| older.range((key, 0)..=(key, u64::MAX)).next());
        firsts.min_by_key(|((_, order), _)| order).map(|(_, item)| *item)
    }
}

impl<T: Copy> Queue<T, false> {
    /// In no particular order.
    pub fn any(&self, is_so: impl FnMut(T) -> bool) -> bool {
        let (newer, older) = (self.newer.borrow(), self.older.borrow());
        newer.iter().map(|entry| entry.2).chain(older.values().copied()).any(is_so)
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
