//! The executors of a private cluster, on the nodes of an allocation.

use std::convert::Infallible;
use std::io::Write;
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use cmde_client::outcome::say;
use cmde_client::{Client, token};
use cmde_protocol::Role;
use cmde_protocol::access::Invitation;
use cmde_protocol::job::JobSpec;
use cmde_protocol::status::ComponentState;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tempfile::NamedTempFile;
use tokio::process::{Child, Command};
use tokio::time::{Instant, sleep};

use super::Scheduler;
use super::nodes::Allocation;
use crate::cluster::last_line;

const POLL: Duration = Duration::from_millis(50);
const START_PATIENCE: Duration = Duration::from_secs(300);
const STOP_PATIENCE: Duration = Duration::from_secs(10);
/// An executor that is idle for this long takes `cmde run` for killed, and ends.
const ORPHAN_TIME: &str = "5m";
/// An executor that ends after this long was lost. One that ends sooner may be unable to start.
const SETTLED: Duration = Duration::from_secs(60);
const QUICK_ENDS_PER_NODE: usize = 3;

struct Launched {
    node: usize,
    slots: u32,
    child: Child,
    at: Instant,
}

pub struct Spread {
    allocation: Allocation,
    token: String,
    /// PBS passes no variables on, so the token goes in the job's directory, which all nodes see.
    token_file: Option<NamedTempFile>,
    is_kept: bool,
    log: NamedTempFile,
    launched: Vec<Launched>,
}

impl Spread {
    /// Returns when all executors have joined.
    pub async fn start(
        allocation: Allocation,
        spec: &JobSpec,
        client: &mut Client,
    ) -> Result<Self> {
        let invitation =
            Invitation { is_reusable: true, ..Invitation::new(Role::Executor, u64::MAX) };
        let (_, token) = client.invite(invitation).await?;
        let write = || {
            let mut file = tempfile::Builder::new()
                .prefix(".cmde-token-")
                .tempfile_in(std::env::current_dir()?)?;
            file.write_all(token.as_bytes()).and_then(|()| file.as_file().sync_all()).map(|()| file)
        };
        let token_file = (allocation.scheduler != Scheduler::Slurm).then(write).transpose();
        let token_file = token_file.context(
            "cannot write in this directory, from which the other nodes learn of the cluster",
        )?;
        let (shares, is_kept) = (allocation.shares(spec.ranks), spec.terms.is_kept);
        let log = NamedTempFile::new()?;
        let mut spread = Self { allocation, token, token_file, is_kept, log, launched: Vec::new() };
        for (node, ranks) in shares.into_iter().enumerate().filter(|(_, ranks)| *ranks > 0) {
            spread.launch(node, ranks * spec.resources.cores_per_rank)?;
        }
        let began = Instant::now();
        while Self::executors(client).await?.len() < spread.launched.len() {
            if spread.take_ended()?.is_some() || began.elapsed() > START_PATIENCE {
                bail!(
                    "not all of the allocation's nodes have joined ({}): --executors 1 keeps to this one",
                    last_line(spread.log.path())
                );
            }
            sleep(POLL).await;
        }
        Ok(spread)
    }

    async fn executors(client: &mut Client) -> Result<Vec<String>> {
        let mut up = client.components().await?;
        up.retain(|one| one.role == Role::Executor && one.state == ComponentState::Up);
        Ok(up.into_iter().map(|one| one.id).collect())
    }

    fn launch(&mut self, node: usize, slots: u32) -> Result<()> {
        let place = &self.allocation.nodes[node];
        let mut command = Command::new(if self.token_file.is_some() { "pbsdsh" } else { "srun" });
        match self.token_file {
            Some(_) => command.args(["-n", &place.line.to_string(), "--"]),
            None => command
                .args(["--nodes=1", "--ntasks=1", "--ntasks-per-node=1"])
                .args(["--overlap", "--mpi=none", "--export=ALL"])
                .arg(format!("--nodelist={}", place.name))
                .arg(format!("--cpus-per-task={}", place.cores))
                .env(token::VARIABLE, &self.token),
        };
        command.arg(std::env::current_exe()?).args([
            "executor",
            "--temporary",
            "--unconfined",
            "--take-calls",
        ]);
        command.args(["--leave-when-idle", ORPHAN_TIME, "--slots", &slots.to_string()]);
        command.args(self.token_file.iter().flat_map(|file| ["--join-file".as_ref(), file.path()]));
        let log = std::fs::File::options().append(true).open(&self.log)?;
        command.args(self.is_kept.then_some("--kept")).stdin(Stdio::null());
        // Only `srun` passes the end of standard input on.
        if self.token_file.is_none() {
            command.arg("--private").stdin(Stdio::piped());
        }
        let child = command.stdout(Stdio::null()).stderr(log).process_group(0).spawn();
        let child = child
            .with_context(|| format!("cannot run {}", command.as_std().get_program().display()))?;
        self.launched.push(Launched { node, slots, child, at: Instant::now() });
        Ok(())
    }

    fn take_ended(&mut self) -> Result<Option<Launched>> {
        for place in 0..self.launched.len() {
            if self.launched[place].child.try_wait()?.is_some() {
                return Ok(Some(self.launched.swap_remove(place)));
            }
        }
        Ok(None)
    }

    /// Replaces each executor that ends: on its node, or on the next if that does not last.
    pub async fn keep_whole(&mut self) -> Result<Infallible> {
        let mut quick_ends = vec![0; self.allocation.nodes.len()];
        loop {
            sleep(POLL).await;
            let Some(Launched { node, slots, at, .. }) = self.take_ended()? else { continue };
            quick_ends[node] = if at.elapsed() < SETTLED { quick_ends[node] + 1 } else { 0 };
            let mut others = (node..quick_ends.len()).chain(0..node);
            let Some(next) = others.find(|&other| quick_ends[other] < QUICK_ENDS_PER_NODE) else {
                bail!("no node of the allocation keeps an executor: {}", last_line(self.log.path()))
            };
            if next != node {
                let [lost, heir] = [node, next].map(|node| &self.allocation.nodes[node].name);
                say(format_args!("{lost} is given up, and {heir} takes its ranks too"));
            }
            self.launch(next, slots)?;
        }
    }

    /// Lets each executor end by itself, so that it leaves nothing on its node.
    pub async fn stop(mut self, client: &mut Client) {
        let leave = async {
            for id in Self::executors(client).await? {
                client.drain(id.parse().map_err(anyhow::Error::msg)?, 0).await?;
            }
            for Launched { child, .. } in &mut self.launched {
                child.wait().await?;
            }
            anyhow::Ok(())
        };
        let _ = tokio::time::timeout(STOP_PATIENCE, leave).await;
    }
}

impl Drop for Spread {
    /// Sends SIGTERM, which `srun` and `pbsdsh` pass on. They could not pass on SIGKILL.
    fn drop(&mut self) {
        for id in self.launched.iter().filter_map(|launched| launched.child.id()) {
            let _ = kill(Pid::from_raw(id as i32), Signal::SIGTERM);
        }
    }
}
