//! `cmde cancel`

use cmde_protocol::client::Request;

use crate::client::OneJob;
use crate::follow::Following;
use crate::outcome::Outcome;

/// Returns when the job has ended, so that a script can rely on that.
pub async fn run(OneJob { id, cluster }: OneJob) -> Outcome {
    let mut client = cluster.connect().await?;
    client.command(Request::Cancel(id)).await?;
    Following { job: id, printing: None, tells: |_| false, input: None, to_the_end: true }
        .run(&mut client)
        .await?;
    Ok(0)
}
