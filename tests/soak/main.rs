//! `cargo test --test soak -- --faults 500`: real jobs on a real cluster, under faults of
//! every kind. It ends with a panic at a wrong result, a hang or a leak.

#[path = "../support/mod.rs"]
mod support;

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use clap::Parser;
use cmde_protocol::Role;
use cmde_protocol::status::{EventKind, JobStatus};
use rand::seq::SliceRandom;
use rand::{Rng, SeedableRng};
use rand_pcg::Pcg64;
use support::faults::Fault;
use support::{Cluster, Job, Running, Scratch, memory, source, wait_until};

/// Then the job is left to finish, so that each ends in a bounded time.
const FAULTS_PER_JOB: usize = 14;
/// Faults then wait for a savepoint, since a job that loses ten attempts with none is given up.
const FRUITLESS_ATTEMPTS: u32 = 5;
/// Allows for what the allocator keeps.
const IDLE_BYTES: u64 = 64 << 20;

#[derive(Parser)]
struct Arguments {
    #[arg(long, default_value_t = 500)]
    faults: usize,
    /// Fixes the order of the faults, though not the moments at which they land
    #[arg(long, default_value_t = 1)]
    seed: u64,
    #[arg(long, default_value = "unix")]
    transport: String,
    /// For every job that names no route. Without it, jobs take the settings in turn
    #[arg(long)]
    recovery: Option<String>,
    /// Only the jobs whose command has these words
    #[arg(long, default_value = "")]
    only: String,
}

#[derive(Clone, Copy, PartialEq)]
enum Expect {
    /// The output of a run with no fault.
    Same,
    /// That too, but its replays diverge.
    SameAfterDivergence,
    Deadlock,
}

const JOBS: [(&str, Expect); 9] = [
    ("builtin:laplace --size 101 --sweeps 9000", Expect::Same),
    ("./races 1000 heavy", Expect::Same),
    ("builtin:pi --chunks 1000 --chunk-size 2000000", Expect::Same),
    ("./master 9000", Expect::Same),
    ("--channel-copies 3 --log-quota 4M builtin:laplace --size 501 --sweeps 5000", Expect::Same),
    ("./master 6000 unlogged", Expect::SameAfterDivergence),
    ("--route channel --channel-copies 3 ./master 7000", Expect::Same),
    ("--log-quota 4M ./races 2500", Expect::Same),
    ("./scenes deadlock", Expect::Deadlock),
];

const SETTINGS: [&str; 4] = ["auto", "rank", "executor", "job"];

struct Soak<'a> {
    cluster: &'a Cluster<'a>,
    random: Pcg64,
    /// Dealt like cards, so that every kind comes as often.
    deck: Vec<Fault>,
    injected: BTreeMap<Fault, usize>,
    events: BTreeMap<String, usize>,
    idle_descriptors: BTreeMap<Role, usize>,
}

fn descriptors(pid: u32) -> usize {
    std::fs::read_dir(format!("/proc/{pid}/fd")).unwrap().count()
}

fn main() {
    let Arguments { faults, seed, transport, recovery, only } = Arguments::parse();
    let scratch = Scratch::with_program("tests/programs/master.c");
    for name in ["scenes", "races"] {
        let path = source(&format!("tests/programs/{name}.c"));
        Running::start(&mut scratch.cmde("cc -O2 -o", &[name, &path])).end().output();
    }
    let shape = "--executors 3 --slots 2 --channel-memories 3 --checkpoint-servers 3 --timeout 2s";
    let cluster = Cluster::start(&scratch, &format!("{shape} --transport {transport}"));
    let mut soak = Soak {
        cluster: &cluster,
        random: Pcg64::seed_from_u64(seed),
        deck: Vec::new(),
        injected: BTreeMap::new(),
        events: BTreeMap::new(),
        idle_descriptors: cluster.up().iter().map(|one| (one.role, descriptors(one.pid))).collect(),
    };
    let (began, mut references, mut jobs) = (Instant::now(), BTreeMap::new(), 0);
    for (words, expect) in JOBS.into_iter().filter(|(words, _)| words.contains(&only)).cycle() {
        let left = faults.saturating_sub(soak.injected.values().sum());
        if left == 0 {
            break;
        }
        let calm = || scratch.run(&format!("run -n 4 {words}")).output();
        let reference =
            (expect != Expect::Deadlock).then(|| references.entry(words).or_insert_with(calm));
        let setting = match words.contains("--route") {
            true => "rank",
            false => recovery.as_deref().unwrap_or(SETTINGS[jobs / 2 % SETTINGS.len()]),
        };
        let words = format!("--recovery {setting} {words}");
        let job = cluster
            .submit(&format!("-n 4 --checkpoint-every 250ms --savepoint-every 700ms {words}"), &[]);
        // In every other job, nothing excuses a new attempt.
        let is_harsh = jobs % 2 == 1 || expect == Expect::SameAfterDivergence;
        let dealt = soak.harass(&job, left.min(FAULTS_PER_JOB), is_harsh);
        let (ended, status) = (job.wait(), job.status());
        let story = format!("{words}, with {dealt:?}: {status:#?}\n{:?}", job.logs());
        match reference {
            Some(reference) => {
                assert!(ended.status == Some(0) && job.logs().stdout == *reference, "{story}")
            }
            None => assert!(ended.stderr.contains("the program is in deadlock"), "{story}"),
        }
        for event in &status.events {
            let has_diverged = event.message.contains("diverged");
            let is_excused = match has_diverged {
                true => expect == Expect::SameAfterDivergence,
                // A job that is one group goes back by a new attempt.
                false => is_harsh || setting == "job",
            };
            assert!(event.kind != EventKind::NewAttempt || is_excused, "{story}");
            let kind = if has_diverged { "Diverged".into() } else { format!("{:?}", event.kind) };
            *soak.events.entry(kind).or_default() += 1;
        }
        soak.await_all_freed();
        jobs += 1;
        println!(
            "{:>4} s: {words} came through {} faults, in {} attempts",
            began.elapsed().as_secs(),
            dealt.len(),
            status.attempt
        );
    }
    assert!(jobs > 0, "no job has the words {only:?}");
    println!("faults: {:?}\nevents: {:?}", soak.injected, soak.events);
    println!("{faults} faults in {jobs} jobs: no wrong result, hang or leak");
}

impl Soak<'_> {
    fn deal(&mut self, is_harsh: bool) -> Fault {
        loop {
            if let Some(place) =
                self.deck.iter().position(|fault| is_harsh || !fault.may_cost_an_attempt())
            {
                return self.deck.remove(place);
            }
            let mut fresh = Fault::all();
            fresh.extend([Fault::KillRank, Fault::BreakPath].repeat(4));
            fresh.extend([Fault::Kill(Role::Executor), Fault::Kill(Role::ChannelMemory)].repeat(2));
            self.deck.extend(fresh);
            self.deck.shuffle(&mut self.random);
        }
    }

    fn harass(&mut self, job: &Job, most: usize, is_harsh: bool) -> Vec<Fault> {
        // `saved` has a count of savepoints, and the attempt in which that was first seen.
        let (mut dealt, mut saved) = (Vec::new(), (0, 1));
        while dealt.len() < most && job.status().exit_code.is_none() {
            let fault = self.deal(is_harsh);
            // Half of the faults land in the recovery from the last. Only a channel's last copy is spared.
            let is_patient = self.random.random_bool(0.5);
            let is_ready = |job: &JobStatus| {
                let runs = job.ranks.iter().all(|rank| rank.finished || rank.pid.is_some());
                let has_copies = !job.warnings.iter().any(|warning| warning.contains("copy"));
                job.exit_code.is_some() || ((runs || !is_patient) && (has_copies || is_harsh))
            };
            let status = job.until("the job is ready for a fault", is_ready);
            if status.savepoints > saved.0 {
                saved = (status.savepoints, status.attempt);
            } else if status.attempt >= saved.1 + FRUITLESS_ATTEMPTS {
                let is_saved =
                    |job: &JobStatus| job.savepoints > saved.0 || job.exit_code.is_some();
                job.until("the job is saved", is_saved);
            }
            std::thread::sleep(Duration::from_millis(
                self.random.random_range(0..if is_patient { 300 } else { 30 }),
            ));
            if fault.inject(job, &mut self.random) {
                *self.injected.entry(fault).or_default() += 1;
                dealt.push(fault);
            } else {
                self.deck.push(fault);
            }
        }
        dealt
    }

    fn await_all_freed(&self) {
        let cluster = self.cluster;
        for kind in ["images", "chunks"] {
            let what = format!("the job's {kind} are freed, of {:?}", cluster.stored(kind));
            wait_until(&what, || cluster.stored(kind).is_empty());
        }
        let up = cluster.up();
        wait_until("the job's processes have gone", || {
            cluster.scratch.processes().len() == up.len()
        });
        for one in up {
            let idle = self.idle_descriptors[&one.role];
            // The dispatcher also had the link on which it was asked for its members.
            let allowed = idle + usize::from(one.role == Role::Dispatcher);
            wait_until(&format!("{} is back to {idle} descriptors", one.id), || {
                descriptors(one.pid) <= allowed
            });
            wait_until(&format!("{} gives its memory back", one.id), || {
                memory(one.pid, "RssAnon") < IDLE_BYTES
            });
        }
    }
}
