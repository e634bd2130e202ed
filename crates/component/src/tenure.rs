//! What every component has: a directory of its own, a log, and a way to end.

use std::path::PathBuf;

use anyhow::Result;
use clap::{Args, ValueEnum};
use cmde_allocation::cluster::lock;
use cmde_client::home;
use cmde_client::outcome::{Outcome, usage};
use cmde_protocol::Role;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use tempfile::TempDir;
use tokio::signal::unix::{SignalKind, signal};

#[derive(Args)]
pub struct Common {
    /// A directory of its own, made if it is missing [default: ~/.local/state/cmde/ROLE]
    #[arg(long, value_name = "DIR")]
    state: Option<PathBuf>,
    /// Keep its state in a directory that goes when it ends
    #[arg(long, conflicts_with = "state")]
    temporary: bool,
    /// How its log is written to standard error
    #[arg(long, value_enum, env = "CMDE_LOG_FORMAT", default_value_t = LogFormat::Text)]
    log_format: LogFormat,
    /// The least that is logged: error, warn, info or debug
    #[arg(long, value_name = "LEVEL", env = "CMDE_LOG_LEVEL", default_value = "info")]
    log_level: tracing::Level,
    /// Belong to a private cluster: end with standard input, and remove this directory
    #[arg(long, hide = true)]
    private: Option<Option<PathBuf>>,
    /// Belong to the cluster of a `--state`
    #[arg(long, hide = true)]
    kept: bool,
    /// Leave the terminal's session
    #[arg(long, hide = true)]
    detach: bool,
}

#[derive(Clone, Copy, ValueEnum)]
enum LogFormat {
    Text,
    /// An object on each line
    Json,
}

/// Holds the state directory, and removes a private cluster's when that has ended.
pub struct Tenure {
    pub state: PathBuf,
    orphaned: tokio::sync::watch::Receiver<bool>,
    private: Option<PathBuf>,
    is_kept: bool,
    /// What it stores must outlast a crash of its host.
    pub is_durable: bool,
    _temporary: Option<TempDir>,
}

impl Common {
    pub fn begin(&self, role: Role) -> Result<Tenure> {
        let log = tracing_subscriber::fmt().with_writer(std::io::stderr).with_target(false);
        let log = log.with_max_level(self.log_level).log_internal_errors(false).with_ansi(false);
        match self.log_format {
            LogFormat::Text => log.init(),
            LogFormat::Json => log.json().flatten_event(true).init(),
        }
        // SIGXFSZ is handled, so that a limit on file sizes is an error like a full disk, and no death.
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
        let temporary =
            self.temporary.then(|| lock::temporary_directory("cmde-state-")).transpose()?;
        let state = match (&self.state, &temporary) {
            (Some(given), _) => std::path::absolute(given)?,
            (None, Some(temporary)) => std::path::absolute(temporary)?,
            (None, None) => home::directory("XDG_STATE_HOME", ".local/state")
                .ok_or_else(|| {
                    usage("there is no HOME to keep the component's state in: give --state")
                })?
                .join(role.name()),
        };
        // The lock is held until the process has gone, since its threads may write until then.
        std::mem::forget(lock::acquire(&state)?);
        Ok(Tenure {
            state,
            orphaned,
            private: self.private.clone().flatten(),
            is_kept: self.kept,
            is_durable: self.kept || self.private.is_none(),
            _temporary: temporary,
        })
    }
}

impl Tenure {
    /// Completes when the component should end at once.
    pub fn stop(&self) -> Result<impl Future<Output = ()> + use<>> {
        let (mut interrupt, mut orphaned) =
            (signal(SignalKind::interrupt())?, self.orphaned.clone());
        let mut terminate = self.is_kept.then(|| signal(SignalKind::terminate())).transpose()?;
        Ok(async move {
            tokio::select! {
                _ = interrupt.recv() => {}
                Some(()) = async { terminate.as_mut()?.recv().await } => {}
                Ok(_) = orphaned.wait_for(|orphaned| *orphaned) => {}
            }
        })
    }

    /// Completes when the component should hand over and end. In the cluster of a `--state`, SIGTERM is a
    /// shutdown that kills the ranks too, and their ends must not be taken for their own.
    pub fn notice(&self) -> Result<impl Future<Output = ()> + use<>> {
        let (mut terminate, is_kept) = (signal(SignalKind::terminate())?, self.is_kept);
        Ok(async move {
            if is_kept || terminate.recv().await.is_none() {
                std::future::pending().await
            }
        })
    }

    pub async fn serve(&self, work: impl Future<Output = Result<()>>) -> Outcome {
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
