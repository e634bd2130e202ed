//! Rank 0's engine, fed by hand with what ranks 1 and 2 send.

use std::cell::RefCell;
use std::rc::Rc;

use cmde_protocol::determinant::{Answer, MessageId, Outcome};
use cmde_protocol::fragment::{self, Fragment};
use cmde_protocol::limits::FRAGMENT_BYTES;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

const ANY: Pattern = Pattern { context: 0, source: None, tag: None };
type Engine = super::Engine<Shared>;

const ROOMY: u64 = 1 << 30;

type Sent = (Header, Vec<u8>);

#[derive(Clone, Default)]
struct Shared(Rc<RefCell<Vec<u8>>>);

impl Sink for Shared {
    fn capacity(&self) -> usize {
        usize::MAX
    }

    fn write(&mut self, offset: usize, bytes: &[u8]) {
        let mut all = self.0.borrow_mut();
        let len = all.len().max(offset + bytes.len());
        all.resize(len, 0);
        all[offset..offset + bytes.len()].copy_from_slice(bytes);
    }
}

fn engine(budget_bytes: u64) -> Engine {
    Engine::new(Rank(0), 3, budget_bytes)
}

fn replaying(log: Vec<Determinant>) -> Engine {
    let mut engine = engine(ROOMY);
    engine.reincarnate(log);
    engine
}

/// The fragments of these messages, from `source`.
fn stream(source: u32, messages: &[&[u8]]) -> Vec<Sent> {
    let (mut mark, mut fragments) = (Mark::default(), Vec::new());
    for message in messages {
        let envelope =
            Envelope { source, message_bytes: message.len() as u64, ..Envelope::default() };
        for (index, payload) in (0..).zip(message.chunks(FRAGMENT_BYTES)) {
            fragments.push((mark.extend(envelope, index, payload), payload.to_vec()));
        }
    }
    fragments
}

fn feed<'a>(engine: &mut Engine, fragments: impl IntoIterator<Item = &'a Sent>) {
    fragments
        .into_iter()
        .for_each(|(header, payload)| engine.accept(Fragment { header: *header, payload }));
}

fn post(engine: &mut Engine, source: Option<u32>) -> (RequestId, Shared) {
    let sink = Shared::default();
    (engine.post(Pattern { source: source.map(Rank), ..ANY }, sink.clone(), true), sink)
}

fn effects(engine: &mut Engine) -> Vec<Effect> {
    std::iter::from_fn(|| engine.next_effect()).collect()
}

fn log(engine: &mut Engine) -> Vec<Determinant> {
    effects(engine)
        .into_iter()
        .filter_map(|effect| {
            if let Effect::Observe(determinant) = effect { Some(determinant) } else { None }
        })
        .collect()
}

fn needs_of_a_send(engine: &mut Engine) -> u64 {
    engine.number(Envelope { destination: 1, ..Envelope::default() }, 0, b"").1
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 64, ..ProptestConfig::default() })]

    /// Fragments come shuffled and doubled, and the budget may be too small to keep any.
    #[test]
    fn messages_are_consumed_once_and_in_order(
        sizes in proptest::collection::vec(prop_oneof![1..9usize, FRAGMENT_BYTES..3 * FRAGMENT_BYTES], 1..6),
        order in proptest::collection::vec(any::<proptest::sample::Index>(), 0..40),
        budget_bytes in prop_oneof![Just(0), Just(100_000), Just(ROOMY)],
        posted_early in 0..6usize,
    ) {
        let messages: Vec<Vec<u8>> = (1..).zip(&sizes).map(|(step, &size)| (0..size).map(|at| (at * step % 251) as u8).collect()).collect();
        let fragments = stream(1, &messages.iter().map(|message| &message[..]).collect::<Vec<_>>());
        let mut engine = engine(budget_bytes);
        let mut receives: Vec<_> = (0..posted_early.min(sizes.len())).map(|_| post(&mut engine, Some(1))).collect();
        feed(&mut engine, order.iter().map(|index| index.get(&fragments)).chain(fragments.iter().rev()));
        prop_assert!(engine.unexpected_bytes <= budget_bytes && engine.ahead_bytes <= budget_bytes);
        receives.extend((receives.len()..sizes.len()).map(|_| post(&mut engine, Some(1))));
        while let Some(effect) = engine.next_effect() {
            match effect {
                Effect::Fetch(_, wanted) => feed(&mut engine, &fragments[wanted.start as usize..wanted.end as usize]),
                Effect::Observe(_) | Effect::Diverged(_) => prop_assert!(false, "{effect:?}"),
                _ => {}
            }
        }
        for ((request, sink), message) in receives.iter().zip(&messages) {
            prop_assert!(engine.completion(*request).is_some() && *sink.0.borrow() == *message);
        }
    }
}

#[test]
fn a_program_with_named_receives_never_waits() {
    let mut engine = engine(ROOMY);
    post(&mut engine, Some(1));
    feed(&mut engine, &stream(1, &[b"a"]));
    engine.determinant_log.read_clock(0, 5);
    assert_eq!(needs_of_a_send(&mut engine), 0);
}

#[test]
fn a_send_waits_for_a_wildcards_match_and_for_the_clock_readings_after_it() {
    let mut engine = engine(ROOMY);
    post(&mut engine, None);
    feed(&mut engine, &stream(2, &[b"a"]));
    assert_eq!(needs_of_a_send(&mut engine), 1);
    engine.determinant_log.read_clock(0, 5);
    assert_eq!(needs_of_a_send(&mut engine), 2);
}

#[test]
fn a_replayed_wildcard_takes_what_it_took_before() {
    let (one, two) = (stream(1, &[b"one"]), stream(2, &[b"two"]));
    let mut first = engine(ROOMY);
    post(&mut first, None);
    feed(&mut first, two.iter().chain(&one));
    let logged = log(&mut first);

    // Once posted in the replay, and once already posted in the image.
    for is_in_image in [false, true] {
        let mut again = engine(ROOMY);
        let early = is_in_image.then(|| post(&mut again, None));
        again.reincarnate(logged.clone());
        let (_, sink) = early.unwrap_or_else(|| post(&mut again, None));
        feed(&mut again, one.iter().chain(&two));
        assert_eq!((&sink.0.borrow()[..], effects(&mut again)), (&b"two"[..], vec![]));
    }
}

#[test]
fn failed_polls_are_one_entry_which_a_send_closes_and_a_replay_repeats() {
    let probe = |engine: &mut Engine| engine.poll(Question::Probe(ANY), false);
    let mut first = engine(ROOMY);
    assert!((0..1000).all(|_| probe(&mut first) == Polled::No));
    assert_eq!(needs_of_a_send(&mut first), 1);
    let logged = log(&mut first);
    assert_eq!(logged, [Determinant::PollsUntil(1000)]);

    let mut again = replaying(logged);
    feed(&mut again, &stream(1, &[b"early"]));
    assert!((0..1000).all(|_| probe(&mut again) == Polled::No));
    assert_eq!(
        probe(&mut again),
        Polled::Yes(Answer::Found(MessageId { source: Rank(1), seq: 0 }))
    );
}

#[test]
fn a_replayed_test_waits_for_what_it_had_found_complete() {
    let mut again = replaying(vec![Determinant::Poll { number: 0, answer: Answer::Chosen(1) }]);
    let requests = [1, 2].map(|source| Some(post(&mut again, Some(source)).0));
    feed(&mut again, &stream(1, &[b"a"]));
    assert_eq!(again.poll(Question::Any(&requests), false), Polled::Wait);
    feed(&mut again, &stream(2, &[b"b"]));
    assert_eq!(again.poll(Question::Any(&requests), false), Polled::Yes(Answer::Chosen(1)));
}

#[test]
fn a_receive_that_was_cancelled_takes_nothing_in_the_replay() {
    let mut first = engine(ROOMY);
    let (request, _) = post(&mut first, Some(1));
    first.cancel(request);

    let mut again = replaying(log(&mut first));
    feed(&mut again, &stream(1, &[b"for the next"]));
    let (request, _) = post(&mut again, Some(1));
    again.cancel(request);
    assert_eq!(again.completion(request), Some(Completion::Cancelled));
    assert_eq!(*post(&mut again, Some(1)).1.0.borrow(), b"for the next");
}

#[test]
fn another_history_or_another_poll_is_divergence() {
    let mut changed = engine(ROOMY);
    feed(&mut changed, [&stream(1, &[b"a"])[0], &stream(1, &[b"A", b"b"])[1]]);
    assert!(matches!(effects(&mut changed)[..], [Effect::Diverged(_)]));

    let mut other = replaying(vec![Determinant::Poll { number: 0, answer: Answer::AllComplete }]);
    assert_eq!(other.poll(Question::Probe(ANY), false), Polled::Wait);
    assert!(matches!(effects(&mut other)[..], [Effect::Diverged(_)]));
}

fn note(kind: u32) -> Sent {
    (
        Header {
            envelope: Envelope { source: 1, kind, ..Envelope::default() },
            ..Header::default()
        },
        Vec::new(),
    )
}

#[test]
fn a_grant_waits_for_the_match_that_it_tells_of() {
    let mut engine = engine(ROOMY);
    feed(&mut engine, [&note(fragment::ASK), &stream(1, &[b"a"])[0]]);
    assert_eq!(effects(&mut engine), []);
    post(&mut engine, None);
    let after = effects(&mut engine);
    assert!(
        matches!(&after[..], [Effect::Observe(_), Effect::Note { header, needs: 1 }] if header.envelope.kind == fragment::GRANT),
        "{after:?}"
    );
}

#[test]
fn a_replayed_synchronous_send_needs_no_receiver() {
    let mut first = engine(ROOMY);
    let request = first.open_send(Rank(1), true, false);
    first.review_waiting_sends(|_| false);
    assert_eq!(first.completion(request), None);
    feed(&mut first, [&note(fragment::GRANT)]);
    let logged = log(&mut first);
    assert_eq!(logged, [Determinant::Request { number: 1, outcome: Outcome::Acknowledged }]);

    let mut again = replaying(logged);
    let request = again.open_send(Rank(1), true, false);
    assert_eq!(again.completion(request), Some(Completion::Sent));
}

#[test]
fn a_send_to_a_full_channel_waits_for_its_receive_or_for_room() {
    let mut engine = engine(ROOMY);
    let requests =
        [(); 2].map(|()| (engine.open_send(Rank(1), false, true), needs_of_a_send(&mut engine)).0);
    let complete = |engine: &Engine| requests.map(|request| engine.completion(request).is_some());
    assert_eq!(complete(&engine), [false, false]);
    feed(&mut engine, [&note(fragment::GRANT)]);
    assert_eq!(complete(&engine), [true, false]);
    engine.review_waiting_sends(|_| false);
    assert_eq!(complete(&engine), [true, true]);
}

#[test]
fn each_clock_replays_its_own_readings() {
    let mut again = replaying(vec![
        Determinant::Clock { clock: 1, nanoseconds: 10 },
        Determinant::Random(vec![7]),
    ]);
    let readings = [(0, 50), (1, 60), (1, 70)]
        .map(|(clock, live)| again.determinant_log.read_clock(clock, live));
    assert_eq!(readings, [50, 10, 70]);
    let mut random = [1];
    again.determinant_log.draw_random(&mut random);
    assert_eq!(random, [7]);
}

#[test]
fn a_synchronous_message_is_granted_at_its_match_which_no_replay_can_cancel() {
    let envelope = Envelope { source: 1, kind: fragment::SYNCHRONOUS, ..Envelope::default() };
    let message = (Mark::default().extend(envelope, 0, b""), Vec::new());
    let mut first = engine(ROOMY);
    post(&mut first, Some(1));
    feed(&mut first, [&message]);
    let [Effect::Observe(logged), Effect::Note { needs: 1, .. }] = &effects(&mut first)[..] else {
        panic!("the grant did not wait for an determinant")
    };

    let mut again = replaying(vec![logged.clone()]);
    let (request, _) = post(&mut again, Some(1));
    again.cancel(request);
    feed(&mut again, [&message]);
    assert_eq!(again.completion(request), Some(Completion::Received { envelope, bytes: 0 }));
}

#[test]
fn a_replay_serves_in_the_same_call_and_order_and_in_no_other() {
    let (one, two) = (stream(1, &[b"one"]), stream(2, &[b"two"]));
    let call = |engine: &mut Engine| -> Vec<u32> {
        engine.serve(Some(ANY));
        let served = std::iter::from_fn(|| {
            let Turn::Serve(message) = engine.take_turn(None) else { return None };
            engine.set_aside(message);
            Some(engine.envelope(message).source)
        });
        served.collect()
    };
    let mut first = engine(ROOMY);
    assert_eq!(call(&mut first), []);
    assert_eq!(needs_of_a_send(&mut first), 1, "that nothing was served must be stable too");
    feed(&mut first, two.iter().chain(&one));
    assert_eq!(call(&mut first), [2, 1]);

    let mut again = replaying(log(&mut first));
    feed(&mut again, one.iter().chain(&two));
    assert_eq!([call(&mut again), call(&mut again)], [vec![], vec![2, 1]]);
}

#[test]
fn a_replayed_task_resumes_in_its_turn_though_another_is_ready_sooner() {
    let start = |engine: &mut Engine| {
        [1, 2].map(|source| {
            let own = engine.own_request();
            let (task, (receive, _)) = (engine.task_of(own), post(engine, Some(source)));
            engine.suspend(task, vec![receive]);
            task
        })
    };
    let mut first = engine(ROOMY);
    let tasks = start(&mut first);
    feed(&mut first, &stream(2, &[b"b"]));
    assert_eq!(first.take_turn(None), Turn::Resume(tasks[1]));

    let mut again = replaying(log(&mut first));
    start(&mut again);
    feed(&mut again, &stream(1, &[b"a"]));
    assert_eq!(again.take_turn(None), Turn::Wait);
    feed(&mut again, &stream(2, &[b"b"]));
    let turns = [(); 3].map(|()| again.take_turn(None));
    assert_eq!(turns, [Turn::Resume(tasks[1]), Turn::Resume(tasks[0]), Turn::Over]);
}

#[test]
fn a_file_outcome_is_replayed_whole_or_not_at_all_and_a_write_waits_for_reads_alone() {
    let mut first = engine(ROOMY);
    first.determinant_log.log_file(1, &[7; 100_000], true);
    first.determinant_log.log_file(2, &[], false);
    assert_eq!((first.determinant_log.needed_by_write(), needs_of_a_send(&mut first)), (2, 3));
    let logged = log(&mut first);

    assert_eq!(replaying(logged[..1].to_vec()).determinant_log.recall_file(1), None);
    let mut again = replaying([&logged[..1], &logged[..]].concat());
    assert_eq!(again.determinant_log.recall_file(1), Some(vec![7; 100_000]));
    assert_eq!(again.determinant_log.recall_file(3), None);
    assert!(matches!(effects(&mut again)[..], [Effect::Diverged(_)]));
}

#[test]
fn small_parked_messages_come_back_together_as_far_as_the_budget_allows() {
    let (mut engine, sent) = (engine(2 * 193), stream(1, &[b"a", b"b", b"c", b"d", b"e", b"f"]));
    feed(&mut engine, &sent);
    effects(&mut engine);
    let sinks = [(); 4].map(|()| post(&mut engine, Some(1)).1);
    assert_eq!(effects(&mut engine), [Effect::Fetch(Rank(1), 2..5)]);
    feed(&mut engine, &sent[2..5]);
    let fifth = post(&mut engine, Some(1)).1;
    assert_eq!(
        Vec::from_iter(sinks.iter().chain([&fifth]).flat_map(|sink| sink.0.take())),
        b"abcde"
    );
    assert_eq!(effects(&mut engine), [2, 3, 4].map(|seq| Effect::Unparked(Rank(1), seq..seq + 1)));
}
