//! `cmde drain`

use std::time::Duration;

use clap::Args;
use cmde_client::ClusterOption;
use cmde_client::outcome::Outcome;
use cmde_component::joining::DRAIN_DEADLINE;
use cmde_protocol::ComponentId;
use cmde_protocol::duration::milliseconds;

const POLL: Duration = Duration::from_millis(50);

#[derive(Args)]
pub struct Arguments {
    /// Its id in `cmde status`, such as ex-2
    component: ComponentId,
    /// After this it ends, and what it still holds is recovered as after a fault
    #[arg(long, value_name = "DURATION", value_parser = milliseconds, default_value = DRAIN_DEADLINE)]
    deadline: u64,
    #[command(flatten)]
    cluster: ClusterOption,
}

/// Returns when the component has left, so that a script may then turn its host off.
pub async fn run(Arguments { component, deadline, cluster }: Arguments) -> Outcome {
    let mut client = cluster.connect().await?;
    client.drain(component, deadline).await?;
    let id = component.to_string();
    loop {
        let components = client.status(None).await?.components;
        if components.iter().all(|one| one.id != id || one.state.is_gone()) {
            return Ok(0);
        }
        tokio::time::sleep(POLL).await;
    }
}
