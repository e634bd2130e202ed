//! Which callers a server lets in, and how many links each may have.

use std::collections::{HashMap, HashSet};
use std::net::IpAddr;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use cmde_protocol::access::KeyId;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Claimant {
    /// All that have yet to show a certificate.
    Strangers,
    /// Those of them at one address.
    At(IpAddr),
    Member(KeyId),
}

impl Claimant {
    fn most_links(self) -> usize {
        match self {
            Self::Strangers => 2_048,
            Self::At(_) => 256,
            Self::Member(KeyId::FOUNDER) => usize::MAX,
            // An executor has one for each rank that takes an image.
            Self::Member(_) => 4_096,
        }
    }
}

#[derive(Default)]
struct Lists {
    keys: HashSet<KeyId>,
    links: HashMap<Claimant, usize>,
}

#[derive(Clone, Default)]
pub struct Gate(Arc<Mutex<Lists>>);

/// One link's place, until it is dropped.
pub struct Permit {
    gate: Gate,
    claimant: Claimant,
}

impl Gate {
    fn lists(&self) -> MutexGuard<'_, Lists> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn set_keys(&self, keys: HashSet<KeyId>) {
        self.lists().keys = keys;
    }

    pub fn links_of(&self, claimant: Claimant) -> usize {
        self.lists().links.get(&claimant).copied().unwrap_or(0)
    }

    pub fn permit(&self, claimant: Claimant) -> Option<Permit> {
        let mut lists = self.lists();
        let links = lists.links.entry(claimant).or_default();
        (*links < claimant.most_links()).then(|| {
            *links += 1;
            Permit { gate: self.clone(), claimant }
        })
    }

    pub fn permits_for_stranger(&self, address: IpAddr) -> Option<Vec<Permit>> {
        let permits = [Claimant::At(address), Claimant::Strangers].map(|one| self.permit(one));
        permits.into_iter().collect()
    }
}

impl Permit {
    /// False once its key has been revoked.
    pub fn is_valid(&self) -> bool {
        let Claimant::Member(key) = self.claimant else { return true };
        key == KeyId::FOUNDER || self.gate.lists().keys.contains(&key)
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        let links = &mut self.gate.lists().links;
        if let Some(left @ 1..) = links.remove(&self.claimant).map(|count| count - 1) {
            links.insert(self.claimant, left);
        }
    }
}
