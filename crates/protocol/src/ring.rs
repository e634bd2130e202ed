//! Where the copies of an attempt's channels live.

use serde::{Deserialize, Serialize};

use crate::{AttemptId, ComponentId, Epoch, Owner, Rank, Server};

/// One arrangement of an attempt's channels.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Plan {
    pub attempt: AttemptId,
    pub epoch: Epoch,
    pub log_quota_bytes: u64,
    /// Whether a replay that sends something else is let through.
    pub ignores_divergence: bool,
    /// Every server that holds a copy.
    pub servers: Vec<Server>,
    /// One for each rank, and then the terminal's.
    pub channels: Vec<Copies>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Copies {
    /// The epoch at which the primary last changed.
    pub term: Epoch,
    /// The primary first. Never empty.
    pub holders: Vec<Holder>,
    pub opening: Opening,
    /// The epoch of its first holders, if it is a spawned rank's.
    #[serde(default)]
    pub added: Option<Epoch>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Holder {
    pub server: ComponentId,
    /// Tells this copy from one that the same server held before.
    pub since: Epoch,
    /// It has all that is stable, and so may be promoted. This changes within an epoch.
    pub is_filled: bool,
    /// It is dropped once the others are filled.
    pub is_leaving: bool,
}

/// What a channel holds when its attempt begins.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Opening {
    Empty,
    /// Its rank first brings back what a savepoint kept of it.
    Saved,
    /// Its rank had finished by the savepoint, and reads no more.
    Finished,
}

impl Epoch {
    pub const FIRST: Epoch = Epoch(1);
}

impl Plan {
    pub fn ranks(&self) -> u32 {
        self.channels.len().saturating_sub(1) as u32
    }

    pub fn owners(&self) -> impl Iterator<Item = Owner> + use<> {
        (0..self.ranks()).map(|rank| Owner::Rank(Rank(rank))).chain([Owner::Terminal])
    }

    /// The owner's place in `channels`, if the attempt has such a rank.
    pub fn place(&self, owner: Owner) -> Option<usize> {
        match owner {
            Owner::Rank(rank) => (rank.0 < self.ranks()).then_some(rank.index()),
            Owner::Terminal => self.channels.len().checked_sub(1),
        }
    }

    pub fn copies(&self, owner: Owner) -> Option<&Copies> {
        self.channels.get(self.place(owner)?)
    }

    /// The channel's primary, and its term.
    pub fn route(&self, owner: Owner) -> Option<(ComponentId, Epoch)> {
        let copies = self.copies(owner)?;
        Some((copies.holders.first()?.server, copies.term))
    }
}

impl Copies {
    /// A channel that has yet to be given holders.
    pub fn unheld(opening: Opening) -> Self {
        Self { term: Epoch::FIRST, holders: Vec::new(), opening, added: None }
    }

    /// A copy that has been held since then needs no filling, since the channel was empty.
    pub fn first_epoch(&self) -> Epoch {
        self.added.unwrap_or(Epoch::FIRST)
    }

    pub fn holder(&self, server: ComponentId) -> Option<&Holder> {
        self.holders.iter().find(|holder| holder.server == server)
    }

    pub fn filled(&self) -> impl Iterator<Item = ComponentId> {
        self.holders.iter().filter(|holder| holder.is_filled).map(|holder| holder.server)
    }

    /// The epoch from which the primary has had this mirror. Their messages carry it.
    pub fn pairing(&self, mirror: &Holder) -> Epoch {
        self.term.max(mirror.since)
    }
}
