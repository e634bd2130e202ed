//! What the records of several intervals come to. If a name or a byte has several, the oldest applies.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io;
use std::ops::Range;
use std::path::PathBuf;

use rangemap::{RangeMap, RangeSet};

use crate::attributes::{Aspect, Attributes};
use crate::log::Interval;
use crate::place::{Place, load, store};
use crate::record::{Append, Entry, Read, Record, Was};
use crate::traces::{Sample, Traces};
use crate::{FileId, system};

/// For each file that has been replaced by a copy, that copy.
#[derive(Default)]
pub struct Aliases(BTreeMap<FileId, FileId>);

impl Aliases {
    pub fn load(place: &Place) -> io::Result<Self> {
        let ranks = place.all_ranks()?.into_iter();
        let all =
            ranks.map(|rank| load::<Vec<(FileId, FileId)>>(&rank.directory().join("aliases")));
        Ok(Self(all.collect::<io::Result<Vec<_>>>()?.into_iter().flatten().collect()))
    }

    pub fn add(&mut self, place: &Place, original: FileId, copy: FileId) -> io::Result<()> {
        let path = place.directory().join("aliases");
        let mut own: Vec<(FileId, FileId)> = load(&path)?;
        own.push((self.newest(original), copy));
        self.0.extend(own.last().copied());
        store(&path, &own, true)
    }

    /// The file's copies, each of the one before. Without handles, an inode number may come round again.
    fn copies(&self, id: FileId) -> impl Iterator<Item = FileId> {
        std::iter::successors(self.0.get(&id), |id| self.0.get(id)).copied().take(self.0.len())
    }

    pub fn newest(&self, id: FileId) -> FileId {
        self.copies(id).last().unwrap_or(id)
    }

    /// The files of which this one is the newest copy.
    pub fn originals(&self, id: FileId) -> impl Iterator<Item = FileId> {
        self.0.keys().copied().filter(move |&original| self.newest(original) == id)
    }

    pub fn is_a_copy(&self, id: FileId) -> bool {
        self.0.values().any(|&copy| copy == id)
    }

    /// A copy has a claim of its own, whose versions start again.
    fn order(&self, id: FileId, version: u64) -> Order {
        (-(self.copies(id).count() as i64), version)
    }
}

type Order = (i64, u64);

pub struct Name {
    pub order: u64,
    pub was: Was,
    /// Whose record it is, unless several ranks have one.
    pub rank: Option<u32>,
}

/// What has been done to the attributes of one file or directory.
pub struct Altered {
    pub order: Order,
    pub aspects: BTreeSet<Aspect>,
    pub before: Attributes,
}

#[derive(Clone)]
pub struct Piece {
    pub order: Order,
    pub range: Range<u64>,
    pub rank: u32,
    pub interval: u64,
    pub offset: u64,
}

/// What has been done to the contents of one file.
#[derive(Default)]
pub struct Contents {
    pub paths: BTreeSet<PathBuf>,
    /// Its length before.
    pub first: Option<(Order, u64)>,
    /// Its time of change before, in seconds and nanoseconds.
    pub modified: Option<(i64, i64)>,
    pieces: Vec<Piece>,
    /// By rank.
    pub wrote: BTreeMap<u32, RangeSet<u64>>,
    /// The lengths that it has been cut to, each with its rank. One may lie within an append.
    pub cuts: BTreeSet<(u64, u32)>,
    /// Each append with its rank, and the stamp of the incarnation that has made it.
    pub appends: Vec<(u32, u64, Append)>,
    pub left_from: Option<u64>,
    pub is_mapped: bool,
    pub is_linked: bool,
    pub is_removed: bool,
    /// The intervals that have used it and that no undo has taken back since, by rank and number.
    users: BTreeSet<(u32, u64)>,
}

#[derive(Default)]
pub struct Plan {
    /// A directory comes before what is in it.
    pub names: BTreeMap<PathBuf, Name>,
    /// The files that other ranks' undo needs, with where they were.
    pub carried: BTreeMap<FileId, PathBuf>,
    pub files: BTreeMap<FileId, Contents>,
    /// The files in the journal, by rank and by the id under which each was kept.
    pub kept: BTreeSet<(u32, FileId)>,
    pub altered: BTreeMap<FileId, Altered>,
    pub unfollowed: Option<String>,
    /// By rank, with the stamp of the incarnation that has left them, which is its last.
    pub traces: BTreeMap<u32, (u64, Traces)>,
    /// By rank, the number of its first interval.
    firsts: BTreeMap<u32, u64>,
    /// The last change by another program to what had been left before these intervals.
    pub disturbed: Option<(u64, PathBuf)>,
}

impl Plan {
    /// Each rank's intervals must be added oldest first.
    pub fn add(
        &mut self,
        interval: &Interval,
        (entries, is_whole): &(Vec<Entry>, bool),
        aliases: &Aliases,
        is_wanted: impl Fn(&Entry) -> bool,
    ) {
        let (rank, stamp) = (interval.place.rank, interval.header.stamp);
        let first = *self.firsts.entry(rank).or_insert(interval.number);
        let (last, traces) = self.traces.entry(rank).or_default();
        if std::mem::replace(last, stamp) != stamp {
            // An undo has come between. If it went back as far as this one will, the samples stay: those
            // bytes must be as they were before.
            let undone_from = Some(interval.header.point.number).filter(|&number| number > first);
            traces.forget_names_and_samples_from(undone_from.unwrap_or(u64::MAX));
            let is_undone =
                |&(by, number): &(u32, u64)| by == rank && number >= interval.header.point.number;
            self.files
                .values_mut()
                .for_each(|contents| contents.users.retain(|user| !is_undone(user)));
        }
        for entry in entries.iter().filter(|entry| is_wanted(entry)) {
            self.add_record(interval, &entry.record, *is_whole, aliases);
        }
        if !is_whole {
            self.traces.remove(&rank);
        }
    }

    fn add_record(
        &mut self,
        interval: &Interval,
        record: &Record,
        is_whole: bool,
        aliases: &Aliases,
    ) {
        let (rank, stamp) = (interval.place.rank, interval.header.stamp);
        let mut wrote = |id, range: Range<u64>| {
            let contents = self.files.entry(aliases.newest(id)).or_default();
            contents.wrote.entry(rank).or_default().insert(range)
        };
        match *record {
            Record::Wrote(id, ref range) if !range.is_empty() => wrote(id, range.clone()),
            Record::Overwrites(id) if !is_whole => wrote(id, 0..u64::MAX),
            Record::Name { ref path, order, ref was, is_carried } => {
                let was = match *was {
                    Was::File { id, ref attributes } => {
                        Was::File { id: aliases.newest(id), attributes: attributes.clone() }
                    }
                    _ => was.clone(),
                };
                self.carried.extend(was.id().filter(|_| is_carried).map(|id| (id, path.into())));
                let new = || Name { order, was: was.clone(), rank: Some(rank) };
                let name = self.names.entry(path.into()).or_insert_with(new);
                name.rank = name.rank.filter(|&known| known == rank);
                if order < name.order {
                    (name.order, name.was) = (order, was);
                }
            }
            Record::Put(id, ref bytes, ref checksums) => {
                self.traces_of(rank).put(aliases.newest(id), bytes, checksums, interval.number)
            }
            Record::Leaves(ref path, ref occupants) => {
                self.traces_of(rank).leave(path.as_ref(), occupants.clone(), 0)
            }
            Record::Disturbed { ref path, since } if since >= self.firsts[&rank] => {
                self.unfollowed.get_or_insert_with(|| {
                    format!("another program has changed {} after the job had", path.display())
                });
            }
            Record::Disturbed { ref path, since } => {
                self.disturbed = self.disturbed.take().max(Some((since, path.into())))
            }
            Record::Attribute { id, order, ref aspect, ref before } => {
                let order = aliases.order(id, order);
                let first = || Altered { order, aspects: BTreeSet::new(), before: before.clone() };
                let altered = self.altered.entry(aliases.newest(id)).or_insert_with(first);
                altered.aspects.insert(aspect.clone());
                if order < altered.order {
                    (altered.order, altered.before) = (order, before.clone());
                }
            }
            Record::Kept(id) => _ = self.kept.insert((rank, id)),
            Record::Removed(id) => self.contents(id, aliases).is_removed = true,
            Record::File { id, ref path, order, len, modified } => {
                let (order, contents) = (aliases.order(id, order), self.contents(id, aliases));
                // Without handles, a new file may have the id of one that has gone.
                contents.is_removed &= path.is_none();
                contents.paths.extend(path.iter().map(PathBuf::from));
                contents.users.insert((rank, interval.number));
                if contents.first.is_none_or(|(known, _)| order < known) {
                    (contents.first, contents.modified) = (Some((order, len)), modified);
                }
            }
            Record::Held { id, order, ref range, interval, offset } => {
                let (order, range) = (aliases.order(id, order), range.clone());
                let piece = Piece { order, range, rank, interval, offset };
                self.contents(id, aliases).pieces.push(piece)
            }
            Record::Linked(id) => self.contents(id, aliases).is_linked = true,
            Record::LeftFrom(id, start) => lower(&mut self.contents(id, aliases).left_from, start),
            Record::Mapped(id) => self.contents(id, aliases).is_mapped = true,
            Record::Truncated(id, len) => _ = self.contents(id, aliases).cuts.insert((len, rank)),
            Record::Appended(id, ref append) => {
                self.traces_of(rank).put(aliases.newest(id), &(append.after..u64::MAX), &[], 0);
                self.contents(id, aliases).appends.push((rank, stamp, append.clone()))
            }
            Record::Unfollowed(ref cause) => _ = self.unfollowed.get_or_insert(cause.clone()),
            Record::Wrote(..)
            | Record::Overwrites(_)
            | Record::Used { .. }
            | Record::Progress(_)
            | Record::Released
            | Record::NotAlone(_)
            | Record::Answer { .. }
            | Record::Seen(..)
            | Record::Read(..)
            | Record::Listed(..)
            | Record::Stepped(_)
            | Record::ChangedBesideStep
            | Record::Sealed => {}
        }
    }

    /// What each rank has last written to the file, in the pages that no other rank may have changed.
    pub fn samples(&self, id: FileId) -> Vec<(u64, Sample)> {
        let Some(contents) = self.files.get(&id).filter(|contents| !contents.is_mapped) else {
            return Vec::new();
        };
        let mut samples = Vec::new();
        for (rank, (_, traces)) in
            contents.wrote.keys().filter_map(|rank| self.traces.get_key_value(rank))
        {
            let own = traces.samples(id, &(0..u64::MAX));
            if own.is_empty() {
                continue;
            }
            let cuts = contents.cuts.iter().map(|(len, by)| (by, *len));
            let ends =
                cuts.chain(contents.appends.iter().map(|(by, _, append)| (by, append.after)));
            let end =
                ends.filter(|(by, _)| *by != rank).map(|(_, end)| end).min().unwrap_or(u64::MAX);
            let others = contents.wrote.iter().filter(|(by, _)| *by != rank);
            let others = RangeSet::from_iter(others.flat_map(|(_, wrote)| wrote.iter().cloned()));
            let is_own = |range: Range<u64>| range.end <= end && !others.overlaps(&range);
            let own = own.into_iter().map(|(start, sample, _)| (start, sample));
            samples.extend(own.filter(|(start, sample)| is_own(sample.range(*start))));
        }
        samples
    }

    fn contents(&mut self, id: FileId, aliases: &Aliases) -> &mut Contents {
        self.files.entry(aliases.newest(id)).or_default()
    }

    fn traces_of(&mut self, rank: u32) -> &mut Traces {
        &mut self.traces.entry(rank).or_default().1
    }
}

fn lower(lowest: &mut Option<u64>, value: u64) {
    *lowest = Some(lowest.map_or(value, |lowest| lowest.min(value)));
}

impl Contents {
    /// Before any bytes that are to be taken back. Another job's undo, or a log's rotation, may have made
    /// the file shorter since the first record. An append then begins lower than the job's own cuts explain.
    pub fn first_len(&self) -> u64 {
        let starts = self.appends.iter().map(|(.., append)| append.after);
        let lower = starts.filter(|&start| start < self.truncated().unwrap_or(u64::MAX));
        lower.chain(self.left_from).fold(self.first.map_or(0, |(_, len)| len), u64::min)
    }

    pub fn has_only_appends(&self) -> bool {
        self.wrote.is_empty() && self.cuts.is_empty() && !self.appends.is_empty()
    }

    /// Whether it has at most been appended to, and an earlier undo has taken that back.
    pub fn is_settled(&self) -> bool {
        self.users.is_empty() && self.wrote.is_empty() && self.cuts.is_empty()
    }

    /// The shortest that it has been cut to.
    pub fn truncated(&self) -> Option<u64> {
        self.cuts.first().map(|&(len, _)| len)
    }

    /// The length that a replay of this read finds, if appends that it has yet to make are hidden from it.
    pub fn length_in_replay(&self, read: &Read) -> Option<u64> {
        let mut appends = self.appends.iter().map(|(.., append)| append);
        appends.find(|append| read.hides_appends && append.after >= read.len).map(|next| next.seen)
    }

    /// Whether any of these bytes was neither in the file before, nor written by the job. Zeros are nobody's.
    pub fn has_others_bytes(&self, file: &File, bytes: Range<u64>) -> io::Result<bool> {
        let appended = self.appends.iter().map(|(.., append)| append.range());
        let wrote = self.wrote.values().flat_map(RangeSet::iter).cloned();
        let own = appended.chain(wrote).chain(Some(0..self.first_len()));
        let own = RangeSet::from_iter(own.filter(|range| !range.is_empty()));
        for block in own.gaps(&bytes).flat_map(|gap| system::data_blocks(file, gap)) {
            if system::read(file, block)?.iter().any(|&byte| byte != 0) {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Of the bytes that the file had, each from its oldest record, in the order of the file.
    pub fn pieces(&self) -> Vec<Piece> {
        let mut oldest_first = self.pieces.clone();
        oldest_first.sort_by_key(|piece| piece.order);
        let (mut covered, mut pieces) = (RangeSet::new(), Vec::new());
        covered.insert(self.first_len()..u64::MAX);
        for piece in oldest_first.into_iter().filter(|piece| !piece.range.is_empty()) {
            pieces.extend(covered.gaps(&piece.range).map(|range| Piece {
                offset: piece.offset + (range.start - piece.range.start),
                range,
                ..piece
            }));
            covered.insert(piece.range);
        }
        pieces.sort_by_key(|piece| piece.range.start);
        pieces
    }

    /// Where each append is in `file`. One that was never made, or has been cut off, is nowhere. So is
    /// one that another writer's has pushed on, unless it `may_search`.
    pub fn find_appends(
        &self,
        file: &File,
        may_search: bool,
    ) -> io::Result<Vec<Option<Range<u64>>>> {
        let (len, mut takers) = (file.metadata()?.len(), RangeMap::new());
        let (mut places, mut displaced) = (vec![None; self.appends.len()], Vec::new());
        // The latest go first: an earlier incarnation's may have been cut off, and made again.
        let mut latest_first = Vec::from_iter(self.appends.iter().enumerate());
        latest_first.sort_by_key(|(_, (_, stamp, _))| Reverse(*stamp));
        for (number, &(rank, stamp, ref append)) in latest_first {
            let range = append.range();
            let is_there = !range.is_empty()
                && range.end <= len
                && system::checksum(file, range.clone())? == append.checksum;
            match takers.get(&range.start) {
                // Of a run, the end may have been made again.
                None if is_there => places[number] = takers.gaps(&range).next(),
                Some(&(taker, later)) if is_there && taker == rank && later > stamp => {}
                _ => displaced.extend((may_search && append.len > 0).then_some((number, append))),
            }
            takers.extend(places[number].clone().map(|place| (place, (rank, stamp))));
        }
        let mut taken = RangeSet::from_iter(takers.into_iter().map(|(place, _)| place));
        for (number, append) in displaced.into_iter().filter(|(_, append)| append.len <= len) {
            places[number] = find(file, append, len - append.len, &taken)?;
            taken.extend(places[number].clone());
        }
        Ok(places)
    }
}

/// The first place that is not `taken`, and that begins no later than `last`.
fn find(
    file: &File,
    append: &Append,
    last: u64,
    taken: &RangeSet<u64>,
) -> io::Result<Option<Range<u64>>> {
    let starts = append.after..last + 1;
    if starts.is_empty() {
        return Ok(None);
    }
    for block in taken.gaps(&starts).flat_map(system::blocks) {
        let bytes = system::read(file, block.start..block.end - 1 + append.head.len() as u64)?;
        let mut from = 0;
        while let Some(found) = memchr::memmem::find(&bytes[from..], &append.head) {
            let start = block.start + (from + found) as u64;
            let range = start..start + append.len;
            if !taken.overlaps(&range) && system::checksum(file, range.clone())? == append.checksum
            {
                return Ok(Some(range));
            }
            from += found + 1;
        }
    }
    Ok(None)
}
