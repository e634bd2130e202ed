//! A local cluster, which outlives the command that starts it.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, bail};
use cmde_client::Client;
use cmde_client::outcome::usage;
use cmde_protocol::Role;
use cmde_protocol::status::{ComponentState, ComponentStatus};
use nix::sys::signal::{Signal, kill};
use tokio::time::Instant;

use super::configuration::Configuration;
use super::{Cluster, Part, Started, lock};
use crate::offer::Offer;

/// How long a component has to end after each signal, or to find a new dispatcher.
const PATIENCE: Duration = Duration::from_secs(10);
const POLL: Duration = Duration::from_millis(5);

/// Keeps other commands out of the directory until the result is dropped.
pub fn take_turn(directory: &Path) -> Result<std::fs::File> {
    let turn = lock::open(&directory.join("local.lock"))?;
    turn.lock()?;
    Ok(turn)
}

/// Starts the parts that do not run, and waits until the dispatcher knows of all.
pub async fn start_missing(cluster: &Cluster, parts: &[Part]) -> Result<()> {
    // A killed component keeps its lock until its last thread has gone, and would be taken to run.
    let is_dying = |part: &Part| {
        lock::holder(&cluster.directory_of(part)).is_some_and(|pid| !is_alive(pid.as_raw() as u32))
    };
    let deadline = Instant::now() + PATIENCE;
    while parts.iter().any(is_dying) && Instant::now() < deadline {
        tokio::time::sleep(POLL).await;
    }
    let missing: Vec<Part> = parts.iter().filter(|part| !cluster.runs(part)).cloned().collect();
    let (mut client, _) = launch(cluster, &missing).await?;
    // A new dispatcher has to hear from the components that ran on, and give up on the others.
    let deadline = Instant::now() + PATIENCE;
    let holders: Vec<_> =
        parts.iter().filter_map(|part| lock::holder(&cluster.directory_of(part))).collect();
    while Instant::now() < deadline {
        let components = client.components().await?;
        let is_up = |pid: &nix::unistd::Pid| {
            components
                .iter()
                .any(|one| one.state != ComponentState::Lost && one.pid as i32 == pid.as_raw())
        };
        let host = cmde_transport::Member::host_name();
        let mut here =
            components.iter().filter(|one| one.state == ComponentState::Up && one.host == host);
        if holders.iter().all(is_up) && here.all(|one| is_alive(one.pid)) {
            break;
        }
        tokio::time::sleep(POLL).await;
    }
    Ok(())
}

/// A process that has ended but is not yet reaped has no executable.
fn is_alive(pid: u32) -> bool {
    !std::fs::read_link(format!("/proc/{pid}/exe"))
        .is_err_and(|error| error.kind() == std::io::ErrorKind::NotFound)
}

/// Starts the parts, or none of them.
async fn launch(cluster: &Cluster, parts: &[Part]) -> Result<(Client, Vec<ComponentStatus>)> {
    let mut started: Vec<Started> = Vec::new();
    let launched = async {
        for part in parts {
            started.push(cluster.spawn(part)?);
        }
        cluster.await_joined(&mut started).await
    };
    let outcome = launched.await;
    if outcome.is_err() {
        for Started { child, .. } in &mut started {
            let _ = child.kill().await;
        }
    }
    outcome
}

/// Returns the new component's id.
pub async fn add(directory: &Path, role: Role, slots: Option<u32>, offer: Offer) -> Result<String> {
    Configuration::existing(directory)?;
    let _turn = take_turn(directory)?;
    let mut configuration = Configuration::existing(directory)?;
    if !lock::is_held(directory) {
        return Err(usage(format!(
            "the cluster's dispatcher is not running: use `cmde local start {}`",
            directory.display()
        )));
    }
    let part = configuration.add(role, slots.unwrap_or(configuration.slots), offer);
    configuration.store(directory)?;
    let (_, joined) = launch(&configuration.cluster(directory)?, &[part]).await?;
    Ok(Vec::from_iter(joined.into_iter().map(|component| component.id)).join(" "))
}

/// The dispatcher goes first, so that it does not take the others' ends for faults. SIGINT ends a
/// component at once, where SIGTERM would have it look for someone to hand over to.
pub async fn stop(directory: &Path) -> Result<()> {
    let cluster = Configuration::existing(directory)?.cluster(directory)?;
    let _turn = take_turn(directory)?;
    let parts = Configuration::existing(directory)?.parts;
    let (dispatcher, others): (Vec<&Part>, Vec<&Part>) =
        parts.iter().partition(|part| part.role == Role::Dispatcher);
    for group in [dispatcher, others] {
        let directories: Vec<PathBuf> =
            group.into_iter().map(|part| cluster.directory_of(part)).collect();
        let any_runs = || directories.iter().any(|directory| lock::is_held(directory));
        for signal in [Signal::SIGINT, Signal::SIGKILL] {
            for pid in directories.iter().filter_map(|directory| lock::holder(directory)) {
                // The process may have ended meanwhile. A stopped process needs SIGCONT in order to end.
                let _ = kill(pid, signal).and_then(|()| kill(pid, Signal::SIGCONT));
            }
            let deadline = Instant::now() + PATIENCE;
            while any_runs() && Instant::now() < deadline {
                tokio::time::sleep(POLL).await;
            }
        }
        if any_runs() {
            bail!("some components of {} will not end", cluster.directory.display());
        }
    }
    Ok(())
}
