//! How ranks join a recovery group, take its cuts, and go back together.

use std::collections::BTreeSet;

use cmde_protocol::clause::Clause;
use cmde_protocol::control::Order;
use cmde_protocol::group::Tail;
use cmde_protocol::job::Recovery;
use cmde_protocol::setback::Setback;
use cmde_protocol::status::EventKind;
use cmde_protocol::timeline::{Turn, What};
use cmde_protocol::{ComponentId, Incarnation, JobId, Rank, Role, SavepointId};

use super::{Change, Dispatcher};

impl Dispatcher {
    /// The executor asks again if the traffic goes on, so a wish that comes at a bad time is dropped.
    pub(super) fn handle_wish_to_join(
        &mut self,
        id: JobId,
        own: Incarnation,
        neighbours: Vec<Incarnation>,
    ) {
        let Some((_, executor)) = self.jobs.current(own) else { return };
        let (job, mut ranks) = (&self.jobs[&id], BTreeSet::new());
        let is_beside_it = |other: &Incarnation| {
            other.attempt == own.attempt && self.jobs.current(*other) == Some((id, executor))
        };
        for incarnation in neighbours.into_iter().chain([own]).filter(is_beside_it) {
            if !ranks.contains(&incarnation.rank) {
                ranks.extend(job.group_of(incarnation.rank));
            }
        }
        // A group that is spread over executors takes in no more, or faults would in the end join all.
        let runs_here = |rank: &Rank| {
            let record = &job.record.ranks[rank.index()];
            record.finished || (record.executor == Some(executor) && record.pid.is_some())
        };
        let is_allowed =
            job.spec.recovery == Recovery::Auto && !job.is_stopping() && !job.saves.is_under_way();
        if !is_allowed || ranks == job.group_of(own.rank) || !ranks.iter().all(runs_here) {
            return;
        }
        ranks.iter().for_each(|&rank| self.abandon_cut(id, rank));
        let (now_ms, job) = (self.now_ms(), self.job(id));
        job.join(&ranks, executor, now_ms);
        let members = job.members(ranks);
        self.order(executor, Order::Join(own.attempt, members));
    }

    /// An executor that has been away may have missed a join, and has let go of any cut.
    pub(super) fn repeat_joins(&mut self, id: JobId, executor: ComponentId) {
        let job = &self.jobs[&id];
        let here =
            job.placed().into_iter().filter(|(_, host)| *host == executor && !job.is_one_group());
        let groups = BTreeSet::from_iter(
            here.filter_map(|(one, _)| Some((one.attempt, job.member(one.rank)?.group))),
        );
        for (attempt, group) in groups {
            self.abandon_cut(id, group);
            let job = &self.jobs[&id];
            self.order(executor, Order::Join(attempt, job.members(job.group_of(group))));
        }
    }

    pub(super) fn handle_wish_for_cut(&mut self, id: JobId, rank: Rank, is_last: bool) {
        let (now_ms, job) = (self.now_ms(), &self.jobs[&id]);
        let Some(group) = job.member(rank).map(|member| member.group) else { return };
        // A savepoint is a cut of every group, and waits for theirs to end.
        if job.saves.is_under_way() || job.savepoint_due_ms(&self.fault_rate) <= now_ms {
            return;
        } else if job.is_one_group() || job.goes_back_with_a_sharer(rank) {
            return self.job(id).saves.hurry_unless_failing();
        }
        let is_there = |rank: Rank| self.can_be_cut(&job.record.ranks[rank.index()]);
        if job.groups.may_cut(group, is_last, now_ms)
            && self.members.has_any(Role::CheckpointServer)
            && job.group_of(rank).into_iter().all(is_there)
        {
            self.numbers.edit().last_savepoint.0 += 1;
            let order = self.members.orders(&mut self.ready);
            self.jobs[&id].begin_cut(self.numbers.last_savepoint, group, now_ms, order);
        }
    }

    pub(super) fn advance_cuts(&mut self, id: JobId) {
        let (now_ms, order) = (self.timers.now_ms(), self.members.orders(&mut self.ready));
        if let Some(changes) = self.jobs[&id].advance_cuts(now_ms, order) {
            self.ready.changes.extend(changes);
            self.images.note_change();
        }
    }

    /// Abandons the cut of the rank's group, if one is under way.
    pub(super) fn abandon_cut(&mut self, id: JobId, rank: Rank) {
        let (now_ms, order) = (self.timers.now_ms(), self.members.orders(&mut self.ready));
        if self.jobs[&id].groups.abandon(rank, now_ms, order) {
            self.images.note_change();
        }
    }

    pub(super) fn handle_unusable_cut(
        &mut self,
        id: JobId,
        incarnation: Incarnation,
        cut: SavepointId,
        cause: &str,
    ) {
        let (now_ms, rank, job) = (self.now_ms(), incarnation.rank, self.job(id));
        let warning = format!("rank {rank} cannot use its image in its group's cut: {cause}");
        job.note_of_rank(now_ms, rank, EventKind::Warning, warning);
        let unused = job.give_up_cut(rank, cut);
        self.ready.changes.extend(unused.into_iter().map(Change::DropSavepoint));
        self.images.note_change();
        self.vacate(incarnation);
        self.go_back_with(id, incarnation, false);
    }

    /// The incarnation is gone, by a fault or a hand-over. So is that of every other member of its group.
    pub(super) fn go_back_with(&mut self, id: JobId, lost: Incarnation, is_handed_over: bool) {
        let (now_ms, job) = (self.now_ms(), &self.jobs[&id]);
        if job.attempt() != Some(lost.attempt) || job.is_stopping() {
            return;
        } else if let Some(setback) = job.setback_of(lost.rank, is_handed_over) {
            return self.begin_again(lost.attempt, setback);
        } else if job.member(lost.rank).is_none() {
            return;
        }
        let mut ranks = job.group_of(lost.rank);
        let has_no_cut = |rank: &&Rank| {
            job.member(**rank).is_some_and(|member| member.has_been_cut && member.cuts.is_empty())
        };
        if let Some(&rank) = ranks.iter().find(has_no_cut) {
            return self.handle_unrecoverable(lost.attempt, Setback::NoUsableImage(rank));
        }
        ranks.retain(|&rank| {
            !job.has_exited_for_good(rank) && (rank == lost.rank || Clause::FenceGroup.holds())
        });
        // The ranks that a savepoint has running have all had slots at one time.
        let has_exited = |rank: &Rank| job.record.ranks[rank.index()].finished;
        if !job.record.spawns.is_empty() && !job.spec.oversubscribes && ranks.iter().any(has_exited)
        {
            return self.handle_unrecoverable(lost.attempt, Setback::SlotsPassedOn);
        }
        let mut others = Vec::new();
        for rank in ranks {
            self.job(id).member_mut(rank).is_going_back = true;
            let record = &self.jobs[&id].record.ranks[rank.index()];
            if !record.finished && record.executor.is_none() {
                continue;
            }
            let (incarnation, has_run) = (
                Incarnation { rank, number: record.incarnation, ..lost },
                record.finished || record.pid.is_some(),
            );
            let lost_ms =
                if has_run && !is_handed_over { now_ms.saturating_sub(record.saved_ms) } else { 0 };
            self.account_for_going_back(id, lost_ms);
            self.vacate(incarnation);
            let job = self.job(id);
            job.mark(now_ms, What::Rank(rank, Turn::WentBack { with: lost.rank, lost_ms }));
            let record = &mut job.edit().ranks[rank.index()];
            (record.finished, record.reason) = (false, Some("it goes back with its group".into()));
            others.push(rank);
        }
        if !others.is_empty() {
            let (ranks, go) = if others.len() == 1 { ("rank", "goes") } else { ("ranks", "go") };
            let message =
                format!("{ranks} {} {go} back with rank {}", Rank::list(others), lost.rank);
            self.job(id).note_of_rank(now_ms, lost.rank, EventKind::GroupWentBack, message);
        }
        self.scheduler.wake();
    }

    /// No member replays before it is stored which of the group's determinants count.
    pub(super) fn handle_fenced(&mut self, id: JobId, incarnation: Incarnation, tail: Tail) {
        for rank in self.job(id).note_fenced(incarnation.rank, tail) {
            let record = &self.jobs[&id].record.ranks[rank.index()];
            if let (Some(executor), Some(member)) = (record.executor, &record.member) {
                let incarnation = Incarnation { rank, number: record.incarnation, ..incarnation };
                self.order(executor, Order::Replay(incarnation, member.void.clone()));
            }
        }
    }
}
