//! `cmde status`

use std::collections::BTreeMap;
use std::io::{self, IsTerminal};

use anyhow::Result;
use clap::Args;
use cmde_client::outcome::{Outcome, print};
use cmde_client::signals;
use cmde_client::table::{printable, spelling};
use cmde_client::{Client, ClusterOption, progress, summary};
use cmde_protocol::JobId;
use cmde_protocol::status::Status;
use cmde_web::view::tables;

/// How many ended jobs, ranks and events a redrawn screen shows.
const ROWS_WATCHED: usize = 8;

#[derive(Args)]
pub struct Arguments {
    /// Show this job's ranks and events
    id: Option<JobId>,
    #[arg(long)]
    json: bool,
    /// Keep showing it, until the job ends; if piped, print a line for each change
    #[arg(short, long)]
    watch: bool,
    #[command(flatten)]
    cluster: ClusterOption,
}

pub async fn run(Arguments { id, json, watch, cluster }: Arguments) -> Outcome {
    let mut client = cluster.connect().await?;
    if watch {
        return tokio::select! {
            outcome = keep_showing(&mut client, id, json) => outcome.map(|()| 0),
            status = signals::interruption()? => {
                progress::clear();
                Ok(status)
            }
        };
    }
    let status = client.status(id).await?;
    print(if json { serde_json::to_string_pretty(&status)? } else { in_tables(&status, id) })?;
    Ok(0)
}

fn in_tables(Status { components, jobs }: &Status, id: Option<JobId>) -> String {
    let all = match id.and(jobs.first()) {
        Some(job) if job.tasks.is_some() => vec![tables::jobs(jobs), tables::events(job)],
        Some(job) => vec![tables::jobs(jobs), tables::ranks(&job.ranks), tables::events(job)],
        None => {
            let mut components = components.clone();
            components.sort_by_key(|one| one.role);
            vec![tables::components(&components), tables::jobs(jobs)]
        }
    };
    Vec::from_iter(all.iter().map(ToString::to_string)).join("\n\n")
}

/// What is of most interest, for a screen.
fn at_a_glance(mut status: Status, id: Option<JobId>) -> String {
    status.components.retain(|one| !one.state.is_gone());
    let open = status.jobs.iter().filter(|job| !job.state.has_ended());
    let lines = open.take(id.map_or(ROWS_WATCHED, |_| 1)).map(|job| summary::live(job) + "\n");
    let lines = String::from_iter(lines);
    let mut surplus =
        status.jobs.iter().filter(|job| job.state.has_ended()).count().saturating_sub(ROWS_WATCHED);
    status.jobs.retain(|job| {
        let is_dropped = surplus > 0 && job.state.has_ended();
        surplus -= usize::from(is_dropped);
        !is_dropped
    });
    for job in &mut status.jobs {
        job.ranks.sort_by_key(|rank| matches!(summary::activity(rank), "computing" | "finished"));
        job.ranks.truncate(ROWS_WATCHED);
        job.events.drain(..job.events.len().saturating_sub(ROWS_WATCHED));
    }
    lines + "\n" + &in_tables(&status, id)
}

/// Lines for a pipe, each with the id of the job or component that it is about.
fn plain_lines(
    status: &Status,
    id: Option<JobId>,
    told: &BTreeMap<String, String>,
) -> Vec<(String, String)> {
    let components = status
        .components
        .iter()
        .filter(|one| id.is_none() && (!one.state.is_gone() || told.contains_key(&one.id)));
    let components = components.map(|one| {
        let line = format!("{} on {} is {}", one.id, one.host, spelling(one.state));
        (one.id.clone(), printable(&line))
    });
    let jobs = status.jobs.iter().take(id.map_or(usize::MAX, |_| 1));
    components.chain(jobs.map(|job| (job.id.clone(), summary::plain(job)))).collect()
}

async fn keep_showing(client: &mut Client, id: Option<JobId>, json: bool) -> Result<()> {
    let redraws = !json && io::stdout().is_terminal() && progress::is_possible();
    let mut told = BTreeMap::new();
    loop {
        let status = client.status(id).await?;
        let has_ended = id.and(status.jobs.first()).is_some_and(|job| job.state.has_ended());
        let lines = match (json, redraws) {
            (true, _) => vec![(String::new(), serde_json::to_string(&status)?)],
            (_, false) => plain_lines(&status, id, &told),
            _ if has_ended => {
                progress::clear();
                return print(in_tables(&status, id));
            }
            _ => {
                progress::show(&at_a_glance(status, id));
                Vec::new()
            }
        };
        for (subject, line) in lines {
            if told.get(&subject) != Some(&line) {
                print(&line)?;
                told.insert(subject, line);
            }
        }
        if has_ended {
            return Ok(());
        }
        tokio::time::sleep(progress::PERIOD).await;
    }
}
