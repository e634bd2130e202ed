//! `cmde run`

use std::path::PathBuf;

use clap::Args;
use cmde_allocation::cluster::private::{PrivateCluster, shares};
use cmde_allocation::scheduler::nodes::Allocation;
use cmde_allocation::scheduler::spread::Spread;
use cmde_batch::job::JobOptions;
use cmde_client::follow::{Feed, Following, is_news};
use cmde_client::outcome::{Outcome, usage};
use cmde_client::printing::{PipeOption, Printing};
use cmde_client::signals::{Attended, Relay};
use cmde_client::{Client, ClusterOption, fetch};
use cmde_protocol::job::{JobSpec, exit_status};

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
    pub pipe: PipeOption,
    #[command(flatten)]
    pub job: JobOptions,
}

pub async fn run(Arguments { cluster, executors, report, pipe, job }: Arguments) -> Outcome {
    let spec = JobSpec { attached: true, ..job.for_a_run()? };
    builtin::check(&spec)?;
    let inputs = job.files.find_inputs(&spec)?;
    if cluster.path().is_some() && executors.is_some() {
        return Err(usage(
            "--executors is for a private cluster: drop it, or drop --cluster and CMDE_CLUSTER",
        ));
    }
    // The reports' files are made now, so that a bad path does not come to light after a day's work.
    let reports = report.into_iter().map(Report::create).collect::<anyhow::Result<_>>()?;
    job.tasking.redirect(&spec)?;
    let relay = Relay::catch()?;
    let (ranks, cores) = (spec.ranks, spec.resources.cores_per_rank);
    let work = async |client: &mut Client, mut spec: JobSpec| {
        let _staging = job.files.settle(&mut spec, inputs, client).await?;
        attend(client, spec, Printing::new(pipe), reports, relay)
            .await
            .map_err(|error| job.scenario.locate(error))
    };
    if let Some(path) = cluster.path() {
        return work(&mut Client::connect(&path).await?, spec).await;
    }
    if executors.is_none()
        && let Some(allocation) = Allocation::around().await?
    {
        let ip = allocation.own_ip()?;
        let on_the_nodes = async |client: &mut Client, spec| {
            let mut spread = Spread::start(allocation, ranks, cores, client).await?;
            let outcome = tokio::select! {
                outcome = work(client, spec) => outcome,
                Err(error) = spread.keep_whole() => Err(error),
            };
            spread.stop(client).await;
            outcome
        };
        return PrivateCluster::serve(spec, [], Some(ip), on_the_nodes).await;
    }
    PrivateCluster::serve(spec, shares(ranks, cores, executors.unwrap_or(1)), None, work).await
}

async fn attend(
    client: &mut Client,
    spec: JobSpec,
    printing: Printing,
    reports: Vec<Report>,
    mut relay: Relay,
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
