//! One direct path: which fragments take it, and when it counts as stalled.

use std::collections::VecDeque;
use std::io;

use cmde_mailbox::Wire;
use cmde_protocol::clause::Clause;
use cmde_protocol::fragment::{self, Fragment, Header};
use cmde_protocol::limits::KIB;
use cmde_protocol::path::{Grant, HAS_PARKED};
use cmde_protocol::{IncarnationNumber, Rank};

use super::records::{Inflow, Outflow};

/// When the network is found to be the limit, payloads above this size are left to the relay for so
/// long. The channel gets every byte anyway, so they then cross the sender's link once.
const RELAYED_WHEN_CONGESTED: (usize, u64) = (KIB, 250);
/// The most that waits here for its determinants. The executor relays the rest.
const HELD_BYTES: usize = 32 * KIB;
/// A sender that keeps no log waits so long for the path to take a record.
const ROOM_PATIENCE_MS: u64 = 500;
/// Fragments that the channel has are fetched when the rank has got no further for so long. The path may
/// be stalled, or an earlier one may have lost them.
const OVERDUE_MS: u64 = 100;
/// A path is given up when it has owed fragments, and brought no record, for so long.
const SILENCE_MS: u64 = 2_000;
/// A receiver that sends nothing back acknowledges after so much, and its sender looks for that as often.
const ACKNOWLEDGED_BYTES: usize = 128 * KIB;

#[derive(Clone)]
pub struct Path<W> {
    pub peer: Rank,
    pub incarnation: IncarnationNumber,
    pub serial: u32,
    pub wire: W,
    outflow: Outflow,
    inflow: Inflow,
    /// Only what the peer does not acknowledge is logged, so the path is worth waiting for.
    is_acknowledged: bool,
    pub has_ended: bool,
    /// Fragments that are not yet released, each with the determinants that it needs.
    held: VecDeque<(u64, Header, Vec<u8>)>,
    /// When the last record was begun.
    put_ms: u64,
    congested_until_ms: u64,
    /// The numbers after the highest that an ask and a grant on it have named.
    notes: [u64; 2],
    /// The number after the highest fragment that it has brought.
    pub reach: u64,
    /// The fragment that was last found overdue, and since when it is.
    overdue: Option<(u64, u64)>,
    silent_since_ms: Option<u64>,
    /// The rank's acknowledgement, and the last one that the peer has been told.
    pub taken: u64,
    told: u64,
    /// The payloads that have come since the peer was last told, and gone since it was last heard.
    untold_bytes: usize,
    unheard_bytes: usize,
}

impl<W: Wire> Path<W> {
    pub fn new(grant: Grant, wire: W, is_acknowledged: bool) -> Self {
        let Grant { peer, incarnation, serial, secrets } = grant;
        Self {
            peer,
            incarnation,
            serial,
            wire,
            outflow: Outflow::new(secrets.as_ref().map(|secrets| secrets.sending)),
            inflow: Inflow::new(secrets.map(|secrets| secrets.receiving)),
            is_acknowledged,
            has_ended: false,
            held: VecDeque::new(),
            put_ms: 0,
            congested_until_ms: 0,
            notes: [0; 2],
            reach: 0,
            overdue: None,
            silent_since_ms: None,
            taken: 0,
            told: 0,
            untold_bytes: 0,
            unheard_bytes: 0,
        }
    }

    fn end_unless(&mut self, outcome: io::Result<()>) {
        self.has_ended |= outcome.is_err();
    }

    /// Whether the rest of a record waits for room.
    pub fn is_blocked(&self) -> bool {
        !self.outflow.is_empty() && !self.has_ended
    }

    pub fn holds_fragments(&self) -> bool {
        !self.held.is_empty()
    }

    pub fn has_news(&self) -> bool {
        self.inflow.has_record() || self.has_ended
    }

    /// Whether a sender has to wait before it sends more, or takes its message for sent.
    pub fn must_be_awaited(&self, now_ms: u64) -> bool {
        self.is_acknowledged && self.is_blocked() && now_ms < self.put_ms + ROOM_PATIENCE_MS
    }

    /// Whether acknowledgements may be waiting that the executor should know of.
    pub fn owes_a_look(&self) -> bool {
        self.unheard_bytes > 2 * ACKNOWLEDGED_BYTES
    }

    /// Returns whether the record is whole on the wire.
    fn put(&mut self, parts: [&[u8]; 2], now_ms: u64) -> bool {
        let outcome = self.outflow.put(&mut self.wire, self.taken, parts);
        self.end_unless(outcome);
        (self.told, self.untold_bytes, self.put_ms) = (self.taken, 0, now_ms);
        self.outflow.is_empty() && !self.has_ended
    }

    /// Writes what has been waiting for room or for its determinants. Returns whether a wait for room is over.
    pub fn flush(&mut self, stable: u64, now_ms: u64) -> bool {
        let was_blocked = self.is_blocked();
        if was_blocked {
            let outcome = self.outflow.flush(&mut self.wire);
            self.end_unless(outcome);
        }
        while self.held.front().is_some_and(|(needs, ..)| *needs <= stable)
            && !self.is_blocked()
            && !self.has_ended
            && let Some((_, header, payload)) = self.held.pop_front()
        {
            self.put([header.as_bytes(), &payload], now_ms);
        }
        was_blocked && !self.is_blocked()
    }

    /// Returns `None` if the relay has to carry the fragment, and otherwise the determinants that it
    /// is still held for.
    pub fn send(
        &mut self,
        Fragment { header, payload }: Fragment<'_>,
        [needs, stable]: [u64; 2],
        now_ms: u64,
    ) -> Option<u64> {
        self.flush(stable, now_ms);
        let is_left_to_the_relay =
            now_ms < self.congested_until_ms && payload.len() > RELAYED_WHEN_CONGESTED.0;
        if self.is_blocked() || self.has_ended || is_left_to_the_relay {
            return None;
        } else if needs > stable && Clause::ReleaseBeforePath.holds() {
            return self.hold(needs, header, payload).then_some(needs);
        }
        let is_whole = self.put([header.as_bytes(), payload], now_ms);
        if !header.envelope.is_numbered() {
            // A note that is sent again may have been lost here, and nothing else would tell of that.
            let highest = &mut self.notes[usize::from(header.envelope.kind == fragment::GRANT)];
            let is_first = header.seq >= std::mem::replace(highest, (header.seq + 1).max(*highest));
            return (is_whole && is_first).then_some(0);
        } else if self.is_acknowledged {
            self.unheard_bytes += fragment::HEADER_BYTES + payload.len();
            return (!self.has_ended).then_some(0);
        } else if !is_whole && self.wire.is_congested() {
            self.congested_until_ms = now_ms + RELAYED_WHEN_CONGESTED.1;
        }
        is_whole.then_some(0)
    }

    fn hold(&mut self, needs: u64, header: Header, payload: &[u8]) -> bool {
        let sizes = self.held.iter().map(|(.., payload)| payload.len()).chain([payload.len()]);
        let bytes: usize = sizes.map(|bytes| fragment::HEADER_BYTES + bytes).sum();
        let fits = header.envelope.is_numbered() && bytes <= HELD_BYTES;
        fits.then(|| self.held.push_back((needs, header, payload.into()))).is_some()
    }

    pub fn read(&mut self) {
        let outcome = self.inflow.fill(&mut self.wire);
        self.end_unless(outcome);
    }

    pub fn note_look(&mut self) {
        self.unheard_bytes = 0;
    }

    /// Gives `accept` the fragments that have been read. Returns the peer's last acknowledgement, if any record came.
    pub fn receive(&mut self, own: Rank, mut accept: impl FnMut(Fragment<'_>)) -> Option<u64> {
        let mut last = None;
        loop {
            let (acknowledged, fragment) = match self.inflow.take() {
                Ok(Some(record)) => record,
                Ok(None) => return last,
                Err(_) => break,
            };
            if let Some(fragment @ Fragment { header: Header { envelope, seq, .. }, .. }) = fragment
            {
                if (envelope.source, envelope.destination) != (self.peer.0, own.0) {
                    break;
                } else if envelope.is_numbered() {
                    self.reach = self.reach.max(seq.saturating_add(1));
                }
                self.untold_bytes += fragment::HEADER_BYTES + fragment.payload.len();
                accept(fragment);
            }
            (last, self.silent_since_ms) = (Some(acknowledged), None);
        }
        self.has_ended = true;
        last
    }

    /// Tells the peer what the rank has taken, if that is much, or with `is_due` anything.
    pub fn acknowledge(&mut self, is_due: bool, now_ms: u64) {
        let has_just_parked = self.taken & !self.told & HAS_PARKED != 0;
        let is_due = is_due || has_just_parked || self.untold_bytes >= ACKNOWLEDGED_BYTES;
        if is_due && self.taken != self.told && !self.is_blocked() && !self.has_ended {
            self.put([&[], &[]], now_ms);
        }
    }

    /// The channel has the fragment `next`, which should have come this way. Returns whether it is to be fetched.
    pub fn note_overdue(&mut self, next: u64, now_ms: u64) -> bool {
        self.has_ended |= now_ms >= *self.silent_since_ms.get_or_insert(now_ms) + SILENCE_MS;
        let known = self.overdue.filter(|(known, _)| *known == next);
        let (_, since_ms) = *self.overdue.insert(known.unwrap_or((next, now_ms)));
        now_ms >= since_ms + OVERDUE_MS
    }
}
