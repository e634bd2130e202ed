//! The tables that the terminal and the page have in common.

use cmde_client::summary::now_ms;
use cmde_client::table::{Table, duration, or_dash, spelling};
use cmde_protocol::Rank;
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

const JOBS_HEADING: [&str; 10] = [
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
];

pub fn jobs(jobs: &[JobStatus]) -> Table {
    let rows = jobs.iter().map(|job| {
        let is_stalled = |rank: &&RankStatus| !rank.finished && rank.pid.is_none();
        let stalled = job.ranks.iter().find(is_stalled).filter(|_| job.exit_code.is_none());
        let stall = stalled
            .map(|rank| format!("rank {} waits: {}", rank.rank, or_dash(rank.reason.as_ref())));
        let step = job.step_of.as_ref().map(|script| format!("a run inside job {script}"));
        let reason = job.reason.clone().or(stall).or(job.warnings.first().cloned()).or(step);
        let wait_ms = job.expected_start_ms.map(|at_ms| at_ms.saturating_sub(now_ms()));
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
            or_dash(wait_ms.map(|ms| format!("in {}", duration(ms)))),
            job.attempt.to_string(),
            job.savepoints.to_string(),
            or_dash(job.exit_code),
            reason.unwrap_or_default(),
        ]
    });
    Table::new(JOBS_HEADING, rows)
}

fn peers(ranks: &[u32]) -> String {
    let list = Rank::list(ranks.iter().copied().map(Rank)).replace(' ', "");
    or_dash(Some(list).filter(|list| !list.is_empty()))
}

pub fn ranks(ranks: &[RankStatus]) -> Table {
    let rows = ranks.iter().map(|rank| {
        let image_ms = rank.image_ms.filter(|_| rank.pid.is_some());
        [
            rank.rank.to_string(),
            or_dash(rank.executor.as_ref()),
            or_dash(rank.pid),
            rank.incarnation.to_string(),
            rank.checkpoints.to_string(),
            or_dash(image_ms.map(|at_ms| duration(now_ms().saturating_sub(at_ms)))),
            rank.channel.join(","),
            rank.group.to_string(),
            peers(&rank.direct),
            peers(&rank.relayed),
            rank.reason.clone().or(rank.replaying.then(|| "it replays".into())).unwrap_or_default(),
        ]
    });
    let heading = [
        "RANK",
        "EXECUTOR",
        "PID",
        "INCARNATION",
        "IMAGES",
        "AGE",
        "CHANNEL",
        "GROUP",
        "DIRECT",
        "RELAYED",
        "REASON",
    ];
    Table::new(heading, rows)
}

pub fn events(job: &JobStatus) -> Table {
    let start_ms = job.started_ms.unwrap_or(job.submitted_ms);
    let seconds = |at_ms: u64| format!("{:.1}s", at_ms.saturating_sub(start_ms) as f64 / 1000.0);
    let rows = job.events.iter().map(|event| [seconds(event.at_ms), event.message.clone()]);
    Table::new(["TIME", "EVENT"], rows)
}

pub const COSTS: [&str; 6] = ["FAULT", "DETECT", "RESTORE", "REPLAY", "LOST WORK", "WENT BACK"];

pub fn cost(cost: &Cost) -> [String; 6] {
    let [detect, restore, replay] =
        [cost.detect_ms, cost.restore_ms, cost.replay_ms].map(|ms| or_dash(ms.map(duration)));
    let went_back =
        or_dash(Some(Rank::list(cost.went_back.iter().copied())).filter(|ranks| !ranks.is_empty()));
    [cost.fault.to_string(), detect, restore, replay, duration(cost.lost_work_ms), went_back]
}
