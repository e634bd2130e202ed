//! A rank's part in its recovery group. `crate::group` has what the members on one executor do together.

use std::collections::BTreeMap;

use cmde_protocol::channel::{Entry, Fence, Past, RequestBody};
use cmde_protocol::clause::Clause;
use cmde_protocol::control::{Proof, RankReport};
use cmde_protocol::fragment;
use cmde_protocol::group::{Closure, Members, Membership};
use cmde_protocol::job::{Recovery, Route};
use cmde_protocol::limits::MIB;
use cmde_protocol::{Incarnation, Rank};

use super::traffic::Distance;
use super::{ProcessCommand, RankMachine, Stage};

const ASK_EVERY_MS: u64 = 100;
/// A rank that has been found fit for images, or unfit, is looked at again after this.
const VETTED_MS: u64 = 1_000;
/// A channel that serves no replay is trimmed each time that it has passed on so much.
const RELAYED_BYTES: usize = 4 * MIB;
const LOGGING_IS_DEAR: &str = "logging its messages between executors costs the job over 10% of its time: with `--recovery job` they would be neither logged nor waited for, and any loss would take all ranks back to a savepoint";

pub struct Member {
    /// The members that have had earlier incarnations, until the channel is known to refuse those.
    unfenced: Members,
    ranks: Vec<Rank>,
    wants_round: bool,
    /// The process has ended, and all its determinants have been read.
    is_drained: bool,
    ask_at_ms: u64,
    relayed_bytes: usize,
    /// Whether some member has sent a message that is new, and whether every one has.
    has_some_news: bool,
    has_all_news: bool,
}

/// What a rank knows before it joins.
#[derive(Default)]
pub struct Candidate {
    /// For each sender, the fragment beyond all that its earlier incarnations can have got to this one.
    reach: BTreeMap<Rank, u64>,
    is_being_vetted: bool,
    /// Whether it could be imaged, and when that was found.
    vetted: Option<(bool, u64)>,
    /// How far it had sent when it ended.
    last_sent: Vec<(Rank, u64)>,
}

impl Candidate {
    pub fn forget_vetting(&mut self) {
        self.vetted = None;
    }
}

/// The members that a fence has to name. A first incarnation has no forerunner.
pub fn restarted(members: &Members) -> Members {
    members.iter().copied().filter(|(_, number)| number.0 > 1).collect()
}

impl Member {
    fn new(members: &Members) -> Self {
        Self {
            unfenced: restarted(members),
            ranks: members.iter().map(|(rank, _)| *rank).collect(),
            wants_round: false,
            is_drained: false,
            ask_at_ms: 0,
            relayed_bytes: 0,
            has_some_news: false,
            has_all_news: false,
        }
    }

    pub fn at_start(group: &Membership, ranks: u32) -> Self {
        let mut member = Self::new(&group.members);
        let cut = group.rollback.as_ref().and_then(|rollback| rollback.cut.as_ref());
        if cut.is_some_and(|cut| cut.ranks.len() == ranks as usize) {
            member.note_cut_of_all_ranks();
        }
        member
    }

    /// At such a cut no rank has consumed more than was sent, so no message is left to be made again.
    pub fn note_cut_of_all_ranks(&mut self) {
        (self.has_some_news, self.has_all_news) = (true, true);
    }
}

impl RankMachine {
    pub fn is_member(&self) -> bool {
        self.member.is_some()
    }

    /// Whether the rank goes back only with all others, and to a savepoint.
    pub fn never_replays(&self) -> bool {
        self.start.spec.recovery == Recovery::Job
    }

    /// How many ranks' deaths take this one back.
    pub(super) fn group_size(&self) -> u64 {
        self.member.as_ref().map_or(1, |member| member.ranks.len() as u64)
    }

    // Joining.

    /// `is_here` knows the ranks of the job on this executor.
    pub fn settle_traffic(
        &mut self,
        now_ms: u64,
        sharers: u64,
        join_after_ns: u64,
        is_here: impl Fn(Rank) -> bool,
    ) {
        let (ranks, joins) = (
            self.member.as_ref().map_or(&[][..], |member| &member.ranks),
            self.start.spec.recovery == Recovery::Auto,
        );
        let distance = |peer| match is_here(peer) {
            false => Distance::Far,
            true if joins && ranks.binary_search(&peer).is_err() => Distance::Neighbour,
            true => Distance::Member,
        };
        let is_dear = self.sent.traffic.settle(now_ms, sharers, join_after_ns, distance);
        if is_dear && !self.never_replays() && self.start.spec.route == Route::Auto {
            self.tell(RankReport::Warning(LOGGING_IS_DEAR.into()));
        }
    }

    pub fn heavy_neighbours(&self) -> &[Rank] {
        self.sent.traffic.heavy()
    }

    pub fn ask_to_join(&mut self, neighbours: Vec<Incarnation>) {
        self.sent.traffic.forget_heavy();
        if !neighbours.is_empty() {
            self.tell(RankReport::WantsToJoin(neighbours));
        }
    }

    /// A rank that cannot be imaged would keep its whole group from that. `None` until it is known.
    pub fn is_fit_to_join(&mut self, now_ms: u64) -> Option<bool> {
        if !self.is_running() || self.is_leaving || !self.images.are_to_be_had() {
            return Some(false);
        }
        self.vet(now_ms)
    }

    pub(super) fn vet(&mut self, now_ms: u64) -> Option<bool> {
        let vetted = self.candidate.vetted.filter(|(_, at_ms)| now_ms < at_ms + VETTED_MS);
        if vetted.is_none() && !std::mem::replace(&mut self.candidate.is_being_vetted, true) {
            self.actions.ask(ProcessCommand::Vet);
        }
        vetted.map(|(is_fit, _)| is_fit)
    }

    pub fn handle_vetted(&mut self, is_fit: bool, now_ms: u64) {
        (self.candidate.is_being_vetted, self.candidate.vetted) = (false, Some((is_fit, now_ms)));
        self.advance_savepoint(now_ms);
    }

    /// The dispatcher has stored that these are one group.
    pub fn join(&mut self, members: &Members) {
        if !self.is_running() {
            return;
        }
        if self.member.replace(Member::new(members)).is_none() {
            self.determinants.begin_rounds(&mut self.outgoing, &mut self.actions);
        }
        self.fence_paths(members);
        // The rounds of its former group say nothing of the new members.
        self.actions.ask(ProcessCommand::StableRound(0));
        self.fence_members();
    }

    pub(super) fn fence_members(&mut self) {
        if let Some(member) = self.member.as_ref().filter(|member| !member.unfenced.is_empty())
            && self.is_running()
        {
            let fence = Fence { members: member.unfenced.clone(), rewound: Vec::new() };
            self.actions.request(RequestBody::Log(Entry::Fence(fence)));
        }
    }

    pub(super) fn note_fenced(&mut self, past: &Past) {
        let Some(member) = &mut self.member else { return };
        member.unfenced.retain(|(rank, number)| {
            past.senders.get(rank).is_none_or(|(_, oldest)| oldest < number)
        });
        past.senders.iter().for_each(|(sender, (end, _))| self.note_reach(*sender, *end));
    }

    pub fn note_reach(&mut self, sender: Rank, end: u64) {
        let reach = self.candidate.reach.entry(sender).or_default();
        *reach = end.max(*reach);
    }

    /// These blocks of one sender are on their way to the rank.
    pub(super) fn note_arrival(&mut self, blocks: &[u8]) {
        if self.start.spec.recovery != Recovery::Rank
            && let Some((last, _)) = fragment::blocks(blocks).last()
            && last.envelope.is_numbered()
        {
            self.note_reach(last.id().source, fragment::end_of(&last).next);
        }
    }

    /// Takes the rank's own counts of what it has sent, once its outbox has been read.
    pub fn note_sent(&mut self, counts: Vec<(Rank, u64)>) {
        if self.is_member() {
            self.sent.add_unlogged(&counts);
        }
        self.candidate.last_sent = counts;
    }

    /// What neighbours may yet find in their queues.
    pub fn last_sent(&self) -> &[(Rank, u64)] {
        &self.candidate.last_sent
    }

    pub fn is_ready_for_unlogged(&self) -> bool {
        // Under `--recovery rank`, ranks join only to share a window.
        self.is_running()
            && self.start.spec.recovery != Recovery::Rank
            && self.member.as_ref().is_some_and(|member| member.unfenced.is_empty())
            && !self.paths.has_any_to_a_forerunner()
    }

    /// A sender that makes again what this rank may hold with a hash has to hash it again, and so is checked.
    pub fn takes_unlogged_from(&self, sender: Incarnation) -> u64 {
        let has_forerunners = sender.number.0 > 1 && Clause::CheckBelowJoin.holds();
        self.candidate.reach.get(&sender.rank).copied().filter(|_| has_forerunners).unwrap_or(0)
    }

    pub fn unlog(&mut self, peers: Vec<(Rank, u64)>) {
        self.actions.ask(ProcessCommand::Unlog(peers));
    }

    // Rounds.

    pub(super) fn want_round(&mut self) {
        self.member.iter_mut().for_each(|member| member.wants_round = true);
    }

    pub fn wants_round(&self) -> bool {
        self.determinants.has_rounds()
            && (self.outgoing.is_holding()
                || self.member.as_ref().is_some_and(|member| member.wants_round))
    }

    /// A round reads the outbox whether or not the rank has room, for only a round releases what is held.
    pub fn has_room_for_a_round(&self) -> bool {
        self.outgoing.has_room() || self.outgoing.has_room_without_held()
    }

    /// To be followed by a reading of the outbox, and [`Self::part_in_round`].
    pub fn end_round(&mut self, round: u64) {
        self.member.iter_mut().for_each(|member| member.wants_round = false);
        self.determinants.end_round(round);
    }

    /// If the rank has determinants in the round: the fragment after them, and that after its closure.
    pub fn part_in_round(&mut self) -> Option<(u64, u64)> {
        // Reading its outbox for this round may have shown a divergence.
        if self.is_given_up() {
            return None;
        }
        self.determinants.part_in_round(&mut self.outgoing, &mut self.actions)
    }

    /// Returns up to where its determinants count once all `ends` are stable.
    pub fn log_closure(&mut self, closure: Closure) -> u64 {
        self.determinants.close(closure, &mut self.outgoing, &mut self.actions)
    }

    pub fn has_logged(&self, end: u64) -> bool {
        self.outgoing.stable(self.own_channel()) >= end
    }

    pub fn handle_closed(&mut self, closed: u64, now_ms: u64) {
        if self.determinants.has_rounds() {
            self.outgoing.set_closed(Some(closed), &mut self.actions);
            self.actions
                .ask(ProcessCommand::StableDeterminants(self.determinants.handle_stable(closed)));
            self.advance(now_ms);
        }
    }

    pub fn set_stable_round(&mut self, round: u64) {
        self.actions.ask(ProcessCommand::StableRound(round));
    }

    /// The process has ended, and nothing is left in its outbox.
    pub fn note_drained(&mut self) {
        self.member
            .iter_mut()
            .for_each(|member| (member.is_drained, member.wants_round) = (true, true));
    }

    /// Whether other members may depend on determinants of this rank's that no round has.
    pub fn has_unclosed_determinants(&self) -> bool {
        let is_drained = self.member.as_ref().is_some_and(|member| member.is_drained);
        self.determinants.has_rounds()
            && !(is_drained && self.determinants.are_closed(&self.outgoing))
    }

    pub fn is_given_up(&self) -> bool {
        matches!(self.stage, Stage::Over)
    }

    // Replays.

    pub fn has_sent_news(&self) -> bool {
        self.outgoing.has_sent_news()
    }

    pub fn note_news_of_group(&mut self, any: bool, all: bool) {
        if let Some(member) = &mut self.member {
            member.has_some_news |= any;
            member.has_all_news |= all && self.start.proof == Proof::News;
        }
    }

    pub(super) fn has_news_in_group(&self) -> bool {
        self.member.as_ref().is_some_and(|member| member.has_some_news)
    }

    /// Set once the journal may look whether the replay is over. True if all that others can have heard
    /// of it has been sent again. For a member, that may have gone through any other.
    pub fn is_past_its_messages(&self) -> Option<bool> {
        match &self.member {
            None => self.has_caught_up().then_some(match self.start.proof {
                Proof::News => true,
                Proof::Stall => self.has_stalled || self.has_passed_a_savepoint,
                Proof::Savepoint => self.has_passed_a_savepoint,
            }),
            Some(member) => self.is_running().then_some(member.has_all_news),
        }
    }

    // Cuts.

    /// Returns false for a rank that takes its images alone.
    pub(super) fn ask_for_cut(&mut self, now_ms: u64) -> bool {
        let Some(member) = self.member.as_mut().filter(|_| Clause::ImageInCut.holds()) else {
            return false;
        };
        if member.ask_at_ms <= now_ms {
            member.ask_at_ms = now_ms + ASK_EVERY_MS;
            self.actions.tell(RankReport::WantsCut { is_last: self.is_leaving });
        }
        true
    }

    /// Has the channel of a rank that never replays trimmed, when it has passed on enough.
    pub(super) fn note_relayed(&mut self, bytes: usize) {
        let may_trim = self.never_replays() && self.may_trim() && self.has_room();
        let Some(Member { relayed_bytes, .. }) = &mut self.member else { return };
        *relayed_bytes = relayed_bytes.saturating_add(bytes);
        if may_trim && *relayed_bytes >= RELAYED_BYTES {
            *relayed_bytes = 0;
            self.actions.ask(ProcessCommand::Trim);
        }
    }
}
