//! How each [`Outbound`] lies in a ring's record.

use std::ops::Range;

use cmde_protocol::outbound::Outbound;
use cmde_protocol::{IncarnationNumber, Rank};

use crate::ring_buffer::{Record, Writer};

pub const FRAGMENT: u32 = 0;
pub const DELIVERED: u32 = 1;
const DETERMINANT: u32 = 2;
const PARKED: u32 = 3;
const UNPARKED: u32 = 4;
const FETCH: u32 = 5;
const DIVERGED: u32 = 6;
const ATTACHED: u32 = 7;
const STRAYED: u32 = 8;
const STALLED: u32 = 9;
const AWAITS_STABILITY: u32 = 10;
const OVERDUE: u32 = 11;
const PATH_CLOSED: u32 = 12;
const TAKES_NO_PATHS: u32 = 13;
const REQUEST: u32 = 14;
const RACING_THREADS: u32 = 15;
/// The kinds from here on are those of [`direct`].
const DIRECT: u32 = 256;

/// The kind of a fragment on a direct path names its receiver's incarnation.
#[inline]
pub fn direct(to: IncarnationNumber) -> u32 {
    DIRECT + to.0
}

#[inline(always)]
pub fn push(outbox: &mut Writer, outbound: &Outbound) -> bool {
    let mut push_range = |kind, rank: &Rank, range: &Range<u64>| {
        outbox.push(kind, rank.0.into(), [&range.start.to_ne_bytes(), &range.end.to_ne_bytes()])
    };
    match outbound {
        Outbound::Parked(rank, range) => push_range(PARKED, rank, range),
        Outbound::Unparked(rank, range) => push_range(UNPARKED, rank, range),
        Outbound::Fetch(rank, range) => push_range(FETCH, rank, range),
        Outbound::Fragment { needs, bytes } => outbox.push(FRAGMENT, *needs, [bytes, &[]]),
        Outbound::Delivered { to, bytes } => outbox.push(DELIVERED, to.0.into(), [bytes, &[]]),
        Outbound::Direct { to, needs, bytes } => outbox.push(direct(*to), *needs, [bytes, &[]]),
        Outbound::Overdue(peer) => outbox.push(OVERDUE, peer.0.into(), [&[], &[]]),
        Outbound::PathClosed { serial, reach } => {
            outbox.push(PATH_CLOSED, (*serial).into(), [&reach.to_ne_bytes(), &[]])
        }
        Outbound::Attached(program) => outbox.push(ATTACHED, (*program).into(), [&[], &[]]),
        Outbound::Determinant { round, bytes } => outbox.push(DETERMINANT, *round, [bytes, &[]]),
        Outbound::TakesNoPaths => outbox.push(TAKES_NO_PATHS, 0, [&[], &[]]),
        Outbound::AwaitsStability => outbox.push(AWAITS_STABILITY, 0, [&[], &[]]),
        Outbound::Diverged(text) => outbox.push(DIVERGED, 0, [text, &[]]),
        Outbound::Strayed(text) => outbox.push(STRAYED, 0, [text, &[]]),
        Outbound::Stalled(bytes) => outbox.push(STALLED, 0, [bytes, &[]]),
        Outbound::Request(bytes) => outbox.push(REQUEST, 0, [bytes, &[]]),
        Outbound::RacingThreads => outbox.push(RACING_THREADS, 0, [&[], &[]]),
    }
}

#[inline]
pub fn parse(Record { kind, word, bytes }: Record<'_>) -> Option<Outbound<'_>> {
    let rank = Rank(word as u32);
    let range = || {
        let (start, end) = bytes.split_first_chunk()?;
        let range = u64::from_ne_bytes(*start)..u64::from_ne_bytes(end.try_into().ok()?);
        (!range.is_empty()).then_some(range)
    };
    Some(match kind {
        FRAGMENT => Outbound::Fragment { needs: word, bytes },
        DELIVERED => Outbound::Delivered { to: IncarnationNumber(word as u32), bytes },
        DIRECT.. => Outbound::Direct { to: IncarnationNumber(kind - DIRECT), needs: word, bytes },
        OVERDUE => Outbound::Overdue(rank),
        PATH_CLOSED => Outbound::PathClosed {
            serial: word as u32,
            reach: u64::from_ne_bytes(bytes.try_into().ok()?),
        },
        ATTACHED => Outbound::Attached(word as u32),
        DETERMINANT => Outbound::Determinant { round: word, bytes },
        TAKES_NO_PATHS => Outbound::TakesNoPaths,
        AWAITS_STABILITY => Outbound::AwaitsStability,
        PARKED => Outbound::Parked(rank, range()?),
        UNPARKED => Outbound::Unparked(rank, range()?),
        FETCH => Outbound::Fetch(rank, range()?),
        DIVERGED => Outbound::Diverged(bytes),
        STRAYED => Outbound::Strayed(bytes),
        STALLED => Outbound::Stalled(bytes),
        REQUEST => Outbound::Request(bytes),
        RACING_THREADS => Outbound::RacingThreads,
        _ => return None,
    })
}
