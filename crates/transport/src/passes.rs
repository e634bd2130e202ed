//! The passes that an executor holds, one for each attempt that it has ranks of.

use std::sync::Arc;

use cmde_protocol::AttemptId;
use cmde_protocol::access::Pass;
use dashmap::DashMap;

#[derive(Clone, Default)]
pub struct Passes(Arc<DashMap<AttemptId, Pass>>);

impl Passes {
    pub(crate) fn held(&self) -> impl Iterator<Item = Pass> {
        self.0.iter().map(|pass| *pass)
    }

    /// Returns whether the pass's attempt is new here. A pass for a savepoint replaces the one that
    /// is held, and the plain pass that comes with another rank's start does not.
    pub(crate) fn take(&self, pass: Pass) -> bool {
        let is_new = !self.0.contains_key(&pass.attempt);
        if is_new || pass.savepoint.is_some() {
            self.0.insert(pass.attempt, pass);
        }
        is_new
    }

    pub fn keep(&self, is_wanted: impl Fn(AttemptId) -> bool) {
        self.0.retain(|&attempt, _| is_wanted(attempt));
    }
}
