//! The dispatcher's state machine. Events go in through `handle_*`, and [`Dispatcher::ready`] gives
//! what must be stored together with what may be sent once it is.

mod chaos;
mod clients;
mod jobs;
mod members;
mod placement;
mod recovery;
mod status;
mod terminal;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use bytes::Bytes;
use cmde_protocol::client::{Follow, Update};
use cmde_protocol::control::{Order, Plan};
use cmde_protocol::job::JobSpec;
use cmde_protocol::status::{Event, EventKind};
use cmde_protocol::terminal::Stream;
use cmde_protocol::{AttemptId, ChannelId, ComponentId, Frame, JobId, Life, LinkId, Rank, Server};
use rand::SeedableRng;
use rand_pcg::Pcg64;

use crate::records::{Cluster, JobRecord};

const EVENTS_KEPT: usize = 1_000;
/// The longest that the machine goes without looking at its timeouts.
const TICK_MS: u64 = 250;

/// What the database holds.
#[derive(Clone, Default)]
pub struct Stored {
    pub cluster: Cluster,
    /// With the specification of each job that has not ended.
    pub jobs: Vec<(JobRecord, Option<JobSpec>)>,
}

#[derive(Debug, PartialEq)]
pub enum Change {
    Cluster(Cluster),
    Submit(JobId, Box<JobSpec>),
    Job(Box<JobRecord>),
    Output {
        job: JobId,
        offset: u64,
        stream: Stream,
        text: Bytes,
    },
    DropOutput {
        job: JobId,
        before: u64,
    },
    /// A piece of standard input, as a run.
    Input {
        job: JobId,
        piece: u64,
        run: Bytes,
    },
    DropInput(JobId),
}

#[derive(Debug, PartialEq)]
pub enum Send {
    Link(LinkId, Frame),
    ChannelMemory(ComponentId, Frame),
    /// The stored output at these offsets is to be added to the update, as far as it fits.
    Update {
        link: LinkId,
        job: JobId,
        output: Range<u64>,
        update: Update,
    },
    /// These stored pieces of input are to be appended to the channel.
    Input {
        server: ComponentId,
        channel: ChannelId,
        job: JobId,
        pieces: Range<u64>,
    },
    Close(LinkId),
}

#[derive(Debug, Default)]
#[must_use]
pub struct Ready {
    /// Made durable first, all or none.
    pub changes: Vec<Change>,
    pub sends: Vec<Send>,
}

/// A job that has not ended.
struct Job {
    record: JobRecord,
    spec: JobSpec,
    is_dirty: bool,
    opened_by: BTreeSet<ComponentId>,
    terminal: terminal::Terminal,
    /// The link of an attached job's submitter, and how much output it has taken.
    owner: Option<(LinkId, u64)>,
    random: Pcg64,
}

impl Job {
    fn new(record: JobRecord, spec: JobSpec) -> Self {
        let random = Pcg64::seed_from_u64(spec.chaos_seed);
        Self {
            record,
            spec,
            is_dirty: false,
            opened_by: BTreeSet::new(),
            terminal: Default::default(),
            owner: None,
            random,
        }
    }

    /// The record, to be changed and then stored.
    fn edit(&mut self) -> &mut JobRecord {
        self.is_dirty = true;
        &mut self.record
    }

    fn plan(&self) -> Option<&Plan> {
        self.record.current.as_ref().map(|attempt| &attempt.plan)
    }

    fn is_ending(&self) -> bool {
        self.record.current.as_ref().is_some_and(|attempt| attempt.ending.is_some())
    }

    /// The current incarnation of each rank that has an executor.
    fn placed(&self) -> Vec<(Life, ComponentId)> {
        let life = |(rank, record): (Rank, &crate::records::RankRecord)| {
            Some((
                Life { attempt: self.plan()?.attempt, rank, incarnation: record.incarnation },
                record.executor?,
            ))
        };
        (0..).map(Rank).zip(&self.record.ranks).filter_map(life).collect()
    }

    /// Returns the event, for the caller to fill in its details.
    fn note(&mut self, at_ms: u64, kind: EventKind, message: String) -> &mut Event {
        tracing::info!("job {}: {message}", self.record.id);
        let record = self.edit();
        if record.events.len() == EVENTS_KEPT {
            record.events.pop_front();
            record.events_dropped += 1;
        }
        record.events.push_back(Event {
            at_ms,
            kind,
            rank: None,
            executor: None,
            image: None,
            replayed: None,
            message,
        });
        record.events.back_mut().expect("it was just added")
    }
}

pub struct Dispatcher {
    now_ms: u64,
    allows_chaos: bool,
    cluster: Cluster,
    cluster_is_dirty: bool,
    presence: BTreeMap<ComponentId, members::Presence>,
    /// In the order of the queue.
    jobs: BTreeMap<JobId, Job>,
    running: BTreeMap<AttemptId, JobId>,
    ended: BTreeMap<JobId, JobRecord>,
    followers: BTreeMap<LinkId, Follow>,
    should_place: bool,
    live_images_changed: bool,
    ready: Ready,
}

impl Dispatcher {
    /// `own` describes this process: its host, pid and address.
    pub fn new(
        stored: Stored,
        own: cmde_protocol::control::Join,
        allows_chaos: bool,
        now_ms: u64,
    ) -> Self {
        let mut dispatcher = Self {
            now_ms,
            allows_chaos,
            cluster: stored.cluster,
            cluster_is_dirty: true,
            presence: BTreeMap::new(),
            jobs: BTreeMap::new(),
            running: BTreeMap::new(),
            ended: BTreeMap::new(),
            followers: BTreeMap::new(),
            should_place: true,
            live_images_changed: false,
            ready: Ready::default(),
        };
        for (record, spec) in stored.jobs {
            dispatcher
                .running
                .extend(record.current.as_ref().map(|attempt| (attempt.plan.attempt, record.id)));
            match spec {
                Some(spec) => drop(dispatcher.jobs.insert(record.id, Job::new(record, spec))),
                None => drop(dispatcher.ended.insert(record.id, record)),
            }
        }
        dispatcher.take_office(own);
        dispatcher
    }

    /// Sets the time for the events that follow.
    pub fn handle_time(&mut self, now_ms: u64) {
        let slept_ms = now_ms.saturating_sub(self.now_ms);
        self.now_ms = self.now_ms.max(now_ms);
        if slept_ms > 4 * TICK_MS {
            // It was this process that stood still, so the others' silence means nothing.
            self.presence.values_mut().for_each(|presence| presence.deadline_ms += slept_ms);
        }
    }

    /// When [`Dispatcher::ready`] should next be called, if nothing happens before.
    pub fn wake_at_ms(&self) -> u64 {
        let jobs = self.running.values().map(|id| &self.jobs[id].record);
        let deadlines = jobs.flat_map(|record| {
            let ending = record.current.as_ref().and_then(|attempt| attempt.ending.as_ref());
            record
                .faults_due_ms
                .iter()
                .flatten()
                .copied()
                .chain(ending.map(|ending| ending.stop_at_ms.unwrap_or(ending.deadline_ms)))
        });
        deadlines.filter(|&at| at > self.now_ms).fold(self.now_ms + TICK_MS, u64::min)
    }

    pub fn handle_link_down(&mut self, link: LinkId) {
        self.member_left(link);
        self.client_left(link);
    }

    pub fn ready(&mut self) -> Ready {
        self.expire_members();
        for id in self.running.values().copied().collect::<Vec<_>>() {
            self.inject_faults(id);
            self.serve_terminal(id);
            self.advance_ending(id);
        }
        if std::mem::take(&mut self.should_place) {
            self.place();
        }
        if std::mem::take(&mut self.live_images_changed) {
            self.publish_live_images();
        }
        self.answer_followers();
        if std::mem::take(&mut self.cluster_is_dirty) {
            self.ready.changes.push(Change::Cluster(self.cluster.clone()));
        }
        for job in self.jobs.values_mut().filter(|job| job.is_dirty) {
            job.is_dirty = false;
            self.ready.changes.push(Change::Job(Box::new(job.record.clone())));
        }
        std::mem::take(&mut self.ready)
    }

    /// The channel memories that running jobs use.
    pub fn rings(&self) -> impl Iterator<Item = &Server> {
        self.running.values().filter_map(|id| self.jobs[id].plan()).flat_map(|plan| &plan.ring)
    }

    fn job(&mut self, id: JobId) -> &mut Job {
        self.jobs.get_mut(&id).expect("callers name only jobs that have not ended")
    }

    /// Dropped if the component has no link. What it has missed is made up when it joins again.
    fn order(&mut self, component: ComponentId, order: Order) {
        if let Some(link) = self.presence.get(&component).and_then(|presence| presence.link) {
            self.ready.sends.push(Send::Link(link, order.into()));
        }
    }
}
