//! A rank whose executor cannot reach the checkpoint server with its image tries another executor.
//! Either side may be at fault, so no other job is affected, and after a few tries the rank waits.

use cmde_protocol::status::EventKind;
use cmde_protocol::timeline::{Turn, What};
use cmde_protocol::{ComponentId, JobId};

use super::Dispatcher;

/// When so many executors in a row have failed, the server is more likely at fault.
const DETOURS: usize = 3;

impl Dispatcher {
    /// A rank of the job on `executor` has called `server` in vain `for_ms`.
    pub(super) fn handle_unreached(
        &mut self,
        id: JobId,
        executor: ComponentId,
        server: ComponentId,
        for_ms: u64,
    ) {
        let (now_ms, job) = (self.now_ms(), &self.jobs[&id]);
        // A script and its steps are bound to the slots that the script holds.
        let may_move =
            job.seeks_its_own_room() && !job.record.is_script() && job.detours.len() < DETOURS;
        if !may_move
            || for_ms < self.members.timeout_ms()
            || !self.members.is_heard(server, now_ms)
            || !self.has_room_elsewhere(id, executor)
        {
            return;
        }
        // They leave together, since those of one node cannot leave alone.
        let mut waiting = job.placed();
        waiting.retain(|(one, holder)| {
            *holder == executor && job.record.ranks[one.rank.index()].pid.is_none()
        });
        let setback = waiting.iter().find_map(|(one, _)| job.setback_of(one.rank, false));
        self.job(id).detours.push(executor);
        for &(incarnation, _) in &waiting {
            let (rank, job) = (incarnation.rank, self.job(id));
            let message =
                format!("rank {rank} was handed over by {executor}, which cannot reach {server}");
            job.note_of_rank(now_ms, rank, EventKind::RankHandedOver, message);
            job.mark(now_ms, What::Rank(rank, Turn::HandedOver));
            self.vacate(incarnation);
        }
        match setback {
            // The attempt has had no chance, so it does not count as fruitless.
            Some(cause) => {
                self.account_for_return(id, cause);
                self.rewind(id);
            }
            None => waiting.into_iter().for_each(|(one, _)| self.go_back_with(id, one, false)),
        }
    }

    fn has_room_elsewhere(&self, id: JobId, executor: ComponentId) -> bool {
        let (capacity, tried) = (self.capacity(), &self.jobs[&id].detours);
        let (backfill, demand) =
            (capacity.backfill(), capacity.with_free_devices(id, capacity.demand(id)));
        backfill.free().vacancies(&demand).any(|(one, _)| one != executor && !tried.contains(&one))
    }
}
