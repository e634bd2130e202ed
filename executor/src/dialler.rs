//! Decides which direct paths an executor calls for, and which calls it takes.
//!
//! Either end may call, so one that can be reached is enough. A path is wanted from its first traffic.

use std::collections::BTreeMap;

use cmde_protocol::access::KeyId;
use cmde_protocol::path::{Call, Contact, Places};
use cmde_protocol::{AttemptId, ComponentId, Incarnation, Rank};

use crate::group::Ranks;

/// Of all its ranks together. Each call takes one of the host's ports.
const MOST_PATHS: usize = 4_096;
/// Each costs both executors a handshake, for which their ranks' traffic waits.
const CALLS_AT_ONCE: usize = 16;
/// Where both ends can be called, the higher rank leaves the lower so long to do it.
const SECOND_TURN_MS: u64 = 1_000;
/// An executor that cannot be reached is left alone for a time that doubles from the first to the second.
const PAUSE_MS: [u64; 2] = [1_000, 60_000];

/// Why a call has brought no path.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Miss {
    Refused,
    Unreached,
}

enum Reach {
    Good,
    Bad { until_ms: u64, for_ms: u64 },
}

#[derive(Default)]
pub struct Dialler {
    /// Set while the executor has no direct paths at all.
    pub is_barred: bool,
    places: BTreeMap<AttemptId, Places>,
    /// The calls that are under way, and to whom.
    calls: BTreeMap<Call, ComponentId>,
    reach: BTreeMap<ComponentId, Reach>,
}

fn paths_of(ranks: &Ranks) -> usize {
    ranks.values().map(|rank| rank.paths.count()).sum()
}

impl Dialler {
    pub fn handle_places(&mut self, places: Places, ranks: &mut Ranks) {
        let former = self.places.get(&places.attempt);
        for (_, rank) in ranks.iter_mut().filter(|(own, _)| own.attempt == places.attempt) {
            rank.handle_places(&places, former);
        }
        self.places.insert(places.attempt, places);
    }

    pub fn keep(&mut self, is_kept: impl Fn(AttemptId) -> bool) {
        self.places.retain(|attempt, _| is_kept(*attempt));
        let contacts = self.places.values().flat_map(|places| &places.executors);
        self.reach.retain(|id, _| contacts.clone().any(|contact| contact.id == *id));
    }

    /// The executor of an incarnation that is current, as far as is known here.
    fn contact(&self, incarnation: Incarnation) -> Option<&Contact> {
        let (current, contact) = self.places.get(&incarnation.attempt)?.find(incarnation.rank)?;
        (current == incarnation).then_some(contact)
    }

    /// Whether `own` may be given a path to `peer`.
    pub fn allows(&self, [own, peer]: [Incarnation; 2], ranks: &Ranks, now_ms: u64) -> bool {
        let executors = self.contact(own).zip(self.contact(peer));
        !self.is_barred
            && own.attempt == peer.attempt
            && executors.is_some_and(|(here, there)| here.id != there.id)
            && ranks.get(&own).is_some_and(|rank| rank.takes_path_to(peer, now_ms))
            && paths_of(ranks) < MOST_PATHS
    }

    /// Whether a call is taken from an executor that has shown this key.
    pub fn admits(&self, call: Call, caller: KeyId, ranks: &Ranks, now_ms: u64) -> bool {
        self.contact(call.from).is_some_and(|contact| contact.key == caller)
            && self.allows([call.to, call.from], ranks, now_ms)
    }

    /// Returns the calls to make now. Each must be followed by [`Self::handle_outcome`].
    pub fn handle_tick(&mut self, ranks: &mut Ranks, now_ms: u64) -> Vec<(Call, Contact)> {
        let (mut calls, mut room) = (Vec::new(), MOST_PATHS.saturating_sub(paths_of(ranks)));
        for (&own, rank) in ranks.iter_mut().filter(|(_, rank)| rank.is_running()) {
            self.is_barred.then(|| rank.withdraw_paths(|_, _| true));
            let Some(places) = self.places.get(&own.attempt) else { continue };
            let Some((_, here)) = places.find(own.rank) else { continue };
            let far = |peer: Rank| places.find(peer).filter(|(_, there)| there.id != here.id);
            rank.note_far_peers(|peer| far(peer).is_some(), now_ms);
            for (peer, wanted_ms) in Vec::from_iter(rank.paths.wanted(now_ms)) {
                let under_way = self.calls.keys().filter(|call| call.from == own).count();
                let is_possible = |(_, there): &(_, &Contact)| {
                    there.listens() && !self.is_barred && room > 0 && rank.paths.has_room(1, now_ms)
                };
                let Some((to, there)) = far(peer).filter(is_possible) else {
                    rank.paths.forgo(peer);
                    continue;
                };
                let call = Call { from: own, to };
                let is_its_turn = own.rank < peer || !here.listens() || wanted_ms >= SECOND_TURN_MS;
                // Until an executor is known to answer, one call tries for all.
                let is_open = match self.reach.get(&there.id) {
                    Some(Reach::Good) => !self.calls.contains_key(&call),
                    Some(Reach::Bad { until_ms, .. }) if now_ms < *until_ms => {
                        rank.paths.forgo(peer);
                        continue;
                    }
                    _ => !self.calls.values().any(|id| *id == there.id),
                };
                let has_room =
                    self.calls.len() < CALLS_AT_ONCE && rank.paths.has_room(under_way + 1, now_ms);
                if is_its_turn && is_open && has_room {
                    rank.paths.forgo(peer);
                    self.calls.insert(call, there.id);
                    calls.push((call, there.clone()));
                    room -= 1;
                }
            }
        }
        calls
    }

    pub fn handle_outcome(
        &mut self,
        call: Call,
        miss: Option<Miss>,
        ranks: &mut Ranks,
        now_ms: u64,
    ) {
        let Some(executor) = self.calls.remove(&call) else { return };
        if let Some(rank) = ranks.get_mut(&call.from).filter(|_| miss == Some(Miss::Refused)) {
            rank.paths.pause(call.to.rank, now_ms);
        }
        let bad_for = |for_ms| Reach::Bad { until_ms: now_ms + for_ms, for_ms };
        let reach = match (miss, self.reach.get(&executor)) {
            (None | Some(Miss::Refused), _) => Reach::Good,
            (_, Some(Reach::Bad { until_ms, .. })) if now_ms < *until_ms => return,
            (_, Some(Reach::Bad { for_ms, .. })) => bad_for(PAUSE_MS[1].min(2 * for_ms)),
            _ => bad_for(PAUSE_MS[0]),
        };
        self.reach.insert(executor, reach);
    }
}
