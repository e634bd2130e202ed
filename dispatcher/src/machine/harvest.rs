//! Having ranks that still run deliver their outputs, for `cmde fetch`.

use cmde_protocol::client::Reply;
use cmde_protocol::control::Order;
use cmde_protocol::{JobId, Life, LinkId};

use super::{Dispatcher, Send};

impl Dispatcher {
    pub(super) fn harvest(&mut self, id: JobId, client: LinkId) {
        let mut placed = Vec::new();
        for (_, job) in self.jobs.range(id.family()).filter(|(_, job)| job.spec.inputs.is_some()) {
            let runs = |(life, _): &(Life, _)| job.record.ranks[life.rank.index()].pid.is_some();
            placed.extend(job.placed().into_iter().filter(runs));
        }
        self.harvests.insert(client, placed.iter().map(|(life, _)| *life).collect());
        placed.into_iter().for_each(|(life, executor)| self.order(executor, Order::Harvest(life)));
    }

    pub(super) fn handle_harvested(&mut self, life: Life, outcome: Result<(), String>) {
        for (&link, awaited) in &mut self.harvests {
            if let (true, Err(cause)) = (awaited.remove(&life), &outcome) {
                let notice = format!("rank {} cannot deliver its outputs now: {cause}", life.rank);
                self.ready.sends.push(Send::Link(link, Reply::Notice(notice).into()));
            }
        }
    }

    /// A rank that has ended has delivered, and one that is out of reach will not.
    pub(super) fn answer_harvests(&mut self) {
        for (link, mut awaited) in std::mem::take(&mut self.harvests) {
            awaited.retain(|&life| {
                let host =
                    self.current(life).and_then(|(_, executor)| self.presence.get(&executor));
                host.is_some_and(|presence| presence.link.is_some())
            });
            match awaited.is_empty() {
                true => self.ready.sends.push(Send::Link(link, Reply::Done.into())),
                false => drop(self.harvests.insert(link, awaited)),
            }
        }
    }
}
