//! `cmde wait`

use cmde_protocol::JobId;
use cmde_protocol::job::exit_status;
use cmde_protocol::status::EventKind;

use super::fetch;
use crate::client::{Client, OneJob};
use crate::follow::Following;
use crate::outcome::Outcome;

pub async fn run(OneJob { id, cluster }: OneJob) -> Outcome {
    until_ended(&mut cluster.connect().await?, id, true).await
}

pub async fn until_ended(client: &mut Client, id: JobId, tells_all: bool) -> Outcome {
    let tells: fn(EventKind) -> bool = match tells_all {
        true => |_| true,
        false => |kind| {
            matches!(kind, EventKind::Failed | EventKind::Cancelled | EventKind::ReplayDiffers)
        },
    };
    let following = Following { job: id, printing: None, tells, input: None, to_the_end: true };
    let status = following.run(client).await?.unwrap_or(exit_status::GAVE_UP);
    let spec = client.spec(id).await?;
    fetch::at_the_end(client, id, &spec).await?;
    Ok(status)
}
