//! `cmde chaos`

use clap::Args;
use cmde_batch::job::faults::ScenarioOption;
use cmde_client::ClusterOption;
use cmde_client::outcome::Outcome;
use cmde_protocol::JobId;
use cmde_protocol::chaos::Fault;
use cmde_protocol::client::Request;

#[derive(Args)]
pub struct Arguments {
    /// Faults such as kill:rank=1, pause:ex-2/for=3s or kill:executor/mtbf=1m; their times count from now
    #[arg(value_name = "SPEC", value_delimiter = ',', required_unless_present = "scenario")]
    faults: Vec<Fault>,
    #[command(flatten)]
    scenario: ScenarioOption,
    /// The job that they are for; none strikes after its end [default: the one that runs]
    #[arg(long, value_name = "ID")]
    job: Option<JobId>,
    #[command(flatten)]
    cluster: ClusterOption,
}

pub async fn run(Arguments { faults, scenario, job, cluster }: Arguments) -> Outcome {
    let request =
        Request::Chaos { job, faults: scenario.with(&faults)?, ticket: cmde_transport::random() };
    cluster.connect().await?.command(request).await.map_err(|error| scenario.locate(error))?;
    Ok(0)
}
