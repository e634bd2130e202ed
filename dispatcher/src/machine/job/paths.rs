//! What the dispatcher does for a job's direct paths: it tells executors where the ranks are, and hears
//! which ways their messages go.

use std::collections::{BTreeMap, BTreeSet};

use cmde_protocol::access::KeyId;
use cmde_protocol::control::{Order, Proof};
use cmde_protocol::job::Route;
use cmde_protocol::limits::{LISTED_PEERS, PATHS};
use cmde_protocol::path::{Contact, Places, Routes};
use cmde_protocol::{Incarnation, Rank};

use super::Job;
use crate::machine::Ready;
use crate::machine::membership::Membership;
use crate::records::RankRecord;

#[derive(Default)]
pub struct Paths {
    have_places_changed: bool,
    /// The last report of each rank, with who made it.
    routes: BTreeMap<Rank, (Incarnation, Routes)>,
}

impl Paths {
    pub fn note_move(&mut self) {
        self.have_places_changed = true;
    }

    pub fn note_routes(&mut self, incarnation: Incarnation, mut routes: Routes) {
        routes.direct.truncate(PATHS);
        routes.relayed.truncate(LISTED_PEERS);
        self.routes.insert(incarnation.rank, (incarnation, routes));
    }
}

impl Job {
    pub fn routes(&self, rank: Rank) -> Option<&Routes> {
        let ((reporter, routes), record) =
            (self.paths.routes.get(&rank)?, self.record.ranks.get(rank.index())?);
        let is_current =
            Some(reporter.attempt) == self.attempt() && reporter.number == record.incarnation;
        (is_current && record.pid.is_some()).then_some(routes)
    }

    fn may_have_paths(&self) -> bool {
        let is_spread = self.record.current().is_some_and(|attempt| attempt.executors.len() > 1);
        is_spread && self.spec.route == Route::Auto
    }

    /// For the ranks that have just been placed, before their executors count among the attempt's.
    pub fn proof_of_replays(&self) -> Proof {
        let is_behind =
            |rank: &&RankRecord| !rank.finished && (rank.pid.is_none() || rank.is_replaying);
        match self.record.ranks.iter().filter(is_behind).count() {
            _ if !self.may_have_paths() => Proof::News,
            1 => Proof::Stall,
            _ => Proof::Savepoint,
        }
    }

    pub fn tell_places(&mut self, members: &Membership, ready: &mut Ready) {
        let is_news = std::mem::take(&mut self.paths.have_places_changed);
        let Some(attempt) = self.attempt().filter(|_| is_news && self.may_have_paths()) else {
            return;
        };
        let ranks = self.record.ranks.iter().map(|rank| Some((rank.incarnation, rank.executor?)));
        let hosts = BTreeSet::from_iter(self.record.ranks.iter().filter_map(|rank| rank.executor));
        let executors = hosts.iter().filter_map(|&id| members.get(id)).map(|member| Contact {
            id: member.id,
            // A member on a Unix link is the founder's own.
            key: member.key.unwrap_or(KeyId::FOUNDER),
            address: member.address.clone(),
        });
        let places = Places { attempt, ranks: ranks.collect(), executors: executors.collect() };
        hosts.into_iter().for_each(|id| members.order(id, Order::Places(places.clone()), ready));
    }
}
