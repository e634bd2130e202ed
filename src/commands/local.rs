//! `cmde local start`, `add` and `stop`

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, bail};
use clap::{Args, Subcommand, ValueEnum, value_parser};
use cmde_protocol::Role;
use cmde_protocol::limits::RANKS;
use cmde_protocol::status::ComponentState;
use nix::sys::signal::{Signal, kill};
use tokio::time::Instant;

use super::components::Offer;
use crate::client::Client;
use crate::cluster::roster::Roster;
use crate::cluster::{Cluster, Part, Settings, Started, Transport, lock};
use crate::outcome::{Outcome, print, say, usage};
use crate::page::{Door, Place};

const MOST_OF_A_ROLE: i64 = 256;
/// For each of SIGINT and SIGKILL, and for a running component to find a new dispatcher.
const PATIENCE: Duration = Duration::from_secs(10);
const POLL: Duration = Duration::from_millis(5);

#[derive(Subcommand)]
pub enum Command {
    /// Start a cluster, or whatever is missing from the one in DIR
    Start(Start),
    /// Add one component, and print its id
    Add {
        #[arg(value_name = "DIR")]
        directory: PathBuf,
        role: Addable,
        /// For an executor [default: as at the cluster's start]
        #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=i64::from(RANKS)))]
        slots: Option<u32>,
        #[command(flatten)]
        offer: Offer,
    },
    /// End every process of the cluster, and keep its state
    Stop {
        #[arg(value_name = "DIR")]
        directory: PathBuf,
    },
}

#[derive(Args)]
pub struct Start {
    #[arg(value_name = "DIR")]
    directory: PathBuf,
    /// [default: 4, or with --listen 0]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(..=MOST_OF_A_ROLE))]
    executors: Option<u32>,
    /// Cores that each executor gives to ranks [default: 1]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=i64::from(RANKS)))]
    slots: Option<u32>,
    #[command(flatten)]
    offer: Offer,
    /// [default: 2]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(..=MOST_OF_A_ROLE))]
    channel_memories: Option<u32>,
    /// [default: 2]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(..=MOST_OF_A_ROLE))]
    checkpoint_servers: Option<u32>,
    /// [default: unix]
    #[arg(long, value_enum)]
    transport: Option<Transport>,
    /// A component that is silent for this long is replaced; read when the dispatcher starts [default: 5s, or with --listen 15s]
    #[arg(long, value_name = "DURATION", value_parser = super::components::timeout)]
    timeout: Option<u64>,
    /// Let other machines join, at this IP address and port
    #[arg(long, value_name = "ADDR")]
    listen: Option<SocketAddr>,
    /// What they call, if that is a name or a forwarded port
    #[arg(long, value_name = "HOST:PORT", requires = "listen", value_parser = super::components::host_and_port)]
    advertise: Option<String>,
    /// With --listen, take injected faults all the same
    #[arg(long, requires = "listen")]
    allow_chaos: bool,
    /// Where the live page and the metrics are served, or off [default: a port of 127.0.0.1]
    #[arg(long, value_name = "ADDR")]
    page: Option<Place>,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Addable {
    Executor,
    ChannelMemory,
    CheckpointServer,
}

/// Has commands on one directory take turns.
fn take_turn(directory: &Path) -> Result<std::fs::File> {
    let turn = lock::open(&directory.join("local.lock"))?;
    turn.lock()?;
    Ok(turn)
}

pub async fn run(command: Command) -> Outcome {
    match command {
        Command::Start(arguments) => start(arguments).await?,
        Command::Add { directory, role, slots, offer } => {
            let role = match role {
                Addable::Executor => Role::Executor,
                Addable::ChannelMemory => Role::ChannelMemory,
                Addable::CheckpointServer => Role::CheckpointServer,
            };
            add(&directory, role, slots, offer).await?;
        }
        Command::Stop { directory } => {
            let roster = Roster::existing(&directory)?;
            let _turn = take_turn(&directory)?;
            stop(&roster.cluster(&directory)?, &Roster::existing(&directory)?.parts).await?;
        }
    }
    Ok(0)
}

impl Start {
    /// Returns whether they change what a dispatcher has been started with.
    fn amend(&self, settings: &mut Settings) -> Result<bool> {
        if self.transport.is_some_and(|transport| transport != settings.transport) {
            return Err(usage(
                "this cluster was made with another --transport: drop the option, or use another directory",
            ));
        }
        let before = settings.clone();
        if self.listen.is_some() {
            (settings.listen, settings.advertise, settings.allows_chaos) =
                (self.listen, self.advertise.clone(), self.allow_chaos);
        }
        settings.page = self.page.unwrap_or(settings.page);
        let has_changed = *settings != before;
        settings.timeout_ms = self.timeout.unwrap_or(settings.timeout_ms);
        Ok(has_changed)
    }
}

async fn start(arguments: Start) -> Result<()> {
    let Start { ref directory, slots, ref offer, transport, listen, .. } = arguments;
    super::components::check_reachable(listen)?;
    lock::create_private_directory(directory)?;
    let _turn = take_turn(directory)?;
    let known = Roster::load(directory)?;
    let is_new = known.is_none();
    let fresh =
        Settings { transport: transport.unwrap_or(Transport::Unix), ..Settings::new(listen) };
    let mut roster = known.unwrap_or(Roster::new(fresh));
    if arguments.amend(&mut roster.settings)? && lock::is_held(directory) {
        return Err(usage(
            "the cluster runs with another --listen, --advertise, --allow-chaos or --page: `cmde local stop` it first",
        ));
    }
    let counts = [
        (Role::ChannelMemory, arguments.channel_memories, 2),
        (Role::CheckpointServer, arguments.checkpoint_servers, 2),
        // They would run others' jobs unconfined.
        (Role::Executor, arguments.executors, if listen.is_some() { 0 } else { 4 }),
    ];
    roster.slots = slots.unwrap_or(roster.slots);
    for (role, asked, default) in counts {
        for _ in roster.count(role)..asked.unwrap_or(if is_new { default } else { 0 }) {
            roster.add(role, roster.slots, offer.clone());
        }
    }
    let cluster = roster.cluster(directory)?;
    let is_missing = |part: &Part| !lock::is_held(&cluster.directory_of(part));
    for part in
        roster.parts.iter_mut().filter(|part| part.role == Role::Executor && is_missing(part))
    {
        part.slots = slots.unwrap_or(part.slots);
        if *offer != Offer::default() {
            part.offer = offer.clone();
        }
    }
    roster.store(directory)?;
    let missing: Vec<Part> = roster.parts.iter().filter(|part| is_missing(part)).cloned().collect();
    let (mut client, _) = launch(&cluster, &missing).await?;
    // A new dispatcher has to hear from those that ran on, and give up on those that did not.
    let deadline = Instant::now() + PATIENCE;
    let holders: Vec<_> =
        roster.parts.iter().filter_map(|part| lock::holder(&cluster.directory_of(part))).collect();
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
    say(format_args!(
        "the cluster is ready: use it with --cluster {0}, or export CMDE_CLUSTER={0}",
        cluster.directory.display()
    ));
    if let Some(address) = Door::load(directory).ok().and_then(|door| door.address) {
        say(format_args!("its page is at http://{address}/, and `cmde page` adds the token"));
    }
    Ok(())
}

/// A process that has ended but is not yet reaped has no executable.
fn is_alive(pid: u32) -> bool {
    !std::fs::read_link(format!("/proc/{pid}/exe"))
        .is_err_and(|error| error.kind() == std::io::ErrorKind::NotFound)
}

/// Starts the parts, or none of them.
async fn launch(cluster: &Cluster, parts: &[Part]) -> Result<(Client, Vec<String>)> {
    let mut started: Vec<Started> = Vec::new();
    let launched = async {
        for part in parts {
            started.push(cluster.spawn(part)?);
        }
        cluster.await_joined(&mut started).await
    };
    match launched.await {
        Ok((client, joined)) => {
            Ok((client, joined.into_iter().map(|component| component.id).collect()))
        }
        Err(error) => {
            for Started { child, .. } in &mut started {
                let _ = child.kill().await;
            }
            Err(error)
        }
    }
}

async fn add(directory: &Path, role: Role, slots: Option<u32>, offer: Offer) -> Result<()> {
    Roster::existing(directory)?;
    let _turn = take_turn(directory)?;
    let mut roster = Roster::existing(directory)?;
    if !lock::is_held(directory) {
        return Err(usage(format!(
            "the cluster's dispatcher is not running: use `cmde local start {}`",
            directory.display()
        )));
    }
    let part = roster.add(role, slots.unwrap_or(roster.slots), offer);
    roster.store(directory)?;
    let (_, ids) = launch(&roster.cluster(directory)?, &[part]).await?;
    print(ids.join(" "))
}

/// The dispatcher goes first, so that it does not take the others' ends for faults. SIGINT ends a
/// component at once, where SIGTERM would have it look for someone to hand over to.
async fn stop(cluster: &Cluster, parts: &[Part]) -> Result<()> {
    let (dispatcher, others): (Vec<&Part>, Vec<&Part>) =
        parts.iter().partition(|part| part.role == Role::Dispatcher);
    for group in [dispatcher, others] {
        let directories: Vec<PathBuf> =
            group.into_iter().map(|part| cluster.directory_of(part)).collect();
        let any_runs = || directories.iter().any(|directory| lock::is_held(directory));
        for signal in [Signal::SIGINT, Signal::SIGKILL] {
            for pid in directories.iter().filter_map(|directory| lock::holder(directory)) {
                // It may have ended meanwhile. A stopped one has to run to end.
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
