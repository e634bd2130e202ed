//! `cmde wait`, `cancel`, `suspend`, `resume` and `purge`

use clap::Args;
use cmde_batch::job::spellings;
use cmde_client::OneJob;
use cmde_client::follow::{Following, until_ended};
use cmde_client::outcome::Outcome;
use cmde_protocol::client::Request;
use cmde_protocol::conduct::{Reach, Signal};

#[derive(Args)]
pub struct Cancel {
    #[command(flatten)]
    job: OneJob,
    /// Only send this signal, to its ranks or a script's steps; KILL ends it with no grace
    #[arg(short, long, value_name = "SIGNAL", value_parser = spellings::signal)]
    signal: Option<i32>,
    /// Send it to a script's shell instead
    #[arg(short, long, requires = "signal")]
    batch: bool,
    /// Send it to all of a script's processes, and to its steps
    #[arg(short, long, requires = "signal", conflicts_with = "batch")]
    full: bool,
}

pub async fn wait(OneJob { id, cluster }: OneJob) -> Outcome {
    until_ended(&mut cluster.connect().await?, id, true).await
}

/// Returns when the job has ended, so that a script can rely on that.
pub async fn cancel(
    Cancel { job: OneJob { id, cluster }, signal, batch, full }: Cancel,
) -> Outcome {
    let mut client = cluster.connect().await?;
    let reach = if full {
        Reach::All
    } else if batch {
        Reach::Shell
    } else {
        Reach::Steps
    };
    let sent = signal.map(|number| Signal {
        number,
        reach,
        is_last: false,
        ticket: cmde_transport::random(),
    });
    client.command(sent.map_or(Request::Cancel(id), |signal| Request::Signal(id, signal))).await?;
    if signal.is_none_or(|number| number == Signal::KILL) {
        Following::new(id, |_| false).run(&mut client).await?;
    }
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
