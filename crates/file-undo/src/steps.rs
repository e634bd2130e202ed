//! A script's steps. They are not run again and their files stay, so a replay must do as the script did
//! up to the last thing that a step can have acted on: its start, or a change to a file while it ran.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

use crate::log::Log;
use crate::plan::{Contents, Plan};
use crate::record::{Glance, Left, Read, Record};
use crate::{FileId, Found, Halt};

/// Each step is known by its ticket.
#[derive(Default)]
pub struct Steps {
    /// Asked for by an earlier incarnation since the image, and not yet by this one.
    unasked: BTreeSet<u64>,
    asked: BTreeSet<u64>,
    /// Those whose end the script has not been told.
    running: BTreeSet<u64>,
    /// What the script has last found under each name, in this interval.
    seen: BTreeMap<PathBuf, Glance>,
    /// Its last read under each name, in this interval.
    read: BTreeMap<OsString, Read>,
    /// Whether the script has found something new since a step could last learn of it.
    has_looked: bool,
    /// A step may act on what the script has done. With an image from after that, no replay has to repeat it.
    wants_image: bool,
}

impl Steps {
    pub fn after_restore(running_at_image: BTreeSet<u64>, asked_since: BTreeSet<u64>) -> Self {
        Self { running: &running_at_image | &asked_since, unasked: asked_since, ..Self::default() }
    }

    pub fn running(&self) -> BTreeSet<u64> {
        self.running.clone()
    }

    pub fn note_start(&mut self, log: &mut Log, ticket: u64) -> Result<(), Halt> {
        if self.asked.contains(&ticket) {
            return Ok(());
        } else if !self.unasked.is_empty()
            && !self.unasked.contains(&ticket)
            && !self.running.contains(&ticket)
        {
            let cause = "its replay asks for another `srun` than the one that has run, which cannot be undone";
            return Err(Halt::Irrevocable(cause.into()));
        }
        log.add(Record::Stepped(ticket))?;
        self.unasked.remove(&ticket);
        self.asked.insert(ticket);
        self.running.insert(ticket);
        self.has_looked = false;
        Ok(())
    }

    pub fn note_end(&mut self, ticket: u64) {
        self.running.remove(&ticket);
    }

    pub fn begin_interval(&mut self) {
        self.seen.clear();
        self.read.clear();
    }

    pub fn note_seen(&mut self, log: &mut Log, path: &Path, found: Glance) -> io::Result<()> {
        if self.seen.get(path) != Some(&found) {
            log.add(Record::Seen(path.into(), found.clone()))?;
            self.seen.insert(path.into(), found);
            self.has_looked = true;
        }
        Ok(())
    }

    pub fn note_read(&mut self, log: &mut Log, read: Read) -> io::Result<()> {
        if self.read.get(&read.path) != Some(&read) {
            log.add(Record::Read(read.clone()))?;
            self.read.insert(read.path.clone(), read);
            self.has_looked = true;
        }
        Ok(())
    }

    pub fn note_listed(
        &mut self,
        log: &mut Log,
        directory: &Path,
        found: Glance,
    ) -> io::Result<()> {
        self.has_looked = true;
        log.add(Record::Listed(directory.into(), found))
    }

    /// Before the script changes a file. A step may take away a file that the script `names`.
    pub fn note_change(&mut self, log: &mut Log, names: bool) -> io::Result<()> {
        if (self.has_looked || names) && !self.running.is_empty() {
            log.add(Record::ChangedBesideStep)?;
            (self.has_looked, self.wants_image) = (false, true);
        }
        Ok(())
    }

    pub fn take_wish_for_image(&mut self) -> bool {
        std::mem::take(&mut self.wants_image)
    }
}

/// What a script has found and left since its image, up to the last thing that a step can have acted on.
pub struct Findings<'a> {
    names: Vec<(&'a Path, &'a Glance)>,
    listings: Vec<(&'a Path, &'a Glance)>,
    reads: Vec<&'a Read>,
    /// The files whose contents it has changed.
    written: BTreeSet<&'a Path>,
    /// The names that it has given to something, and has not changed since.
    left: BTreeSet<&'a Path>,
    plan: &'a Plan,
}

impl<'a> Findings<'a> {
    pub fn of(records: impl Iterator<Item = &'a Record>, plan: &'a Plan) -> Self {
        let records = Vec::from_iter(records);
        let is_seen_by_a_step =
            |record: &&Record| matches!(record, Record::Stepped(_) | Record::ChangedBesideStep);
        let end = records.iter().rposition(is_seen_by_a_step).unwrap_or(0);
        let (mut names, mut listings, mut left) = (Vec::new(), BTreeMap::new(), BTreeSet::new());
        let mut reads = Vec::new();
        for (place, record) in records.into_iter().enumerate() {
            match record {
                Record::Seen(path, found) if place < end => names.push((path.as_ref(), found)),
                Record::Read(read) if place < end => reads.push(read),
                Record::Listed(path, found) if place < end => {
                    _ = listings.entry(path.as_ref()).or_insert(found)
                }
                Record::Leaves(path, occupants) if place < end && occupants.is_taken => {
                    _ = left.insert(path.as_ref())
                }
                Record::Leaves(path, _) => _ = left.remove::<Path>(path.as_ref()),
                _ => {}
            }
        }
        // In a later interval, the script finds its own changes.
        let written = plan.files.values().flat_map(|contents| &contents.paths);
        let (written, mut known) =
            (BTreeSet::from_iter(written.map(|path| &**path)), BTreeSet::new());
        names.retain(|&(path, _): &(&Path, _)| {
            known.insert(path) || !(plan.names.contains_key(path) || written.contains(path))
        });
        Self { names, listings: listings.into_iter().collect(), reads, written, left, plan }
    }

    /// Checks what the undo will not touch, so that a script which cannot go on keeps its own files. An
    /// earlier undo has had to leave the names that are `hidden`.
    pub fn check_before_undo(&self, hidden: impl Fn(&Path) -> bool) -> Result<(), Halt> {
        if let Some(gone) = self.left.iter().find(|path| Glance::at(path) == Glance::ABSENT) {
            return Err(changed(gone));
        }
        self.check_reads()?;
        for &(path, found) in self.names.iter().filter(|(path, _)| !hidden(path)) {
            let id = FileId::at(path)?;
            let is_renamed = |name: &Path| {
                let first = self.plan.names.get(name);
                first.is_some_and(|first| name != path || id.is_none() || first.was.id() != id)
            };
            let is_undone = path.ancestors().any(is_renamed)
                || id.is_some_and(|id| self.plan.files.contains_key(&id));
            if !is_undone && Glance::at(path) != *found {
                return Err(changed(path));
            }
        }
        Ok(())
    }

    /// An undo leaves what others have added to the script's files, and a replay would read that too early.
    fn check_reads(&self) -> Result<(), Halt> {
        let mut renamed = BTreeMap::new();
        for path in self.plan.names.keys().filter(|_| !self.reads.is_empty()) {
            renamed.extend(FileId::at(path)?.map(|id| (id, &**path)));
        }
        let unwritten = Contents::default();
        for read in &self.reads {
            let path =
                read.id.and_then(|id| renamed.get(&id).copied()).unwrap_or(read.path.as_ref());
            let Some((now, id)) = Found::at(path)?.and_then(|now| Some((now, now.id()?))) else {
                continue;
            };
            let contents = self.plan.files.get(&id).unwrap_or(&unwritten);
            let end = contents.length_in_replay(read).unwrap_or(now.len);
            let has_grown = || contents.has_others_bytes(&File::open(path)?, read.len..end);
            if read.len < end && has_grown().unwrap_or(true) {
                return Err(changed(path));
            }
        }
        Ok(())
    }

    /// A replay that `has_listings` gets them from the log.
    pub fn check_after_undo(&self, left: &Left, has_listings: bool) -> Result<(), Halt> {
        let is_hidden = |path: &Path| left.names.contains_key(path.as_os_str());
        for &(path, found) in &self.names {
            let now = if is_hidden(path) { Glance::ABSENT } else { Glance::at(path) };
            let has_appends =
                left.files.values().any(|file| file.path == path && !file.appends.is_empty());
            // Only its owner can give a file its time back.
            let is_rewritten = || self.written.contains(path) && now.has_the_length_of(found);
            if now != *found && !has_appends && !is_rewritten() {
                return Err(changed(path));
            }
        }
        let differs =
            |(path, found): &&(&Path, &Glance)| Glance::of_listing(path, is_hidden) != **found;
        let listing = self.listings.iter().filter(|_| !has_listings).find(differs);
        listing.map_or(Ok(()), |(path, _)| Err(changed(path)))
    }
}

fn changed(path: &Path) -> Halt {
    Halt::Irrevocable(format!(
        "it has no image from after what its `srun` may have acted on, and would use {} again, which has changed since",
        path.display()
    ))
}

/// Chooses the records that [`Findings`] needs of several logs that are merged.
#[derive(Default)]
pub struct Sieve {
    tickets: BTreeSet<u64>,
    /// Of two different findings under a name, one is not what is there now. So two are enough.
    seen: BTreeMap<OsString, Vec<Glance>>,
    /// Of the reads of a file that a replay may not repeat, the shortest is enough.
    read: BTreeMap<(OsString, Option<FileId>, bool), u64>,
    listed: BTreeSet<OsString>,
    /// Whether a record has been kept since the last that a step can have acted on.
    has_news: bool,
}

impl Sieve {
    /// `plan` is that of the logs.
    pub fn keeps(&mut self, record: &Record, plan: &Plan) -> bool {
        let is_new = match record {
            Record::Stepped(ticket) => self.tickets.insert(*ticket),
            Record::ChangedBesideStep => return std::mem::take(&mut self.has_news),
            Record::Seen(path, found) => {
                let known = self.seen.entry(path.clone()).or_default();
                (known.len() < 2 && !known.contains(found))
                    .then(|| known.push(found.clone()))
                    .is_some()
            }
            Record::Read(read) => {
                let contents = read.id.and_then(|id| plan.files.get(&id));
                let is_repeated =
                    contents.and_then(|contents| contents.length_in_replay(read)) == Some(read.len);
                let key = (read.path.clone(), read.id, read.hides_appends);
                let least = self.read.entry(key).or_insert(u64::MAX);
                !is_repeated && std::mem::replace(least, read.len.min(*least)) > read.len
            }
            Record::Listed(path, _) => self.listed.insert(path.clone()),
            Record::Leaves(..) => true,
            _ => false,
        };
        self.has_news |= is_new;
        is_new
    }
}
