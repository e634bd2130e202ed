//! A cluster for one command. Each component holds a pipe from this process and ends when it
//! closes, so even SIGKILL leaves nothing behind.

use std::convert::Infallible;
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Result;
use cmde_client::Client;
use cmde_client::outcome::{Outcome, say, usage};
use cmde_protocol::JobId;
use cmde_protocol::Role;
use cmde_protocol::job::JobSpec;
use nix::sys::signal::{Signal, kill};
use nix::sys::wait::waitpid;
use nix::unistd::Pid;
use tempfile::TempDir;
use tokio::signal::unix::{SignalKind, signal};

use super::{Cluster, Life, Part, Settings, Started};
use crate::offer::Offer;
use crate::offer::host_cores;
use crate::offer::host_memory_bytes;

const STOP_PATIENCE: Duration = Duration::from_secs(10);

pub struct PrivateCluster {
    cluster: Cluster,
    started: Vec<Started>,
    adopts_orphans: bool,
    _directory: Option<TempDir>,
}

impl PrivateCluster {
    /// Starts the servers, and an executor for each of `slots`. Other hosts may join at `ip`.
    /// Its state is in a temporary directory, unless it is `kept` in one.
    pub async fn start(
        channel_memories: u32,
        checkpoint_servers: u32,
        slots: impl IntoIterator<Item = u32>,
        ip: Option<IpAddr>,
        kept: Option<PathBuf>,
    ) -> Result<(Self, Client)> {
        // A process that the shell left to this one at its `exec` is the user's. Its orphans could not
        // be told from the ranks', so then none are adopted.
        let adopts_orphans = children().is_empty() && ip.is_none();
        nix::sys::prctl::set_child_subreaper(adopts_orphans)?;
        let (directory, life, temporary) = match kept {
            Some(directory) => (directory, Life::Kept, None),
            None => {
                let temporary = super::lock::temporary_directory("cmde-run-")?;
                (std::path::absolute(&temporary)?, Life::Private, Some(temporary))
            }
        };
        let slots = Vec::from_iter(slots);
        let cluster = Cluster {
            directory,
            settings: Settings {
                allows_chaos: true,
                page: cmde_web::Place::Off,
                ..Settings::new(
                    ip.map(|ip| (ip, 0).into()),
                    slots.iter().copied().map(u64::from).sum(),
                )
            },
            life,
        };
        let servers =
            [(Role::ChannelMemory, channel_memories), (Role::CheckpointServer, checkpoint_servers)]
                .into_iter()
                .flat_map(|(role, count)| (1..=count).map(move |number| (role, number, 0)));
        let executors = (1..).zip(slots).map(|(number, slots)| (Role::Executor, number, slots));
        let parts = [(Role::Dispatcher, 1, 0)].into_iter().chain(servers).chain(executors);
        let started = parts
            .map(|(role, number, slots)| {
                let has_gpus = (role, number) == (Role::Executor, 1);
                let offer =
                    if has_gpus { Offer::default().with_host_gpus() } else { Offer::default() };
                cluster.spawn(&Part { role, number, slots, offer })
            })
            .collect::<Result<_>>()?;
        let mut private = Self { cluster, started, adopts_orphans, _directory: temporary };
        let (client, _) = private.cluster.await_joined(&mut private.started).await?;
        Ok((private, client))
    }

    /// Starts a cluster for this job, does `work` on it, and ends it. The job's partition is ignored.
    pub async fn serve(
        mut spec: JobSpec,
        slots: impl IntoIterator<Item = u32>,
        ip: Option<IpAddr>,
        kept: Option<PathBuf>,
        work: impl AsyncFnOnce(&mut Client, JobSpec) -> Outcome,
    ) -> Outcome {
        if !std::mem::take(&mut spec.resources.labels).is_empty() {
            say("no cluster is named, so the job runs here whatever its partition");
        }
        if ip.is_none() && spec.resources.memory_bytes > Some(host_memory_bytes()) {
            return Err(usage(format!(
                "this machine has {} MiB of memory: lower --mem, or name a cluster",
                host_memory_bytes() >> 20
            )));
        }
        let slots = Vec::from_iter(slots);
        if let Some(need) = &spec.resources.devices {
            let devices = Offer::default().with_host_gpus().devices();
            if slots.len() != 1 {
                return Err(usage(format!(
                    "only a private cluster of one executor can give out {need}: use --executors 1, or name a cluster"
                )));
            } else if need.sets_among(&Vec::from_iter(&devices)) < need.sets_for(spec.ntasks()) {
                return Err(usage(format!(
                    "the job needs {need}, {} times, and this machine offers {} GPUs: ask for less, or name a cluster whose executors have --gres",
                    need.sets_for(spec.ntasks()),
                    devices.len()
                )));
            }
        }
        spec.oversubscribes = true;
        if ip.is_none() && spec.script().is_none() {
            spec.universe_size.get_or_insert(host_cores() / spec.resources.cores_per_rank.max(1));
        }
        // One checkpoint server: a second would share its disk, and a killed server keeps its files.
        let (mut private, mut client) =
            Self::start(spec.channel_copies.max(2), 1, slots, ip, kept).await?;
        let outcome = tokio::select! {
            outcome = work(&mut client, spec.clone()) => outcome,
            Err(error) = private.keep_whole() => Err(error),
        };
        private.stop().await;
        if !spec.terms.is_kept {
            remove_remains(&spec);
        }
        outcome
    }

    /// Replaces each component that is killed.
    pub async fn keep_whole(&mut self) -> Result<Infallible> {
        let mut exits = signal(SignalKind::child())?;
        loop {
            self.cluster.replace_killed(&mut self.started)?;
            self.end_orphans();
            exits.recv().await;
        }
    }

    /// Ends what a killed executor's ranks had started. As the subreaper, this process inherits it,
    /// a generation at a time.
    fn end_orphans(&self) {
        loop {
            let is_orphan = |pid: &u32| {
                self.adopts_orphans
                    && self.started.iter().all(|started| started.child.id() != Some(*pid))
            };
            let orphans: Vec<u32> = children().into_iter().filter(is_orphan).collect();
            let mut has_reaped = false;
            for orphan in orphans.into_iter().map(|pid| Pid::from_raw(pid as i32)) {
                has_reaped |=
                    kill(orphan, Signal::SIGKILL).and_then(|()| waitpid(orphan, None)).is_ok();
            }
            if !has_reaped {
                return;
            }
        }
    }

    pub async fn stop(mut self) {
        self.started.iter_mut().for_each(|started| drop(started.child.stdin.take()));
        let deadline = tokio::time::Instant::now() + STOP_PATIENCE;
        for Started { child, .. } in &mut self.started {
            if tokio::time::timeout_at(deadline, child.wait()).await.is_err() {
                let _ = child.kill().await;
            }
        }
        self.end_orphans();
    }
}

/// The slots of so many executors, or fewer, over which these ranks are spread evenly.
pub fn shares(ranks: u32, cores: u32, executors: u32) -> impl Iterator<Item = u32> {
    let executors = executors.min(ranks);
    (0..executors)
        .map(move |executor| cores * (ranks / executors + u32::from(executor < ranks % executors)))
}

/// Removes the journal and the `TMPDIR` of a private cluster's job, whose executors may have stopped before
/// they were told. Those with relative paths go with the cluster's directory.
pub fn remove_remains(spec: &JobSpec) {
    let temporary = spec.temporary_directories(JobId::new(1));
    temporary.iter().filter(|path| path.is_absolute()).for_each(|path| remove_temporary(path));
    spec.journal
        .iter()
        .map(Path::new)
        .filter(|path| path.is_absolute())
        .for_each(cmde_file_undo::discard);
}

/// Removes the `TMPDIR` of job 1, and those of its tasks, whose names go on after its id.
fn remove_temporary(of_the_job: &Path) {
    let name = of_the_job.file_name().unwrap_or_default().to_string_lossy();
    let start = name.trim_end_matches("-tmp");
    let beside = of_the_job
        .parent()
        .and_then(|parent| parent.read_dir().ok())
        .into_iter()
        .flatten()
        .flatten();
    for entry in beside.filter(|entry| entry.file_name().to_string_lossy().starts_with(start)) {
        let _ = std::fs::remove_dir_all(entry.path());
    }
}

fn children() -> Vec<u32> {
    let list = std::fs::read_to_string("/proc/thread-self/children").unwrap_or_default();
    list.split_whitespace().filter_map(|pid| pid.parse().ok()).collect()
}
