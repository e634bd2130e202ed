//! The tables that the terminal and the page have in common.

use cmde_client::summary::now_ms;
use cmde_client::table::{Table, duration, or_dash, spelling};
use cmde_protocol::status::{ComponentStatus, JobStatus, RankStatus};

use super::timeline::Cost;

pub fn components(components: &[ComponentStatus]) -> Table {
    let rows = components.iter().map(|one| {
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
    Table::new(["COMPONENT", "ROLE", "STATE", "HOST", "PID", "SLOTS", "MEMORY", "LABELS"], rows)
}

pub fn jobs(jobs: &[JobStatus]) -> Table {
    let rows = jobs.iter().map(|job| {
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
                    .map(|at_ms| format!("in {}", duration(at_ms.saturating_sub(now_ms())))),
            ),
            job.attempt.to_string(),
            job.savepoints.to_string(),
            or_dash(job.exit_code),
            reason.unwrap_or_default(),
        ]
    });
    Table::new(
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

pub fn ranks(ranks: &[RankStatus]) -> Table {
    let rows = ranks.iter().map(|rank| {
        let [number, incarnation, images] =
            [rank.rank.into(), rank.incarnation.into(), rank.checkpoints]
                .map(|count: u64| count.to_string());
        [
            number,
            or_dash(rank.executor.as_ref()),
            or_dash(rank.pid),
            incarnation,
            images,
            or_dash(
                rank.image_ms
                    .filter(|_| rank.pid.is_some())
                    .map(|at_ms| duration(now_ms().saturating_sub(at_ms))),
            ),
            rank.channel.join(","),
            rank.reason.clone().or(rank.replaying.then(|| "it replays".into())).unwrap_or_default(),
        ]
    });
    Table::new(
        ["RANK", "EXECUTOR", "PID", "INCARNATION", "IMAGES", "AGE", "CHANNEL", "REASON"],
        rows,
    )
}

pub fn events(job: &JobStatus) -> Table {
    let seconds = |at_ms: u64| {
        format!(
            "{:.1}s",
            at_ms.saturating_sub(job.started_ms.unwrap_or(job.submitted_ms)) as f64 / 1000.0
        )
    };
    Table::new(
        ["TIME", "EVENT"],
        job.events.iter().map(|event| [seconds(event.at_ms), event.message.clone()]),
    )
}

pub const COSTS: [&str; 5] = ["FAULT", "DETECT", "RESTORE", "REPLAY", "LOST WORK"];

pub fn cost(cost: &Cost) -> [String; 5] {
    let [detect, restore, replay] =
        [cost.detect_ms, cost.restore_ms, cost.replay_ms].map(|ms| or_dash(ms.map(duration)));
    [cost.fault.to_string(), detect, restore, replay, duration(cost.lost_work_ms)]
}
