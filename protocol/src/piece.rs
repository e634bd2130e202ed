//! Pieces, the numbered and hash-chained units of every stream, and runs of them.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use bytes::Bytes;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::codec::Error;
use crate::limits::{PIECE_BYTES, RUN_BYTES};

pub const HEADER_BYTES: usize = size_of::<Header>();

/// A place in a stream: the number of the next piece, and the hash of all before it.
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

    /// An empty message still takes one piece.
    pub fn pieces(&self) -> u64 {
        self.message_bytes.div_ceil(PIECE_BYTES as u64).max(1)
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
    /// The piece's place in its message.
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
        format!(
            "message {} ({kind}, {message_bytes} bytes)",
            self.seq.wrapping_sub(self.index.into())
        )
    }

    pub fn start(&self) -> Mark {
        Mark { next: self.seq, hash: self.previous_hash }
    }

    pub fn end(&self) -> Mark {
        Mark { next: self.seq.wrapping_add(1), hash: self.hash }
    }
}

impl Mark {
    /// Numbers and hashes the stream's next piece, and moves past it.
    #[inline]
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

    /// The next piece of a stream that carries plain records, as a run of its own.
    pub fn extend_with_record(&mut self, payload: &[u8]) -> Run {
        let envelope = Envelope { message_bytes: payload.len() as u64, ..Envelope::default() };
        let header = self.extend(envelope, 0, payload);
        let bytes = [header.as_bytes(), payload].concat().into();
        Run { start: header.start(), end: header.end(), messages: 1, bytes }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Piece<'a> {
    pub header: Header,
    pub payload: &'a [u8],
}

impl<'a> Piece<'a> {
    /// Reads one piece from the front of `bytes`, and moves past it.
    #[inline]
    pub fn take(bytes: &mut &'a [u8]) -> Option<Self> {
        let (header, rest) = bytes.split_first_chunk::<HEADER_BYTES>()?;
        let header: Header = bytemuck::pod_read_unaligned(header);
        if header.payload_bytes as usize > PIECE_BYTES {
            return None;
        }
        let (payload, rest) = rest.split_at_checked(header.payload_bytes as usize)?;
        *bytes = rest;
        Some(Self { header, payload })
    }

    pub fn encoded_bytes(&self) -> usize {
        HEADER_BYTES + self.payload.len()
    }
}

pub fn pieces(mut bytes: &[u8]) -> impl Iterator<Item = Piece<'_>> {
    std::iter::from_fn(move || Piece::take(&mut bytes))
}

/// Cuts pieces of any streams into runs.
pub fn runs(mut bytes: Bytes) -> Result<Vec<Run>, Error> {
    let mut runs = Vec::new();
    while !bytes.is_empty() {
        let (mut len, mut last) = (0, None::<Header>);
        for piece in pieces(&bytes) {
            let follows = |last: Header| {
                (last.envelope.source, last.end())
                    == (piece.header.envelope.source, piece.header.start())
            };
            if len >= RUN_BYTES || !last.replace(piece.header).is_none_or(follows) {
                break;
            }
            len += piece.encoded_bytes();
        }
        runs.push(Run::parse(bytes.split_to(len))?);
    }
    Ok(runs)
}

/// One or more consecutive pieces of a stream, end to end. Logs keep and send these whole.
#[derive(Clone, Debug, PartialEq)]
pub struct Run {
    pub start: Mark,
    pub end: Mark,
    /// How many messages begin in it.
    pub messages: u64,
    pub bytes: Bytes,
}

impl Run {
    pub fn parse(bytes: Bytes) -> Result<Self, Error> {
        let malformed = || Error::Malformed("a run's pieces do not follow one another".into());
        let mut rest = &bytes[..];
        let start = pieces(rest).next().ok_or_else(malformed)?.header.start();
        let (mut end, mut messages) = (start, 0);
        while !rest.is_empty() {
            let header = Piece::take(&mut rest).ok_or_else(malformed)?.header;
            if header.start() != end || header.seq == u64::MAX {
                return Err(malformed());
            }
            end = header.end();
            messages += u64::from(header.index == 0);
        }
        Ok(Self { start, end, messages, bytes })
    }

    pub fn numbers(&self) -> Range<u64> {
        self.start.next..self.end.next
    }

    /// The pieces whose numbers are `wanted`, if there are any.
    pub fn select(&self, wanted: Range<u64>) -> Option<Run> {
        if wanted.start <= self.start.next && self.end.next <= wanted.end {
            return Some(self.clone());
        }
        let (mut from, mut to) = (0, 0);
        for piece in pieces(&self.bytes).take_while(|piece| piece.header.seq < wanted.end) {
            to += piece.encoded_bytes();
            if piece.header.seq < wanted.start {
                from = to;
            }
        }
        Run::parse(self.bytes.slice(from..to)).ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn joined(runs: &[&Run]) -> Bytes {
        runs.iter().flat_map(|run| run.bytes.to_vec()).collect()
    }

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

    #[test]
    fn a_run_is_consecutive_and_can_be_cut() {
        let mut mark = Mark::default();
        let [a, b, c] = [&b"a"[..], b"", b"ccc"].map(|payload| mark.extend_with_record(payload));
        let run = Run::parse(joined(&[&a, &b, &c])).unwrap();
        assert_eq!((run.numbers(), run.messages, run.end), (0..3, 3, mark));
        assert_eq!(run.select(1..2), Some(b));
        assert_eq!(run.select(3..9), None);
        assert!(Run::parse(joined(&[&a, &c])).is_err());
        assert!(Run::parse(run.bytes.slice(..run.bytes.len() - 1)).is_err());
    }
}
