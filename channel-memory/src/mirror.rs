//! The copy of a channel that follows the primary, and can take over from it.

use bytes::Bytes;
use cmde_protocol::Epoch;
use cmde_protocol::channel::{Mirror, MirrorBody};
use cmde_protocol::fragment::Run;
use cmde_protocol::ring::Opening;

use crate::log::Log;

#[derive(Default)]
pub struct MirrorCopy {
    /// Has all that is stable. A new primary's history may differ in what never became stable, so
    /// it fills its mirrors afresh; this one is kept until that is done, in case the primary dies.
    pub whole: Option<Log>,
    /// `None` once it has become `whole`.
    filling: Option<Log>,
    /// The pairing and fill that are being followed.
    following: (Epoch, u32),
    next_index: u64,
    older_bytes: u64,
}

impl MirrorCopy {
    pub fn holding(whole: Option<Log>) -> Self {
        Self { whole, ..Self::default() }
    }

    pub fn logs(&self) -> impl Iterator<Item = &Log> {
        self.whole.iter().chain(&self.filling)
    }

    pub fn check_invariants(&self, pairing: Epoch, opening: Opening) {
        self.whole.iter().for_each(|log| log.check_invariants(Some(opening)));
        self.filling.iter().for_each(|log| log.check_invariants(None));
        assert!(self.following.0 <= pairing, "a mirror follows a primary of a later epoch");
        let has_begun = self.following != Default::default();
        assert!(if has_begun { self.logs().next().is_some() } else { self.filling.is_none() });
    }

    /// The log that entries go to.
    pub fn newest(&mut self) -> Option<&mut Log> {
        self.filling.as_mut().or(self.whole.as_mut())
    }

    /// Takes a message of the current pairing, and returns the answer.
    pub fn handle(&mut self, message: Mirror, payload: Bytes) -> Option<Mirror> {
        let Mirror { channel, pairing, fill, body } = message;
        match body {
            MirrorBody::Begin { outline, index } if (pairing, fill) > self.following => {
                self.filling = Some(Log::outlined(*outline));
                (self.following, self.next_index, self.older_bytes) = ((pairing, fill), index, 0);
            }
            _ if (pairing, fill) != self.following => return None,
            MirrorBody::Older { place, source, delivered } => {
                self.older_bytes += payload.len() as u64;
                self.filling.as_mut()?.insert(place, source, delivered, Run::parse(payload).ok()?);
            }
            MirrorBody::Whole => self.whole = Some(self.filling.take()?),
            MirrorBody::Copy { index, incarnation, entry } if index == self.next_index => {
                self.newest()?.apply(incarnation, &entry, payload);
                self.next_index = self.next_index.saturating_add(1);
            }
            MirrorBody::Copy { .. } => {}
            MirrorBody::Begin { .. } | MirrorBody::Copied { .. } => return None,
        }
        let is_whole = self.filling.is_none();
        // While an earlier log is the one that would be promoted, nothing new is safe here.
        let next = (is_whole || self.whole.is_none()).then_some(self.next_index);
        let body = MirrorBody::Copied { next, older_bytes: self.older_bytes, is_whole };
        Some(Mirror { channel, pairing, fill, body })
    }
}
