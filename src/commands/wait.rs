//! `cmde wait`

use cmde_client::OneJob;
use cmde_client::follow::until_ended;
use cmde_client::outcome::Outcome;

pub async fn run(OneJob { id, cluster }: OneJob) -> Outcome {
    until_ended(&mut cluster.connect().await?, id, true).await
}
