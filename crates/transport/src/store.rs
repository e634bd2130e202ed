//! Calls to a checkpoint server, which end when the dispatcher has given that server up.

use std::time::Duration;

use bytes::Bytes;
use cmde_protocol::chaos::Way;
use cmde_protocol::store::{Reply, Request};
use cmde_protocol::{ComponentId, Frame, Message, Role, Server, control};
use tokio::sync::watch;

use crate::{Error, Link, Network, Passes};

/// Enough for a batch of chunks at a megabit a second.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(90);

/// The checkpoint servers that are up, as the dispatcher last told.
#[derive(Clone)]
pub struct Stores {
    pub network: Network,
    pub passes: Passes,
    pub listed: watch::Receiver<control::Stores>,
}

pub struct StoreLink {
    server: ComponentId,
    link: Link,
    stores: Stores,
}

impl Stores {
    pub async fn connect(&self, server: &Server) -> Result<StoreLink, String> {
        let connecting = self.network.connect(&server.address, Role::CheckpointServer);
        let link = self.in_time(server.id, connecting).await?;
        Ok(StoreLink { server: server.id, link, stores: self.clone() })
    }

    async fn in_time<T>(
        &self,
        server: ComponentId,
        work: impl Future<Output = Result<T, Error>>,
    ) -> Result<T, String> {
        let mut listed = self.listed.clone();
        let is_gone = |stores: &control::Stores| {
            stores.staying.iter().chain(&stores.leaving).all(|known| known.id != server)
        };
        let gone = async { drop(listed.wait_for(is_gone).await) };
        let outcome = tokio::select! {
            outcome = tokio::time::timeout(ANSWER_TIMEOUT, work) => outcome.unwrap_or(Err(Error::TimedOut)),
            () = gone => Err(Error::TimedOut),
        };
        outcome.map_err(|error| format!("checkpoint server {server} does not answer: {error}"))
    }
}

impl StoreLink {
    pub async fn call(&mut self, request: Request) -> Result<(Reply, Bytes), String> {
        self.send(request, Bytes::new()).await?;
        self.receive().await
    }

    /// The answer to the oldest request that has had none.
    pub async fn receive(&mut self) -> Result<(Reply, Bytes), String> {
        let receiving = async {
            let frame = self.link.reader.receive().await;
            self.stores.network.emulation.pass(Way::In).await;
            frame
        };
        match self.stores.in_time(self.server, receiving).await? {
            Frame { message: Message::StoreReply(Reply::Failed(cause)), .. } => {
                Err(format!("checkpoint server {} has failed: {cause}", self.server))
            }
            Frame { message: Message::StoreReply(reply), payload } => Ok((reply, payload)),
            _ => Err(self.strange()),
        }
    }

    pub async fn send(&mut self, request: Request, payload: Bytes) -> Result<(), String> {
        let pass = match request {
            Request::Commit(key) => self.stores.passes.held().find(|pass| pass.covers(key)),
            _ => None,
        };
        let sending = async {
            self.stores.network.emulation.pass(Way::Out).await;
            if let Some(pass) = pass {
                self.link.writer.queue(pass).await?;
            }
            self.link.writer.send(Frame::carrying(request, payload)).await
        };
        self.stores.in_time(self.server, sending).await
    }

    pub fn strange(&self) -> String {
        format!("checkpoint server {} gave a strange answer", self.server)
    }
}
