//! In a job that keeps no log, the copies of what a rank has put on direct paths. A copy is dropped when
//! its receiver acknowledges it, and goes to the channel only if that does not happen in time.

use std::collections::{BTreeMap, VecDeque};

use cmde_protocol::fragment::Mark;
use cmde_protocol::limits::MIB;
use cmde_protocol::path::HAS_PARKED;
use cmde_protocol::{Owner, Rank};

use super::actions::Actions;
use super::outgoing::{Outgoing, Queued};

/// More than the sockets of a path hold.
const KEPT_BYTES: usize = 12 * MIB;
/// A receiver that is in MPI acknowledges twice in this time.
const PATIENCE_MS: u64 = 600;

#[derive(Default)]
struct Stream {
    acknowledged: u64,
    /// The receiver will fetch a parked payload.
    is_wanted: bool,
    /// The stretch that has been dropped, of which the channel has yet to hear.
    dropped: Option<[Mark; 2]>,
    runs: VecDeque<Queued>,
    /// Since when runs have been kept, and none acknowledged.
    waiting_since_ms: Option<u64>,
}

#[derive(Default)]
pub struct Kept {
    streams: BTreeMap<Rank, Stream>,
    bytes: usize,
}

impl Stream {
    fn drop_through(&mut self, [start, end]: [Mark; 2]) {
        self.dropped = Some([self.dropped.map_or(start, |[first, _]| first), end]);
        self.waiting_since_ms = None;
    }
}

impl Kept {
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn note_acknowledged(&mut self, peer: Rank, acknowledgement: u64) {
        let stream = self.streams.entry(peer).or_default();
        stream.acknowledged = (acknowledgement & !HAS_PARKED).max(stream.acknowledged);
        stream.is_wanted = acknowledgement & HAS_PARKED != 0;
        while let Some(Queued { run, .. }) = stream.runs.front()
            && run.end.next <= stream.acknowledged
        {
            self.bytes -= run.bytes.len();
            stream.drop_through([run.start, run.end]);
            stream.runs.pop_front();
        }
    }

    /// Takes the fragments between two marks. `copy` is called unless they have been acknowledged.
    pub fn push(
        &mut self,
        peer: Rank,
        marks: [Mark; 2],
        copy: impl FnOnce() -> Queued,
        (outgoing, actions): (&mut Outgoing, &mut Actions),
    ) {
        let stream = self.streams.entry(peer).or_default();
        if marks[1].next <= stream.acknowledged {
            return stream.drop_through(marks);
        }
        let queued = copy();
        self.bytes += queued.run.bytes.len();
        stream.runs.push_back(queued);
        if self.bytes > KEPT_BYTES {
            self.log(|other| other == peer, outgoing, actions);
        }
    }

    /// Brings the channels of these peers up to date.
    pub fn log(
        &mut self,
        of: impl Fn(Rank) -> bool,
        outgoing: &mut Outgoing,
        actions: &mut Actions,
    ) {
        for (&peer, stream) in self.streams.iter_mut().filter(|(peer, _)| of(**peer)) {
            let Stream { dropped, runs, .. } = std::mem::take(stream);
            self.bytes -= runs.iter().map(|queued| queued.run.bytes.len()).sum::<usize>();
            for queued in dropped.map(Queued::skipping).into_iter().chain(runs) {
                outgoing.push(Owner::Rank(peer), queued, actions);
            }
        }
    }

    pub fn handle_tick(&mut self, now_ms: u64, outgoing: &mut Outgoing, actions: &mut Actions) {
        let mut late = Vec::new();
        for (peer, stream) in self.streams.iter_mut().filter(|(_, stream)| !stream.runs.is_empty())
        {
            let since_ms = *stream.waiting_since_ms.get_or_insert(now_ms);
            late.extend((stream.is_wanted || now_ms >= since_ms + PATIENCE_MS).then_some(*peer));
        }
        self.log(|peer| late.contains(&peer), outgoing, actions);
    }
}
