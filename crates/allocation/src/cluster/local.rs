//! A local cluster, which outlives the command that starts it.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use cmde_client::Client;
use cmde_client::outcome::{say, usage};
use cmde_protocol::Role;
use cmde_protocol::status::{ComponentState, ComponentStatus};
use rustix::process::Signal;
use tokio::time::{Instant, timeout};

use super::configuration::Configuration;
use super::lock::{self, Holder};
use super::{Cluster, Part, Started};
use crate::offer::Offer;

/// How long a component has to end after each signal, or to find a new dispatcher.
const PATIENCE: Duration = Duration::from_secs(10);
/// For a process that is starting or ending, and for the answer of a dispatcher that may be frozen.
const SHORT_PATIENCE: Duration = Duration::from_secs(3);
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
            components.iter().any(|one| !one.state.is_gone() && one.pid as i32 == pid.as_raw())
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

/// The parts that run, each by its directory.
async fn identify(cluster: &Cluster, parts: &[Part]) -> Result<Vec<(PathBuf, Holder)>> {
    let (mut holders, deadline) = (Vec::new(), Instant::now() + SHORT_PATIENCE);
    for part in parts {
        let directory = cluster.directory_of(part);
        while lock::is_held(&directory) {
            if let Some(holder) = Holder::of(&directory) {
                holders.push((directory, holder));
                break;
            } else if Instant::now() > deadline {
                return Err(usage(format!(
                    "the {} of {} runs on another host or in another container, so nothing is stopped: give the command there",
                    part.role,
                    cluster.directory.display()
                )));
            }
            tokio::time::sleep(POLL).await;
        }
    }
    Ok(holders)
}

/// Saves the running jobs, which stay as they are while the result lives.
async fn halt(cluster: &Cluster, holders: &[(PathBuf, Holder)], grace: Duration) -> Result<Client> {
    let ask = async {
        let mut client = Client::connect(&cluster.directory).await?;
        client.components().await.map(|components| (client, components))
    };
    let silence = "the dispatcher does not answer";
    let (mut client, mut components) =
        timeout(SHORT_PATIENCE, ask).await.ok().context(silence)??;
    let host = cmde_transport::Member::host_name();
    components.retain(|one| {
        one.host == host
            && !one.state.is_gone()
            && holders.iter().any(|(_, holder)| holder.pid == one.pid)
    });
    let leaving = components.iter().filter_map(|one| one.id.parse().ok()).collect();
    let unsaved = timeout(grace + SHORT_PATIENCE, client.halt(leaving, grace))
        .await
        .ok()
        .context(silence)??;
    for (job, cause) in unsaved.iter().filter(|_| !grace.is_zero()) {
        say(format_args!(
            "job {job} has not been saved, since {cause}: it will go on from its last savepoint, or its start"
        ));
    }
    Ok(client)
}

/// The dispatcher goes first, so that it does not take the others' ends for faults. SIGINT ends those
/// at once, where SIGTERM would have them look for someone to hand over to.
pub async fn stop(directory: &Path, grace: Duration) -> Result<()> {
    let cluster = Configuration::existing(directory)?.cluster(directory)?;
    let _turn = take_turn(directory)?;
    let holders = identify(&cluster, &Configuration::existing(directory)?.parts).await?;
    let (dispatcher, others): (Vec<_>, Vec<_>) =
        holders.iter().partition(|(directory, _)| *directory == cluster.directory);
    let halted = match dispatcher.is_empty() {
        true => None,
        false => Some(halt(&cluster, &holders, grace).await),
    };
    if let Some(Err(error)) = &halted {
        say(format_args!(
            "no job has been saved, since {error:#}: each will go on from its last savepoint, or its start"
        ));
    }
    for (group, first) in [(dispatcher, Signal::TERM), (others, Signal::INT)] {
        let any_runs = || group.iter().any(|(directory, _)| lock::is_held(directory));
        for signal in [first, Signal::KILL] {
            group.iter().for_each(|(_, holder)| holder.end(signal));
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
