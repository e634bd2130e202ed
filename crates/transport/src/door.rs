//! Taking calls. A slow or flooding caller holds up no other: each handshake has a task, a time
//! limit and a permit.

use std::io;
use std::time::Duration;

use cmde_protocol::access::Peer;
use tokio::net::{TcpListener, UnixListener};
use tokio::sync::mpsc;

use crate::gate::{Claimant, Gate, Permit};
use crate::network::in_time;
use crate::{Error, Link, quic, tcp, unix};

/// Lets descriptors come free when `accept` has run out of them.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);
/// With so many handshakes under way, a QUIC caller must first show that its address is its own.
const CROWD: usize = 64;

#[derive(Clone)]
pub struct Door {
    pub gate: Gate,
    pub accepted: mpsc::Sender<Link>,
}

pub async fn pause_after(error: io::Error) {
    tracing::warn!("cannot accept a link: {error}");
    tokio::time::sleep(ACCEPT_PAUSE).await;
}

impl Door {
    /// `permits` are those that it has had as a stranger.
    async fn hand_over(
        self,
        handshake: impl Future<Output = Result<Link, Error>>,
        permits: Vec<Permit>,
    ) {
        let mut link = match in_time(handshake).await {
            Ok(link) => link,
            // Anyone can cause any number of these.
            Err(error) => return tracing::debug!("refused a link: {error}"),
        };
        link.reader.permits = match link.peer {
            Peer::Member(_, key) => match self.gate.permit(Claimant::Member(key)) {
                Some(permit) if permit.is_valid() => vec![permit],
                Some(_) => {
                    let cause = format!(
                        "this member's {key} has been revoked, or the cluster has lost it: join again with a new token"
                    );
                    return link.writer.refuse(cause).await;
                }
                None => return,
            },
            _ => permits,
        };
        let _ = self.accepted.send(link).await;
    }

    pub async fn accept_unix(self, listener: UnixListener) {
        loop {
            match listener.accept().await.map(|(stream, _)| unix::authenticate(stream)) {
                Ok(Ok(link)) => drop(self.accepted.send(link).await),
                Ok(Err(error)) => tracing::debug!("refused a link: {error}"),
                Err(error) => pause_after(error).await,
            }
        }
    }

    pub async fn accept_tcp(self, listener: TcpListener, acceptor: tcp::Acceptor) {
        loop {
            match listener.accept().await {
                Ok((stream, from)) => {
                    if let Some(permits) = self.gate.permits_for_stranger(from.ip()) {
                        let handshake = acceptor.clone().accept(stream);
                        tokio::spawn(self.clone().hand_over(handshake, permits));
                    }
                }
                Err(error) => pause_after(error).await,
            }
        }
    }

    pub async fn accept_quic(self, endpoint: quinn::Endpoint) {
        while let Some(incoming) = endpoint.accept().await {
            let from = incoming.remote_address().ip();
            let is_crowded = || self.gate.links_of(Claimant::Strangers) > CROWD;
            if !incoming.remote_address_validated() && is_crowded() {
                let _ = incoming.retry();
            } else if let Some(permits) = self.gate.permits_for_stranger(from) {
                tokio::spawn(self.clone().hand_over(quic::accept(incoming), permits));
            }
        }
    }
}
