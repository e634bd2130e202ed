//! `cmde wait`

use clap::Args;
use cmde_protocol::JobId;
use cmde_protocol::job::exit_status;
use cmde_protocol::status::EventKind;

use crate::client::{ClusterOption, job_id};
use crate::follow::Following;
use crate::outcome::Outcome;

#[derive(Args)]
pub struct Arguments {
    #[arg(value_parser = job_id)]
    id: JobId,
    #[command(flatten)]
    cluster: ClusterOption,
}

pub async fn run(Arguments { id, cluster }: Arguments) -> Outcome {
    let tells = |kind| matches!(kind, EventKind::Failed | EventKind::Cancelled);
    let following =
        Following { job: id, prints_output: false, tells, feeds_input: false, to_the_end: true };
    Ok(following.run(&mut cluster.connect().await?).await?.unwrap_or(exit_status::GAVE_UP))
}
