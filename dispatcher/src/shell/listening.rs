//! Where the dispatcher listens, and the founder's credentials.

use anyhow::{Context, Result};
use cmde_protocol::{Address, Role};
use cmde_transport::{Credentials, Keys, Listener, Network};

use super::Config;

/// Whether a dispatcher has written credentials here. If not, no member can know this one's address.
pub fn has_run(config: &Config) -> bool {
    Credentials::path_in(&config.directory, Role::Dispatcher).exists()
}

/// Listens where the last dispatcher did, so that its members find this one, and writes each
/// role's credentials.
pub fn listen(config: &Config) -> Result<(Option<Keys>, Network, Listener)> {
    let directory = &config.directory;
    let has_run = has_run(config);
    let mut all = Vec::new();
    for role in Role::ALL {
        let fresh = Address {
            unix: config.unix.then(|| Listener::fresh_name(Role::Dispatcher)),
            ..Address::default()
        };
        all.push(if has_run {
            Credentials::load(directory, role)?
        } else {
            Credentials::new(role, fresh, None)
        });
    }
    let mut address = all[0].dispatcher.clone();
    address.transport = config.transport.unwrap_or(address.transport);
    if let Some(wanted) = config.ip {
        let known = address.ip.filter(|known| wanted.port() == 0 && known.ip() == wanted.ip());
        address.ip = known.or(Some(wanted));
        address.name = config.name.clone();
    }
    if address.ip.is_some() && all[0].keys.is_none() {
        all.iter_mut()
            .zip(Keys::generate()?)
            .for_each(|(credentials, keys)| credentials.keys = Some(keys));
    }
    let keys = all[0].keys.clone();
    let network = Network::new(keys.clone());
    let listener = network
        .listen(address)
        .context("cannot listen: is the address this host's, and free? --listen gives another")?;
    // The dispatcher's own goes last, since it stands for all of them.
    for mut credentials in all.into_iter().rev() {
        credentials.dispatcher = listener.address.clone();
        credentials.store(directory)?;
    }
    Ok((keys, network, listener))
}
