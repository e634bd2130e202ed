//! `cmde logs`

use clap::Args;
use cmde_client::ClusterOption;
use cmde_client::follow::show_output;
use cmde_client::outcome::Outcome;
use cmde_client::printing::{PipeOption, Printing};
use cmde_protocol::JobId;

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
    show_output(&mut cluster.connect().await?, id, follow, &printing).await?;
    Ok(printing.status(0))
}
