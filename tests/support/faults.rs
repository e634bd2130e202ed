//! Every kind of fault, done to a local cluster's real processes and then made good.

use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::time::Duration;

use cmde_protocol::Role;
use cmde_protocol::status::ComponentState;
use nix::sys::signal::{self, Signal};
use nix::unistd::Pid;
use rand::Rng;
use rand::seq::IteratorRandom;
use rustix::net::{Shutdown, shutdown};
use rustix::process::{
    PidfdFlags, PidfdGetfdFlags, Resource, Rlimit, pidfd_getfd, pidfd_open, prlimit,
};

use super::{Cluster, Job, Scratch, wait_until};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fault {
    KillRank,
    Kill(Role),
    /// Until the dispatcher has given it up.
    Freeze(Role),
    Terminate(Role),
    Drain(Role),
    FullDisk(Role),
    Suspend,
    /// One direct path of a rank, in one way or both.
    BreakPath,
    // These may take all ranks back to a savepoint.
    DamageImages,
    KillAll(Option<Role>),
}

/// How long a disk stays full, and a dispatcher frozen.
const OUTAGE: Duration = Duration::from_millis(700);

/// It may have ended by itself.
fn signal(pid: u32, signal: Signal) {
    let _ = signal::kill(Pid::from_raw(pid as i32), signal);
}

/// Copies of the sockets that a rank has been lent.
fn direct_paths(pid: u32) -> Vec<OwnedFd> {
    let pid = rustix::process::Pid::from_raw(pid as i32);
    let Some(process) = pid.and_then(|pid| pidfd_open(pid, PidfdFlags::empty()).ok()) else {
        return Vec::new();
    };
    (896..960)
        .filter_map(|number| pidfd_getfd(&process, number, PidfdGetfdFlags::empty()).ok())
        .collect()
}

/// With a limit, every write to a file fails as on a full disk.
pub fn limit_files(pid: u32, bytes: Option<u64>) {
    let pid = rustix::process::Pid::from_raw(pid as i32);
    prlimit(pid, Resource::Fsize, Rlimit { current: bytes, maximum: None }).unwrap();
}

/// The `chunks` or the `images` in one checkpoint server's directory.
pub fn files(scratch: &Scratch, server: u32, kind: &str) -> Vec<PathBuf> {
    let directory = scratch.path(&format!("cluster/checkpoint-server-{server}/{kind}"));
    std::fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path()).collect()
}

pub fn store_pid(scratch: &Scratch, server: u32) -> u32 {
    let lock = scratch.path(&format!("cluster/checkpoint-server-{server}/lock"));
    std::fs::read_to_string(lock).unwrap().trim().parse().unwrap()
}

impl Cluster<'_> {
    /// The chunks or the images of every checkpoint server.
    pub fn stored(&self, kind: &str) -> Vec<PathBuf> {
        let parts = std::fs::read_dir(self.scratch.path("cluster")).unwrap();
        let directories =
            parts.filter_map(|part| std::fs::read_dir(part.unwrap().path().join(kind)).ok());
        directories.flatten().map(|entry| entry.unwrap().path()).collect()
    }

    /// Waits until these components have ended, and starts others in their places.
    pub fn replace(&self, pids: &[u32]) {
        wait_until("they have ended", || {
            self.scratch.processes().iter().all(|pid| !pids.contains(pid))
        });
        self.run("local start cluster").output();
    }
}

impl Fault {
    pub fn all() -> Vec<Fault> {
        use Role::{ChannelMemory, CheckpointServer, Dispatcher, Executor};
        let mut all = vec![Fault::KillRank, Fault::Suspend, Fault::BreakPath, Fault::DamageImages];
        all.extend([None, Some(ChannelMemory), Some(CheckpointServer)].map(Fault::KillAll));
        for role in [Dispatcher, ChannelMemory, CheckpointServer, Executor] {
            all.extend([Fault::Kill(role), Fault::Freeze(role), Fault::Terminate(role)]);
            all.extend((role != Dispatcher).then_some(Fault::Drain(role)));
            all.extend((role != Executor).then_some(Fault::FullDisk(role)));
        }
        all
    }

    pub fn may_cost_an_attempt(self) -> bool {
        matches!(self, Fault::DamageImages | Fault::KillAll(None | Some(Role::ChannelMemory)))
    }

    /// Returns when the cluster is whole again, and says whether there was a victim. The job may
    /// still be recovering.
    pub fn inject(self, job: &Job, random: &mut impl Rng) -> bool {
        let (cluster, status) = (job.cluster, job.status());
        let up = cluster.up();
        let mut choose = |role| {
            let is_used =
                |id: &String| status.ranks.iter().any(|rank| rank.executor.as_ref() == Some(id));
            up.iter()
                .filter(|one| one.role == role && (role != Role::Executor || is_used(&one.id)))
                .choose(random)
        };
        match self {
            _ if status.exit_code.is_some() => return false,
            Fault::KillRank | Fault::DamageImages => {
                let Some(pid) = status.ranks.iter().filter_map(|rank| rank.pid).choose(random)
                else {
                    return false;
                };
                let share =
                    if self == Fault::DamageImages { random.random_range(0.0..0.7) } else { 0.0 };
                for chunk in
                    cluster.stored("chunks").into_iter().filter(|_| random.random_bool(share))
                {
                    // It may have been freed meanwhile, and must not be made anew.
                    let _ = std::fs::OpenOptions::new()
                        .write(true)
                        .open(chunk)
                        .and_then(|file| file.set_len(100));
                }
                signal(pid, Signal::SIGKILL);
            }
            Fault::Kill(role) | Fault::Terminate(role) | Fault::Drain(role) => {
                let Some(victim) = choose(role) else { return false };
                match self {
                    Fault::Kill(_) => signal(victim.pid, Signal::SIGKILL),
                    Fault::Terminate(_) => signal(victim.pid, Signal::SIGTERM),
                    _ => drop(cluster.run(&format!("drain {}", victim.id)).output()),
                }
                cluster.replace(&[victim.pid]);
            }
            Fault::KillAll(role) => {
                let victims = up.iter().filter(|one| role.is_none_or(|role| one.role == role));
                let pids: Vec<u32> = victims.map(|one| one.pid).collect();
                for each in [Signal::SIGSTOP, Signal::SIGKILL] {
                    pids.iter().for_each(|&pid| signal(pid, each));
                }
                cluster.replace(&pids);
            }
            Fault::Freeze(role) => {
                let Some(victim) = choose(role) else { return false };
                let is = |state| {
                    cluster
                        .status("")
                        .components
                        .iter()
                        .any(|one| one.id == victim.id && one.state == state)
                };
                signal(victim.pid, Signal::SIGSTOP);
                match role {
                    Role::Dispatcher => std::thread::sleep(OUTAGE),
                    _ => wait_until("it is given up", || is(ComponentState::Lost)),
                }
                signal(victim.pid, Signal::SIGCONT);
                wait_until("it is back", || is(ComponentState::Up));
            }
            Fault::FullDisk(role) => {
                let Some(victim) = choose(role) else { return false };
                limit_files(victim.pid, Some(0));
                std::thread::sleep(OUTAGE);
                limit_files(victim.pid, None);
            }
            Fault::BreakPath => {
                let ranks = status.ranks.iter().filter_map(|rank| rank.pid);
                let Some(path) = ranks.flat_map(direct_paths).choose(random) else { return false };
                let ways = [Shutdown::Read, Shutdown::Write, Shutdown::Both];
                // It may have ended by itself.
                let _ = shutdown(path, ways[random.random_range(0..ways.len())]);
            }
            Fault::Suspend => {
                let suspended = cluster.run(&format!("suspend {}", job.id));
                if suspended.status != Some(0) {
                    assert!(suspended.stderr.contains("has ended"), "{suspended:?}");
                    return false;
                }
                cluster.run(&format!("resume {}", job.id)).output();
            }
        }
        true
    }
}
