//! The `ring` scene, which prints its steps and counts those that it really takes.

use super::{Job, Scratch, wait_until};

pub const SCENES: &str = "tests/programs/scenes.c";
/// A directory that the journal does not follow.
pub const TALLIES: &str = "__pycache__";

pub fn steps_taken(scratch: &Scratch, rank: usize) -> usize {
    tally(scratch, &format!("steps-{rank}"))
}

/// How often rank 0 has begun from its start.
pub fn starts(scratch: &Scratch) -> usize {
    tally(scratch, "starts-0")
}

fn tally(scratch: &Scratch, name: &str) -> usize {
    std::fs::read(scratch.path(TALLIES).join(name)).map_or(0, |tally| tally.len())
}

/// Whether each step was printed once and in order.
pub fn is_ring_output(output: &str) -> bool {
    !output.is_empty()
        && output.lines().enumerate().all(|(step, line)| line == format!("step {step}"))
}

/// Ends a ring that must never have started over, and returns its number of steps.
#[track_caller]
pub fn end_ring(job: &Job) -> usize {
    job.cluster.scratch.go();
    let output = job.output();
    assert!(is_ring_output(&output), "{output}");
    output.lines().count()
}

#[track_caller]
pub fn end_ring_in_attempt(job: &Job, attempt: u32) {
    job.cluster.scratch.go();
    let (ended, status, logs) = (job.wait(), job.status(), job.logs());
    assert_eq!((ended.status, status.attempt), (Some(0), attempt), "{status:#?}\n{}", logs.stderr);
    assert!(is_ring_output(&logs.stdout), "{}", logs.stdout);
}

pub fn await_more_steps(scratch: &Scratch, rank: usize) {
    let before = steps_taken(scratch, rank);
    wait_until("the ring goes on", || steps_taken(scratch, rank) > before + 20);
}

/// Makes ready for another job in the same directory.
pub fn start_afresh(scratch: &Scratch) {
    std::fs::remove_file(scratch.path("go")).unwrap();
    std::fs::remove_dir_all(scratch.path(TALLIES)).unwrap();
}
