//! Forking a stopped process so that neither it nor its parent hears of that.

use super::Unread;
use crate::tracee::Tracee;
use crate::{Description, Error, ProcessTree};

const ACTION: &str = "forking a copy";

impl ProcessTree {
    /// Adds each copy to `copies`, also if something fails after it was made.
    pub(super) fn fork_copies(
        &mut self,
        description: &mut Description,
        originals: Vec<Unread>,
        copies: &mut Vec<Unread>,
    ) -> Result<(), Error> {
        let adopts = |original: &&Unread| {
            let program = description.processes[original.process].program();
            program.is_some_and(|program| program.adopts_orphans)
        };
        let reapers: Vec<Tracee> =
            originals.iter().filter(adopts).map(|original| original.tracee).collect();
        let let_adopt = |tree: &mut Self, may: bool| {
            let arguments = [libc::PR_SET_CHILD_SUBREAPER as u64, may.into()];
            reapers.iter().try_for_each(|reaper| {
                reaper.call(tree, ACTION, libc::SYS_prctl, &arguments).map(drop)
            })
        };
        let forked = let_adopt(self, false).and_then(|()| {
            originals.into_iter().try_for_each(|original| {
                self.fork_copy(original, copies).map(|id| description.next_id = id + 1)
            })
        });
        let_adopt(self, true).and(forked)
    }

    /// Returns the copy's id.
    fn fork_copy(&mut self, original: Unread, copies: &mut Vec<Unread>) -> Result<i32, Error> {
        let leader = original.tracee;
        let hindrances: Vec<_> =
            original.sources.iter().flat_map(|source| source.hindrances()).collect();
        let advise = |tree: &mut Self, side: usize| {
            hindrances.iter().try_for_each(|(range, advice)| {
                let arguments = [range.start, range.end - range.start, advice[side] as u64];
                leader.call(tree, ACTION, libc::SYS_madvise, &arguments).map(drop)
            })
        };
        let forked = advise(self, 0).and_then(|()| {
            // A raw clone runs none of libc's fork handlers, which would stop a BLAS's threads. The
            // go-between ends without a signal, and leaves the copy to the reaper.
            let (between, id) =
                leader.clone_with(self, ACTION, libc::CLONE_VM | libc::CLONE_FILES)?;
            let copy = between.clone_with(self, ACTION, libc::CLONE_FILES | libc::SIGCHLD);
            let copy = copy.map(|(tracee, id)| {
                copies.push(Unread { tracee, ..original });
                id
            });
            leader.end_clone(self, ACTION, between, id)?;
            copy
        });
        advise(self, 1).and(forked)
    }

    /// A pipe that the process leaves open when it ends must not stay open through its copy.
    pub(super) fn let_go_of_files(&mut self, copy: Tracee) -> Result<(), Error> {
        let arguments = [0, u32::MAX.into(), libc::CLOSE_RANGE_UNSHARE.into()];
        copy.call(self, ACTION, libc::SYS_close_range, &arguments).map(drop)
    }
}
