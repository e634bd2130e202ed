//! A cluster for one command. Each component holds a pipe from this process and ends when it
//! closes, so even SIGKILL leaves nothing behind.

use std::convert::Infallible;
use std::os::unix::process::ExitStatusExt;
use std::time::Duration;

use anyhow::{Context, Result};
use cmde_protocol::Role;
use tempfile::TempDir;
use tokio::signal::unix::{SignalKind, signal};

use super::{Cluster, Part, Started, Transport};
use crate::client::Client;

const STOP_PATIENCE: Duration = Duration::from_secs(10);

pub struct PrivateCluster {
    cluster: Cluster,
    started: Vec<Started>,
    _directory: TempDir,
}

impl PrivateCluster {
    /// Starts two of each server, and an executor for each entry of `slots`.
    pub async fn start(slots: impl IntoIterator<Item = u32>) -> Result<(Self, Client)> {
        let directory = tempfile::Builder::new()
            .prefix("cmde-run-")
            .permissions(std::os::unix::fs::PermissionsExt::from_mode(0o700))
            .tempdir();
        let directory = directory.context(
            "cannot make a directory for the cluster: set TMPDIR to one that is writable",
        )?;
        let cluster = Cluster {
            directory: std::path::absolute(directory.path())?,
            transport: Transport::Unix,
            is_private: true,
        };
        let servers = [Role::ChannelMemory, Role::CheckpointServer]
            .into_iter()
            .flat_map(|role| [(role, 1, 0), (role, 2, 0)]);
        let executors = (1..).zip(slots).map(|(number, slots)| (Role::Executor, number, slots));
        let parts = [(Role::Dispatcher, 1, 0)].into_iter().chain(servers).chain(executors);
        let started = parts
            .map(|(role, number, slots)| cluster.spawn(Part { role, number, slots }))
            .collect::<Result<_>>()?;
        let mut private = Self { cluster, started, _directory: directory };
        let (client, _) = private.cluster.await_joined(&mut private.started).await?;
        Ok((private, client))
    }

    /// Replaces each component that is killed. One that fails by itself would only fail again.
    pub async fn keep_whole(&mut self) -> Result<Infallible> {
        let mut exits = signal(SignalKind::child())?;
        loop {
            for started in &mut self.started {
                match started.child.try_wait()? {
                    None => {}
                    Some(status)
                        if status.success() || status.signal() == Some(nix::libc::SIGKILL) =>
                    {
                        *started = self.cluster.spawn(started.part)?
                    }
                    Some(_) => return Err(self.cluster.failure_of(started.part)),
                }
            }
            exits.recv().await;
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
    }
}
