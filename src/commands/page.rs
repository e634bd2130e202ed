//! `cmde page`

use clap::Args;
use cmde_allocation::cluster::lock;
use cmde_client::ClusterOption;
use cmde_client::outcome::{Outcome, print, usage};
use cmde_web::Door;

#[derive(Args)]
pub struct Arguments {
    /// Print the token alone, as Prometheus wants it
    #[arg(long)]
    token: bool,
    #[command(flatten)]
    cluster: ClusterOption,
}

pub fn run(Arguments { token, cluster }: Arguments) -> Outcome {
    let Some(state) = cluster.path().filter(|state| lock::is_held(state)) else {
        return Err(usage(
            "give --cluster the directory of a dispatcher that runs: only its administrator may see the page",
        ));
    };
    let Ok(Door { address: Some(address), token: secret, .. }) = Door::load(&state) else {
        return Err(usage("this dispatcher serves no page: start it with --page 127.0.0.1:7080"));
    };
    let host = match address.ip().is_unspecified() {
        true => format!("{}:{}", cmde_transport::Member::host_name(), address.port()),
        false => address.to_string(),
    };
    print(if token { secret } else { format!("http://{host}/?token={secret}") })?;
    Ok(0)
}
