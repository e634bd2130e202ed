//! The members of one recovery group that are on this executor.
//!
//! Their messages to one another wait for no determinant, so one member's determinants may follow from
//! another's. They therefore become stable in *rounds*. Each is marked with the round in which it was
//! made, a round is ended for all members at once, and its determinants count only when every
//! member's have been logged. What leaves the group waits for that.

use std::collections::{BTreeMap, BTreeSet};

use cmde_protocol::group::{Closure, Members};
use cmde_protocol::{AttemptId, Incarnation};

use crate::rank::RankMachine;

pub type Ranks = BTreeMap<Incarnation, RankMachine>;

pub struct Group {
    /// All of them, wherever they are.
    members: Vec<Incarnation>,
    /// Those whose messages to one another may go unlogged.
    linked: BTreeSet<Incarnation>,
    /// The rounds that are not yet stable: one, or one of each group that has merged into this.
    rounds: Vec<Round>,
    /// A member's determinants are lost, so no round can be whole. The dispatcher takes the group back.
    is_broken: bool,
}

struct Round {
    number: u64,
    parts: Vec<Part>,
}

struct Part {
    member: Incarnation,
    /// The fragment before which its determinants count, when all parts have been logged to their `end`.
    closed: u64,
    end: u64,
}

impl Group {
    pub fn new(attempt: AttemptId, members: &Members) -> Self {
        let members = members.iter().map(|&(rank, number)| Incarnation { attempt, rank, number });
        Self {
            members: members.collect(),
            linked: BTreeSet::new(),
            rounds: Vec::new(),
            is_broken: false,
        }
    }

    pub fn has(&self, incarnation: Incarnation) -> bool {
        self.members.binary_search(&incarnation).is_ok()
    }

    pub fn overlaps(&self, other: &Self) -> bool {
        self.members.iter().any(|&member| other.has(member))
    }

    pub fn covers(&self, other: &Self) -> bool {
        other.members.iter().all(|&member| self.has(member))
    }

    pub fn absorb(&mut self, former: Self) {
        // Their numbers would pass for those of rounds that had the new members too.
        self.rounds.extend(former.rounds.into_iter().map(|round| Round { number: 0, ..round }));
        self.is_broken |= former.is_broken;
    }

    fn here<'a>(&self, ranks: &'a Ranks) -> impl Iterator<Item = &'a RankMachine> {
        self.members.iter().filter_map(|member| ranks.get(member)).filter(|rank| rank.is_member())
    }

    fn for_each(&self, ranks: &mut Ranks, mut work: impl FnMut(&mut RankMachine)) {
        for member in &self.members {
            ranks.get_mut(member).filter(|rank| rank.is_member()).into_iter().for_each(&mut work);
        }
    }

    pub fn is_here(&self, ranks: &Ranks) -> bool {
        self.members.iter().any(|member| ranks.contains_key(member))
    }

    /// The executor no longer has this rank.
    pub fn note_gone(&mut self, rank: &RankMachine) {
        self.is_broken |= self.has(rank.incarnation()) && rank.has_unclosed_determinants();
    }

    pub fn handle_tick(&self, ranks: &mut Ranks) {
        let with_news = self.here(ranks).filter(|rank| rank.has_sent_news()).count();
        let size = self.members.len();
        self.for_each(ranks, |rank| {
            let is_whole_job = size == rank.start.ranks as usize;
            rank.note_news_of_group(with_news > 0 || is_whole_job, with_news == size)
        });
    }

    pub fn advance(&mut self, ranks: &mut Ranks, now_ms: u64) {
        self.link(ranks);
        let is_logged =
            |part: &Part| ranks.get(&part.member).is_some_and(|rank| rank.has_logged(part.end));
        for round in
            Vec::from_iter(self.rounds.extract_if(.., |round| round.parts.iter().all(is_logged)))
        {
            self.for_each(ranks, |rank| rank.set_stable_round(round.number));
            for Part { member, closed, .. } in round.parts {
                ranks.entry(member).and_modify(|rank| rank.handle_closed(closed, now_ms));
            }
        }
    }

    fn link(&mut self, ranks: &mut Ranks) {
        if self.linked.len() == self.members.len() {
            return;
        }
        let ready = self
            .here(ranks)
            .filter(|rank| rank.is_ready_for_unlogged())
            .map(RankMachine::incarnation);
        let fresh = BTreeSet::from_iter(ready.filter(|member| !self.linked.contains(member)));
        if fresh.is_empty() {
            return;
        }
        self.linked.extend(&fresh);
        for &sender in &self.linked {
            let receivers = if fresh.contains(&sender) { &self.linked } else { &fresh };
            let receivers =
                receivers.iter().filter(|&&one| one != sender).filter_map(|one| ranks.get(one));
            let peers = receivers
                .map(|one| (one.incarnation().rank, one.takes_unlogged_from(sender)))
                .collect();
            ranks.entry(sender).and_modify(|rank| rank.unlog(peers));
        }
    }

    /// The members here, if a round is to be ended now.
    pub fn due_round(&mut self, ranks: &Ranks) -> Option<Vec<Incarnation>> {
        if !self.rounds.is_empty() || !self.here(ranks).any(RankMachine::wants_round) {
            return None;
        }
        self.note_given_up(ranks);
        let is_due = !self.is_broken && self.here(ranks).all(RankMachine::has_room_for_a_round);
        is_due.then(|| self.here(ranks).map(RankMachine::incarnation).collect())
    }

    fn note_given_up(&mut self, ranks: &Ranks) {
        let is_lost = |rank: &RankMachine| rank.is_given_up() && rank.has_unclosed_determinants();
        self.is_broken = self.is_broken || self.here(ranks).any(is_lost);
    }

    /// The round has been ended, and every member's outbox has been read since.
    pub fn close_round(&mut self, number: u64, ranks: &mut Ranks, now_ms: u64) {
        self.note_given_up(ranks);
        let mut parts = Vec::new();
        self.for_each(ranks, |rank| {
            let member = rank.incarnation();
            parts.extend(rank.part_in_round().map(|(closed, end)| Part { member, closed, end }));
        });
        if self.is_broken {
            return;
        }
        let ends = Vec::from_iter(parts.iter().map(|part| (part.member.rank, part.end)));
        for Part { member, closed, .. } in &mut parts {
            let closure = Closure { closed: *closed, ends: ends.clone() };
            ranks.entry(*member).and_modify(|rank| *closed = rank.log_closure(closure));
        }
        self.rounds.push(Round { number, parts });
        self.advance(ranks, now_ms);
    }
}
