//! Checks the fragments that a rank wrote to its outbox, and gathers them into runs.

use std::collections::BTreeMap;

use bytes::Bytes;
use cmde_mailbox::Corrupt;
use cmde_protocol::fragment::{Fragment, Gathering, Mark};
use cmde_protocol::limits::RUN_BYTES;
use cmde_protocol::{IncarnationNumber, Owner, Rank};

use super::actions::Actions;
use super::determinants::Determinants;
use super::outgoing::{Outgoing, Queued};
use super::traffic::Traffic;

/// The end of what a rank has sent to each peer, since the job began.
pub struct Sent {
    rank: Rank,
    ranks: u32,
    ends: BTreeMap<Rank, Mark>,
    pub traffic: Traffic,
}

/// A run whose fragments are still in the outbox.
struct Open<'a> {
    fragments: Gathering<'a>,
    delivered: Option<IncarnationNumber>,
    needs: u64,
}

/// The open runs of one reading of the outbox, by destination.
#[derive(Default)]
pub struct Batch<'a>(BTreeMap<Rank, Open<'a>>);

/// Where a batch's runs go. Determinants go first, since a run may follow from them.
pub type Sink<'a> = (&'a mut Determinants, &'a mut Outgoing, &'a mut Actions);

impl Sent {
    pub fn new(rank: Rank, ranks: u32, ends: &[(Rank, Mark)]) -> Self {
        Self { rank, ranks, ends: ends.iter().copied().collect(), traffic: Traffic::default() }
    }

    pub fn ends(&self) -> impl Iterator<Item = (Rank, Mark)> {
        self.ends.iter().map(|(rank, mark)| (*rank, *mark))
    }

    /// Unlogged fragments follow all logged ones to their peer, and leave the hash as it is.
    pub fn add_unlogged(&mut self, counts: &[(Rank, u64)]) {
        for &(peer, count) in counts.iter().filter(|(peer, _)| *peer != self.rank) {
            let end = self.ends.entry(peer).or_default();
            end.next = end.next.max(count);
        }
    }

    #[inline(always)]
    pub fn gather<'a>(
        &mut self,
        batch: &mut Batch<'a>,
        bytes: &'a [u8],
        delivered: Option<IncarnationNumber>,
        needs: u64,
        sink: Sink<'_>,
    ) -> Result<(), Corrupt> {
        let mut rest = bytes;
        let fragment = Fragment::take(&mut rest).ok_or(Corrupt)?;
        let (envelope, to) = (fragment.header.envelope, Rank(fragment.header.envelope.destination));
        let is_to_a_peer = to != self.rank && to.0 < self.ranks;
        if !rest.is_empty() || envelope.source != self.rank.0 || !is_to_a_peer {
            return Err(Corrupt);
        }
        if !envelope.is_numbered() {
            let (_, outgoing, actions) = sink;
            outgoing.push_note(Owner::Rank(to), Bytes::copy_from_slice(bytes), needs, actions);
            return Ok(());
        }
        match batch.0.get_mut(&to) {
            Some(open)
                if open.fragments.end() == fragment.header.start()
                    && open.fragments.bytes() < RUN_BYTES
                    && (open.delivered, open.needs) == (delivered, needs) =>
            {
                open.fragments.push(fragment);
                Ok(())
            }
            _ => self.begin_run(batch, fragment, delivered, needs, sink),
        }
    }

    #[inline(never)]
    fn begin_run<'a>(
        &mut self,
        batch: &mut Batch<'a>,
        first: Fragment<'a>,
        delivered: Option<IncarnationNumber>,
        needs: u64,
        sink: Sink<'_>,
    ) -> Result<(), Corrupt> {
        let to = Rank(first.header.envelope.destination);
        if let Some(full) = batch.0.remove_entry(&to) {
            self.queue([full], sink);
        }
        if self.ends.get(&to).copied().unwrap_or_default() != first.header.start() {
            return Err(Corrupt);
        }
        batch.0.insert(to, Open { fragments: Gathering::new(first), delivered, needs });
        Ok(())
    }

    pub fn finish(&mut self, batch: Batch<'_>, sink: Sink<'_>) {
        self.queue(batch.0, sink);
    }

    fn queue<'a>(&mut self, runs: impl IntoIterator<Item = (Rank, Open<'a>)>, sink: Sink<'_>) {
        let (determinants, outgoing, actions) = sink;
        determinants.flush(outgoing, actions);
        for (to, Open { fragments, delivered, needs }) in runs {
            self.ends.insert(to, fragments.end());
            let queued = Queued { run: fragments.finish(), delivered, needs };
            self.traffic.charge(to, &queued);
            outgoing.push(Owner::Rank(to), queued, actions);
        }
    }
}
