//! Stopping a whole cluster in order: every job stays at a savepoint, and none begins. The next dispatcher
//! then waits for no member that has stopped with this one.

use std::collections::BTreeSet;

use cmde_protocol::client::Reply;
use cmde_protocol::setback::Setback;
use cmde_protocol::{ComponentId, JobId, LinkId};

use super::{Dispatcher, Job};

/// It lasts as long as its client's link.
pub struct Halt {
    client: LinkId,
    deadline_ms: u64,
    /// Taken when the client is answered.
    leaving: Option<Vec<ComponentId>>,
    pub unsaved: BTreeSet<JobId>,
}

impl Dispatcher {
    pub(super) fn begin_halt(&mut self, client: LinkId, leaving: Vec<ComponentId>, within_ms: u64) {
        let deadline_ms = self.now_ms().saturating_add(within_ms);
        let unsaved = BTreeSet::from_iter(self.jobs.running_ids());
        unsaved
            .iter()
            .filter(|_| within_ms > 0)
            .for_each(|id| self.jobs[id].saves.set_halting(true));
        self.halt = Some(Halt { client, deadline_ms, leaving: Some(leaving), unsaved });
    }

    pub(super) fn advance_halt(&mut self) {
        let Some(Halt { client, deadline_ms, leaving, unsaved }) = &mut self.halt else { return };
        let is_over = *deadline_ms <= self.timers.now_ms()
            || self.jobs.running().all(|job| job.saves.keep_failing() && !job.is_stopping());
        let Some(leaving) = leaving.take_if(|_| is_over) else { return };
        self.members.set_leaving(&leaving);
        let jobs = unsaved.iter().filter_map(|id| self.jobs.get(id));
        let cause = |job: &Job| match (job.saves.last_failure(), job.attempt()) {
            (Some(cause), _) => cause.into(),
            (None, Some(_)) => "its grace was too short".into(),
            (None, None) => "it had lost ranks".into(),
        };
        let unsaved = jobs.filter(|job| !job.has_an_outcome()).map(|job| (job.id(), cause(job)));
        self.ready.send(*client, Reply::Halted(unsaved.collect()));
    }

    /// The cluster goes on, if the command that was to stop it has gone.
    pub(super) fn end_halt_of(&mut self, link: LinkId) {
        if self.halt.take_if(|halt| halt.client == link).is_some() {
            self.members.set_leaving(&[]);
            self.jobs.running_ids().iter().for_each(|id| self.jobs[id].saves.set_halting(false));
            self.scheduler.wake();
        }
    }

    /// This process is about to end in order.
    pub fn note_own_end(&mut self) {
        self.members.note_own_end();
    }

    /// For a dispatcher with a new address, which none of the last one's members can find.
    pub fn forget_members(&mut self) {
        self.go_on_without(self.members.all().map(|member| member.id).collect());
    }

    /// These members have stopped with the last dispatcher. That is no fault of a job's, and so never makes it give up.
    pub(super) fn go_on_without(&mut self, gone: BTreeSet<ComponentId>) {
        let has_no_log = |job: &&Job| {
            let mut servers = job.plan().into_iter().flat_map(|plan| &plan.servers).peekable();
            !job.is_stopping()
                && servers.peek().is_some()
                && servers.all(|one| gone.contains(&one.id))
        };
        for id in Vec::from_iter(self.jobs.running().filter(has_no_log).map(Job::id)) {
            self.go_back(id, Setback::ClusterStopped);
        }
        gone.into_iter().for_each(|id| self.lose_for_good(id));
    }
}
