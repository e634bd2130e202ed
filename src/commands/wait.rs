//! `cmde wait`

use cmde_protocol::job::exit_status;
use cmde_protocol::status::EventKind;

use crate::client::OneJob;
use crate::follow::Following;
use crate::outcome::Outcome;

pub async fn run(OneJob { id, cluster }: OneJob) -> Outcome {
    let tells =
        |kind| matches!(kind, EventKind::Failed | EventKind::Cancelled | EventKind::ReplayDiffers);
    let following =
        Following { job: id, prints_output: false, tells, feeds_input: false, to_the_end: true };
    Ok(following.run(&mut cluster.connect().await?).await?.unwrap_or(exit_status::GAVE_UP))
}
