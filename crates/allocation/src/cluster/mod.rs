//! Clusters on this machine: each component a process of this binary, in a directory of its own.

pub mod configuration;
pub mod kept;
pub mod local;
pub mod lock;
pub mod private;

use std::fs::OpenOptions;
use std::net::SocketAddr;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use clap::ValueEnum;
use cmde_client::Client;
use cmde_protocol::Role;
use cmde_protocol::status::{ComponentState, ComponentStatus};
use nix::libc::{SIGKILL, SIGTERM};
use serde::{Deserialize, Serialize};
use tokio::process::{Child, Command};
use tokio::time::Instant;

use crate::offer::Offer;

/// On one machine, a process is silent only if it is frozen or waits for a core.
const DEFAULT_TIMEOUT_MS: u64 = 5_000;
/// A component gets no more of a core than each rank on it, and may need this much between two heartbeats.
const TIMEOUT_FOR_EACH_RANK_MS: u64 = 50;
const TIMEOUT_BETWEEN_HOSTS_MS: u64 = 15_000;
const START_PATIENCE: Duration = Duration::from_secs(60);
const START_POLL: Duration = Duration::from_millis(1);

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Transport {
    Unix,
    /// On loopback, as are the rest
    Quic,
    Tls,
    /// Not encrypted
    Tcp,
    /// As between hosts: TLS for data, and QUIC to the dispatcher
    Auto,
}

/// One process of a cluster.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Part {
    pub role: Role,
    /// Names its directory, and outlives the ids that its processes are given.
    pub number: u32,
    /// Only an executor has slots and an offer.
    pub slots: u32,
    #[serde(default)]
    pub offer: Offer,
}

impl Part {
    pub fn new(role: Role, number: u32, slots: u32) -> Self {
        Self { role, number, slots, offer: Offer::default() }
    }
}

/// How a cluster's dispatcher is started.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Settings {
    pub transport: Transport,
    pub timeout_ms: u64,
    /// Where the dispatcher listens for other hosts, and the address that those call.
    pub listen: Option<SocketAddr>,
    pub advertise: Option<String>,
    /// Injected faults are taken even if the dispatcher listens for other hosts.
    pub allows_chaos: bool,
    pub page: cmde_web::Place,
}

impl Settings {
    /// `slots` are those of all executors on this machine.
    pub fn new(listen: Option<SocketAddr>, slots: u64) -> Self {
        let cores = std::thread::available_parallelism().map_or(1, usize::from) as u64;
        let timeout_ms = listen
            .map_or(DEFAULT_TIMEOUT_MS, |_| TIMEOUT_BETWEEN_HOSTS_MS)
            .max(slots / cores * TIMEOUT_FOR_EACH_RANK_MS);
        Self {
            transport: Transport::Unix,
            timeout_ms,
            listen,
            advertise: None,
            allows_chaos: false,
            page: Default::default(),
        }
    }

    fn words(&self) -> Vec<String> {
        let transport =
            self.transport.to_possible_value().filter(|_| self.transport != Transport::Unix);
        let listen = self.listen.or(transport.as_ref().map(|_| ([127, 0, 0, 1], 0).into()));
        let words = [
            Some(format!("--timeout={}ms", self.timeout_ms)),
            (self.allows_chaos || self.listen.is_none()).then(|| "--allow-chaos".into()),
            listen.map(|address| format!("--listen={address}")),
            self.advertise.as_ref().map(|name| format!("--advertise={name}")),
            transport.as_ref().map(|_| "--no-unix".into()),
            transport.map(|transport| format!("--transport={}", transport.get_name())),
            self.page.word(),
        ];
        words.into_iter().flatten().collect()
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Life {
    /// It outlives the command that starts it.
    Local,
    /// It ends with that command, and stores nothing for good.
    Private,
    /// It ends with that command, and its directory stays for the next.
    Kept,
}

pub struct Cluster {
    pub directory: PathBuf,
    pub settings: Settings,
    pub life: Life,
}

pub struct Started {
    pub part: Part,
    pub child: Child,
}

impl Cluster {
    pub fn directory_of(&self, part: &Part) -> PathBuf {
        match part.role {
            Role::Dispatcher => self.directory.clone(),
            role => self.directory.join(format!("{role}-{}", part.number)),
        }
    }

    pub fn runs(&self, part: &Part) -> bool {
        lock::is_held(&self.directory_of(part))
    }

    fn log_of(&self, part: &Part) -> PathBuf {
        self.directory_of(part).join("log")
    }

    pub fn spawn(&self, part: &Part) -> Result<Started> {
        let state = self.directory_of(part);
        lock::create_private_directory(&state)?;
        let log = OpenOptions::new().create(true).append(true).open(self.log_of(part))?;
        let mut command = Command::new(std::env::current_exe()?);
        command.arg(part.role.name()).arg("--state").arg(&state);
        match part.role {
            Role::Dispatcher => command.args(self.settings.words()),
            _ => command.arg("--cluster").arg(&self.directory),
        };
        if part.role == Role::Executor {
            command.args(["--slots", &part.slots.to_string()]).args(part.offer.words());
        }
        command.env_remove(cmde_client::token::VARIABLE);
        match self.life {
            Life::Local => command.stdin(Stdio::null()),
            Life::Private => command.arg("--private").arg(&self.directory).stdin(Stdio::piped()),
            Life::Kept => command.args(["--private", "--kept"]).stdin(Stdio::piped()),
        };
        // Ctrl-C is for the command, which ends the cluster in good order. And where Linux shares
        // the cores by session, the components must not have one share among them.
        command.arg("--detach");
        let child = command.current_dir("/").stdout(Stdio::null()).stderr(log).spawn();
        let child = child.with_context(|| format!("cannot start a {}", part.role))?;
        Ok(Started { part: part.clone(), child })
    }

    /// Waits until all of `started` have joined, and returns what the dispatcher calls them.
    pub async fn await_joined(
        &self,
        started: &mut [Started],
    ) -> Result<(Client, Vec<ComponentStatus>)> {
        let deadline = Instant::now() + START_PATIENCE;
        let mut client = loop {
            match Client::connect(&self.directory).await {
                Ok(client) => break client,
                Err(error) if Instant::now() > deadline => return Err(error),
                Err(_) => self.pause_unless_failed(started).await?,
            }
        };
        loop {
            // The client waits for a dispatcher that has been killed, so that must be replaced meanwhile.
            let mut joined = tokio::select! {
                joined = client.components() => joined?,
                failure = self.tend_until(deadline, started) => return failure.map(|never| match never {}),
            };
            joined.retain(|component| {
                component.state == ComponentState::Up
                    && started.iter().any(|one| one.child.id() == Some(component.pid))
            });
            if joined.len() >= started.len() {
                return Ok((client, joined));
            }
            self.check_deadline(deadline)?;
            self.pause_unless_failed(started).await?;
        }
    }

    fn check_deadline(&self, deadline: Instant) -> Result<()> {
        if Instant::now() > deadline {
            bail!("not all components have joined: see the logs in {}", self.directory.display());
        }
        Ok(())
    }

    async fn tend_until(
        &self,
        deadline: Instant,
        started: &mut [Started],
    ) -> Result<std::convert::Infallible> {
        loop {
            self.pause_unless_failed(started).await?;
            self.check_deadline(deadline)?;
        }
    }

    async fn pause_unless_failed(&self, started: &mut [Started]) -> Result<()> {
        self.replace_killed(started)?;
        tokio::time::sleep(START_POLL).await;
        Ok(())
    }

    /// Restarts components that were ended from outside. A component that failed would only fail again.
    fn replace_killed(&self, started: &mut [Started]) -> Result<()> {
        for one in started {
            let Some(status) = one.child.try_wait()? else { continue };
            if !(status.success() || matches!(status.signal(), Some(SIGKILL | SIGTERM))) {
                bail!("the {} has ended: {}", one.part.role, last_line(&self.log_of(&one.part)));
            }
            *one = self.spawn(&one.part)?;
        }
        Ok(())
    }
}

pub fn last_line(log: &Path) -> String {
    let text = std::fs::read_to_string(log).unwrap_or_default();
    let line = text.lines().last().unwrap_or("it did not say why");
    line.trim_start_matches("cmde: ").to_owned()
}
