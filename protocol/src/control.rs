//! Messages between the dispatcher and the other components.

use serde::{Deserialize, Serialize};

use crate::job::JobSpec;
use crate::store::LiveImages;
use crate::{Address, AttemptId, ComponentId, ImageId, JobId, Life, Owner, Rank, Role, Server};

/// Where the channels of an attempt live.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Plan {
    pub attempt: AttemptId,
    pub ranks: u32,
    /// Never empty.
    pub ring: Vec<Server>,
    pub log_quota_bytes: u64,
}

impl Plan {
    pub fn owners(&self) -> impl Iterator<Item = Owner> + use<> {
        (0..self.ranks).map(|rank| Owner::Rank(Rank(rank))).chain([Owner::Terminal])
    }

    fn place(&self, owner: Owner) -> usize {
        let slot = match owner {
            Owner::Rank(rank) => rank.0,
            Owner::Terminal => self.ranks,
        };
        // Each attempt starts one server further on, so that small jobs spread over the ring.
        (self.attempt.0 as usize + slot as usize) % self.ring.len()
    }

    pub fn primary(&self, owner: Owner) -> &Server {
        &self.ring[self.place(owner)]
    }

    pub fn mirror(&self, owner: Owner) -> Option<&Server> {
        (self.ring.len() > 1).then(|| &self.ring[(self.place(owner) + 1) % self.ring.len()])
    }
}

/// The first message on every link to the dispatcher.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Join {
    pub role: Role,
    /// Random, and the same on each link that one process makes.
    pub instance: u64,
    pub host: String,
    pub pid: u32,
    pub address: Address,
    pub slots: u32,
    /// The incarnations that an executor holds.
    pub lives: Vec<Life>,
}

/// To the dispatcher.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Report {
    Join(Join),
    Heartbeat,
    Opened(AttemptId),
    /// A rank's channel now holds these images, stably, and has taken `committed` in all.
    Images {
        attempt: AttemptId,
        rank: Rank,
        kept: Vec<ImageId>,
        committed: u64,
    },
    /// A replay did not repeat what had been done.
    Diverged(AttemptId, String),
    /// The attempt cannot go on, though a new one might.
    Unrecoverable(AttemptId, String),
    Rank(Life, RankReport),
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
    /// Why the rank has no process yet.
    Waiting(String),
    Warning(String),
    /// Rank 0 is ready for this piece of standard input.
    InputWanted(u64),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Start {
    pub life: Life,
    pub job: JobId,
    pub spec: JobSpec,
    pub plan: Plan,
    /// Whether messages wait for clock readings to be stable.
    pub hard_clocks: bool,
}

/// From the dispatcher.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Order {
    /// The answer to `Join`, with the attempts that are running.
    Welcome {
        id: ComponentId,
        attempts: Vec<AttemptId>,
    },
    Open(Plan),
    Close(AttemptId),
    Start(Box<Start>),
    /// End the process, but deliver what it has printed.
    Stop(Life),
    /// End the process and drop all that is held for it.
    Forget(Life),
    CheckpointServers(Vec<Server>),
    LiveImages(LiveImages),
    /// Injected fault: SIGKILL to a rank.
    KillRank(Life),
    /// Injected fault: SIGKILL to the executor itself.
    KillExecutor,
}
