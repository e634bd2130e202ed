//! When the machine is free for jobs.

use std::io;
use std::process::{Output, Stdio};
use std::time::{Duration, SystemTime};

use anyhow::Result;
use clap::Args;
use cmde_client::outcome::usage;
use cmde_protocol::duration::milliseconds;
use jiff::tz::TimeZone;

use super::hours::Hours;
use super::presence::Signs;

const LOOK_EVERY: Duration = Duration::from_secs(2);
const COMMAND_PATIENCE: Duration = Duration::from_secs(10);

#[derive(Args)]
pub struct Times {
    /// Take jobs only at these local times, such as 'Mon-Fri 18:00-08:00' or Sat,Sun; may be repeated
    #[arg(long, value_name = "WHEN")]
    hours: Vec<Hours>,
    /// Take jobs only when nobody has used the machine for this long
    #[arg(long, value_name = "DURATION", value_parser = milliseconds, num_args = 0..=1, default_missing_value = "10m")]
    only_when_idle: Option<u64>,
    /// In place of the usual signs: shell code that succeeds while nobody uses the machine
    #[arg(long, value_name = "CODE", requires = "only_when_idle")]
    idle_command: Option<String>,
}

pub struct Watch {
    times: Times,
    signs: Signs,
    last_use: Option<SystemTime>,
}

/// Runs a command on a thread, since an executor does not hear of its children's ends.
pub(super) async fn output(program: &str, arguments: &[&str], stderr: Stdio) -> io::Result<Output> {
    let mut command = std::process::Command::new("timeout");
    command.args(["-sKILL", &COMMAND_PATIENCE.as_secs().to_string(), program]).args(arguments);
    command.env_remove(cmde_client::token::VARIABLE).stdin(Stdio::null()).stderr(stderr);
    tokio::task::spawn_blocking(move || command.output()).await?
}

impl Times {
    pub fn watch(self) -> Result<Watch> {
        if !self.hours.is_empty() && std::env::var_os("TZ").is_some() {
            TimeZone::try_system()
                .map_err(|error| usage(format!("--hours needs the time zone: {error}; mend TZ")))?;
        }
        if self.only_when_idle.is_some() {
            // The lower priority tells the executor's own work from the owner's.
            rustix::process::nice(1)?;
        }
        Ok(Watch { times: self, signs: Signs::new(), last_use: None })
    }
}

impl Watch {
    async fn obstacle(&mut self) -> Option<&'static str> {
        let Times { hours, only_when_idle, idle_command } = &self.times;
        if !hours.is_empty()
            && !hours.iter().any(|hours| hours.contain(jiff::Zoned::now().datetime()))
        {
            return Some("it is outside its --hours");
        }
        let quiet = Duration::from_millis((*only_when_idle)?);
        let latest = match idle_command {
            None => self.signs.latest().await,
            Some(code) => match output("sh", &["-c", code], Stdio::inherit()).await {
                Ok(ended) if ended.status.success() => None,
                _ => Some(SystemTime::now()),
            },
        };
        self.last_use = self.last_use.max(latest);
        (self.last_use?.elapsed().unwrap_or_default() < quiet.max(LOOK_EVERY))
            .then_some("somebody is using the machine")
    }

    pub async fn until_free(&mut self) {
        let mut told = None;
        while let Some(obstacle) = self.obstacle().await {
            if told.replace(obstacle) != Some(obstacle) {
                tracing::info!("taking no jobs: {obstacle}");
            }
            tokio::time::sleep(LOOK_EVERY).await;
        }
    }

    pub async fn until_wanted(&mut self) {
        while !self.times.hours.is_empty() || self.times.only_when_idle.is_some() {
            tokio::time::sleep(LOOK_EVERY).await;
            if let Some(obstacle) = self.obstacle().await {
                return tracing::info!("moving its ranks away: {obstacle}");
            }
        }
        std::future::pending().await
    }
}
