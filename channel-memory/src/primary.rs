//! The copy of a channel that orders its entries. It forwards each piece at once, and acknowledges
//! an entry only when the mirror has it too.

use std::collections::{BTreeMap, VecDeque};
use std::io;

use bytes::Bytes;
use cmde_protocol::channel::{Entry, Mirror, Reply, ReplyBody, Request, RequestBody, Source};
use cmde_protocol::control::Report;
use cmde_protocol::{ChannelId, ComponentId, Frame, ImageId, Incarnation, LinkId, Owner};

use crate::log::{Applied, Log};
use crate::machine::Action;
use crate::reader::{Delivery, Reader};

/// A rank is asked for images each time that its log has grown by this part of its quota: a quarter
/// of what is held in memory, so that a rank that checkpoints promptly never spills.
const IMAGES_AT_PART_OF_QUOTA: u64 = 32;

/// Whom to answer.
#[derive(Clone, Copy, PartialEq)]
struct Caller {
    link: LinkId,
    incarnation: Incarnation,
}

/// An entry that the mirror has not confirmed.
struct Unstable {
    index: u64,
    caller: Caller,
    entry: Entry,
    payload: Bytes,
    then: Then,
}

/// What becomes true when an entry is stable.
enum Then {
    Pieces(Source, u64),
    Images { kept: Vec<ImageId>, committed: u64 },
    Nothing,
}

pub struct Primary {
    id: ChannelId,
    pub log: Log,
    pub mirror: Option<ComponentId>,
    quota_bytes: u64,
    unstable: VecDeque<Unstable>,
    next_index: u64,
    /// For each stream, its writer and the number before which it is stable.
    writers: BTreeMap<Source, (Caller, u64)>,
    reader: Option<Reader>,
    full: bool,
    /// Set while the log cannot spill.
    pub out_of_room: bool,
    /// The log's size after its last image.
    settled_bytes: u64,
    /// The count of images at which the rank will have done what it was last asked.
    images_awaited: u64,
    /// Repeated to a dispatcher that has been away.
    pub images_report: Option<Report>,
}

impl Primary {
    pub fn new(id: ChannelId, mirror: Option<ComponentId>, quota_bytes: u64) -> Self {
        Self {
            id,
            log: Log::default(),
            mirror,
            quota_bytes,
            unstable: VecDeque::new(),
            next_index: 0,
            writers: BTreeMap::new(),
            reader: None,
            full: false,
            out_of_room: false,
            settled_bytes: 0,
            images_awaited: 0,
            images_report: None,
        }
    }

    fn reply(&self, caller: Caller, body: ReplyBody, payload: Bytes) -> Action {
        let reply = Reply { channel: self.id, incarnation: caller.incarnation, body };
        Action::Send(caller.link, Frame::carrying(reply, payload))
    }

    fn tell_reader(&self, body: ReplyBody, payload: Bytes) -> Option<Action> {
        let &Reader { link, incarnation, .. } = self.reader.as_ref()?;
        Some(self.reply(Caller { link, incarnation }, body, payload))
    }

    pub fn handle(
        &mut self,
        link: LinkId,
        request: Request,
        payload: Bytes,
        actions: &mut Vec<Action>,
    ) -> io::Result<()> {
        let caller = Caller { link, incarnation: request.incarnation };
        match request.body {
            RequestBody::Log(entry) => self.order(caller, entry, payload, actions),
            RequestBody::Notes => actions.extend(self.tell_reader(ReplyBody::Notes, payload)),
            _ if caller.incarnation != self.log.fence => {}
            RequestBody::Subscribe(consumed) => {
                let backlog =
                    reader_for(&mut self.reader, caller).subscribe(consumed, &self.log)?;
                actions.push(self.reply(caller, ReplyBody::Subscribed { backlog }, Bytes::new()));
                self.images_awaited = 0;
            }
            RequestBody::Fetch(source, pieces) => {
                reader_for(&mut self.reader, caller).fetches.push_back((source, pieces))
            }
            RequestBody::Credit(bytes) => {
                let credit = &mut reader_for(&mut self.reader, caller).credit_bytes;
                *credit = credit.saturating_add_unsigned(bytes);
            }
        }
        self.feed_reader(actions)
    }

    fn order(&mut self, caller: Caller, entry: Entry, payload: Bytes, actions: &mut Vec<Action>) {
        let applied = self.log.apply(caller.incarnation, &entry, payload.clone());
        let then = match (&entry, applied) {
            (&Entry::Append { source, .. }, applied) => {
                if !self.settle_append(caller, source, applied, actions) {
                    return;
                }
                Then::Pieces(source, self.log.end(source).next)
            }
            (_, Applied::Refused) => {
                return actions.push(self.reply(
                    caller,
                    ReplyBody::Refused(Source::Observations),
                    Bytes::new(),
                ));
            }
            (Entry::Image(_) | Entry::DropImage(_), _) => {
                self.settled_bytes = self.log.bytes;
                Then::Images {
                    kept: self.log.images.iter().map(|image| image.id).collect(),
                    committed: self.log.images_committed,
                }
            }
            _ => Then::Nothing,
        };
        self.reader.take_if(|reader| reader.incarnation < self.log.fence);
        self.unstable.push_back(Unstable { index: self.next_index, caller, entry, payload, then });
        self.next_index += 1;
        match self.mirror {
            Some(mirror) => {
                actions.extend(self.unstable.back().map(|unstable| self.copy(mirror, unstable)))
            }
            None => self.confirm(self.next_index, actions),
        }
    }

    /// Answers an append that adds nothing, and returns whether this one did.
    fn settle_append(
        &mut self,
        caller: Caller,
        source: Source,
        applied: Applied,
        actions: &mut Vec<Action>,
    ) -> bool {
        if matches!(applied, Applied::Changed | Applied::Duplicate) {
            self.writers.entry(source).or_insert((caller, 0)).0 = caller;
        }
        actions.push(match applied {
            Applied::Changed => return true,
            Applied::Duplicate => self.acknowledge(source),
            Applied::Gap => self.reply(caller, ReplyBody::Gap(source), Bytes::new()),
            Applied::Refused => self.reply(caller, ReplyBody::Refused(source), Bytes::new()),
            Applied::Malformed => Action::Close(caller.link),
            Applied::Diverged(next) => {
                let sender = match source {
                    Source::Rank(rank) | Source::Output(rank, _) => Owner::Rank(rank),
                    Source::Observations => self.id.owner,
                    Source::Input => Owner::Terminal,
                };
                let how = format!("the first {next} pieces that {sender} sent to {} are not those that it had sent", self.id.owner);
                Action::Report(Report::Diverged(self.id.attempt, how))
            }
        });
        false
    }

    fn copy(&self, mirror: ComponentId, unstable: &Unstable) -> Action {
        let Unstable { index, caller, entry, payload, .. } = unstable;
        let copy = Mirror::Copy {
            channel: self.id,
            index: *index,
            incarnation: caller.incarnation,
            entry: entry.clone(),
        };
        Action::ToMirror(mirror, Frame::carrying(copy, payload.clone()))
    }

    pub fn resend_to_mirror(&self, mirror: ComponentId, actions: &mut Vec<Action>) {
        actions.extend(self.unstable.iter().map(|unstable| self.copy(mirror, unstable)));
    }

    fn acknowledge(&self, source: Source) -> Action {
        let (writer, next) = self.writers[&source];
        self.reply(writer, ReplyBody::Stable { source, next, full: self.full }, Bytes::new())
    }

    /// Entries before `next` are stable.
    pub fn confirm(&mut self, next: u64, actions: &mut Vec<Action>) {
        while self.unstable.front().is_some_and(|unstable| unstable.index < next) {
            let Some(Unstable { caller, entry, then, .. }) = self.unstable.pop_front() else {
                break;
            };
            match (then, self.id.owner) {
                (Then::Pieces(source, next), _) => {
                    self.writers.entry(source).and_modify(|(_, stable)| *stable = next);
                    actions.push(self.acknowledge(source));
                }
                (Then::Images { kept, committed }, Owner::Rank(rank)) => {
                    self.images_report =
                        Some(Report::Images { attempt: self.id.attempt, rank, kept, committed });
                    actions.extend(self.images_report.clone().map(Action::Report));
                }
                _ => {}
            }
            let body = match entry {
                Entry::Fence | Entry::DropImage(_) => ReplyBody::Fenced(Box::new(self.log.past())),
                Entry::Image(record) => ReplyBody::ImageCommitted(record.id),
                _ => continue,
            };
            actions.push(self.reply(caller, body, Bytes::new()));
        }
    }

    fn feed_reader(&mut self, actions: &mut Vec<Action>) -> io::Result<()> {
        while let Some(reader) = &mut self.reader
            && let Some(Delivery { source, fetched, run }) = reader.next(&self.log)?
        {
            actions.extend(self.tell_reader(ReplyBody::Deliver { source, fetched }, run.bytes));
        }
        Ok(())
    }

    /// Tells the rank when its log needs trimming, and its senders when they must wait.
    pub fn watch_size(&mut self, actions: &mut Vec<Action>) {
        // A large rank may log in proportion, or it would do nothing but checkpoint.
        let image_bytes = self.log.images.last().map_or(0, |image| image.bytes);
        let growth_allowed =
            (self.quota_bytes / IMAGES_AT_PART_OF_QUOTA).max(image_bytes.saturating_mul(2));
        let has_grown = self.log.bytes > self.settled_bytes.saturating_add(growth_allowed);
        if has_grown
            && self.id.owner != Owner::Terminal
            && self.log.images_committed >= self.images_awaited
        {
            self.images_awaited = self.log.images_committed + 2;
            actions.extend(self.tell_reader(ReplyBody::ImagesWanted, Bytes::new()));
        }
        let over_quota = self.log.bytes > self.quota_bytes.max(image_bytes.saturating_mul(4));
        let full = (over_quota || self.out_of_room) && !self.log.finished;
        if std::mem::replace(&mut self.full, full) != full {
            actions.extend(self.writers.keys().map(|&source| self.acknowledge(source)));
        }
    }
}

/// A caller on a new link starts afresh, since what was sent on the old one may be lost.
fn reader_for(reader: &mut Option<Reader>, Caller { link, incarnation }: Caller) -> &mut Reader {
    reader.take_if(|reader| (reader.link, reader.incarnation) != (link, incarnation));
    reader.get_or_insert_with(|| Reader::new(link, incarnation))
}
