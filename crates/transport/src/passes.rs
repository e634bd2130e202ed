//! The passes that an executor holds, one for each attempt that it has ranks of.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use cmde_protocol::AttemptId;
use cmde_protocol::access::Pass;

#[derive(Clone, Default)]
pub struct Passes(Arc<Mutex<BTreeMap<AttemptId, Pass>>>);

impl Passes {
    pub(crate) fn held(&self) -> MutexGuard<'_, BTreeMap<AttemptId, Pass>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Returns whether its attempt is new here. A savepoint outlasts the start of another rank.
    pub(crate) fn take(&self, pass: Pass) -> bool {
        let mut held = self.held();
        let is_new = !held.contains_key(&pass.attempt);
        if is_new || pass.savepoint.is_some() {
            held.insert(pass.attempt, pass);
        }
        is_new
    }

    pub fn keep(&self, is_wanted: impl Fn(AttemptId) -> bool) {
        self.held().retain(|&attempt, _| is_wanted(attempt));
    }
}
