//! The fragments whose payloads a rank has left in its channel. It still holds their envelopes, so with too
//! many it is *crowded*, and its channel has senders wait for their receives.

use std::collections::BTreeMap;
use std::ops::Range;

use cmde_protocol::Rank;
use cmde_protocol::channel::{Cut, RequestBody};
use cmde_protocol::limits::ENVELOPE_BYTES;
use rangemap::RangeSet;

use super::actions::Actions;

#[derive(Default)]
pub struct Parked {
    by_sender: BTreeMap<Rank, RangeSet<u64>>,
    fragments: u64,
    /// What the channel was last told.
    is_crowded: bool,
}

pub fn parked_in(cut: &Cut) -> BTreeMap<Rank, RangeSet<u64>> {
    Parked::at(cut).by_sender
}

impl Parked {
    pub fn at(cut: &Cut) -> Self {
        let mut parked = Self::default();
        let ranges = cut.parked.iter().filter(|(_, fragments)| !fragments.is_empty());
        ranges.for_each(|(sender, fragments)| parked.add(*sender, fragments.clone()));
        parked
    }

    pub fn add(&mut self, sender: Rank, fragments: Range<u64>) {
        self.fragments = self.fragments.saturating_add(fragments.end - fragments.start);
        self.by_sender.entry(sender).or_default().insert(fragments);
    }

    pub fn remove(&mut self, sender: Rank, fragments: Range<u64>) {
        self.fragments = self.fragments.saturating_sub(fragments.end - fragments.start);
        self.by_sender.entry(sender).or_default().remove(fragments);
    }

    pub fn ranges(&self) -> Vec<(Rank, Range<u64>)> {
        let all = self.by_sender.iter();
        all.flat_map(|(rank, set)| set.iter().map(|fragments| (*rank, fragments.clone()))).collect()
    }

    /// Those that are `incoming` may all be parked too. Crowding ends a quarter below where it begins,
    /// so that not each receive changes it.
    pub fn tell_of_crowding(&mut self, incoming: u64, quota_bytes: u64, actions: &mut Actions) {
        let most = quota_bytes / ENVELOPE_BYTES;
        let is_crowded = self.fragments.saturating_add(incoming)
            > if self.is_crowded { most - most / 4 } else { most };
        if std::mem::replace(&mut self.is_crowded, is_crowded) != is_crowded {
            actions.request(RequestBody::Crowded(is_crowded));
        }
    }

    /// For a channel that takes the rank for a new reader.
    pub fn tell_afresh(&self, actions: &mut Actions) {
        self.is_crowded.then(|| actions.request(RequestBody::Crowded(true)));
    }
}
