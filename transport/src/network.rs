//! Listening and calling, over whichever kind of link reaches.

use std::hash::BuildHasher;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use cmde_protocol::{Address, Role};
use tokio::sync::mpsc;
use tokio::task::JoinSet;

use crate::{Error, Keys, Link, quic, unix};

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(5);
/// Lets descriptors come free when `accept` has run out of them.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

/// A number that no other process will draw. Not a secret.
pub fn random() -> u64 {
    std::hash::RandomState::new().hash_one(std::process::id())
}

/// One process's means to make and take links.
#[derive(Clone)]
pub struct Network {
    keys: Option<Arc<Keys>>,
}

pub struct Listener {
    pub address: Address,
    links: mpsc::Receiver<Link>,
    _acceptors: JoinSet<()>,
}

impl Network {
    pub fn new(keys: Option<Keys>) -> Self {
        Self { keys: keys.map(Arc::new) }
    }

    fn keys(&self) -> Result<&Keys, Error> {
        let cause = "the credentials have no keys: start the dispatcher with --listen";
        self.keys.as_deref().ok_or(Error::Quic(cause.into()))
    }

    /// Calls a server, which must prove that it has `role`.
    pub async fn connect(&self, address: &Address, role: Role) -> Result<Link, Error> {
        let mut outcome = Err(io::Error::from(io::ErrorKind::AddrNotAvailable).into());
        if let Some(name) = &address.unix {
            outcome = unix::connect(name).await;
        }
        match address.quic {
            Some(address) if outcome.is_err() => {
                let connecting = quic::connect(self.keys()?, address, role);
                tokio::time::timeout(HANDSHAKE_TIMEOUT, connecting)
                    .await
                    .map_err(|_| Error::TimedOut)?
            }
            _ => outcome,
        }
    }

    /// Listens at `address`. The listener's own address has the port, if 0 was asked for.
    pub fn listen(&self, mut address: Address) -> Result<Listener, Error> {
        let (accepted, links) = mpsc::channel(64);
        let mut acceptors = JoinSet::new();
        if let Some(name) = &address.unix {
            acceptors.spawn(accept_unix(unix::bind(name)?, accepted.clone()));
        }
        if let Some(wanted) = address.quic {
            let endpoint = quic::bind(self.keys()?, wanted)?;
            address.quic = Some(endpoint.local_addr()?);
            acceptors.spawn(accept_quic(endpoint, accepted));
        }
        Ok(Listener { address, links, _acceptors: acceptors })
    }
}

impl Listener {
    /// A name for a Unix socket that no other server has.
    pub fn fresh_name(role: Role) -> String {
        format!("cmde-{role}-{:016x}", random())
    }

    /// The next authenticated link. Cancel-safe.
    pub async fn accept(&mut self) -> Link {
        match self.links.recv().await {
            Some(link) => link,
            None => std::future::pending().await,
        }
    }
}

async fn hand_over(link: Result<Link, Error>, accepted: &mpsc::Sender<Link>) {
    match link {
        Ok(link) => drop(accepted.send(link).await),
        Err(error) => tracing::info!("refused a link: {error}"),
    }
}

async fn accept_unix(listener: tokio::net::UnixListener, accepted: mpsc::Sender<Link>) {
    loop {
        match listener.accept().await {
            Ok((stream, _)) => hand_over(unix::authenticate(stream), &accepted).await,
            Err(error) => {
                tracing::warn!("cannot accept a link: {error}");
                tokio::time::sleep(ACCEPT_PAUSE).await;
            }
        }
    }
}

async fn accept_quic(endpoint: quinn::Endpoint, accepted: mpsc::Sender<Link>) {
    while let Some(incoming) = endpoint.accept().await {
        let accepted = accepted.clone();
        tokio::spawn(async move { hand_over(quic::accept(incoming).await, &accepted).await });
    }
}
