//! Runs: consecutive fragments of a stream, as logs keep and send them. A run is made of *blocks*,
//! each a header with one fragment or with a [`bundle`] of small ones.

use std::ops::Range;

use bytes::Bytes;

use crate::bundle::{self, Entries};
use crate::codec::Error;
use crate::fragment::{Fragment, HEADER_BYTES, Header, Mark};
use crate::limits::RUN_BYTES;
use crate::pool::Buffer;

/// The mark after a block.
pub fn end_of(header: &Header) -> Mark {
    let count = bundle::count(header).unwrap_or(1);
    Mark { next: header.seq.wrapping_add(count.into()), hash: header.hash }
}

/// Each block's header, and all of its bytes.
pub fn blocks(mut bytes: &[u8]) -> impl Iterator<Item = (Header, &[u8])> {
    std::iter::from_fn(move || {
        let whole = bytes;
        let Fragment { header, payload } = Fragment::take(&mut bytes)?;
        Some((header, &whole[..HEADER_BYTES + payload.len()]))
    })
}

#[inline]
pub fn fragments(mut bytes: &[u8]) -> impl Iterator<Item = Fragment<'_>> {
    let mut entries = None::<Entries>;
    std::iter::from_fn(move || {
        entries.as_mut().and_then(Entries::next).or_else(|| {
            let block = Fragment::take(&mut bytes)?;
            match bundle::count(&block.header) {
                None => Some(block),
                Some(_) => entries.insert(Entries::of(block)).next(),
            }
        })
    })
}

/// The fragments of a run from number `seq` on. Blocks before that are not opened.
pub fn fragments_from(bytes: &[u8], seq: u64) -> impl Iterator<Item = Fragment<'_>> {
    let before = blocks(bytes).take_while(|(header, _)| end_of(header).next <= seq);
    let rest = &bytes[before.map(|(_, block)| block.len()).sum()..];
    fragments(rest).skip_while(move |fragment| fragment.header.seq < seq)
}

/// Cuts blocks of any streams into runs.
pub fn runs(mut bytes: Bytes) -> Result<Vec<Run>, Error> {
    let mut runs = Vec::new();
    while !bytes.is_empty() {
        let (mut len, mut last) = (0, None::<Header>);
        for (header, block) in blocks(&bytes) {
            let follows = |last: Header| {
                (last.envelope.source, end_of(&last)) == (header.envelope.source, header.start())
            };
            if len >= RUN_BYTES || !last.replace(header).is_none_or(follows) {
                break;
            }
            len += block.len();
        }
        runs.push(Run::parse(bytes.split_to(len))?);
    }
    Ok(runs)
}

/// One or more consecutive fragments of a stream.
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
        let malformed = || Error::Malformed("a run's fragments do not follow one another".into());
        let mut rest = &bytes[..];
        let start = blocks(rest).next().ok_or_else(malformed)?.0.start();
        let (mut end, mut messages) = (start, 0);
        while !rest.is_empty() {
            let block = Fragment::take(&mut rest).ok_or_else(malformed)?;
            let (header, count) = (block.header, bundle::count(&block.header));
            if header.start() != end
                || end_of(&header).next <= header.seq
                || count.is_some_and(|count| !Entries::of(block).number(count))
            {
                return Err(malformed());
            }
            end = end_of(&header);
            messages += u64::from(count.unwrap_or((header.index == 0).into()));
        }
        Ok(Self { start, end, messages, bytes })
    }

    pub fn numbers(&self) -> Range<u64> {
        self.start.next..self.end.next
    }

    /// The fragments whose numbers are `wanted`, if there are any.
    pub fn select(&self, wanted: Range<u64>) -> Option<Run> {
        if wanted.start <= self.start.next && self.end.next <= wanted.end {
            return Some(self.clone());
        }
        let mut selected = fragments_from(&self.bytes, wanted.start)
            .take_while(|fragment| fragment.header.seq < wanted.end);
        let mut gathering = Gathering::new(selected.next()?);
        selected.for_each(|fragment| gathering.push(fragment));
        Some(gathering.finish())
    }
}

/// A run in the making. Large payloads stay where they are until it is finished.
pub struct Gathering<'a> {
    start: Mark,
    end: Mark,
    messages: u64,
    /// Headers and bundles.
    own: Vec<u8>,
    /// Each other payload, and where in `own` it belongs.
    borrowed: Vec<(usize, &'a [u8])>,
    borrowed_bytes: usize,
    bundle: Option<bundle::Open>,
}

impl<'a> Gathering<'a> {
    pub fn new(first: Fragment<'a>) -> Self {
        let mut gathering = Self {
            start: first.header.start(),
            end: first.header.end(),
            messages: (first.header.index == 0).into(),
            own: Vec::new(),
            borrowed: Vec::new(),
            borrowed_bytes: 0,
            bundle: None,
        };
        gathering.add_block(first);
        gathering
    }

    #[inline]
    pub fn bytes(&self) -> usize {
        self.own.len() + self.borrowed_bytes
    }

    #[inline]
    pub fn end(&self) -> Mark {
        self.end
    }

    /// For the stream's next fragment.
    #[inline(always)]
    pub fn push(&mut self, fragment: Fragment<'a>) {
        self.end = fragment.header.end();
        self.messages += u64::from(fragment.header.index == 0);
        let suits = bundle::suits(&fragment);
        if let Some(done) = self.bundle.take_if(|bundle| bundle.is_full() || !suits) {
            done.close(&mut self.own);
        }
        if !suits {
            return self.add_block(fragment);
        }
        let open = || bundle::Open::new(&fragment.header, &mut self.own);
        self.bundle.get_or_insert_with(open).push(&fragment, &mut self.own);
    }

    fn add_block(&mut self, Fragment { header, payload }: Fragment<'a>) {
        self.own.extend_from_slice(header.as_bytes());
        self.borrowed.push((self.own.len(), payload));
        self.borrowed_bytes += payload.len();
    }

    pub fn finish(mut self) -> Run {
        if let Some(bundle) = self.bundle.take() {
            bundle.close(&mut self.own);
        }
        let mut buffer = Buffer::new(self.bytes());
        let (room, mut filled, mut copied) = (buffer.as_mut(), 0, 0);
        for (place, payload) in self.borrowed.into_iter().chain([(self.own.len(), &[][..])]) {
            for part in [&self.own[copied..place], payload] {
                room[filled..filled + part.len()].copy_from_slice(part);
                filled += part.len();
            }
            copied = place;
        }
        Run { start: self.start, end: self.end, messages: self.messages, bytes: buffer.freeze() }
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::fragment::{DATA, Envelope, SYNCHRONOUS};

    type Owned = (Header, Vec<u8>);

    /// Of messages with these contexts, tags, sizes and kinds.
    fn stream(messages: impl IntoIterator<Item = (u64, i32, usize, u32)>) -> Vec<Owned> {
        let mut mark = Mark { next: 7, hash: 9 };
        let fragment = |(context, tag, size, kind)| {
            let (payload, message_bytes) = (vec![mark.hash as u8; size], size as u64);
            let envelope = Envelope { context, tag, message_bytes, kind, ..Envelope::default() };
            (mark.extend(envelope, 0, &payload), payload)
        };
        messages.into_iter().map(fragment).collect()
    }

    fn gathered(stream: &[Owned]) -> Run {
        let mut all = stream.iter().map(|(header, payload)| Fragment { header: *header, payload });
        let mut gathering = Gathering::new(all.next().unwrap());
        all.for_each(|fragment| gathering.push(fragment));
        gathering.finish()
    }

    fn opened(run: &Run) -> Vec<Owned> {
        assert_eq!(Run::parse(run.bytes.clone()).as_ref(), Ok(run));
        fragments(&run.bytes).map(|fragment| (fragment.header, fragment.payload.to_vec())).collect()
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn any_part_of_a_run_gives_back_its_fragments(
            messages in vec((
                0..2u64,
                -1..2i32,
                prop_oneof![300 => 0..3usize, 1 => 254..258usize],
                prop_oneof![300 => Just(DATA), 1 => Just(SYNCHRONOUS)],
            ), 1..600),
            from in 0..600u64,
            count in 0..600u64,
        ) {
            let mut stream = stream(messages);
            let run = gathered(&stream);
            prop_assert_eq!(&opened(&run), &stream);
            prop_assert_eq!(runs(run.bytes.clone()), Ok(vec![run.clone()]));
            stream.retain(|(header, _)| (from..from + count).contains(&header.seq));
            let selected = run.select(from..from + count);
            prop_assert_eq!(selected.as_ref().map(opened).unwrap_or_default(), stream);
        }
    }

    #[test]
    fn small_messages_take_little_more_than_their_payloads() {
        assert!(gathered(&stream([(0, 0, 8, DATA); 1000])).bytes.len() < 10_000);
        let largest =
            stream((0..1000).map(|turn| (turn, turn as i32, 254 + turn as usize % 2, DATA)));
        assert_eq!(opened(&gathered(&largest)), largest);
    }

    #[test]
    fn a_gap_a_cut_or_a_wrong_count_is_refused() {
        let stream = stream([(0, 0, 8, DATA); 5]);
        let (run, apart) = (gathered(&stream), [&stream[..1], &stream[2..]].map(gathered));
        assert!(Run::parse([&apart[0].bytes[..], &apart[1].bytes].concat().into()).is_err());
        assert!(Run::parse(run.bytes.slice(..run.bytes.len() - 1)).is_err());
        for count in [0, 3, 5] {
            let mut bytes = run.bytes.to_vec();
            bytes[HEADER_BYTES + 8 + std::mem::offset_of!(Header, index)] = count;
            assert!(Run::parse(bytes.into()).is_err());
        }
    }
}
