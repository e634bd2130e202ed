//! One copy of a channel. Copies that apply the same entries are the same.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::ops::Range;

use bytes::Bytes;
use cmde_protocol::channel::{Cut, Delivered, Entry, Fence, ImageRecord, Outline, Past, Source};
use cmde_protocol::fragment::{self, Header, Mark, Run};
use cmde_protocol::limits::RUN_BYTES;
use cmde_protocol::ring::Opening;
use cmde_protocol::{IncarnationNumber, Rank};

use crate::spill::{Spill, Spilled};

/// What keeping a run costs beyond its bytes.
const RUN_OVERHEAD_BYTES: u64 = 256;

pub struct Stored {
    pub source: Source,
    pub delivered: Option<Delivered>,
    pub numbers: Range<u64>,
    pub messages: u64,
    /// The log's count of ranks' messages when this came.
    messages_before: u64,
    pub len: u64,
    contents: Contents,
}

enum Contents {
    Memory(Run),
    Disk(Box<dyn Spilled>),
}

impl Stored {
    pub fn load(&self) -> io::Result<Run> {
        match &self.contents {
            Contents::Memory(run) => Ok(run.clone()),
            Contents::Disk(spilled) => Run::parse(spilled.load()?).map_err(io::Error::other),
        }
    }
}

#[derive(Debug, PartialEq)]
pub enum Applied {
    Changed,
    Duplicate,
    Gap,
    /// From an incarnation that has been replaced.
    Refused,
    Malformed,
}

#[derive(Default)]
pub struct Log {
    pub outline: Outline,
    /// In order of arrival.
    runs: BTreeMap<u64, Stored>,
    /// Each run's place, by its stream and the number after its last fragment.
    places: BTreeMap<(Source, u64), u64>,
    unspilled: BTreeSet<u64>,
    /// All that it has ever had from ranks.
    messages: u64,
    pub bytes: u64,
    pub memory_bytes: u64,
}

/// Whether the sender's stream takes what a cut has kept. A group's cut may be a savepoint, whose
/// messages from outside the group are in the log already.
fn awaits_saved(outline: &Outline, sender: Rank) -> bool {
    if outline.rewound.is_empty() { !outline.is_resumed } else { outline.rewound.contains(&sender) }
}

impl Log {
    /// A copy whose runs are yet to be inserted.
    pub fn outlined(outline: Outline) -> Self {
        Self { outline, ..Self::default() }
    }

    /// What this does to the outline depends on the outline alone, so a copy that still lacks older
    /// runs keeps in step.
    pub fn apply(
        &mut self,
        incarnation: IncarnationNumber,
        entry: &Entry,
        payload: Bytes,
    ) -> Applied {
        let outline = &mut self.outline;
        let is_from_owner = match entry {
            Entry::Append { source, .. } => *source == Source::Determinants,
            other => !matches!(other, Entry::Skip { .. }),
        };
        if is_from_owner && incarnation < outline.fence {
            return Applied::Refused;
        }
        match entry {
            Entry::Append { source, delivered } => {
                return self.append(*source, incarnation, *delivered, payload);
            }
            &Entry::Skip { sender, first, end } => {
                return self.skip(Source::Rank(sender), incarnation, first, end);
            }
            Entry::Fence(fence) => self.fence(incarnation, fence),
            Entry::Image(record) if Some(record.id) > outline.newest_image => {
                self.add_image(record)
            }
            Entry::DropImage(id) => outline.images.retain(|image| image.id != *id),
            Entry::Trim(cursors) => {
                cursors.iter().for_each(|&(source, next)| self.trim(source, next, &[]))
            }
            Entry::Forget(cut) => {
                outline.is_a_relay = true;
                self.trim_to(cut)
            }
            Entry::Abandon { cut, newest } => {
                outline.abandoned = outline.abandoned.max(Some(*newest));
                self.trim_to(cut)
            }
            Entry::Finished => outline.finished = true,
            Entry::Saved => return self.add_saved(payload),
            Entry::Resume { ends, image } if !outline.is_resumed || !outline.rewound.is_empty() => {
                for &(sender, end) in ends {
                    if awaits_saved(outline, sender) {
                        outline.streams.entry(Source::Rank(sender)).or_default().0 = end;
                    }
                }
                outline.images = vec![(**image).clone()];
                (outline.is_resumed, outline.trimmed) = (true, true);
                outline.rewound.clear();
            }
            // Sent again after a link broke. It is answered like the first, once that is stable.
            Entry::Image(_) | Entry::Resume { .. } => {}
        }
        Applied::Changed
    }

    /// A member that joins a group fences again, for the other members' streams alone.
    fn fence(&mut self, incarnation: IncarnationNumber, Fence { members, rewound }: &Fence) {
        for &(member, number) in members {
            let (_, writer) = self.outline.streams.entry(Source::Rank(member)).or_default();
            *writer = number.max(*writer);
        }
        if incarnation > self.outline.fence {
            (self.outline.fence, self.outline.finished) = (incarnation, false);
            self.outline.rewound = rewound.iter().copied().collect();
            for source in rewound.iter().copied().map(Source::Rank) {
                self.trim(source, u64::MAX, &[]);
                self.outline.streams.entry(source).and_modify(|(end, _)| *end = Mark::default());
            }
        }
    }

    fn append(
        &mut self,
        source: Source,
        writer: IncarnationNumber,
        delivered: Option<Delivered>,
        payload: Bytes,
    ) -> Applied {
        let Ok(run) = Run::parse(payload) else { return Applied::Malformed };
        let end = match self.admit(source, writer, run.start.next) {
            Ok(end) => end,
            Err(refusal) => return refusal,
        };
        let Some(fresh) = run.select(end.next..u64::MAX) else { return Applied::Duplicate };
        self.push(source, delivered, fresh);
        Applied::Changed
    }

    fn skip(&mut self, source: Source, writer: IncarnationNumber, first: u64, to: Mark) -> Applied {
        match self.admit(source, writer, first) {
            Err(refusal) => return refusal,
            Ok(end) if to.next <= end.next => return Applied::Duplicate,
            Ok(end) => *end = to,
        }
        self.outline.is_a_relay = true;
        Applied::Changed
    }

    /// The end of the stream, if this writer may add to it from fragment `first` on.
    fn admit(
        &mut self,
        source: Source,
        writer: IncarnationNumber,
        first: u64,
    ) -> Result<&mut Mark, Applied> {
        let (end, newest_writer) = self.outline.streams.entry(source).or_default();
        if writer < *newest_writer {
            return Err(Applied::Refused);
        }
        *newest_writer = writer;
        if first > end.next { Err(Applied::Gap) } else { Ok(end) }
    }

    /// They need not follow one another: what lies between was in the savepoint's image.
    fn add_saved(&mut self, payload: Bytes) -> Applied {
        let Ok(runs) = fragment::runs(payload) else { return Applied::Malformed };
        for run in runs {
            let Some(first) = fragment::fragments(&run.bytes).next() else { continue };
            let sender = Rank(first.header.envelope.source);
            let source = Source::Rank(sender);
            if awaits_saved(&self.outline, sender) && run.start.next >= self.end(source).next {
                self.push(source, None, run);
            }
        }
        Applied::Changed
    }

    fn push(&mut self, source: Source, delivered: Option<Delivered>, run: Run) {
        self.outline.streams.entry(source).or_default().0 = run.end;
        self.insert(self.outline.next_place, source, delivered, run);
        self.outline.next_place = self.outline.next_place.saturating_add(1);
    }

    pub fn insert(&mut self, place: u64, source: Source, delivered: Option<Delivered>, run: Run) {
        if self.runs.contains_key(&place) || self.places.contains_key(&(source, run.end.next)) {
            return;
        }
        let len = run.bytes.len() as u64 + RUN_OVERHEAD_BYTES;
        self.places.insert((source, run.end.next), place);
        self.unspilled.insert(place);
        let (numbers, messages) = (run.numbers(), run.messages);
        let contents = Contents::Memory(run);
        let messages_before = self.messages;
        self.messages += if matches!(source, Source::Rank(_)) { messages } else { 0 };
        self.runs.insert(
            place,
            Stored { source, delivered, numbers, messages, messages_before, len, contents },
        );
        self.bytes += len;
        self.memory_bytes += len;
    }

    /// About how many messages of ranks have come since this place.
    pub fn messages_from(&self, place: u64) -> u64 {
        self.runs_from(place).next().map_or(0, |(_, first)| self.messages - first.messages_before)
    }

    /// The first fragment of a run that is seen not to agree with what its stream has. Hashes are
    /// chained, so a comparison at the stream's end covers all that came before.
    pub fn first_difference(
        &self,
        source: Source,
        writer: IncarnationNumber,
        run: &[u8],
    ) -> Option<Header> {
        let (end, newest_writer) = *self.outline.streams.get(&source)?;
        let is_fenced = source == Source::Determinants && writer < self.outline.fence;
        if writer < newest_writer || is_fenced {
            return None;
        }
        let headers = || fragment::fragments(run).map(|fragment| fragment.header);
        let repeated = || headers().take_while(|header| header.seq < end.next);
        let differs = |header: &Header| {
            let known = Some(end).filter(|end| end.next == header.end().next);
            let known = known.or_else(|| self.mark_in_memory(source, header.seq));
            known.is_some_and(|known| known != header.end())
        };
        match repeated().last() {
            // A replay that has strayed may block before it gets to the end.
            Some(last) => differs(&last).then(|| repeated().find(differs))?,
            None => headers().next().filter(|first| first.seq == end.next && first.start() != end),
        }
    }

    fn mark_in_memory(&self, source: Source, seq: u64) -> Option<Mark> {
        let Contents::Memory(run) = &self.run_at(source, seq)?.contents else { return None };
        let header = fragment::fragments_from(&run.bytes, seq).next()?.header;
        (header.seq == seq).then(|| header.end())
    }

    /// Keeps the newest two, and of the log what the older of them needs.
    fn add_image(&mut self, record: &ImageRecord) {
        self.outline.newest_image = Some(record.id);
        self.outline.images_committed = self.outline.images_committed.saturating_add(1);
        let older = self.outline.images.pop();
        if let Some(older) = &older {
            self.trim_to(&older.cut);
        }
        self.outline.images = older.into_iter().chain([record.clone()]).collect();
    }

    fn trim_to(&mut self, cut: &Cut) {
        self.outline.trimmed = true;
        self.trim(Source::Determinants, cut.determinants, &[]);
        self.trim(Source::Input, cut.input.fragment, &[]);
        for &(sender, mark) in &cut.consumed {
            let parked = cut.parked.iter().filter(|(rank, _)| *rank == sender);
            let parked: Vec<_> = parked.map(|(_, fragments)| fragments.clone()).collect();
            self.trim(Source::Rank(sender), mark.next, &parked);
        }
    }

    /// Drops the runs that end by `next`, but for those that touch `parked`, which is in order.
    fn trim(&mut self, source: Source, next: u64, parked: &[Range<u64>]) {
        let old = self.places.range((source, 0)..=(source, next));
        for place in old.map(|(_, place)| *place).collect::<Vec<_>>() {
            let numbers = &self.runs[&place].numbers;
            let nearest =
                parked.get(parked.partition_point(|fragments| fragments.end <= numbers.start));
            if nearest.is_some_and(|fragments| fragments.start < numbers.end) {
                continue;
            }
            self.places.remove(&(source, numbers.end));
            if let Some(stored) = self.runs.remove(&place) {
                self.bytes -= stored.len;
                self.memory_bytes -= if self.unspilled.remove(&place) { stored.len } else { 0 };
            }
        }
    }

    /// Moves the oldest runs to disk until the rest fit in `limit_bytes`.
    pub fn spill(&mut self, limit_bytes: u64, spill: &mut dyn Spill) -> io::Result<()> {
        while self.memory_bytes > limit_bytes
            && let Some(stored) = self.unspilled.first().and_then(|place| self.runs.get_mut(place))
        {
            if let Contents::Memory(run) = &stored.contents {
                stored.contents = Contents::Disk(spill.store(&run.bytes)?);
            }
            self.memory_bytes -= stored.len;
            self.unspilled.pop_first();
        }
        Ok(())
    }

    /// `opening` is `None` for a copy that is still being filled, and so may lack any run.
    pub fn check_invariants(&self, opening: Option<Opening>) {
        let Outline { streams, images, next_place, trimmed, .. } = &self.outline;
        assert!(images.len() <= 2 && images.is_sorted_by(|older, newer| older.id < newer.id));
        let can_replay = opening.is_some()
            && self.outline.rewound.is_empty()
            && !self.outline.is_a_relay
            && images.first().is_none_or(|older| Some(older.id) > self.outline.abandoned)
            && (!images.is_empty() || (!trimmed && opening != Some(Opening::Saved)));
        let check_gap = |source, gap: Range<u64>| {
            let is_lost = can_replay && !gap.is_empty() && self.is_needed(source, &gap);
            assert!(
                !is_lost,
                "a replay needs fragments {gap:?} of {source:?}, which the log lacks"
            );
            assert!(gap.start <= gap.end, "runs of {source:?} overlap, or pass its end");
        };
        let (mut places, mut counted) = (self.places.iter().peekable(), (0, 0, 0, 0));
        for (&source, (end, _)) in streams {
            let (mut next, mut arrived) = (0, None);
            while let Some((key, place)) = places.next_if(|(key, _)| key.0 == source) {
                let Stored { numbers, len, contents, .. } = &self.runs[place];
                assert!(key.1 == numbers.end && arrived < Some(place) && place < next_place);
                check_gap(source, next..numbers.start);
                (next, arrived) = (numbers.end, Some(place));
                let held = u64::from(matches!(contents, Contents::Memory(_)));
                counted =
                    (counted.0 + 1, counted.1 + held, counted.2 + len, counted.3 + held * len);
            }
            check_gap(source, next..end.next);
        }
        let unspilled = self.unspilled.len() as u64;
        assert_eq!(counted, (self.runs.len(), unspilled, self.bytes, self.memory_bytes));
    }

    /// Whether a replay from the older image, or from the start if there is none, reads any of these.
    fn is_needed(&self, source: Source, fragments: &Range<u64>) -> bool {
        let start = Cut::default();
        let cut = self.outline.images.first().map_or(&start, |image| &image.cut);
        match source {
            Source::Determinants => fragments.end > cut.determinants,
            Source::Input => fragments.end > cut.input.fragment,
            Source::Output(..) => false,
            Source::Rank(sender) => {
                let consumed = cut.consumed.iter().find(|(rank, _)| *rank == sender);
                let mut parked = cut.parked.iter().filter(|(rank, _)| *rank == sender);
                fragments.end > consumed.map_or(0, |(_, mark)| mark.next)
                    || parked
                        .any(|(_, kept)| kept.start < fragments.end && fragments.start < kept.end)
            }
        }
    }

    pub fn end(&self, source: Source) -> Mark {
        self.outline.streams.get(&source).map(|(end, _)| *end).unwrap_or_default()
    }

    pub fn past(&self) -> Past {
        let of_a_sender = |(source, (end, writer)): (&Source, &(Mark, IncarnationNumber))| {
            if let Source::Rank(sender) = source {
                Some((*sender, (end.next, *writer)))
            } else {
                None
            }
        };
        Past {
            images: self.outline.images.clone(),
            determinants: self.end(Source::Determinants),
            trimmed: self.outline.trimmed,
            abandoned: self.outline.abandoned,
            is_resumed: self.outline.is_resumed,
            awaits_cut: !self.outline.rewound.is_empty(),
            senders: self.outline.streams.iter().filter_map(of_a_sender).collect(),
        }
    }

    /// The runs from `place` on, in order of arrival.
    pub fn runs_from(&self, place: u64) -> impl Iterator<Item = (u64, &Stored)> {
        self.runs.range(place..).map(|(place, stored)| (*place, stored))
    }

    /// The run that holds fragment `seq`, or else the next one that is kept.
    pub fn run_at(&self, source: Source, seq: u64) -> Option<&Stored> {
        let after = (source, seq.checked_add(1)?)..=(source, u64::MAX);
        self.runs.get(self.places.range(after).next()?.1)
    }

    /// The first of the `wanted` fragments, end to end. Empty if they have been trimmed.
    pub fn excerpt(&self, source: Source, mut wanted: Range<u64>) -> io::Result<Bytes> {
        let mut bytes = Vec::new();
        while bytes.len() < RUN_BYTES
            && let Some(stored) = self.run_at(source, wanted.start)
            && stored.numbers.contains(&wanted.start)
            && let Some(run) = stored.load()?.select(wanted.clone())
        {
            bytes.extend_from_slice(&run.bytes);
            wanted.start = run.end.next;
        }
        Ok(bytes.into())
    }
}
