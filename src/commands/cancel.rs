//! `cmde cancel`

use cmde_client::OneJob;
use cmde_client::follow::Following;
use cmde_client::outcome::Outcome;
use cmde_protocol::client::Request;

/// Returns when the job has ended, so that a script can rely on that.
pub async fn run(OneJob { id, cluster }: OneJob) -> Outcome {
    let mut client = cluster.connect().await?;
    client.command(Request::Cancel(id)).await?;
    Following { job: id, printing: None, tells: |_| false, input: None, to_the_end: true }
        .run(&mut client)
        .await?;
    Ok(0)
}
