//! `cmde run`

use std::path::PathBuf;

use clap::Args;
use cmde_allocation::cluster::private::{PrivateCluster, shares};
use cmde_allocation::scheduler::nodes::Allocation;
use cmde_allocation::scheduler::spread::Spread;
use cmde_batch::job::JobOptions;
use cmde_client::follow::{Following, is_news};
use cmde_client::input::Feed;
use cmde_client::outcome::{Outcome, usage};
use cmde_client::printing::{PipeOption, Printing};
use cmde_client::signals::{Attended, Relay};
use cmde_client::{Client, ClusterOption, fetch};
use cmde_protocol::job::{JobSpec, exit_status};

use super::kept_run::{KeptRun, StateOptions};
use super::report::Report;
use crate::builtin;

#[derive(Args)]
pub struct Arguments {
    #[command(flatten)]
    cluster: ClusterOption,
    /// Spread the ranks of a private cluster over this many executors on this machine [default: 1, or one on each node of a Slurm or PBS allocation]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=256))]
    executors: Option<u32>,
    /// Write the job's timeline (*.html, *.svg), its faults (*.scenario), or else its record as JSON; may be repeated
    #[arg(long, value_name = "FILE")]
    report: Vec<PathBuf>,
    #[command(flatten)]
    pub kept: StateOptions,
    #[command(flatten)]
    pub pipe: PipeOption,
    #[command(flatten)]
    pub job: JobOptions,
}

pub async fn run(Arguments { cluster, executors, report, kept, pipe, job }: Arguments) -> Outcome {
    let mut spec = JobSpec { attached: true, ..job.for_a_run()? };
    builtin::check(&spec)?;
    let inputs = job.files.find_inputs(&spec)?;
    for (option, is_given) in
        [("--executors", executors.is_some()), ("--state", kept.state.is_some())]
    {
        if is_given && cluster.path().is_some() {
            return Err(usage(format!(
                "{option} is for a private cluster: drop it, or drop --cluster and CMDE_CLUSTER"
            )));
        }
    }
    let mut kept = KeptRun::open(kept, &mut spec, &job).await?;
    // The reports' files are made now, so that a bad path does not come to light after a day's work.
    let reports = report.into_iter().map(Report::create).collect::<anyhow::Result<_>>()?;
    job.tasking.redirect(&spec)?;
    let mut relay = Relay::catch()?;
    let state = kept.as_ref().map(|run| run.kept.cluster());
    let has_ended = kept.as_ref().is_some_and(|run| run.kept.has_ended());
    let work = async |client: &mut Client, mut spec: JobSpec| {
        let printing = Printing::new(pipe);
        let outcome = match &mut kept {
            Some(run) => {
                let submit = async |client: &mut Client| {
                    let _staging = job.files.settle(&mut spec, inputs, client).await?;
                    client.submit(spec).await
                };
                run.attend(client, submit, printing, reports, &mut relay).await
            }
            None => {
                let _staging = job.files.settle(&mut spec, inputs, client).await?;
                attend(client, spec, printing, reports, &mut relay).await
            }
        };
        outcome.map_err(|error| job.scenario.locate(error))
    };
    let outcome = match cluster.path() {
        Some(path) => work(&mut Client::connect(&path).await?, spec).await,
        None if has_ended => {
            let spec = JobSpec { resources: Default::default(), ..spec };
            PrivateCluster::serve(spec, [], None, state, work).await
        }
        None => on_a_private_cluster(spec, executors, state, work).await,
    };
    if let Some(run) = kept {
        run.finish().await?;
    }
    outcome
}

async fn on_a_private_cluster(
    spec: JobSpec,
    executors: Option<u32>,
    state: Option<PathBuf>,
    work: impl AsyncFnOnce(&mut Client, JobSpec) -> Outcome,
) -> Outcome {
    if executors.is_none()
        && let Some(allocation) = Allocation::around().await?
    {
        let ip = allocation.own_ip()?;
        let on_the_nodes = async |client: &mut Client, spec| {
            let mut spread = Spread::start(allocation, &spec, client).await?;
            let outcome = tokio::select! {
                outcome = work(client, spec) => outcome,
                Err(error) = spread.keep_whole() => Err(error),
            };
            spread.stop(client).await;
            outcome
        };
        return PrivateCluster::serve(spec, [], Some(ip), state, on_the_nodes).await;
    }
    let slots = shares(spec.ranks, spec.resources.cores_per_rank, executors.unwrap_or(1));
    PrivateCluster::serve(spec, slots, None, state, work).await
}

async fn attend(
    client: &mut Client,
    spec: JobSpec,
    printing: Printing,
    reports: Vec<Report>,
    relay: &mut Relay,
) -> Outcome {
    let job = tokio::select! {
        job = client.submit(spec.clone()) => job?,
        status = relay.interruption() => return Ok(status),
    };
    let input = Some(Feed::AsItComes);
    let following =
        Following { printing: Some(printing.clone()), input, ..Following::new(job, is_news) };
    let work = async |client: &mut Client| {
        Ok(printing.status(following.run(client).await?.unwrap_or(exit_status::GAVE_UP)))
    };
    let status = match relay.attend(client, job, false, &printing, work).await? {
        Attended::Ended(status) => status,
        Attended::Left(status) => return Ok(status),
    };
    fetch::at_the_end(client, job, &spec).await?;
    Report::write_all(reports, client, job).await?;
    Ok(status)
}
