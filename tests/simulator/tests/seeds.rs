//! The quick, fixed set of seeds. `cmde-simulator --seed N --trace` replays one.

use cmde_simulator::{Clause, Marks, Options, Recovery, run};

const SEEDS: u64 = 2_000;
/// Few of those leave every rank alone.
const LONE_SEEDS: u64 = 700;

/// Direct paths and spawns give a seed another story.
const RELAYED: Options = Options {
    ranks: None,
    without: None,
    recovery: None,
    has_paths: Some(false),
    has_fixed_ranks: true,
    trace: false,
};

#[test]
fn every_seed_passes_and_together_they_reach_the_rare_branches() {
    let mut marks = Marks::new();
    let alone = Options { recovery: Some(Recovery::Rank), ..Options::default() };
    let seeds = (0..SEEDS).map(|seed| (seed, Options::default()));
    for (seed, options) in seeds.chain((0..LONE_SEEDS).map(|seed| (seed, alone))) {
        marks.extend(run(seed, options).unwrap_or_else(|failure| panic!("{failure}")).marks);
    }
    for mark in [
        "a new attempt from a savepoint, after a lost channel",
        "a new attempt from a savepoint, after other messages",
        "a new attempt from a savepoint, after other output",
        "a new attempt from a savepoint, after a death with no replay",
        "a new attempt from a savepoint, after a conflict over files",
        "a rank waited for a replay to get past a file",
        "an old incarnation was fenced at a file call",
        "output was right after a rollback: File",
        "output was right after a rollback: Pipe { is_unbuffered: false }",
        "it was contradicted: Pipe { is_unbuffered: true }",
        "a terminal was shown what differs",
        "a shared file could not be cut back",
        "the file of -o could not be cut back",
        "an unanswered page was looked for",
        "an image was unusable",
        "a rank was killed at its launch",
        "messages in flight came back from a savepoint",
        "an image was copied again",
        "a rank was paused on an executor that reached nobody",
        "a channel memory was avoided",
        "a rank moved to get at its image",
        "a log spilled",
        "a channel was over its quota",
        "a deadlock was reported",
        "a divergence was ignored",
        "a divergence failed the job",
        "fault: a crash at the trigger Filling",
        "fault: a crash at the trigger Finishing",
        "fault: the whole cluster is lost",
        "RankHandedOver",
        "Suspended",
        "GroupJoined",
        "GroupWentBack",
        "Spawned",
        "a new attempt from a savepoint, after the loss of a shared window",
        "a message went unlogged",
        "a send waited for room in a queue",
        "a rank was crowded",
        "a group went back to a cut",
        "a group went back to its members' own images",
        "a group was restored over several executors",
        "a member's last determinants were void",
        "a cut was unusable",
        "a new attempt from a savepoint, after a loss in a job that is one group",
        "a message was logged beside its direct path",
        "a channel skipped what a path had brought",
        "fault: a path breaks",
        "fault: a path stalls",
        "fault: a path swallows all",
        "a path brought bytes of a rank that had been replaced",
        "a call for a path was refused",
        "an executor could not be called",
        "two jobs ran at once",
        "a task was recovered",
        "a step was recovered",
        "a script was recovered",
        "a script went back, and its step went on",
    ] {
        assert!(marks.contains_key(mark), "no seed has reached: {mark}");
    }
}

/// Running jobs lose room and stand in each other's way, a step is asked for as an executor is lost, and a new
/// dispatcher pauses briefly before an executor has joined it.
#[test]
fn the_seeds_that_have_found_faults_pass() {
    for seed in [2513, 4063, 4955, 5885, 81581] {
        run(seed, Options { recovery: Some(Recovery::Rank), ..RELAYED })
            .unwrap_or_else(|failure| panic!("{failure}"));
    }
}

#[test]
fn a_job_that_lacks_a_slot_while_its_only_channel_memory_leaves_goes_back_and_ends() {
    let trace = run(23634, Options::default()).unwrap_or_else(|failure| panic!("{failure}"));
    assert!(trace.marks.contains_key("a job that lacked a slot lost its only channel memory"));
}

#[test]
fn a_stall_that_the_grant_of_an_exited_rank_has_ended_is_no_divergence() {
    run(9579, RELAYED).unwrap_or_else(|failure| panic!("{failure}"));
}

#[test]
fn a_job_ends_at_once_whose_rank_was_given_up_with_output_unsent() {
    let options = Options { recovery: Some(Recovery::Auto), has_paths: Some(true), ..RELAYED };
    let trace = run(2381, options).unwrap_or_else(|failure| panic!("{failure}"));
    assert!(trace.marks.contains_key("a divergence failed the job"));
}

#[test]
fn a_job_ends_whose_replay_leaves_out_a_parked_message_that_only_a_path_had_brought() {
    let options = Options { recovery: Some(Recovery::Auto), has_paths: Some(true), ..RELAYED };
    run(9018, options).unwrap_or_else(|failure| panic!("{failure}"));
}

#[test]
fn a_member_that_is_given_up_during_a_round_logs_no_more() {
    run(73262, Options { has_fixed_ranks: true, ..Options::default() })
        .unwrap_or_else(|failure| panic!("{failure}"));
}

#[test]
fn a_job_that_spawns_while_its_only_channel_memory_leaves_is_saved() {
    let trace = run(2714, Options::default()).unwrap_or_else(|failure| panic!("{failure}"));
    assert!(
        ["Spawned", "fault: channel-memory drain"]
            .iter()
            .all(|mark| trace.marks.contains_key(*mark))
    );
}

#[test]
fn a_seed_replays_itself() {
    let hashes = || Vec::from_iter((0..50).map(|seed| run(seed, Options::default()).unwrap().hash));
    let first = hashes();
    assert_eq!(first, hashes());
    assert_eq!(std::collections::BTreeSet::from_iter(first).len(), 50, "each seed has its own");
}

#[test]
fn a_job_of_many_ranks_passes() {
    run(2, Options { ranks: Some(100), ..Options::default() }).unwrap();
}

/// `from` spares most of a long search.
macro_rules! needed {
    ($recovery:ident, $has_paths:literal: $($test:ident: $clause:ident $(from $first:literal)?,)*) => {$(
        #[test]
        fn $test() {
            let with = Options { recovery: Some(Recovery::$recovery), has_paths: Some($has_paths), ..RELAYED };
            let without = Options { without: Some(Clause::$clause), ..with };
            let first = 0 $(+ $first)?;
            let failure = (first..first + 10 * SEEDS).find_map(|seed| run(seed, without).err()).expect("no checker has noticed");
            println!("{failure}");
            run(failure.seed, with).expect("with the clause, that seed passes");
        }
    )*};
}

needed! { Rank, false:
    releasing_a_message_ahead_of_its_causes_is_caught: ReleaseAfterCauses,
    recording_an_image_ahead_of_what_came_before_is_caught: ImageAfterStable,
    falling_back_without_removing_the_newer_image_is_caught: DropBeforeFallback,
    reading_before_the_fence_is_stable_is_caught: ReadAfterStableFence,
    sending_a_dead_ranks_unreleased_messages_is_caught: DiscardOnDeath,
    completing_without_comparing_the_ends_is_caught: AgreeAtEnd,
    taking_a_replayed_line_by_its_number_is_caught: CheckOutput,
    replaying_a_look_at_a_file_that_another_has_changed_is_caught: RefuseOutdated,
    replaying_a_change_that_another_has_seen_is_caught: RefuseWitnessed,
    using_a_file_ahead_of_its_replay_is_caught: WaitForReplay,
}

needed! { Auto, false:
    releasing_ahead_of_other_members_determinants_is_caught: ReleaseAfterGroup,
    going_unlogged_before_the_join_is_stored_is_caught: StoreJoin,
    going_unlogged_where_it_was_logged_before_is_caught: CheckBelowJoin,
    a_members_image_outside_a_cut_is_caught: ImageInCut,
    committing_a_part_of_a_cut_is_caught: CommitWholeCut,
    falling_back_to_different_cuts_is_caught: FallBackTogether,
    trimming_for_a_cut_that_has_not_committed_is_caught: TrimAfterCommit,
    taking_a_members_exit_for_final_is_caught: ExitWithCut,
    leaving_the_other_members_unfenced_is_caught: FenceGroup,
}

needed! { Executor, false:
    replaying_determinants_whose_causes_were_lost_is_caught: CloseDeterminants from 1_900,
}

needed! { Auto, true:
    writing_to_a_path_ahead_of_the_causes_is_caught: ReleaseBeforePath,
    trusting_a_path_to_deliver_is_caught: FetchWhatPathsLose,
    going_unlogged_below_what_a_path_has_brought_is_caught: ReachOfPaths from 16_790,
}

needed! { Job, true:
    acknowledging_a_parked_payload_is_caught: LogWhatIsParked,
}
