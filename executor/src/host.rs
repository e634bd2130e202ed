//! The executor's state machine: its ranks, the way to their channels, and the dispatcher's orders.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use cmde_protocol::channel::{Delivered, Entry, Reply, ReplyBody, Request, RequestBody, Source};
use cmde_protocol::clause::Clause;
use cmde_protocol::control::{Order, Report, Start, Stores};
use cmde_protocol::group::{Members, Membership};
use cmde_protocol::job::Route;
use cmde_protocol::limits::DRAIN_MS;
use cmde_protocol::path::{Call, Contact};
use cmde_protocol::ring::Plan;
use cmde_protocol::{
    AttemptId, ChannelId, ComponentId, Frame, Incarnation, IncarnationNumber, Owner, Rank, Server,
};

use crate::dialler::Dialler;
use crate::group::{Group, Ranks};
use crate::rank::{self, ProcessCommand, RankMachine};

#[derive(Debug, PartialEq)]
pub enum Action {
    /// A frame for a channel memory. It is dropped if the link is down.
    Channel(ComponentId, Frame),
    Report(Report),
    /// Call for a direct path.
    Dial(Call, Contact),
    Process(Incarnation, ProcessCommand),
    /// End the process, and drop all that is held for it.
    Forget(Incarnation),
}

pub struct Host {
    pub ranks: BTreeMap<Incarnation, RankMachine>,
    pub stores: Stores,
    pub ranks_to_a_core: u64,
    /// As [`rank::JOIN_AFTER_NS`]. The simulator's ranks send too little for that.
    pub join_after_ns: u64,
    pub dialler: Dialler,
    groups: Vec<Group>,
    plans: BTreeMap<AttemptId, Plan>,
    /// Set when the executor is to leave: the time at which ranks go without a last image.
    leave_at_ms: Option<u64>,
    is_cut_off: bool,
    mean_life_ms: Option<u64>,
    actions: Vec<Action>,
}

impl Default for Host {
    fn default() -> Self {
        Self {
            ranks: BTreeMap::new(),
            stores: Stores::default(),
            ranks_to_a_core: 1,
            join_after_ns: rank::JOIN_AFTER_NS,
            dialler: Dialler::default(),
            groups: Vec::new(),
            plans: BTreeMap::new(),
            leave_at_ms: None,
            is_cut_off: false,
            mean_life_ms: None,
            actions: Vec::new(),
        }
    }
}

impl Host {
    /// The channel memories that the ranks here use.
    pub fn servers(&self) -> impl Iterator<Item = &Server> {
        let is_used =
            |plan: &&Plan| self.ranks.keys().any(|incarnation| incarnation.attempt == plan.attempt);
        self.plans.values().filter(is_used).flat_map(|plan| &plan.servers)
    }

    /// Whether the executor could end now and lose no work.
    pub fn is_idle(&self) -> bool {
        self.ranks.values().all(RankMachine::is_over)
    }

    /// Panics if the state breaks a rule of the protocol. For tests and the simulator.
    pub fn check_invariants(&self) {
        let ranks = self.ranks.keys().map(|incarnation| (incarnation.attempt, incarnation.rank));
        assert!(ranks.is_sorted_by(|one, next| one < next), "a rank has two incarnations here");
        for (incarnation, rank) in &self.ranks {
            let has_plan = self.plans.contains_key(&incarnation.attempt);
            assert!(has_plan, "a rank has no route to its channel");
            rank.check_invariants();
        }
    }

    pub fn handle_order(&mut self, order: Order, now_ms: u64) {
        let mut with_rank = |incarnation, work: &mut dyn FnMut(&mut RankMachine)| {
            self.ranks.get_mut(&incarnation).into_iter().for_each(work)
        };
        match order {
            Order::Stop(incarnation) => with_rank(incarnation, &mut RankMachine::handle_stop),
            Order::Signals(incarnation, signals) => {
                with_rank(incarnation, &mut |rank| rank.handle_signals(signals.clone()))
            }
            Order::HandOver(incarnation) => {
                with_rank(incarnation, &mut |rank| rank.hand_over(now_ms + DRAIN_MS))
            }
            Order::Checkpoint(incarnation) => with_rank(incarnation, &mut RankMachine::want_image),
            Order::Savepoint(incarnation, id, step) => {
                with_rank(incarnation, &mut |rank| rank.handle_savepoint(id, step.clone(), now_ms))
            }
            Order::InjectIntoRank(incarnation, kind) => {
                with_rank(incarnation, &mut |rank| rank.suffer(kind, now_ms))
            }
            Order::Watch(incarnation, watch) => {
                with_rank(incarnation, &mut |rank| rank.handle_watch(watch))
            }
            Order::Replay(incarnation, void) => {
                with_rank(incarnation, &mut |rank| rank.handle_replay_order(void.clone()))
            }
            Order::Join(attempt, members) => self.join(attempt, &members),
            Order::StageOut(incarnation) => {
                self.actions.push(Action::Process(incarnation, ProcessCommand::StageOut))
            }
            Order::Step(incarnation, answer) => {
                self.actions.push(Action::Process(incarnation, ProcessCommand::Answer(answer)))
            }
            Order::Reply(incarnation, serial, reply) => self
                .actions
                .push(Action::Process(incarnation, ProcessCommand::Reply(serial, reply))),
            Order::Welcome(welcome) => {
                let plans = &welcome.plans;
                self.close_unless(|attempt| plans.iter().any(|plan| plan.attempt == attempt));
                welcome.plans.into_iter().for_each(|plan| self.adopt(plan));
                self.ranks.values_mut().for_each(RankMachine::handle_welcome);
            }
            Order::Plan(plan) => self.adopt(plan),
            Order::Places(places) if self.plans.contains_key(&places.attempt) => {
                self.dialler.handle_places(places, &mut self.ranks)
            }
            Order::Start(start) => self.start(*start),
            Order::Forget(forgotten) => self.keep(|incarnation| incarnation != forgotten),
            Order::Close(closed) => self.close_unless(|attempt| attempt != closed),
            Order::Stores(stores) => self.stores = stores,
            Order::MeanLife { ms } => self.mean_life_ms = Some(ms),
            Order::Drain { within_ms } => {
                let at_ms =
                    now_ms.saturating_add(within_ms / 2).min(self.leave_at_ms.unwrap_or(u64::MAX));
                self.leave_at_ms = Some(at_ms);
                self.ranks.values_mut().for_each(|rank| rank.hand_over(at_ms));
            }
            Order::Places(_)
            | Order::Leave
            | Order::Suffer(_)
            | Order::LoseTouch(_)
            | Order::DamageChunk(_)
            | Order::DiscardJournal(_)
            | Order::DiscardTemporary(_)
            | Order::Transcribe(_)
            | Order::Keys(_)
            | Order::LiveImages(_)
            | Order::CopyImage { .. } => {}
        }
    }

    fn adopt(&mut self, plan: Plan) {
        let attempt = plan.attempt;
        let old = self.plans.insert(attempt, plan);
        let (Some(old), plan) = (old, &self.plans[&attempt]) else { return };
        for rank in self.ranks.values_mut().filter(|rank| rank.incarnation().attempt == attempt) {
            rank.handle_new_route(|owner| plan.route(owner) != old.route(owner));
        }
    }

    fn start(&mut self, start: Start) {
        let incarnation = start.incarnation;
        if let Some(Membership { members, .. }) = &start.group
            && !self.groups.iter().any(|group| group.has(incarnation))
        {
            self.groups.push(Group::new(incarnation.attempt, members));
        }
        let rank = self.ranks.entry(incarnation).or_insert_with(|| RankMachine::new(start));
        if let Some(at_ms) = self.leave_at_ms {
            rank.hand_over(at_ms);
        }
        let place = (incarnation.attempt, incarnation.rank);
        self.keep(|other| (other.attempt, other.rank) != place || other >= incarnation);
    }

    /// The order comes again after a broken link, when it may be no news.
    fn join(&mut self, attempt: AttemptId, members: &Members) {
        let mut group = Group::new(attempt, members);
        if self.groups.iter().any(|known| known.covers(&group)) {
            return;
        }
        for former in Vec::from_iter(self.groups.extract_if(.., |known| known.overlaps(&group))) {
            group.absorb(former);
        }
        let ranks = self.ranks.iter_mut().filter(|(incarnation, _)| group.has(**incarnation));
        ranks.for_each(|(_, rank)| rank.join(members));
        self.groups.push(group);
    }

    /// Asks the dispatcher to join the ranks that have heavy traffic with their neighbours.
    pub fn propose_joins(&mut self, now_ms: u64) {
        let heavy = self.ranks.iter().filter(|(_, rank)| !rank.heavy_neighbours().is_empty());
        for (own, neighbours) in
            Vec::from_iter(heavy.map(|(own, rank)| (*own, rank.heavy_neighbours().to_vec())))
        {
            let mut fitness = |rank| match self.newest(own.attempt, rank) {
                Some(rank) => {
                    rank.is_fit_to_join(now_ms).map(|is_fit| is_fit.then(|| rank.incarnation()))
                }
                None => Some(None),
            };
            // All are asked before any is waited for.
            let all = Vec::from_iter([own.rank].into_iter().chain(neighbours).map(&mut fitness));
            let Some(all) = Option::<Vec<_>>::from_iter(all) else { continue };
            let fit =
                Vec::from_iter(all[1..].iter().flatten().copied().filter(|_| all[0].is_some()));
            if !Clause::StoreJoin.holds() {
                let members =
                    BTreeSet::from_iter(fit.iter().chain([&own]).map(|one| (one.rank, one.number)));
                self.join(own.attempt, &members.into_iter().collect());
            }
            self.ranks.entry(own).and_modify(|rank| rank.ask_to_join(fit));
        }
    }

    /// Ends the rounds that are due. `read` has to end the round for these members and read their outboxes,
    /// and returns its number.
    pub fn advance_groups(
        &mut self,
        now_ms: u64,
        mut read: impl FnMut(&[Incarnation], &mut Ranks) -> u64,
    ) {
        for group in &mut self.groups {
            group.advance(&mut self.ranks, now_ms);
            if let Some(members) = group.due_round(&self.ranks) {
                let round = read(&members, &mut self.ranks);
                group.close_round(round, &mut self.ranks, now_ms);
            }
        }
    }

    fn close_unless(&mut self, keep: impl Fn(AttemptId) -> bool) {
        self.plans.retain(|&attempt, _| keep(attempt));
        self.dialler.keep(&keep);
        self.keep(|incarnation| keep(incarnation.attempt));
    }

    fn keep(&mut self, is_kept: impl Fn(Incarnation) -> bool) {
        for incarnation in Vec::from_iter(self.ranks.keys().copied().filter(|&one| !is_kept(one))) {
            let Some(gone) = self.ranks.remove(&incarnation) else { continue };
            self.actions.push(Action::Forget(incarnation));
            self.groups.iter_mut().for_each(|group| group.note_gone(&gone));
            for &(peer, count) in gone.last_sent() {
                self.newest(incarnation.attempt, peer)
                    .into_iter()
                    .for_each(|peer| peer.note_reach(incarnation.rank, count));
            }
        }
        self.groups.retain(|group| group.is_here(&self.ranks));
    }

    /// The link to a channel memory is up, and whatever was sent on an earlier one may be lost.
    pub fn handle_connected(&mut self, server: ComponentId) {
        for (incarnation, rank) in &mut self.ranks {
            let route = |owner| self.plans.get(&incarnation.attempt)?.route(owner);
            rank.handle_new_route(|owner| {
                route(owner).is_some_and(|(primary, _)| primary == server)
            });
        }
    }

    /// The link to the dispatcher is down, and nobody will end a savepoint that is under way.
    pub fn handle_disconnected(&mut self) {
        self.ranks.values_mut().for_each(RankMachine::abandon_savepoint);
    }

    /// An executor that reaches nobody must take its ranks for replaced. They stand still, so that
    /// they do not write the files of their successors.
    pub fn set_cut_off(&mut self, is_cut_off: bool) {
        if std::mem::replace(&mut self.is_cut_off, is_cut_off) != is_cut_off || is_cut_off {
            self.ranks.values_mut().for_each(|rank| rank.set_cut_off(is_cut_off));
        }
    }

    /// What a former primary says is dropped, since all that was asked of it has been asked again.
    pub fn handle_reply(&mut self, reply: Reply, payload: Bytes, now_ms: u64) {
        let ChannelId { attempt, owner } = reply.channel;
        let route = self.plans.get(&attempt).and_then(|plan| plan.route(owner));
        if route.is_some_and(|(_, term)| term == reply.term)
            && let Some(rank) =
                addressee(&reply).and_then(|incarnation| self.ranks.get_mut(&incarnation))
        {
            rank.handle_reply(owner, reply.body, payload, now_ms);
        }
    }

    pub fn handle_tick(&mut self, now_ms: u64) {
        let has_store = !self.stores.staying.is_empty() || !self.stores.leaving.is_empty();
        let here = Vec::from_iter(self.ranks.keys().map(|one| (one.attempt, one.rank)));
        self.groups.iter().for_each(|group| group.handle_tick(&mut self.ranks));
        for (Incarnation { attempt, .. }, rank) in &mut self.ranks {
            rank.set_conditions(self.mean_life_ms, self.ranks_to_a_core);
            rank.handle_tick(now_ms, has_store);
            let is_here = |peer| here.binary_search(&(*attempt, peer)).is_ok();
            rank.settle_traffic(now_ms, self.ranks_to_a_core.max(1), self.join_after_ns, is_here);
        }
        self.propose_joins(now_ms);
        let calls = self.dialler.handle_tick(&mut self.ranks, now_ms);
        self.actions.extend(calls.into_iter().map(|(call, contact)| Action::Dial(call, contact)));
    }

    /// Call this until it gives no action, and fill the ranks' inboxes between the calls: one
    /// rank's action can lead to another's. `awaits_release` is asked of a rank whose held fragments are released.
    pub fn take_actions(
        &mut self,
        mut awaits_release: impl FnMut(Incarnation) -> bool,
    ) -> Vec<Action> {
        let mut wanted = Vec::new();
        for (&incarnation, rank) in &mut self.ranks {
            wanted.extend(rank.take_actions().into_iter().map(|action| (incarnation, action)));
        }
        for (incarnation, action) in wanted {
            let action = match action {
                rank::Action::Channel(owner, body, payload) => {
                    self.route(incarnation, owner, body, payload)
                }
                rank::Action::Promised(owner, to, payload) => {
                    let source = Source::Rank(incarnation.rank);
                    let delivered = awaits_release(incarnation).then_some(Delivered::Path(to));
                    let body = RequestBody::Log(Entry::Append { source, delivered });
                    self.route(incarnation, owner, body, payload)
                }
                rank::Action::Report(report) => Some(Action::Report(report)),
                rank::Action::Process(command) => Some(Action::Process(incarnation, command)),
            };
            self.actions.extend(action);
        }
        std::mem::take(&mut self.actions)
    }

    fn route(
        &mut self,
        incarnation: Incarnation,
        owner: Owner,
        mut body: RequestBody,
        payload: Bytes,
    ) -> Option<Action> {
        let Incarnation { attempt, number, .. } = incarnation;
        let (server, term) = self.plans.get(&attempt)?.route(owner)?;
        // Released fragments go straight to a receiver on this executor.
        if let (Owner::Rank(rank), Route::Auto) = (owner, self.ranks[&incarnation].start.spec.route)
            && let Some(machine) = self.newest(attempt, rank)
        {
            let receiver = machine.incarnation();
            if matches!(body, RequestBody::Notes) && machine.offer(&payload) {
                return Some(Action::Process(receiver, ProcessCommand::Deliver));
            }
            if let RequestBody::Log(Entry::Append { source: Source::Rank(_), delivered }) =
                &mut body
                && delivered.is_none()
                && machine.offer(&payload)
            {
                *delivered = Some(Delivered::Locally(receiver.number));
            }
        }
        let request =
            Request { channel: ChannelId { attempt, owner }, term, incarnation: number, body };
        Some(Action::Channel(server, Frame::carrying(request, payload)))
    }

    fn newest(&mut self, attempt: AttemptId, rank: Rank) -> Option<&mut RankMachine> {
        let nth = |number| Incarnation { attempt, rank, number: IncarnationNumber(number) };
        self.ranks.range_mut(nth(0)..=nth(u32::MAX)).next_back().map(|(_, machine)| machine)
    }
}

/// The rank that a channel memory's reply is for.
fn addressee(reply: &Reply) -> Option<Incarnation> {
    let ChannelId { attempt, owner } = reply.channel;
    let written = match reply.body {
        ReplyBody::Stable { source, .. } | ReplyBody::Gap(source) | ReplyBody::Refused(source) => {
            Some(source)
        }
        ReplyBody::Fenced(_)
        | ReplyBody::ImageCommitted(_)
        | ReplyBody::Saved(_)
        | ReplyBody::Finished
        | ReplyBody::Excerpt
        | ReplyBody::Subscribed { .. }
        | ReplyBody::Deliver { .. }
        | ReplyBody::Passed { .. }
        | ReplyBody::Notes
        | ReplyBody::AtBound
        | ReplyBody::ImagesWanted(_) => None,
    };
    let rank = match (written, owner) {
        (Some(Source::Rank(rank) | Source::Output(rank, _)), _) | (_, Owner::Rank(rank)) => rank,
        (_, Owner::Terminal) => return None,
    };
    Some(Incarnation { attempt, rank, number: reply.incarnation })
}
