//! Small messages in a row, under one header. A log of them would otherwise be mostly headers.
//!
//! The header has the first message's envelope, the marks before the first and after the last, and
//! the count in place of an index. Each entry is a byte of flags, the fields of the envelope that
//! differ from the entry before, and the payload. Numbers and hashes follow from these.

use crate::fragment::{DATA, Envelope, Fragment, Header, Mark};
use crate::limits::BUNDLED_BYTES;

/// Set in a bundle's `index`.
const MARKER: u32 = 1 << 31;
/// With the largest entries, a bundle is still no larger than a fragment.
const MOST_ENTRIES: u32 = 240;

const CONTEXT: u8 = 1;
const TAG: u8 = 2;
const SIZE: u8 = 4;

/// How many messages are bundled under this header, if any are.
#[inline]
pub fn count(header: &Header) -> Option<u32> {
    header.index.checked_sub(MARKER)
}

#[inline]
pub fn suits(Fragment { header, payload }: &Fragment<'_>) -> bool {
    payload.len() <= BUNDLED_BYTES
        && (header.index, header.envelope.kind) == (0, DATA)
        && header.envelope.message_bytes == payload.len() as u64
        // A cut keeps fragments that were never hashed.
        && header.hash != header.previous_hash
}

/// A bundle that is being written at the end of some bytes.
pub struct Open {
    at: usize,
    header: Header,
    last: Envelope,
}

impl Open {
    pub fn new(first: &Header, bytes: &mut Vec<u8>) -> Self {
        let at = bytes.len();
        bytes.extend_from_slice(first.as_bytes());
        Self { at, header: Header { index: MARKER, ..*first }, last: first.envelope }
    }

    #[inline]
    pub fn is_full(&self) -> bool {
        self.header.index == MARKER + MOST_ENTRIES
    }

    /// For the stream's next fragment, which [`suits`].
    #[inline(always)]
    pub fn push(&mut self, Fragment { header, payload }: &Fragment<'_>, bytes: &mut Vec<u8>) {
        let (envelope, flags) = (header.envelope, bytes.len());
        bytes.push(0);
        if envelope.context != self.last.context {
            bytes[flags] |= CONTEXT;
            bytes.extend_from_slice(&envelope.context.to_le_bytes());
        }
        if envelope.tag != self.last.tag {
            bytes[flags] |= TAG;
            bytes.extend_from_slice(&envelope.tag.to_le_bytes());
        }
        if envelope.message_bytes != self.last.message_bytes {
            bytes[flags] |= SIZE;
            bytes.push(payload.len() as u8);
        }
        bytes.extend_from_slice(payload);
        (self.last, self.header.hash) = (envelope, header.hash);
        self.header.index += 1;
    }

    pub fn close(mut self, bytes: &mut [u8]) {
        let (header, entries) = bytes[self.at..].split_at_mut(size_of::<Header>());
        self.header.payload_bytes = entries.len() as u32;
        header.copy_from_slice(self.header.as_bytes());
    }
}

/// The messages of a bundle, as the fragments that they were.
pub struct Entries<'a> {
    envelope: Envelope,
    mark: Mark,
    rest: &'a [u8],
}

impl<'a> Entries<'a> {
    #[inline]
    pub fn of(Fragment { header, payload }: Fragment<'a>) -> Self {
        Self { envelope: header.envelope, mark: header.start(), rest: payload }
    }

    /// Whether there are just so many whole entries, which is told without hashing them.
    pub fn number(mut self, count: u32) -> bool {
        (1..=MOST_ENTRIES).contains(&count)
            && (0..count).all(|_| self.next_payload().is_some())
            && self.rest.is_empty()
    }

    #[inline]
    fn field<const BYTES: usize>(&mut self) -> Option<[u8; BYTES]> {
        let (field, rest) = self.rest.split_first_chunk()?;
        self.rest = rest;
        Some(*field)
    }

    #[inline]
    fn next_payload(&mut self) -> Option<&'a [u8]> {
        let [flags] = self.field()?;
        if flags & CONTEXT != 0 {
            self.envelope.context = u64::from_le_bytes(self.field()?);
        }
        if flags & TAG != 0 {
            self.envelope.tag = i32::from_le_bytes(self.field()?);
        }
        if flags & SIZE != 0 {
            self.envelope.message_bytes = u8::from_le_bytes(self.field()?).into();
        }
        self.rest.split_off(..self.envelope.message_bytes as usize)
    }
}

impl<'a> Iterator for Entries<'a> {
    type Item = Fragment<'a>;

    #[inline]
    fn next(&mut self) -> Option<Fragment<'a>> {
        let payload = self.next_payload()?;
        Some(Fragment { header: self.mark.extend(self.envelope, 0, payload), payload })
    }
}
