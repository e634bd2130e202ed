//! `cmde status`

use clap::Args;
use cmde_protocol::JobId;
use cmde_protocol::status::{JobStatus, Status};

use crate::client::ClusterOption;
use crate::outcome::{Outcome, print};
use crate::table::{duration, or_dash, spelling, table};

#[derive(Args)]
pub struct Arguments {
    /// Show this job's ranks and events
    id: Option<JobId>,
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    cluster: ClusterOption,
}

pub async fn run(Arguments { id, json, cluster }: Arguments) -> Outcome {
    let status = cluster.connect().await?.status(id).await?;
    let tables = match (id, status.jobs.first()) {
        _ if json => vec![serde_json::to_string_pretty(&status)?],
        (Some(_), Some(job)) if job.tasks.is_some() => vec![jobs(&status), events(job)],
        (Some(_), Some(job)) => vec![jobs(&status), ranks(job), events(job)],
        _ => vec![components(&status), jobs(&status)],
    };
    print(tables.join("\n\n"))?;
    Ok(0)
}

fn components(status: &Status) -> String {
    let rows = status.components.iter().map(|one| {
        [
            one.id.clone(),
            one.role.to_string(),
            spelling(one.state),
            one.host.clone(),
            one.pid.to_string(),
            or_dash(one.slots),
            or_dash(one.memory_bytes.map(|bytes| format!("{}M", bytes >> 20))),
            one.labels.join(","),
        ]
    });
    table(["COMPONENT", "ROLE", "STATE", "HOST", "PID", "SLOTS", "MEMORY", "LABELS"], rows)
}

fn jobs(status: &Status) -> String {
    let now_ms = std::time::UNIX_EPOCH.elapsed().map_or(0, |now| now.as_millis() as u64);
    let rows = status.jobs.iter().map(|job| {
        let stalled = job
            .ranks
            .iter()
            .find(|rank| job.exit_code.is_none() && !rank.finished && rank.pid.is_none());
        let reason = job
            .reason
            .clone()
            .or(stalled
                .map(|rank| format!("rank {} waits: {}", rank.rank, or_dash(rank.reason.as_ref()))))
            .or(job.warnings.first().cloned())
            .or(job.step_of.as_ref().map(|script| format!("a run inside job {script}")));
        let tasks = job.tasks.map(|tasks| match tasks.failed {
            0 => format!("{}/{}", tasks.completed, tasks.total),
            failed => format!("{}/{}, {failed} failed", tasks.completed, tasks.total),
        });
        [
            job.id.clone(),
            job.name.clone(),
            job.account.clone(),
            spelling(job.state),
            or_dash(tasks),
            or_dash(
                job.expected_start_ms
                    .map(|at_ms| format!("in {}", duration(at_ms.saturating_sub(now_ms)))),
            ),
            job.attempt.to_string(),
            job.savepoints.to_string(),
            or_dash(job.exit_code),
            reason.unwrap_or_default(),
        ]
    });
    table(
        [
            "JOB",
            "NAME",
            "ACCOUNT",
            "STATE",
            "TASKS",
            "STARTS",
            "ATTEMPT",
            "SAVEPOINTS",
            "EXIT",
            "REASON",
        ],
        rows,
    )
}

fn ranks(job: &JobStatus) -> String {
    let rows = job.ranks.iter().map(|rank| {
        let [number, incarnation, images] =
            [rank.rank.into(), rank.incarnation.into(), rank.checkpoints]
                .map(|count: u64| count.to_string());
        [
            number,
            or_dash(rank.executor.as_ref()),
            or_dash(rank.pid),
            incarnation,
            images,
            rank.channel.join(","),
            rank.reason.clone().unwrap_or_default(),
        ]
    });
    table(["RANK", "EXECUTOR", "PID", "INCARNATION", "IMAGES", "CHANNEL", "REASON"], rows)
}

fn events(job: &JobStatus) -> String {
    let seconds =
        |at_ms: u64| format!("{:.1}s", at_ms.saturating_sub(job.submitted_ms) as f64 / 1000.0);
    table(
        ["TIME", "EVENT"],
        job.events.iter().map(|event| [seconds(event.at_ms), event.message.clone()]),
    )
}
