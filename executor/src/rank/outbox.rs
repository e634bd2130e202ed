//! Checks the fragments that a rank wrote to its outbox, and gathers them into runs.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use cmde_mailbox::Corrupt;
use cmde_protocol::channel::Delivered;
use cmde_protocol::control::Start;
use cmde_protocol::fragment::{Fragment, Gathering, Mark};
use cmde_protocol::job::Recovery;
use cmde_protocol::limits::RANKS;
use cmde_protocol::limits::RUN_BYTES;
use cmde_protocol::{Owner, Rank};

use super::actions::Actions;
use super::determinants::Determinants;
use super::kept::Kept;
use super::outgoing::{Outgoing, Queued, Way};
use super::traffic::Traffic;

/// The end of what a rank has sent to each peer, since the job began.
pub struct Sent {
    rank: Rank,
    ends: BTreeMap<Rank, Mark>,
    pub traffic: Traffic,
    /// Whether the runs on direct paths are only `kept`, and not logged.
    pub keeps_copies: bool,
    pub kept: Kept,
    /// The peers that runs have gone to by other ways than shared memory, until that is taken.
    pub far: BTreeSet<Rank>,
}

/// A run whose fragments are still in the outbox.
struct Open<'a> {
    fragments: Gathering<'a>,
    way: Way,
    needs: u64,
}

/// The open runs of one reading of the outbox, by destination.
#[derive(Default)]
pub struct Batch<'a>(BTreeMap<Rank, Open<'a>>);

/// Where a batch's runs go. Determinants go first, since a run may follow from them.
pub type Sink<'a> = (&'a mut Determinants, &'a mut Outgoing, &'a mut Actions);

impl Sent {
    pub fn new(Start { incarnation, spec, .. }: &Start, ends: &[(Rank, Mark)]) -> Self {
        let (rank, ends) = (incarnation.rank, ends.iter().copied().collect());
        let (traffic, kept, far) = Default::default();
        Self { rank, ends, traffic, keeps_copies: spec.recovery == Recovery::Job, kept, far }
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
        way: Way,
        needs: u64,
        sink: Sink<'_>,
    ) -> Result<(), Corrupt> {
        let mut rest = bytes;
        let fragment = Fragment::take(&mut rest).ok_or(Corrupt)?;
        let (envelope, to) = (fragment.header.envelope, Rank(fragment.header.envelope.destination));
        let is_to_a_peer = to != self.rank && to.0 < RANKS;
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
                    && (open.way, open.needs) == (way, needs) =>
            {
                open.fragments.push(fragment);
                Ok(())
            }
            _ => self.begin_run(batch, fragment, way, needs, sink),
        }
    }

    #[inline(never)]
    fn begin_run<'a>(
        &mut self,
        batch: &mut Batch<'a>,
        first: Fragment<'a>,
        way: Way,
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
        batch.0.insert(to, Open { fragments: Gathering::new(first), way, needs });
        Ok(())
    }

    pub fn finish(&mut self, batch: Batch<'_>, sink: Sink<'_>) {
        self.queue(batch.0, sink);
    }

    fn queue<'a>(&mut self, runs: impl IntoIterator<Item = (Rank, Open<'a>)>, sink: Sink<'_>) {
        let (determinants, outgoing, actions) = sink;
        determinants.flush(outgoing, actions);
        for (to, Open { fragments, way, needs }) in runs {
            let end = fragments.end();
            let start = self.ends.insert(to, end).unwrap_or_default();
            let copy = || Queued { run: fragments.finish(), way, needs };
            if !matches!(way, Way::Delivered(Delivered::Locally(_))) {
                self.far.insert(to);
            }
            if self.keeps_copies && matches!(way, Way::Delivered(Delivered::Path(_))) {
                self.kept.push(to, [start, end], copy, (outgoing, actions));
                continue;
            }
            self.kept.log(|peer| peer == to, outgoing, actions);
            let queued = copy();
            self.traffic.charge(to, &queued);
            outgoing.push(Owner::Rank(to), queued, actions);
        }
    }
}
