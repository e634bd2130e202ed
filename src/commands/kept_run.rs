//! `cmde run --state`: one job, over as many calls of its command as it takes.

use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use anyhow::{Result, bail};
use clap::Args;
use cmde_allocation::cluster::kept::Kept;
use cmde_allocation::cluster::private;
use cmde_allocation::preemption::{self, Cloud};
use cmde_allocation::scheduler::limit::SlurmJob;
use cmde_batch::job::JobOptions;
use cmde_client::follow::{Following, is_news};
use cmde_client::input::{Feed, Interruption};
use cmde_client::outcome::{Outcome, say, usage};
use cmde_client::printing::Printing;
use cmde_client::signals::Relay;
use cmde_client::{Client, fetch};
use cmde_protocol::JobId;
use cmde_protocol::client::Request;
use cmde_protocol::job::{JobSpec, exit_status};
use cmde_protocol::status::{JobState, JobStatus};
use nix::libc::SIGINT;
use tokio::time::{sleep, timeout};

use super::report::Report;

const JOB: JobId = JobId::new(1);
/// For the dispatcher's answer, beyond the grace.
const PATIENCE: Duration = Duration::from_secs(2);
const POLL: Duration = Duration::from_secs(1);

#[derive(Args)]
pub struct StateOptions {
    /// Keep the job in this directory, so that the same command goes on with it after any end; SIGTERM then saves it within --grace, and gives status 75
    #[arg(long, value_name = "DIR")]
    pub state: Option<PathBuf>,
    /// Requeue the Slurm job around this command, after the savepoint before its time limit
    #[arg(long, requires = "state")]
    requeue: bool,
    /// Save and end when this cloud gives notice that it takes the machine back
    #[arg(long, value_enum, value_name = "CLOUD", requires = "state")]
    preemption_notice: Option<Cloud>,
}

/// Why the command ends before its job.
#[derive(Clone, Copy, PartialEq)]
enum Pause {
    Signal(i32),
    Preemption,
    TimeLimit,
}

pub struct KeptRun {
    pub kept: Kept,
    options: StateOptions,
    grace_ms: Option<u64>,
    began_ms: u64,
    /// The job stays at its savepoint while this link lasts, so it outlives the cluster.
    halt: Option<Client>,
    is_to_be_requeued: bool,
    /// The job as it is stored, once it has ended.
    ended: Option<JobSpec>,
}

impl KeptRun {
    /// `None` without `--state`.
    pub async fn open(
        options: StateOptions,
        spec: &mut JobSpec,
        job: &JobOptions,
    ) -> Result<Option<Self>> {
        let Some(directory) = &options.state else { return Ok(None) };
        if options.requeue && SlurmJob::around().is_none() {
            return Err(usage("--requeue is for a command inside a job of Slurm: drop it"));
        }
        spec.terms.is_kept = true;
        // The caller's TMPDIR may go with its host or allocation. The job's own is kept.
        spec.environment.retain(|(name, _)| name != "TMPDIR");
        Ok(Some(Self {
            began_ms: now_ms()?,
            kept: Kept::open(directory, spec, job.seed).await?,
            options,
            grace_ms: spec.terms.grace_ms,
            halt: None,
            is_to_be_requeued: false,
            ended: None,
        }))
    }

    /// Follows the job, which `submit` makes if there is none yet, until it ends or has to pause.
    pub async fn attend(
        &mut self,
        client: &mut Client,
        submit: impl AsyncFnOnce(&mut Client) -> Result<JobId>,
        printing: Printing,
        reports: Vec<Report>,
        relay: &mut Relay,
    ) -> Outcome {
        // Until now, a stored job has waited for its cluster to start.
        let (waits_since_ms, interruption) = (now_ms()?, Interruption::default());
        let begin = async {
            match client.history(None).await?.is_empty() {
                true => submit(client).await.map(|_| Feed::AsItComes),
                false => self.resume(client).await,
            }
        };
        let input = tokio::select! {
            input = begin => input?,
            status = relay.interruption() => return Ok(status_after(status - exit_status::SIGNAL)),
        };
        let (spec, savepoints) = (client.spec(JOB).await?, client.job(JOB).await?.savepoints);
        let (mut watcher, mut halt, signals) =
            (client.another_in_time().await?, client.another_in_time().await?, client.links());
        let following = Following {
            printing: Some(printing.clone()),
            input: Some(input),
            since_ms: self.began_ms,
            waits_since_ms,
            interruption: Some(interruption.clone()),
            ..Following::new(JOB, is_news)
        };
        let pausing = async {
            let grace = Duration::from_millis(self.grace_ms.unwrap_or(spec.terms.grace_ms()));
            let (pause, grace) = tokio::select! {
                number = relay.pass_on(signals, JOB) => (Pause::Signal(number), grace),
                () = preemption::notice(self.options.preemption_notice, say) => (Pause::Preemption, grace),
                left = self.until_near_the_limit() => (Pause::TimeLimit, left.saturating_sub(PATIENCE)),
                reason = until_suspended(&mut watcher) => bail!("the job cannot go on: {}", reason?),
            };
            interruption.note();
            say(match pause {
                Pause::Signal(_) => "saving the job; another interruption ends this at once",
                Pause::Preemption => {
                    "saving the job, since the cloud is about to take this machine back"
                }
                Pause::TimeLimit => "saving the job, since Slurm's time limit is near",
            });
            let save = async {
                let unsaved = halt.halt(Vec::new(), grace).await?;
                anyhow::Ok((unsaved, halt.job(JOB).await?))
            };
            let saved = tokio::select! {
                saved = timeout(grace + PATIENCE, save) => saved.ok().and_then(Result::ok).ok_or("the dispatcher has not answered"),
                () = relay.second_interruption() => Err("it was interrupted"),
            };
            if saved.as_ref().is_ok_and(|(_, job)| job.state.has_ended()) {
                // What is left is to print, which a third party may hold up.
                relay.second_interruption().await;
            }
            Ok((pause, saved))
        };
        let (pause, saved) = tokio::select! {
            status = following.run(client) => {
                let status = printing.status(status?.unwrap_or(exit_status::GAVE_UP));
                if !self.kept.has_ended() {
                    fetch::at_the_end(client, JOB, &spec).await?;
                }
                self.ended = Some(spec);
                return Report::write_all(reports, client, JOB).await.map(|()| status);
            }
            paused = pausing => paused?,
        };
        printing.let_go().await;
        let (cause, count) = match &saved {
            Ok((unsaved, job)) => (unsaved.first().map(|(_, cause)| &cause[..]), job.savepoints),
            Err(cause) => (Some(*cause), savepoints),
        };
        let place = if count > 0 {
            "its last savepoint"
        } else {
            "its start, or any savepoint that it has"
        };
        match cause {
            None => say("the job is saved: the same command goes on with it"),
            Some(cause) => say(format_args!(
                "the job has not been saved now, since {cause}: the same command goes on from {place}"
            )),
        }
        if saved.is_ok() {
            Report::write_all(reports, &mut halt, JOB).await?;
        }
        self.halt = Some(halt);
        if self.options.requeue && pause == Pause::TimeLimit {
            self.is_to_be_requeued = count > savepoints;
            if !self.is_to_be_requeued {
                say("it is not requeued, since this allocation has brought it no savepoint");
            }
        }
        Ok(if let Pause::Signal(number) = pause {
            status_after(number)
        } else {
            exit_status::PAUSED
        })
    }

    async fn resume(&self, client: &mut Client) -> Result<Feed> {
        let feed = Feed::after_stored(client, JOB).await?;
        let JobStatus { state, reason, .. } = client.job(JOB).await?;
        if state.has_ended() {
            let directory = self.options.state.clone().unwrap_or_default();
            say(format_args!(
                "the job has ended before, and this is its stored output: remove {} to run it anew",
                directory.display()
            ));
        } else {
            say("going on with the job, whose output follows from its beginning");
        }
        match (state, reason) {
            (JobState::Suspended, _) => client.command(Request::Resume(JOB)).await?,
            (JobState::Pending, Some(reason)) => say(format_args!("the job waits: {reason}")),
            _ => {}
        }
        Ok(feed)
    }

    /// Returns the time that is left.
    async fn until_near_the_limit(&self) -> Duration {
        if let Some(job) = SlurmJob::around() {
            match job.until_near_its_limit(self.grace_ms.map(Duration::from_millis)).await {
                Ok(left) => return left,
                Err(error) => say(format_args!(
                    "Slurm's time limit is not known, so no savepoint is timed for it: {error:#}"
                )),
            }
        }
        std::future::pending().await
    }

    /// To be called when the cluster has stopped.
    pub async fn finish(mut self) -> Result<()> {
        if let Some(spec) = &self.ended {
            private::remove_remains(spec);
            self.kept.close()?;
        }
        let job = SlurmJob::around().filter(|_| self.is_to_be_requeued);
        // The next allocation may begin before this process has gone.
        drop(self);
        if let Some(job) = job {
            say("requeueing the job");
            job.requeue().await?;
        }
        Ok(())
    }
}

fn now_ms() -> Result<u64> {
    Ok(SystemTime::UNIX_EPOCH.elapsed()?.as_millis() as u64)
}

/// After Ctrl-C, a loop that repeats the command at status 75 must stop.
pub fn status_after(signal: i32) -> i32 {
    if signal == SIGINT { exit_status::SIGNAL + signal } else { exit_status::PAUSED }
}

/// Returns the reason. It is something that the user must put right, such as a file that is missing on this host.
async fn until_suspended(client: &mut Client) -> Result<String> {
    while client.history(Some(JOB)).await?.iter().all(|job| job.state != JobState::Suspended) {
        sleep(POLL).await;
    }
    Ok(client.job(JOB).await?.reason.unwrap_or_default())
}
