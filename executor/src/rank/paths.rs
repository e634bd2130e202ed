//! A rank's direct paths, as its executor sees them: which it wants, which it has, and what they owe it.
//! `crate::dialler` has what all ranks of an executor share.

use std::collections::{BTreeMap, BTreeSet};

use cmde_mailbox::{Exchange, ExecutorSide};
use cmde_protocol::channel::Source;
use cmde_protocol::clause::Clause;
use cmde_protocol::control::RankReport;
use cmde_protocol::group::Members;
use cmde_protocol::limits::RANKS;
use cmde_protocol::limits::{LISTED_PEERS, PATHS};
use cmde_protocol::path::{Places, Routes};
use cmde_protocol::{Incarnation, IncarnationNumber, Rank};

use super::{ProcessCommand, RankMachine};

/// The pause after a call that is refused or a path that ends: the first, and the longest. Each is
/// twice the last, until a path has lasted as long as the longest.
const PAUSE_MS: [u64; 2] = [50, 10_000];
/// A path that has carried nothing for so long gives way to one that is wanted.
const IDLE_MS: u64 = 2_000;
const REPORT_EVERY_MS: u64 = 250;

struct Open {
    incarnation: IncarnationNumber,
    serial: u32,
    opened_ms: u64,
    /// The counts at the last look, and since when they have stood.
    exchange: Exchange,
    used_ms: u64,
}

/// The fragments of one sender that the channel has left to a path.
#[derive(Default)]
struct Owed {
    end: u64,
    fetched: u64,
    is_overdue: bool,
}

#[derive(Default)]
pub struct Paths {
    open: BTreeMap<Rank, Open>,
    /// By serial, the paths that the rank has been given and has not closed, withdrawn ones too.
    given: BTreeMap<u32, (Rank, IncarnationNumber)>,
    last_serial: u32,
    /// Its process can take no path.
    pub is_unable: bool,
    /// The peers with traffic and no path since they were last called, and since when that is known.
    wanted: BTreeMap<Rank, Option<u64>>,
    /// Until when a peer is not called, and for how long that was.
    pauses: BTreeMap<Rank, (u64, u64)>,
    /// A member's earlier incarnations are refused, even before the dispatcher has said where it is.
    members: BTreeMap<Rank, IncarnationNumber>,
    owed: BTreeMap<Rank, Owed>,
    /// The peers on other executors that it has had traffic with.
    far: BTreeSet<Rank>,
    reported: (Routes, u64),
    now_ms: u64,
}

impl Paths {
    pub fn note_use(&mut self, peer: Rank) {
        if !self.open.contains_key(&peer) {
            self.wanted.entry(peer).or_default();
        }
    }

    pub fn pause(&mut self, peer: Rank, now_ms: u64) {
        let (until_ms, for_ms) = self.pauses.entry(peer).or_default();
        *for_ms = (2 * *for_ms).clamp(PAUSE_MS[0], PAUSE_MS[1]);
        *until_ms = now_ms + *for_ms;
    }

    pub fn count(&self) -> usize {
        self.open.len()
    }

    /// The peers that may be called now, each with how long that has been so.
    pub fn wanted(&self, now_ms: u64) -> impl Iterator<Item = (Rank, u64)> {
        self.wanted.iter().filter_map(move |(peer, since_ms)| {
            let free_ms = self.pauses.get(peer).map_or(0, |(until_ms, _)| *until_ms);
            Some((*peer, now_ms.checked_sub(free_ms.max((*since_ms)?))?))
        })
    }

    /// Only more traffic makes the peer wanted again.
    pub fn forgo(&mut self, peer: Rank) {
        self.wanted.remove(&peer);
    }

    fn idlest(&self, now_ms: u64) -> Option<Rank> {
        let (peer, open) = self.open.iter().min_by_key(|(_, open)| open.used_ms)?;
        (now_ms >= open.used_ms + IDLE_MS).then_some(*peer)
    }

    /// Whether so many more paths would fit beside those that it has, or one in the place of an idle one.
    pub fn has_room(&self, more: usize, now_ms: u64) -> bool {
        // A rank that is outside MPI closes none.
        let is_hoarding = self.given.len() >= 2 * PATHS;
        !(is_hoarding || self.is_unable)
            && (self.open.len() + more <= PATHS || (more == 1 && self.idlest(now_ms).is_some()))
    }

    /// Whether the rank may still take fragments from an earlier incarnation of a member of its group.
    pub fn has_any_to_a_forerunner(&self) -> bool {
        let is_fenced = |&(peer, number): &_| self.is_fenced(peer, number);
        Clause::ReachOfPaths.holds() && self.given.values().any(is_fenced)
    }

    fn is_fenced(&self, peer: Rank, number: IncarnationNumber) -> bool {
        self.members.get(&peer).is_some_and(|current| number < *current)
    }

    pub fn note_overdue(&mut self, peer: Rank) {
        self.owed.entry(peer).and_modify(|owed| owed.is_overdue = true);
    }

    pub fn repeat_report(&mut self) {
        self.reported = Default::default();
    }
}

impl RankMachine {
    /// Whether a path to this incarnation may be given to the rank.
    pub fn takes_path_to(&self, peer: Incarnation, now_ms: u64) -> bool {
        let has_room =
            self.paths.has_room(usize::from(!self.paths.open.contains_key(&peer.rank)), now_ms);
        self.is_running() && has_room && !self.paths.is_fenced(peer.rank, peer.number)
    }

    /// Names a new path in the mailbox, and returns its serial. It replaces any other to that rank, which its far end has given up.
    pub fn open_path(
        &mut self,
        peer: Incarnation,
        mailbox: &mut impl ExecutorSide,
        now_ms: u64,
    ) -> u32 {
        let is_full = self.paths.open.len() >= PATHS && !self.paths.open.contains_key(&peer.rank);
        if let Some(idlest) = self.paths.idlest(now_ms).filter(|_| is_full) {
            self.end_path(idlest);
            mailbox.set_path(idlest, 0);
        } else if self.paths.open.contains_key(&peer.rank) {
            self.end_path(peer.rank);
        }
        let paths = &mut self.paths;
        paths.last_serial += 1;
        let (incarnation, serial, exchange) = (peer.number, paths.last_serial, Exchange::default());
        let open = Open { incarnation, serial, opened_ms: now_ms, exchange, used_ms: now_ms };
        paths.open.insert(peer.rank, open);
        mailbox.set_clock(now_ms);
        mailbox.set_path(peer.rank, serial);
        paths.given.insert(serial, (peer.rank, incarnation));
        paths.wanted.remove(&peer.rank);
        paths.far.insert(peer.rank);
        serial
    }

    pub fn withdraw_paths(&mut self, is_over: impl Fn(Rank, IncarnationNumber) -> bool) {
        let open = self.paths.open.iter().filter(|(peer, open)| is_over(**peer, open.incarnation));
        for peer in Vec::from_iter(open.map(|(peer, _)| *peer)) {
            self.end_path(peer);
            self.actions.ask(ProcessCommand::WithdrawPath(peer));
        }
    }

    fn end_path(&mut self, peer: Rank) {
        let now_ms = self.paths.now_ms;
        if self.paths.open.remove(&peer).is_some_and(|open| now_ms >= open.opened_ms + PAUSE_MS[1])
        {
            self.paths.pauses.remove(&peer);
        }
        self.paths.pause(peer, now_ms);
        self.paths.note_overdue(peer);
        self.sent.kept.log(|other| other == peer, &mut self.outgoing, &mut self.actions);
    }

    pub fn handle_path_closed(&mut self, serial: u32, reach: u64) {
        let Some((peer, _)) = self.paths.given.remove(&serial) else { return };
        if Clause::ReachOfPaths.holds() {
            self.note_reach(peer, reach);
        }
        if self.paths.open.get(&peer).is_some_and(|open| open.serial == serial) {
            self.end_path(peer);
        }
    }

    pub(super) fn fence_paths(&mut self, members: &Members) {
        let members = BTreeMap::from_iter(super::member::restarted(members));
        self.withdraw_paths(|peer, number| members.get(&peer).is_some_and(|new| number < *new));
        self.paths.members = members;
    }

    pub fn handle_places(&mut self, places: &Places, former: Option<&Places>) {
        let number = |places: &Places, peer| Some(places.find(peer)?.0.number);
        self.withdraw_paths(|peer, other| number(places, peer) != Some(other));
        let has_stayed =
            |peer: Rank| number(places, peer) == former.and_then(|former| number(former, peer));
        self.paths.pauses.retain(|peer, _| has_stayed(*peer));
        self.paths.far.retain(|peer| has_stayed(*peer));
    }

    pub(super) fn handle_passed(&mut self, sender: Rank, end: u64) {
        if sender.0 < RANKS && Clause::FetchWhatPathsLose.holds() {
            let owed = self.paths.owed.entry(sender).or_default();
            owed.end = end.max(owed.end);
            self.paths.note_use(sender);
        }
    }

    /// Sorts out the peers that have had traffic since the last tick. `is_far` knows those on other executors.
    pub fn note_far_peers(&mut self, is_far: impl Fn(Rank) -> bool, now_ms: u64) {
        let Paths { wanted, far, .. } = &mut self.paths;
        wanted.retain(|&peer, since_ms| {
            since_ms.is_some() || {
                *since_ms = Some(now_ms);
                is_far(peer).then(|| far.insert(peer)).is_some()
            }
        });
    }

    /// Reads what the rank's peers have acknowledged. To be called before its outbox is read, which spares copies.
    pub fn read_acknowledgements(&mut self, mailbox: &impl ExecutorSide) {
        for &peer in self.paths.open.keys().filter(|_| self.sent.keeps_copies) {
            self.sent.kept.note_acknowledged(peer, mailbox.exchange_with(peer).acknowledged);
        }
    }

    /// To be called at each tick.
    pub fn review_paths(&mut self, mailbox: &mut impl ExecutorSide, now_ms: u64) {
        if !self.is_running() {
            return;
        }
        mailbox.set_clock(now_ms);
        self.read_acknowledgements(mailbox);
        self.sent.kept.handle_tick(now_ms, &mut self.outgoing, &mut self.actions);
        let Self { paths, incoming, actions, sent, .. } = self;
        paths.now_ms = now_ms;
        std::mem::take(&mut sent.far).into_iter().for_each(|peer| paths.note_use(peer));
        for (&peer, open) in &mut paths.open {
            let exchange = mailbox.exchange_with(peer);
            if std::mem::replace(&mut open.exchange, exchange) != exchange {
                open.used_ms = now_ms;
            }
        }
        paths.owed.retain(|&sender, owed| {
            let consumed = mailbox.exchange_with(sender).consumed;
            let lacking = consumed.max(owed.fetched)..owed.end;
            let is_lost = std::mem::take(&mut owed.is_overdue) || !paths.open.contains_key(&sender);
            if !lacking.is_empty() && is_lost {
                owed.fetched = owed.end;
                incoming.fetch(Source::Rank(sender), lacking, actions);
            } else if !lacking.is_empty() {
                mailbox.set_passed(sender, owed.end);
            }
            consumed < owed.end
        });
        self.report_routes(now_ms);
    }

    fn report_routes(&mut self, now_ms: u64) {
        let Paths { open, far, reported: (reported, next_ms), .. } = &mut self.paths;
        if now_ms < *next_ms {
            return;
        }
        let relayed = far.iter().filter(|peer| !open.contains_key(peer)).take(LISTED_PEERS);
        let routes = Routes {
            direct: open.keys().map(|peer| peer.0).collect(),
            relayed: relayed.map(|peer| peer.0).collect(),
        };
        if routes != *reported {
            (*reported, *next_ms) = (routes.clone(), now_ms + REPORT_EVERY_MS);
            self.tell(RankReport::Routes(routes));
        }
    }
}
