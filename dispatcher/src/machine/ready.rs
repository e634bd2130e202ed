//! What the state machine is started from, and what it gives its shell.

use std::ops::Range;

use bytes::Bytes;
use cmde_protocol::chaos::FaultKind;
use cmde_protocol::client::Update;
use cmde_protocol::job::JobSpec;
use cmde_protocol::output::{Page, Revision};
use cmde_protocol::staging::File;
use cmde_protocol::step::Ticket;
use cmde_protocol::store::ChunkHash;
use cmde_protocol::terminal::Stream;
use cmde_protocol::timeline::TimelineEvent;
use cmde_protocol::{
    ChannelId, ComponentId, Epoch, Frame, Incarnation, JobId, LinkId, Rank, SavepointId,
};

use crate::records::{Cluster, Enrolled, JobRecord, Savepoint};

/// What the database holds.
#[derive(Clone, Default)]
pub struct Stored {
    pub cluster: Cluster,
    /// In order, with the specification of each that has not ended. A task's follows from its
    /// array's, and one that has ended is left out.
    pub jobs: Vec<(JobRecord, Option<JobSpec>)>,
    /// Oldest first.
    pub savepoints: Vec<Savepoint>,
}

/// Every durable write is one of these, so a copy of the state could follow the stream of them.
#[derive(Debug, PartialEq)]
pub enum Change {
    Cluster(Cluster),
    Submit(JobId, Box<JobSpec>),
    Job(Box<JobRecord>),
    Output {
        job: JobId,
        offset: u64,
        stream: Stream,
        text: Bytes,
    },
    DropOutput {
        job: JobId,
        offsets: Range<u64>,
    },
    Savepoint(Box<Savepoint>),
    DropSavepoint(SavepointId),
    TimelineEvents {
        job: JobId,
        first: u64,
        timeline_events: Vec<TimelineEvent>,
    },
    /// A fragment of standard input, as a run.
    Input {
        job: JobId,
        fragment: u64,
        run: Bytes,
    },
    DropInput(JobId),
    /// The output and the files of a job and its tasks.
    Purge(JobId),
    /// A token or a key, new or changed.
    Key(Enrolled),
    DropKey(String),
    /// A part of a staged file.
    Chunk(ChunkHash, Bytes),
    DropChunk(ChunkHash),
    /// A rank's outputs, in place of its earlier ones.
    Delivery(JobId, Rank, Vec<File>),
}

#[derive(Debug, PartialEq)]
pub enum Send {
    Link(LinkId, Frame),
    ChannelMemory(ComponentId, Frame),
    /// The stored output at these offsets is to be added to the update, as far as it fits.
    Update {
        link: LinkId,
        job: JobId,
        output: Range<u64>,
        /// Stored, but withdrawn.
        hidden: Range<u64>,
        update: Update,
        revision: Revision,
        /// For an `srun`, whose executor has the link: its script, and its question's serial.
        step: Option<(Incarnation, Ticket, u64, u32)>,
    },
    /// The stored output at these offsets is to be added to the page, as far as it fits.
    Page {
        link: LinkId,
        output: Range<u64>,
        page: Box<Page>,
    },
    /// These stored fragments of input are to be appended to the channel.
    Input {
        server: ComponentId,
        channel: ChannelId,
        term: Epoch,
        job: JobId,
        fragments: Range<u64>,
    },
    Close(LinkId),
    /// An injected fault, to this process.
    Suffer(FaultKind),
}

#[derive(Debug, Default)]
#[must_use]
pub struct Ready {
    /// Made durable first, all or none.
    pub changes: Vec<Change>,
    pub sends: Vec<Send>,
}

impl Ready {
    pub(super) fn send(&mut self, link: LinkId, frame: impl Into<Frame>) {
        self.sends.push(Send::Link(link, frame.into()));
    }

    pub(super) fn drop_output(&mut self, job: JobId, offsets: Range<u64>) {
        if !offsets.is_empty() {
            self.changes.push(Change::DropOutput { job, offsets });
        }
    }
}
