//! Having ranks that still run deliver their outputs, for `cmde fetch`.

use std::collections::{BTreeMap, BTreeSet};

use cmde_protocol::client::Reply;
use cmde_protocol::control::Order;
use cmde_protocol::{Incarnation, JobId, LinkId};

use crate::machine::{Jobs, Membership, Ready};

/// For each client that waits, the ranks that have yet to deliver.
#[derive(Default)]
pub struct StageOuts(BTreeMap<LinkId, BTreeSet<Incarnation>>);

impl StageOuts {
    pub fn begin(
        &mut self,
        client: LinkId,
        id: JobId,
        jobs: &Jobs,
        members: &Membership,
        ready: &mut Ready,
    ) {
        let mut awaited = BTreeSet::new();
        for job in jobs.and_tasks(id).filter(|job| job.spec.inputs.is_some()) {
            for (incarnation, executor) in job.placed() {
                if job.record.ranks[incarnation.rank.index()].pid.is_some() {
                    members.order(executor, Order::StageOut(incarnation), ready);
                    awaited.insert(incarnation);
                }
            }
        }
        self.0.insert(client, awaited);
    }

    pub fn remove(&mut self, client: LinkId) {
        self.0.remove(&client);
    }

    pub fn note_delivery(
        &mut self,
        incarnation: Incarnation,
        outcome: Result<(), String>,
        ready: &mut Ready,
    ) {
        for (&link, awaited) in &mut self.0 {
            if let (true, Err(cause)) = (awaited.remove(&incarnation), &outcome) {
                let notice =
                    format!("rank {} cannot deliver its outputs now: {cause}", incarnation.rank);
                ready.send(link, Reply::Notice(notice));
            }
        }
    }

    /// A rank that has ended has delivered, and one that is out of reach will not.
    pub fn answer(&mut self, jobs: &Jobs, members: &Membership, ready: &mut Ready) {
        self.0.retain(|&link, awaited| {
            awaited.retain(|&incarnation| {
                jobs.current(incarnation).and_then(|(_, host)| members.link_of(host)).is_some()
            });
            awaited.is_empty().then(|| ready.send(link, Reply::Done)).is_none()
        });
    }
}
