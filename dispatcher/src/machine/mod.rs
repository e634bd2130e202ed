//! The dispatcher's state machine. Events go in through `handle_*`, and [`Dispatcher::ready`] gives
//! what must be stored together with what may be sent once it is.

mod accounting;
mod arrays;
mod attempts;
mod backfill;
mod chaos;
mod clients;
mod deadlock;
mod dependencies;
mod drain;
mod ending;
mod fault_rate;
mod harvest;
mod images;
mod job;
mod layout;
mod members;
mod output;
mod placement;
mod queue;
mod reach;
mod recovery;
mod restoration;
mod rights;
mod ring;
mod rooms;
mod savepoint_schedule;
mod savepoints;
mod shortfall;
mod status;
mod steps;
mod submission;
mod terminal;
#[cfg(test)]
mod tests;
mod transcript;
mod warnings;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use bytes::Bytes;
use cmde_protocol::chaos::Harm;
use cmde_protocol::client::{Follow, Update};
use cmde_protocol::control::{Join, Order};
use cmde_protocol::job::JobSpec;
use cmde_protocol::output::{Page, Revision};
use cmde_protocol::status::JobState;
use cmde_protocol::step::Ticket;
use cmde_protocol::terminal::Stream;
use cmde_protocol::timeline::Moment;
use cmde_protocol::{
    AttemptId, ChannelId, ComponentId, Epoch, Frame, JobId, Life, LinkId, SavepointId, Server,
};

pub(crate) use self::clients::no_such_job;
use self::job::Job;
use crate::records::{Cluster, JobRecord, MemberRecord, Savepoint};

/// The longest that the machine goes without looking at its timeouts.
const TICK_MS: u64 = 250;

/// What cannot be replaced is waited for this many times as long as a silent component: a channel's
/// last copy, a savepoint's servers, and an attached job's submitter.
const GRACE_IN_TIMEOUTS: u64 = 12;

#[derive(Clone, Copy)]
pub struct Settings {
    pub allows_chaos: bool,
    /// A component that has been silent for this long is lost.
    pub timeout_ms: u64,
}

/// What the database holds.
#[derive(Clone, Default)]
pub struct Stored {
    pub cluster: Cluster,
    /// In order, with the specification of each that has not ended. A task's follows from its
    /// array's, and one that has ended is left out.
    pub jobs: Vec<(JobRecord, Option<JobSpec>)>,
    /// Oldest first.
    pub savepoints: Vec<Savepoint>,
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
        offsets: Range<u64>,
    },
    Savepoint(Box<Savepoint>),
    DropSavepoint(SavepointId),
    Moments {
        job: JobId,
        first: u64,
        moments: Vec<Moment>,
    },
    /// A piece of standard input, as a run.
    Input {
        job: JobId,
        piece: u64,
        run: Bytes,
    },
    DropInput(JobId),
    /// The output and the files of a job and its tasks.
    Purge(JobId),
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
        /// Stored, but withdrawn.
        hidden: Range<u64>,
        update: Update,
        revision: Revision,
        /// For an `srun`, whose executor has the link: its script, and its question's serial.
        step: Option<(Life, Ticket, u64)>,
    },
    /// Likewise, to the page.
    Page {
        link: LinkId,
        output: Range<u64>,
        page: Box<Page>,
    },
    /// These stored pieces of input are to be appended to the channel.
    Input {
        server: ComponentId,
        channel: ChannelId,
        term: Epoch,
        job: JobId,
        pieces: Range<u64>,
    },
    Close(LinkId),
    /// An injected fault, to this process.
    Suffer(Harm),
}

#[derive(Debug, Default)]
#[must_use]
pub struct Ready {
    /// Made durable first, all or none.
    pub changes: Vec<Change>,
    pub sends: Vec<Send>,
}

pub struct Dispatcher {
    now_ms: u64,
    settings: Settings,
    cluster: Cluster,
    cluster_is_dirty: bool,
    presence: BTreeMap<ComponentId, members::Presence>,
    /// Lost servers, and until when what they alone have is waited for.
    missed: BTreeMap<ComponentId, u64>,
    jobs: BTreeMap<JobId, Job>,
    running: BTreeMap<AttemptId, JobId>,
    ended: BTreeMap<JobId, JobRecord>,
    /// There may be millions, so each is here only until the next [`Dispatcher::ready`].
    ended_tasks: BTreeMap<JobId, JobRecord>,
    /// Those whose dependents have yet to hear of it.
    just_ended: Vec<(JobId, JobState)>,
    tickets: BTreeMap<u64, JobId>,
    steps: steps::Steps,
    transcripts: BTreeMap<JobId, transcript::Transcript>,
    last_page: u64,
    /// The clients that wait for these ranks to deliver their outputs.
    harvests: BTreeMap<LinkId, BTreeSet<Life>>,
    shares_at_ms: u64,
    /// The executors that were up when jobs were last found to be misfits.
    misfits_among: Vec<MemberRecord>,
    followers: BTreeMap<LinkId, Follow>,
    images: images::Images,
    fault_rate: fault_rate::FaultRate,
    should_place: bool,
    arrange_at_ms: u64,
    /// When a channel memory was last marked to go. The others must show that they are still there.
    doubted_at_ms: u64,
    tick_at_ms: u64,
    ready: Ready,
}

impl Dispatcher {
    /// `own` describes this process: its host, pid and address.
    pub fn new(stored: Stored, own: Join, settings: Settings, now_ms: u64) -> Self {
        let mut dispatcher = Self {
            now_ms,
            settings,
            cluster: stored.cluster,
            cluster_is_dirty: true,
            presence: BTreeMap::new(),
            missed: BTreeMap::new(),
            jobs: BTreeMap::new(),
            running: BTreeMap::new(),
            ended: BTreeMap::new(),
            ended_tasks: BTreeMap::new(),
            just_ended: Vec::new(),
            tickets: BTreeMap::new(),
            steps: Default::default(),
            transcripts: BTreeMap::new(),
            // Above all that an earlier dispatcher has sent.
            last_page: now_ms << 16,
            harvests: BTreeMap::new(),
            shares_at_ms: now_ms,
            misfits_among: Vec::new(),
            followers: BTreeMap::new(),
            images: Default::default(),
            fault_rate: Default::default(),
            should_place: true,
            arrange_at_ms: u64::MAX,
            doubted_at_ms: 0,
            tick_at_ms: now_ms,
            ready: Ready::default(),
        };
        let mut savepoints: BTreeMap<JobId, Vec<Savepoint>> = BTreeMap::new();
        for savepoint in stored.savepoints {
            savepoints.entry(savepoint.job).or_default().push(savepoint);
        }
        for (record, spec) in stored.jobs {
            let id = record.id;
            dispatcher
                .running
                .extend(record.current.as_ref().map(|attempt| (attempt.plan.attempt, id)));
            dispatcher.steps.note(&record);
            if id.task.is_none() && record.step.is_none() {
                dispatcher.tickets.insert(record.ticket, id);
            }
            let Some(spec) = spec.or_else(|| dispatcher.spec_of_task(id)) else {
                dispatcher.ended.insert(id, record);
                continue;
            };
            let mut job = Job::new(record, spec);
            job.saves = savepoints::Saves::new(savepoints.remove(&id).unwrap_or_default());
            job.saves.restart(now_ms);
            job.record.spent.excuse(job.record.spent.stored_ms, now_ms);
            job.owner_due_ms = job.spec.attached.then_some(now_ms + dispatcher.grace_ms());
            let has_begun = job.record.started_ms.is_some();
            dispatcher.jobs.insert(id, job);
            if has_begun {
                dispatcher.open_transcript(id);
            }
        }
        dispatcher.take_office(own);
        dispatcher.go_on_from_backup();
        dispatcher
    }

    pub fn now_ms(&self) -> u64 {
        self.now_ms
    }

    fn grace_ms(&self) -> u64 {
        self.settings.timeout_ms * GRACE_IN_TIMEOUTS
    }

    /// Sets the time for the events that follow.
    pub fn handle_time(&mut self, now_ms: u64) {
        let slept_ms = now_ms.saturating_sub(self.now_ms);
        self.now_ms = self.now_ms.max(now_ms);
        if slept_ms > 2 * TICK_MS {
            // It was this process that stood still, so the others' silence means nothing.
            let members = self.presence.values_mut().map(|presence| &mut presence.deadline_ms);
            let jobs = self
                .jobs
                .values_mut()
                .flat_map(|job| [&mut job.owner_due_ms, &mut job.awaits_savepoint_until_ms]);
            members
                .chain(self.missed.values_mut())
                .chain(jobs.flatten())
                .for_each(|deadline_ms| *deadline_ms += slept_ms);
        }
    }

    /// When [`Dispatcher::ready`] should next be called, if nothing happens before.
    pub fn wake_at_ms(&self) -> u64 {
        if self.should_place {
            return self.now_ms;
        }
        let deadlines = self.running.values().map(|id| &self.jobs[id]).flat_map(|job| {
            let ending = job.record.current.as_ref().and_then(|attempt| attempt.ending.as_ref());
            let ending = ending.map(|ending| ending.stop_at_ms.unwrap_or(ending.deadline_ms));
            job.record
                .faults
                .iter()
                .map(|planned| planned.due_ms)
                .chain(ending)
                .chain([self.savepoint_due_ms(job)])
        });
        let later = deadlines.filter(|&at| at > self.now_ms);
        later.fold(self.tick_at_ms.min(self.arrange_at_ms), u64::min).max(self.now_ms)
    }

    /// A link `is_local` if it was a Unix socket, which closes only when a process ends.
    pub fn handle_link_down(&mut self, link: LinkId, is_local: bool) {
        self.member_left(link, is_local);
        self.client_left(link, is_local);
    }

    pub fn ready(&mut self) -> Ready {
        self.expire_members();
        let is_tick = self.tick_at_ms <= self.now_ms;
        if is_tick {
            self.tick_at_ms = self.now_ms + TICK_MS;
            self.forgive();
            self.jobs.values_mut().for_each(|job| job.terminal.trim_is_due = true);
            self.mend_copies();
            self.review_fault_rate();
            self.dismiss_drained();
            self.cancel_orphans();
            self.cancel_unattended_steps();
            self.update_shares();
            self.running_jobs().into_iter().for_each(|id| self.enforce_time_limit(id));
            self.should_place |=
                self.jobs.values().any(|job| job.awaits_savepoint_until_ms.is_some());
        }
        self.arrange_if_due();
        for id in self.running_jobs() {
            self.inject_faults(id);
            self.job(id).release_output_if_due();
            self.advance_savepoint(id);
            self.advance_ending(id);
        }
        self.tell_dependents();
        if std::mem::take(&mut self.should_place) {
            self.place();
            self.tell_dependents();
        }
        self.serve_transcripts(is_tick);
        self.running_jobs().into_iter().for_each(|id| self.serve_terminal(id));
        if std::mem::take(&mut self.images.has_changed) {
            self.publish_live_images();
        }
        self.answer_followers();
        self.answer_steps();
        self.answer_harvests();
        self.ended_tasks.clear();
        if std::mem::take(&mut self.cluster_is_dirty) {
            self.ready.changes.push(Change::Cluster(self.cluster.clone()));
        }
        for job in self.jobs.values_mut().filter(|job| job.is_dirty) {
            (job.is_dirty, job.is_misfit, job.record.spent.stored_ms) = (false, false, self.now_ms);
            self.ready.changes.push(Change::Job(Box::new(job.record.clone())));
            self.ready.changes.extend(job.take_moments());
        }
        std::mem::take(&mut self.ready)
    }

    fn running_jobs(&self) -> Vec<JobId> {
        self.running.values().copied().collect()
    }

    /// The links of the clients that wait for news of a job.
    pub fn followers(&self) -> impl Iterator<Item = LinkId> {
        self.followers.keys().copied()
    }

    /// The channel memories that running jobs use.
    pub fn rings(&self) -> impl Iterator<Item = &Server> {
        self.running.values().filter_map(|id| self.jobs[id].plan()).flat_map(|plan| &plan.servers)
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
