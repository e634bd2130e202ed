//! The dispatcher's state machine. Events go in through `handle_*`, and [`Dispatcher::ready`] gives
//! what must be stored together with what may be sent once it is.
//!
//! The state has several *owners*, each a folder whose fields are private. The files beside this one
//! hold no state: each is one protocol, which takes an event through the owners that it concerns.

// The owners.
mod faults;
mod job;
mod membership;
mod output;
mod replication;
mod scheduler;

// What they all use.
mod ready;
mod timers;
mod tracked;

// The protocols.
mod accounting;
mod arrays;
mod attempts;
mod channels;
mod chaos;
mod clients;
mod dependencies;
mod detours;
mod devices;
mod ending;
mod errands;
mod groups;
mod halt;
mod invariants;
mod members;
mod placement;
mod pmi;
mod printing;
mod recovery;
mod restoration;
mod rights;
mod savepoints;
mod scripts;
mod signals;
mod status;
mod submission;
#[cfg(test)]
mod tests;

use cmde_protocol::control::{Join, Order};
use cmde_protocol::timeline::What;
use cmde_protocol::{ComponentId, JobId, LinkId, Role, Server};

use self::faults::{Chaos, FaultRate};
use self::halt::Halt;
pub(crate) use self::job::no_such_job;
use self::job::{Job, Jobs, Steps};
use self::membership::Membership;
use self::output::{Followers, StageOuts, Transcripts};
pub use self::ready::{Change, Ready, Send, Stored};
use self::replication::Images;
use self::scheduler::{Capacity, Scheduler};
use self::timers::{TICK_MS, Timer, Timers};
use self::tracked::Tracked;
use crate::records::{Cluster, Numbers};

#[derive(Clone, Copy)]
pub struct Settings {
    pub allows_chaos: bool,
    /// A component that has been silent for this long is lost.
    pub timeout_ms: u64,
}

pub struct Dispatcher {
    numbers: Tracked<Numbers>,
    members: Membership,
    jobs: Jobs,
    steps: Steps,
    scheduler: Scheduler,
    images: Images,
    transcripts: Transcripts,
    followers: Followers,
    stage_outs: StageOuts,
    chaos: Chaos,
    fault_rate: FaultRate,
    halt: Option<Halt>,
    is_short_of_room: bool,
    timers: Timers,
    ready: Ready,
}

impl Dispatcher {
    /// `own` describes this process: its host, pid and address.
    pub fn new(stored: Stored, own: Join, settings: Settings, now_ms: u64) -> Self {
        let Cluster { numbers, members, shares_ms, backed_up_ms, chaos_ticket } = stored.cluster;
        let (mut timers, mut steps) = (Timers::new(now_ms), Steps::default());
        stored.jobs.iter().for_each(|(record, _)| steps.note(record));
        let jobs = Jobs::load(stored.jobs, stored.savepoints, now_ms);
        let awaited = jobs.channel_memories().map(|server| server.id);
        let members = Membership::new(members, &own, awaited, settings.timeout_ms, &mut timers);
        let mut transcripts = Transcripts::new(now_ms);
        for job in jobs.open() {
            job.spec.attached.then(|| timers.set(Timer::Submitter(job.id()), members.grace_ms()));
            job.record.started_ms.inspect(|_| transcripts.open(job, now_ms));
        }
        let scheduler = Scheduler::new(&jobs, shares_ms, now_ms);
        let mut dispatcher = Self {
            numbers: Tracked::stored(numbers),
            members,
            jobs,
            steps,
            scheduler,
            images: Images::default(),
            transcripts,
            followers: Followers::default(),
            stage_outs: StageOuts::default(),
            chaos: Chaos::new(settings.allows_chaos, chaos_ticket),
            fault_rate: FaultRate::default(),
            halt: None,
            is_short_of_room: false,
            timers,
            ready: Ready::default(),
        };
        dispatcher.jobs.mark_running(now_ms, What::NewDispatcher);
        backed_up_ms.inspect(|&at_ms| dispatcher.go_on_from_backup(at_ms));
        dispatcher.go_on_without(dispatcher.members.leaving().collect());
        dispatcher
    }

    pub fn now_ms(&self) -> u64 {
        self.timers.now_ms()
    }

    /// Sets the time for the events that follow.
    pub fn handle_time(&mut self, now_ms: u64) {
        let before_ms = self.now_ms();
        self.timers.advance(now_ms);
        self.account_for_sleep(before_ms);
    }

    /// When [`Dispatcher::ready`] should next be called, if nothing happens before.
    pub fn wake_at_ms(&self) -> u64 {
        if self.scheduler.is_due() { self.now_ms() } else { self.timers.wake_at_ms() }
    }

    /// A link `is_local` if it was a Unix socket, which closes only when a process ends.
    pub fn handle_link_down(&mut self, link: LinkId, is_local: bool) {
        self.member_left(link, is_local);
        self.client_left(link, is_local);
    }

    pub fn ready(&mut self) -> Ready {
        self.expire_members();
        let is_tick = self.timers.take(Timer::Tick);
        if is_tick {
            self.tick();
        }
        self.timers.take(Timer::Begin).then(|| self.scheduler.wake());
        if self.timers.take(Timer::Arrange) {
            self.jobs.running_ids().into_iter().for_each(|id| self.arrange_channels(id));
        }
        self.jobs.running_ids().into_iter().for_each(|id| self.serve_requests(id));
        for id in self.jobs.running_ids() {
            self.inject_faults(id);

            self.jobs[&id].release_output_if_due();
            self.advance_cuts(id);
            self.advance_savepoint(id);
            self.advance_stop(id);
        }
        self.tell_dependents();
        if self.scheduler.take_turn() {
            self.place();
            self.tell_dependents();
        }
        self.serve_transcripts(is_tick);
        for id in self.jobs.running_ids() {
            self.jobs[&id].tell_places(&self.members, &mut self.ready);
            self.jobs[&id].serve_terminal(is_tick, !self.is_short_of_room, &mut self.ready);
        }
        if let Some(live) = self.images.take_live_list(&self.jobs, &self.numbers) {
            self.broadcast(Role::CheckpointServer, &Order::LiveImages(live));
        }
        self.followers.answer(&self.jobs, &mut self.ready);
        self.answer_steps();
        self.advance_halt();
        self.stage_outs.answer(&self.jobs, &self.members, &mut self.ready);
        self.set_timer_of_jobs();
        self.store_changes();
        std::mem::take(&mut self.ready)
    }

    fn tick(&mut self) {
        let now_ms = self.now_ms();
        self.timers.set(Timer::Tick, TICK_MS);
        self.members.forgive(&mut self.timers).then(|| self.scheduler.wake());
        self.images.mend_copies(&self.jobs, &self.members, now_ms, &mut self.ready);
        let ranks = self.jobs.running().map(|job| u64::from(job.ranks())).sum();
        if self.fault_rate.advance(now_ms, ranks) {
            self.broadcast(Role::Executor, &self.fault_rate.order());
        }
        self.dismiss_drained();
        self.cancel_orphans();
        self.jobs.running_ids().iter().for_each(|id| self.jobs[id].stalls.expire(now_ms));
        self.cancel_unattended_steps();
        self.scheduler.update_shares(&self.jobs, now_ms);
        for id in self.jobs.running_ids() {
            self.warn_of_time_limit(id);
            self.enforce_time_limit(id);
            self.enforce_wait(id);
        }
        self.retry_missing_savepoints();
    }

    fn set_timer_of_jobs(&mut self) {
        let now_ms = self.now_ms();
        let planned = self.jobs.running().flat_map(|job| {
            let stop = job.record.stop().map(|stop| stop.stop_at_ms.unwrap_or(stop.deadline_ms));
            let faults = job
                .record
                .faults
                .iter()
                .chain(&job.record.faults_for_steps)
                .map(|planned| planned.due_ms);
            faults.chain(stop).chain([job.savepoint_due_ms(&self.fault_rate)])
        });
        let next_ms = planned.filter(|&at_ms| at_ms > now_ms).min().unwrap_or(u64::MAX);
        self.timers.set(Timer::Jobs, next_ms - now_ms);
    }

    fn store_changes(&mut self) {
        if self.numbers.take_change() | self.members.take_change() | self.chaos.take_change() {
            self.ready.changes.push(Change::Cluster(Cluster {
                numbers: self.numbers.clone(),
                members: self.members.all().cloned().collect(),
                shares_ms: self.scheduler.shares_ms().clone(),
                backed_up_ms: None,
                chaos_ticket: self.chaos.last_ticket(),
            }));
        }
        for id in self.jobs.store_changes(self.timers.now_ms(), &mut self.ready) {
            self.scheduler.note_change(&self.jobs[&id]);
        }
    }

    /// The links of the clients that wait for news of a job.
    pub fn followers(&self) -> impl Iterator<Item = LinkId> {
        self.followers.links()
    }

    /// The channel memories that running jobs use.
    pub fn channel_memories(&self) -> impl Iterator<Item = &Server> {
        self.jobs.channel_memories()
    }

    pub fn is_avoided(&self, channel_memory: ComponentId) -> bool {
        self.members.is_avoided(channel_memory)
    }

    fn job(&mut self, id: JobId) -> &mut Job {
        &mut self.jobs[&id]
    }

    fn capacity(&self) -> Capacity<'_> {
        Capacity::new(&self.jobs, &self.members, self.now_ms())
    }

    fn order(&mut self, component: ComponentId, order: Order) {
        self.members.order(component, order, &mut self.ready);
    }

    fn broadcast(&mut self, role: Role, order: &Order) {
        self.members.broadcast(role, order, &mut self.ready);
    }
}
