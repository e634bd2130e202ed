//! `cmde cancel`

use clap::Args;
use cmde_protocol::JobId;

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

/// Returns when the job has ended, so that a script can rely on that.
pub async fn run(Arguments { id, cluster }: Arguments) -> Outcome {
    let mut client = cluster.connect().await?;
    client.cancel(id).await?;
    Following {
        job: id,
        prints_output: false,
        tells: |_| false,
        feeds_input: false,
        to_the_end: true,
    }
    .run(&mut client)
    .await?;
    Ok(0)
}
