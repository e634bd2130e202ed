//! What a rank that stays blocked tells of itself, so that the dispatcher can see a deadlock.

use cmde_protocol::Rank;
use cmde_protocol::fragment::Purpose;
use cmde_protocol::stall::{Manner, Stall, Traffic};

use super::{Engine, Pattern, Peer, Question, RequestId, Sink, State};

/// A rank is stalled when it has been found at one place this many more times in a row.
const LOOKS: u32 = 3;
/// It says so again after each so many, in case the first report could have been out of date.
const LOOKS_TO_REPEAT: u32 = 40;
/// A tentative stall lapses unless it is repeated.
const LOOKS_TO_RENEW: u32 = 4;
const REQUESTS_NAMED: usize = 4;

/// Notices that a blocked rank gets no further.
#[derive(Clone, Default)]
pub struct Watch {
    last: Option<Stall>,
    looks: u32,
    activity: u64,
}

impl Watch {
    /// To be called now and then while the rank waits or polls. `describe` tells how, and for what.
    pub fn look<S: Sink>(
        &mut self,
        engine: &Engine<S>,
        describe: impl FnOnce() -> (Manner, String),
    ) -> Option<Stall> {
        // Describing a stall takes time for each peer, so a rank that has got on is spared it.
        let activity = engine.activity();
        if std::mem::replace(&mut self.activity, activity) != activity {
            (self.last, self.looks) = (None, 1);
            return None;
        }
        let mut stall = engine.stall(describe());
        // A loop may poll for several things in turn, and threads wait for several at once.
        if let (Some(now), Some(last)) = (&mut stall, &self.last)
            && now.is_tentative()
            && last.is_tentative()
        {
            (now.manner, now.waits_for) = (last.manner, last.waits_for.clone());
        }
        if stall != self.last {
            (self.last, self.looks) = (stall, 0);
        }
        self.looks = self.looks.wrapping_add(1);
        let period =
            if self.last.as_ref()?.is_tentative() { LOOKS_TO_RENEW } else { LOOKS_TO_REPEAT };
        (self.looks % period == LOOKS).then(|| self.last.clone())?
    }
}

impl<S: Sink> Engine<S> {
    /// A loop that posts receives and cancels them makes requests, and still gets nowhere.
    fn activity(&self) -> u64 {
        self.requests_made.wrapping_sub(self.cancellations)
    }

    /// `None` while a payload of its own is on its way back from the channel, or only room or time is lacking.
    fn stall(&self, (manner, waits_for): (Manner, String)) -> Option<Stall> {
        let is_under_way = self.peers.iter().any(|peer| peer.deferred > 0)
            || !self.peers[self.rank.index()].refetching.is_empty();
        if is_under_way || self.may_make_room() || !self.background.timers.is_empty() {
            return None;
        }
        let first_missing =
            |(rank, peer): (Rank, &Peer)| Some((rank, *peer.refetching.keys().next()?));
        let traffic = self.peers.iter().map(|peer| Traffic {
            sent: peer.sent.next,
            consumed: peer.consumed.next,
            granted: peer.granted,
            acknowledged: peer.acknowledged,
        });
        let is_news = |(rank, traffic): &(Rank, Traffic)| {
            *rank != self.rank && *traffic != Traffic::default()
        };
        let mut requests = self.requests.iter().map(|(_, request)| request);
        Some(Stall {
            manner,
            waits_for,
            is_throttled: requests
                .any(|request| matches!(request.state, State::Sending { synchronous: false, .. })),
            is_short_of_log: self.is_replaying(),
            refetching: (0..).map(Rank).zip(&self.peers).filter_map(first_missing).collect(),
            peers: (0..).map(Rank).zip(traffic).filter(is_news).collect(),
        })
    }

    pub fn describe(&self, question: Question<'_>) -> String {
        let (requests, joint) = match question {
            Question::Probe(pattern) => return describe_pattern(pattern),
            Question::Any(requests) | Question::Some(requests) => (requests, " or "),
            Question::All(requests) => (requests, " and "),
        };
        let open = requests.iter().flatten().filter_map(|&id| self.describe_request(id));
        let mut named: Vec<String> = open.take(REQUESTS_NAMED + 1).collect();
        if let Some(surplus) = named.get_mut(REQUESTS_NAMED) {
            *surplus = "others".into();
        }
        if named.is_empty() { "requests that are complete".into() } else { named.join(joint) }
    }

    fn describe_request(&self, id: RequestId) -> Option<String> {
        Some(match self.requests[id.0].state {
            State::Posted { pattern, .. } => describe_pattern(pattern),
            State::Doomed => "a receive that it had cancelled before".into(),
            State::Receiving => "the rest of a message".into(),
            State::Sending { destination, .. } | State::Deferred(destination) => {
                format!("rank {destination} to receive its message")
            }
            State::Own => {
                let awaited = self.background.awaited_by(self.task_of(id)).iter();
                let first = awaited.filter_map(|&id| self.describe_request(id)).next();
                first.unwrap_or("a one-sided epoch or a generalized request to end".into())
            }
            State::Done(_) => return None,
        })
    }
}

fn describe_pattern(Pattern { context, source, tag }: Pattern) -> String {
    let source = source.map_or("any rank".into(), |source| format!("rank {source}"));
    match (Purpose::of(context), tag) {
        (Purpose::Program, Some(tag)) => format!("a message from {source} with tag {tag}"),
        (Purpose::Program, None) => format!("a message from {source}"),
        (Purpose::OneSided, _) => format!("{source}, to answer a one-sided call"),
        _ => format!("{source}, in a collective"),
    }
}
