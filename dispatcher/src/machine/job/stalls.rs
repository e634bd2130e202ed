//! Seeing that every rank waits and nothing is in flight.
//!
//! Ranks tell of their stalls at different moments. That does no harm: the first to be woken after
//! its report would need a message that had been sent before its sender's, and the counts would show
//! that one in flight. So no timeout is involved, and a slow link never looks like a deadlock.

use std::collections::BTreeMap;

use cmde_protocol::Rank;
use cmde_protocol::stall::{Stall, Traffic};

use crate::records::RankRecord;

const RANKS_NAMED: usize = 16;

type ByRank = BTreeMap<Rank, Stall>;

#[derive(Default)]
pub struct Stalls {
    by_rank: ByRank,
    was_throttled: bool,
}

/// Why no rank of a job can be woken.
pub enum Standstill {
    /// A channel is over its quota. Images may yet make room. With who waits for whom.
    Throttled(String),
    /// With how a replay has fallen short.
    Diverged(String),
    /// With who waits for whom.
    Deadlock(String),
}

fn traffic(stall: &Stall, peer: Rank) -> Traffic {
    let place = stall.peers.binary_search_by_key(&peer, |(rank, _)| *rank);
    place.map(|place| stall.peers[place].1).unwrap_or_default()
}

fn is_anything_in_flight(stalls: &ByRank, ranks: &[RankRecord]) -> bool {
    let between_stalled = stalls.iter().any(|(&rank, stall)| {
        stall.peers.iter().any(|(peer, own)| {
            let theirs = stalls.get(peer).map(|other| traffic(other, rank));
            theirs.is_some_and(|theirs| {
                own.sent > theirs.consumed || own.granted > theirs.acknowledged
            })
        })
    });
    let mut finished = (0..).map(Rank).zip(ranks).filter(|(_, record)| record.finished);
    between_stalled
        || finished.any(|(rank, record)| {
            let mut sent = record.sent.iter();
            sent.any(|(peer, mark)| {
                stalls.get(peer).is_some_and(|other| mark.next > traffic(other, rank).consumed)
            })
        })
}

/// How a replay has blocked short of where an earlier incarnation had got, if one has.
fn shortfall(stalls: &ByRank) -> Option<String> {
    let mut pairs = stalls.iter().flat_map(|(&receiver, stall)| {
        stall.peers.iter().map(move |(sender, own)| (receiver, *sender, own))
    });
    let unsent = pairs.find_map(|(receiver, sender, own)| {
        let (stall, waits_for) = stalls.get(&sender).map(|stall| (stall, &stall.waits_for))?;
        let sent = traffic(stall, receiver).sent;
        (sent < own.consumed).then(|| {
            format!("rank {sender} waits for {waits_for}, where it had sent rank {receiver} message {sent}")
        })
    });
    unsent.or_else(|| {
        let (rank, stall) = stalls.iter().find(|(_, stall)| stall.is_short_of_log)?;
        Some(format!("rank {rank} waits for {}, where it had gone on before", stall.waits_for))
    })
}

fn who_waits(stalls: &ByRank, ranks: &[RankRecord]) -> String {
    let waiting =
        stalls.iter().map(|(rank, stall)| format!("rank {rank} waits for {}", stall.waits_for));
    let finished = ranks.iter().enumerate().filter(|(_, record)| record.finished);
    let all = waiting.chain(finished.map(|(rank, _)| format!("rank {rank} has exited")));
    let mut lines: Vec<String> = all.take(RANKS_NAMED).collect();
    if ranks.len() > RANKS_NAMED {
        lines.push(format!("and {} more", ranks.len() - RANKS_NAMED));
    }
    lines.join("; ")
}

impl Stalls {
    pub fn note(&mut self, rank: Rank, stall: Stall) {
        self.by_rank.insert(rank, stall);
    }

    pub fn forget(&mut self, rank: Rank) {
        self.by_rank.remove(&rank);
    }

    pub fn forget_all(&mut self) {
        self.by_rank.clear();
    }

    /// A job is found to be throttled only once.
    pub fn standstill(&mut self, ranks: &[RankRecord]) -> Option<Standstill> {
        let (stalls, unfinished) =
            (&self.by_rank, ranks.iter().filter(|rank| !rank.finished).count());
        if stalls.is_empty() || stalls.len() < unfinished || is_anything_in_flight(stalls, ranks) {
            return None;
        }
        let waits = who_waits(stalls, ranks);
        if stalls.values().any(|stall| stall.is_throttled) {
            return (!std::mem::replace(&mut self.was_throttled, true))
                .then_some(Standstill::Throttled(waits));
        }
        Some(shortfall(stalls).map_or(Standstill::Deadlock(waits), Standstill::Diverged))
    }
}
