//! `cmde logs`

use anyhow::Result;
use clap::Args;
use cmde_protocol::JobId;
use cmde_protocol::job::exit_status;
use cmde_protocol::status::EventKind;

use crate::client::{Client, ClusterOption};
use crate::follow::Following;
use crate::outcome::Outcome;
use crate::printing::{PipeOption, Printing};

#[derive(Args)]
pub struct Arguments {
    id: JobId,
    /// Go on printing until the job ends
    #[arg(short, long)]
    follow: bool,
    #[command(flatten)]
    pipe: PipeOption,
    #[command(flatten)]
    cluster: ClusterOption,
}

pub async fn run(Arguments { id, follow, pipe, cluster }: Arguments) -> Outcome {
    // What is stored by now is all that is asked for, so there is no savepoint to wait for.
    let printing = Printing::new(PipeOption { unbuffered: pipe.unbuffered || !follow });
    show(&mut cluster.connect().await?, id, follow, &printing).await.map(|()| printing.status(0))
}

/// An array's output is that of its tasks, in their order.
pub async fn show(client: &mut Client, id: JobId, follow: bool, printing: &Printing) -> Result<()> {
    let array = if id.task.is_none() { client.spec(id).await?.array } else { None };
    let Some(array) = array else { return show_one(client, id, follow, printing).await.map(drop) };
    let mut next = 0;
    for task in array.numbers.iter().take_while(|_| follow) {
        next = task + 1;
        let is_cancelled = show_one(client, id.with_task(task), true, printing).await?
            == Some(exit_status::CANCELLED);
        // Of an array that was cancelled, millions may never have begun.
        if is_cancelled && client.job(id).await?.state.has_ended() {
            break;
        }
    }
    for task in client.tasks(id).await?.split_off(&next).into_keys() {
        show_one(client, id.with_task(task), false, printing).await?;
    }
    Ok(())
}

async fn show_one(
    client: &mut Client,
    job: JobId,
    follow: bool,
    printing: &Printing,
) -> Result<Option<i32>> {
    let tells: fn(EventKind) -> bool = match follow {
        true => |kind| matches!(kind, EventKind::NewAttempt | EventKind::ReplayDiffers),
        false => |kind| kind == EventKind::ReplayDiffers,
    };
    let printing = Some(printing.clone());
    Following { job, printing, tells, input: None, to_the_end: follow }.run(client).await
}
