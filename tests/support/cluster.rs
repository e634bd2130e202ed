//! A local cluster and its jobs, seen only through the command line.

use std::time::Instant;

use cmde_protocol::status::{
    ComponentState, ComponentStatus, Event, EventKind, HistoryEntry, JobStatus, RankStatus, Status,
};

use super::namespace::Namespace;
use super::{Ended, PATIENCE, Running, Scratch, kill, wait_for};

pub struct Cluster<'a> {
    pub scratch: &'a Scratch,
    /// For a cluster that the test has put together itself: the words that run a client where it
    /// can reach the dispatcher.
    entry: Vec<String>,
    /// Whether `local stop` ends it.
    is_local: bool,
}

pub struct Job<'a> {
    pub cluster: &'a Cluster<'a>,
    pub id: String,
}

impl<'a> Cluster<'a> {
    pub fn start(scratch: &'a Scratch, options: &str) -> Self {
        let cluster = Self::stopped_at_the_end(scratch);
        scratch.run(&format!("local start cluster {options}")).output();
        cluster
    }

    pub fn stopped_at_the_end(scratch: &'a Scratch) -> Self {
        Self { scratch, entry: Vec::new(), is_local: true }
    }

    pub fn within(host: &Namespace<'a>, options: &str) -> Self {
        let cluster = Self { scratch: host.scratch, entry: host.entry.clone(), is_local: true };
        cluster.run(&format!("local start cluster {options}")).output();
        cluster
    }

    pub fn reached_through(scratch: &'a Scratch, entry: Vec<String>) -> Self {
        Self { scratch, entry, is_local: false }
    }

    pub fn command(&self, words: &str, more: &[&str]) -> std::process::Command {
        let mut command = self.scratch.cmde(words, more);
        if let Some((program, words)) = self.entry.split_first() {
            let inner = std::mem::replace(&mut command, self.scratch.command(program, &[]));
            command.args(words).arg(inner.get_program()).args(inner.get_args());
        }
        command.env("CMDE_CLUSTER", "cluster");
        command
    }

    pub fn run(&self, words: &str) -> Ended {
        Running::start(&mut self.command(words, &[])).end()
    }

    pub fn add(&self, role: &str) -> String {
        self.run(&format!("local add cluster {role}")).output().trim().into()
    }

    pub fn status(&self, job: &str) -> Status {
        serde_json::from_str(&self.run(&format!("status --json {job}")).output()).unwrap()
    }

    pub fn up(&self) -> Vec<ComponentStatus> {
        self.status("")
            .components
            .into_iter()
            .filter(|component| component.state == ComponentState::Up)
            .collect()
    }

    pub fn pid_of(&self, component: &str) -> u32 {
        self.up().iter().find(|one| one.id == component).unwrap().pid
    }

    pub fn submit(&'a self, words: &str, more: &[&str]) -> Job<'a> {
        let id = Running::start(&mut self.command(&format!("submit {words}"), more)).end().output();
        Job { cluster: self, id: id.trim().into() }
    }

    pub fn job(&'a self, id: impl ToString) -> Job<'a> {
        Job { cluster: self, id: id.to_string().trim().into() }
    }

    /// Runs four ranks, and kills a rank and an executor while they are certain to be alive: the
    /// last rank is held back meanwhile. Then kills more as they compute. Returns the output.
    pub fn run_with_kills(&'a self, program: &[&str]) -> String {
        let hold = r#"while [ "$CMDE_RANK" = 3 ] && [ ! -e go ]; do sleep 0.02; done; exec "$@""#;
        let job = self
            .submit("-n 4 --checkpoint-every 100ms sh -c", &[&[hold, "hold"], program].concat());
        job.await_images(1, 1);
        assert!(job.kill_rank(1).image.is_some());
        job.await_images(0, 1);
        job.kill_executor_of(0);
        self.scratch.go();
        for victim in 0..4 {
            let before = job.rank(victim).checkpoints;
            let ready = |job: &JobStatus| {
                job.ranks[victim].finished
                    || (job.ranks[victim].checkpoints > before && job.ranks[victim].pid.is_some())
            };
            let status = job.until("another image", ready);
            let rank = &status.ranks[victim];
            let executor = rank
                .executor
                .as_ref()
                .filter(|_| victim % 2 == 0)
                .map(|executor| self.pid_of(executor));
            if let Some(pid) = executor.or(rank.pid) {
                // It may have ended by now.
                let _ = nix::sys::signal::kill(
                    nix::unistd::Pid::from_raw(pid as i32),
                    nix::sys::signal::SIGKILL,
                );
            }
            executor.inspect(|_| drop(self.add("executor")));
        }
        let output = job.output();
        std::fs::remove_file(self.scratch.path("go")).unwrap();
        output
    }
}

impl Drop for Cluster<'_> {
    fn drop(&mut self) {
        if !self.is_local {
            return;
        }
        let stopped = self.run("local stop --grace 0s cluster");
        assert!(std::thread::panicking() || stopped.status == Some(0), "{stopped:?}");
    }
}

impl Job<'_> {
    pub fn status(&self) -> JobStatus {
        self.cluster.status(&self.id).jobs.remove(0)
    }

    pub fn rank(&self, rank: usize) -> RankStatus {
        self.status().ranks.remove(rank)
    }

    /// Fails at once if the job ends without it.
    pub fn until(&self, what: &str, is_so: impl Fn(&JobStatus) -> bool) -> JobStatus {
        let began = Instant::now();
        wait_for(what, || {
            let job = self.status();
            let found = !job.ranks.is_empty() && is_so(&job);
            assert!(
                found || job.exit_code.is_none(),
                "it ended before {what}: {job:#?}\n{:?}",
                self.logs()
            );
            assert!(found || began.elapsed() < PATIENCE, "gave up waiting until {what}: {job:#?}");
            found.then_some(job)
        })
    }

    pub fn await_running(&self) -> JobStatus {
        self.until("every rank runs", |job| job.ranks.iter().all(|rank| rank.pid.is_some()))
    }

    /// Waits until the rank has taken so many more images.
    pub fn await_images(&self, rank: usize, more: u64) {
        let before = self.until("it has ranks", |_| true).ranks[rank].checkpoints;
        self.until("images are taken", |job| job.ranks[rank].checkpoints >= before + more);
    }

    /// Waits until each rank of two has the other as `direct`, or else as `relayed`.
    pub fn await_route(&self, is_direct: bool) {
        let is_so = |rank: &RankStatus| {
            let (taken, other) = if is_direct {
                (&rank.direct, &rank.relayed)
            } else {
                (&rank.relayed, &rank.direct)
            };
            *taken == [1 - rank.rank] && other.is_empty()
        };
        let what = if is_direct { "the ranks have a direct path" } else { "the ranks are relayed" };
        self.until(what, |job| job.ranks.iter().all(is_so));
    }

    pub fn await_output(&self, text: &str) {
        self.until(&format!("it prints {text:?}"), |_| self.logs().stdout.contains(text));
    }

    /// For a program that prints its steps.
    pub fn await_more_output(&self) {
        self.await_output(&format!("step {}\n", self.logs().stdout.lines().count() + 1));
    }

    /// Waits until the rank has a process again, and returns the event that tells of it.
    pub fn await_recovery(&self, before: &RankStatus) -> Event {
        let is_back = |job: &JobStatus| {
            assert_eq!(job.attempt, 1, "{:#?}", job.events);
            let now = &job.ranks[before.rank as usize];
            now.incarnation > before.incarnation && now.pid.is_some()
        };
        let events = self.until("the rank is back", is_back).events;
        events
            .into_iter()
            .rfind(|event| {
                (event.kind, event.rank) == (EventKind::RankRecovered, Some(before.rank))
            })
            .unwrap()
    }

    pub fn kill_rank(&self, rank: usize) -> Event {
        let before = self.await_running().ranks.remove(rank);
        kill(before.pid.unwrap());
        self.await_recovery(&before)
    }

    /// Another executor joins in its place.
    pub fn kill_executor_of(&self, rank: usize) -> Event {
        let before = self.await_running().ranks.remove(rank);
        kill(self.cluster.pid_of(before.executor.as_ref().unwrap()));
        self.cluster.add("executor");
        self.await_recovery(&before)
    }

    pub fn history(&self) -> Vec<HistoryEntry> {
        let text = self.cluster.run(&format!("history --json {}", self.id)).output();
        serde_json::from_value(
            serde_json::from_str::<serde_json::Value>(&text).unwrap()["jobs"].take(),
        )
        .unwrap()
    }

    pub fn logs(&self) -> Ended {
        self.cluster.run(&format!("logs {}", self.id))
    }

    pub fn wait(&self) -> Ended {
        self.cluster.run(&format!("wait {}", self.id))
    }

    /// The output of a job that must complete without ever starting over.
    #[track_caller]
    pub fn output(&self) -> String {
        let (ended, job) = (self.wait(), self.status());
        assert_eq!((ended.status, job.attempt), (Some(0), 1), "{job:#?}\n{:?}", self.logs().stderr);
        self.logs().output()
    }
}
