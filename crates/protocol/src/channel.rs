//! Messages to and from channel memories.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::determinant::MessageId;
use crate::fragment::Mark;
use crate::group::Members;
use crate::store::ChunkHash;
use crate::terminal::{InputPosition, Position};
use crate::{ChannelId, Epoch, ImageId, IncarnationNumber, Rank};

/// One numbered stream of a channel, by what writes it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Source {
    /// MPI messages.
    Rank(Rank),
    /// The determinants of the channel's own rank.
    Determinants,
    /// Standard input, from the dispatcher to rank 0.
    Input,
    /// Output and the exit status, to the terminal. Pipes are not read the same way twice, so each
    /// incarnation numbers its own fragments.
    Output(Rank, IncarnationNumber),
}

/// Where each stream of a rank stood when its image was taken.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Cut {
    pub consumed: Vec<(Rank, Mark)>,
    pub sent: Vec<(Rank, Mark)>,
    /// Fragments before `consumed` whose payloads the rank left in the channel.
    pub parked: Vec<(Rank, Range<u64>)>,
    #[serde(rename = "observations")]
    pub determinants: u64,
    pub input: InputPosition,
    pub output: [Position; 2],
    /// The beginnings of lines that follow `output`, and have not been sent.
    pub unfinished_lines: [Vec<u8>; 2],
    /// The words of the mailbox that outlive an incarnation.
    pub carried: [u32; 5],
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ImageRecord {
    pub id: ImageId,
    /// The chunks that hold the image's description, in order.
    pub manifest: Vec<ChunkHash>,
    pub bytes: u64,
    pub cut: Cut,
}

/// What a fence does for a member of a group.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Fence {
    /// The incarnations of these senders before these are refused too.
    pub members: Members,
    /// These senders' streams are emptied, and wait for what the group's cut has of them.
    pub rewound: Vec<Rank>,
}

/// The incarnation that has been given a run without the channel, and how.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Delivered {
    /// By its executor, which loses nothing.
    Locally(IncarnationNumber),
    /// On a direct path, which may have lost it.
    Path(IncarnationNumber),
}

/// What changes a log. The primary applies each entry and has its mirrors do the same.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Entry {
    /// The payload is a run.
    Append {
        source: Source,
        delivered: Option<Delivered>,
    },
    /// The reader, which is never restored alone, has these fragments from a direct path. The stream
    /// goes on from `end`.
    Skip {
        sender: Rank,
        first: u64,
        end: Mark,
    },
    /// From here on, older incarnations are refused.
    Fence(Fence),
    Image(Box<ImageRecord>),
    /// The image cannot be restored.
    DropImage(ImageId),
    /// The terminal's reader has stored everything before these numbers.
    Trim(Vec<(Source, u64)>),
    /// The rank is never restored alone, so what it has consumed by this cut is of no more use.
    Forget(Box<Cut>),
    /// As `Forget`, for a log that has reached its bound. No image up to `newest` can be replayed from.
    Abandon {
        cut: Box<Cut>,
        newest: ImageId,
    },
    /// The rank has exited, so nobody may wait for its receives.
    Finished,
    /// The payload is fragments that a cut has kept, of any senders.
    Saved,
    /// All of those are there. The streams go on from `ends`, and the rank from `image`.
    Resume {
        ends: Vec<(Rank, Mark)>,
        image: Box<ImageRecord>,
    },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Request {
    pub channel: ChannelId,
    /// Of the primary that is meant.
    pub term: Epoch,
    /// Of whoever makes the request.
    pub incarnation: IncarnationNumber,
    pub body: RequestBody,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum RequestBody {
    Log(Entry),
    /// Send me every message from these numbers on, and from 0 for sources not named.
    Subscribe(Vec<(Source, u64)>),
    /// Send me these fragments, as soon as they are there.
    Fetch(Source, Range<u64>),
    /// Send me the first of these fragments when they are there, whatever my credit. For a savepoint.
    Read(Rank, Range<u64>),
    /// I have room for this many more bytes.
    Credit(u64),
    /// Whether I hold the envelopes of too many unmatched messages, so that senders must wait.
    Crowded(bool),
    /// The payload is unnumbered fragments for the channel's reader. They may be lost.
    Notes,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Reply {
    pub channel: ChannelId,
    pub term: Epoch,
    /// Of whoever is answered.
    pub incarnation: IncarnationNumber,
    pub body: ReplyBody,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum ReplyBody {
    /// Every copy has the fragments before `next`. A `full` channel is over its quota.
    Stable {
        source: Source,
        next: u64,
        full: bool,
    },
    /// An append left a gap: send again what is not yet stable.
    Gap(Source),
    /// A newer incarnation has taken over from the writer of this stream.
    Refused(Source),
    /// The fence, the removal of an image, or the resumption is stable.
    Fenced(Box<Past>),
    ImageCommitted(ImageId),
    /// An [`Entry::Saved`] that ended with this fragment is stable.
    Saved(MessageId),
    Finished,
    /// The payload is the answer to a `Read`.
    Excerpt,
    /// The number of logged messages that the reader has yet to consume.
    Subscribed {
        backlog: u64,
    },
    /// The payload is a run. It uses up the reader's credit, and says if it answers a fetch.
    Deliver {
        source: Source,
        fetched: bool,
    },
    /// The log has so many more `bytes`, before fragment `end`, that were sent to the reader on a direct
    /// path. They come from the channel only if they are fetched.
    Passed {
        sender: Rank,
        end: u64,
        bytes: u64,
    },
    Notes,
    /// The log is growing: take so many images. One trims it to the last, and two to the present.
    ImagesWanted(u8),
    /// No image has trimmed the log, and it has reached its bound: send an [`Entry::Abandon`].
    AtBound,
}

/// What lies before a fence.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Past {
    /// Oldest first.
    pub images: Vec<ImageRecord>,
    pub determinants: Mark,
    /// Whether the log no longer reaches back to the rank's start.
    pub trimmed: bool,
    /// As in [`Outline`].
    pub abandoned: Option<ImageId>,
    /// Whether the channel has been brought back from a savepoint.
    pub is_resumed: bool,
    /// Whether streams have been rewound, and still wait for a group's cut.
    pub awaits_cut: bool,
    /// For each sender: the end of its stream, and the oldest incarnation that may add to it.
    pub senders: BTreeMap<Rank, (u64, IncarnationNumber)>,
}

/// Between a channel's primary and one of its mirrors.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Mirror {
    pub channel: ChannelId,
    /// See [`crate::ring::Copies::pairing`].
    pub pairing: Epoch,
    /// Counts the times that this pair has begun to fill the mirror.
    pub fill: u32,
    pub body: MirrorBody,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum MirrorBody {
    /// Begin a copy with no runs. Entries follow from `index` on, mixed with the older runs.
    Begin {
        outline: Box<Outline>,
        index: u64,
    },
    /// The payload is a run from before `Begin`.
    Older {
        place: u64,
        source: Source,
        delivered: Option<Delivered>,
    },
    /// There are no more older runs.
    Whole,
    Copy {
        index: u64,
        incarnation: IncarnationNumber,
        entry: Entry,
    },
    /// From the mirror: were it promoted, it would have the entries before `next`.
    Copied {
        next: Option<u64>,
        older_bytes: u64,
        is_whole: bool,
    },
}

/// All of a log but its runs.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Outline {
    /// Each stream's end, and the newest incarnation that has written to it.
    pub streams: BTreeMap<Source, (Mark, IncarnationNumber)>,
    pub next_place: u64,
    pub fence: IncarnationNumber,
    /// At most two, oldest first.
    pub images: Vec<ImageRecord>,
    pub images_committed: u64,
    pub newest_image: Option<ImageId>,
    pub trimmed: bool,
    pub is_resumed: bool,
    pub finished: bool,
    /// As in [`Fence`], until they are resumed.
    pub rewound: BTreeSet<Rank>,
    /// From the last [`Entry::Abandon`].
    pub abandoned: Option<ImageId>,
    /// Set by [`Entry::Forget`] and [`Entry::Skip`]: the log serves no replay.
    pub is_a_relay: bool,
}
