//! Messages between the dispatcher and the other components.

use std::ffi::OsString;

use serde::{Deserialize, Serialize};

use crate::access::{Abilities, KeyId};
use crate::chaos::{FaultKind, Impairment, Trigger, Watch};
use crate::conduct::Signal;
use crate::cpu::Features;
use crate::devices::Device;
use crate::group::{Members, Membership, Tail, Void};
use crate::job::{JobSpec, Usage};
use crate::output::{Bookmark, Page, PageError};
use crate::path::{Places, Routes};
use crate::pmi::{self, Sharers, World};
use crate::ring::Plan;
use crate::savepoint::{self, SavedRank};
use crate::setback::Setback;
use crate::stall::Stall;
use crate::step::{Answer, Question};
use crate::store::{ChunkHash, ImageKey, KeptImage, LiveImages};
use crate::{
    Address, AttemptId, ChannelId, ComponentId, Epoch, ImageId, Incarnation, JobId, Rank, Role,
    SavepointId, Server,
};

/// The first message on every link to the dispatcher.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Join {
    pub role: Role,
    /// Random, and the same on each link that one process makes.
    pub instance: u64,
    /// Stands for the state directory, which only one process holds at a time.
    pub home: u64,
    pub host: String,
    pub pid: u32,
    pub address: Address,
    pub slots: u32,
    /// What an executor offers its ranks.
    pub cpu: Features,
    pub memory_bytes: u64,
    pub labels: Vec<String>,
    pub abilities: Abilities,
    /// Filled in by the dispatcher, from the link.
    pub key: Option<KeyId>,
    /// The incarnations that an executor holds.
    pub incarnations: Vec<Incarnation>,
}

impl Join {
    /// With nothing to offer, and nothing held.
    pub fn new(
        role: Role,
        instance: u64,
        home: u64,
        host: String,
        pid: u32,
        address: Address,
    ) -> Self {
        let (slots, cpu, memory_bytes, labels, abilities, key, incarnations) = Default::default();
        Self {
            role,
            instance,
            home,
            host,
            pid,
            address,
            slots,
            cpu,
            memory_bytes,
            labels,
            abilities,
            key,
            incarnations,
        }
    }
}

/// To the dispatcher.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Report {
    Join(Box<Join>),
    /// With the channel memories that the component dials in vain.
    Heartbeat(Vec<ComponentId>),
    /// In place of a heartbeat, from a component whose event loop is behind.
    Busy,
    /// The component has been told to end within this time.
    Leaving {
        within_ms: u64,
    },
    /// A server's disk takes no more, or (`None`) does again.
    DiskTrouble(Option<String>),
    /// The primary waits for this mirror, which has all that is stable.
    Filled {
        channel: ChannelId,
        mirror: ComponentId,
        pairing: Epoch,
    },
    /// A rank's channel now holds these images, stably, and has taken `committed` in all.
    Images {
        attempt: AttemptId,
        rank: Rank,
        term: Epoch,
        kept: Vec<KeptImage>,
        committed: u64,
    },
    /// A checkpoint server has these images whole, or has them whole no longer.
    Holding {
        images: Vec<ImageKey>,
        are_whole: bool,
    },
    /// A replay did not repeat what had been done, and cannot go on.
    Diverged(AttemptId, String),
    /// The same, in a job that ignores it and goes on.
    Strayed(AttemptId, String),
    /// The rank's log has reached so many bytes, which is its limit, with messages that cannot be dropped.
    Overflow(AttemptId, Rank, u64),
    /// The attempt cannot go on, though a new one might.
    Unrecoverable(AttemptId, Setback),
    /// The savepoint that the attempt began from cannot be restored.
    UnusableSavepoint {
        incarnation: Incarnation,
        cause: String,
        is_damaged: bool,
    },
    Rank(Incarnation, RankReport),
    /// The answer to a page, with the time by the executor's clock.
    Transcribed {
        job: JobId,
        serial: u64,
        outcome: Result<Box<Bookmark>, PageError>,
        at_ms: u64,
    },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum RankReport {
    Started {
        pid: u32,
        image: Option<ImageId>,
        replayed: u64,
    },
    /// The job must end with this status.
    Failed {
        status: i32,
        reason: String,
    },
    /// Killed from outside, having sent, consumed and printed this much since the job began.
    Killed {
        progress: u64,
    },
    /// It has done again all that its peers had heard of.
    CaughtUp,
    /// It is held back there until the next [`Order::Watch`].
    Reached(Trigger),
    /// Ended by its executor, which is leaving or was ordered to.
    HandedOver,
    /// It had been killed or given up, or had not begun, when the order to stop came.
    Stopped,
    /// It has begun to change files, so it must never be restored without its journal.
    ChangesFiles,
    /// Why the rank has no process yet.
    Waiting(String),
    /// The rank's image may be on this checkpoint server, which has not answered for so long.
    Unreached {
        server: ComponentId,
        for_ms: u64,
    },
    Warning(String),
    /// Rank 0 is ready for this fragment of standard input.
    InputWanted(u64),
    /// Whether rank 0 is blocked on its standard input.
    AwaitsInput(bool),
    Stalled(Box<Stall>),
    Savepoint(SavepointId, savepoint::Progress),
    Usage(Usage),
    /// From a script.
    Step(Question),
    /// Its outputs are in the staging store as they are now, or cannot be.
    StagedOut(Result<(), String>),
    /// Logging its messages to these neighbours is dear. Repeated until they are one group.
    WantsToJoin(Vec<Incarnation>),
    /// A member's image is due, or its last one before a hand-over. Repeated until a cut begins.
    WantsCut {
        is_last: bool,
    },
    /// A member that goes back has fenced its channel, and waits for [`Order::Replay`].
    Fenced(Tail),
    /// Its part of its group's cut cannot be restored.
    UnusableCut(SavepointId, String),
    Routes(Routes),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Start {
    pub incarnation: Incarnation,
    pub job: JobId,
    pub spec: JobSpec,
    /// Whether messages wait for clock readings to be stable.
    pub hard_clocks: bool,
    /// The rank's part of the savepoint that the attempt began from.
    pub saved: Option<SavedRank>,
    /// What the rank may use of its processor, and so what its images need.
    pub cpu: Features,
    /// Whether an earlier incarnation of the rank, in any attempt, has changed files.
    pub has_changed_files: bool,
    pub group: Option<Membership>,
    pub locality: Locality,
    pub proof: Proof,
    /// How many ranks the job has by now.
    pub ranks: u32,
    pub world: World,
    /// Where its program starts, from the job's directory.
    pub directory: Option<OsString>,
    /// Set if it is restored together with others, whose images have the windows that it shares.
    pub sharers: Option<Sharers>,
    /// All that the rank has been sent, in any incarnation.
    pub signals: Vec<Signal>,
    pub devices: Vec<Device>,
}

/// What shows that a replay has sent again all that other ranks have heard from its forerunners.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum Proof {
    /// A message that its channel lacked, or a stall.
    #[default]
    News,
    /// A stall, or a savepoint too. Direct paths may have taken a forerunner's messages beyond all channels.
    Stall,
    /// A savepoint too, in any case. A stall may be a wait for another replay.
    Savepoint,
}

/// A rank's place among those that began the attempt on its host. It stays when the rank moves, since
/// a replay must find the environment that the first incarnation had.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Locality {
    pub ranks_before: u32,
    pub ranks_after: u32,
}

/// The answer to [`Join`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Welcome {
    pub id: ComponentId,
    pub heartbeat_ms: u64,
    /// Of the running attempts that concern the component.
    pub plans: Vec<Plan>,
    pub last_attempt: AttemptId,
    /// Lost with the return to a backup, so that nobody will order their journals discarded.
    pub forgotten_jobs: std::ops::Range<u64>,
}

/// The checkpoint servers that are up.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Stores {
    pub staying: Vec<Server>,
    /// To be read from, and not written to.
    pub leaving: Vec<Server>,
    /// One that has been lost may yet come back, so an image that the others lack is not given up.
    pub awaits_return: bool,
}

/// From the dispatcher.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Order {
    Welcome(Welcome),
    /// An attempt begins, or has a new epoch. It comes before any `Start` in it.
    Plan(Plan),
    /// For an attempt whose ranks may have direct paths, whenever one of them gains or loses an executor.
    Places(Places),
    Close(AttemptId),
    Start(Box<Start>),
    /// These ranks are one group from now on.
    Join(AttemptId, Members),
    /// All members of its group are fenced, so it may begin.
    Replay(Incarnation, Void),
    /// End the process, but deliver what it has printed.
    Stop(Incarnation),
    /// As in [`Start`], when there is a new one.
    Signals(Incarnation, Vec<Signal>),
    /// End the process and drop all that is held for it.
    Forget(Incarnation),
    /// Take a last image and end the process, as at a drain.
    HandOver(Incarnation),
    /// Take an image now, for the last one is lost.
    Checkpoint(Incarnation),
    Savepoint(Incarnation, SavepointId, savepoint::Instruction),
    /// How long a rank runs between faults, as far as is known.
    MeanLife {
        ms: u64,
    },
    /// Deliver the outputs in its private directory, as they are now.
    StageOut(Incarnation),
    Step(Incarnation, Box<Answer>),
    /// To the request with this serial.
    Reply(Incarnation, u32, pmi::Reply),
    Transcribe(Box<Page>),
    /// Its job has ended.
    DiscardJournal(OsString),
    /// The `TMPDIR`s of a job that has ended.
    DiscardTemporary(Vec<std::path::PathBuf>),
    Stores(Stores),
    /// To a server: the keys that may call it, beside the founder's.
    Keys(Vec<KeyId>),
    LiveImages(LiveImages),
    CopyImage {
        key: ImageKey,
        from: Server,
    },
    /// Hand over what you hold.
    Drain {
        within_ms: u64,
    },
    /// Nothing more is needed of you: end.
    Leave,
    Watch(Incarnation, Watch),
    /// An injected fault, like those that follow.
    Suffer(FaultKind),
    /// On the link to the dispatcher alone.
    LoseTouch(Impairment),
    InjectIntoRank(Incarnation, FaultKind),
    DamageChunk(ChunkHash),
}
