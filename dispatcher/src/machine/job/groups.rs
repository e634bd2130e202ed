//! A job's recovery groups: who is in which, and the cuts that each can go back to.

use std::collections::{BTreeMap, BTreeSet};

use cmde_protocol::clause::Clause;
use cmde_protocol::group::{GroupCut, Members, Membership, Rollback, Tail};
use cmde_protocol::job::Recovery;
use cmde_protocol::savepoint::Progress;
use cmde_protocol::setback::Setback;
use cmde_protocol::status::EventKind;
use cmde_protocol::timeline::{Turn, What};
use cmde_protocol::{ComponentId, IncarnationNumber, Rank, SavepointId};

use super::Job;
use super::cut::{Cutting, Next, Orders};
use crate::machine::Change;
use crate::records::{CutOf, Member, Part, RankRecord, Savepoint};

/// The older cut is for when the newer turns out to be damaged.
const KEPT: usize = 2;
const FIRST_RETRY_MS: u64 = 50;
const MOST_DOUBLINGS: u32 = 10;
/// A hand-over has no time to wait longer.
const LAST_RETRY_MS: u64 = 250;

#[derive(Default)]
pub struct Groups {
    /// The committed cuts, but for savepoints.
    cuts: BTreeMap<SavepointId, Savepoint>,
    /// By group, like the next.
    under_way: BTreeMap<Rank, Cutting>,
    /// How many cuts in a row have failed, and when the last did.
    failures: BTreeMap<Rank, (u32, u64)>,
    /// Of the members that go back and have been fenced.
    tails: BTreeMap<Rank, Tail>,
}

impl Groups {
    pub fn new(cuts: Vec<Savepoint>) -> Self {
        Self { cuts: cuts.into_iter().map(|cut| (cut.id, cut)).collect(), ..Self::default() }
    }

    pub fn cuts(&self) -> impl Iterator<Item = &Savepoint> {
        self.cuts.values()
    }

    pub fn ids(&self) -> impl Iterator<Item = SavepointId> {
        self.cuts.keys().copied().chain(self.under_way.values().map(Cutting::id))
    }

    pub fn is_cutting(&self) -> bool {
        !self.under_way.is_empty()
    }

    pub fn may_cut(&self, group: Rank, is_last: bool, now_ms: u64) -> bool {
        let has_waited = |&(failures, at_ms): &(u32, u64)| {
            let wait_ms = FIRST_RETRY_MS << (failures - 1).min(MOST_DOUBLINGS);
            now_ms >= at_ms + if is_last { wait_ms.min(LAST_RETRY_MS) } else { wait_ms }
        };
        !self.under_way.contains_key(&group) && self.failures.get(&group).is_none_or(has_waited)
    }

    /// Abandons the cut that this rank is in, and returns whether there was one.
    pub fn abandon(&mut self, rank: Rank, now_ms: u64, order: impl Orders) -> bool {
        let group =
            self.under_way.iter().find(|(_, cutting)| cutting.has(rank)).map(|(group, _)| *group);
        let Some((group, cutting)) = group.and_then(|group| self.under_way.remove_entry(&group))
        else {
            return false;
        };
        cutting.abandon(order);
        let (failures, at_ms) = self.failures.entry(group).or_default();
        (*failures, *at_ms) = (*failures + 1, now_ms);
        true
    }

    /// False if the rank refuses the cut.
    pub fn note_progress(&mut self, rank: Rank, id: SavepointId, progress: Progress) -> bool {
        let cutting = self.under_way.values_mut().find(|cutting| cutting.id() == id);
        cutting.is_none_or(|cutting| cutting.note_progress(rank, progress).is_ok())
    }

    pub fn forget_tail(&mut self, rank: Rank) {
        self.tails.remove(&rank);
    }
}

impl Job {
    /// Whether all its ranks are one group, which logs nothing for a replay and goes back to a savepoint.
    pub fn is_one_group(&self) -> bool {
        let is_forced = self.record.goes_back_whole && self.spec.recovery != Recovery::Rank;
        self.spec.ranks > 1 && (self.spec.recovery == Recovery::Job || is_forced)
    }

    pub fn goes_back_whole(&self) -> bool {
        self.record.goes_back_whole || self.is_one_group()
    }

    /// Why all ranks go back when this one leaves its executor, if they do. After a hand-over nothing is replayed.
    pub fn setback_of(&self, rank: Rank, is_handed_over: bool) -> Option<Setback> {
        if self.record.has_racing_threads && !is_handed_over {
            Some(Setback::RacingThreads)
        } else if self.goes_back_with_a_sharer(rank) {
            Some(Setback::SharedWindow)
        } else if self.record.goes_back_whole && !is_handed_over {
            Some(Setback::NoReplay)
        } else {
            self.is_one_group().then_some(Setback::OneGroup)
        }
    }

    pub fn member(&self, rank: Rank) -> Option<&Member> {
        self.record.ranks.get(rank.index())?.member.as_ref()
    }

    pub fn member_mut(&mut self, rank: Rank) -> &mut Member {
        self.edit().ranks[rank.index()]
            .member
            .get_or_insert_with(|| Member { group: rank, ..Member::default() })
    }

    /// The ranks that go back with this one, and itself.
    pub fn group_of(&self, rank: Rank) -> BTreeSet<Rank> {
        let Some(group) = self.member(rank).map(|member| member.group) else {
            return [rank].into();
        };
        let is_in_it = |record: &RankRecord| {
            record.member.as_ref().is_some_and(|member| member.group == group)
        };
        self.record
            .each_rank()
            .filter(|(_, record)| is_in_it(record))
            .map(|(rank, _)| rank)
            .collect()
    }

    pub fn members(&self, ranks: impl IntoIterator<Item = Rank>) -> Members {
        let with_number = |rank: Rank| {
            let RankRecord { incarnation, executor, .. } = &self.record.ranks[rank.index()];
            (rank, IncarnationNumber(incarnation.0 + u32::from(executor.is_none())))
        };
        ranks.into_iter().map(with_number).collect()
    }

    /// Makes these ranks one group. It must hold the groups that they are in.
    pub fn join(&mut self, ranks: &BTreeSet<Rank>, executor: ComponentId, now_ms: u64) {
        let Some(&group) = ranks.first() else { return };
        for &rank in ranks {
            if self.member(rank).is_none_or(|member| member.group != group) {
                self.mark(now_ms, What::Rank(rank, Turn::Joined(group)));
            }
            self.member_mut(rank).group = group;
        }
        let message = format!(
            "ranks {} on {executor} are one group: their messages to one another are not logged, and they go back together",
            Rank::list(ranks.iter().copied())
        );
        self.note_of_rank(now_ms, group, EventKind::GroupJoined, message);
    }

    fn cut(&self, id: SavepointId) -> Option<&Savepoint> {
        self.groups
            .cuts
            .get(&id)
            .or_else(|| self.saves.kept().iter().find(|savepoint| savepoint.id == id))
    }

    fn newest_part(&self, rank: Rank) -> Option<(CutOf, &Part)> {
        let newest = *self.member(rank)?.cuts.last()?;
        Some((newest, self.cut(newest.id)?.parts.get(&rank)?))
    }

    /// Whether the rank's exit is in the cut that it would go back to.
    pub fn has_exited_for_good(&self, rank: Rank) -> bool {
        matches!(self.newest_part(rank), Some((_, Part::Finished { .. })))
            || (self.record.ranks[rank.index()].finished && !Clause::ExitWithCut.holds())
    }

    /// What the rank's next incarnation is told, on this executor.
    pub fn membership(&self, rank: Rank, executor: ComponentId) -> Option<Membership> {
        let (member, mut ranks) = (self.member(rank)?, self.group_of(rank));
        if self.is_one_group() {
            // Nothing is fenced or replayed, so only its neighbours concern it.
            ranks.retain(|rank| self.record.ranks[rank.index()].executor == Some(executor));
        }
        let cut = match self.newest_part(rank) {
            Some((newest, Part::Running(saved))) => {
                let is_in_it = |rank: &Rank| {
                    self.member(*rank).is_some_and(|member| member.cuts.contains(&newest))
                };
                let ranks = ranks.iter().copied().filter(is_in_it).collect();
                Some(Box::new(GroupCut { id: newest.id, ranks, saved: (**saved).clone() }))
            }
            _ => None,
        };
        let rollback = member.is_going_back.then(|| Rollback { cut, void: member.void.clone() });
        Some(Membership { members: self.members(ranks), rollback })
    }

    /// Returns the members that may replay: all, when the last has been fenced.
    pub fn note_fenced(&mut self, rank: Rank, tail: Tail) -> Vec<Rank> {
        let is_going_back =
            |rank: &Rank| self.member(*rank).is_some_and(|member| member.is_going_back);
        if !is_going_back(&rank) {
            return vec![rank];
        }
        let ranks = Vec::from_iter(self.group_of(rank).into_iter().filter(is_going_back));
        self.groups.tails.insert(rank, tail);
        if !ranks.iter().all(|rank| self.groups.tails.contains_key(rank)) {
            return Vec::new();
        }
        let tails = BTreeMap::from_iter(
            ranks.iter().filter_map(|rank| self.groups.tails.remove_entry(rank)),
        );
        for (&rank, tail) in &tails {
            let void = match Clause::CloseDeterminants.holds() {
                true => tail.void(|other| Some(tails.get(&other)?.end)),
                false => tail.end..tail.end,
            };
            let member = self.member_mut(rank);
            member.void.retain(|void| !void.is_empty());
            member.void.push(void);
            member.is_going_back = false;
        }
        ranks
    }

    pub fn begin_cut(&mut self, id: SavepointId, group: Rank, now_ms: u64, order: impl Orders) {
        let draft = Savepoint { id, job: self.id(), is_partial: true, ..Savepoint::default() };
        let cutting = Cutting::begin(self, draft, self.group_of(group), now_ms, order);
        self.groups.under_way.insert(group, cutting);
    }

    /// Returns the changes to store, if a cut has ended.
    pub fn advance_cuts(&mut self, now_ms: u64, mut order: impl Orders) -> Option<Vec<Change>> {
        let mut changes = None::<Vec<_>>;
        for group in Vec::from_iter(self.groups.under_way.keys().copied()) {
            let next = self
                .groups
                .under_way
                .get_mut(&group)
                .and_then(|one| one.advance(now_ms, &mut order));
            let checked = match next {
                _ if self.is_stopping() => None,
                None => continue,
                Some(Next::Fail(_)) => None,
                Some(Next::Check) => self.groups.under_way[&group].check(self),
                Some(Next::Commit { .. }) => {
                    changes.get_or_insert_default().extend(self.commit_cut(group, &mut order));
                    continue;
                }
            };
            match checked.zip(self.groups.under_way.get_mut(&group)) {
                Some((checked, cutting)) => cutting.store(checked, false, &mut order),
                None => {
                    self.groups.abandon(group, now_ms, &mut order);
                    changes.get_or_insert_default();
                }
            }
        }
        changes
    }

    fn commit_cut(&mut self, group: Rank, order: impl Orders) -> Vec<Change> {
        let Some(cutting) = self.groups.under_way.remove(&group) else { return Vec::new() };
        let cut = cutting.commit(|_| true, order);
        self.groups.failures.remove(&group);
        self.groups.cuts.insert(cut.id, cut.clone());
        let dropped = self.adopt_cut(&cut).into_iter().map(Change::DropSavepoint);
        [Change::Savepoint(Box::new(cut))].into_iter().chain(dropped).collect()
    }

    /// Makes a cut the newest of each group that it has. Returns the cuts that are no longer needed.
    pub(super) fn adopt_cut(&mut self, cut: &Savepoint) -> Vec<SavepointId> {
        let groups = cut.parts.keys().filter_map(|&rank| Some((rank, self.member(rank)?.group)));
        let groups = Vec::from_iter(groups.filter(|_| !self.is_one_group()));
        let mut sizes = BTreeMap::<Rank, usize>::new();
        groups.iter().for_each(|(_, group)| *sizes.entry(*group).or_default() += 1);
        // Undoing the files of a rank that a savepoint has as finished would spoil that savepoint.
        let has_exited = |rank: &Rank| matches!(cut.parts[rank], Part::Finished { .. });
        let settled = groups.iter().filter(|(rank, _)| !cut.is_partial && has_exited(rank));
        let settled = BTreeSet::from_iter(settled.map(|(_, group)| *group));
        for (rank, group) in groups {
            let (size, mut cuts) = (sizes[&group], self.member_mut(rank).cuts.clone());
            cuts.retain(|_| !settled.contains(&group));
            // Going back to a smaller group's cut would need the log that this one's takes the place of.
            cuts.retain(|older| older.size == size && self.cut(older.id).is_some());
            cuts.push(CutOf { id: cut.id, group, size });
            cuts.drain(..cuts.len().saturating_sub(KEPT));
            let first_read = |one: &CutOf| match self.cut(one.id)?.parts.get(&rank)? {
                Part::Running(saved) => Some(saved.image.cut.determinants),
                Part::Finished { .. } => None,
            };
            let first_read = cuts.iter().filter_map(first_read).min().unwrap_or(0);
            let member = self.member_mut(rank);
            let last = member.void.pop();
            member.void.retain(|void| void.end > first_read);
            member.void.extend(last);
            (member.cuts, member.has_been_cut) = (cuts, true);
        }
        self.drop_unused_cuts()
    }

    /// The cut cannot be restored for this rank. Returns the cuts that are no longer needed.
    pub fn give_up_cut(&mut self, rank: Rank, id: SavepointId) -> Vec<SavepointId> {
        let Some(bad) = self
            .member(rank)
            .and_then(|member| member.cuts.iter().copied().find(|cut| cut.id == id))
        else {
            return Vec::new();
        };
        let ranks =
            if Clause::FallBackTogether.holds() { self.group_of(rank) } else { [rank].into() };
        ranks.into_iter().for_each(|rank| self.member_mut(rank).cuts.retain(|cut| *cut != bad));
        self.drop_unused_cuts()
    }

    fn drop_unused_cuts(&mut self) -> Vec<SavepointId> {
        let members = self.record.ranks.iter().filter_map(|rank| rank.member.as_ref());
        let used = BTreeSet::from_iter(members.flat_map(|member| &member.cuts).map(|cut| cut.id));
        let unused =
            Vec::from_iter(self.groups.cuts.keys().copied().filter(|id| !used.contains(id)));
        self.groups.cuts.retain(|id, _| used.contains(id));
        unused
    }
}
