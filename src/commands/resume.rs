//! `cmde resume`

use cmde_client::OneJob;
use cmde_client::outcome::Outcome;
use cmde_protocol::client::Request;

pub async fn run(OneJob { id, cluster }: OneJob) -> Outcome {
    cluster.connect().await?.command(Request::Resume(id)).await?;
    Ok(0)
}
