//! The actions of a rank's machine, until its host takes them.

use bytes::Bytes;
use cmde_protocol::channel::{Entry, ImageRecord, RequestBody, Source};
use cmde_protocol::control::{RankReport, Report};
use cmde_protocol::step::Answer;
use cmde_protocol::store::ChunkHash;
use cmde_protocol::{ImageId, Incarnation, IncarnationNumber, Owner, Rank, SavepointId};

use super::outgoing::{Queued, Way};

#[derive(Debug, PartialEq)]
pub enum Action {
    Channel(Owner, RequestBody, Bytes),
    /// A run to log, which its sender holds for a direct path to this incarnation of its receiver.
    Promised(Owner, IncarnationNumber, Bytes),
    Report(Report),
    Process(ProcessCommand),
}

/// What is to be done to the rank's process, its mailbox, or its images.
#[derive(Debug, PartialEq)]
pub enum ProcessCommand {
    /// Start the process, from an image or afresh, with these determinants to repeat.
    Launch {
        image: Option<Box<ImageRecord>>,
        replay: Bytes,
    },
    /// Answered by `handle_chunk`, or as a launch that fails.
    FetchChunk(ChunkHash),
    /// With `then_stop`, the process stays as the image has it, until `Continue`.
    TakeImage {
        id: ImageId,
        savepoint: Option<SavepointId>,
        then_stop: bool,
    },
    /// Add to the savepoint's image, and with the last, commit all of it under the savepoint's name.
    StoreInFlight {
        chunk: Option<(ChunkHash, Bytes)>,
        is_last: bool,
    },
    EndSavepoint,
    Stop,
    Continue,
    Kill,
    /// Give it those of its start's signals that it has not had.
    Signal,
    /// Call `subscribe`, with what the rank has consumed by now.
    Subscribe,
    /// Something has come for the inbox.
    Deliver,
    /// The first so many determinants of this incarnation are stable.
    StableDeterminants(u64),
    StableRound(u64),
    /// Messages to each of these members go unlogged from this fragment on.
    Unlog(Vec<(Rank, u64)>),
    /// Call `handle_unread`, with the unlogged fragments in the stopped rank's queues.
    ReadQueues,
    /// Call `trim`, with what the rank has consumed by now.
    Trim,
    /// Look whether the process could be imaged.
    Vet,
    Full(Rank, bool),
    Nudge,
    Reply(u32, cmde_protocol::pmi::Reply),
    WithdrawPath(Rank),
    /// Have the rank stand still when it has sent so many messages.
    HaltAfter(Option<u64>),
    StageOut,
    Answer(Box<Answer>),
}

pub struct Actions {
    incarnation: Incarnation,
    queue: Vec<Action>,
}

impl Actions {
    pub fn new(incarnation: Incarnation) -> Self {
        Self { incarnation, queue: Vec::new() }
    }

    pub fn take(&mut self) -> Vec<Action> {
        std::mem::take(&mut self.queue)
    }

    pub fn push(&mut self, action: Action) {
        self.queue.push(action);
    }

    /// Asks something of the rank's own channel.
    pub fn request(&mut self, body: RequestBody) {
        self.push(Action::Channel(Owner::Rank(self.incarnation.rank), body, Bytes::new()));
    }

    /// Logs a run in the channel of `owner`.
    pub fn append(&mut self, owner: Owner, Queued { run, way, .. }: &Queued) {
        let Incarnation { rank, number, .. } = self.incarnation;
        let source = match owner {
            Owner::Terminal => Source::Output(rank, number),
            Owner::Rank(to) if to == rank => Source::Determinants,
            Owner::Rank(_) => Source::Rank(rank),
        };
        let entry = match *way {
            _ if run.bytes.is_empty() => {
                Entry::Skip { sender: rank, first: run.start.next, end: run.end }
            }
            Way::Channel => Entry::Append { source, delivered: None },
            Way::Delivered(delivered) => Entry::Append { source, delivered: Some(delivered) },
            Way::Promised(to) => return self.push(Action::Promised(owner, to, run.bytes.clone())),
        };
        self.push(Action::Channel(owner, RequestBody::Log(entry), run.bytes.clone()));
    }

    pub fn ask(&mut self, command: ProcessCommand) {
        self.push(Action::Process(command));
    }

    pub fn tell(&mut self, report: RankReport) {
        self.push(Action::Report(Report::Rank(self.incarnation, report)));
    }

    /// Credit that has not gone out yet was for the old route.
    pub fn withdraw_credit(&mut self) {
        self.queue
            .retain(|action| !matches!(action, Action::Channel(_, RequestBody::Credit(_), _)));
    }
}
