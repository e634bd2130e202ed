//! What the channel has sent for a rank, until the rank's inbox has room for it.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;

use bytes::{Buf, Bytes};
use cmde_protocol::channel::{RequestBody, Source};
use cmde_protocol::fragment::{self, Run};
use cmde_protocol::limits::WINDOW_BYTES;

use super::actions::Actions;

#[derive(Default)]
pub struct Incoming {
    /// Runs, and whether each used up the channel's credit.
    queue: VecDeque<(Bytes, bool)>,
    queued_bytes: usize,
    queued_fragments: u64,
    credit_owed: u64,
    /// The end of each unanswered fetch, by the fragment that it needs next.
    fetches: BTreeMap<(Source, u64), u64>,
}

fn count_fragments(blocks: &[u8]) -> u64 {
    fragment::blocks(blocks)
        .map(|(header, _)| fragment::end_of(&header).next.wrapping_sub(header.seq))
        .sum()
}

impl Incoming {
    pub fn fragments(&self) -> u64 {
        self.queued_fragments
    }
    pub fn bytes(&self) -> usize {
        self.queued_bytes
    }

    pub fn check_invariants(&self) {
        assert_eq!(self.queue.iter().map(|(run, _)| run.len()).sum::<usize>(), self.queued_bytes);
        let fragments = self.queue.iter().map(|(run, _)| count_fragments(run));
        assert_eq!(fragments.sum::<u64>(), self.queued_fragments);
        assert!(self.credit_owed < WINDOW_BYTES / 4, "credit is held back");
    }

    fn expect(&mut self, source: Source, fragments: Range<u64>) {
        if !fragments.is_empty() {
            let end = self.fetches.entry((source, fragments.start)).or_default();
            *end = fragments.end.max(*end);
        }
    }

    /// A new link starts with full credit. Returns the fetches to make again.
    pub fn restart(&mut self) -> Vec<RequestBody> {
        self.credit_owed = 0;
        self.queue.iter_mut().for_each(|(_, charged)| *charged = false);
        let fetches = self.fetches.iter();
        fetches.map(|(&(source, start), &end)| RequestBody::Fetch(source, start..end)).collect()
    }

    pub fn fetch(&mut self, source: Source, fragments: Range<u64>, actions: &mut Actions) {
        self.expect(source, fragments.clone());
        actions.request(RequestBody::Fetch(source, fragments));
    }

    /// Notes how far a fetch has been answered.
    pub fn handle_fetched(&mut self, source: Source, run: &Run) {
        if let Some(end) = self.fetches.remove(&(source, run.start.next)) {
            self.expect(source, run.end.next..end);
        }
    }

    pub fn push(&mut self, fragments: Bytes, is_charged: bool) {
        self.queued_bytes += fragments.len();
        self.queued_fragments += count_fragments(&fragments);
        self.queue.push_back((fragments, is_charged));
    }

    /// Takes released fragments from a rank of the same executor, if there is room. Says whether it did.
    pub fn offer(&mut self, fragments: &Bytes) -> bool {
        let fits = self.queued_bytes < 2 * WINDOW_BYTES as usize;
        fits.then(|| self.push(fragments.clone(), false)).is_some()
    }

    /// Passes blocks of fragments to `deliver`, which returns how many bytes of them it took.
    pub fn deliver(
        &mut self,
        mut deliver: impl FnMut(&mut dyn Iterator<Item = &[u8]>) -> usize,
        actions: &mut Actions,
    ) {
        while let Some((run, charged)) = self.queue.front_mut() {
            let mut offset = 0;
            let taken = deliver(&mut fragment::blocks(run).map(|(_, block)| {
                offset += block.len();
                block
            }));
            // Bytes that are no fragment would block the queue for ever.
            let taken = if offset == 0 { run.len() } else { taken };
            self.queued_fragments -= count_fragments(&run[..taken]);
            run.advance(taken);
            let (charged, is_done) = (*charged, run.is_empty());
            self.queued_bytes -= taken;
            self.give_credit(if charged { taken } else { 0 }, actions);
            if !is_done {
                break;
            }
            self.queue.pop_front();
        }
    }

    pub fn give_credit(&mut self, bytes: usize, actions: &mut Actions) {
        self.credit_owed += bytes as u64;
        if self.credit_owed >= WINDOW_BYTES / 4 {
            let owed = std::mem::take(&mut self.credit_owed);
            actions.request(RequestBody::Credit(owed));
        }
    }
}
