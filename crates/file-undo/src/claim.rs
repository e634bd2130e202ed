//! The rule for when a rank may go back alone, as it applies to one name, listing or file.
//!
//! Each change gives the object a new version. A rank may go back alone only if, since its image, no
//! other has changed what it looked at, or looked at what it changed. Reads and writes through a
//! descriptor are not counted one by one: the rank *holds* the file until its next image, and a hold
//! counts as use at every moment.

use bytemuck::{Pod, Zeroable};
use cmde_protocol::clause::Clause;
use serde::{Deserialize, Serialize};

/// A rank, or [`MPI_IO`].
pub type User = u32;
/// What any rank does through MPI-IO. A replay does not repeat it, so it is another's doing to all.
pub const MPI_IO: User = u32::MAX;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Use {
    Look,
    /// A look, and a hold.
    Read,
    Change,
    /// A change, and a hold.
    Write,
    /// A change to a listing, which is indifferent to other such changes.
    Add,
}

impl Use {
    pub fn changes(self) -> bool {
        matches!(self, Self::Change | Self::Write | Self::Add)
    }

    pub fn holds(self) -> bool {
        matches!(self, Self::Read | Self::Write)
    }
}

/// The newest version at which something was done, and the newest at which another user did it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Pod, Zeroable)]
#[repr(C)]
struct Latest {
    version: u64,
    by_others: u64,
    user: u64,
}

impl Latest {
    fn note(&mut self, version: u64, user: User) {
        // Once two users have seen a version, more add nothing.
        if self.user != user.into() && self.by_others != version {
            (self.by_others, self.user) = (self.version, user.into());
        }
        self.version = version;
    }

    fn without(&self, user: User) -> u64 {
        if self.user == user.into() { self.by_others } else { self.version }
    }
}

/// Holds of one kind. An executor that is killed may leave one that no log tells of, so one user's are
/// counted apart: they must not pass for another's.
#[derive(Clone, Copy, Debug, Default, PartialEq, Pod, Zeroable)]
#[repr(C)]
struct Holds {
    all: u32,
    user: User,
    of_that_user: u32,
}

impl Holds {
    fn add(&mut self, user: User) {
        if self.of_that_user == 0 {
            self.user = user;
        }
        self.all += 1;
        self.of_that_user += u32::from(self.user == user);
    }

    fn release(&mut self, user: User) {
        self.all = self.all.saturating_sub(1);
        self.of_that_user = self.of_that_user.saturating_sub((self.user == user).into());
    }

    fn has_another(&self, user: User, is_holder: bool) -> bool {
        let counted = if self.user == user { self.of_that_user } else { 0 };
        self.all > counted.max(is_holder.into())
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub struct Claim {
    changes: Latest,
    looks: Latest,
    readers: Holds,
    writers: Holds,
    /// The ranks whose replays have appends to pass over in this file.
    pub(crate) appenders: u32,
    pub(crate) flags: u32,
}

/// What a rank has done to one object since its image.
#[derive(Clone, Copy, Debug, Default)]
pub struct Footprint {
    /// The first version that it has counted on.
    pub looked: Option<u64>,
    /// The first that it has made.
    pub changed: Option<u64>,
    pub is_reader: bool,
    pub is_writer: bool,
}

impl Footprint {
    /// `version` is the one that [`Claim::note`] returned. A hold counts if it `is_held` still.
    pub fn add(&mut self, usage: Use, version: u64, is_held: bool) {
        if usage != Use::Add {
            self.looked.get_or_insert(version);
        }
        if usage.changes() {
            self.changed.get_or_insert(version);
        }
        self.is_reader |= is_held && usage == Use::Read;
        self.is_writer |= is_held && usage == Use::Write;
    }
}

impl Claim {
    pub fn version(&self) -> u64 {
        self.changes.version
    }

    pub fn last_changer(&self) -> Option<User> {
        (self.changes.version > 0).then_some(self.changes.user as User)
    }

    pub fn has_had_two_changers(&self) -> bool {
        self.changes.by_others > 0
    }

    /// `is_writer` is whether `user` is known to hold it for writing.
    pub fn has_another_writer(&self, user: User, is_writer: bool) -> bool {
        self.writers.has_another(user, is_writer)
    }

    /// Returns the version that the user has seen or made.
    pub fn note(&mut self, user: User, usage: Use) -> u64 {
        match usage.changes() {
            true => self.changes.note(self.changes.version + 1, user),
            false => self.looks.note(self.changes.version, user),
        }
        match usage {
            Use::Read => self.readers.add(user),
            Use::Write => self.writers.add(user),
            Use::Look | Use::Change | Use::Add => {}
        }
        self.changes.version
    }

    /// Ends a hold, whose last use may have been just now.
    pub fn release(&mut self, user: User, hold: Use) {
        let holds = if hold == Use::Write { &mut self.writers } else { &mut self.readers };
        holds.release(user);
        self.note(user, if hold == Use::Write { Use::Change } else { Use::Look });
    }

    /// All ranks have gone back, and hold nothing.
    pub fn begin_attempt(&mut self) {
        (self.readers, self.writers, self.appenders, self.flags) = Default::default();
    }

    /// Whether another has changed what `user` looked at.
    pub fn is_outdated(&self, user: User, footprint: &Footprint) -> bool {
        Clause::RefuseOutdated.holds()
            && footprint.looked.is_some_and(|version| {
                self.changes.without(user) > version
                    || self.writers.has_another(user, footprint.is_writer)
            })
    }

    /// Whether another has looked at what `user` changed.
    pub fn is_witnessed(&self, user: User, footprint: &Footprint) -> bool {
        Clause::RefuseWitnessed.holds()
            && footprint.changed.is_some_and(|version| {
                self.looks.without(user) >= version
                    || self.readers.has_another(user, footprint.is_reader)
            })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_hold_that_no_log_tells_of_counts_against_other_users_alone() {
        let (mut claim, mut footprint) = (Claim::default(), Footprint::default());
        for hold in [Use::Read, Use::Write] {
            claim.note(0, hold);
            footprint.add(hold, claim.note(0, hold), true);
        }
        assert!(!claim.is_outdated(0, &footprint) && !claim.is_witnessed(0, &footprint));
        assert!(claim.has_another_writer(1, false));
        claim.note(1, Use::Write);
        assert!(claim.has_another_writer(0, true));
        claim.release(1, Use::Write);
        assert!(!claim.has_another_writer(0, true));
    }
}
