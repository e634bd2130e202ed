//! Typed names for ranks, jobs, components and channels.

use std::fmt;
use std::net::SocketAddr;
use std::ops::RangeInclusive;

use serde::{Deserialize, Serialize};

use crate::limits::LAST_TASK;

macro_rules! number {
    ($(#[$doc:meta])* $name:ident($integer:ty)) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        pub struct $name(pub $integer);

        impl fmt::Display for $name {
            fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.0.fmt(formatter)
            }
        }
    };
}

const TASK_NUMBERS: u64 = 10_000_000;

/// A job in one dispatcher's queue, written `7`, or a task of one that is an array, written `7_3`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct JobId {
    pub number: u64,
    pub task: Option<u32>,
}

impl JobId {
    pub const fn new(number: u64) -> Self {
        Self { number, task: None }
    }

    pub fn with_task(self, task: u32) -> Self {
        Self { task: Some(task), ..self }
    }

    /// The array that it is a task of.
    pub fn array(self) -> Option<Self> {
        self.task.map(|_| Self::new(self.number))
    }

    /// Itself, and its tasks if it can have any.
    pub fn and_tasks(self) -> RangeInclusive<Self> {
        self..=self.with_task(self.task.unwrap_or(LAST_TASK))
    }

    /// For scripts, which count on a plain number that no other task has.
    pub fn as_number(self) -> u64 {
        self.task.map_or(self.number, |task| self.number * TASK_NUMBERS + u64::from(task))
    }

    /// The task that has this job's number [as its own](Self::as_number).
    pub fn as_task(self) -> Self {
        match (self.number / TASK_NUMBERS, self.task) {
            (array @ 1.., None) => Self::new(array).with_task((self.number % TASK_NUMBERS) as u32),
            _ => self,
        }
    }
}

impl fmt::Display for JobId {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}", self.number)?;
        self.task.map_or(Ok(()), |task| write!(formatter, "_{task}"))
    }
}

impl std::str::FromStr for JobId {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let parse = |text: &str| match text.split_once('_') {
            None => text.parse().ok().map(Self::new),
            Some((number, task)) => Some(task.parse().ok()?)
                .filter(|&task| task <= LAST_TASK)
                .and_then(|task| Some(Self::new(number.parse().ok()?).with_task(task))),
        };
        parse(text.trim())
            .ok_or("a job's id is the number that `cmde submit` printed, and a task's is like 7_3")
    }
}

number!(
    /// One life of a job. Unique in the cluster, and handed out in increasing order.
    AttemptId(u64)
);
number!(
    /// A rank of a job: those of `MPI_COMM_WORLD`, and then those that are spawned.
    Rank(u32)
);
number!(
    /// One life of a rank, counted from 1.
    IncarnationNumber(u32)
);
number!(
    /// One arrangement of an attempt's channels, counted from 1.
    Epoch(u64)
);
number!(
    /// Unique in the cluster, and handed out in increasing order.
    SavepointId(u64)
);
number!(
    /// A link, as one process numbers them.
    LinkId(u64)
);

impl Rank {
    pub fn index(self) -> usize {
        self.0 as usize
    }

    /// Spells 0, 1, 2, 5 as "0-2, 5".
    pub fn list(ranks: impl IntoIterator<Item = Rank>) -> String {
        let ranks = Vec::from_iter(ranks);
        let stretch = |ranks: &[Rank]| match ranks {
            [first, _, .., last] => format!("{first}-{last}"),
            _ => Vec::from_iter(ranks.iter().map(Rank::to_string)).join(", "),
        };
        Vec::from_iter(ranks.chunk_by(|one, next| one.0 + 1 == next.0).map(stretch)).join(", ")
    }
}

/// One incarnation of one rank of one attempt.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Incarnation {
    pub attempt: AttemptId,
    pub rank: Rank,
    pub number: IncarnationNumber,
}

impl Incarnation {
    pub fn channel(self) -> ChannelId {
        ChannelId { attempt: self.attempt, owner: Owner::Rank(self.rank) }
    }
}

/// Who reads a channel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Owner {
    Rank(Rank),
    /// The job's output, read by the dispatcher.
    Terminal,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct ChannelId {
    pub attempt: AttemptId,
    pub owner: Owner,
}

impl fmt::Display for Owner {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Owner::Rank(rank) => write!(formatter, "rank {rank}"),
            Owner::Terminal => formatter.write_str("the terminal"),
        }
    }
}

/// An image of one rank. Later images compare greater.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct ImageId {
    pub incarnation: IncarnationNumber,
    pub number: u32,
}

impl ImageId {
    /// What a savepoint's image is called in an attempt that begins from it.
    pub const SAVED: ImageId = ImageId { incarnation: IncarnationNumber(0), number: 0 };
}

impl fmt::Display for ImageId {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}.{}", self.incarnation, self.number)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Role {
    Dispatcher,
    ChannelMemory,
    CheckpointServer,
    Executor,
    Client,
}

impl Role {
    pub const ALL: [Role; 5] = [
        Role::Dispatcher,
        Role::ChannelMemory,
        Role::CheckpointServer,
        Role::Executor,
        Role::Client,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Role::Dispatcher => "dispatcher",
            Role::ChannelMemory => "channel-memory",
            Role::CheckpointServer => "checkpoint-server",
            Role::Executor => "executor",
            Role::Client => "client",
        }
    }
}

impl fmt::Display for Role {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(self.name())
    }
}

/// One process of the cluster. A restarted process is a new component.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct ComponentId {
    pub role: Role,
    pub number: u32,
}

impl fmt::Display for ComponentId {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let prefix = match self.role {
            Role::Dispatcher => "dp",
            Role::ChannelMemory => "cm",
            Role::CheckpointServer => "cs",
            Role::Executor => "ex",
            Role::Client => "client",
        };
        write!(formatter, "{prefix}-{}", self.number)
    }
}

/// Where a server listens. A caller tries the Unix socket first, which only its own host can reach.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Address {
    /// A name in Linux's abstract socket namespace.
    pub unix: Option<String>,
    /// The port is the same for UDP and TCP.
    pub ip: Option<SocketAddr>,
    pub transport: Transport,
    /// `HOST:PORT` for callers to look up, in place of `ip`.
    pub name: Option<String>,
}

/// The kind of link between hosts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Transport {
    /// TLS for data that is nearby or can have BBR, QUIC for all else, and either where the other is blocked.
    #[default]
    Auto,
    Quic,
    Tls,
    /// Neither encrypted nor signed, after a handshake that proves who both ends are.
    Tcp,
}

impl std::str::FromStr for Transport {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text {
            "auto" => Ok(Self::Auto),
            "quic" => Ok(Self::Quic),
            "tls" => Ok(Self::Tls),
            "tcp" => Ok(Self::Tcp),
            _ => Err("choose auto, quic, tls or tcp"),
        }
    }
}

impl std::str::FromStr for ComponentId {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let number = text.rsplit('-').next().and_then(|number| number.parse().ok());
        let ids = Role::ALL.into_iter().filter_map(|role| Some(Self { role, number: number? }));
        let mut named = ids.filter(|id| id.to_string() == text);
        named.next().ok_or_else(|| "a component is named as in `cmde status`, like ex-2".into())
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Server {
    pub id: ComponentId,
    pub address: Address,
}
