//! The records on a direct path, each way.
//!
//! A record is its length, an acknowledgement, and at most one fragment. With a key, all but the length is
//! encrypted and followed by its tag, and the record's number is the nonce. Without one, a checksum of the
//! acknowledgement and the header follows the length, and the header's own hash covers the payload.

use std::io;

use cmde_mailbox::Wire;
use cmde_protocol::fragment::{Fragment, HEADER_BYTES};
use cmde_protocol::limits::{FRAGMENT_BYTES, KIB};
use ring::aead::{AES_128_GCM, Aad, LessSafeKey, MAX_TAG_LEN, Nonce, UnboundKey};
use xxhash_rust::xxh3::xxh3_64_with_seed;

const LENGTH_BYTES: usize = size_of::<u32>();
const CHECKSUM_BYTES: usize = size_of::<u64>();
const LARGEST_BYTES: usize =
    LENGTH_BYTES + size_of::<u64>() + HEADER_BYTES + FRAGMENT_BYTES + MAX_TAG_LEN;
/// A larger payload is written from where it lies, unless it is encrypted.
const COPIED_BYTES: usize = 2 * KIB;
/// The buffer for what comes in, until a read has filled it, and after.
const SMALL_BUFFER_BYTES: usize = 8 * KIB;
const LARGE_BUFFER_BYTES: usize = 4 * LARGEST_BYTES;
/// Within what RFC 8446 allows one key of AES-GCM. The path then ends, and another is made.
const BYTES_OF_A_KEY: u64 = 1 << 38;

#[derive(Clone)]
struct Cipher {
    key: LessSafeKey,
    records: u64,
    bytes: u64,
}

impl Cipher {
    fn new(key: [u8; 16]) -> Box<Self> {
        let key = UnboundKey::new(&AES_128_GCM, &key).expect("the key has the cipher's length");
        Box::new(Self { key: LessSafeKey::new(key), records: 0, bytes: 0 })
    }

    fn next_nonce(&mut self, bytes: usize) -> io::Result<Nonce> {
        let mut nonce = [0; 12];
        nonce[4..].copy_from_slice(&self.records.to_be_bytes());
        (self.records, self.bytes) = (self.records + 1, self.bytes + bytes as u64);
        (self.bytes <= BYTES_OF_A_KEY).then(|| Nonce::assume_unique_for_key(nonce)).ok_or_else(bad)
    }
}

fn checksum(acknowledged: u64, header: &[u8]) -> u64 {
    xxh3_64_with_seed(header, acknowledged)
}

fn bad() -> io::Error {
    io::ErrorKind::InvalidData.into()
}

/// Holds the rest of one record that the wire had no room for.
#[derive(Clone)]
pub struct Outflow {
    cipher: Option<Box<Cipher>>,
    record: Vec<u8>,
    written: usize,
}

impl Outflow {
    pub fn new(key: Option<[u8; 16]>) -> Self {
        Self { cipher: key.map(Cipher::new), record: Vec::new(), written: 0 }
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.written == self.record.len()
    }

    /// Only when it is empty. With no `header`, the record is an acknowledgement alone.
    pub fn put(
        &mut self,
        wire: &mut impl Wire,
        acknowledged: u64,
        [header, payload]: [&[u8]; 2],
    ) -> io::Result<()> {
        let check_bytes = self.cipher.as_ref().map_or(CHECKSUM_BYTES, |_| MAX_TAG_LEN);
        let len = size_of::<u64>() + header.len() + payload.len() + check_bytes;
        self.record.clear();
        let checksum = self.cipher.is_none().then(|| checksum(acknowledged, header).to_le_bytes());
        let checksum = checksum.as_slice().as_flattened();
        for part in [&(len as u32).to_le_bytes(), checksum, &acknowledged.to_le_bytes(), header] {
            self.record.extend_from_slice(part);
        }
        if self.cipher.is_none() && payload.len() > COPIED_BYTES {
            let written = wire.write([&self.record, payload])?;
            self.written = written.min(self.record.len());
            self.record.extend_from_slice(&payload[written - self.written..]);
            return Ok(());
        }
        self.record.extend_from_slice(payload);
        if let Some(cipher) = &mut self.cipher {
            let (nonce, text) = (cipher.next_nonce(len)?, &mut self.record[LENGTH_BYTES..]);
            let tag = cipher.key.seal_in_place_separate_tag(nonce, Aad::empty(), text);
            self.record.extend_from_slice(tag.map_err(|_| bad())?.as_ref());
        }
        self.written = 0;
        self.flush(wire)
    }

    pub fn flush(&mut self, wire: &mut impl Wire) -> io::Result<()> {
        self.written += wire.write([&self.record[self.written..], &[]])?;
        Ok(())
    }
}

#[derive(Clone)]
pub struct Inflow {
    cipher: Option<Box<Cipher>>,
    buffer: Vec<u8>,
    start: usize,
    end: usize,
}

impl Inflow {
    pub fn new(key: Option<[u8; 16]>) -> Self {
        Self { cipher: key.map(Cipher::new), buffer: vec![0; SMALL_BUFFER_BYTES], start: 0, end: 0 }
    }

    /// Of the next record, if that is known yet.
    #[inline]
    fn next_bytes(&self) -> Option<usize> {
        let length = self.buffer[self.start..self.end].first_chunk()?;
        Some(LENGTH_BYTES + u32::from_le_bytes(*length) as usize)
    }

    #[inline]
    pub fn has_record(&self) -> bool {
        self.next_bytes().is_some_and(|bytes| bytes <= self.end - self.start)
    }

    /// Reads once, unless a whole record is there.
    pub fn fill(&mut self, wire: &mut impl Wire) -> io::Result<()> {
        let wanted = self.next_bytes().unwrap_or(LENGTH_BYTES);
        if wanted > LARGEST_BYTES {
            return Err(bad());
        } else if self.has_record() {
            return Ok(());
        }
        if self.end == self.buffer.len() || wanted > self.buffer.len() {
            self.buffer.resize(LARGE_BUFFER_BYTES, 0);
        }
        if self.start == self.end || self.start + wanted > self.buffer.len() {
            self.buffer.copy_within(self.start..self.end, 0);
            (self.start, self.end) = (0, self.end - self.start);
        }
        self.end += wire.read(&mut self.buffer[self.end..])?;
        Ok(())
    }

    /// The next whole record's acknowledgement and fragment.
    pub fn take(&mut self) -> io::Result<Option<(u64, Option<Fragment<'_>>)>> {
        let Some(bytes) = self.next_bytes().filter(|_| self.has_record()) else { return Ok(None) };
        let mut text = &mut self.buffer[self.start + LENGTH_BYTES..self.start + bytes];
        self.start += bytes;
        let mut sum = None;
        if let Some(cipher) = &mut self.cipher {
            let nonce = cipher.next_nonce(text.len())?;
            text = cipher.key.open_in_place(nonce, Aad::empty(), text).map_err(|_| bad())?;
        } else {
            let (first, rest) = text.split_first_chunk_mut().ok_or_else(bad)?;
            (sum, text) = (Some(u64::from_le_bytes(*first)), rest);
        }
        let (acknowledged, mut rest) = text.split_first_chunk().ok_or_else(bad)?;
        let (acknowledged, fragment) =
            (u64::from_le_bytes(*acknowledged), Fragment::take(&mut rest));
        let is_whole = |sum| {
            let header = fragment.as_ref().map_or(&[][..], |fragment| fragment.header.as_bytes());
            sum == checksum(acknowledged, header) && fragment.is_none_or(|one| one.has_its_hash())
        };
        let is_sound = rest.is_empty() && sum.is_none_or(is_whole);
        is_sound.then_some(Some((acknowledged, fragment))).ok_or_else(bad)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use cmde_protocol::fragment::{Envelope, Mark};
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const KEY: Option<[u8; 16]> = Some([7; 16]);

    /// Moves at most `step` bytes in each call.
    #[derive(Clone)]
    struct Trickle {
        bytes: VecDeque<u8>,
        step: usize,
    }

    impl Wire for Trickle {
        fn write(&mut self, parts: [&[u8]; 2]) -> io::Result<usize> {
            let before = self.bytes.len();
            self.bytes.extend(parts.into_iter().flatten().take(self.step));
            Ok(self.bytes.len() - before)
        }

        fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
            let len = into.len().min(self.step);
            io::Read::read(&mut self.bytes, &mut into[..len])
        }

        fn readable<'a>(_: impl Iterator<Item = &'a Self>) -> u64 {
            u64::MAX
        }

        fn is_congested(&self) -> bool {
            false
        }

        fn close(self) {}
    }

    fn written(key: Option<[u8; 16]>, payloads: &[Vec<u8>], step: usize) -> Trickle {
        let (mut wire, mut outflow) = (Trickle { bytes: VecDeque::new(), step }, Outflow::new(key));
        for (number, payload) in (0..).zip(payloads) {
            let header = Mark::default().extend(Envelope::default(), 0, payload);
            outflow.put(&mut wire, number, [header.as_bytes(), payload]).unwrap();
            while !outflow.is_empty() {
                outflow.flush(&mut wire).unwrap();
            }
        }
        wire
    }

    /// The payloads that come before the wire's end or an error.
    fn read(key: Option<[u8; 16]>, mut wire: Trickle) -> Vec<Vec<u8>> {
        let (mut inflow, mut payloads) = (Inflow::new(key), Vec::new());
        loop {
            match inflow.take() {
                Ok(Some((number, fragment))) => {
                    assert_eq!(number, payloads.len() as u64);
                    payloads.push(fragment.unwrap().payload.to_vec())
                }
                Ok(None) => {}
                Err(_) => return payloads,
            }
            if !inflow.has_record() && (wire.bytes.is_empty() || inflow.fill(&mut wire).is_err()) {
                return payloads;
            }
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 64, ..ProptestConfig::default() })]

        #[test]
        fn records_come_whole_however_the_stream_is_cut_up(
            sizes in vec(prop_oneof![0..99usize, 2_000..9_000usize, Just(FRAGMENT_BYTES)], 1..12),
            step in prop_oneof![1..90usize, 90..300_000usize],
            key in prop_oneof![Just(None), Just(KEY)],
        ) {
            let payload = |size: usize| Vec::from_iter((0..size).map(|place| (place % 251 + size) as u8));
            let payloads = Vec::from_iter(sizes.into_iter().map(payload));
            prop_assert_eq!(read(key, written(key, &payloads, step)), payloads);
        }
    }

    #[test]
    fn a_record_is_refused_if_any_byte_is_changed() {
        let payloads = [b"the first".to_vec(), b"the other".to_vec()];
        for key in [None, KEY] {
            let wire = written(key, &payloads, usize::MAX);
            for place in 0..wire.bytes.len() {
                let mut changed = wire.clone();
                changed.bytes[place] ^= 1;
                assert_eq!(read(key, changed), payloads[..2 * place / wire.bytes.len()]);
            }
        }
    }

    #[test]
    fn an_encrypted_record_is_unreadable_and_counts_only_in_its_place() {
        let payloads = [b"the first secret".to_vec(), b"the other secret".to_vec()];
        let mut wire = written(KEY, &payloads, usize::MAX);
        assert!(!wire.bytes.make_contiguous().windows(6).any(|bytes| bytes == b"secret"));
        assert!(read(Some([8; 16]), wire.clone()).is_empty());
        let half = wire.bytes.len() / 2;
        wire.bytes.rotate_left(half);
        assert!(read(KEY, wire).is_empty(), "records in another order");
    }
}
