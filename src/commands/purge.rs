//! `cmde purge`

use cmde_protocol::client::Request;

use crate::client::OneJob;
use crate::outcome::Outcome;

pub async fn run(OneJob { id, cluster }: OneJob) -> Outcome {
    cluster.connect().await?.command(Request::Purge(id)).await?;
    Ok(0)
}
