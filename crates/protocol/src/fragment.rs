//! Fragments, the numbered and hash-chained units of every stream.

use bytemuck::{Pod, Zeroable};
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::Rank;
use crate::determinant::MessageId;
use crate::limits::FRAGMENT_BYTES;
pub use crate::run::{Gathering, Run, blocks, end_of, fragments, fragments_from, runs};

pub const HEADER_BYTES: usize = size_of::<Header>();

/// A place in a stream: the number of the next fragment, and the hash of all before it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Mark {
    pub next: u64,
    pub hash: u64,
}

/// What MPI matches on, with ranks numbered as in `MPI_COMM_WORLD`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Envelope {
    /// A communicator's number and a [`Purpose`].
    pub context: u64,
    pub message_bytes: u64,
    pub source: u32,
    pub destination: u32,
    pub tag: i32,
    /// [`DATA`], [`SYNCHRONOUS`], [`ASK`] or [`GRANT`].
    pub kind: u32,
}

/// What a message is for, within its communicator.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    Program,
    Collective,
    OneSided,
    /// Making a communicator, among ranks that are only a part of this one.
    Founding,
}

impl Purpose {
    pub const fn context(self, communicator: u64) -> u64 {
        communicator << 2 | self as u64
    }

    pub fn of(context: u64) -> Self {
        [Self::Program, Self::Collective, Self::OneSided, Self::Founding][context as usize & 3]
    }
}

pub const DATA: u32 = 0;
/// Unnumbered: "tell me when the message that starts at `seq` has met its receive".
pub const ASK: u32 = 1;
/// Unnumbered: the answer to an [`ASK`].
pub const GRANT: u32 = 2;
/// Data that is its own [`ASK`].
pub const SYNCHRONOUS: u32 = 3;

impl Envelope {
    pub fn is_numbered(&self) -> bool {
        !matches!(self.kind, ASK | GRANT)
    }

    /// An empty message still takes one fragment.
    pub fn fragments(&self) -> u64 {
        self.message_bytes.div_ceil(FRAGMENT_BYTES as u64).max(1)
    }
}

/// A fixed layout, since every message pays for reading and writing it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Header {
    pub envelope: Envelope,
    pub seq: u64,
    pub previous_hash: u64,
    pub hash: u64,
    /// The fragment's place in its message.
    pub index: u32,
    pub payload_bytes: u32,
}

impl Header {
    pub fn as_bytes(&self) -> &[u8] {
        bytemuck::bytes_of(self)
    }

    /// Names the message for a user.
    pub fn describe(&self) -> String {
        let Envelope { message_bytes, tag, .. } = self.envelope;
        let kind = match Purpose::of(self.envelope.context) {
            Purpose::OneSided => "one-sided".into(),
            Purpose::Program => format!("tag {tag}"),
            _ => "in a collective".into(),
        };
        let number = self.seq.wrapping_sub(self.index.into());
        format!("message {number} ({kind}, {message_bytes} bytes)")
    }

    pub fn id(&self) -> MessageId {
        MessageId { source: Rank(self.envelope.source), seq: self.seq }
    }

    pub fn start(&self) -> Mark {
        Mark { next: self.seq, hash: self.previous_hash }
    }

    pub fn end(&self) -> Mark {
        Mark { next: self.seq.wrapping_add(1), hash: self.hash }
    }
}

impl Mark {
    /// Numbers and hashes the stream's next fragment, and moves past it.
    #[inline(always)]
    pub fn extend(&mut self, envelope: Envelope, index: u32, payload: &[u8]) -> Header {
        let seed = xxh3_64_with_seed(bytemuck::bytes_of(&envelope), self.hash);
        let header = Header {
            envelope,
            seq: self.next,
            previous_hash: self.hash,
            hash: xxh3_64_with_seed(payload, seed),
            index,
            payload_bytes: payload.len() as u32,
        };
        *self = header.end();
        header
    }

    /// Numbers a fragment that is not logged. The hash stays as it is.
    #[inline(always)]
    pub fn skip(&mut self, envelope: Envelope, index: u32, payload_bytes: usize) -> Header {
        let (Self { next: seq, hash }, payload_bytes) = (*self, payload_bytes as u32);
        self.next += 1;
        Header { envelope, seq, previous_hash: hash, hash, index, payload_bytes }
    }

    /// The next fragment of a stream that carries plain records, as a run of its own.
    pub fn extend_with_record(&mut self, payload: &[u8]) -> Run {
        let envelope = Envelope { message_bytes: payload.len() as u64, ..Envelope::default() };
        let header = self.extend(envelope, 0, payload);
        let bytes = [header.as_bytes(), payload].concat().into();
        Run { start: header.start(), end: header.end(), messages: 1, bytes }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Fragment<'a> {
    pub header: Header,
    pub payload: &'a [u8],
}

impl<'a> Fragment<'a> {
    /// Reads one fragment from the front of `bytes`, and moves past it.
    #[inline]
    pub fn take(bytes: &mut &'a [u8]) -> Option<Self> {
        let (header, rest) = bytes.split_first_chunk::<HEADER_BYTES>()?;
        let header: Header = bytemuck::pod_read_unaligned(header);
        if header.payload_bytes as usize > FRAGMENT_BYTES {
            return None;
        }
        let (payload, rest) = rest.split_at_checked(header.payload_bytes as usize)?;
        *bytes = rest;
        Some(Self { header, payload })
    }

    /// Whether the payload is the one that was hashed. A note has none.
    pub fn has_its_hash(&self) -> bool {
        let Self { header, payload } = self;
        match header.envelope.is_numbered() {
            true => header.start().extend(header.envelope, header.index, payload) == *header,
            false => payload.is_empty(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_hash_covers_envelope_payload_and_history() {
        let hash = |mut mark: Mark, tag, payload: &[u8]| {
            mark.extend(Envelope { tag, ..Envelope::default() }, 0, payload).hash
        };
        let plain = hash(Mark::default(), 0, b"a");
        assert_ne!(plain, hash(Mark::default(), 1, b"a"));
        assert_ne!(plain, hash(Mark::default(), 0, b"b"));
        assert_ne!(plain, hash(Mark { next: 0, hash: 1 }, 0, b"a"));
    }
}
