//! `scancel` and `scontrol` inside a script. They act on the jobs of the script's account.

use std::ffi::OsString;

use anyhow::Result;
use cmde_client::outcome::{Outcome, failure, print, usage};
use cmde_client::srun::{ask, draw_ticket};
use cmde_protocol::JobId;
use cmde_protocol::conduct::{Reach, Signal};
use cmde_protocol::step::{Errand, Queue, Queued};

use super::hostlist;
use super::options::{self, Table};
use super::squeue::{clock, field, is_chosen};
use crate::job::spellings;

const OF_SCANCEL: Table =
    "b:batch f:full jobname= me n:name= p:partition= Q:quiet s:signal= t:state= u:user= v:verbose";
const FILTERS: [&str; 6] = ["jobname", "me", "name", "partition", "state", "user"];

fn id_of(word: &str) -> Result<JobId> {
    word.parse().map_err(|_| {
        usage(format!(
            "`{word}` is no job's id: give one such as 7 or 7_3, and signal a step through its srun"
        ))
    })
}

pub fn scancel(words: Vec<OsString>) -> Outcome {
    let (mut words, mut given, mut ids) = (words.into_iter().peekable(), Vec::new(), Vec::new());
    while words.peek().is_some() {
        given.extend(options::parse(&[OF_SCANCEL], &mut words).map_err(usage)?);
        let list = words.next().unwrap_or_default();
        for word in list.to_string_lossy().split(',').filter(|word| !word.is_empty()) {
            ids.push(id_of(word)?);
        }
    }
    let has = |option| given.iter().any(|(name, _)| *name == option);
    if FILTERS.into_iter().any(has) {
        let is_named = |job: &Queued| {
            ids.is_empty()
                || ids.iter().any(|id| {
                    [job.id, JobId::new(job.id.number), JobId::new(job.id.as_number())].contains(id)
                })
        };
        let jobs = ask::<Queue>(Errand::Queue(None))?
            .jobs
            .into_iter()
            .filter(|job| is_named(job) && is_chosen(job, &given));
        ids = jobs.map(|job| job.id).collect();
    } else if ids.is_empty() {
        return Err(usage("scancel needs a job: give its id, or --name"));
    }
    let named =
        given.iter().rfind(|(name, _)| *name == "signal").and_then(|(_, signal)| signal.as_deref());
    let reach = if has("full") {
        Reach::All
    } else if has("batch") {
        Reach::Shell
    } else {
        Reach::Steps
    };
    let signal = match named.map(spellings::signal).transpose().map_err(usage)? {
        Some(number) => Signal { number, reach, is_last: false, ticket: draw_ticket()?.0 },
        None => Signal::last(Signal::TERM),
    };
    // This script goes last, since its end is this command's.
    let own = std::env::var("SLURM_JOB_ID").ok();
    ids.sort_by_key(|id| own == Some(id.as_number().to_string()));
    ids.into_iter().try_for_each(|id| ask(Errand::Signal(id, signal))).map(|()| 0)
}

fn show(job: &Queued) -> Result<()> {
    let [id, name, user, state, partition, nodes, command, directory] =
        ['A', 'j', 'u', 'T', 'P', 'N', 'o', 'Z'].map(|letter| field(job, letter));
    let (run, limit) = (clock(Some(job.run_ms), true), clock(job.limit_ms, true));
    print(format_args!(
        "JobId={id} JobName={name}\n   UserId={user}({})\n   JobState={state}\n   RunTime={run} TimeLimit={limit}\n   Partition={partition}\n   NodeList={nodes}\n   NumNodes={} NumCPUs={}\n   Command={command}\n   WorkDir={directory}\n",
        nix::unistd::getuid(),
        job.nodes,
        job.cores
    ))
}

pub fn scontrol(words: Vec<OsString>) -> Outcome {
    let words = Vec::from_iter(words.iter().map(|word| word.to_string_lossy()));
    let own_nodes = std::env::var("SLURM_JOB_NODELIST").unwrap_or_default();
    match &Vec::from_iter(
        words
            .iter()
            .map(|word| &word[..])
            .filter(|word| !["-d", "-dd", "--details"].contains(word)),
    )[..]
    {
        ["show", what @ ("hostname" | "hostnames" | "hostlist"), list @ ..] => {
            let names = hostlist::expand(&if list.is_empty() { own_nodes } else { list.join(",") })
                .map_err(usage)?;
            print(names.join(if *what == "hostlist" { "," } else { "\n" }))?
        }
        ["show", "job" | "jobid" | "jobs"] => {
            ask::<Queue>(Errand::Queue(None))?.jobs.iter().try_for_each(show)?
        }
        ["show", "job" | "jobid" | "jobs", word] => {
            let (mut jobs, given) = (
                ask::<Queue>(Errand::Queue(Some(id_of(word)?)))?.jobs,
                [("jobs", Some(word.to_string()))],
            );
            jobs.retain(|job| is_chosen(job, &given));
            jobs.first().ok_or_else(|| failure(1, format!("there is no job {word}")))?;
            jobs.iter().try_for_each(show)?
        }
        ["release", list] => {
            list.split(',').try_for_each(|word| ask::<()>(Errand::Release(id_of(word)?)))?
        }
        _ => {
            return Err(usage(
                "cmde's scontrol has `show hostnames`, `show hostlist`, `show job` and `release`: to run a job again, use sbatch",
            ));
        }
    }
    Ok(0)
}
