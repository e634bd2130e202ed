//! Where a component takes calls.

use std::net::SocketAddr;

use anyhow::Result;
use clap::Args;
use cmde_client::outcome::usage;

#[derive(Args)]
pub struct Listening {
    /// Listen for other hosts at this IP address and port [default for a server, and for an executor that needed no token: the address by which it reaches the dispatcher]
    #[arg(long, value_name = "ADDR")]
    pub listen: Option<SocketAddr>,
    /// What other hosts call, if that is not the same
    #[arg(long, value_name = "HOST:PORT", requires = "listen", value_parser = host_and_port)]
    pub advertise: Option<String>,
}

pub fn host_and_port(text: &str) -> Result<String, &'static str> {
    let is_sound =
        |(host, port): (&str, &str)| (1..=255).contains(&host.len()) && port.parse::<u16>().is_ok();
    let sound = text.rsplit_once(':').is_some_and(is_sound).then(|| text.into());
    sound.ok_or("write it as in grid.example.org:7000")
}

/// The address is handed to other components as it is.
pub fn check_reachable(listen: Option<SocketAddr>) -> Result<()> {
    match listen.map(|address| address.ip()) {
        Some(ip) if ip.is_unspecified() => {
            Err(usage(format!("--listen needs an address that other hosts can call, not {ip}")))
        }
        _ => Ok(()),
    }
}

impl Listening {
    pub fn check(&self) -> Result<()> {
        check_reachable(self.listen.filter(|_| self.advertise.is_none()))
    }
}
