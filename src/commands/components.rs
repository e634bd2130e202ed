//! `cmde dispatcher`, `cmde channel-memory`, `cmde checkpoint-server` and `cmde executor`

use std::fs::File;
use std::net::SocketAddr;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use clap::{Args, ValueEnum};
use cmde_protocol::chaos::milliseconds;
use cmde_protocol::cpu::Features;
use cmde_protocol::limits::{NAME_BYTES, RANKS};
use cmde_protocol::{Role, Transport};
use cmde_transport::{Credentials, Enrolment, Listener, Member};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signal::{SigSet, Signal};
use serde::{Deserialize, Serialize};
use tokio::signal::unix::{SignalKind, signal};

use crate::client::ClusterOption;
use crate::cluster::lock;
use crate::job::spellings;
use crate::library;
use crate::outcome::{Outcome, usage};

const SLOWEST_CREDENTIALS_POLL: Duration = Duration::from_millis(250);

#[derive(Args)]
struct Common {
    /// A directory of its own, made if it is missing
    #[arg(long, value_name = "DIR")]
    state: PathBuf,
    /// Belong to the private cluster in this directory: end with standard input, and remove it
    #[arg(long, hide = true)]
    private: Option<PathBuf>,
    /// Leave the terminal's session
    #[arg(long, hide = true)]
    detach: bool,
}

#[derive(Args)]
pub struct Dispatcher {
    #[command(flatten)]
    common: Common,
    /// Also listen for other hosts at this IP address and port
    #[arg(long, value_name = "ADDR")]
    listen: Option<SocketAddr>,
    /// The links between hosts: auto, quic, tls, or tcp, which is not encrypted [default: auto]
    #[arg(long, value_name = "KIND", requires = "listen")]
    transport: Option<Transport>,
    /// Let jobs kill ranks and executors with --chaos
    #[arg(long)]
    allow_chaos: bool,
    /// A component that is silent for this long is replaced
    #[arg(long, value_name = "DURATION", value_parser = timeout, default_value = "15s")]
    timeout: u64,
    #[arg(long, hide = true, requires = "listen")]
    no_unix: bool,
}

pub fn timeout(text: &str) -> Result<u64, String> {
    let is_sound = |ms: &u64| (1_000..=24 * 3_600_000).contains(ms);
    Some(milliseconds(text)?).filter(is_sound).ok_or("choose between 1s and 24h".into())
}

#[derive(Args)]
struct Joining {
    #[command(flatten)]
    cluster: ClusterOption,
    /// After SIGTERM, the time that it has to hand over what it holds
    #[arg(long, value_name = "DURATION", value_parser = milliseconds, default_value = super::drain::DEADLINE)]
    drain_deadline: u64,
}

#[derive(Args)]
pub struct Server {
    #[command(flatten)]
    common: Common,
    #[command(flatten)]
    joining: Joining,
    /// Listen for other hosts at this IP address and port
    #[arg(long, value_name = "ADDR")]
    listen: Option<SocketAddr>,
}

#[derive(Args)]
pub struct Executor {
    #[command(flatten)]
    common: Common,
    #[command(flatten)]
    joining: Joining,
    /// How many cores it gives to ranks [default: all]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=i64::from(RANKS)))]
    slots: Option<u32>,
    #[command(flatten)]
    offer: Offer,
    /// Whether ranks get namespaces of their own, in which their ids and clocks carry over a restore
    #[arg(long, value_enum, env = "CMDE_NAMESPACES", default_value_t = Namespaces::Auto)]
    namespaces: Namespaces,
    /// Offer ranks no more of the processor than this, such as x86-64-v3
    #[arg(long, value_name = "LEVEL")]
    cpu_level: Option<Features>,
}

/// What an executor has beside its slots.
#[derive(Args, Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Offer {
    /// The memory that an executor's jobs may ask for, all together [default: the host's]
    #[arg(long, value_name = "SIZE", value_parser = spellings::memory)]
    pub memory: Option<u64>,
    /// A partition that an executor is in; repeat it or use commas
    #[arg(long = "label", value_name = "NAME", value_delimiter = ',', value_parser = label)]
    pub labels: Vec<String>,
}

fn label(text: &str) -> Result<String, String> {
    let is_sound = (1..=NAME_BYTES).contains(&text.len()) && !text.contains(['&', '|', ' ']);
    is_sound
        .then(|| text.into())
        .ok_or(format!("give it 1 to {NAME_BYTES} bytes, with no space, & or |"))
}

pub fn host_memory_bytes() -> u64 {
    nix::sys::sysinfo::sysinfo().map_or(u64::MAX, |host| host.ram_total())
}

pub fn host_cores() -> u32 {
    std::thread::available_parallelism().map_or(1, |cores| cores.get() as u32)
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Namespaces {
    /// If this host allows it
    Auto,
    Off,
}

/// Holds the state directory, and removes a private cluster's when that has ended.
struct Tenure {
    _lock: File,
    orphaned: tokio::sync::watch::Receiver<bool>,
    private: Option<PathBuf>,
}

impl Common {
    fn begin(&self) -> Result<Tenure> {
        tracing_subscriber::fmt()
            .with_writer(std::io::stderr)
            .with_target(false)
            .log_internal_errors(false)
            .init();
        // Handled, so that a limit on file sizes is an error like a full disk, and no death.
        drop(signal(SignalKind::from_raw(nix::libc::SIGXFSZ))?);
        // Each rank takes a handful of descriptors on its executor, and one on each server.
        if let Ok((_, hard)) = getrlimit(Resource::RLIMIT_NOFILE) {
            let _ = setrlimit(Resource::RLIMIT_NOFILE, hard.min(1 << 16), hard);
        }
        if self.detach {
            nix::unistd::setsid()?;
        }
        let (orphan, orphaned) = tokio::sync::watch::channel(false);
        if self.private.is_some() {
            std::thread::spawn(move || {
                let _ = std::io::copy(&mut std::io::stdin(), &mut std::io::sink());
                orphan.send_replace(true);
            });
        }
        Ok(Tenure { _lock: lock::acquire(&self.state)?, orphaned, private: self.private.clone() })
    }
}

impl Tenure {
    /// Completes when the component should end at once.
    fn stop(&self) -> Result<impl Future<Output = ()> + use<>> {
        let (mut interrupt, mut orphaned) =
            (signal(SignalKind::interrupt())?, self.orphaned.clone());
        Ok(async move {
            tokio::select! {
                _ = interrupt.recv() => {}
                Ok(_) = orphaned.wait_for(|orphaned| *orphaned) => {}
            }
        })
    }

    async fn serve(&self, work: impl Future<Output = Result<()>>) -> Outcome {
        tokio::select! {
            () = cmde_transport::seldom(self.stop()?) => Ok(0),
            outcome = work => outcome.map(|()| 0),
        }
    }
}

impl Drop for Tenure {
    fn drop(&mut self) {
        // Every component tries, so that the last to stop writing succeeds.
        if let Some(directory) = self.private.as_ref().filter(|_| *self.orphaned.borrow()) {
            let _ = std::fs::remove_dir_all(directory);
        }
    }
}

/// Components start in any order, so this waits for a dispatcher to write them.
async fn credentials(cluster: &ClusterOption, role: Role) -> Result<Credentials> {
    let cluster = cluster.required_path()?;
    let mut pause = Duration::from_millis(1);
    while !cluster.is_file() && !Credentials::path_in(&cluster, role).exists() {
        tokio::time::sleep(pause).await;
        let longer = SLOWEST_CREDENTIALS_POLL.min(pause + pause / 4);
        if std::mem::replace(&mut pause, longer) < longer && longer == SLOWEST_CREDENTIALS_POLL {
            tracing::info!(
                "waiting for a dispatcher to write its credentials in {}",
                cluster.display()
            );
        }
    }
    Credentials::load(&cluster, role).map_err(|error| usage(error.to_string()))
}

impl Joining {
    /// `None` if SIGTERM comes before there is a cluster to join.
    async fn enrol(&self, common: &Common, role: Role) -> Result<Option<Enrolment>> {
        let mut terminate = signal(SignalKind::terminate())?;
        let credentials = tokio::select! {
            credentials = credentials(&self.cluster, role) => credentials?,
            _ = terminate.recv() => return Ok(None),
        };
        let (give_notice, notice) = tokio::sync::oneshot::channel();
        let deadline = Duration::from_millis(self.drain_deadline);
        tokio::spawn(async move { terminate.recv().await.map(|()| give_notice.send(deadline)) });
        let place =
            [Member::host_name().as_bytes(), common.state.canonicalize()?.as_os_str().as_bytes()]
                .concat();
        let home = blake3::hash(&place)
            .as_bytes()
            .first_chunk()
            .map_or(0, |bytes| u64::from_le_bytes(*bytes));
        Ok(Some(Enrolment { credentials, home, notice }))
    }
}

impl Server {
    async fn listen(&self, role: Role) -> Result<Option<(Enrolment, Listener)>> {
        check_reachable(self.listen)?;
        let Some(enrolment) = self.joining.enrol(&self.common, role).await? else {
            return Ok(None);
        };
        let listener =
            Member::listen(&enrolment.credentials, self.listen).context("cannot listen")?;
        Ok(Some((enrolment, listener)))
    }
}

/// The address is handed to other components as it is.
fn check_reachable(listen: Option<SocketAddr>) -> Result<()> {
    match listen.map(|address| address.ip()) {
        Some(ip) if ip.is_unspecified() => {
            Err(usage(format!("--listen needs an address that other hosts can call, not {ip}")))
        }
        _ => Ok(()),
    }
}

pub async fn dispatcher(
    Dispatcher { common, listen, transport, allow_chaos, timeout, no_unix }: Dispatcher,
) -> Outcome {
    check_reachable(listen)?;
    let tenure = common.begin()?;
    let config = cmde_dispatcher::Config {
        directory: common.state,
        ip: listen,
        transport,
        unix: !no_unix,
        settings: cmde_dispatcher::Settings { allows_chaos: allow_chaos, timeout_ms: timeout },
        sync: common.private.is_none(),
    };
    // All that it has acknowledged is stored, so it has nothing to hand over.
    let mut terminate = signal(SignalKind::terminate())?;
    let work = async {
        tokio::select! {
            _ = terminate.recv() => Ok(()),
            Err(error) = cmde_dispatcher::serve(config) => Err(error),
        }
    };
    tenure.serve(work).await
}

pub async fn channel_memory(server: Server) -> Outcome {
    let work = async {
        if let Some((enrolment, listener)) = server.listen(Role::ChannelMemory).await? {
            cmde_channel_memory::serve(enrolment, listener, server.common.state.clone()).await;
        }
        Ok(())
    };
    server.common.begin()?.serve(work).await
}

pub async fn checkpoint_server(server: Server) -> Outcome {
    let Common { state, private, .. } = &server.common;
    let work = async {
        let Some((enrolment, listener)) = server.listen(Role::CheckpointServer).await? else {
            return Ok(());
        };
        let served =
            cmde_checkpoint_server::serve(enrolment, listener, state, private.is_none()).await;
        served.with_context(|| format!("cannot use the store in {}", state.display()))
    };
    server.common.begin()?.serve(work).await
}

pub async fn executor(
    Executor { common, joining, slots, offer, namespaces, cpu_level }: Executor,
) -> Outcome {
    // It comes at each stop of a traced rank, and would wake the event loop for nothing.
    SigSet::from(Signal::SIGCHLD).thread_block()?;
    let tenure = common.begin()?;
    let mut stop = std::pin::pin!(tenure.stop()?);
    let config = cmde_executor::Config {
        slots: slots.unwrap_or_else(host_cores),
        memory_bytes: offer.memory.unwrap_or_else(host_memory_bytes),
        labels: offer.labels,
        state_directory: std::path::absolute(&common.state)?,
        library_directory: library::unpack()?,
        has_namespaces: namespaces == Namespaces::Auto
            && cmde_snapshot::Setting::try_namespaces().is_ok(),
        cpu: Features::of_this_host() & cpu_level.unwrap_or(Features::ALL),
    };
    let enrolment = tokio::select! {
        () = &mut stop => None,
        enrolment = joining.enrol(&common, Role::Executor) => enrolment?,
    };
    if let Some(enrolment) = enrolment {
        cmde_executor::serve(enrolment, config, stop).await;
    }
    Ok(0)
}
