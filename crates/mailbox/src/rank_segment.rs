//! The layout of the memory that one incarnation shares with its executor.

use std::sync::Arc;

use cmde_protocol::Rank;
use cmde_protocol::limits::{MIB, RANKS};

use crate::mapping::{Line, Mapping, Shared};
use crate::ring_buffer::{Cursors, RingBuffer};
use crate::sys::{AtomicU32, AtomicU64};

/// The last byte is the layout's version.
pub const MAGIC: u64 = u64::from_le_bytes(*b"CMDEBOX\x01");

/// The outbox holds a batch of a stencil's halos, so that the executor seldom has to be woken early.
pub const OUTBOX_BYTES: usize = 4 * MIB;
pub const INBOX_BYTES: usize = MIB;

const OUTBOX_CURSORS: usize = 2048;
const INBOX_CURSORS: usize = OUTBOX_CURSORS + size_of::<Cursors>();
const OUTBOX: usize = 4096;
const INBOX: usize = OUTBOX + OUTBOX_BYTES;
const PEERS: usize = INBOX + INBOX_BYTES;
const LINKS: usize = PEERS + RANKS as usize * size_of::<Peer>();
/// It has room for all the ranks that may be spawned. Only the pages in use take memory.
pub const BYTES: usize = LINKS + RANKS as usize * size_of::<Link>();

/// How far a rank has come, which decides what its exit means.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    Started,
    Initialized,
    Finalized,
    Aborted(i32),
}

#[derive(Default)]
#[repr(C)]
pub struct Header {
    pub magic: AtomicU64,
    pub attempt: AtomicU64,
    pub rank: AtomicU32,
    /// How many the job had when this incarnation began.
    pub ranks: AtomicU32,
    pub incarnation: AtomicU32,
    /// The rank's place in the node segment.
    pub place: AtomicU32,
    /// Stays zero, so that the library of release 0.1.0 does not look for queues where they were.
    _first_shm_queues: AtomicU32,
    pub hard_clocks: AtomicU32,
    pub ignores_divergence: AtomicU32,
    pub unexpected_budget_bytes: AtomicU64,
    pub use_shm_queues: AtomicU32,
    /// Not zero if the rank is never restored without all others, and so needs no determinants.
    pub never_replays: AtomicU32,
    pub by_executor: Line<ByExecutor>,
    pub by_rank: Line<ByRank>,
    pub flags: Line<Flags>,
    /// The fields of a `World`. The last is one more than the parent, or zero.
    pub world: [AtomicU32; 5],
}

#[derive(Default)]
#[repr(C)]
pub struct ByExecutor {
    /// Not zero while the rank should stay out of shared memory, so that its image can be taken.
    pub gate: AtomicU32,
    /// How the rank should wait, as an encoded [`crate::Spin`].
    pub spin: AtomicU32,
    /// A count that goes up when the rank should look again at what it waits for.
    pub nudges: AtomicU32,
    /// How often the gate has been opened.
    pub pauses: AtomicU32,
    /// How many of this incarnation's determinants are stable.
    pub stable_determinants: AtomicU64,
    /// The rank stands still for an injected fault when it has sent so many messages. Zero is never.
    pub last_message: AtomicU64,
    /// The last round whose determinants are stable, for all members of the rank's group.
    pub stable_round: AtomicU64,
    /// The executor's time at its last tick. A reading of libc's clocks would be logged.
    pub clock_ms: AtomicU64,
    /// Goes up when a direct path is handed over or withdrawn, or its fragments are overdue.
    pub path_news: AtomicU32,
    /// The dispatcher's last reply, as `pmi::to_word` makes it.
    pub reply: AtomicU64,
}

#[derive(Default)]
#[repr(C)]
pub struct ByRank {
    /// Not zero while the rank is touching shared memory.
    pub busy: AtomicU32,
    /// How many programs have claimed the rank segment. The last one holds it.
    pub programs: AtomicU32,
    pub phase: AtomicU32,
    pub abort_code: AtomicU32,
    /// Not zero while the rank has logged outcomes to repeat.
    pub replaying: AtomicU32,
    /// Not zero once a process of the rank has sent SIGKILL, which is then no fault.
    pub has_killed: AtomicU32,
    /// How many polls have been made, so that the executor can close a run of failed ones.
    pub polls: AtomicU64,
    /// How many messages the rank had sent when it last stood still for `last_message`.
    pub halted_after: AtomicU64,
    /// How many requests the rank has made. Release 0.1.0 leaves this and `file_thread` at zero.
    pub requests: AtomicU64,
    /// The id of the thread whose system calls are MPI-IO's just now, or zero.
    pub file_thread: AtomicU32,
    /// How many ranks it knows of, if it has heard of a spawn.
    pub known_ranks: AtomicU32,
}

/// Each flag is raised by the side that waits, and taken by the side that wakes it.
#[derive(Default)]
#[repr(C)]
pub struct Flags {
    pub executor_listens: AtomicU32,
    pub outbox_was_full: AtomicU32,
    pub inbox_was_full: AtomicU32,
    pub awaits_stability: AtomicU32,
}

#[derive(Default)]
#[repr(C)]
pub struct Peer {
    /// The mark of what the rank has consumed from this peer.
    pub consumed: [AtomicU64; 2],
    /// Not zero while the peer's channel is over its quota.
    pub full: AtomicU32,
}

/// The way to one peer.
#[derive(Default)]
#[repr(C)]
pub struct Link {
    /// How many fragments the rank has numbered for it, or zero if none in this incarnation.
    pub sent: AtomicU64,
    /// Messages from this fragment on go unlogged, once there is a `member`.
    pub unlogged_from: AtomicU64,
    /// The peer's seat, if it is in the rank's group.
    pub member: AtomicU64,
    /// The channel has fragments before this that were sent on a direct path.
    pub passed: AtomicU64,
    /// The peer has said that it needs no copy of the fragments before this.
    pub acknowledged: AtomicU64,
    /// The serial of the direct path that may be used, or zero.
    pub path: AtomicU32,
}

// SAFETY: atomics alone.
unsafe impl Shared for Link {}
// SAFETY: atomics alone, as are the fields' types.
unsafe impl Shared for Header {}
// SAFETY: atomics alone.
unsafe impl Shared for Peer {}

const _: () = assert!(size_of::<Header>() <= OUTBOX_CURSORS);

#[derive(Clone)]
pub struct RankSegment(pub Arc<Mapping>);

impl RankSegment {
    #[inline]
    pub fn link(&self, rank: Rank) -> &Link {
        self.0.view(LINKS + rank.index() * size_of::<Link>())
    }

    #[inline]
    pub fn header(&self) -> &Header {
        self.0.view(0)
    }

    #[inline]
    pub fn by_rank(&self) -> &ByRank {
        &self.header().by_rank.0
    }

    #[inline]
    pub fn by_executor(&self) -> &ByExecutor {
        &self.header().by_executor.0
    }

    #[inline]
    pub fn flags(&self) -> &Flags {
        &self.header().flags.0
    }

    #[inline]
    pub fn peer(&self, rank: Rank) -> &Peer {
        self.0.view(PEERS + rank.index() * size_of::<Peer>())
    }

    pub fn outbox(&self) -> RingBuffer {
        RingBuffer::new(self.0.clone(), OUTBOX_CURSORS, OUTBOX, OUTBOX_BYTES)
    }

    pub fn inbox(&self) -> RingBuffer {
        RingBuffer::new(self.0.clone(), INBOX_CURSORS, INBOX, INBOX_BYTES)
    }

    pub fn phase(&self) -> Phase {
        use std::sync::atomic::Ordering::Acquire;
        match self.by_rank().phase.load(Acquire) {
            0 => Phase::Started,
            1 => Phase::Initialized,
            2 => Phase::Finalized,
            _ => Phase::Aborted(self.by_rank().abort_code.load(Acquire) as i32),
        }
    }

    pub fn set_phase(&self, phase: Phase) {
        use std::sync::atomic::Ordering::Release;
        let number = match phase {
            Phase::Started => 0,
            Phase::Initialized => 1,
            Phase::Finalized => 2,
            Phase::Aborted(code) => {
                self.by_rank().abort_code.store(code as u32, Release);
                3
            }
        };
        self.by_rank().phase.store(number, Release);
    }
}
