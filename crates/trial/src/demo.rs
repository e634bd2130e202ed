//! Runs Laplace with no fault and then with two, and tells what happens.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use cmde_allocation::cluster::private::PrivateCluster;
use cmde_client::outcome::{Outcome, print};
use cmde_client::{Client, Heard};
use cmde_protocol::JobId;
use cmde_protocol::client::{Follow, Reply, Request};
use cmde_protocol::job::{JobSpec, Program, Recovery, Route};
use cmde_protocol::status::{EventKind, JobStatus, RankStatus};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

const RANKS: u32 = 4;
/// Two executors hold the job, and the third stands by.
const SLOTS: [u32; 3] = [2; 3];
/// The job has to outlast its faults on any machine, so a short trial sets its length.
const TRIAL_SIZE: u32 = 11;
const JOB_SECONDS: f64 = 3.0;
const CHECKPOINT_EVERY_MS: u64 = 200;
/// Lets messages arrive after an image, so that there are some to replay.
const KILL_DELAY: Duration = Duration::from_millis(60);
const POLL: Duration = Duration::from_millis(10);

pub async fn run(interruption: impl Future<Output = i32>) -> Outcome {
    let (cluster, mut client) = PrivateCluster::start(2, 2, SLOTS, None, None).await?;
    let outcome = tokio::select! {
        told = tell(&mut client) => told.map(|()| 0),
        status = interruption => Ok(status),
    };
    cluster.stop().await;
    outcome
}

async fn tell(client: &mut Client) -> Result<()> {
    print(
        "Started a dispatcher, 2 channel memories, 2 checkpoint servers and 3 executors, each a process.",
    )?;
    let began = Instant::now();
    let trial = client.submit(laplace(TRIAL_SIZE)).await?;
    field(client, trial).await?;
    // Sweeps go with the square of the size. An odd size has a point at the centre.
    let growth = (JOB_SECONDS / began.elapsed().as_secs_f64()).sqrt().clamp(2.0, 10.0);
    let size = (f64::from(TRIAL_SIZE) * growth) as u32 | 1;
    let (spec, sweeps) = (laplace(size), sweeps_to_converge(size));
    let calm = client.submit(spec.clone()).await?;
    let expected = field(client, calm).await?;
    print(format_args!(
        "Laplace, {size} x {size} points, {sweeps} sweeps on {RANKS} ranks, each message through a channel memory.\nWith no fault: {expected}"
    ))?;

    print("The same again, with faults:")?;
    let mut story = Story { job: client.submit(spec).await?, client, events_told: 0 };
    let before =
        story.until(|job| job.ranks.get(1).is_some_and(|rank| rank.checkpoints > 0)).await?;
    let pid = before.ranks[1].pid.context("rank 1 has no process")?;
    strike(pid, "rank 1").await?;
    let is_back = |rank: &RankStatus| rank.incarnation > 1 && rank.pid.is_some();
    let between = story
        .until(|job| is_back(&job.ranks[1]) && job.ranks.iter().all(|rank| rank.checkpoints > 1))
        .await?;
    let victim = between.ranks[3].executor.clone().context("rank 3 has no executor")?;
    let components = story.client.status(None).await?.components;
    let executor =
        components.iter().find(|one| one.id == victim).context("the executor has gone")?;
    strike(executor.pid, &format!("executor {victim}")).await?;
    let after = story
        .until(|job| is_back(&job.ranks[3]) && job.ranks.iter().all(|rank| rank.pid.is_some()))
        .await?;
    for (then, now) in before.ranks.iter().zip(&after.ranks) {
        if then.pid == now.pid {
            let (rank, pid) = (now.rank, now.pid.unwrap_or(0));
            print(format_args!("  rank {rank} kept its process, {pid}, and redid nothing"))?;
        }
    }

    let found = field(story.client, story.job).await?;
    ensure!(found == expected, "the field differs: {found}");
    print(format_args!("With faults: {found}\nThe two fields are the same, bit for bit."))
}

/// Enough for the digits that are printed, and no more: a field that has stopped changing would
/// hide a wrong recovery from its hash.
fn sweeps_to_converge(size: u32) -> u32 {
    4 * (size + 1).pow(2)
}

fn laplace(size: u32) -> JobSpec {
    let options = format!("--size {size} --sweeps {} --json", sweeps_to_converge(size));
    JobSpec {
        arguments: options.split(' ').map(Into::into).collect(),
        checkpoint_every_ms: Some(CHECKPOINT_EVERY_MS),
        route: Route::Channel,
        recovery: Recovery::Rank,
        ..JobSpec::new("laplace".into(), Program::Builtin("laplace".into()), RANKS)
    }
}

async fn strike(pid: u32, victim: &str) -> Result<()> {
    tokio::time::sleep(KILL_DELAY).await;
    print(format_args!("  kill -9 {pid}, which is {victim}"))?;
    kill(Pid::from_raw(pid as i32), Signal::SIGKILL).context("the process had ended already")
}

struct Story<'a> {
    client: &'a mut Client,
    job: JobId,
    events_told: usize,
}

impl Story<'_> {
    /// Tells of recoveries as they happen, until the job is as `is_ready` wants it.
    async fn until(&mut self, is_ready: impl Fn(&JobStatus) -> bool) -> Result<JobStatus> {
        loop {
            let job = self.client.job(self.job).await?;
            let told = std::mem::replace(&mut self.events_told, job.events.len());
            for event in job.events.iter().skip(told) {
                ensure!(event.kind != EventKind::NewAttempt, "{}", event.message);
                print(format_args!("  {}", event.message))?;
            }
            if job.exit_code.is_some() {
                bail!("the job ended before all faults were injected");
            }
            if !job.ranks.is_empty() && is_ready(&job) {
                return Ok(job);
            }
            tokio::time::sleep(POLL).await;
        }
    }
}

/// Waits for a job, and describes its field by the hash of every bit of it.
async fn field(client: &mut Client, job: JobId) -> Result<String> {
    let (mut output, mut follow) =
        (Vec::new(), Follow { job, output: Some(0), wait: true, ..Follow::default() });
    loop {
        client.send(Request::Follow(follow.clone()));
        let Heard::Reply(Reply::Update(update, revision)) = client.hear().await? else { continue };
        if let Some([stdout, stderr]) = revision.withdrawn_to {
            output.truncate((stdout + stderr) as usize);
        }
        output.extend(update.output.iter().flat_map(|(_, text)| text));
        follow.advance(&update, &revision);
        match update.exit_code {
            None => {}
            Some(0) => break,
            Some(_) => {
                bail!("the job failed: {}", client.job(job).await?.reason.unwrap_or_default())
            }
        }
    }
    let result: serde_json::Value = serde_json::from_slice(&output)?;
    let field = result["centre_volts"].as_f64().zip(result["field_hash"].as_str());
    let (volts, hash) = field.context("the job printed no field")?;
    Ok(format!("{volts:.4} V at the centre, field {hash}"))
}
