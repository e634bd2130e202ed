//! Moves images between a rank's thread and the checkpoint servers, a few chunks at a time.

mod download;
mod upload;

use std::time::Duration;

use cmde_protocol::codec::Format;
use cmde_protocol::store::{ChunkHash, Reply, Request};
use cmde_protocol::{Frame, Message, Role, Server};
use cmde_snapshot::{Description, Extent};
use cmde_transport::{Error, Link, Network};
use serde::{Deserialize, Serialize};

pub use download::download;
pub use upload::upload;

const MANIFEST: Format = Format { name: "image", magic: *b"CMDI", version: 1 };

/// Chunks between the thread and the network. It bounds what an image takes of the executor's memory.
pub const CHUNKS_IN_FLIGHT: usize = 8;

/// Enough for a batch of chunks at a megabit a second.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(90);

/// What an image is made of. It is stored in chunks too, which the image's record names.
#[derive(Serialize, Deserialize)]
struct Manifest {
    description: Box<Description>,
    chunks: Vec<(Extent, ChunkHash)>,
}

struct Store(Link);

async fn in_time<T>(work: impl Future<Output = Result<T, Error>>) -> Result<T, String> {
    let outcome = tokio::time::timeout(ANSWER_TIMEOUT, work).await.unwrap_or(Err(Error::TimedOut));
    outcome.map_err(|error| format!("a checkpoint server does not answer: {error}"))
}

impl Store {
    async fn connect(network: &Network, server: &Server) -> Result<Self, String> {
        in_time(network.connect(&server.address, Role::CheckpointServer)).await.map(Self)
    }

    async fn call(&mut self, request: Request) -> Result<(Reply, bytes::Bytes), String> {
        match in_time(self.0.call(request)).await? {
            Frame { message: Message::StoreReply(Reply::Failed(cause)), .. } => {
                Err(format!("a checkpoint server failed: {cause}"))
            }
            Frame { message: Message::StoreReply(reply), payload } => Ok((reply, payload)),
            _ => Err("a checkpoint server gave a strange answer".into()),
        }
    }
}

/// The servers in the order that a rank prefers, so that ranks spread over them.
pub fn in_order_for(servers: &[Server], rank: cmde_protocol::Rank) -> Vec<Server> {
    let mut servers = servers.to_vec();
    let first = rank.index().checked_rem(servers.len()).unwrap_or(0);
    servers.rotate_left(first);
    servers
}
