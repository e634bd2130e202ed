//! `cmde logs`

use clap::Args;
use cmde_protocol::JobId;
use cmde_protocol::status::EventKind;

use crate::client::{ClusterOption, job_id};
use crate::follow::Following;
use crate::outcome::Outcome;

#[derive(Args)]
pub struct Arguments {
    #[arg(value_parser = job_id)]
    id: JobId,
    /// Go on printing until the job ends
    #[arg(short, long)]
    follow: bool,
    #[command(flatten)]
    cluster: ClusterOption,
}

pub async fn run(Arguments { id, follow, cluster }: Arguments) -> Outcome {
    // Stored output is cut back for a new attempt. What is on a terminal already cannot be.
    let tells: fn(EventKind) -> bool = match follow {
        true => |kind| matches!(kind, EventKind::NewAttempt | EventKind::ReplayDiffers),
        false => |kind| kind == EventKind::ReplayDiffers,
    };
    Following { job: id, prints_output: true, tells, feeds_input: false, to_the_end: follow }
        .run(&mut cluster.connect().await?)
        .await?;
    Ok(0)
}
