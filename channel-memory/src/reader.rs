//! What a channel sends to its one reader, as far as the reader's credit allows.

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::ops::Range;

use cmde_protocol::channel::{Delivered, ReplyBody, Source};
use cmde_protocol::fragment::Run;
use cmde_protocol::limits::WINDOW_BYTES;
use cmde_protocol::{IncarnationNumber, LinkId, Rank};

use crate::log::{Log, Stored};

pub struct Reader {
    pub link: LinkId,
    pub incarnation: IncarnationNumber,
    /// Such a reader is kept, so that a late request on an older link cannot take its place.
    pub is_link_down: bool,
    /// As in [`cmde_protocol::channel::RequestBody::Crowded`].
    pub is_crowded: bool,
    /// May go below zero by one run.
    pub credit_bytes: i64,
    /// At most one for each receive that the rank has posted. Those of input come first.
    fetches: VecDeque<(Source, Range<u64>)>,
    subscription: Option<Subscription>,
    /// The runs that were left to direct paths since the reader was last told: their end and their bytes.
    passed: BTreeMap<Rank, (u64, u64)>,
}

struct Subscription {
    /// What the reader had when it subscribed.
    consumed: BTreeMap<Source, u64>,
    place: u64,
}

pub struct Delivery {
    pub source: Source,
    pub fetched: bool,
    pub run: Run,
}

impl Subscription {
    /// The part of a run that is news. Determinants and input are sent only when fetched.
    fn unread(&self, stored: &Stored) -> Option<Range<u64>> {
        let unread = self.consumed.get(&stored.source).copied().unwrap_or(0)..stored.numbers.end;
        (matches!(stored.source, Source::Rank(_) | Source::Output(..)) && !unread.is_empty())
            .then_some(unread)
    }
}

impl Reader {
    pub fn new(link: LinkId, incarnation: IncarnationNumber) -> Self {
        Self {
            link,
            incarnation,
            is_link_down: false,
            is_crowded: false,
            credit_bytes: WINDOW_BYTES as i64,
            fetches: VecDeque::new(),
            subscription: None,
            passed: BTreeMap::new(),
        }
    }

    /// Whether new runs reach the reader, as far as its credit allows.
    pub fn is_following(&self) -> bool {
        self.subscription.is_some() && !self.is_link_down
    }

    /// Where the runs begin that it has yet to be sent. The rank may have to take in the envelopes of all of them.
    pub fn place(&self) -> u64 {
        self.subscription.as_ref().map_or(0, |subscription| subscription.place)
    }

    pub fn fetch(&mut self, source: Source, fragments: Range<u64>) {
        match source {
            Source::Input => {
                let place = self.fetches.partition_point(|(source, _)| *source == Source::Input);
                self.fetches.insert(place, (source, fragments))
            }
            _ => self.fetches.push_back((source, fragments)),
        }
    }

    /// Returns how many logged messages begin after `consumed`.
    pub fn subscribe(&mut self, consumed: Vec<(Source, u64)>, log: &Log) -> io::Result<u64> {
        let subscription = self
            .subscription
            .insert(Subscription { consumed: consumed.into_iter().collect(), place: 0 });
        let mut backlog = 0;
        for (_, stored) in log.runs_from(0) {
            backlog += match subscription.unread(stored) {
                None => 0,
                Some(unread) if unread.start <= stored.numbers.start => stored.messages,
                Some(unread) => stored.load()?.select(unread).map_or(0, |run| run.messages),
            };
        }
        Ok(backlog)
    }

    /// The next run to send. Fetches go first, since a receive is waiting for each.
    pub fn next(&mut self, log: &Log) -> io::Result<Option<Delivery>> {
        let delivery = match self.next_fetched(log)? {
            None if self.credit_bytes > 0 => self.next_subscribed(log)?,
            fetched => fetched,
        };
        self.credit_bytes -=
            delivery.as_ref().map_or(0, |delivery| delivery.run.bytes.len() as i64);
        Ok(delivery)
    }

    /// A path may have lost these, so the reader has to know how far they go.
    pub fn take_passed(&mut self) -> impl Iterator<Item = ReplyBody> + use<> {
        let passed = std::mem::take(&mut self.passed).into_iter();
        passed.map(|(sender, (end, bytes))| ReplyBody::Passed { sender, end, bytes })
    }

    fn next_fetched(&mut self, log: &Log) -> io::Result<Option<Delivery>> {
        // A rank that waits for its input takes no messages, and so frees no credit. Input is
        // fetched a fragment at a time.
        let has_credit = self.credit_bytes > 0;
        let is_allowed = |(source, _): &&(Source, _)| has_credit || *source == Source::Input;
        let has_come =
            |(source, wanted): &(Source, Range<u64>)| wanted.start < log.end(*source).next;
        while let Some(index) = self.fetches.iter().take_while(is_allowed).position(has_come) {
            let (source, wanted) = self.fetches[index].clone();
            // What is trimmed has been consumed, by another route than this fetch.
            let stored = log.run_at(source, wanted.start);
            let run =
                stored.map(Stored::load).transpose()?.and_then(|run| run.select(wanted.clone()));
            let reached = stored.map_or(log.end(source).next, |stored| stored.numbers.end);
            if reached < wanted.end {
                self.fetches[index].1.start = reached;
            } else {
                self.fetches.remove(index);
            }
            if let Some(run) = run {
                return Ok(Some(Delivery { source, fetched: true, run }));
            }
        }
        Ok(None)
    }

    fn next_subscribed(&mut self, log: &Log) -> io::Result<Option<Delivery>> {
        let Some(subscription) = &mut self.subscription else { return Ok(None) };
        for (place, stored) in log.runs_from(subscription.place) {
            subscription.place = place + 1;
            let Some(unread) = subscription.unread(stored) else { continue };
            match (stored.delivered, stored.source) {
                (Some(Delivered::Locally(to)), _) if to == self.incarnation => {}
                (Some(Delivered::Path(to)), Source::Rank(sender)) if to == self.incarnation => {
                    let (end, bytes) = self.passed.entry(sender).or_default();
                    (*end, *bytes) = (unread.end, *bytes + stored.len);
                }
                (_, source) => {
                    let run = stored.load()?.select(unread);
                    return Ok(run.map(|run| Delivery { source, fetched: false, run }));
                }
            }
        }
        Ok(None)
    }
}
