//! One copy of a channel. Copies that apply the same entries are the same.

use std::collections::BTreeMap;
use std::io;
use std::ops::Range;

use bytes::Bytes;
use cmde_protocol::channel::{Cut, Entry, ImageRecord, Past, Source};
use cmde_protocol::piece::{self, Mark, Run};
use cmde_protocol::{ImageId, Incarnation};

use crate::spill::{Spill, Spilled};

/// What keeping a run costs beyond its bytes.
const RUN_OVERHEAD_BYTES: u64 = 256;

pub struct Stored {
    pub source: Source,
    pub delivered: Option<Incarnation>,
    pub numbers: Range<u64>,
    pub messages: u64,
    len: u64,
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

#[derive(Default)]
struct Stream {
    end: Mark,
    /// The newest incarnation that has written to it.
    writer: Incarnation,
    /// Each run's place in the log, by the number after its last piece.
    places: BTreeMap<u64, u64>,
}

#[derive(Debug, PartialEq)]
pub enum Applied {
    Changed,
    Duplicate,
    Gap,
    /// From an incarnation that has been replaced.
    Refused,
    /// The stream's history is not the writer's, somewhere before this number.
    Diverged(u64),
    Malformed,
}

#[derive(Default)]
pub struct Log {
    streams: BTreeMap<Source, Stream>,
    /// In order of arrival.
    runs: BTreeMap<u64, Stored>,
    next_place: u64,
    /// Runs before this place are on disk.
    spilled_before: u64,
    pub fence: Incarnation,
    /// At most two, oldest first.
    pub images: Vec<ImageRecord>,
    pub images_committed: u64,
    newest_image: Option<ImageId>,
    trimmed: bool,
    pub finished: bool,
    pub bytes: u64,
    memory_bytes: u64,
}

impl Log {
    pub fn apply(&mut self, incarnation: Incarnation, entry: &Entry, payload: Bytes) -> Applied {
        let is_from_owner =
            !matches!(entry, Entry::Append { source, .. } if *source != Source::Observations);
        if is_from_owner && incarnation < self.fence {
            return Applied::Refused;
        }
        match entry {
            Entry::Append { source, delivered } => {
                return self.append(*source, incarnation, *delivered, payload);
            }
            Entry::Fence if incarnation > self.fence => {
                (self.fence, self.finished) = (incarnation, false)
            }
            Entry::Image(record) if Some(record.id) > self.newest_image => self.add_image(record),
            Entry::DropImage(id) => self.images.retain(|image| image.id != *id),
            Entry::Trim(cursors) => {
                cursors.iter().for_each(|&(source, next)| self.trim(source, next, &[]))
            }
            Entry::Finished => self.finished = true,
            // Sent again after a link broke. It is answered like the first, once that is stable.
            Entry::Fence | Entry::Image(_) => {}
        }
        Applied::Changed
    }

    fn append(
        &mut self,
        source: Source,
        writer: Incarnation,
        delivered: Option<Incarnation>,
        payload: Bytes,
    ) -> Applied {
        let Ok(run) = Run::parse(payload) else { return Applied::Malformed };
        let stream = self.streams.entry(source).or_default();
        if writer < stream.writer {
            return Applied::Refused;
        }
        stream.writer = writer;
        if run.start.next > stream.end.next {
            return Applied::Gap;
        }
        // Hashes are chained, so one comparison at the stream's end covers all that came before.
        let fresh = run.select(stream.end.next..u64::MAX);
        let joint = fresh.as_ref().map_or(run.end, |fresh| fresh.start);
        if joint.next == stream.end.next && joint.hash != stream.end.hash {
            return Applied::Diverged(joint.next);
        }
        let Some(run) = fresh else {
            // A replay that has strayed may block before it gets to the end.
            let is_other =
                self.mark_in_memory(source, run.end.next).is_some_and(|mark| mark != run.end);
            return if is_other { Applied::Diverged(run.end.next) } else { Applied::Duplicate };
        };
        stream.end = run.end;
        stream.places.insert(run.end.next, self.next_place);
        let len = run.bytes.len() as u64 + RUN_OVERHEAD_BYTES;
        let stored = Stored {
            source,
            delivered,
            numbers: run.numbers(),
            messages: run.messages,
            len,
            contents: Contents::Memory(run),
        };
        self.runs.insert(self.next_place, stored);
        self.next_place += 1;
        self.bytes += len;
        self.memory_bytes += len;
        Applied::Changed
    }

    fn mark_in_memory(&self, source: Source, next: u64) -> Option<Mark> {
        let Contents::Memory(run) = &self.run_at(source, next - 1)?.contents else { return None };
        piece::pieces(&run.bytes).map(|piece| piece.header.end()).find(|mark| mark.next == next)
    }

    /// Keeps the newest two, and of the log what the older of them needs.
    fn add_image(&mut self, record: &ImageRecord) {
        self.newest_image = Some(record.id);
        self.images_committed += 1;
        let older = self.images.pop();
        if let Some(older) = &older {
            self.trim_to(&older.cut);
        }
        self.images = older.into_iter().chain([record.clone()]).collect();
    }

    fn trim_to(&mut self, cut: &Cut) {
        self.trimmed = true;
        self.trim(Source::Observations, cut.observations, &[]);
        self.trim(Source::Input, cut.input.piece, &[]);
        for &(sender, mark) in &cut.consumed {
            let parked = cut.parked.iter().filter(|(rank, _)| *rank == sender);
            let parked: Vec<_> = parked.map(|(_, pieces)| pieces.clone()).collect();
            self.trim(Source::Rank(sender), mark.next, &parked);
        }
    }

    /// Drops the runs that end by `next`, but for those that touch `parked`, which is in order.
    fn trim(&mut self, source: Source, next: u64, parked: &[Range<u64>]) {
        let Some(stream) = self.streams.get_mut(&source) else { return };
        let old: Vec<u64> = stream.places.range(..=next).map(|(_, place)| *place).collect();
        for place in old {
            let numbers = &self.runs[&place].numbers;
            let nearest = parked.get(parked.partition_point(|pieces| pieces.end <= numbers.start));
            if nearest.is_some_and(|pieces| pieces.start < numbers.end) {
                continue;
            }
            stream.places.remove(&numbers.end);
            if let Some(stored) = self.runs.remove(&place) {
                self.bytes -= stored.len;
                self.memory_bytes -= if place < self.spilled_before { 0 } else { stored.len };
            }
        }
    }

    /// Moves the oldest runs to disk until the rest fit in `limit_bytes`.
    pub fn spill(&mut self, limit_bytes: u64, spill: &mut dyn Spill) -> io::Result<()> {
        while self.memory_bytes > limit_bytes {
            let Some((place, stored)) = self.runs.range_mut(self.spilled_before..).next() else {
                break;
            };
            if let Contents::Memory(run) = &stored.contents {
                stored.contents = Contents::Disk(spill.store(&run.bytes)?);
            }
            self.memory_bytes -= stored.len;
            self.spilled_before = place + 1;
        }
        Ok(())
    }

    pub fn end(&self, source: Source) -> Mark {
        self.streams.get(&source).map(|stream| stream.end).unwrap_or_default()
    }

    pub fn past(&self) -> Past {
        Past {
            images: self.images.clone(),
            observations: self.end(Source::Observations),
            trimmed: self.trimmed,
        }
    }

    /// The runs from `place` on, in order of arrival.
    pub fn runs_from(&self, place: u64) -> impl Iterator<Item = (u64, &Stored)> {
        self.runs.range(place..).map(|(place, stored)| (*place, stored))
    }

    /// The run that holds piece `seq`, or else the next one that is kept.
    pub fn run_at(&self, source: Source, seq: u64) -> Option<&Stored> {
        let (_, place) = self.streams.get(&source)?.places.range(seq.checked_add(1)?..).next()?;
        self.runs.get(place)
    }
}
