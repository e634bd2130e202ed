//! Moves images between a rank's thread and the checkpoint servers, a few chunks at a time.

mod download;
mod upload;

use cmde_protocol::codec::{self, Format};
use cmde_protocol::store::ChunkHash;
use cmde_protocol::{Rank, Server};
use cmde_snapshot::{Description, Extent};
use cmde_transport::Stores;
use serde::{Deserialize, Serialize};

pub use download::{download, download_chunk};
pub use upload::{InFlight, upload};

/// Chunks between the thread and the network. It bounds what an image takes of the executor's memory.
pub const CHUNKS_IN_FLIGHT: usize = 8;

/// What an image is made of. It is stored in chunks too, which the image's record names.
#[derive(Serialize, Deserialize)]
pub struct Manifest {
    description: Box<Description>,
    chunks: Vec<(Extent, ChunkHash)>,
}

impl Manifest {
    pub const FORMAT: Format = Format { name: "image", magic: *b"CMDI", version: 1 };

    pub fn open(sealed: &[u8]) -> Result<Self, codec::Error> {
        codec::unseal(Self::FORMAT, sealed).map(|(manifest, _)| manifest)
    }
}

/// The servers that stay, in the order that a rank prefers, and those that are leaving. Ranks
/// spread over them, and each `failure` moves a rank on, away from a full disk.
fn in_order_for(stores: &Stores, rank: Rank, failures: usize) -> [Vec<Server>; 2] {
    let mut listed = stores.listed.borrow().clone();
    let first = (rank.index() + failures).checked_rem(listed.staying.len()).unwrap_or(0);
    listed.staying.rotate_left(first);
    [listed.staying, listed.leaving]
}
