//! How an incarnation takes the rank's files over: the first of an attempt takes all ranks' files
//! back, and a later one its own, if it may go back alone.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::unix::fs::{DirBuilderExt, FileExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::behind::Behind;
use crate::claim::{Footprint, MPI_IO, Use};
use crate::claims::{Claims, Key, REPLAYED};
use crate::log::Interval;
use crate::place::{attempt_of, load, lock_within, open_or_create, present, replace, store};
use crate::plan::{Aliases, Plan};
use crate::record::{Entry, Header, Left, Record};
use crate::recorder::Beginning;
use crate::steps::{Findings, Steps};
use crate::undo::Undo;
use crate::{Halt, Place, Point, Recorder, Settings, system, version_1};

const LOCK_PATIENCE: Duration = Duration::from_secs(10);
/// How long the killed processes of an earlier incarnation are given to go.
const DYING: Duration = Duration::from_secs(1);
/// Others wait for a replay this long, and twice the time that it has to repeat.
const REPLAY_PATIENCE_MS: u64 = 10_000;

/// What an incarnation begins from.
#[derive(Clone, Copy, PartialEq)]
pub enum Origin {
    Start,
    Image(Point),
    /// An image whose files were followed in version 1 of the journal.
    ImageOfVersion1(Point),
}

impl Origin {
    /// Its number is zero if it comes before all of this version's logs.
    pub(crate) fn point(self) -> Point {
        match self {
            Self::Start => Point::default(),
            Self::Image(point) => point,
            Self::ImageOfVersion1(point) => Point { number: 0, ..point },
        }
    }
}

/// What the first incarnation of an attempt tells those of the other ranks.
#[derive(Default, Serialize, Deserialize)]
struct Undone {
    left: Left,
    /// Their hosts may remember names in these that have come back.
    directories: BTreeSet<OsString>,
    /// The tickets of the steps that a script has asked for since the origin.
    steps: BTreeSet<u64>,
}

type Entries = (Vec<Entry>, bool);

pub(crate) fn locked(path: PathBuf) -> Result<File, Halt> {
    let file = open_or_create(&path)?;
    if lock_within(&file, LOCK_PATIENCE) { Ok(file) } else { Err(Halt::Fenced) }
}

/// Stops the rank's earlier incarnations at their next call. Returns whether a process of theirs is left.
fn fence(rank: &Place) -> io::Result<bool> {
    let mut is_any_left = false;
    for path in rank.numbers("alive")?.into_iter().map(|stamp| rank.numbered("alive", stamp)) {
        let file = open_or_create(&path)?;
        // A length needs no room on the disk.
        file.set_len(1).or_else(|_| file.write_all_at(&[1], 0))?;
        match lock_within(&file, DYING) {
            true => _ = fs::remove_file(path),
            false => is_any_left = true,
        }
    }
    Ok(is_any_left)
}

fn read(window: &[Interval]) -> Result<Vec<Entries>, Halt> {
    let entries = window.iter().map(Interval::entries).collect::<io::Result<_>>();
    entries.map_err(|error| Halt::Unsure(format!("its journal cannot be read: {error}")))
}

fn records(entries: &[Entries]) -> impl Iterator<Item = &Record> {
    let own = entries.iter().flat_map(|(entries, _)| entries).filter(|entry| !entry.is_of_mpi_io);
    own.map(|entry| &entry.record)
}

/// Of the steps that a script has asked for.
fn tickets(entries: &[Entries]) -> BTreeSet<u64> {
    let ticket =
        |record: &Record| if let Record::Stepped(ticket) = *record { Some(ticket) } else { None };
    records(entries).filter_map(ticket).collect()
}

struct Taking<'a> {
    place: &'a Place,
    stamp: u64,
    origin: Origin,
    settings: &'a Settings,
    claims: &'a Claims,
}

impl Recorder {
    /// Takes the files back to `origin`. The incarnation's processes must keep the file that it
    /// returns open.
    pub fn take_over(
        place: &Place,
        stamp: u64,
        origin: Origin,
        settings: Settings,
    ) -> Result<(Self, File), Halt> {
        // What it keeps of the user's files is for the user alone.
        let create = || DirBuilder::new().recursive(true).mode(0o700).create(place.directory());
        // Another job's end may take the directory around it away meanwhile.
        create().or_else(|_| create())?;
        let claims = Claims::open(place, stamp)?;
        let taking = Taking { place, stamp, origin, settings: &settings, claims: &claims };
        taking.check_history()?;
        taking.begin_attempt()?;
        let _turn = locked(place.directory().join("lock"))?;
        let all = Interval::all(place)?;
        let beginning = match all.last().map(|last| last.header.stamp) {
            Some(last) if last > stamp => return Err(Halt::Fenced),
            Some(last) if attempt_of(last) == attempt_of(stamp) => taking.go_back_alone(&all)?,
            _ => taking.join_attempt(&all)?,
        };
        let number = match all.last() {
            Some(last) => place.numbers("log")?.last().copied().max(Some(last.header.through)),
            None => None,
        };
        let (point, number) = (origin.point(), number.unwrap_or(0).max(origin.point().number) + 1);
        let (path, beginning) =
            (place.numbered("alive", stamp), Beginning { point, number, ..beginning });
        let alive = locked(path.clone())?;
        Ok((Self::begin(place, stamp, settings, claims, File::open(path)?, beginning)?, alive))
    }
}

impl Taking<'_> {
    fn check_history(&self) -> Result<(), Halt> {
        if self.settings.has_changed_files && Interval::all(self.place)?.is_empty() {
            return Err(Halt::Unsure(format!(
                "it has changed files, and {} has no journal of that: share that directory, or name another with --journal",
                self.place.job.display()
            )));
        }
        Ok(())
    }

    /// Where the rank's records since the origin of an attempt begin. One that has none had ended by
    /// then, or will refuse the origin by itself.
    fn origin_in(&self, all: &[Interval]) -> Option<usize> {
        match self.origin.point() {
            Point { number: 0, .. } => Some(0),
            Point { savepoint, .. } => Interval::find(all, |header| {
                savepoint.is_some() && header.point.savepoint == savepoint
            }),
        }
    }

    /// The same for a rank that was spawned after the origin. What it did in attempts before the origin's
    /// was undone before that began.
    fn origin_of_spawned(&self, all: &[Interval]) -> io::Result<Option<usize>> {
        let own = Interval::all(self.place)?;
        let attempt = match self.origin.point() {
            Point { number: 0, .. } => Some(0),
            _ => self.origin_in(&own).map(|first| attempt_of(own[first].header.stamp)),
        };
        Ok(attempt
            .and_then(|attempt| all.iter().position(|one| attempt_of(one.header.stamp) >= attempt)))
    }

    fn begin_attempt(&self) -> Result<(), Halt> {
        let (marker, attempt) = (self.place.marker(), attempt_of(self.stamp));
        let known = || fs::read_to_string(&marker).ok().and_then(|text| text.parse::<u64>().ok());
        if known() == Some(attempt) {
            return Ok(());
        }
        let _turn = locked(self.place.job.join("lock"))?;
        system::forget_names_in(&self.place.job);
        let earlier = known();
        match earlier {
            Some(newest) if newest > attempt => return Err(Halt::Fenced),
            Some(newest) if newest == attempt => return Ok(()),
            Some(_) => self.go_back_together()?,
            None => {}
        }
        let syncs = self.settings.is_durable && earlier.is_some();
        Ok(replace(&marker, attempt.to_string().as_bytes(), syncs)?)
    }

    fn go_back_together(&self) -> Result<(), Halt> {
        let (mut plan, aliases) = (Plan::default(), Aliases::load(self.place)?);
        let (mut is_in_use, mut since_ms, mut own) = (false, u64::MAX, Vec::new());
        let mut absent = BTreeMap::new();
        for rank in self.place.all_ranks()? {
            is_in_use |= fence(&rank)?;
            let all = Interval::all(&rank)?;
            let first = match rank.rank < self.settings.ranks {
                true => self.origin_in(&all),
                false => self.origin_of_spawned(&all)?,
            };
            let window = &all[first.unwrap_or(all.len())..];
            own = read(window)?;
            for (interval, entries) in window.iter().zip(&own) {
                plan.add(interval, entries, &aliases, |_| true);
            }
            if let Some(first) = window.first() {
                since_ms = since_ms.min(first.header.at_ms);
                absent.extend(first.header.absent.clone());
            }
        }
        let directories =
            plan.names.keys().filter_map(|path| Some(path.parent()?.into())).collect();
        let (place, directory) = (self.place, &self.settings.directory);
        let undo = Undo { place, directory, plan: &plan, aliases, is_in_use, since_ms };
        let findings = Findings::of(records(&own), &plan);
        findings.check_before_undo(|path| absent.contains_key(path.as_os_str()))?;
        let left = self.settle(undo.carry_out()?, absent.into_keys(), true)?;
        findings.check_after_undo(&left, false)?;
        match self.origin {
            Origin::Start => version_1::undo(self.place, None)?,
            Origin::ImageOfVersion1(point) => version_1::undo(self.place, point.savepoint)?,
            Origin::Image(_) => {}
        }
        Behind::withdraw_all(self.place)?;
        let undone = Undone { left, directories, steps: tickets(&own) };
        Ok(store(&self.place.job.join("left"), &undone, true)?)
    }

    /// Puts in the claims what an undo has left. The names in `absent` were left by an earlier one.
    fn settle(
        &self,
        mut left: Left,
        absent: impl Iterator<Item = OsString>,
        is_of_all: bool,
    ) -> Result<Left, Halt> {
        left.names
            .extend(absent.filter(|path| fs::symlink_metadata(path).is_ok()).map(|path| (path, 0)));
        for (path, version) in &mut left.names {
            *version = self.claims.get(Key::name(path.as_ref()))?.version();
        }
        let mut appenders = BTreeMap::<_, u32>::new();
        for ((_, id), _) in left.files.iter().filter(|(_, file)| !file.appends.is_empty()) {
            *appenders.entry(*id).or_default() += 1;
        }
        for (id, count) in appenders {
            self.claims.update(Key::contents(id), |claim| {
                claim.appenders = if is_of_all { count } else { claim.appenders.max(count) };
                Ok(())
            })?;
        }
        Ok(left)
    }

    /// For the rank's first incarnation in an attempt.
    fn join_attempt(&self, all: &[Interval]) -> Result<Beginning, Halt> {
        let Undone { left, directories, steps } = load(&self.place.job.join("left"))?;
        directories.iter().for_each(|directory| system::forget_names_in(directory.as_ref()));
        let Header { open, progress, running_steps, .. } =
            match Interval::find(all, |header| header.point == self.origin.point()) {
                Some(first) => all[first].header.clone(),
                None if all.is_empty() || self.origin.point().number == 0 => Header::default(),
                None => return Err(taken_further_back()),
            };
        let steps = Steps::after_restore(running_steps, steps);
        Ok(Beginning { open, progress, left, steps, ..Beginning::default() })
    }

    fn go_back_alone(&self, all: &[Interval]) -> Result<Beginning, Halt> {
        let is_the_origin = |header: &Header| {
            header.point == self.origin.point()
                && attempt_of(header.stamp) == attempt_of(self.stamp)
        };
        let window = &all[Interval::find(all, is_the_origin).ok_or_else(taken_further_back)?..];
        let is_in_use = fence(self.place)?;
        let (entries, header) = (read(window)?, &window[0].header);
        let (mut plan, aliases) = (Plan::default(), Aliases::load(self.place)?);
        for (interval, entries) in window.iter().zip(&entries) {
            plan.add(interval, entries, &aliases, |entry| !entry.is_of_mpi_io);
        }
        let mut beginning = Beginning {
            open: header.open.clone(),
            owed: header.owed.clone(),
            ..Beginning::default()
        };
        (beginning.progress, beginning.replays_to) = (header.progress, header.replays_to);
        beginning.steps = Steps::after_restore(header.running_steps.clone(), tickets(&entries));
        beginning.answers.counts = header.answered.clone();
        let since_ms = header.at_ms;
        self.check_alone(&entries, &plan, since_ms, &mut beginning)?;
        let (place, directory) = (self.place, &self.settings.directory);
        let undo = Undo { place, directory, plan: &plan, aliases, is_in_use, since_ms };
        // A name that another rank has made again since is no longer hidden.
        let is_still_absent = |(path, version): &(&OsString, &u64)| {
            let path = Path::new(path);
            plan.names.contains_key(path)
                || self.claims.get(Key::name(path)).is_ok_and(|claim| claim.version() == **version)
        };
        let absent = header.absent.iter().filter(is_still_absent).map(|(path, _)| path.clone());
        let findings = Findings::of(records(&entries), &plan);
        findings.check_before_undo(|path| header.absent.contains_key(path.as_os_str()))?;
        beginning.left = self.settle(undo.carry_out()?, absent, false)?;
        findings.check_after_undo(&beginning.left, true)?;
        Ok(beginning)
    }

    /// Applies the rule of [`crate::claim`], and has others wait for the replay.
    fn check_alone(
        &self,
        entries: &[Entries],
        plan: &Plan,
        since_ms: u64,
        beginning: &mut Beginning,
    ) -> Result<(), Halt> {
        let rank = self.place.rank;
        let last = entries.last().map_or(&[][..], |(entries, _)| entries);
        let is_released = last.iter().any(|entry| matches!(entry.record, Record::Released));
        for Entry { is_of_mpi_io, record } in last.iter().filter(|_| !is_released) {
            if let Record::Used { key, usage, .. } = *record {
                beginning.holds.push((key, if *is_of_mpi_io { MPI_IO } else { rank }, usage));
            }
        }
        let holds = std::collections::HashSet::<_>::from_iter(&beginning.holds);
        let mut footprints = BTreeMap::<Key, (Footprint, &Path)>::new();
        let (mut behind, mut read_unseen, has_stepped) =
            (Behind::default(), BTreeSet::new(), !beginning.steps.running().is_empty());
        for record in records(entries) {
            match *record {
                Record::Used { key, usage, version, ref path } => {
                    let (footprint, _) =
                        footprints.entry(key).or_insert((Footprint::default(), path.as_ref()));
                    footprint.add(usage, version, holds.contains(&(key, rank, usage)));
                    read_unseen.extend((usage == Use::Read).then_some(key));
                    match usage {
                        Use::Look | Use::Read => behind.looked.insert(key),
                        Use::Change | Use::Write => behind.changed.insert(key),
                        Use::Add => behind.added.insert(key),
                    };
                }
                Record::Answer { key, number, ref bytes } => {
                    beginning.answers.load(key, number, bytes)
                }
                Record::NotAlone(ref cause) => {
                    let cause = format!("rank {rank} cannot go back alone, since {cause}");
                    return Err(Halt::Conflict(cause));
                }
                Record::Progress(requests) => {
                    beginning.replays_to = beginning.replays_to.max(Some(requests))
                }
                _ => {}
            }
        }
        // The log has these listings, so others may change them.
        let is_logged = |key: &Key, path| *key == Key::listing(path) && !read_unseen.contains(key);
        behind.looked.retain(|key| !is_logged(key, footprints[key].1));
        // An executor that has seen the rank end has recorded how far it had got.
        if !last.iter().any(|entry| matches!(entry.record, Record::Sealed)) {
            behind.read = read_unseen.clone();
            for (&id, contents) in plan.files.iter().filter(|(_, contents)| contents.is_mapped) {
                let names = contents.paths.iter().map(|path| Key::name(path));
                behind.mapped.extend(names.chain([Key::contents(id)]));
            }
        }
        // An undo may put a copy in a file's place, whose contents have another key.
        let paths = plan.files.values().flat_map(|contents| &contents.paths);
        behind.changed.extend(paths.map(|path| Key::name(path)));
        behind.patience_ms = REPLAY_PATIENCE_MS + 2 * system::now_ms().saturating_sub(since_ms);
        let is_shared = self.settings.ranks > 1;
        if is_shared {
            behind.announce(self.place, self.stamp)?;
        }
        let keys = behind.looked.iter().chain(&behind.changed).chain(&behind.added);
        let mut witnessed = BTreeSet::new();
        for &key in BTreeSet::from_iter(keys.chain(footprints.keys())) {
            let claim = self.claims.update(key, |claim| {
                claim.flags |= if is_shared { REPLAYED } else { 0 };
                Ok(*claim)
            })?;
            let Some(&(footprint, path)) = footprints.get(&key) else { continue };
            let (is_outdated, name) = (claim.is_outdated(rank, &footprint), path.display());
            if is_logged(&key, path) {
                // What a script's steps change is in no claim of the script's.
                beginning.answers.recalled.insert(key, (!has_stepped).then_some(footprint));
            } else if is_outdated {
                let other =
                    if claim.last_changer() == Some(MPI_IO) { "MPI-IO" } else { "another rank" };
                return Err(Halt::Conflict(format!(
                    "rank {rank} would use {name} again, which {other} has changed since"
                )));
            }
            match claim.is_witnessed(rank, &footprint) {
                true if key == Key::listing(path) => _ = witnessed.insert(path),
                true => {
                    return Err(Halt::Conflict(format!(
                        "rank {rank} would change {name} again, which other ranks have used since"
                    )));
                }
                false => {}
            }
        }
        // Whoever has listed a directory has seen only names, and the replay is held to those.
        let is_owed =
            |path: &&PathBuf| path.parent().is_some_and(|parent| witnessed.contains(parent));
        beginning.owed.extend(plan.names.keys().filter(is_owed).map(OsString::from));
        Ok(())
    }
}

fn taken_further_back() -> Halt {
    Halt::Unsure("its files have been taken back to before it".into())
}

pub(crate) fn is_current(place: &Place, stamp: u64) -> io::Result<bool> {
    let alive = present(fs::metadata(place.numbered("alive", stamp)))?;
    Ok(alive.is_some_and(|file| file.len() == 0))
}
