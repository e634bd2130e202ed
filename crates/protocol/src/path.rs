//! Direct paths: connections between two ranks on different executors, which the ranks read and
//! write themselves.

use serde::{Deserialize, Serialize};

use crate::access::KeyId;
use crate::cpu::Features;
use crate::{Address, AttemptId, ComponentId, Incarnation, IncarnationNumber, Rank};

/// In an acknowledgement: its sender has parked a payload, and will want that from the channel.
pub const HAS_PARKED: u64 = 1 << 63;

/// Where the ranks of an attempt are. Only these incarnations may have paths, and only through these executors.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Places {
    pub attempt: AttemptId,
    /// By rank.
    pub ranks: Vec<Option<(IncarnationNumber, ComponentId)>>,
    /// In the order of their ids.
    pub executors: Vec<Contact>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Contact {
    pub id: ComponentId,
    pub key: KeyId,
    /// The default, if it takes no calls.
    pub address: Address,
}

impl Contact {
    pub fn listens(&self) -> bool {
        self.address != Address::default()
    }
}

impl Places {
    pub fn find(&self, rank: Rank) -> Option<(Incarnation, &Contact)> {
        let (number, executor) = (*self.ranks.get(rank.index())?)?;
        let place = self.executors.binary_search_by_key(&executor, |contact| contact.id).ok()?;
        Some((Incarnation { attempt: self.attempt, rank, number }, &self.executors[place]))
    }
}

/// What an executor asks of another, once both have shown their keys.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Call {
    pub from: Incarnation,
    pub to: Incarnation,
}

/// What a rank is given with its end of a path.
#[derive(Clone, Serialize, Deserialize)]
pub struct Grant {
    pub peer: Rank,
    pub incarnation: IncarnationNumber,
    /// Counts the paths of the incarnation that is given it, from 1.
    pub serial: u32,
    pub secrets: Option<Secrets>,
}

/// Keys for AES-128-GCM, which serve one connection alone.
#[derive(Clone, Serialize, Deserialize)]
pub struct Secrets {
    pub sending: [u8; 16],
    pub receiving: [u8; 16],
    /// All that the host's processor has, by which the cipher chooses its code.
    pub cpu: Features,
}

/// The ranks on other executors that a rank has exchanged messages with, by the way that those go now.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Routes {
    pub direct: Vec<u32>,
    pub relayed: Vec<u32>,
}
