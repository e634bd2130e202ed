//! `cmde suspend`

use cmde_client::OneJob;
use cmde_client::outcome::Outcome;
use cmde_protocol::client::Request;

/// Returns when the job is saved, so that a script may then stop the cluster.
pub async fn run(OneJob { id, cluster }: OneJob) -> Outcome {
    cluster.connect().await?.command(Request::Suspend(id)).await?;
    Ok(0)
}
