//! What a job's savepoints need of the rest of the dispatcher. `job/cut.rs` has their phases.

use cmde_protocol::{JobId, Role};

use super::job::Advance;
use super::{Dispatcher, Timer};
use crate::records::RankRecord;

impl Dispatcher {
    pub(super) fn advance_savepoint(&mut self, id: JobId) {
        let (now_ms, order) = (self.timers.now_ms(), self.members.orders(&mut self.ready));
        match self.jobs[&id].advance_savepoint(&self.fault_rate, now_ms, order) {
            None => {}
            Some(Advance::Begin) => self.begin_savepoint(id),
            Some(Advance::Fail(cause)) => self.fail_savepoint(id, &cause),
            Some(Advance::Commit { stay }) => {
                let order = self.members.orders(&mut self.ready);
                let changes = self.jobs[&id].commit_savepoint(stay, now_ms, order);
                self.ready.changes.extend(changes);
                self.images.note_change();
                self.wake_steps_of(id);
                if stay {
                    self.halt.iter_mut().for_each(|halt| _ = halt.unsaved.remove(&id));
                    self.rewind(id);
                }
            }
        }
    }

    pub(super) fn can_be_cut(&self, rank: &RankRecord) -> bool {
        rank.finished
            || rank.pid.and(rank.executor).and_then(|host| self.members.link_of(host)).is_some()
    }

    fn begin_savepoint(&mut self, id: JobId) {
        let is_absent = |rank| !self.can_be_cut(rank);
        if let Some(rank) = self.jobs[&id].record.ranks.iter().position(is_absent) {
            return self.note_savepoint_failure(id, &format!("rank {rank} has no process"), false);
        } else if !self.members.has_any(Role::CheckpointServer) {
            self.job(id).saves.note_refusal();
            return self.note_savepoint_failure(id, "there is no checkpoint server", false);
        }
        self.numbers.edit().last_savepoint.0 += 1;
        let (now_ms, order) = (self.timers.now_ms(), self.members.orders(&mut self.ready));
        self.jobs[&id].begin_savepoint(self.numbers.last_savepoint, now_ms, order);
    }

    /// Abandons the savepoint that is under way, if there is one.
    pub(super) fn fail_savepoint(&mut self, id: JobId, cause: &str) {
        if self.jobs[&id].saves.is_under_way() {
            self.jobs[&id].abandon_savepoint(self.members.orders(&mut self.ready));
            self.images.note_change();
            self.note_savepoint_failure(id, cause, true);
        }
    }

    fn note_savepoint_failure(&mut self, id: JobId, cause: &str, worth_telling: bool) {
        self.wake_steps_of(id);
        let now_ms = self.now_ms();
        self.jobs[&id].note_savepoint_failure(cause, worth_telling, now_ms, &mut self.ready);
    }

    /// A step may be waiting for its script's savepoint.
    fn wake_steps_of(&mut self, id: JobId) {
        self.jobs[&id].record.is_script().then(|| self.scheduler.wake());
    }

    /// Hosts come back one by one, and a savepoint that is tried too soon would be given up.
    pub(super) fn missing_savepoint(&mut self, id: JobId) -> Option<String> {
        let (saves, timer) = (&self.jobs[&id].saves, Timer::SavepointServers(id));
        let have_all_spoken =
            || !self.members.stores().awaits_return && self.members.have_stores_settled();
        let is_there = saves.kept().last()?.keys().all(|key| self.images.is_accounted_for(key))
            || (saves.may_be_freed() && have_all_spoken());
        let has_store = self.members.has_any(Role::CheckpointServer);
        match is_there || !has_store {
            true => self.timers.stop(timer),
            false => self.timers.hasten(timer, self.members.grace_ms()),
        }
        let waits = !has_store || !(is_there || self.timers.is_due(timer));
        waits.then(|| "no checkpoint server that is up has all of its savepoint".into())
    }

    pub(super) fn retry_missing_savepoints(&mut self) {
        if self.timers.all().any(|timer| matches!(timer, Timer::SavepointServers(_))) {
            self.scheduler.wake();
        }
    }
}
