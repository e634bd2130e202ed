//! The clauses that the protocol cannot do without. The simulator takes each away in turn, to show
//! that its checkers notice. In any other build they always hold.

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Clause {
    /// A message is released only when its sender's earlier hard determinants are stable.
    ReleaseAfterCauses,
    /// An image is recorded only when all that the rank produced before it is stable.
    ImageAfterStable,
    /// Falling back to the older image first removes the newer record.
    DropBeforeFallback,
    /// A new incarnation reads only once its fence is stable.
    ReadAfterStableFence,
    /// A rank's death discards its unreleased messages.
    DiscardOnDeath,
    /// A job completes only if what was consumed agrees with what was sent.
    AgreeAtEnd,
    /// A replay must print what is stored, or the whole job goes back.
    CheckOutput,
    /// A rank does not go back alone if another has changed a file that it looked at.
    RefuseOutdated,
    /// A rank does not go back alone if another has looked at a file that it changed.
    RefuseWitnessed,
    /// Other ranks wait for a replay to catch up before they use its files.
    WaitForReplay,
    /// What leaves a group waits for the other members' determinants too.
    ReleaseAfterGroup,
    /// A replay uses only those of a group's determinants whose causes are stable.
    CloseDeterminants,
    /// A join is stored before a message goes unlogged.
    StoreJoin,
    /// What a member sends again is logged and checked, as far as it had been before.
    CheckBelowJoin,
    /// A member's image counts only as a part of a cut.
    ImageInCut,
    /// A cut commits only when every member's part is stored.
    CommitWholeCut,
    /// A cut that one member cannot use is given up by all.
    FallBackTogether,
    /// A member's log is trimmed only for cuts that have committed.
    TrimAfterCommit,
    /// A member that has exited goes back with its group, unless their cut has the exit.
    ExitWithCut,
    /// The loss of one member ends the incarnations of all.
    FenceGroup,
    /// A fragment is written to a direct path only when it is released.
    ReleaseBeforePath,
    /// What a direct path has not brought is fetched from the channel.
    FetchWhatPathsLose,
    /// A pair does not go unlogged below what a direct path from the sender's forerunner has brought.
    ReachOfPaths,
    /// A payload that its receiver has parked is not acknowledged, and so is logged.
    LogWhatIsParked,
}

#[cfg(feature = "removable-clauses")]
thread_local! {
    pub static REMOVED: std::cell::Cell<Option<Clause>> = const { std::cell::Cell::new(None) };
}

impl Clause {
    #[inline]
    pub fn holds(self) -> bool {
        #[cfg(feature = "removable-clauses")]
        if REMOVED.get() == Some(self) {
            return false;
        }
        true
    }
}
