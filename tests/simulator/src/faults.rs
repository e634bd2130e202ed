//! Injecting faults: at random times, and in ambush at the protocols' weak moments.

use cmde_protocol::channel::{Entry, MirrorBody, ReplyBody, RequestBody, Source};
use cmde_protocol::client::Request;
use cmde_protocol::control::{Order, RankReport, Report};
use cmde_protocol::{ComponentId, Message, Role};
use rand::Rng;
use rand::seq::{IndexedRandom, IteratorRandom};

use crate::network::IDLE_MS;
use crate::scenario::TIMEOUT_MS;
use crate::store::Chunk;
use crate::world::{Event, Machine, NodeId, World};

/// Well within the grace that a channel's last copy gets.
const LONGEST_OUTAGE_MS: u64 = 3 * TIMEOUT_MS;
const DRAIN_MS: u64 = 60 * TIMEOUT_MS;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Trigger {
    Observing,
    Fenced,
    Replaying,
    ImageRecorded,
    Filling,
    Filled,
    NewEpoch,
    Savepoint,
    Resuming,
    Finishing,
    FileCall,
}

const TRIGGERS: [Trigger; 13] = {
    use Trigger::*;
    [
        Observing,
        Observing,
        Observing,
        Fenced,
        Replaying,
        ImageRecorded,
        Filling,
        Filled,
        NewEpoch,
        Savepoint,
        Resuming,
        Finishing,
        FileCall,
    ]
};

#[derive(Default)]
pub struct Faults {
    /// Each with the number of times that it lets its trigger pass.
    ambushes: Vec<(Trigger, u32)>,
    pub injected: u32,
}

fn trigger_of(message: &Message) -> Option<Trigger> {
    Some(match message {
        Message::ChannelReply(reply)
            if reply.incarnation.0 > 1 && matches!(reply.body, ReplyBody::Fenced(_)) =>
        {
            Trigger::Fenced
        }
        Message::ChannelRequest(request) => match request.body {
            RequestBody::Log(Entry::Append { source: Source::Determinants, .. }) => {
                Trigger::Observing
            }
            RequestBody::Log(Entry::Image(_)) => Trigger::ImageRecorded,
            RequestBody::Log(Entry::Saved | Entry::Resume { .. }) => Trigger::Resuming,
            RequestBody::Log(Entry::Finished) => Trigger::Finishing,
            _ => return None,
        },
        Message::Mirror(message)
            if message.pairing.0 > 1
                && matches!(message.body, MirrorBody::Begin { .. } | MirrorBody::Older { .. }) =>
        {
            Trigger::Filling
        }
        Message::Report(Report::Rank(incarnation, RankReport::Started { .. }))
            if incarnation.number.0 > 1 =>
        {
            Trigger::Replaying
        }
        Message::Report(Report::Filled { pairing, .. }) if pairing.0 > 1 => Trigger::Filled,
        Message::Order(Order::Plan(plan)) if plan.epoch.0 > 1 => Trigger::NewEpoch,
        Message::Order(Order::Savepoint(..)) => Trigger::Savepoint,
        // These share the triggers of the moments that they are most like.
        Message::Order(Order::Join(..))
        | Message::Report(Report::Rank(_, RankReport::WantsToJoin(_))) => Trigger::NewEpoch,
        Message::Order(Order::Replay(..))
        | Message::Report(Report::Rank(_, RankReport::Fenced(_))) => Trigger::Fenced,
        _ => return None,
    })
}

impl World {
    pub fn plan_faults(&mut self) {
        let mut at_ms = 0;
        for _ in 0..self.scenario.faults {
            match self.random.random_range(0..10) {
                0..3 => {
                    let trigger = TRIGGERS[self.random.random_range(0..TRIGGERS.len())];
                    let most = if matches!(
                        trigger,
                        Trigger::Observing | Trigger::ImageRecorded | Trigger::Savepoint
                    ) {
                        30
                    } else {
                        3
                    };
                    self.faults.ambushes.push((trigger, self.random.random_range(0..most)));
                    continue;
                }
                // Faults come in bursts, so that one falls in another's recovery.
                3..6 if at_ms > 0 => at_ms += self.random.random_range(0..150),
                _ => at_ms = self.random.random_range(1..self.scenario.faults_until_ms),
            }
            self.schedule(at_ms, 0, Event::Fault);
        }
    }

    pub fn ambush(&mut self, message: &Message) -> Option<Trigger> {
        self.ambush_at(trigger_of(message)?)
    }

    /// Freezes an executor for so long that its rank is replaced before the call is answered.
    pub fn ambush_file_call(&mut self, executor: NodeId) {
        if self.now_ms < self.scenario.faults_until_ms
            && self.ambush_at(Trigger::FileCall).is_some()
            && self.freeze(executor, LONGEST_OUTAGE_MS)
        {
            self.note_fault("fault: a freeze at a file call");
        }
    }

    fn ambush_at(&mut self, trigger: Trigger) -> Option<Trigger> {
        let ambushes = &mut self.faults.ambushes;
        let place = ambushes.iter().position(|(awaited, _)| *awaited == trigger)?;
        match ambushes[place].1.checked_sub(1) {
            Some(left) => ambushes[place].1 = left,
            None => return Some(ambushes.swap_remove(place).0),
        }
        None
    }

    pub fn spring(&mut self, trigger: Trigger, ends: [NodeId; 2]) {
        if self.now_ms > self.scenario.faults_until_ms + 10_000 {
            return;
        }
        if trigger == Trigger::Observing && self.random.random_bool(0.6) {
            return self.begin_decline(ends);
        }
        // One end, the other, or both.
        for &victim in [&ends[..1], &ends[1..], &ends[..]][self.random.random_range(0..3)] {
            if self.crash(victim) {
                self.note_fault(&format!("fault: a crash at the trigger {trigger:?}"));
            }
        }
    }

    /// A machine that fails by degrees: first its link to one server, then its ranks, then all of it.
    fn begin_decline(&mut self, ends @ [executor, _]: [NodeId; 2]) {
        let Some((link, _)) = self.links().find(|(_, known)| *known == ends) else { return };
        self.stall_link(link, 1, LONGEST_OUTAGE_MS);
        let after_ms = self.random.random_range(5..200);
        self.schedule(after_ms, executor, Event::KillRanks);
        self.schedule(after_ms + 30, executor, Event::Crash);
        self.note_fault("fault: a machine fails by degrees");
    }

    pub fn kill_ranks(&mut self, node: NodeId) {
        self.with_machine(node, |world, machine| {
            let Machine::Executor(executor) = machine else { return };
            executor
                .processes()
                .for_each(|(incarnation, hosted)| world.kill_rank(node, incarnation, hosted));
        });
    }

    fn note_fault(&mut self, mark: &str) {
        self.faults.injected += 1;
        self.mark(mark);
    }

    fn any_node(&mut self, role: Role) -> Option<NodeId> {
        let living =
            self.nodes.iter().enumerate().filter(|(_, node)| node.is_alive && node.role == role);
        living.map(|(id, _)| id).choose(&mut self.random)
    }

    pub fn inject_fault(&mut self) {
        let roles = [
            Role::Executor,
            Role::Executor,
            Role::ChannelMemory,
            Role::ChannelMemory,
            Role::CheckpointServer,
            Role::Dispatcher,
        ];
        let role = roles[self.random.random_range(0..roles.len())];
        let Some(node) = self.any_node(role) else { return };
        let for_ms = *[30, 400, LONGEST_OUTAGE_MS].choose(&mut self.random).unwrap_or(&0);
        let for_ms = self.random.random_range(1..=for_ms);
        let (name, is_done) = match self.random.random_range(0..22) {
            0..4 => ("a rank is killed".into(), self.kill_any_rank(false)),
            4..6 => (
                "a rank is killed, and its newest image is damaged".into(),
                self.scenario.may_lose_images && self.kill_any_rank(true),
            ),
            6..11 => (format!("{role} crash"), self.crash(node)),
            11..13 => (format!("{role} freeze"), self.freeze(node, for_ms)),
            13..15 => ("a partition".into(), self.partition(node, for_ms)),
            15..17 => ("a link breaks or stalls".into(), self.impair_link(for_ms)),
            17..19 => (format!("{role} drain"), self.drain(node)),
            19 => ("a disk is full or damaged".into(), self.impair_disk(node, for_ms)),
            20 if role == Role::Dispatcher => {
                ("the whole cluster is lost".into(), self.black_out())
            }
            20 => {
                self.start(role, None);
                (format!("{role} join"), true)
            }
            _ => ("a suspension".into(), self.suspend_any_job()),
        };
        if is_done {
            self.note_fault(&format!("fault: {name}"));
        }
    }

    fn node_named(&self, id: ComponentId) -> NodeId {
        let mut members = self.database.cluster.members.iter();
        members.find(|member| member.id == id).expect("plans name members").instance as NodeId
    }

    /// Whether every channel of the main job is sure to outlive what is about to happen to `victim`.
    fn spares_channels(&self, victim: NodeId, is_for_good: bool) -> bool {
        let Some(attempt) = self.database.main_job().and_then(|job| job.current()) else {
            // An attempt that is about to begin could be given that server alone.
            return self.scenario.may_lose_channels || !is_for_good;
        };
        let is_sound = |id| {
            let node = &self.nodes[self.node_named(id)];
            node.is_alive
                && !node.is_draining
                && (!is_for_good || node.disturbed_until_ms <= self.now_ms)
        };
        let has_another = |copies: &cmde_protocol::ring::Copies| {
            let mut others =
                copies.holders.iter().filter(|holder| self.node_named(holder.server) != victim);
            self.scenario.spec.channel_copies > 1
                && others.any(|holder| holder.is_filled && !holder.is_leaving)
        };
        self.scenario.may_lose_channels
            || (attempt.plan.servers.iter().all(|server| is_sound(server.id))
                && (!is_for_good || attempt.plan.channels.iter().all(has_another)))
    }

    /// Whether the node may fall silent for a while. If so, notes whom that excuses.
    fn disturb(&mut self, node: NodeId, for_ms: u64) -> bool {
        let role = self.nodes[node].role;
        let is_allowed = match role {
            Role::Dispatcher | Role::ChannelMemory => self.spares_channels(node, false),
            Role::CheckpointServer => self.scenario.may_lose_images || self.scenario.stores == 1,
            Role::Executor | Role::Client => true,
        };
        let until_ms = self.now_ms + for_ms + IDLE_MS + 2 * TIMEOUT_MS;
        let node = &mut self.nodes[node];
        if is_allowed {
            node.disturbed_until_ms = node.disturbed_until_ms.max(until_ms);
        }
        is_allowed
    }

    fn crash(&mut self, node: NodeId) -> bool {
        let is_allowed = match self.nodes[node].role {
            Role::ChannelMemory => self.spares_channels(node, true),
            Role::CheckpointServer => self.scenario.may_lose_images,
            Role::Dispatcher | Role::Executor => true,
            Role::Client => false,
        };
        if is_allowed && self.traces {
            println!("{:>7} {} crashes", self.now_ms, self.name(node));
        }
        let dies = is_allowed && self.nodes[node].is_alive;
        if dies {
            self.end(node);
        }
        dies
    }

    fn black_out(&mut self) -> bool {
        if self.scenario.may_lose_channels && self.scenario.may_lose_images {
            (0..self.nodes.len()).for_each(|node| _ = self.crash(node));
        }
        self.scenario.may_lose_channels && self.scenario.may_lose_images
    }

    fn kill_any_rank(&mut self, damages_image: bool) -> bool {
        let (Some(node), mut victim) = (self.any_node(Role::Executor), None) else { return false };
        self.with_machine(node, |world, machine| {
            let Machine::Executor(executor) = machine else { return };
            if let Some((incarnation, hosted)) = executor.processes().choose(&mut world.random) {
                world.kill_rank(node, incarnation, hosted);
                victim = Some((hosted.job, incarnation));
            }
        });
        let newest = victim.filter(|_| damages_image).and_then(|(job, incarnation)| {
            let id = self
                .database
                .jobs
                .get(&job)?
                .ranks
                .get(incarnation.rank.index())?
                .images
                .last()?
                .id;
            Some(cmde_protocol::store::ImageKey::Image {
                attempt: incarnation.attempt,
                rank: incarnation.rank,
                id,
            })
        });
        for node in &mut self.nodes {
            if let (Machine::Store(store), Some(key)) = (&mut node.machine, newest) {
                for hash in store.catalogue.listing(key).into_iter().flatten() {
                    store.disk.entry(*hash).and_modify(|chunk| *chunk = Chunk::Damaged);
                }
            }
        }
        victim.is_some()
    }

    fn freeze(&mut self, node: NodeId, for_ms: u64) -> bool {
        // A dispatcher that wakes must not blame anyone, so that needs no excuse.
        if self.nodes[node].role != Role::Dispatcher && !self.disturb(node, for_ms) {
            return false;
        }
        let frozen_until_ms = &mut self.nodes[node].frozen_until_ms;
        *frozen_until_ms = (self.now_ms + for_ms).max(*frozen_until_ms);
        self.schedule(for_ms, node, Event::Thaw);
        true
    }

    fn partition(&mut self, node: NodeId, for_ms: u64) -> bool {
        let other = (0..self.nodes.len())
            .filter(|&other| other != node && self.nodes[other].is_alive)
            .choose(&mut self.random);
        let other = other.filter(|_| self.random.random_bool(0.5));
        let silenced: Vec<NodeId> = match other {
            None if node == self.dispatcher => {
                (0..self.nodes.len()).filter(|&other| self.nodes[other].is_alive).collect()
            }
            None => vec![node],
            Some(other) if node == self.dispatcher => vec![other],
            Some(other) if other == self.dispatcher => vec![node],
            // A channel memory that another cannot reach is avoided.
            Some(other) => [node, other]
                .into_iter()
                .filter(|&end| self.nodes[end].role == Role::ChannelMemory)
                .collect(),
        };
        let is_allowed = silenced.into_iter().all(|node| self.disturb(node, for_ms));
        if is_allowed {
            self.cut_off(node, other, for_ms);
            // A cut from a checkpoint server shows only if it is long, and a rank needs its image from there.
            let is_store =
                |world: &Self, one: NodeId| world.nodes[one].role == Role::CheckpointServer;
            if self.nodes[node].role == Role::Executor
                && other.is_some_and(|other| is_store(self, other))
            {
                for store in
                    Vec::from_iter((0..self.nodes.len()).filter(|&one| is_store(self, one)))
                {
                    self.cut_off(node, Some(store), LONGEST_OUTAGE_MS);
                }
                self.kill_ranks(node);
            }
        }
        is_allowed
    }

    fn impair_link(&mut self, for_ms: u64) -> bool {
        let links: Vec<_> = self.links().collect();
        let Some(&(link, [caller, server])) = links.choose(&mut self.random) else { return false };
        if server == self.dispatcher && !self.disturb(caller, for_ms) {
            return false;
        }
        if self.random.random_bool(0.5) {
            let end = self.random.random_range(0..2);
            self.stall_link(link, end, for_ms);
        } else {
            self.break_link(link, for_ms.min(100), false);
        }
        true
    }

    fn impair_disk(&mut self, node: NodeId, for_ms: u64) -> bool {
        let state = &mut self.nodes[node];
        match &mut state.machine {
            Machine::Store(store) if self.scenario.may_lose_images && for_ms.is_multiple_of(2) => {
                store
                    .disk
                    .values_mut()
                    .filter(|_| self.random.random_bool(0.6))
                    .for_each(|chunk| *chunk = Chunk::Damaged)
            }
            Machine::Store(_) | Machine::ChannelMemory(_) => {
                state.disk_full_until_ms = self.now_ms + for_ms
            }
            _ => return false,
        }
        true
    }

    /// By the command, or by SIGTERM.
    fn drain(&mut self, node: NodeId) -> bool {
        let (role, Some(component)) = (self.nodes[node].role, self.nodes[node].id) else {
            return false;
        };
        let is_calm = self.nodes.iter().all(|other| {
            other.role != role || !other.is_alive || other.disturbed_until_ms <= self.now_ms
        });
        let is_allowed = match role {
            Role::ChannelMemory => {
                self.scenario.may_lose_channels || (is_calm && self.spares_channels(node, false))
            }
            Role::CheckpointServer => self.scenario.may_lose_images || is_calm,
            _ => true,
        };
        if !is_allowed || self.nodes[node].is_draining {
            return false;
        }
        let is_rushed = self.scenario.may_lose_channels
            && self.scenario.may_lose_images
            && self.random.random_bool(0.3);
        let within_ms = if is_rushed { 100 } else { DRAIN_MS };
        if self.random.random_bool(0.5) {
            self.nodes[node].is_draining = self.command(Request::Drain { component, within_ms });
            return self.nodes[node].is_draining;
        }
        (self.nodes[node].is_draining, self.nodes[node].end_by_ms) =
            (true, Some(self.now_ms + within_ms));
        self.report_notice(node);
        self.schedule(within_ms, node, Event::Deadline);
        self.with_machine(node, |world, machine| {
            if let Machine::Executor(executor) = machine {
                executor.host.handle_order(Order::Drain { within_ms }, world.now_ms);
            }
        });
        true
    }

    fn suspend_any_job(&mut self) -> bool {
        let open = self.database.jobs.values().filter(|job| !job.has_ended());
        open.map(|job| job.id)
            .choose(&mut self.random)
            .is_some_and(|id| self.command(Request::Suspend(id)))
    }

    fn command(&mut self, command: Request) -> bool {
        let mut is_given = false;
        self.with_machine(self.client, |world, machine| {
            if let Machine::Client(client) = machine
                && client.is_free()
            {
                world.give_command(client, command);
                is_given = true;
            }
        });
        is_given
    }
}
