//! `cmde purge`

use cmde_client::OneJob;
use cmde_client::outcome::Outcome;
use cmde_protocol::client::Request;

pub async fn run(OneJob { id, cluster }: OneJob) -> Outcome {
    cluster.connect().await?.command(Request::Purge(id)).await?;
    Ok(0)
}
