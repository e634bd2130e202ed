//! `cmde submit`

use clap::Args;

use crate::client::ClusterOption;
use crate::job_options::JobOptions;
use crate::outcome::{Outcome, print, say};

#[derive(Args)]
pub struct Arguments {
    #[command(flatten)]
    cluster: ClusterOption,
    #[command(flatten)]
    job: JobOptions,
}

pub async fn run(Arguments { cluster, job }: Arguments) -> Outcome {
    let spec = job.into_spec()?;
    let ranks = spec.ranks;
    let mut client = cluster.connect().await?;
    let id = client.submit(spec).await?;
    print(id)?;
    let components = client.status(Some(id)).await?.components;
    let up = components
        .iter()
        .filter(|component| component.state == cmde_protocol::status::ComponentState::Up);
    let slots: u32 = up.filter_map(|component| component.slots).sum();
    if slots < ranks {
        say(format_args!(
            "job {id} needs {ranks} slots and the cluster has {slots}, so it waits for more executors"
        ));
    }
    Ok(0)
}
