//! Faults to inject: what is done, to whom, and when. `spelling` has their grammar.

mod spelling;

use serde::{Deserialize, Serialize};

use crate::client::Refusal;
use crate::{ComponentId, Rank, Role};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum FaultKind {
    Kill,
    Drain,
    /// To a rank's newest image.
    Damage,
    Pause {
        ms: u64,
    },
    FullDisk {
        ms: u64,
    },
    Links(Impairment),
}

/// What a component's links suffer for a time.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Impairment {
    pub trouble: Trouble,
    /// `None` for both.
    pub way: Option<Way>,
    pub ms: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Trouble {
    Partition,
    Delay { ms: u64 },
    Loss { percent: f64 },
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Way {
    In,
    Out,
}

/// What is not named is drawn from the job's own.
#[derive(Clone, Debug, PartialEq)]
pub enum Target {
    Rank(Option<Rank>),
    Any(Role),
    Named(ComponentId),
    /// All of its components but a dispatcher.
    Host(Option<String>),
}

/// A moment in a rank's life that a fault waits for.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Trigger {
    /// It has sent so many.
    Message(u64),
    Upload,
    Replay,
    /// Of a mirror of its channel.
    Filling,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Rhythm {
    Once,
    Every {
        ms: u64,
    },
    /// A Poisson process.
    Random {
        mean_ms: u64,
    },
}

/// It is stored and sent as it is spelt.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Fault {
    pub kind: FaultKind,
    pub targets: Vec<Target>,
    /// Counted from the job's start.
    pub at_ms: Option<u64>,
    pub trigger: Option<Trigger>,
    pub rhythm: Rhythm,
    pub times: Option<u32>,
    /// The rank whose executor, channel or host is meant, and whose trigger.
    pub of: Option<Rank>,
}

/// The triggers at which an executor holds a rank back until the dispatcher has answered.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Watch {
    pub message: Option<u64>,
    pub upload: bool,
}

impl Fault {
    pub fn at(at_ms: u64, kind: FaultKind, targets: Vec<Target>) -> Self {
        Self {
            kind,
            targets,
            at_ms: Some(at_ms),
            trigger: None,
            rhythm: Rhythm::Once,
            times: None,
            of: None,
        }
    }

    pub fn named_ranks(&self) -> impl Iterator<Item = Rank> {
        let named = self.targets.iter().filter_map(|target| match target {
            Target::Rank(rank) => *rank,
            _ => None,
        });
        self.of.into_iter().chain(named)
    }

    /// The one rank whose trigger counts, if not any.
    pub fn subject(&self) -> Option<Rank> {
        self.named_ranks()
            .next()
            .or(matches!(self.trigger, Some(Trigger::Message(_))).then_some(Rank(0)))
    }

    /// `predicate` goes on from the fault's spelling.
    pub fn refusal(&self, predicate: String) -> Refusal {
        Refusal { message: format!("{self} {predicate}"), fault: Some(Box::new(self.clone())) }
    }

    pub fn check_ranks(&self, ranks: u32) -> Result<(), Refusal> {
        let Some(rank) = self.named_ranks().find(|rank| rank.0 >= ranks) else { return Ok(()) };
        let last = ranks - 1;
        Err(self.refusal(format!(
            "names rank {rank}, but the ranks are 0 to {last}, as in kill:rank={last}@2s"
        )))
    }
}

impl FaultKind {
    /// Whether it can be done to a component of this role, or (`None`) to a rank.
    pub fn befalls(self, role: Option<Role>) -> bool {
        match self {
            Self::Kill | Self::Pause { .. } => true,
            Self::Drain => role.is_some_and(|role| role != Role::Dispatcher),
            Self::Links(_) => role.is_some(),
            Self::Damage => role.is_none(),
            Self::FullDisk { .. } => role.is_some_and(|role| role != Role::Executor),
        }
    }
}
