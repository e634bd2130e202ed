//! Rank 0's channel on its primary and its mirror, with the link between them in the test's hands.

use std::cell::Cell;
use std::io;
use std::rc::Rc;

use bytes::Bytes;
use cmde_protocol::channel::{
    Cut, Delivered, Entry, ImageRecord, ReplyBody, Request, RequestBody, Source,
};
use cmde_protocol::control::{Order, Report, Welcome};
use cmde_protocol::fragment::{Mark, Run};
use cmde_protocol::limits::{FRAGMENT_BYTES, WINDOW_BYTES};
use cmde_protocol::ring::{Copies, Holder, Opening, Plan};
use cmde_protocol::*;

use crate::{Action, ChannelMemory, Spill, Spilled};

const CHANNEL: ChannelId = ChannelId { attempt: AttemptId(2), owner: Owner::Rank(Rank(0)) };
const SENDER: Source = Source::Rank(Rank(1));
const QUOTA_BYTES: u64 = 8 << 20;

/// Counts the bytes that are spilled at the moment.
#[derive(Clone, Default)]
struct Shelf(Rc<Cell<usize>>);
struct Shelved(Shelf, Bytes);

impl Spill for Shelf {
    fn store(&mut self, bytes: &[u8]) -> io::Result<Box<dyn Spilled>> {
        self.0.set(self.0.get() + bytes.len());
        Ok(Box::new(Shelved(self.clone(), Bytes::copy_from_slice(bytes))))
    }
}

impl Spilled for Shelved {
    fn load(&self) -> io::Result<Bytes> {
        Ok(self.1.clone())
    }
}

impl Drop for Shelved {
    fn drop(&mut self) {
        self.0.0.set(self.0.0.get() - self.1.len());
    }
}

fn server(number: u32) -> ComponentId {
    ComponentId { role: Role::ChannelMemory, number }
}

/// `holders` are servers' numbers, each with the epoch since which it has held the channel.
fn plan(epoch: u64, term: u64, holders: &[(u32, u64)]) -> Plan {
    let copies = |holders: &[(u32, u64)]| Copies {
        added: None,
        term: Epoch(term),
        holders: holders
            .iter()
            .map(|&(number, since)| Holder {
                server: server(number),
                since: Epoch(since),
                is_filled: true,
                is_leaving: false,
            })
            .collect(),
        opening: Opening::Empty,
    };
    Plan {
        attempt: CHANNEL.attempt,
        epoch: Epoch(epoch),
        log_quota_bytes: QUOTA_BYTES,
        ignores_divergence: false,
        servers: Vec::new(),
        channels: vec![copies(holders), copies(&[(9, 1)])],
    }
}

struct Ring {
    term: Epoch,
    primary: ChannelMemory,
    mirror: ChannelMemory,
    shelves: [Shelf; 2],
    in_flight: Vec<Frame>,
    reports: Vec<Report>,
    delivered: Vec<u64>,
}

impl Ring {
    fn new() -> Self {
        let shelves: [Shelf; 2] = Default::default();
        let [primary, mirror] = [1, 2].map(|number| {
            let mut memory = ChannelMemory::new(Box::new(shelves[number as usize - 1].clone()));
            let plans = vec![plan(1, 1, &[(1, 1), (2, 1)])];
            let welcome = Welcome {
                forgotten_jobs: 0..0,
                id: server(number),
                heartbeat_ms: 1,
                plans,
                last_attempt: CHANNEL.attempt,
            };
            memory.handle_order(Order::Welcome(welcome));
            memory
        });
        let mut ring = Self {
            primary,
            mirror,
            shelves,
            term: Epoch::FIRST,
            in_flight: Vec::new(),
            reports: Vec::new(),
            delivered: Vec::new(),
        };
        ring.mirror.take_actions();
        ring.replies();
        ring.mirror();
        ring.reports.clear();
        ring
    }

    /// The primary's replies, but for deliveries, whose fragment numbers go to `delivered`.
    fn replies(&mut self) -> Vec<ReplyBody> {
        [&self.primary, &self.mirror].into_iter().for_each(ChannelMemory::check_invariants);
        let mut replies = Vec::new();
        for action in self.primary.take_actions() {
            match action {
                Action::Send(_, Frame { message: Message::ChannelReply(reply), payload }) => {
                    match reply.body {
                        ReplyBody::Deliver { .. } => {
                            self.delivered.extend(Run::parse(payload).unwrap().numbers())
                        }
                        body => replies.push(body),
                    }
                }
                Action::ToMirror(_, frame) => self.in_flight.push(frame),
                Action::Report(report) => self.reports.push(report),
                other => panic!("{other:?}"),
            }
        }
        replies
    }

    fn ask(&mut self, incarnation: u32, body: RequestBody, payload: Bytes) -> Vec<ReplyBody> {
        let request = Request {
            channel: CHANNEL,
            term: self.term,
            incarnation: IncarnationNumber(incarnation),
            body,
        };
        self.primary.handle_frame(LinkId(1), Frame::carrying(request, payload));
        self.replies()
    }

    fn log(&mut self, incarnation: u32, entry: Entry) -> Vec<ReplyBody> {
        self.ask(incarnation, RequestBody::Log(entry), Bytes::new())
    }

    fn append(&mut self, incarnation: u32, source: Source, run: &Run) -> Vec<ReplyBody> {
        self.ask(
            incarnation,
            RequestBody::Log(Entry::Append { source, delivered: None }),
            run.bytes.clone(),
        )
    }

    /// Lets the mirror take what was sent to it, and answer.
    fn mirror(&mut self) -> Vec<ReplyBody> {
        self.in_flight.drain(..).for_each(|frame| self.mirror.handle_frame(LinkId(2), frame));
        for action in self.mirror.take_actions() {
            let Action::Send(_, Frame { message: Message::Mirror(answer), .. }) = action else {
                panic!("{action:?}")
            };
            self.primary.handle_answer(server(2), answer);
        }
        self.replies()
    }

    /// Fences and subscribes, and returns the backlog.
    fn attach(&mut self, incarnation: u32, consumed: u64) -> u64 {
        self.log(incarnation, Entry::Fence(Default::default()));
        self.mirror();
        self.delivered.clear();
        match self.ask(incarnation, RequestBody::Subscribe(vec![(SENDER, consumed)]), Bytes::new())
            [..]
        {
            [ReplyBody::Subscribed { backlog }, ..] => backlog,
            ref other => panic!("{other:?}"),
        }
    }
}

fn runs(count: usize, payload: &[u8]) -> Vec<Run> {
    let mut mark = Mark::default();
    (0..count).map(|_| mark.extend_with_record(payload)).collect()
}

fn image(number: u32, consumed: u64, parked: Option<u64>) -> Entry {
    let parked = parked.map(|seq| (Rank(1), seq..seq + 1)).into_iter().collect();
    let cut = Cut {
        consumed: vec![(Rank(1), Mark { next: consumed, hash: 0 })],
        parked,
        ..Cut::default()
    };
    Entry::Image(Box::new(ImageRecord {
        id: ImageId { incarnation: IncarnationNumber(1), number },
        manifest: Vec::new(),
        bytes: 0,
        cut,
    }))
}

fn stable(next: u64) -> ReplyBody {
    ReplyBody::Stable { source: SENDER, next, full: false }
}

#[test]
fn a_fragment_is_forwarded_at_once_and_acknowledged_only_when_mirrored() {
    let mut ring = Ring::new();
    ring.attach(1, 0);
    assert_eq!(ring.append(1, SENDER, &runs(1, b"a")[0]), []);
    assert_eq!(ring.delivered, [0]);
    assert_eq!(ring.mirror(), [stable(1)]);
}

#[test]
fn what_a_broken_link_lost_goes_to_the_mirror_again() {
    let mut ring = Ring::new();
    runs(2, b"a").iter().for_each(|run| drop(ring.append(1, SENDER, run)));
    ring.in_flight.remove(0);
    assert_eq!(ring.mirror(), []);
    ring.primary.handle_connected(server(2));
    ring.replies();
    assert_eq!(ring.mirror(), [stable(2)]);
}

#[test]
fn what_is_mirrored_together_is_acknowledged_once_for_each_source_and_no_further() {
    let (mut ring, runs) = (Ring::new(), runs(3, b"a"));
    let other = Source::Rank(Rank(0));
    for (source, run) in [(SENDER, 0), (SENDER, 1), (other, 0), (SENDER, 2)] {
        ring.append(1, source, &runs[run]);
    }
    let last = ring.in_flight.pop().unwrap();
    let of_other = ReplyBody::Stable { source: other, next: 1, full: false };
    assert_eq!(ring.mirror(), [stable(2), of_other]);
    ring.in_flight.push(last);
    assert_eq!(ring.mirror(), [stable(3)]);
}

#[test]
fn only_the_next_number_is_taken() {
    let (mut ring, sent) = (Ring::new(), runs(3, b"a"));
    ring.attach(1, 0);
    ring.append(1, SENDER, &sent[0]);
    assert_eq!(
        ring.append(2, SENDER, &sent[0]),
        [stable(0)],
        "a duplicate is no more stable than the first"
    );
    assert_eq!(ring.append(2, SENDER, &sent[2]), [ReplyBody::Gap(SENDER)]);
    assert_eq!(ring.append(1, SENDER, &sent[1]), [ReplyBody::Refused(SENDER)]);
    assert_eq!(ring.delivered, [0]);
}

#[test]
fn a_replay_that_sends_something_else_is_caught() {
    for fragment in 0..3 {
        let mut ring = Ring::new();
        runs(2, b"a").iter().for_each(|run| drop(ring.append(1, SENDER, run)));
        ring.append(2, SENDER, &runs(3, b"b")[fragment]);
        assert!(
            matches!(&ring.reports[..], [Report::Diverged(_, how)] if how.contains("rank 1 sent to rank 0"))
        );
        assert_eq!(ring.append(2, SENDER, &runs(5, b"b")[4]), [], "nothing is asked for again");
    }
}

#[test]
fn a_new_incarnation_reads_only_once_its_fence_is_stable_and_the_old_one_is_refused() {
    let (mut ring, observed) = (Ring::new(), runs(2, b"o"));
    ring.attach(1, 0);
    ring.append(1, Source::Determinants, &observed[0]);
    assert_eq!(ring.log(2, Entry::Fence(Default::default())), []);
    let refused = [ReplyBody::Refused(Source::Determinants)];
    assert_eq!(ring.append(1, Source::Determinants, &observed[1]), refused);
    assert_eq!(ring.log(1, image(1, 0, None)), refused);
    assert!(
        matches!(&ring.mirror()[..], [_, ReplyBody::Fenced(past)] if past.determinants == observed[0].end && past.images.is_empty())
    );
}

#[test]
fn what_a_shm_queue_carried_is_sent_only_to_a_later_incarnation() {
    let mut ring = Ring::new();
    ring.attach(1, 0);
    ring.ask(
        1,
        RequestBody::Log(Entry::Append {
            source: SENDER,
            delivered: Some(Delivered::Locally(IncarnationNumber(1))),
        }),
        runs(1, b"a")[0].bytes.clone(),
    );
    assert_eq!(ring.delivered, [0u64; 0]);
    assert_eq!((ring.attach(2, 0), ring.delivered), (1, vec![0]));
}

#[test]
fn the_log_is_trimmed_to_the_older_of_two_images_but_keeps_what_is_parked() {
    let (mut ring, sent) = (Ring::new(), runs(7, b"a"));
    sent[..6].iter().for_each(|run| drop(ring.append(1, SENDER, run)));
    assert_eq!(ring.log(1, image(1, 3, Some(1))), [], "a record commits when it is stable");
    ring.attach(1, 0);
    assert_eq!(ring.delivered, [0, 1, 2, 3, 4, 5]);
    ring.log(1, image(2, 5, None));
    ring.attach(2, 0);
    assert_eq!(ring.delivered, [1, 3, 4, 5]);
    // Counts and hashes outlive trimming.
    assert_eq!(ring.append(2, SENDER, &sent[0]), [stable(6)]);
}

#[test]
fn a_log_that_would_spill_after_one_more_image_asks_for_two() {
    let mut ring = Ring::new();
    ring.attach(1, 0);
    let (mut asked, in_memory) = (Vec::new(), QUOTA_BYTES / 8 / FRAGMENT_BYTES as u64);
    for run in runs(in_memory as usize, &[1; FRAGMENT_BYTES]) {
        for reply in ring.append(1, SENDER, &run).into_iter().chain(ring.mirror()) {
            if let ReplyBody::ImagesWanted(count) = reply {
                asked.push(count);
                // The rank has consumed nothing, so its images trim nothing.
                ring.log(1, image(asked.len() as u32, 0, None));
            }
        }
    }
    assert_eq!(asked, [1, 1, 2]);
}

#[test]
fn a_growing_log_asks_for_an_image_then_spills_then_holds_its_senders() {
    let mut ring = Ring::new();
    ring.attach(1, 0);
    let count = QUOTA_BYTES / FRAGMENT_BYTES as u64 + 1;
    let mut replies = Vec::new();
    for run in runs(count as usize, &[1; FRAGMENT_BYTES]) {
        replies.extend(ring.append(1, SENDER, &run).into_iter().chain(ring.mirror()));
    }
    assert_eq!(replies.iter().filter(|reply| **reply == ReplyBody::ImagesWanted(1)).count(), 1);
    assert_eq!(
        replies.last(),
        Some(&ReplyBody::Stable { source: SENDER, next: count, full: true })
    );
    assert!(ring.shelves.iter().all(|shelf| shelf.0.get() as u64 >= QUOTA_BYTES / 8 * 7));

    assert!(
        ring.delivered.len() as u64 <= WINDOW_BYTES / FRAGMENT_BYTES as u64,
        "the reader gave no credit"
    );
    let delivered = ring.delivered.len();
    ring.append(0, Source::Input, &runs(1, b"input")[0]);
    ring.mirror();
    ring.ask(1, RequestBody::Fetch(Source::Input, 0..1), Bytes::new());
    assert_eq!(ring.delivered.split_off(delivered), [0], "input needs no credit");
    ring.ask(1, RequestBody::Credit(QUOTA_BYTES), Bytes::new());
    assert_eq!(ring.delivered, Vec::from_iter(0..count));

    let asked = (0..8).flat_map(|_| ring.ask(1, RequestBody::Notes, Bytes::new()));
    assert_eq!(asked.filter(|reply| *reply == ReplyBody::ImagesWanted(2)).count(), 2);

    ring.log(1, image(1, count, None));
    assert_eq!(ring.log(1, image(2, count, None))[0], stable(count));
    ring.mirror();
    assert!(ring.shelves.iter().all(|shelf| shelf.0.get() == 0));
}

#[test]
fn a_primary_acknowledges_alone_only_after_an_epoch_has_dropped_its_mirror() {
    let mut ring = Ring::new();
    assert_eq!(ring.append(1, SENDER, &runs(1, b"a")[0]), []);
    ring.primary.handle_order(Order::Plan(plan(2, 1, &[(1, 1)])));
    assert_eq!(ring.replies(), [stable(1)]);
}

#[test]
fn a_promoted_mirror_refuses_the_old_primary_and_takes_what_came_ahead_of_its_epoch() {
    let (mut ring, sent) = (Ring::new(), runs(2, b"a"));
    ring.append(1, SENDER, &sent[0]);
    ring.mirror();
    ring.append(1, SENDER, &sent[1]);
    let late_copy = ring.in_flight.remove(0);
    std::mem::swap(&mut ring.primary, &mut ring.mirror);
    ring.term = Epoch(2);
    assert_eq!(ring.append(1, SENDER, &sent[0]), []);
    ring.primary.handle_order(Order::Plan(plan(2, 2, &[(2, 1)])));
    assert_eq!(ring.replies(), [stable(1)]);
    ring.primary.handle_frame(LinkId(2), late_copy);
    assert_eq!((ring.attach(1, 0), ring.delivered), (1, vec![0]));
}

#[test]
fn a_new_mirror_is_waited_for_at_once_and_reported_filled_only_when_it_has_the_older_runs() {
    let count = 2 * WINDOW_BYTES / FRAGMENT_BYTES as u64;
    let (mut ring, sent) = (Ring::new(), runs(count as usize, &[1; FRAGMENT_BYTES - 1024]));
    ring.primary.handle_order(Order::Plan(plan(2, 1, &[(1, 1)])));
    sent[..sent.len() - 1].iter().for_each(|run| drop(ring.append(1, SENDER, run)));
    for memory in [&mut ring.primary, &mut ring.mirror] {
        memory.handle_order(Order::Plan(plan(3, 1, &[(1, 1), (2, 3)])));
    }
    assert_eq!(ring.append(1, SENDER, &sent[sent.len() - 1]), []);
    assert_eq!((ring.mirror(), ring.reports.len()), (vec![stable(count)], 0));
    ring.mirror();
    assert_eq!(
        ring.reports,
        [Report::Filled { channel: CHANNEL, mirror: server(2), pairing: Epoch(3) }]
    );

    std::mem::swap(&mut ring.primary, &mut ring.mirror);
    ring.primary.handle_order(Order::Plan(plan(4, 4, &[(2, 3)])));
    ring.term = Epoch(4);
    assert_eq!(ring.attach(1, 0), count);
}

#[test]
fn unread_output_holds_its_writers_only_while_the_readers_link_is_up() {
    let (mut ring, source) = (Ring::new(), Source::Output(Rank(1), IncarnationNumber(1)));
    let mut plan = Plan { log_quota_bytes: 1 << 30, ..plan(2, 1, &[(1, 1)]) };
    plan.channels[1] = plan.channels[0].clone();
    ring.primary.handle_order(Order::Plan(plan));
    let mut ask = |link, body, payload| {
        let channel = ChannelId { owner: Owner::Terminal, ..CHANNEL };
        let request =
            Request { channel, term: Epoch::FIRST, incarnation: IncarnationNumber(0), body };
        ring.primary.handle_frame(LinkId(link), Frame::carrying(request, payload));
    };
    ask(1, RequestBody::Subscribe(Vec::new()), Bytes::new());
    let next = 4 * WINDOW_BYTES / FRAGMENT_BYTES as u64;
    for run in runs(next as usize, &[1; FRAGMENT_BYTES]) {
        ask(2, RequestBody::Log(Entry::Append { source, delivered: None }), run.bytes);
    }
    assert_eq!(ring.replies().last(), Some(&ReplyBody::Stable { source, next, full: true }));
    ring.primary.handle_link_down(LinkId(3));
    assert_eq!(ring.replies(), []);
    ring.primary.handle_link_down(LinkId(1));
    assert_eq!(ring.replies(), [ReplyBody::Stable { source, next, full: false }]);
}
