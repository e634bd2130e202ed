//! The copy of a channel that orders its entries. It forwards each fragment at once, and acknowledges
//! an entry only when every mirror of its epoch has it too.

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::ops::Range;

use bytes::Bytes;
use cmde_protocol::channel::{
    Entry, Mirror, MirrorBody, Outline, Reply, ReplyBody, Request, RequestBody, Source,
};
use cmde_protocol::clause::Clause;
use cmde_protocol::control::Report;
use cmde_protocol::fragment::{self, Header, Run};
use cmde_protocol::limits::{ENVELOPE_BYTES, WINDOW_BYTES};
use cmde_protocol::ring::{Copies, Opening, Plan};
use cmde_protocol::{ChannelId, ComponentId, Epoch, Frame, IncarnationNumber, LinkId, Owner, Rank};

use crate::feed::Feed;
use crate::log::{Applied, Log};
use crate::machine::{Action, MEMORY_PART_OF_QUOTA};
use crate::reader::{Delivery, Reader};

/// A rank is asked for an image each time that its log has grown by this part of its quota: a quarter
/// of what is held in memory, so that a rank that checkpoints promptly never spills.
const IMAGES_AT_PART_OF_QUOTA: u64 = 32;
/// Ranks wait for a dispatcher that is this far behind their output. A longer log would not help it,
/// and costs fresh memory, then the disk. While the dispatcher is away, the quota applies.
const UNREAD_OUTPUT_BYTES: u64 = 4 * WINDOW_BYTES;

/// At so many times its quota, a log drops what its rank has consumed, and serves no replay until the next image.
const BOUND_IN_QUOTAS: u64 = 2;
/// What has not been received cannot be dropped. At so many times its quota, and at least so many bytes, the job fails.
const LIMIT_IN_QUOTAS: u64 = 64;
const LEAST_LIMIT_BYTES: u64 = 16 << 30;

/// Whom to answer. Links are numbered as they come, so the later caller compares greater.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Caller {
    incarnation: IncarnationNumber,
    link: LinkId,
}

/// A change that not every mirror has confirmed.
struct Unstable {
    index: u64,
    /// `None` for the log as this primary took it over.
    entry: Option<(IncarnationNumber, Entry, Bytes)>,
    /// What becomes true when it is stable.
    ends: Vec<(Source, u64)>,
    images: Option<Report>,
    answer: Option<(Caller, ReplyBody)>,
}

pub struct Primary {
    id: ChannelId,
    pub term: Epoch,
    pub log: Log,
    opening: Opening,
    quota_bytes: u64,
    ignores_divergence: bool,
    has_strayed: bool,
    feeds: Vec<Feed>,
    unstable: VecDeque<Unstable>,
    next_index: u64,
    /// For each stream, the number before which it is stable.
    stable: BTreeMap<Source, u64>,
    writers: BTreeMap<Source, Caller>,
    reader: Option<Reader>,
    excerpt: Option<(Caller, Rank, Range<u64>)>,
    full: bool,
    /// The log's size after its last image.
    settled_bytes: u64,
    /// The count of images at which the rank will have done what it was last asked.
    images_awaited: u64,
    /// The log's size when its rank was last told of its bound, and whether the job has been given up for its size.
    at_bound_bytes: u64,
    has_overflowed: bool,
    /// Notes since the log last grew. Senders that wait repeat theirs a few times a second.
    idle_notes: u64,
    images_report: Option<Report>,
}

impl Primary {
    /// Nothing in `log` counts as stable before the mirrors have it from this primary.
    pub fn new(id: ChannelId, plan: &Plan, copies: &Copies, log: Log) -> Self {
        let mut primary = Self {
            id,
            term: copies.term,
            opening: copies.opening,
            quota_bytes: plan.log_quota_bytes,
            ignores_divergence: plan.ignores_divergence,
            has_strayed: false,
            feeds: Vec::new(),
            unstable: VecDeque::new(),
            next_index: 1,
            stable: BTreeMap::new(),
            writers: BTreeMap::new(),
            reader: None,
            excerpt: None,
            full: false,
            settled_bytes: log.bytes,
            images_awaited: 0,
            at_bound_bytes: 0,
            has_overflowed: false,
            idle_notes: 0,
            images_report: None,
            log,
        };
        let images = primary.log.outline.newest_image.and_then(|_| primary.images());
        let ends = primary.ends();
        primary.unstable.push_back(Unstable { index: 0, entry: None, ends, images, answer: None });
        primary
    }

    pub fn check_invariants(&self, copies: &Copies) {
        self.log.check_invariants(Some(self.opening));
        assert_eq!(self.term, copies.term);
        let mirrors = copies.holders[1..].iter().map(|held| (held.server, copies.pairing(held)));
        let fed = self.feeds.iter().map(|feed| (feed.server, feed.pairing));
        assert!(fed.eq(mirrors), "the primary waits for other mirrors than its epoch's");
        assert!(self.feeds.iter().all(|feed| feed.confirmed <= self.next_index));
        let oldest = self.next_index - self.unstable.len() as u64;
        assert!(self.unstable.iter().map(|entry| entry.index).eq(oldest..self.next_index));
        let is_awaited = self.feeds.iter().any(|feed| feed.confirmed <= oldest);
        assert!(is_awaited || self.unstable.is_empty(), "a stable entry is not acknowledged");
        for (source, end) in self.unstable.iter().flat_map(|entry| &entry.ends) {
            let stable = self.stable.get(source);
            let is_early = stable.is_some_and(|stable| stable > end);
            assert!(!is_early, "{source:?} is acknowledged beyond what the mirrors have");
        }
        let Outline { streams, fence, finished, .. } = &self.log.outline;
        if self.unstable.is_empty() && !self.awaits_cut() {
            let stable = |source| self.stable.get(source).copied().unwrap_or(0);
            assert!(streams.iter().all(|(source, (end, _))| stable(source) == end.next));
        }
        let is_current = |reader: &Reader| reader.incarnation == *fence;
        assert!(self.reader.iter().all(is_current), "a fenced rank reads");
        assert!(!(self.full && *finished), "senders wait for a rank that has exited");
    }

    fn awaits_savepoint(&self) -> bool {
        self.opening == Opening::Saved && !self.log.outline.is_resumed
    }

    fn awaits_cut(&self) -> bool {
        self.awaits_savepoint() || !self.log.outline.rewound.is_empty()
    }

    fn ends(&self) -> Vec<(Source, u64)> {
        self.log.outline.streams.iter().map(|(source, (end, _))| (*source, end.next)).collect()
    }

    fn images(&self) -> Option<Report> {
        let (Owner::Rank(rank), outline) = (self.id.owner, &self.log.outline) else { return None };
        Some(Report::Images {
            attempt: self.id.attempt,
            rank,
            term: self.term,
            kept: outline.images.iter().map(Into::into).collect(),
            committed: outline.images_committed,
        })
    }

    /// What a dispatcher that has been away may have missed.
    pub fn standing_reports(&self) -> impl Iterator<Item = Report> {
        self.feeds.iter().filter_map(Feed::filled).chain(self.images_report.clone())
    }

    /// Stops waiting for the mirrors that an epoch has dropped, and begins to fill the new ones.
    pub fn set_mirrors(&mut self, copies: &Copies, actions: &mut Vec<Action>) {
        let mut old = std::mem::take(&mut self.feeds);
        for mirror in &copies.holders[1..] {
            let pair = (mirror.server, copies.pairing(mirror));
            let kept = old.extract_if(.., |feed| (feed.server, feed.pairing) == pair).next();
            self.feeds.push(kept.unwrap_or_else(|| {
                let mut feed = Feed::new(self.id, pair.0, pair.1);
                actions.push(feed.begin(&self.log, self.next_index));
                feed
            }));
        }
        self.confirm(actions);
    }

    /// The link to a server is up, and what was sent on an earlier one may be lost.
    pub fn handle_connected(&mut self, server: ComponentId, actions: &mut Vec<Action>) {
        for feed in self.feeds.iter_mut().filter(|feed| feed.server == server) {
            if feed.is_whole {
                actions.extend(self.unstable.iter().filter_map(|unstable| unstable.copy(feed)));
            } else {
                actions.push(feed.begin(&self.log, self.next_index));
            }
        }
    }

    pub fn handle_answer(&mut self, from: ComponentId, answer: Mirror, actions: &mut Vec<Action>) {
        if let Some(feed) = self.feeds.iter_mut().find(|feed| feed.server == from) {
            feed.handle_answer(answer, actions);
            self.confirm(actions);
        }
    }

    fn reply(&self, caller: Caller, body: ReplyBody, payload: Bytes) -> Action {
        let reply =
            Reply { channel: self.id, term: self.term, incarnation: caller.incarnation, body };
        Action::Send(caller.link, Frame::carrying(reply, payload))
    }

    fn answer(&self, caller: Caller, body: ReplyBody) -> Action {
        self.reply(caller, body, Bytes::new())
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
        let is_overtaken = self.reader.as_ref().is_some_and(|reader| reader.link > link);
        match request.body {
            RequestBody::Log(entry @ Entry::Append { source, .. }) => {
                self.append(caller, source, entry, payload, actions)
            }
            RequestBody::Log(entry @ Entry::Skip { sender, .. }) => {
                self.append(caller, Source::Rank(sender), entry, payload, actions)
            }
            RequestBody::Log(entry) => self.order(caller, entry, payload, actions),
            RequestBody::Notes => self.pass_notes(payload, actions),
            _ if caller.incarnation != self.log.outline.fence || is_overtaken => {}
            RequestBody::Subscribe(consumed) => {
                let backlog =
                    reader_for(&mut self.reader, caller).subscribe(consumed, &self.log)?;
                actions.push(self.answer(caller, ReplyBody::Subscribed { backlog }));
                (self.images_awaited, self.at_bound_bytes) = (0, 0);
            }
            RequestBody::Fetch(source, fragments) => {
                reader_for(&mut self.reader, caller).fetch(source, fragments)
            }
            RequestBody::Read(sender, fragments) => {
                self.excerpt = Some((caller, sender, fragments))
            }
            RequestBody::Crowded(is_so) => reader_for(&mut self.reader, caller).is_crowded = is_so,
            RequestBody::Credit(bytes) => {
                let credit = &mut reader_for(&mut self.reader, caller).credit_bytes;
                *credit = credit.saturating_add_unsigned(bytes);
            }
        }
        Ok(())
    }

    /// A full log may have been consumed since its last images, with no growth to bring on more. So
    /// while senders wait, they are asked for again, ever more seldom.
    fn pass_notes(&mut self, notes: Bytes, actions: &mut Vec<Action>) {
        actions.extend(self.tell_reader(ReplyBody::Notes, notes));
        self.idle_notes += 1;
        if self.full && self.idle_notes >= 4 && self.idle_notes.is_power_of_two() {
            actions.extend(self.tell_reader(ReplyBody::ImagesWanted(2), Bytes::new()));
        }
    }

    /// Logs an entry that extends the stream of `source`.
    fn append(
        &mut self,
        caller: Caller,
        source: Source,
        entry: Entry,
        payload: Bytes,
        actions: &mut Vec<Action>,
    ) {
        if self.opening == Opening::Finished {
            let next = match entry {
                Entry::Skip { end, .. } => end.next,
                _ => Run::parse(payload).map_or(0, |run| run.end.next),
            };
            return actions
                .push(self.answer(caller, ReplyBody::Stable { source, next, full: false }));
        }
        let writer = self.writers.entry(source).or_insert(caller);
        *writer = caller.max(*writer);
        if self.awaits_savepoint() && matches!(source, Source::Rank(_)) {
            return;
        }
        if let Some(header) = self.log.first_difference(source, caller.incarnation, &payload) {
            let how = self.describe_difference(source, &header);
            if !self.ignores_divergence {
                self.has_strayed = true;
                return actions.push(Action::Report(Report::Diverged(self.id.attempt, how)));
            }
            if !std::mem::replace(&mut self.has_strayed, true) {
                actions.push(Action::Report(Report::Strayed(self.id.attempt, how)));
            }
        }
        let action = match self.log.apply(caller.incarnation, &entry, payload.clone()) {
            Applied::Changed => {
                self.idle_notes = 0;
                let ends = vec![(source, self.log.end(source).next)];
                let entry = Some((caller.incarnation, entry, payload));
                let index = self.next_index;
                return self
                    .spread(Unstable { index, entry, ends, images: None, answer: None }, actions);
            }
            Applied::Duplicate => return actions.extend(self.acknowledge(source)),
            // What follows a refused run can never fit, and an answer would only bring it again.
            Applied::Gap if self.has_strayed && !self.ignores_divergence => return,
            Applied::Gap => self.answer(caller, ReplyBody::Gap(source)),
            Applied::Refused => self.answer(caller, ReplyBody::Refused(source)),
            Applied::Malformed => Action::Close(caller.link),
        };
        actions.push(action);
    }

    fn describe_difference(&self, source: Source, header: &Header) -> String {
        let receiver = self.id.owner;
        match source {
            Source::Rank(sender) => format!(
                "what rank {sender} sent to {receiver} is not what it had sent before, by {}",
                header.describe()
            ),
            other => format!(
                "the stream {other:?} of {receiver} has changed, by fragment {}",
                header.seq
            ),
        }
    }

    /// Logs an entry of the channel's own reader.
    fn order(&mut self, caller: Caller, entry: Entry, payload: Bytes, actions: &mut Vec<Action>) {
        let (awaited_savepoint, awaited_cut) = (self.awaits_savepoint(), self.awaits_cut());
        match self.log.apply(caller.incarnation, &entry, payload.clone()) {
            Applied::Refused => {
                return actions.push(self.answer(caller, ReplyBody::Refused(Source::Determinants)));
            }
            Applied::Malformed => return actions.push(Action::Close(caller.link)),
            _ => {}
        }
        self.reader.take_if(|reader| reader.incarnation < self.log.outline.fence);
        let mut answer = match &entry {
            Entry::Fence(_) | Entry::DropImage(_) | Entry::Resume { .. } => {
                Some(ReplyBody::Fenced(Box::new(self.log.past())))
            }
            Entry::Image(record) => Some(ReplyBody::ImageCommitted(record.id)),
            Entry::Saved => {
                fragment::fragments(&payload).last().map(|last| ReplyBody::Saved(last.header.id()))
            }
            Entry::Finished => Some(ReplyBody::Finished),
            Entry::Append { .. }
            | Entry::Skip { .. }
            | Entry::Trim(_)
            | Entry::Forget(_)
            | Entry::Abandon { .. } => None,
        };
        if matches!(entry, Entry::Fence(_)) && !Clause::ReadAfterStableFence.holds() {
            actions.extend(answer.take().map(|body| self.answer(caller, body)));
        }
        let (mut ends, mut images) = (Vec::new(), None);
        if matches!(entry, Entry::Image(_) | Entry::DropImage(_)) {
            (self.settled_bytes, images) = (self.log.bytes, self.images());
        }
        for source in self.log.outline.rewound.iter().copied().map(Source::Rank) {
            self.stable.remove(&source);
            self.writers.remove(&source);
            self.unstable.iter_mut().for_each(|entry| entry.ends.retain(|(of, _)| *of != source));
        }
        if awaited_cut && !self.awaits_cut() {
            ends = self.ends();
            images = self.log.outline.newest_image.and_then(|_| self.images());
        }
        if awaited_savepoint && !self.awaits_savepoint() {
            // What the senders sent meanwhile was not taken.
            for (&source, &writer) in &self.writers {
                actions.push(self.answer(writer, ReplyBody::Gap(source)));
            }
        }
        let entry = Some((caller.incarnation, entry, payload));
        let answer = answer.map(|body| (caller, body));
        self.spread(Unstable { index: self.next_index, entry, ends, images, answer }, actions);
    }

    fn spread(&mut self, unstable: Unstable, actions: &mut Vec<Action>) {
        actions.extend(self.feeds.iter().filter_map(|feed| unstable.copy(feed)));
        self.unstable.push_back(unstable);
        self.next_index += 1;
        self.confirm(actions);
    }

    fn acknowledge(&self, source: Source) -> Option<Action> {
        let next = self.stable.get(&source).copied().unwrap_or(0);
        let body = ReplyBody::Stable { source, next, full: self.full };
        Some(self.answer(*self.writers.get(&source)?, body))
    }

    /// Answers for the entries that every mirror has.
    fn confirm(&mut self, actions: &mut Vec<Action>) {
        let next = self.feeds.iter().map(|feed| feed.confirmed).min().unwrap_or(u64::MAX);
        while self.unstable.front().is_some_and(|unstable| unstable.index < next)
            && let Some(Unstable { ends, images, answer, .. }) = self.unstable.pop_front()
        {
            for (source, end) in ends {
                self.stable.insert(source, end);
                let goes_further = |later: &Unstable| {
                    later.index < next && later.ends.iter().any(|(other, _)| *other == source)
                };
                if answer.is_some() || !self.unstable.front().is_some_and(goes_further) {
                    actions.extend(self.acknowledge(source));
                }
            }
            if let Some(report) = images {
                actions.push(Action::Report(self.images_report.insert(report).clone()));
            }
            actions.extend(answer.map(|(caller, body)| self.answer(caller, body)));
        }
    }

    /// Sends the reader and the filling mirrors what they have room for.
    pub fn serve(&mut self, fill_window_bytes: u64, actions: &mut Vec<Action>) -> io::Result<()> {
        while let Some(reader) = &mut self.reader
            && let Some(Delivery { source, fetched, run }) = reader.next(&self.log)?
        {
            actions.extend(self.tell_reader(ReplyBody::Deliver { source, fetched }, run.bytes));
        }
        for passed in self.reader.as_mut().map(Reader::take_passed).into_iter().flatten() {
            actions.extend(self.tell_reader(passed, Bytes::new()));
        }
        let has_come = |(_, sender, fragments): &mut (Caller, Rank, Range<u64>)| {
            fragments.start < self.log.end(Source::Rank(*sender)).next
        };
        if let Some((caller, sender, fragments)) = self.excerpt.take_if(has_come) {
            let bytes = self.log.excerpt(Source::Rank(sender), fragments)?;
            actions.push(self.reply(caller, ReplyBody::Excerpt, bytes));
        }
        let mut feeds = self.feeds.iter_mut();
        feeds.try_for_each(|feed| feed.send_older(&self.log, fill_window_bytes, actions))
    }

    /// Returns whether the link was the reader's.
    pub fn handle_link_down(&mut self, link: LinkId) -> bool {
        let reader = self.reader.as_mut().filter(|reader| reader.link == link);
        reader.map(|reader| reader.is_link_down = true).is_some()
    }

    /// Tells the rank when its log needs trimming, and its senders when they must wait.
    pub fn watch_size(&mut self, is_out_of_room: bool, actions: &mut Vec<Action>) {
        let outline = &self.log.outline;
        // A large rank may log in proportion, or it would do nothing but checkpoint.
        let image_bytes = outline.images.last().map_or(0, |image| image.bytes);
        let growth_allowed =
            (self.quota_bytes / IMAGES_AT_PART_OF_QUOTA).max(image_bytes.saturating_mul(2));
        let has_grown = self.log.bytes > self.settled_bytes.saturating_add(growth_allowed);
        if has_grown
            && self.id.owner != Owner::Terminal
            && outline.images_committed >= self.images_awaited
        {
            // After one, the log would still be there to grow by as much again.
            let would_spill = self.log.bytes.saturating_add(growth_allowed)
                > self.quota_bytes / MEMORY_PART_OF_QUOTA;
            let count = 1 + u8::from(would_spill);
            self.images_awaited = outline.images_committed.saturating_add(count.into());
            actions.extend(self.tell_reader(ReplyBody::ImagesWanted(count), Bytes::new()));
        }
        let quota_bytes = self.quota_bytes.max(image_bytes.saturating_mul(4));
        let unsent = self.log.messages_from(self.reader.as_ref().map_or(0, Reader::place));
        let over_quota = self.log.bytes > quota_bytes
            || unsent > self.quota_bytes / ENVELOPE_BYTES
            || self.reader.as_ref().is_some_and(|reader| reader.is_crowded);
        let is_unread = self.id.owner == Owner::Terminal
            && self.reader.as_ref().is_some_and(Reader::is_following)
            && self.log.bytes > UNREAD_OUTPUT_BYTES;
        let full = (over_quota || is_out_of_room || is_unread) && !outline.finished;
        if std::mem::replace(&mut self.full, full) != full {
            actions.extend(self.writers.keys().filter_map(|&source| self.acknowledge(source)));
        }
        self.keep_within_bounds(quota_bytes, actions);
    }

    fn keep_within_bounds(&mut self, quota_bytes: u64, actions: &mut Vec<Action>) {
        let (Owner::Rank(rank), bytes) = (self.id.owner, self.log.bytes) else { return };
        self.at_bound_bytes = self.at_bound_bytes.min(bytes);
        // The rank is told again with each further growth, since it may not be able to answer at once.
        if bytes > quota_bytes.saturating_mul(BOUND_IN_QUOTAS)
            && bytes > self.at_bound_bytes + quota_bytes / IMAGES_AT_PART_OF_QUOTA
        {
            self.at_bound_bytes = bytes;
            actions.extend(self.tell_reader(ReplyBody::AtBound, Bytes::new()));
        }
        let limit_bytes = quota_bytes.saturating_mul(LIMIT_IN_QUOTAS).max(LEAST_LIMIT_BYTES);
        if bytes > limit_bytes && !std::mem::replace(&mut self.has_overflowed, true) {
            actions.push(Action::Report(Report::Overflow(self.id.attempt, rank, limit_bytes)));
        }
    }
}

impl Unstable {
    fn copy(&self, feed: &Feed) -> Option<Action> {
        let (incarnation, entry, payload) = self.entry.clone()?;
        Some(feed.send(MirrorBody::Copy { index: self.index, incarnation, entry }, payload))
    }
}

/// A caller on a new link starts afresh, since what was sent on the old one may be lost.
fn reader_for(reader: &mut Option<Reader>, Caller { link, incarnation }: Caller) -> &mut Reader {
    reader.take_if(|reader| (reader.link, reader.incarnation) != (link, incarnation));
    reader.get_or_insert_with(|| Reader::new(link, incarnation))
}
