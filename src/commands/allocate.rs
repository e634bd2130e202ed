//! `cmde allocate`

use clap::Args;
use cmde_allocation::allocator;
use cmde_client::ClusterOption;
use cmde_client::outcome::Outcome;
use cmde_client::signals;

#[derive(Args)]
pub struct Arguments {
    #[command(flatten)]
    options: allocator::Options,
    #[command(flatten)]
    cluster: ClusterOption,
}

pub async fn run(Arguments { options, cluster }: Arguments) -> Outcome {
    allocator::run(options, cluster.connect().await?, signals::interruption()?).await
}
