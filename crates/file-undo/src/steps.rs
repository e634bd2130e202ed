//! A script's steps. They are not run again and their files stay, so a replay must do as the script did
//! up to the last thing that a step can have acted on: its start, or a change to a file while it ran.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::Path;

use crate::log::Log;
use crate::plan::Plan;
use crate::record::{Glance, Left, Record};
use crate::{Found, Halt};

/// Each step is known by its ticket.
#[derive(Default)]
pub struct Steps {
    /// Asked for by an earlier incarnation since the image, and not yet by this one.
    unasked: BTreeSet<u64>,
    asked: BTreeSet<u64>,
    /// Those whose end the script has not been told.
    running: BTreeSet<u64>,
    /// Whether the script has found something new since a step could last learn of it.
    has_looked: bool,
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
            return Err(Halt::Unsure(cause.into()));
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

    pub fn note_look(&mut self, log: &mut Log, found: Record) -> io::Result<()> {
        self.has_looked = true;
        log.add(found)
    }

    /// Before the script changes a file.
    pub fn note_change(&mut self, log: &mut Log) -> io::Result<()> {
        if self.has_looked && !self.running.is_empty() {
            log.add(Record::ChangedBesideStep)?;
            self.has_looked = false;
        }
        Ok(())
    }
}

/// What a script first found, since its image and before the last thing that a step can have acted on.
pub struct Findings<'a> {
    names: BTreeMap<&'a Path, &'a Glance>,
    listings: BTreeMap<&'a Path, &'a Glance>,
    plan: &'a Plan,
}

impl<'a> Findings<'a> {
    pub fn of(records: impl Iterator<Item = &'a Record>, plan: &'a Plan) -> Self {
        let records = Vec::from_iter(records);
        let is_seen_by_a_step =
            |record: &&Record| matches!(record, Record::Stepped(_) | Record::ChangedBesideStep);
        let mut findings = Self { names: BTreeMap::new(), listings: BTreeMap::new(), plan };
        for record in
            records[..records.iter().rposition(is_seen_by_a_step).unwrap_or(0)].iter().rev()
        {
            match record {
                Record::Seen(path, found) => findings.names.insert(path.as_ref(), found),
                Record::Listed(path, found) => findings.listings.insert(path.as_ref(), found),
                _ => None,
            };
        }
        findings
    }

    /// Checks the files that the undo will not touch, so that a script which cannot go on keeps its own.
    pub fn check_before_undo(&self) -> Result<(), Halt> {
        for (&path, &found) in self.names.iter().filter(|(_, found)| ***found != Glance::ABSENT) {
            let id = Found::at(path)?.and_then(|now| now.id());
            let is_undone = path.ancestors().any(|name| self.plan.names.contains_key(name))
                || id.is_some_and(|id| self.plan.files.contains_key(&id));
            if !is_undone && Glance::at(path) != *found {
                return Err(changed(path));
            }
        }
        Ok(())
    }

    /// A replay that `has_listings` gets them from the log.
    pub fn check_after_undo(&self, left: &Left, has_listings: bool) -> Result<(), Halt> {
        let is_hidden = |path: &Path| left.names.contains_key(path.as_os_str());
        let written = self.plan.files.values().flat_map(|contents| &contents.paths);
        let undone = BTreeSet::from_iter(written.chain(self.plan.names.keys()).map(|path| &**path));
        for (&path, &found) in &self.names {
            let now = if is_hidden(path) { Glance::ABSENT } else { Glance::at(path) };
            let has_appends =
                left.files.values().any(|file| file.path == path && !file.appends.is_empty());
            if now != *found
                && !has_appends
                && !(undone.contains(path) && now.has_the_length_of(found))
            {
                return Err(changed(path));
            }
        }
        let differs =
            |(path, found): &(&&Path, &&Glance)| Glance::of_listing(path, is_hidden) != ***found;
        let listing = self.listings.iter().filter(|_| !has_listings).find(differs);
        listing.map_or(Ok(()), |(path, _)| Err(changed(path)))
    }
}

fn changed(path: &Path) -> Halt {
    Halt::Unsure(format!(
        "it has no image from after its last `srun`, and would use {} again, which has changed since",
        path.display()
    ))
}
