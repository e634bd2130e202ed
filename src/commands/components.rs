//! `cmde dispatcher`, `cmde channel-memory`, `cmde checkpoint-server` and `cmde executor`

use std::fs::File;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use clap::Args;
use cmde_protocol::Role;
use cmde_protocol::limits::RANKS;
use cmde_transport::{Credentials, Member};

use crate::client::ClusterOption;
use crate::cluster::lock;
use crate::outcome::{Outcome, usage};
use crate::{library, signals};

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
    /// Also listen for other hosts, with QUIC, at this IP address and port
    #[arg(long, value_name = "ADDR")]
    listen: Option<SocketAddr>,
    /// Let jobs kill ranks and executors with --chaos
    #[arg(long)]
    allow_chaos: bool,
    #[arg(long, hide = true, requires = "listen")]
    no_unix: bool,
}

#[derive(Args)]
pub struct Server {
    #[command(flatten)]
    common: Common,
    #[command(flatten)]
    cluster: ClusterOption,
    /// Listen for other hosts, with QUIC, at this IP address and port
    #[arg(long, value_name = "ADDR")]
    listen: Option<SocketAddr>,
}

#[derive(Args)]
pub struct Executor {
    #[command(flatten)]
    common: Common,
    #[command(flatten)]
    cluster: ClusterOption,
    /// How many ranks it may hold [default: one for each core]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=i64::from(RANKS)))]
    slots: Option<u32>,
}

/// Holds the state directory, and removes a private cluster's when that has ended.
struct Tenure {
    _lock: File,
    orphaned: tokio::sync::watch::Receiver<bool>,
    private: Option<PathBuf>,
}

impl Common {
    fn begin(&self) -> Result<Tenure> {
        tracing_subscriber::fmt().with_writer(std::io::stderr).with_target(false).init();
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
    /// Completes when the component should end.
    fn stop(&self) -> Result<impl Future<Output = ()> + use<>> {
        let (interruption, mut orphaned) = (signals::interruption()?, self.orphaned.clone());
        Ok(async move {
            tokio::select! {
                _ = interruption => {}
                Ok(_) = orphaned.wait_for(|orphaned| *orphaned) => {}
            }
        })
    }

    async fn serve(&self, work: impl Future<Output = Result<std::convert::Infallible>>) -> Outcome {
        tokio::select! {
            () = self.stop()? => Ok(0),
            Err(error) = work => Err(error),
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

impl Server {
    async fn listen(&self, role: Role) -> Result<(Credentials, cmde_transport::Listener)> {
        check_reachable(self.listen)?;
        let credentials = credentials(&self.cluster, role).await?;
        let listener = Member::listen(&credentials, self.listen).context("cannot listen")?;
        Ok((credentials, listener))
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
    Dispatcher { common, listen, allow_chaos, no_unix }: Dispatcher,
) -> Outcome {
    check_reachable(listen)?;
    let tenure = common.begin()?;
    let config = cmde_dispatcher::Config {
        directory: common.state,
        quic: listen,
        unix: !no_unix,
        allows_chaos: allow_chaos,
        sync: common.private.is_none(),
    };
    tenure.serve(cmde_dispatcher::serve(config)).await
}

pub async fn channel_memory(server: Server) -> Outcome {
    let work = async {
        let (credentials, listener) = server.listen(Role::ChannelMemory).await?;
        Ok(cmde_channel_memory::serve(credentials, listener, server.common.state.clone()).await)
    };
    server.common.begin()?.serve(work).await
}

pub async fn checkpoint_server(server: Server) -> Outcome {
    let Common { state, private, .. } = &server.common;
    let work = async {
        let (credentials, listener) = server.listen(Role::CheckpointServer).await?;
        let served =
            cmde_checkpoint_server::serve(credentials, listener, state, private.is_none()).await;
        served.with_context(|| format!("cannot use the store in {}", state.display()))
    };
    server.common.begin()?.serve(work).await
}

pub async fn executor(Executor { common, cluster, slots }: Executor) -> Outcome {
    let tenure = common.begin()?;
    let mut stop = std::pin::pin!(tenure.stop()?);
    let cores = std::thread::available_parallelism().map_or(1, |cores| cores.get() as u32);
    let config = cmde_executor::Config {
        slots: slots.unwrap_or(cores),
        library_directory: library::unpack()?,
    };
    tokio::select! {
        () = &mut stop => {}
        credentials = credentials(&cluster, Role::Executor) => cmde_executor::serve(credentials?, config, stop).await,
    }
    Ok(0)
}
