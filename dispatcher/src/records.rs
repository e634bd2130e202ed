//! What the dispatcher stores. A change to these types is a change of the state's format.

use std::collections::VecDeque;

use cmde_protocol::channel::Source;
use cmde_protocol::control::Plan;
use cmde_protocol::piece::Mark;
use cmde_protocol::status::{Event, JobState};
use cmde_protocol::terminal::Position;
use cmde_protocol::{Address, AttemptId, ComponentId, ImageId, Incarnation, JobId, Rank};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Cluster {
    pub last_job: JobId,
    pub last_attempt: AttemptId,
    pub members: Vec<MemberRecord>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct MemberRecord {
    pub id: ComponentId,
    pub instance: u64,
    pub host: String,
    pub pid: u32,
    pub address: Address,
    pub slots: u32,
    pub is_up: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct JobRecord {
    pub id: JobId,
    pub name: String,
    pub state: JobState,
    pub reason: Option<String>,
    pub exit_code: Option<i32>,
    pub submitted_ms: u64,
    pub started_ms: Option<u64>,
    pub ended_ms: Option<u64>,
    /// Counted from 1.
    pub attempt: u32,
    /// `None` while the job waits to begin an attempt, and after its end.
    pub current: Option<Attempt>,
    pub hard_clocks: bool,
    pub ranks: Vec<RankRecord>,
    /// The newest events, and how many came before them.
    pub events: VecDeque<Event>,
    pub events_dropped: u64,
    /// Offsets in all the output that the job has ever had. What is stored lies between them.
    pub output_start: u64,
    pub output_end: u64,
    /// Where this attempt's output began.
    pub attempt_output_start: u64,
    pub input_end: Mark,
    pub input_bytes: u64,
    /// For each fault of the job, when it is next due.
    pub faults_due_ms: Vec<Option<u64>>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Attempt {
    pub plan: Plan,
    /// Whether every channel memory has made its copies, so that ranks may start.
    pub is_open: bool,
    /// How far the terminal channel has been read.
    pub cursors: Vec<(Source, u64)>,
    pub ending: Option<Ending>,
}

/// The job's result is settled, and its ranks are being stopped.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Ending {
    pub state: JobState,
    pub exit_code: i32,
    /// `None` once the order has been given.
    pub stop_at_ms: Option<u64>,
    pub deadline_ms: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct RankRecord {
    /// Zero until the rank is first placed.
    pub incarnation: Incarnation,
    pub executor: Option<ComponentId>,
    pub pid: Option<u32>,
    pub reason: Option<String>,
    pub finished: bool,
    pub checkpoints: u64,
    pub images: Vec<ImageId>,
    /// The furthest that any incarnation got, and the deaths since that or an image last changed.
    pub progress: u64,
    pub fruitless_deaths: u32,
    /// The most messages that any incarnation has had to replay since the last image.
    pub longest_replay: u64,
    /// How much of its standard output and error is stored.
    pub printed: [Position; 2],
    pub sent: Vec<(Rank, Mark)>,
    pub consumed: Vec<(Rank, Mark)>,
}
