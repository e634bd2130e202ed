//! What the channel has sent for a rank, until the rank's inbox has room for it.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;

use bytes::{Buf, Bytes};
use cmde_protocol::channel::{RequestBody, Source};
use cmde_protocol::limits::WINDOW_BYTES;
use cmde_protocol::piece::{self, Run};

use super::{RankMachine, Stage};

#[derive(Default)]
pub struct Incoming {
    /// Runs, and whether each used up the channel's credit.
    queue: VecDeque<(Bytes, bool)>,
    pub queued_bytes: usize,
    credit_owed: u64,
    /// The end of each unanswered fetch, by the piece that it needs next.
    fetches: BTreeMap<(Source, u64), u64>,
}

impl Incoming {
    fn expect(&mut self, source: Source, pieces: Range<u64>) {
        if !pieces.is_empty() {
            let end = self.fetches.entry((source, pieces.start)).or_default();
            *end = pieces.end.max(*end);
        }
    }

    /// A new link starts with full credit. Returns the fetches to make again.
    pub fn restart(&mut self) -> Vec<RequestBody> {
        self.credit_owed = 0;
        self.queue.iter_mut().for_each(|(_, charged)| *charged = false);
        self.fetches
            .iter()
            .map(|(&(source, start), &end)| RequestBody::Fetch(source, start..end))
            .collect()
    }
}

impl RankMachine {
    pub(super) fn fetch(&mut self, source: Source, pieces: Range<u64>) {
        self.incoming.expect(source, pieces.clone());
        self.request(RequestBody::Fetch(source, pieces));
    }

    pub(super) fn handle_delivery(&mut self, source: Source, fetched: bool, bytes: Bytes) {
        let len = bytes.len();
        let run = fetched.then(|| Run::parse(bytes.clone()).ok()).flatten();
        if let Some(run) = &run
            && let Some(end) = self.incoming.fetches.remove(&(source, run.start.next))
        {
            self.incoming.expect(source, run.end.next..end);
        }
        match source {
            Source::Rank(_) if matches!(self.stage, Stage::Running) => {
                self.incoming.queued_bytes += len;
                return self.incoming.queue.push_back((bytes, true));
            }
            Source::Observations => self.read_past(run),
            Source::Input => self.handle_input(run),
            _ => {}
        }
        self.give_credit(len);
    }

    /// Takes released pieces from a rank of the same executor, if there is room. Says whether it did.
    pub fn offer(&mut self, pieces: &Bytes) -> bool {
        let fits = matches!(self.stage, Stage::Running)
            && self.incoming.queued_bytes < 2 * WINDOW_BYTES as usize;
        if fits {
            self.incoming.queued_bytes += pieces.len();
            self.incoming.queue.push_back((pieces.clone(), false));
        }
        fits
    }

    /// Passes blocks of pieces to `deliver`, which returns how many bytes of them it took.
    pub fn deliver(&mut self, mut deliver: impl FnMut(&mut dyn Iterator<Item = &[u8]>) -> usize) {
        while let Some((run, charged)) = self.incoming.queue.front_mut() {
            let mut offset = 0;
            let taken = deliver(&mut piece::blocks(run).map(|(_, block)| {
                offset += block.len();
                block
            }));
            // Bytes that are no piece would block the queue for ever.
            let taken = if offset == 0 { run.len() } else { taken };
            run.advance(taken);
            let (charged, is_done) = (*charged, run.is_empty());
            self.incoming.queued_bytes -= taken;
            self.give_credit(if charged { taken } else { 0 });
            if !is_done {
                break;
            }
            self.incoming.queue.pop_front();
        }
    }

    fn give_credit(&mut self, bytes: usize) {
        self.incoming.credit_owed += bytes as u64;
        if self.incoming.credit_owed >= WINDOW_BYTES / 4 {
            let owed = std::mem::take(&mut self.incoming.credit_owed);
            self.request(RequestBody::Credit(owed));
        }
    }
}
