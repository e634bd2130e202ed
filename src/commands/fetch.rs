//! `cmde fetch`

use std::path::PathBuf;

use clap::Args;
use cmde_client::outcome::Outcome;
use cmde_client::{OneJob, fetch, home};

#[derive(Args)]
pub struct Arguments {
    #[command(flatten)]
    job: OneJob,
    /// Where the files go [default: this directory]
    #[arg(long, value_name = "DIR")]
    to: Option<PathBuf>,
    /// Of an array, also take what the tasks that run or have failed have written
    #[arg(long)]
    partial: bool,
}

pub async fn run(Arguments { job: OneJob { id, cluster }, to, partial }: Arguments) -> Outcome {
    let mut client = cluster.connect().await?;
    let to = home::current_directory()?.join(to.unwrap_or_default());
    fetch::outputs(&mut client, id, &to, partial).await.map(|()| 0)
}
