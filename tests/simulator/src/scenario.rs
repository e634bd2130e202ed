//! What a seed stands for: a cluster, its jobs, and how rough the faults may be.

use std::collections::BTreeMap;
use std::rc::Rc;

use cmde_protocol::array::Array;
use cmde_protocol::job::{self, JobSpec, OnDivergence, Recovery, Route};
use cmde_protocol::limits::MIN_LOG_QUOTA_BYTES;
use cmde_protocol::step::Command;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use rand_pcg::Pcg64;

use crate::Options;
use crate::program::{Kind, Program};

pub const TIMEOUT_MS: u64 = 1_000;

/// What the user's standard output is.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Stdout {
    File,
    Terminal,
    Pipe { is_unbuffered: bool },
}

#[derive(Clone)]
pub struct Scenario {
    pub random: Pcg64,
    /// The main job's. Its user follows it, and it may diverge or be in deadlock.
    pub program: Rc<Program>,
    pub spec: JobSpec,
    /// The jobs that are submitted after it, which must all complete.
    pub others: Vec<JobSpec>,
    /// By the name of each job and step.
    pub programs: BTreeMap<String, Rc<Program>>,
    pub executors: u32,
    pub slots: u32,
    pub channel_memories: u32,
    pub stores: u32,
    /// Components are spread over so many hosts.
    pub hosts: u32,
    /// Whether links are Unix sockets, which tell of a death at once.
    pub is_local: bool,
    pub latency_ms: u64,
    pub mirror_latency_ms: u64,
    /// What a rank keeps of messages that no receive has asked for.
    pub budget_bytes: u64,
    pub faults: u32,
    pub faults_until_ms: u64,
    /// Without these two, nothing excuses a new attempt.
    pub may_lose_channels: bool,
    pub may_lose_images: bool,
    pub stdout: Stdout,
    /// Another program appends to the files that the output goes to.
    pub has_outsider: bool,
    /// That a look at a rank's traffic takes any for heavy.
    pub chance_of_joining: f64,
    /// Without this, no executor hears where ranks are, and so none makes a direct path.
    pub has_paths: bool,
    /// A bit for each of 64 nodes, over and over: whether it takes no calls, and whether none reach it.
    deaf_nodes: u64,
    hidden_nodes: u64,
}

fn one_of<T: Copy>(random: &mut Pcg64, choices: &[T]) -> T {
    *choices.choose(random).expect("there are choices")
}

impl Scenario {
    pub fn draw(
        seed: u64,
        Options { ranks: many_ranks, recovery, has_paths, has_fixed_ranks, .. }: Options,
    ) -> Self {
        use Kind::{Deadlocked, Determinate, Flaky, Racing};
        let random = &mut Pcg64::seed_from_u64(seed);
        let ranks = many_ranks.unwrap_or(random.random_range(2..=6));
        let kind = one_of(
            random,
            &[
                Determinate,
                Determinate,
                Racing,
                Racing,
                Racing,
                Racing,
                Racing,
                Flaky,
                Flaky,
                Deadlocked,
            ],
        );
        let (rounds, heavy, attached) =
            (random.random_range(3..20), random.random_bool(0.05), random.random_bool(0.3));
        let program = Program::draw(random, kind, ranks, rounds, heavy, attached);
        // An image holds a record of each peer, so large jobs take few.
        let shortest_ms = if ranks > 16 { 700 } else { 0 };
        let mut interval = |choices: &[u64]| Some(one_of(random, choices).max(shortest_ms));
        let (checkpoint_every_ms, savepoint_every_ms) =
            (interval(&[10, 60, 300, 1_000_000]), interval(&[100, 500, 1_000_000]));
        let policies = [
            OnDivergence::Restart,
            OnDivergence::Restart,
            OnDivergence::Fail,
            OnDivergence::Ignore,
        ];
        // These have a stream of their own, so that they leave the story under `rank` as it is.
        let grouping = &mut Pcg64::seed_from_u64(!seed);
        let settings = [
            Recovery::Rank,
            Recovery::Auto,
            Recovery::Auto,
            Recovery::Auto,
            Recovery::Executor,
            Recovery::Executor,
            Recovery::Job,
        ];
        let recovery = recovery.unwrap_or(one_of(grouping, &settings));
        let has_relay_races =
            recovery != Recovery::Rank && kind == Racing && grouping.random_bool(0.4);
        let mut program =
            if has_relay_races { program.with_relay_races(grouping) } else { program };
        let asking = &mut Pcg64::seed_from_u64(seed.rotate_left(32) ^ 1);
        if asking.random_bool(0.1) && !has_fixed_ranks {
            program = program.with_shared_window(asking);
        }
        let first_ranks = if asking.random_bool(0.2) && !has_fixed_ranks {
            asking.random_range(1..ranks)
        } else {
            ranks
        };
        let program = Rc::new(program.with_spawns(asking, first_ranks as usize));
        let route = one_of(random, &[Route::Auto, Route::Auto, Route::Channel]);
        let spec = JobSpec {
            recovery,
            route: if recovery == Recovery::Rank { route } else { Route::Auto },
            checkpoint_every_ms,
            savepoint_every_ms,
            on_divergence: one_of(random, &policies),
            channel_copies: one_of(random, &[1, 2, 2, 2, 3, 3]),
            log_quota_bytes: MIN_LOG_QUOTA_BYTES,
            attached,
            transcript: random.random_bool(0.4).then(|| ["out".into(), "out".into()]),
            ..JobSpec::new("simulated".into(), job::Program::Builtin("pi".into()), ranks)
        };
        let mut executors = if ranks > 16 { ranks / 16 } else { random.random_range(1..=ranks) };
        if recovery != Recovery::Rank {
            executors = executors.min(ranks - 1);
        }
        let [held, unbuffered] = [false, true].map(|is_unbuffered| Stdout::Pipe { is_unbuffered });
        let mut scenario = Self {
            programs: [(spec.name.clone(), program.clone())].into(),
            others: Vec::new(),
            program,
            spec,
            executors,
            slots: ranks.div_ceil(executors) + random.random_range(0..2),
            channel_memories: random.random_range(1..=4) + ranks / 200,
            stores: random.random_range(1..=3),
            hosts: random.random_range(1..=4),
            is_local: random.random_bool(0.6),
            latency_ms: one_of(random, &[0, 1, 3, 15]),
            mirror_latency_ms: one_of(random, &[0, 2, 20, 120]),
            budget_bytes: one_of(random, &[0, 600, MIN_LOG_QUOTA_BYTES / 16]),
            faults: random.random_range(1..=9),
            faults_until_ms: u64::from(rounds) * random.random_range(120..500) + 500,
            may_lose_channels: random.random_bool(0.25),
            may_lose_images: random.random_bool(0.35),
            stdout: one_of(random, &[Stdout::File, Stdout::Terminal, held, held, unbuffered]),
            has_outsider: random.random_bool(0.4),
            chance_of_joining: one_of(grouping, &[0.03, 0.2, 1.0]),
            has_paths: has_paths.unwrap_or(grouping.random_bool(0.75)),
            deaf_nodes: grouping.random::<u64>()
                & grouping.random::<u64>()
                & grouping.random::<u64>(),
            hidden_nodes: grouping.random::<u64>()
                & grouping.random::<u64>()
                & grouping.random::<u64>(),
            random: random.clone(),
        };
        if ranks <= 16 && random.random_bool(0.3) {
            scenario.slots += random.random_range(0..4);
            scenario.add_others(random);
        }
        scenario.spec.ranks = first_ranks;
        scenario
    }

    /// Draws some of a parallel job, an array and a script. Each fits where the main job does.
    fn add_others(&mut self, random: &mut Pcg64) {
        let kind = one_of(random, &[Kind::Determinate, Kind::Racing]);
        if random.random_bool(0.5) {
            let spec = self.draw_job(random, "parallel", kind);
            self.others.push(spec);
        }
        if random.random_bool(0.5) {
            let (numbers, at_once) =
                ((0..random.random_range(1..5)).collect(), one_of(random, &[None, Some(2)]));
            let array = Some(Array { numbers, at_once, sweep: Vec::new() });
            let spec = JobSpec { array, ..self.draw_job(random, "array", kind) };
            self.others.push(spec);
        }
        if random.random_bool(0.6) {
            // A step that goes back must print again what its script has read.
            let names = &["first step", "second step"][..random.random_range(1..=2)];
            let steps = Vec::from_iter(
                names.iter().map(|name| self.draw_job(random, name, Kind::Determinate)),
            );
            let (name, interpreter, option, text) = Default::default();
            let ranks = steps.iter().map(|step| step.ranks).max().unwrap_or(1);
            let program = job::Program::Script(Box::new(job::Script {
                name,
                interpreter,
                option,
                text,
                ranks,
            }));
            self.others.push(JobSpec {
                name: "script".into(),
                program,
                ranks: 1,
                ..steps[0].clone()
            });
            let command =
                |JobSpec { name, program, arguments, directory, environment, ranks, .. }| {
                    let (ranks, cores, container, input) = (Some(ranks), None, None, Vec::new());
                    Command {
                        name,
                        program,
                        arguments,
                        directory,
                        environment,
                        ranks,
                        cores,
                        container,
                        input,
                    }
                };
            let script = Program::script(random, steps.into_iter().map(command).collect());
            self.programs.insert("script".into(), Rc::new(script));
        }
    }

    fn draw_job(&mut self, random: &mut Pcg64, name: &str, kind: Kind) -> JobSpec {
        let (ranks, rounds) =
            (random.random_range(2..=self.spec.ranks.min(3)), random.random_range(1..6));
        self.programs
            .insert(name.into(), Rc::new(Program::draw(random, kind, ranks, rounds, false, false)));
        let (name, on_divergence) = (name.into(), OnDivergence::Restart);
        JobSpec {
            name,
            ranks,
            on_divergence,
            attached: false,
            transcript: None,
            ..self.spec.clone()
        }
    }

    pub fn is_behind_nat(&self, node: usize) -> bool {
        self.hidden_nodes >> (node % 64) & 1 != 0
    }

    pub fn takes_calls(&self, node: usize) -> bool {
        self.deaf_nodes >> (node % 64) & 1 == 0
    }

    pub fn without_faults(&self) -> Self {
        let spec =
            JobSpec { checkpoint_every_ms: None, savepoint_every_ms: None, ..self.spec.clone() };
        Self { spec, others: Vec::new(), faults: 0, mirror_latency_ms: 0, ..self.clone() }
    }
}
