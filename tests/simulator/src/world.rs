//! The nodes, the queue of events, and what every member of a cluster does alike.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::rc::Rc;

use cmde_channel_memory::ChannelMemory;
use cmde_dispatcher::machine::Dispatcher;
use cmde_protocol::channel::{Delivered, Entry, Request, RequestBody};
use cmde_protocol::control::{Join, Order, Report};
use cmde_protocol::output::Page;
use cmde_protocol::path::Call;
use cmde_protocol::store::ImageKey;
use cmde_protocol::{Address, ComponentId, Frame, Incarnation, JobId, Message, Role, codec};
use rand::Rng;
use rand_pcg::Pcg64;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::checkers::{self, Ledger, Outcome};
use crate::client::Client;
use crate::destinations::Destinations;
use crate::dispatcher::Database;
use crate::executor::{Executor, Task};
use crate::faults::Faults;
use crate::files::Files;
use crate::network::{IDLE_MS, Network, Peer, Signal, Target};
use crate::paths::{Answer, Path};
use crate::scenario::{Scenario, TIMEOUT_MS};
use crate::store::Store;
use crate::{Marks, Trace, channel_memory};

/// After the last fault, the job has this long to end.
const PATIENCE_MS: u64 = 150_000;
const EVENTS_PER_RANK: u64 = 400_000;

pub type NodeId = usize;

#[derive(Debug)]
pub enum Event {
    Dial(Target, u64),
    Arrive {
        link: usize,
        end: usize,
        at_ms: u64,
        signal: Signal,
    },
    Heartbeat,
    /// A node's own timer.
    Tick,
    Rank(Incarnation, Task),
    CopyImage(ImageKey, NodeId),
    /// An executor comes to a page of output, which it has taken from its link before.
    Page(Box<Page>),
    Answered(Call, Answer),
    /// The notice of a SIGTERM has run out.
    Deadline,
    // The rest happen to a node, whether or not it runs.
    Thaw,
    /// A call for a direct path, from that node.
    Call(Call, NodeId),
    Carry {
        path: usize,
        way: usize,
    },
    Fault,
    KillRanks,
    Crash,
    Replace {
        keeps_directory: bool,
    },
}

pub enum Machine {
    Dispatcher(Box<Dispatcher>),
    ChannelMemory(Box<ChannelMemory>),
    Store(Box<Store>),
    Executor(Box<Executor>),
    Client(Box<Client>),
    /// While its event is handled.
    Busy,
}

pub struct Node {
    pub role: Role,
    pub machine: Machine,
    pub id: Option<ComponentId>,
    pub home: u64,
    pub is_alive: bool,
    pub frozen_until_ms: u64,
    backlog: Vec<Event>,
    /// Set from a SIGTERM.
    pub end_by_ms: Option<u64>,
    pub is_draining: bool,
    pub disk_full_until_ms: u64,
    /// Until when the dispatcher has cause to doubt it.
    pub disturbed_until_ms: u64,
    pub tick_at_ms: u64,
}

pub struct World {
    pub scenario: Scenario,
    pub random: Pcg64,
    pub now_ms: u64,
    pub nodes: Vec<Node>,
    pub dispatcher: NodeId,
    pub client: NodeId,
    pub network: Network,
    pub paths: Vec<Path>,
    pub database: Database,
    pub faults: Faults,
    pub ledger: Ledger,
    pub destinations: Destinations,
    pub files: BTreeMap<JobId, Files>,
    pub marks: Marks,
    pub disk: channel_memory::Disks,
    /// The round of determinants that every group is in, as one clock.
    pub round: Rc<Cell<u64>>,
    queue: BTreeMap<(u64, u64), (NodeId, Event)>,
    scheduled: u64,
    pub traces: bool,
    trace_hash: u64,
}

impl World {
    pub fn new(scenario: Scenario, traces: bool) -> Self {
        let counts = [
            (Role::Dispatcher, 1),
            (Role::ChannelMemory, scenario.channel_memories),
            (Role::CheckpointServer, scenario.stores),
            (Role::Executor, scenario.executors),
            (Role::Client, 1),
        ];
        let mut world = Self {
            random: scenario.random.clone(),
            destinations: Destinations::new(scenario.stdout),
            scenario,
            now_ms: 0,
            nodes: Vec::new(),
            dispatcher: 0,
            client: 0,
            network: Network::default(),
            paths: Vec::new(),
            database: Database::default(),
            faults: Faults::default(),
            ledger: Ledger::default(),
            files: BTreeMap::new(),
            marks: Marks::new(),
            disk: Default::default(),
            round: Rc::new(Cell::new(1)),
            queue: BTreeMap::new(),
            scheduled: 0,
            traces,
            trace_hash: 0,
        };
        for (role, count) in counts {
            (0..count).for_each(|_| world.start(role, None));
        }
        world.plan_faults();
        world
    }

    pub fn run(mut self) -> Result<Outcome, String> {
        let most_events = EVENTS_PER_RANK * self.scenario.program.ops.len() as u64;
        while let Some(((at_ms, _), (node, event))) = self.queue.pop_first() {
            self.now_ms = at_ms;
            self.handle(node, event);
            if let Some(violation) = self.ledger.violation.take() {
                return Err(format!("at {at_ms} ms, {violation}"));
            }
            if checkers::all_have_ended(&self) && checkers::all_is_freed(&self).is_ok() {
                return checkers::judge(self);
            }
            if at_ms > self.scenario.faults_until_ms + PATIENCE_MS || self.scheduled > most_events {
                break;
            }
        }
        Err(checkers::why_it_hangs(&self))
    }

    pub fn into_trace(self) -> Trace {
        Trace { marks: self.marks, hash: self.trace_hash }
    }

    pub fn schedule(&mut self, after_ms: u64, node: NodeId, event: Event) {
        self.scheduled += 1;
        self.queue.insert((self.now_ms + after_ms, self.scheduled), (node, event));
    }

    /// Somewhere from now to `most_ms` from now.
    pub fn soon(&mut self, most_ms: u64, node: NodeId, event: Event) {
        let after_ms = self.random.random_range(0..=most_ms);
        self.schedule(after_ms, node, event);
    }

    /// Has the node's timer go off by then.
    pub fn tick_by(&mut self, node: NodeId, at_ms: u64) {
        let known_ms = &mut self.nodes[node].tick_at_ms;
        if at_ms < *known_ms {
            *known_ms = at_ms;
            self.schedule(at_ms.saturating_sub(self.now_ms), node, Event::Tick);
        }
    }

    pub fn mark(&mut self, mark: &str) {
        if self.traces {
            println!("{:>7} {mark}", self.now_ms);
        }
        *self.marks.entry(mark.into()).or_default() += 1;
    }

    pub fn mark_once(&mut self, mark: &str) {
        (!self.marks.contains_key(mark)).then(|| self.mark(mark));
    }

    /// `forerunner` is the node whose directory it takes.
    pub fn start(&mut self, role: Role, forerunner: Option<NodeId>) {
        let node = self.nodes.len();
        self.nodes.push(Node {
            role,
            machine: Machine::Busy,
            id: None,
            home: forerunner.map_or(node as u64, |old| self.nodes[old].home),
            is_alive: true,
            frozen_until_ms: 0,
            backlog: Vec::new(),
            end_by_ms: None,
            is_draining: false,
            disk_full_until_ms: 0,
            disturbed_until_ms: 0,
            tick_at_ms: u64::MAX,
        });
        self.nodes[node].machine = match role {
            Role::Dispatcher => return self.start_dispatcher(node),
            Role::ChannelMemory => Machine::ChannelMemory(Box::new(self.new_channel_memory(node))),
            Role::Executor => Machine::Executor(Box::default()),
            Role::CheckpointServer => match forerunner
                .map(|old| std::mem::replace(&mut self.nodes[old].machine, Machine::Busy))
            {
                Some(store @ Machine::Store(_)) => store,
                _ => Machine::Store(Box::default()),
            },
            Role::Client => {
                self.client = node;
                Machine::Client(Box::default())
            }
        };
        self.dial(node, Target::Dispatcher);
        if role != Role::Client {
            self.soon(TIMEOUT_MS / 5, node, Event::Heartbeat);
        }
    }

    /// Ends a node. Another takes its place in a while.
    pub fn end(&mut self, node: NodeId) {
        if !std::mem::replace(&mut self.nodes[node].is_alive, false) {
            return;
        }
        let is_local = self.scenario.is_local;
        for (link, _) in self.links().filter(|(_, ends)| ends.contains(&node)).collect::<Vec<_>>() {
            self.break_link(link, if is_local { 0 } else { IDLE_MS }, is_local);
        }
        // Where images must not be lost, a store comes back with its disk.
        let must_keep =
            self.nodes[node].role == Role::CheckpointServer && !self.scenario.may_lose_images;
        let (keeps_directory, is_quick) =
            (must_keep || self.random.random_bool(0.6), self.random.random_bool(0.6));
        self.soon(if is_quick { 30 } else { 2_500 }, node, Event::Replace { keeps_directory });
    }

    pub fn join(&self, node: NodeId, incarnations: Vec<Incarnation>) -> Join {
        let Node { role, home, .. } = self.nodes[node];
        let host = format!("host-{}", home % u64::from(self.scenario.hosts));
        let listens = role != Role::Executor || self.scenario.takes_calls(node);
        let address = Address { unix: listens.then(|| node.to_string()), ..Address::default() };
        let slots = if role == Role::Executor { self.scenario.slots } else { 0 };
        Join {
            slots,
            incarnations,
            ..Join::new(role, node as u64, home, host, node as u32, address)
        }
    }

    pub fn report(&mut self, node: NodeId, report: Report) {
        self.send(node, Peer::Dialled(Target::Dispatcher), report);
    }

    pub fn report_join(&mut self, node: NodeId, incarnations: Vec<Incarnation>) {
        self.report(node, Report::Join(Box::new(self.join(node, incarnations))));
        self.report_notice(node);
    }

    pub fn report_notice(&mut self, node: NodeId) {
        if let Some(end_by_ms) = self.nodes[node].end_by_ms {
            self.report(node, Report::Leaving { within_ms: end_by_ms.saturating_sub(self.now_ms) });
        }
    }

    fn handle(&mut self, node: NodeId, event: Event) {
        let state = &mut self.nodes[node];
        match event {
            Event::Fault => self.inject_fault(),
            Event::Replace { keeps_directory } => {
                self.start(self.nodes[node].role, keeps_directory.then_some(node))
            }
            Event::Call(call, caller) => self.answer_call(node, call, caller),
            Event::Carry { path, way } => self.carry_bytes(path, way),
            _ if !state.is_alive => {}
            Event::KillRanks => self.kill_ranks(node),
            Event::Crash => self.end(node),
            Event::Thaw if state.frozen_until_ms > self.now_ms => {}
            Event::Thaw => std::mem::take(&mut state.backlog)
                .into_iter()
                .for_each(|event| self.handle(node, event)),
            // A rank is a process of its own, and runs while its executor is frozen.
            Event::Rank(_, Task::Step | Task::Wake) => self.run_machine(node, event),
            _ if state.frozen_until_ms > self.now_ms || !state.backlog.is_empty() => {
                state.backlog.push(event)
            }
            Event::Dial(target, pause_ms) => self.try_dial(node, target, pause_ms),
            Event::Heartbeat => {
                self.report(node, Report::Heartbeat(self.unreached(node)));
                self.schedule(TIMEOUT_MS / 5, node, Event::Heartbeat);
            }
            Event::Deadline => self.end(node),
            Event::Page(page) => self.write_page(node, &page),
            Event::Tick if state.tick_at_ms > self.now_ms => {}
            Event::Tick => {
                state.tick_at_ms = u64::MAX;
                self.run_machine(node, event)
            }
            Event::Arrive { link, end, at_ms, signal } => {
                if let Some((peer, sender)) = self.arrive(link, end, at_ms, &signal) {
                    self.hear(node, sender, peer, signal);
                }
            }
            Event::Rank(..) | Event::Answered(..) | Event::CopyImage(..) => {
                self.run_machine(node, event)
            }
        }
    }

    fn hear(&mut self, node: NodeId, sender: NodeId, peer: Peer, signal: Signal) {
        let message = match &signal {
            Signal::Frame(Frame { message, .. }) => Some(message),
            _ => None,
        };
        if let Signal::Frame(Frame { message, payload }) = &signal {
            for part in [&codec::encode(&(self.now_ms, sender, node, message))[..], payload] {
                self.trace_hash = xxh3_64_with_seed(part, self.trace_hash);
            }
        }
        if self.traces && !matches!(message, Some(Message::Report(Report::Heartbeat(_)))) {
            let what = message.map_or(format!("{signal:?}"), |message| format!("{message:?}"));
            println!(
                "{:>7} {} -> {}: {what:.600}",
                self.now_ms,
                self.name(sender),
                self.name(node)
            );
        }
        let ambush = message.and_then(|message| self.ambush(message));
        match message {
            Some(Message::Order(Order::Welcome(welcome))) => self.nodes[node].id = Some(welcome.id),
            Some(Message::ChannelRequest(Request { body, .. })) => self.mark_request(body),
            Some(Message::Order(Order::Leave)) => {
                self.ledger.has_lacked_channel_memories |= checkers::lacks_channel_memories(self);
                return self.end(node);
            }
            Some(Message::Order(Order::Transcribe(page))) => {
                return self.soon(60, node, Event::Page(page.clone()));
            }
            _ => {}
        }
        self.with_machine(node, |world, machine| match machine {
            Machine::Dispatcher(dispatcher) => {
                world.dispatcher_hears(node, dispatcher, Some((peer, signal)))
            }
            Machine::ChannelMemory(memory) => {
                world.channel_memory_hears(node, memory, peer, signal)
            }
            Machine::Store(store) => world.store_hears(node, store, signal),
            Machine::Executor(executor) => world.executor_hears(node, executor, peer, signal),
            Machine::Client(client) => world.client_hears(node, client, signal),
            Machine::Busy => unreachable!("events are handled one at a time"),
        });
        if let Some(ambush) = ambush {
            self.spring(ambush, [sender, node]);
        }
    }

    fn mark_request(&mut self, body: &RequestBody) {
        match body {
            RequestBody::Log(Entry::Append { delivered: Some(Delivered::Path(_)), .. }) => {
                self.mark_once("a message was logged beside its direct path")
            }
            RequestBody::Log(Entry::Skip { .. }) => {
                self.mark_once("a channel skipped what a path had brought")
            }
            _ => {}
        }
    }

    fn run_machine(&mut self, node: NodeId, event: Event) {
        self.with_machine(node, |world, machine| match (machine, event) {
            (Machine::Dispatcher(dispatcher), Event::Tick) => {
                world.dispatcher_hears(node, dispatcher, None)
            }
            (Machine::Executor(executor), Event::Rank(incarnation, task)) => {
                world.run_task(node, executor, incarnation, task)
            }
            (Machine::Executor(executor), Event::Tick) => world.tick_executor(node, executor),
            (Machine::Executor(executor), Event::Answered(call, Answer(outcome))) => {
                executor.handle_dialled(call, outcome, world.now_ms);
                world.act(node, executor)
            }
            (Machine::Store(store), Event::CopyImage(key, from)) => {
                world.copy_image(node, store, key, from)
            }
            (Machine::Client(client), Event::Tick) => world.tick_client(node, client),
            (_, event) => unreachable!("{event:?} is for another kind of node"),
        });
    }

    pub fn with_machine(&mut self, node: NodeId, work: impl FnOnce(&mut World, &mut Machine)) {
        let mut machine = std::mem::replace(&mut self.nodes[node].machine, Machine::Busy);
        work(self, &mut machine);
        self.nodes[node].machine = machine;
    }

    pub fn name(&self, node: NodeId) -> String {
        let Node { id, role, .. } = &self.nodes[node];
        id.map_or(format!("{role}#{node}"), |id| id.to_string())
    }
}
