//! MPI programs drawn from a seed. Each value that a rank sends depends on all that it has seen.

use cmde_protocol::Rank;
use cmde_protocol::job::Application;
use cmde_protocol::pmi::Call;
use cmde_protocol::step::Command;
use rand::Rng;
use rand::seq::SliceRandom;
use rand_pcg::Pcg64;

/// Of the one message that need not be sent or received.
pub const OPTIONAL_TAG: i32 = i32::MAX;
const RELAY_TAGS: std::ops::Range<i32> = 10_000..10_012;
const SPAWN_TAG: i32 = 20_000;

/// Each rank has the file of its own number to itself. The files after those are shared.
pub type FileId = usize;

/// Reads a file into the rank's digest. An update then writes that digest to the file.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Access {
    pub file: FileId,
    /// The program's messages make the accesses to one file happen in the order of their turns.
    pub turn: u32,
    pub is_update: bool,
}

#[derive(Clone, Debug)]
pub enum Op {
    /// With no destination, to the source of the last receive.
    Send {
        to: Option<Rank>,
        tag: i32,
        bytes: usize,
        synchronous: bool,
    },
    Receive {
        from: Option<Rank>,
        tag: i32,
        bytes: usize,
    },
    /// Posts a receive, for a later `WaitAny`.
    Post {
        from: Rank,
        tag: i32,
        bytes: usize,
    },
    WaitAny,
    /// Probes until there is a message, a few times at most, and counts its tries.
    Poll {
        from: Option<Rank>,
        tag: i32,
    },
    /// Answers the messages with this tag that have come, as a window's owner does, and waits for
    /// more until it has answered `at_least` in all.
    Serve {
        tag: i32,
        at_least: u64,
    },
    /// Passes over the next op if the last `Poll` found nothing.
    IfFound,
    /// Passes over the next op or not, by something that is not logged.
    IfLucky,
    /// Takes in something that is not logged.
    Unlogged,
    Random,
    Clock,
    ReadInput(usize),
    Print,
    File(Access),
    Compute(u64),
    Srun(Box<Command>),
    /// Asks the dispatcher for more ranks, or for memory in common.
    Ask(Call),
    /// Learns that the job has ranks up to this one.
    Meet(Rank),
}

impl Op {
    pub fn is_of_mpi(&self) -> bool {
        use Op::*;
        matches!(self, Send { .. } | Receive { .. } | WaitAny | Poll { .. } | Serve { .. } | Ask(_))
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    /// Names every source, so it has one result.
    Determinate,
    Racing,
    /// Depends on what is not logged.
    Flaky,
    Deadlocked,
}

pub struct Program {
    pub kind: Kind,
    pub is_determinate: bool,
    pub shares_files: bool,
    pub shares_memory: bool,
    pub ops: Vec<Vec<Op>>,
    pub input: Vec<u8>,
}

struct Writer<'a> {
    random: &'a mut Pcg64,
    ops: Vec<Vec<Op>>,
    tag: i32,
    served: Vec<u64>,
    turns: u32,
    /// The rank whose turn it is at each shared file.
    holders: Vec<usize>,
}

impl Program {
    /// A `heavy` one sends more than its channels' quota.
    pub fn draw(
        random: &mut Pcg64,
        kind: Kind,
        ranks: u32,
        rounds: u32,
        heavy: bool,
        reads_input: bool,
    ) -> Self {
        let has_files = random.random_bool(0.5);
        let shared_files = if has_files { random.random_range(0..3) } else { 0 };
        let mut writer = Writer {
            random,
            ops: vec![Vec::new(); ranks as usize],
            tag: 0,
            served: vec![0; ranks as usize],
            turns: 0,
            holders: (0..shared_files).collect(),
        };
        let mut input = Vec::new();
        for round in 0..rounds {
            writer.tag += 1;
            let is_racing = kind != Kind::Determinate && writer.random.random_bool(0.6);
            match (is_racing, writer.random.random_range(0..3)) {
                _ if heavy && round % 8 == 2 => writer.flood(),
                (true, 0) => writer.gather_any(),
                (true, 1) if round % 2 == 1 => writer.one_sided(),
                (true, _) => writer.deal(),
                (false, 0) => writer.synchronous_pair(),
                (false, _) => writer.shift(),
            }
            if reads_input && writer.random.random_bool(0.4) {
                let bytes = writer.random.random_range(1..40);
                input.extend((0..bytes).map(|_| writer.random.random::<u8>()));
                writer.ops[0].push(Op::ReadInput(bytes));
            }
            if has_files {
                writer.use_files();
            }
            writer.interlude(kind);
        }
        writer.finale(kind);
        let (is_determinate, shares_files) = (kind == Kind::Determinate, shared_files > 0);
        Self { kind, is_determinate, shares_files, shares_memory: false, ops: writer.ops, input }
    }

    /// Puts races before the program in which one rank's wildcard decides what another's can match.
    pub fn with_relay_races(self, random: &mut Pcg64) -> Self {
        let mut races = vec![Vec::new(); self.ops.len()];
        for tag in RELAY_TAGS {
            let mut roles = Vec::from_iter(0..races.len());
            roles.shuffle(random);
            let [starter, judge, first, second, ..] = roles[..] else { return self };
            let named = |rank: usize| Some(Rank(rank as u32));
            let send = |to, tag| Op::Send { to, tag, bytes: 8, synchronous: false };
            let receive = |from, tag| Op::Receive { from, tag, bytes: 8 };
            for runner in [first, second] {
                races[runner].extend([
                    Op::Compute(random.random_range(0..30)),
                    send(named(starter), tag),
                    receive(named(starter), tag),
                    send(named(judge), tag),
                ]);
                // The second runner starts only when the judge has seen the first.
                races[starter].extend([
                    receive(None, tag),
                    send(None, tag),
                    receive(named(judge), tag + 100),
                ]);
                races[judge].extend([
                    receive(None, tag),
                    send(named(starter), tag + 100),
                    Op::Print,
                ]);
            }
        }
        self.preceded_by(races)
    }

    /// Puts spawns before the program, by which a job of `first` ranks comes to have all.
    pub fn with_spawns(self, random: &mut Pcg64, first: usize) -> Self {
        let (mut spawns, mut ranks) = (vec![Vec::new(); self.ops.len()], first);
        while ranks < spawns.len() {
            let (parent, count) =
                (random.random_range(0..ranks), random.random_range(1..=spawns.len() - ranks));
            let (path, name, arguments, environment, directory, number) = Default::default();
            let children = Application {
                ranks: count as u32,
                number,
                path,
                name,
                arguments,
                directory,
                environment,
            };
            ranks += count;
            let (last, from, tag) = (Rank(ranks as u32 - 1), Some(Rank(parent as u32)), SPAWN_TAG);
            spawns[parent].extend([
                Op::Compute(random.random_range(0..700)),
                Op::Ask(Call::Spawn(vec![children])),
                Op::Meet(last),
            ]);
            for rank in (0..ranks).filter(|&rank| rank != parent) {
                spawns[parent].push(Op::Send {
                    to: Some(Rank(rank as u32)),
                    tag,
                    bytes: 8,
                    synchronous: false,
                });
                spawns[rank].extend([
                    Op::Receive { from, tag, bytes: 8 },
                    Op::Meet(last),
                    Op::Print,
                ]);
            }
        }
        self.preceded_by(spawns)
    }

    /// Has some ranks ask for a shared window before the program. The window's memory is not modelled.
    pub fn with_shared_window(mut self, random: &mut Pcg64) -> Self {
        let mut requests = vec![Vec::new(); self.ops.len()];
        let first = random.random_range(0..requests.len() - 1);
        let sharers = vec![Rank(first as u32), Rank(first as u32 + 1)];
        for sharer in &sharers {
            requests[sharer.index()].extend([
                Op::Compute(random.random_range(0..500)),
                Op::Ask(Call::Node),
                Op::Ask(Call::Share(sharers.clone())),
            ]);
        }
        self.shares_memory = true;
        self.preceded_by(requests)
    }

    fn preceded_by(mut self, first: Vec<Vec<Op>>) -> Self {
        self.ops.iter_mut().zip(first).for_each(|(ops, first)| drop(ops.splice(..0, first)));
        self
    }

    /// A batch script, which prints between its steps.
    pub fn script(random: &mut Pcg64, steps: Vec<Command>) -> Self {
        let mut ops = Vec::new();
        for step in steps.into_iter().map(Some).chain([None]) {
            ops.extend([Op::Compute(random.random_range(0..300)), Op::Print]);
            ops.extend(step.map(|command| Op::Srun(Box::new(command))));
        }
        let kind = Kind::Determinate;
        Self {
            kind,
            is_determinate: true,
            shares_files: false,
            shares_memory: false,
            ops: vec![ops],
            input: Vec::new(),
        }
    }
}

impl Writer<'_> {
    fn ranks(&self) -> usize {
        self.ops.len()
    }

    fn pair(&mut self) -> (usize, usize) {
        let ranks = self.ranks();
        let first = self.random.random_range(0..ranks);
        (first, (first + self.random.random_range(1..ranks)) % ranks)
    }

    fn transfer(&mut self, from: usize, to: usize, bytes: usize, synchronous: bool) {
        let tag = self.tag;
        self.ops[from].push(Op::Send { to: Some(Rank(to as u32)), tag, bytes, synchronous });
        self.ops[to].push(Op::Receive { from: Some(Rank(from as u32)), tag, bytes });
    }

    fn size(&mut self) -> usize {
        if self.random.random_bool(0.03) { 140_000 } else { self.random.random_range(0..4) * 8 }
    }

    /// Every rank sends to the one some way further on. Receives are posted first, so that it needs
    /// no buffering.
    fn shift(&mut self) {
        let (ranks, tag) = (self.ranks(), self.tag);
        let bytes = if ranks > 16 { 8 } else { self.size() };
        let distance = self.random.random_range(1..ranks);
        for (rank, ops) in self.ops.iter_mut().enumerate() {
            let at = |offset: usize| Rank(((rank + offset) % ranks) as u32);
            ops.push(Op::Post { from: at(ranks - distance), tag, bytes });
            ops.extend([
                Op::Send { to: Some(at(distance)), tag, bytes, synchronous: false },
                Op::WaitAny,
            ]);
        }
    }

    fn synchronous_pair(&mut self) {
        let ((from, to), bytes) = (self.pair(), self.size());
        self.transfer(from, to, bytes, true);
    }

    /// The receiver is late, so payloads are parked, the log spills, and in the end sends wait.
    fn flood(&mut self) {
        let (from, to) = self.pair();
        self.ops[to].push(Op::Compute(self.random.random_range(0..600)));
        for _ in 0..self.random.random_range(4..24) {
            self.transfer(from, to, 250_000, false);
        }
    }

    fn master_and_workers(&mut self) -> (usize, Vec<usize>) {
        let (ranks, master) = (self.ranks(), self.pair().0);
        (master, (1..ranks.min(24)).map(|offset| (master + offset) % ranks).collect())
    }

    fn deal(&mut self) {
        let ((master, workers), tag) = (self.master_and_workers(), self.tag);
        let tasks = self.random.random_range(1..3);
        for worker in workers.iter().flat_map(|worker| std::iter::repeat_n(*worker, tasks)) {
            let (to, synchronous) = (Some(Rank(master as u32)), self.random.random_bool(0.1));
            self.ops[worker].extend([
                Op::Compute(self.random.random_range(0..12)),
                Op::Send { to, tag, bytes: 8, synchronous },
                Op::Receive { from: to, tag, bytes: 8 },
            ]);
            if self.random.random_bool(0.4) {
                self.ops[master].push(Op::Poll { from: None, tag });
            }
            self.ops[master].push(Op::Receive { from: None, tag, bytes: 8 });
            self.ops[master].push(Op::Send { to: None, tag, bytes: 8, synchronous: false });
        }
    }

    /// The master's answers fall among its own messages, and change what those say.
    fn one_sided(&mut self) {
        let ((master, workers), tag) = (self.master_and_workers(), self.tag);
        let to = Some(Rank(master as u32));
        self.tag += 1;
        for &worker in &workers {
            self.ops[worker].extend([
                Op::Receive { from: to, tag: self.tag, bytes: 8 },
                Op::Compute(self.random.random_range(0..40)),
                Op::Send { to, tag, bytes: 8, synchronous: false },
                Op::Receive { from: to, tag, bytes: 8 },
            ]);
            self.ops[master].extend([
                Op::Compute(self.random.random_range(0..20)),
                Op::Serve { tag, at_least: 0 },
                Op::Send {
                    to: Some(Rank(worker as u32)),
                    tag: self.tag,
                    bytes: 8,
                    synchronous: false,
                },
            ]);
        }
        self.served[master] += workers.len() as u64;
        self.ops[master].push(Op::Serve { tag, at_least: self.served[master] });
    }

    fn gather_any(&mut self) {
        let ((master, workers), tag) = (self.master_and_workers(), self.tag);
        for &worker in &workers {
            let send =
                Op::Send { to: Some(Rank(master as u32)), tag, bytes: 8, synchronous: false };
            self.ops[worker].extend([Op::Compute(self.random.random_range(0..12)), send]);
            self.ops[master].push(Op::Post { from: Rank(worker as u32), tag, bytes: 8 });
        }
        self.ops[master].extend(workers.iter().map(|_| Op::WaitAny));
    }

    fn access(&mut self, rank: usize, file: FileId, chance_of_update: f64) {
        self.turns += 1;
        let is_update = self.random.random_bool(chance_of_update);
        self.ops[rank].push(Op::File(Access { file, turn: self.turns, is_update }));
    }

    /// One rank uses its own file. A shared file may be passed on by a message, whose receiver is
    /// late or reads it many times, so that the sender can be restored meanwhile.
    fn use_files(&mut self) {
        let (ranks, owner) = (self.ranks(), self.pair().0);
        self.access(owner, owner, 0.7);
        for shared in 0..self.holders.len() {
            if self.random.random_bool(0.5) {
                continue;
            }
            let from = self.holders[shared];
            let to = (from + self.random.random_range(1..ranks)) % ranks;
            (self.tag, self.holders[shared]) = (self.tag + 1, to);
            self.access(from, ranks + shared, 0.6);
            self.transfer(from, to, 8, false);
            let (accesses, most_ms, chance_of_update) =
                if self.random.random_bool(0.4) { (12, 40, 0.0) } else { (1, 200, 0.7) };
            for _ in 0..accesses {
                self.ops[to].push(Op::Compute(self.random.random_range(0..most_ms)));
                self.access(to, ranks + shared, chance_of_update);
            }
        }
    }

    fn interlude(&mut self, kind: Kind) {
        for ops in &mut self.ops {
            ops.push(Op::Compute(self.random.random_range(0..120)));
            ops.extend(match self.random.random_range(0..12) {
                0 if kind != Kind::Determinate => vec![Op::Random],
                1 if kind != Kind::Determinate => vec![Op::Clock, Op::Print],
                2 if kind == Kind::Flaky => vec![Op::Unlogged],
                6 if kind == Kind::Flaky => vec![Op::IfLucky, Op::Print],
                3..6 => vec![Op::Print],
                _ => Vec::new(),
            });
        }
    }

    /// `MPI_Finalize`, as a barrier on a tree, and then ranks end at very different times.
    fn finale(&mut self, kind: Kind) {
        let (from, to) = self.pair();
        let (sender, receiver, tag) =
            (Some(Rank(from as u32)), Some(Rank(to as u32)), OPTIONAL_TAG);
        match kind {
            Kind::Deadlocked if from % 2 == 0 => {
                self.ops[to].push(Op::Receive { from: sender, tag, bytes: 0 })
            }
            Kind::Deadlocked => {
                self.ops[from].push(Op::Send { to: receiver, tag, bytes: 0, synchronous: true })
            }
            _ => {}
        }
        self.tag += 1;
        (1..self.ranks()).rev().for_each(|rank| self.transfer(rank, (rank - 1) / 2, 8, false));
        (1..self.ranks()).for_each(|rank| self.transfer((rank - 1) / 2, rank, 8, false));
        if kind == Kind::Flaky {
            self.ops[from].extend([
                Op::IfLucky,
                Op::Send { to: receiver, tag, bytes: 8, synchronous: false },
            ]);
            self.ops[to].extend([
                Op::Poll { from: sender, tag },
                Op::IfFound,
                Op::Receive { from: sender, tag, bytes: 8 },
            ]);
        }
        for ops in &mut self.ops {
            let lingers = self.random.random_bool(0.3);
            ops.extend([
                Op::Compute(if lingers { self.random.random_range(0..800) } else { 0 }),
                Op::Print,
            ]);
            if kind == Kind::Flaky && lingers {
                ops.extend([Op::IfLucky, Op::Print, Op::Compute(200)]);
            }
        }
    }
}
