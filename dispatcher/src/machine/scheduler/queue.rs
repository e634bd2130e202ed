//! The queued jobs in their order, kept up as they change. One that cannot start, whatever room
//! comes free, is *set aside* until its cause has passed, so that no turn has to judge it again.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;

use cmde_protocol::JobId;

use crate::machine::Job;

/// The greatest goes first: a job that has run before, then the highest priority, then the oldest.
pub type Place = (bool, i32, Reverse<JobId>);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Cause {
    /// It is too large for the present executors.
    Misfit,
    /// It is a singleton, and this job has its name.
    Namesake(JobId),
    /// It is to begin at this time.
    Begin(u64),
}

struct Entry {
    account: String,
    place: Place,
    aside: Option<Cause>,
}

#[derive(Default)]
pub struct Queue {
    entries: BTreeMap<JobId, Entry>,
    /// By account, without those that are set aside.
    lines: BTreeMap<String, BTreeSet<Place>>,
    aside: BTreeSet<(Cause, JobId)>,
}

impl Queue {
    fn insert(&mut self, id: JobId, entry: Entry) {
        match entry.aside {
            Some(cause) => self.aside.insert((cause, id)),
            None => self.lines.entry(entry.account.clone()).or_default().insert(entry.place),
        };
        self.entries.insert(id, entry);
    }

    fn remove(&mut self, id: JobId) -> Option<Entry> {
        let entry = self.entries.remove(&id)?;
        if let Some(cause) = entry.aside {
            self.aside.remove(&(cause, id));
        } else if let Some(line) = self.lines.get_mut(&entry.account) {
            line.remove(&entry.place);
            line.is_empty().then(|| self.lines.remove(&entry.account));
        }
        Some(entry)
    }

    /// For a job that has changed. It is judged afresh.
    pub fn review(&mut self, job: &Job) {
        self.remove(job.id());
        if job.is_queued() {
            let has_run = job.array.is_none() && job.record.started_ms.is_some();
            let place = (has_run, job.spec.priority, Reverse(job.id()));
            self.insert(job.id(), Entry { account: job.spec.account.clone(), place, aside: None });
        }
    }

    pub fn note_end(&mut self, id: JobId) {
        self.remove(id);
        self.recall(Cause::Namesake(id)..=Cause::Namesake(id));
    }

    pub fn set_aside(&mut self, id: JobId, aside: Option<Cause>) {
        self.remove(id).into_iter().for_each(|entry| self.insert(id, Entry { aside, ..entry }));
    }

    /// Puts the jobs that these causes have set aside back in line.
    pub fn recall(&mut self, causes: RangeInclusive<Cause>) {
        let from_first = self.aside.range((*causes.start(), JobId::new(0))..);
        let ids = from_first.take_while(|(cause, _)| causes.contains(cause)).map(|(_, id)| *id);
        Vec::from_iter(ids).into_iter().for_each(|id| self.set_aside(id, None));
    }

    pub fn next_begin_ms(&self) -> Option<u64> {
        let (cause, _) = self.aside.range((Cause::Begin(0), JobId::new(0))..).next()?;
        if let Cause::Begin(at_ms) = cause { Some(*at_ms) } else { None }
    }

    /// Each account that has jobs in line, with the first of them.
    pub fn firsts(&self) -> impl Iterator<Item = (&String, Option<Place>)> {
        self.lines.iter().map(|(account, line)| (account, line.last().copied()))
    }

    pub fn behind(&self, account: &str, place: Place) -> Option<Place> {
        self.lines.get(account)?.range(..place).next_back().copied()
    }

    pub fn ids(&self) -> impl Iterator<Item = JobId> {
        self.entries.keys().copied()
    }
}
