//! What a rank has used in this interval, in its claims and in its log.

use std::collections::HashSet;
use std::path::Path;

use crate::Halt;
use crate::behind::{Behind, Wait};
use crate::claim::{Claim, MPI_IO, Use, User};
use crate::claims::{Claims, Key, REPLAYED};
use crate::log::Log;
use crate::record::Record;

pub struct Uses {
    pub claims: Claims,
    logged: HashSet<(Key, User, Use)>,
    /// Unset while no thread of the rank is there to be kept waiting.
    pub waits: bool,
}

/// The claim as a use found it, and the version that the use saw or made.
pub struct Noted {
    pub before: Claim,
    pub version: u64,
    pub is_first: bool,
}

pub fn user(log: &Log) -> User {
    if log.is_of_mpi_io { MPI_IO } else { log.place.rank }
}

impl Uses {
    pub fn new(claims: Claims) -> Self {
        Self { claims, logged: HashSet::new(), waits: true }
    }

    /// `path` names the object in messages.
    pub fn note(
        &mut self,
        log: &mut Log,
        key: Key,
        usage: Use,
        path: &Path,
    ) -> Result<Noted, Halt> {
        let user = user(log);
        let (before, version) = self.claims.update(key, |claim| {
            if claim.flags & REPLAYED != 0 && self.waits {
                match Behind::wait(&log.place, key, usage)? {
                    Wait::For { rank, patience_ms } => {
                        let (own, path) = (log.place.rank, path.display());
                        let cause = format!("rank {own} needs {path}, which the replay of rank {rank} has not got past");
                        return Err(Halt::Behind { cause, patience_ms });
                    }
                    Wait::NotThisUse => {}
                    Wait::NoReplay => claim.flags &= !REPLAYED,
                }
            }
            Ok((*claim, claim.note(user, usage)))
        })?;
        let is_first = !self.logged.contains(&(key, user, usage));
        if is_first && (user != MPI_IO || usage.holds()) {
            log.add(Record::Used { key, usage, version, path: path.into() })?;
        }
        self.logged.insert((key, user, usage));
        Ok(Noted { before, version, is_first })
    }

    /// Until the next image. What MPI-IO reads is in the rank's own log, so that is only a look.
    pub fn hold(&mut self, log: &mut Log, key: Key, hold: Use, path: &Path) -> Result<(), Halt> {
        match hold {
            Use::Read if log.is_of_mpi_io => self.note(log, key, Use::Look, path).map(drop),
            _ if self.has(log, key, hold) => Ok(()),
            _ => self.note(log, key, hold, path).map(drop),
        }
    }

    pub fn has(&self, log: &Log, key: Key, usage: Use) -> bool {
        self.logged.contains(&(key, user(log), usage))
    }

    /// Returns the interval's uses, whose holds are yet to be released.
    pub fn end_interval(&mut self) -> HashSet<(Key, User, Use)> {
        std::mem::take(&mut self.logged)
    }

    /// For an interval that goes on after all.
    pub fn resume(&mut self, logged: HashSet<(Key, User, Use)>) -> HashSet<(Key, User, Use)> {
        std::mem::replace(&mut self.logged, logged)
    }

    /// A hold that cannot be released stays, and only keeps others from going back alone.
    pub fn release(&self, uses: impl IntoIterator<Item = (Key, User, Use)>) {
        for (key, user, hold) in uses.into_iter().filter(|(.., usage)| usage.holds()) {
            let _ = self.claims.update(key, |claim| {
                claim.release(user, hold);
                Ok(())
            });
        }
    }
}
