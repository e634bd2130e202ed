//! Moves images between a rank's thread and the checkpoint servers, a few chunks at a time.

mod download;
mod turns;
mod upload;

use cmde_file_undo::{Origin, Point};
use cmde_protocol::codec::{self, Format};
use cmde_protocol::cpu::Features;
use cmde_protocol::devices::Device;
use cmde_protocol::store::ChunkHash;
use cmde_protocol::{Rank, Server};
use cmde_snapshot::{Description, Layer};
use cmde_transport::Stores;
use serde::{Deserialize, Serialize};

use crate::watcher::Chance;
use crate::workspace::Tree;

pub use download::{Missing, Sources, download, download_chunk};
pub use turns::{Turn, Turns};
pub use upload::{InFlight, upload};

/// Chunks between the thread and the network. It bounds what an image takes of the executor's memory.
pub const CHUNKS_IN_FLIGHT: usize = 8;

/// What an image is made of. It is stored in chunks too, which the image's record names.
#[derive(Serialize, Deserialize)]
pub struct Manifest {
    pub description: Description,
    pub layers: Vec<Layer>,
    /// What it needs of a processor.
    pub cpu: Features,
    /// Its place in the journal of the rank's files.
    pub(crate) files: Option<Point>,
    /// The rank's private directory.
    pub(crate) tree: Option<Tree>,
    /// `None` in an image of version 1, whose `files` are in a journal of that version.
    pub(crate) chance: Option<Chance>,
    /// Its processes began under the first release, and have that one's libmp in them.
    pub(crate) has_first_library: bool,
    /// How many of its job's signals it has had.
    pub(crate) signals: usize,
    /// As [`crate::submissions::Submissions::last`].
    pub(crate) last_submitted: u64,
    /// Its environment names them.
    pub(crate) devices: Vec<Device>,
}

impl Manifest {
    pub const FORMAT: Format = Format { name: "image", magic: *b"CMDI", version: 2 };

    /// In the order that a restore needs them: its private files, and then its layers.
    pub fn chunks(&self) -> Vec<ChunkHash> {
        let files = self.tree.iter().flat_map(Tree::chunks);
        files.chain(self.layers.iter().map(|layer| layer.chunk)).collect()
    }

    pub fn has_private_directory(&self) -> bool {
        self.tree.is_some()
    }

    /// What the rank's files go back to.
    pub(crate) fn origin(&self) -> Origin {
        match (self.files, &self.chance) {
            (Some(point), None) => Origin::ImageOfVersion1(point),
            (point, _) => Origin::Image(point.unwrap_or_default()),
        }
    }

    pub fn open(sealed: &[u8]) -> Result<Self, codec::Error> {
        match codec::unseal(Self::FORMAT, sealed) {
            Err(codec::Error::Version { found: 1, .. }) => {
                let ((description, layers, cpu, files, tree), _) =
                    codec::unseal(Format { version: 1, ..Self::FORMAT }, sealed)?;
                let has_first_library = true;
                Ok(Self {
                    description,
                    layers,
                    cpu,
                    files,
                    tree,
                    chance: None,
                    has_first_library,
                    signals: 0,
                    last_submitted: 0,
                    devices: Vec::new(),
                })
            }
            opened => opened.map(|(manifest, _)| manifest),
        }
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
