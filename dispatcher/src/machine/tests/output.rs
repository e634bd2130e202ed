//! What a replay prints, and what follows if that is not what is stored.

use cmde_protocol::job::OnDivergence;

use super::*;
use crate::records::FRUITLESS_TRIES;

/// Rank 0 has printed this, and has been killed.
fn replaying(printed: &'static str, policy: OnDivergence) -> Bench {
    let mut bench = Bench::running();
    bench.dispatcher.job(JobId::new(1)).spec.on_divergence = policy;
    bench.print(incarnation(1, 0, 1), printed);
    bench.kill(incarnation(1, 0, 1), 0);
    bench
}

#[test]
fn a_replay_that_prints_the_same_in_other_fragments_goes_on_alone() {
    let mut bench = replaying("one\nhalf a li", OnDivergence::Restart);
    for text in ["on", "e\nha", "lf a line\nend\n"] {
        bench.print(incarnation(1, 0, 2), text);
    }
    (0..2).for_each(|rank| bench.exit(incarnation(1, rank, 2 - rank), 0));
    assert_eq!((bench.job(1).exit_code(), bench.job(1).attempt), (Some(0), 1));
    assert_eq!(bench.output(), "one\nhalf a line\nend\n");
}

#[test]
fn a_replay_that_prints_other_longer_shorter_or_fewer_lines_takes_all_ranks_back() {
    for again in ["seed 2\nab", "seed 10\nab", "seed 1\na\n", "seed 1\n", "seed 1\nxb"] {
        let mut bench = replaying("seed 1\nab", OnDivergence::Fail);
        bench.print(incarnation(1, 0, 2), again);
        bench.exit(incarnation(1, 0, 2), 0);
        assert_eq!((bench.job(1).attempt, bench.output()), (2, String::new()), "{again:?}");
    }
}

#[test]
fn a_line_is_known_by_its_number_if_divergence_is_ignored() {
    let mut bench = replaying("took 12 s\nlong prompt", OnDivergence::Ignore);
    bench.print(incarnation(1, 0, 2), "took 9 s\nshort\nend\n");
    assert_eq!(bench.output(), "took 12 s\nlong prompt\nend\n");
}

#[test]
fn late_text_of_a_replaced_incarnation_counts_only_if_it_follows_from_what_is_stored() {
    let mut bench = replaying("a\n", OnDivergence::Restart);
    bench.print(incarnation(1, 0, 1), "b\n");
    bench.print(incarnation(1, 0, 2), "a\nb\nc\n");
    bench.print(incarnation(1, 0, 1), "x\ny\n");
    assert_eq!((bench.job(1).attempt, bench.output()), (1, "a\nb\nc\n".into()));
}

#[test]
fn after_a_divergence_each_death_begins_an_attempt_and_only_fruitless_ones_count() {
    for (growth, gives_up) in [(1, true), (3, false)] {
        let (mut bench, mut run_ms) = (Bench::running(), 1);
        bench.report(LinkId(2), Report::Diverged(AttemptId(1), "by chance".into()));
        for attempt in 2..=u64::from(FRUITLESS_TRIES) + 1 {
            run_ms *= growth;
            bench.dispatcher.handle_time(bench.dispatcher.now_ms() + run_ms);
            for link in [MEMORY, LinkId(2)] {
                bench.report(link, Report::Heartbeat(Vec::new()));
            }
            bench.kill(incarnation(attempt, 1, 1), 0);
        }
        assert!(bench.started().iter().all(|(incarnation, _)| incarnation.number.0 == 1));
        let reason = &bench.job(1).reason;
        assert_eq!(reason.is_some(), gives_up, "{reason:?}");
    }
}
