//! The lock of one rank's window.
//!
//! It is given in the order of asking, so that readers who poll cannot starve a writer. But a reader that is held up
//! by a waiting writer alone may be what the lock's holder waits for. So after a while, readers *pass*.

use std::collections::VecDeque;

use cmde_protocol::Rank;

/// So many readers pass at once after one has had to wait, in case the program goes on in that way.
const PASSES: u32 = 100;

#[derive(Default)]
pub struct Lock {
    holders: usize,
    is_exclusive: bool,
    /// Each with whether it wants the lock for itself.
    waiting: VecDeque<(Rank, bool)>,
    passes_left: u32,
    has_timer: bool,
}

impl Lock {
    pub fn ask(&mut self, rank: Rank, is_exclusive: bool) {
        self.waiting.push_back((rank, is_exclusive));
    }

    /// The lock of `MPI_Win_lock_all` is often held for a whole run, and those who wait could keep the rest out.
    pub fn ask_with_all(&mut self, rank: Rank) {
        self.waiting.push_front((rank, false));
    }

    pub fn release(&mut self) {
        self.holders -= 1;
    }

    /// The place of the first reader that only a waiting writer holds up.
    fn held_up(&self) -> Option<usize> {
        self.waiting
            .iter()
            .position(|(_, is_exclusive)| !is_exclusive)
            .filter(|_| self.holders > 0 && !self.is_exclusive)
    }

    pub fn admit_next(&mut self) -> Option<Rank> {
        let place = match self.held_up() {
            _ if self.holders == 0 => 0,
            Some(0) => 0,
            passing => passing.zip(self.passes_left.checked_sub(1)).map(|(place, left)| {
                self.passes_left = left;
                place
            })?,
        };
        let (rank, is_exclusive) = self.waiting.remove(place)?;
        (self.holders, self.is_exclusive) = (self.holders + 1, is_exclusive);
        Some(rank)
    }

    /// Whether a timer is to be started, at whose end [`Self::handle_timer`] must be called.
    pub fn wants_timer(&mut self) -> bool {
        self.held_up().is_some() && !std::mem::replace(&mut self.has_timer, true)
    }

    pub fn handle_timer(&mut self) {
        self.has_timer = false;
        if self.held_up().is_some() {
            self.passes_left = PASSES + self.waiting.len() as u32;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn admitted(lock: &mut Lock) -> Vec<u32> {
        std::iter::from_fn(|| lock.admit_next()).map(|rank| rank.0).collect()
    }

    #[test]
    fn a_reader_passes_a_waiting_writer_only_after_the_timer_and_not_for_ever() {
        let mut lock = Lock::default();
        [false, true, false]
            .into_iter()
            .zip(0..)
            .for_each(|(writes, rank)| lock.ask(Rank(rank), writes));
        assert_eq!(admitted(&mut lock), [0]);
        assert!(lock.wants_timer() && !lock.wants_timer());
        lock.handle_timer();
        assert_eq!(admitted(&mut lock), [2]);
        // Two readers that poll, of which one always holds the lock.
        let poll = |_: &u32| {
            lock.release();
            lock.ask(Rank(2), false);
            admitted(&mut lock).contains(&1)
        };
        assert!((0..2 * PASSES).find(poll).is_some(), "the writer starves");
    }
}
