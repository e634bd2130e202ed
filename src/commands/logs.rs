//! `cmde logs`

use anyhow::Result;
use clap::Args;
use cmde_protocol::JobId;
use cmde_protocol::job::exit_status;
use cmde_protocol::status::EventKind;

use crate::client::{Client, ClusterOption};
use crate::follow::Following;
use crate::outcome::Outcome;

#[derive(Args)]
pub struct Arguments {
    id: JobId,
    /// Go on printing until the job ends
    #[arg(short, long)]
    follow: bool,
    #[command(flatten)]
    cluster: ClusterOption,
}

pub async fn run(Arguments { id, follow, cluster }: Arguments) -> Outcome {
    show(&mut cluster.connect().await?, id, follow).await.map(|()| 0)
}

/// An array's output is that of its tasks, in their order.
pub async fn show(client: &mut Client, id: JobId, follow: bool) -> Result<()> {
    let array = if id.task.is_none() { client.spec(id).await?.array } else { None };
    let Some(array) = array else { return show_one(client, id, follow).await.map(drop) };
    let mut next = 0;
    for task in array.numbers.iter().take_while(|_| follow) {
        next = task + 1;
        let is_cancelled =
            show_one(client, id.with_task(task), true).await? == Some(exit_status::CANCELLED);
        // Of an array that was cancelled, millions may never have begun.
        if is_cancelled && client.job(id).await?.state.has_ended() {
            break;
        }
    }
    for task in client.tasks(id).await?.split_off(&next).into_keys() {
        show_one(client, id.with_task(task), false).await?;
    }
    Ok(())
}

async fn show_one(client: &mut Client, job: JobId, follow: bool) -> Result<Option<i32>> {
    // Stored output is cut back for a new attempt. What is on a terminal already cannot be.
    let tells: fn(EventKind) -> bool = match follow {
        true => |kind| matches!(kind, EventKind::NewAttempt | EventKind::ReplayDiffers),
        false => |kind| kind == EventKind::ReplayDiffers,
    };
    Following { job, prints_output: true, tells, input: None, to_the_end: follow }.run(client).await
}
