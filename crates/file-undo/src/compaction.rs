//! Keeping the journal small. The intervals that begin at no image which is kept are merged into the one
//! before them, which needs only the oldest record of each name and byte.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io;
use std::ops::Range;

use cmde_protocol::SavepointId;
use rangemap::RangeSet;
use rustix::fs::FallocateFlags;

use crate::log::{Durability, Interval, Log};
use crate::place::{attempt_of, present};
use crate::plan::{Aliases, Contents, Plan};
use crate::record::{Append, Entry, Header, Record};
use crate::steps::Sieve;
use crate::take_over::{is_current, locked};
use crate::traces::{PAGE_BYTES, SAMPLES, Sample};
use crate::{FileId, Found, Halt, Place, Point};

/// A larger log is written anew only for so many later ones at once.
const SMALL_LOG_BYTES: u64 = 1 << 20;
const SPARE_LOGS: usize = 8;

/// The rank can go back alone as far as `oldest`, and with all others to `savepoints` or the start.
pub fn compact(
    place: &Place,
    stamp: u64,
    oldest: Point,
    savepoints: Option<&[SavepointId]>,
    durability: Durability,
) -> Result<(), Halt> {
    let _turn = locked(place.directory().join("lock"))?;
    if !is_current(place, stamp)? {
        return Err(Halt::Fenced);
    }
    let all = Interval::all(place)?;
    let is_oldest =
        |header: &Header| header.point == oldest && attempt_of(header.stamp) == attempt_of(stamp);
    let end = Interval::find(&all, is_oldest).unwrap_or(0);
    let is_kept = |Interval { header: Header { point, .. }, number, .. }: &Interval| {
        point.savepoint.is_some_and(|id| savepoints.is_none_or(|kept| kept.contains(&id)))
            && Interval::find(&all, |header| header.point == *point)
                .is_some_and(|first| all[first].number == *number)
    };
    // Another rank's records from an earlier attempt may need a file that this one keeps in a later.
    let is_joined = |last: &Interval, next: &Interval| {
        !is_kept(next) && attempt_of(last.header.stamp) == attempt_of(next.header.stamp)
    };
    let mut dropped = BTreeSet::new();
    for group in all[..end].chunk_by(is_joined) {
        if group.len() > SPARE_LOGS || (group.len() > 1 && group[0].bytes()? < SMALL_LOG_BYTES) {
            dropped.extend(merge(place, group, &all, durability)?);
        }
    }
    if !dropped.is_empty() {
        for interval in Interval::all(place)? {
            for entry in interval.entries()?.0 {
                if let Record::Kept(id) = entry.record {
                    dropped.remove(&id);
                }
            }
        }
    }
    Ok(dropped.into_iter().try_for_each(|id| present(fs::remove_file(place.kept(id))).map(drop))?)
}

/// Returns the kept files that these intervals no longer need.
fn merge(
    place: &Place,
    group: &[Interval],
    all: &[Interval],
    durability: Durability,
) -> io::Result<Vec<FileId>> {
    let (mut plans, mut entries) = (<[Plan; 2]>::default(), Vec::new());
    for interval in group {
        let mut own = interval.entries()?;
        let undoes_it = |later: &Interval| {
            later.number > interval.number
                && later.header.point.number <= interval.header.point.number
        };
        if all.iter().any(undoes_it) {
            // The appends that had to stay have been recorded again.
            own.0
                .retain(|entry| !matches!(entry.record, Record::Removed(_) | Record::Appended(..)));
            for entry in &mut own.0 {
                if let Record::Put(.., checksums) = &mut entry.record {
                    checksums.clear();
                }
            }
        }
        for (plan, is_of_mpi_io) in plans.iter_mut().zip([false, true]) {
            let is_wanted = |entry: &Entry| entry.is_of_mpi_io == is_of_mpi_io;
            plan.add(interval, &own, &Aliases::default(), is_wanted);
        }
        entries.extend(own.0);
    }
    let mut sieve = Sieve::default();
    entries.retain(|entry| sieve.keeps(&entry.record, &plans[0]));
    keep_last_occupants(&mut entries, &plans, place.rank);
    let aliases = Aliases::load(place)?;
    let named = plans.iter().flat_map(|plan| plan.names.values().filter_map(|name| name.was.id()));
    let carried = plans.iter().flat_map(|plan| plan.carried.keys().copied());
    let needed = BTreeSet::from_iter(named.chain(carried).map(|id| aliases.newest(id)));
    let is_needed = |id: &FileId| needed.contains(&aliases.newest(*id));
    let has_gone = |id: &FileId| {
        !is_needed(id)
            && plans.iter().any(|plan| plan.files.get(id).is_some_and(|file| file.is_removed))
    };
    let (mut dropped, mut held) = (Vec::new(), BTreeMap::<u64, RangeSet<u64>>::new());
    let mut samples_left = SAMPLES;
    for (plan, is_of_mpi_io) in plans.iter().zip([false, true]) {
        let mut add = |record| entries.push(Entry { is_of_mpi_io, record });
        plan.unfollowed.iter().for_each(|cause| add(Record::Unfollowed(cause.clone())));
        if let Some((since, path)) = &plan.disturbed {
            add(Record::Disturbed { path: path.into(), since: *since });
        }
        for (path, name) in &plan.names {
            let (order, was) = (name.order, name.was.clone());
            add(Record::Name { path: path.into(), order, was, is_carried: false });
        }
        for (&id, altered) in plan.altered.iter().filter(|(id, _)| !has_gone(id)) {
            for aspect in altered.aspects.iter().cloned() {
                let (order, before) = (altered.order.1, altered.before.clone());
                add(Record::Attribute { id, order, aspect, before });
            }
        }
        for (&id, path) in &plan.carried {
            let was = crate::record::Was::File { id, attributes: Default::default() };
            add(Record::Name { path: path.into(), order: u64::MAX, was, is_carried: true });
        }
        for &(_, id) in &plan.kept {
            if is_needed(&id) { add(Record::Kept(id)) } else { dropped.push(id) }
        }
        for (&id, contents) in plan.files.iter().filter(|(id, _)| !has_gone(id)) {
            restate(id, contents, &mut held, &mut add)?;
            restate_samples(id, contents, plan.samples(id), &mut samples_left, &mut add);
        }
    }
    entries.push(Entry { is_of_mpi_io: false, record: Record::Sealed });
    let (first, last) = (&group[0], &group[group.len() - 1]);
    let header = Header { through: last.number.max(last.header.through), ..first.header.clone() };
    Log::create(place, first.number, durability, &header, &entries)?;
    let merged = first.number..=header.through;
    let is_later = |number: &u64| merged.contains(number) && *number > first.number;
    for number in place.numbers("log")?.into_iter().filter(is_later) {
        fs::remove_file(place.numbered("log", number))?;
    }
    for number in place.numbers("held")?.into_iter().filter(|number| merged.contains(number)) {
        let path = place.numbered("held", number);
        match held.get(&number) {
            None => fs::remove_file(path)?,
            Some(used) => free_all_but(&File::options().write(true).open(path)?, used)?,
        }
    }
    Ok(dropped)
}

/// Keeps each name's last [`Record::Leaves`]. Of the marks of a script's changes beside a step, one is kept
/// between any two other records.
fn keep_last_occupants(entries: &mut Vec<Entry>, plans: &[Plan; 2], rank: u32) {
    let mut later = BTreeSet::new();
    entries.reverse();
    entries.retain_mut(|Entry { is_of_mpi_io, record }| {
        let Record::Leaves(path, occupants) = record else { return true };
        // After an undo, it is no longer known what is under the name.
        let traces = plans[usize::from(*is_of_mpi_io)].traces.get(&rank);
        occupants.is_open |= traces.is_none_or(|(_, own)| own.name(path.as_ref()).is_none());
        later.insert(path.clone())
    });
    entries.reverse();
    let is_a_mark = |entry: &Entry| matches!(entry.record, Record::ChangedBesideStep);
    entries.dedup_by(|one, other| is_a_mark(one) && is_a_mark(other));
}

/// `held` gets the bytes that the records refer to, by interval.
fn restate(
    id: FileId,
    contents: &Contents,
    held: &mut BTreeMap<u64, RangeSet<u64>>,
    add: &mut impl FnMut(Record),
) -> io::Result<()> {
    if let Some(((_, order), len)) = contents.first {
        let paths = contents.paths.iter().map(|path| Some(path.into()));
        let paths = paths.chain(contents.paths.is_empty().then_some(None));
        paths.for_each(|path| {
            add(Record::File { id, path, order, len, modified: contents.modified })
        });
    }
    for piece in contents.pieces() {
        let (interval, offset, range) = (piece.interval, piece.offset, piece.range);
        held.entry(interval).or_default().insert(offset..offset + (range.end - range.start));
        add(Record::Held { id, order: piece.order.1, range, interval, offset });
    }
    for range in contents.wrote.values().flat_map(RangeSet::iter) {
        add(Record::Wrote(id, range.clone()));
    }
    contents.cuts.iter().for_each(|&(len, _)| add(Record::Truncated(id, len)));
    contents.left_from.into_iter().for_each(|start| add(Record::LeftFrom(id, start)));
    contents.is_linked.then(|| add(Record::Linked(id)));
    contents.is_mapped.then(|| add(Record::Mapped(id)));
    runs(id, contents)?.into_iter().for_each(|append| add(Record::Appended(id, append)));
    contents.is_removed.then(|| add(Record::Removed(id)));
    Ok(())
}

/// Ends the samples that earlier logs have of the bytes that were changed, and gives up to `left` new ones.
fn restate_samples(
    id: FileId,
    contents: &Contents,
    samples: Vec<(u64, Sample)>,
    left: &mut usize,
    add: &mut impl FnMut(Record),
) {
    let wrote = contents.wrote.values().flat_map(RangeSet::iter).cloned();
    let cut = contents.truncated().map(|len| len..u64::MAX);
    wrote.chain(cut).for_each(|bytes| add(Record::Put(id, bytes, Vec::new())));
    let samples = &samples[..samples.len().min(*left)];
    *left -= samples.len();
    for row in samples.chunk_by(|(start, one), (next, _)| {
        one.range(*start).end == *next && next % PAGE_BYTES == 0
    }) {
        let (first, (start, last)) = (row[0].0, row[row.len() - 1]);
        let checksums = row.iter().map(|(_, sample)| sample.checksums).collect();
        add(Record::Put(id, first..last.range(start).end, checksums));
    }
}

/// The file's appends, of which those that lie end to end are made one.
fn runs(id: FileId, contents: &Contents) -> io::Result<Vec<Append>> {
    let mut appends = Vec::from_iter(contents.appends.iter().map(|(.., append)| append.clone()));
    let is_it = |file: &File| Found::of(file).is_ok_and(|found| found.id() == Some(id));
    let is_plain = contents.wrote.is_empty() && contents.truncated().is_none();
    let regular =
        contents.paths.iter().filter(|path| path.is_file() && appends.len() > 1 && is_plain);
    let Some(file) = regular.filter_map(|path| File::open(path).ok()).find(is_it) else {
        return Ok(appends);
    };
    // A search might come upon the appends of later intervals.
    let places: Vec<Option<Range<u64>>> = contents.find_appends(&file, false)?;
    let mut found = Vec::new();
    for (append, place) in std::mem::take(&mut appends).into_iter().zip(places) {
        match place {
            Some(range) if range == append.range() => found.push(append),
            Some(range) => found.push(Append::at(&file, range, append.seen)?),
            // A later interval may have cut it off or overwritten it, and yet be undone.
            None => appends.push(append),
        }
    }
    found.sort_by_key(|append| append.after);
    found.dedup_by(|next, run| {
        let follows = next.after == run.range().end;
        if follows {
            let mut hasher = crc32fast::Hasher::new_with_initial_len(run.checksum, run.len);
            hasher.combine(&crc32fast::Hasher::new_with_initial_len(next.checksum, next.len));
            (run.checksum, run.len) = (hasher.finalize(), run.len + next.len);
        }
        follows
    });
    Ok([found, appends].concat())
}

fn free_all_but(file: &File, used: &RangeSet<u64>) -> io::Result<()> {
    for gap in used.gaps(&(0..file.metadata()?.len())) {
        // Where holes cannot be made, the journal is only larger.
        let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        let _ = rustix::fs::fallocate(file, flags, gap.start, gap.end - gap.start);
    }
    Ok(())
}
