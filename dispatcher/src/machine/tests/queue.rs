//! Who starts when.

use cmde_protocol::array::Array;
use cmde_protocol::job::{After, Dependency};

use super::*;

const EXECUTOR: LinkId = LinkId(2);
/// What the test takes for a minute.
const TICK_MS: u64 = 1_000;

fn spec(cores: u32, limit: Option<u64>) -> JobSpec {
    let mut spec = JobSpec::new("test".into(), Program::Builtin("pi".into()), 1);
    (spec.resources.cores_per_rank, spec.resources.time_ms) =
        (cores, limit.map(|ticks| ticks * TICK_MS));
    spec
}

fn array(tasks: u32, at_once: Option<u32>) -> JobSpec {
    JobSpec {
        array: Some(Array { numbers: (0..tasks).collect(), at_once, sweep: Vec::new() }),
        ..spec(1, None)
    }
}

impl Bench {
    fn with_slots(slots: u32) -> Self {
        let mut bench = Self::over(Stored::default());
        bench.join(Role::ChannelMemory, MEMORY, Vec::new());
        bench.report(
            EXECUTOR,
            Report::Join(Box::new(Join { slots, ..joining(Role::Executor, EXECUTOR, Vec::new()) })),
        );
        bench
    }

    fn queue(&mut self, spec: JobSpec) -> JobId {
        let request = client::Request::Submit {
            spec: Box::new(spec),
            ticket: self.dispatcher.numbers.last_job,
        };
        self.dispatcher.handle_request(CLIENT, request, Bytes::new());
        self.settle();
        JobId::new(self.dispatcher.numbers.last_job)
    }

    fn running_names(&self) -> Vec<String> {
        self.dispatcher.jobs.running_ids().iter().map(JobId::to_string).collect()
    }

    fn incarnation_of(&self, id: JobId) -> Incarnation {
        self.dispatcher.jobs[&id].placed()[0].0
    }

    fn finish(&mut self, id: &str, code: i32) {
        self.exit(self.incarnation_of(id.parse().unwrap()), code);
    }

    fn go_to(&mut self, tick: u64) {
        self.dispatcher.handle_time(tick * TICK_MS);
        [MEMORY, EXECUTOR]
            .into_iter()
            .for_each(|link| self.report(link, Report::Heartbeat(Vec::new())));
    }
}

/// Takes each job's cores, run time and limit. Returns the mean wait, the last end and the last job's start.
fn schedule(jobs: [(u32, u64, Option<u64>); 8]) -> (String, u64, u64) {
    let mut bench = Bench::with_slots(8);
    jobs.into_iter().for_each(|(cores, _, limit)| _ = bench.queue(spec(cores, limit)));
    let start =
        |bench: &Bench, place: usize| bench.job(place as u64 + 1).started_ms.map(|ms| ms / TICK_MS);
    for tick in 1..=200 {
        bench.go_to(tick);
        // Those that end together are heard of together.
        let ending = (0..8).filter(|&place| {
            start(&bench, place).is_some_and(|start| start + jobs[place].1 == tick)
        });
        for place in Vec::from_iter(ending) {
            bench.finish(&(place + 1).to_string(), 0);
        }
    }
    let starts = Vec::from_iter((0..8).map(|place| start(&bench, place).unwrap()));
    assert!((1..=8).all(|id| bench.job(id).state() == JobState::Completed));
    let last_end = (1..=8).filter_map(|id| bench.job(id).ended_ms()).max().unwrap() / TICK_MS;
    (format!("{:.1}", starts.iter().sum::<u64>() as f64 / 8.0), last_end, starts[7])
}

#[test]
fn backfill_gives_the_known_schedules() {
    let table = [
        (4, 60, 60),
        (8, 30, 40),
        (2, 20, 30),
        (2, 50, 60),
        (4, 10, 15),
        (1, 40, 45),
        (6, 30, 35),
        (2, 15, 20),
    ];
    let mut jobs = table.map(|(cores, run, limit)| (cores, run, Some(limit)));
    assert_eq!(schedule(jobs), ("45.0".into(), 130, 20));
    jobs[7].2 = Some(120);
    assert_eq!(schedule(jobs), ("58.8".into(), 145, 130));
    // With no limits to go by, it is first in, first out.
    assert_eq!(
        schedule(table.map(|(cores, run, _)| (cores, run, None))),
        ("88.8".into(), 170, 140)
    );
}

#[test]
fn a_waiting_job_has_a_reason_and_an_expected_start() {
    let mut bench = Bench::with_slots(4);
    for (cores, limit) in [(4, 60), (9, 5), (3, 30), (2, 10)] {
        bench.queue(spec(cores, Some(limit)));
    }
    let jobs = bench.dispatcher.status(None, None).unwrap().jobs;
    let starts = Vec::from_iter(jobs.iter().map(|job| job.expected_start_ms));
    assert_eq!(starts, [None, None, Some(60 * TICK_MS), Some(90 * TICK_MS)]);
    for (job, words) in
        jobs[1..].iter().zip(["when more executors join", "3 free slots", "an earlier job"])
    {
        assert!(job.reason.as_ref().unwrap().contains(words), "{job:?}");
    }
}

#[test]
fn accounts_take_turns_and_priority_orders_only_ones_own() {
    let mut bench = Bench::with_slots(1);
    for (account, priority) in [("a", 0), ("a", 5), ("a", 9), ("b", -1), ("b", -1)] {
        bench.queue(JobSpec { account: account.into(), priority, ..spec(1, None) });
    }
    let (mut order, mut tick) = (Vec::new(), 0);
    for ticks in [10, 4, 4, 1, 1] {
        (tick + 1..=tick + ticks).for_each(|tick| bench.go_to(tick));
        tick += ticks;
        order.extend(bench.running_names());
        bench.finish(&order[order.len() - 1], 0);
    }
    assert_eq!(order, ["1", "4", "5", "3", "2"]);
}

#[test]
fn memory_and_labels_decide_where_a_job_fits() {
    let mut bench = Bench::with_slots(8);
    let mut large = spec(1, None);
    large.resources.memory_bytes = Some(600 << 20);
    let mut labelled = spec(1, None);
    labelled.resources.labels = vec![vec!["gpu".into()]];
    [large.clone(), labelled, large].into_iter().for_each(|spec| _ = bench.queue(spec));
    assert_eq!(bench.running_names(), ["1"]);
    let join = Join {
        labels: vec!["gpu".into()],
        memory_bytes: 1,
        ..joining(Role::Executor, LinkId(3), Vec::new())
    };
    bench.started();
    bench.report(LinkId(3), Report::Join(Box::new(join)));
    assert_eq!(bench.started(), [(bench.incarnation_of(JobId::new(2)), LinkId(3))]);
    bench.finish("1", 0);
    assert_eq!(bench.running_names(), ["2", "3"]);
}

#[test]
fn an_array_keeps_to_its_throttle_and_decides_its_dependents() {
    let mut bench = Bench::with_slots(8);
    let first = bench.queue(array(3, Some(2)));
    for (after, job) in [
        (After::Ok, first),
        (After::NotOk, first),
        (After::Ok, first.with_task(0)),
        (After::Any, JobId::new(2)),
    ] {
        bench.queue(JobSpec { dependencies: vec![Dependency { after, job }], ..spec(1, None) });
    }
    assert_eq!(bench.running_names(), ["1_0", "1_1"]);
    bench.finish("1_0", 0);
    assert_eq!(bench.running_names(), ["1_1", "1_2", "4"]);
    bench.finish("1_2", 3);
    bench.finish("1_1", 0);
    assert_eq!((bench.job(1).exit_code(), bench.job(2).state()), (Some(3), JobState::Cancelled));
    assert_eq!(bench.running_names(), ["4", "3", "5"]);
}

#[test]
fn work_that_a_fault_takes_does_not_count_against_the_time_limit() {
    let mut bench = Bench::with_slots(1);
    let mut limited = spec(1, Some(10));
    limited.terms.grace_ms = Some(0);
    let id = bench.queue(limited);
    let begin = |bench: &mut Bench| {
        let started = RankReport::Started { pid: 7, image: None, replayed: 0 };
        bench.report(EXECUTOR, Report::Rank(bench.incarnation_of(id), started));
    };
    begin(&mut bench);
    (1..=8).for_each(|tick| bench.go_to(tick));
    bench.kill(bench.incarnation_of(id), 1);
    begin(&mut bench);
    (9..=17).for_each(|tick| bench.go_to(tick));
    assert_eq!(
        (bench.job(1).state(), bench.job(1).spent.lost_work_ms),
        (JobState::Running, 8 * TICK_MS)
    );
    (18..=25).for_each(|tick| bench.go_to(tick));
    assert_eq!(bench.job(1).state(), JobState::Timeout);
}
