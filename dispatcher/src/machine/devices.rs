//! Which job and which rank has which of an executor's devices. A step uses its script's.

use std::collections::BTreeMap;

use cmde_protocol::devices::Device;
use cmde_protocol::{ComponentId, Incarnation, JobId, Rank};

use super::Dispatcher;
use super::job::Job;

impl Dispatcher {
    /// Gives the job the devices for the room that it now has, and each rank that is about to start its share.
    pub(super) fn assign_devices(&mut self, id: JobId, started: &[(Incarnation, ComponentId)]) {
        let owner = self.jobs[&id].record.step().map_or(id, |step| step.script);
        if self.jobs.get(&owner).is_none_or(|owner| owner.spec.resources.devices.is_none()) {
            return;
        }
        let users = Vec::from_iter(self.steps.open_of(owner).into_iter().chain([owner]));
        let mut former = BTreeMap::new();
        for (one, _) in started {
            former.insert(
                one.rank,
                std::mem::take(&mut self.job(id).edit().ranks[one.rank.index()].devices),
            );
        }
        self.settle_devices(owner, &users);
        for &(Incarnation { rank, .. }, executor) in started {
            let mut held = Vec::from_iter(self.jobs[&owner].devices_on(executor));
            let job = &self.jobs[&id];
            let mut share =
                match job.spec.resources.devices.as_ref().filter(|_| !job.record.is_script()) {
                    None => held.into_iter().cloned().collect(),
                    Some(need) => {
                        let set_of = |rank: Rank| need.sets_for(rank.0 + 1);
                        let mates = job.record.each_rank().filter(|(other, record)| {
                            set_of(*other) == set_of(rank) && record.executor == Some(executor)
                        });
                        let of_mates =
                            Vec::from_iter(mates.flat_map(|(_, record)| &record.devices));
                        let uses = self.uses_of_devices(&users, executor, false);
                        // An image is of use only with the devices that it had.
                        held.sort_by_key(|device| {
                            (
                                !of_mates.contains(device),
                                uses.get(device),
                                !former[&rank].contains(device),
                            )
                        });
                        need.take(1, &held)
                    }
                };
            share.sort();
            self.job(id).edit().ranks[rank.index()].devices = share;
        }
    }

    /// How many ranks of these jobs have each device. A script has all that it holds, and counts only `with_scripts`.
    fn uses_of_devices(
        &self,
        users: &[JobId],
        executor: ComponentId,
        with_scripts: bool,
    ) -> BTreeMap<&Device, u32> {
        let jobs = users
            .iter()
            .map(|id| &self.jobs[id])
            .filter(|job| with_scripts || !job.record.is_script());
        let ranks =
            jobs.flat_map(|job| &job.record.ranks).filter(|rank| rank.executor == Some(executor));
        let mut uses = BTreeMap::new();
        ranks
            .flat_map(|rank| &rank.devices)
            .for_each(|device| *uses.entry(device).or_default() += 1);
        uses
    }

    fn settle_devices(&mut self, id: JobId, users: &[JobId]) {
        let (job, mut ranks) = (&self.jobs[&id], BTreeMap::<ComponentId, u32>::new());
        let Some(need) = &job.spec.resources.devices else { return };
        job.placements().into_iter().for_each(|executor| *ranks.entry(executor).or_default() += 1);
        let (holding, capacity) =
            (|executor| Vec::from_iter(job.devices_on(executor)), self.capacity());
        let mut free = capacity.devices_for(id);
        let choose = |(executor, ranks): (ComponentId, u32)| {
            let (mut free, uses) = (
                free.remove(&executor).unwrap_or_default(),
                self.uses_of_devices(users, executor, true),
            );
            let before = holding(executor);
            free.sort_by_key(|device| (!uses.contains_key(device), !before.contains(device)));
            let in_use = need.sets_among(&Vec::from_iter(uses.into_keys()));
            (executor, need.take(need.sets_for(ranks).max(in_use), &free))
        };
        let devices = Vec::from_iter(ranks.into_iter().map(choose));
        if devices != job.record.devices {
            self.job(id).edit().devices = devices;
        }
    }

    /// Whether the script's devices are enough for this step, by itself or `beside` those that run.
    pub(super) fn has_devices_for(
        &self,
        script: JobId,
        step: &cmde_protocol::job::JobSpec,
        beside: &[JobId],
    ) -> bool {
        let count = |spec: &cmde_protocol::job::JobSpec, name: &str| {
            let Some(need) = &spec.resources.devices else { return 0 };
            let kind = cmde_protocol::devices::kind;
            let in_a_set: u32 = need
                .set
                .iter()
                .filter(|amount| kind(&amount.name) == kind(name))
                .map(|amount| amount.count)
                .sum();
            in_a_set * need.sets_for(spec.ntasks())
        };
        let running = beside
            .iter()
            .map(|id| &self.jobs[id])
            .filter(|job: &&Job| job.record.current().is_some());
        let users = Vec::from_iter(
            running
                .map(|job| &job.spec)
                .filter(|spec| !spec.conduct.overlaps && !step.conduct.overlaps)
                .chain([step]),
        );
        let mut amounts = step.resources.devices.iter().flat_map(|need| &need.set);
        amounts.all(|amount| {
            users.iter().map(|spec| count(spec, &amount.name)).sum::<u32>()
                <= count(&self.jobs[&script].spec, &amount.name)
        })
    }
}
