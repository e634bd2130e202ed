//! What `cmde status --json` and `--report` print. Scripts depend on these field names.

use serde::{Deserialize, Serialize};

use crate::Role;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Status {
    pub components: Vec<ComponentStatus>,
    pub jobs: Vec<JobStatus>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ComponentStatus {
    pub id: String,
    pub role: Role,
    pub host: String,
    pub pid: u32,
    pub state: ComponentState,
    /// For an executor, how many ranks it can hold.
    pub slots: Option<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ComponentState {
    Up,
    Draining,
    Lost,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "SCREAMING_SNAKE_CASE")]
pub enum JobState {
    Pending,
    Running,
    Suspended,
    Completed,
    Failed,
    Cancelled,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct JobStatus {
    pub id: String,
    pub name: String,
    pub state: JobState,
    /// Why the job waits, or why it did not complete.
    pub reason: Option<String>,
    pub attempt: u32,
    /// How many have been committed.
    pub savepoints: u32,
    /// What leaves the job less safe than it asked to be, for as long as that lasts.
    pub warnings: Vec<String>,
    pub exit_code: Option<i32>,
    /// Like the two that follow, in milliseconds since 1970.
    pub submitted_ms: u64,
    pub started_ms: Option<u64>,
    pub ended_ms: Option<u64>,
    pub ranks: Vec<RankStatus>,
    /// Filled only when one job is asked for.
    pub events: Vec<Event>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RankStatus {
    pub rank: u32,
    pub executor: Option<String>,
    pub pid: Option<u32>,
    pub incarnation: u32,
    pub checkpoints: u64,
    /// The filled copies, primary first.
    pub channel: Vec<String>,
    pub finished: bool,
    /// Why the rank has no process.
    pub reason: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Event {
    /// In milliseconds since 1970.
    pub at_ms: u64,
    pub kind: EventKind,
    pub rank: Option<u32>,
    pub executor: Option<String>,
    /// For `rank-recovered`: the image used, or none if the rank began again.
    pub image: Option<String>,
    /// For `rank-recovered`: the logged messages that it had to consume.
    pub replayed: Option<u64>,
    pub message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum EventKind {
    Waiting,
    FaultInjected,
    RankKilled,
    ExecutorLost,
    ChannelMemoryLost,
    RankHandedOver,
    RankRecovered,
    Suspended,
    Resumed,
    NewAttempt,
    Warning,
    /// A replay printed other lines than are stored in their place, or diverged and was let through.
    ReplayDiffers,
    Failed,
    Cancelled,
}
