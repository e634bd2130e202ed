//! `cmde wait`, `cancel`, `suspend`, `resume` and `purge`

use cmde_client::OneJob;
use cmde_client::follow::{Following, until_ended};
use cmde_client::outcome::Outcome;
use cmde_protocol::client::Request;

pub async fn wait(OneJob { id, cluster }: OneJob) -> Outcome {
    until_ended(&mut cluster.connect().await?, id, true).await
}

/// Returns when the job has ended, so that a script can rely on that.
pub async fn cancel(OneJob { id, cluster }: OneJob) -> Outcome {
    let mut client = cluster.connect().await?;
    client.command(Request::Cancel(id)).await?;
    Following::new(id, |_| false).run(&mut client).await?;
    Ok(0)
}

/// Returns when the job is saved, so that a script may then stop the cluster.
pub async fn suspend(OneJob { id, cluster }: OneJob) -> Outcome {
    cluster.connect().await?.command(Request::Suspend(id)).await.map(|()| 0)
}

pub async fn resume(OneJob { id, cluster }: OneJob) -> Outcome {
    cluster.connect().await?.command(Request::Resume(id)).await.map(|()| 0)
}

pub async fn purge(OneJob { id, cluster }: OneJob) -> Outcome {
    cluster.connect().await?.command(Request::Purge(id)).await.map(|()| 0)
}
