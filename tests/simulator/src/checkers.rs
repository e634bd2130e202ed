//! What must be true of every run. The checkers see only what the programs did, what the dispatcher
//! stored, what the user was shown, and which faults were injected.

use std::collections::BTreeMap;

use cmde_channel_memory::ChannelMemory;
use cmde_dispatcher::records::{Failure, JobRecord, Member, Phase};
use cmde_executor::rank::RankMachine;
use cmde_protocol::control::Start;
use cmde_protocol::job::{JobSpec, OnDivergence, Recovery};
use cmde_protocol::limits::MIB;
use cmde_protocol::setback::Setback;
use cmde_protocol::status::EventKind;
use cmde_protocol::{AttemptId, Incarnation, JobId, Rank, Role};

use crate::Trace;
use crate::client::MAIN_JOB;
use crate::process::Transcript;
use crate::program::{Kind, OPTIONAL_TAG};
use crate::world::{Machine, Node, NodeId, World};

/// What is unstable, what is kept for direct paths, what is on its way in, and one outbox beyond each limit.
const RANK_BUFFER_BYTES: usize = 34 * MIB;

#[derive(Default)]
pub struct Ledger {
    pub violation: Option<String>,
    /// Of each incarnation that reached its program's end.
    pub transcripts: BTreeMap<Incarnation, Transcript>,
    pub exit_code: Option<i32>,
    /// The last one has left, though another may have joined before its loss is noticed.
    pub has_lacked_channel_memories: bool,
    jobs: BTreeMap<JobId, JobLedger>,
}

#[derive(Default)]
struct JobLedger {
    events_read: u64,
    has_gone_back: bool,
    /// The newest in which a rank has been launched.
    attempt: AttemptId,
    /// The incarnation whose exit the dispatcher took for each rank's.
    finishers: BTreeMap<Rank, Incarnation>,
}

pub struct Outcome {
    pub transcripts: Option<Vec<Transcript>>,
    pub trace: Trace,
}

impl Ledger {
    fn fail(&mut self, violation: String) {
        self.violation.get_or_insert(violation);
    }

    pub fn note_launch(&mut self, start: &Start) {
        let attempt = &mut self.jobs.entry(start.job).or_default().attempt;
        *attempt = start.incarnation.attempt.max(*attempt);
    }
}

pub fn jobs_with_unplaced_ranks(world: &World) -> Vec<JobId> {
    let running = world.database.jobs.values().filter(|job| job.current().is_some());
    let waiting = running
        .filter(|job| job.ranks.iter().any(|rank| !rank.finished && rank.executor.is_none()));
    waiting.map(|job| job.id).collect()
}

pub fn lacks_channel_memories(world: &World) -> bool {
    let mut servers = world.nodes.iter().filter(|node| node.role == Role::ChannelMemory);
    servers.all(|node| node.is_draining || !node.is_alive)
}

/// All ranks go back only for a cause that the faults can account for.
pub fn setback_is_excused(world: &mut World, job: JobId, cause: &Setback, was_unplaced: bool) {
    let (scenario, record) = (&world.scenario, &world.database.jobs[&job]);
    let program = &scenario.programs[&record.name];
    let is_flaky = program.kind == Kind::Flaky;
    // Faults take care to spare the channels of the main job alone.
    let is_hit = |node: &Node| !node.is_alive || node.is_draining || node.disturbed_until_ms > 0;
    let servers = || world.nodes.iter().filter(|node| node.role == Role::ChannelMemory);
    // A job with a rank that waits for a slot cannot be saved before its only channel memory leaves.
    let is_stranded =
        was_unplaced && (world.ledger.has_lacked_channel_memories || lacks_channel_memories(world));
    let may_lose_channels =
        scenario.may_lose_channels || is_stranded || job != MAIN_JOB && servers().any(is_hit);
    let has_a_step =
        world.database.jobs.values().any(|other| other.step().is_some() && !other.has_ended());
    let leaves_a_step = record.is_script() && has_a_step;
    let (name, is_excused) = match cause {
        Setback::ChannelLost(_) => ("a lost channel", may_lose_channels),
        Setback::NoUsableImage(_) | Setback::UnusableSavepoint(..) => {
            ("a lost image", scenario.may_lose_images)
        }
        Setback::FileConflict(_) => ("a conflict over files", program.shares_files),
        Setback::Diverged(_) => ("other messages", is_flaky),
        Setback::OtherOutput { .. } => ("other output", is_flaky),
        Setback::NoReplay => ("a death with no replay", is_flaky),
        Setback::OneGroup => (
            "a loss in a job that is one group",
            is_flaky || scenario.spec.recovery == Recovery::Job,
        ),
        Setback::SharedWindow => ("the loss of a shared window", program.shares_memory),
        Setback::Parted => ("sharers were parted", program.shares_memory),
        Setback::SlotsPassedOn => (
            "the loss of a group with an exited member",
            (scenario.spec.ranks as usize) < program.ops.len(),
        ),
        Setback::AnswerLost
        | Setback::RacingThreads
        | Setback::NoWholeCopy(..)
        | Setback::UnreadableDeterminants(..)
        | Setback::UnreadableOutput(..)
        | Setback::LogDropped(_)
        | Setback::ClusterStopped
        | Setback::Backup => ("", false),
    };
    if !is_excused {
        return world.ledger.fail(format!("with no fault to excuse it, {cause}"));
    }
    world.ledger.jobs.entry(job).or_default().has_gone_back = true;
    leaves_a_step.then(|| world.mark("a script went back, and its step went on"));
    if is_stranded && matches!(cause, Setback::ChannelLost(_)) {
        world.mark("a job that lacked a slot lost its only channel memory");
    }
    let is_saved = world
        .database
        .savepoints
        .iter()
        .any(|savepoint| savepoint.job == job && !savepoint.is_partial);
    let place = if is_saved { "a savepoint" } else { "the start" };
    world.mark(&format!("a new attempt from {place}, after {name}"));
}

/// Notes which incarnations have finished, and what the job's new events tell of.
pub fn read_record(world: &mut World, job: &JobRecord) {
    let ledger = world.ledger.jobs.entry(job.id).or_default();
    let finished = (0..)
        .map(Rank)
        .zip(&job.ranks)
        .filter(|(_, record)| record.finished && record.incarnation.0 > 0);
    for (rank, record) in finished {
        ledger.finishers.insert(
            rank,
            Incarnation { attempt: ledger.attempt, rank, number: record.incarnation },
        );
    }
    let unread = ledger.events_read.saturating_sub(job.events_dropped) as usize;
    ledger.events_read = job.events_dropped + job.events.len() as u64;
    let members =
        || job.ranks.iter().filter_map(|rank| Some((rank.member.as_ref()?, rank.executor)));
    if members().any(|(member, _)| member.void.iter().any(|void| void.end > void.start + 1)) {
        world.mark_once("a member's last determinants were void");
    }
    if members().any(|(member, _)| member.is_going_back && member.has_been_cut) {
        world.mark_once("a group went back to a cut");
    }
    if members().any(|(member, _)| member.is_going_back && !member.has_been_cut) {
        world.mark_once("a group went back to its members' own images");
    }
    let is_apart = |(member, executor): (&Member, Option<_>)| {
        !member.void.is_empty()
            && executor
                .zip(job.ranks[member.group.index()].executor)
                .is_some_and(|(own, first)| own != first)
    };
    if members().any(is_apart) {
        world.mark_once("a group was restored over several executors");
    }
    let runs =
        |job: &JobRecord| job.ranks.iter().any(|rank| rank.pid.is_some()) && job.step().is_none();
    if runs(job) && world.database.jobs.values().any(|other| other.id != job.id && runs(other)) {
        world.mark_once("two jobs ran at once");
    }
    for event in job.events.iter().skip(unread) {
        match event.kind {
            EventKind::ReplayDiffers if world.scenario.programs[&job.name].kind != Kind::Flaky => {
                world.ledger.fail(event.message.clone())
            }
            EventKind::RankRecovered if job.is_script() => world.mark("a script was recovered"),
            EventKind::RankRecovered if job.step().is_some() => world.mark("a step was recovered"),
            EventKind::RankRecovered if job.id.task.is_some() => world.mark("a task was recovered"),
            EventKind::Warning if event.message.contains("in its group's cut") => {
                world.mark("a cut was unusable")
            }
            EventKind::RankHandedOver if event.message.contains("cannot reach cs-") => {
                world.mark("a rank moved to get at its image")
            }
            kind @ (EventKind::RankRecovered
            | EventKind::RankHandedOver
            | EventKind::Suspended
            | EventKind::Spawned
            | EventKind::GroupJoined
            | EventKind::GroupWentBack) => world.mark(&format!("{kind:?}")),
            _ => {}
        }
    }
}

/// Called when a process that was alive is thrown away.
pub fn only_lost_ranks_roll_back(world: &mut World, executor: NodeId, incarnation: Incarnation) {
    let goes_on = |job: &&JobRecord| matches!(job.phase(), Phase::Running(attempt) if attempt.plan.attempt == incarnation.attempt);
    let Some(job) = world.database.jobs.values().find(goes_on) else { return };
    // Only a fault can have taken a member from it.
    let is_excused =
        job.ranks[incarnation.rank.index()].member.is_some() && world.faults.injected > 0;
    // Ranks leave an executor that cannot reach their channel memories.
    let is_cut_off = (0..world.nodes.len()).any(|server| {
        world.nodes[server].role == Role::ChannelMemory && world.were_parted(executor, server)
    });
    let node = &world.nodes[executor];
    if !is_excused && !is_cut_off && node.disturbed_until_ms == 0 && !node.is_draining {
        world.ledger.fail(format!(
            "rank {} was rolled back, though nothing had happened to it",
            incarnation.rank
        ));
    }
}

pub fn logs_are_bounded(world: &mut World, node: NodeId, memory: &ChannelMemory) {
    let limit_bytes = world.scenario.spec.log_quota_bytes / 8;
    for log in memory.footprints() {
        if log.memory_bytes > limit_bytes && world.nodes[node].disk_full_until_ms == 0 {
            world.ledger.fail(format!("a log holds {} bytes in memory", log.memory_bytes));
        }
        if log.bytes > log.memory_bytes {
            world.mark_once("a log spilled");
        }
    }
}

pub fn buffers_are_bounded(world: &mut World, rank: &RankMachine) {
    if rank.buffered_bytes() > RANK_BUFFER_BYTES {
        world
            .ledger
            .fail(format!("an executor holds {} bytes for one rank", rank.buffered_bytes()));
    }
}

pub fn all_have_ended(world: &World) -> bool {
    let jobs = || world.database.jobs.values();
    let is_queued = |spec: &JobSpec| jobs().any(|job| job.name == spec.name);
    world.ledger.exit_code.is_some()
        && world.scenario.others.iter().all(is_queued)
        && jobs().all(JobRecord::has_ended)
}

/// Nothing is left of jobs that have ended.
pub fn all_is_freed(world: &World) -> Result<(), String> {
    let holds_something = |(_, node): &(usize, &Node)| {
        node.is_alive
            && match &node.machine {
                Machine::ChannelMemory(memory) => !memory.holds_nothing(),
                Machine::Store(store) => !store.disk.is_empty() || !store.catalogue.is_empty(),
                Machine::Executor(executor) => !executor.holds_nothing(),
                _ => false,
            }
    };
    match world.nodes.iter().enumerate().find(holds_something) {
        Some((node, _)) => {
            Err(format!("{} still holds a part of the job that has ended", world.name(node)))
        }
        None if world.database.savepoints.is_empty() => Ok(()),
        None => Err("the dispatcher still holds a savepoint of the job that has ended".into()),
    }
}

pub fn why_it_hangs(world: &World) -> String {
    if let (true, Err(leak)) = (all_have_ended(world), all_is_freed(world)) {
        return leak;
    }
    let state = |job: &JobRecord| {
        let last = job.events.back().map(|event| &event.message);
        format!("{} is {:?} in attempt {}, last event {last:?}", job.id, job.state(), job.attempt)
    };
    format!(
        "not all jobs end once faults stop: {:?}",
        Vec::from_iter(world.database.jobs.values().map(state))
    )
}

/// Each message was consumed once and in order. Every rank follows its program by construction, so
/// this also makes the run a legal one.
fn messages_agree(transcripts: &[Transcript]) -> Result<(), String> {
    let mut streams: BTreeMap<(Rank, Rank, i32), [Vec<u64>; 2]> = BTreeMap::new();
    for (rank, transcript) in (0..).map(Rank).zip(transcripts) {
        for &(receiver, tag, digest) in &transcript.sent {
            streams.entry((rank, receiver, tag)).or_default()[0].push(digest);
        }
        for &(sender, tag, digest) in &transcript.received {
            streams.entry((sender, rank, tag)).or_default()[1].push(digest);
        }
    }
    let differs = |((.., tag), [sent, received]): &(&(Rank, Rank, i32), &[Vec<u64>; 2])| {
        sent != received && !(*tag == OPTIONAL_TAG && received.is_empty())
    };
    streams.iter().find(differs).map_or(Ok(()), |((sender, receiver, tag), _)| {
        Err(format!("with tag {tag}, rank {receiver} did not consume what rank {sender} sent"))
    })
}

/// Each line is there once and in order. Unless it `compares_text`, a line is known by its number,
/// and an earlier incarnation may have printed more of them.
fn output_agrees(
    output: &[u8],
    transcripts: &[Transcript],
    compares_text: bool,
) -> Result<(), String> {
    let mut lines = vec![Vec::new(); transcripts.len()];
    let output = String::from_utf8_lossy(output);
    for line in output.lines() {
        let rank =
            line.split(' ').next().and_then(|rank| lines.get_mut(rank.parse::<usize>().ok()?));
        rank.ok_or_else(|| format!("the output has the strange line {line:?}"))?
            .push(line.to_owned());
    }
    let is_in_place =
        |(number, line): (usize, &String)| line.split(' ').nth(1) == Some(&number.to_string());
    let differs = |(lines, own): (&Vec<String>, &Transcript)| match compares_text {
        true => *lines != own.lines,
        false => lines.len() < own.lines.len() || !lines.iter().enumerate().all(is_in_place),
    };
    match lines.iter().zip(transcripts).position(differs) {
        Some(rank) => Err(format!(
            "the output of rank {rank} is {:?}, not {:?}",
            lines[rank], transcripts[rank].lines
        )),
        None => Ok(()),
    }
}

pub fn same_result(reference: &Outcome, outcome: &Outcome) -> Result<(), String> {
    let differs = outcome.transcripts.is_some() && outcome.transcripts != reference.transcripts;
    if differs { Err("the result is not that of a run with no fault".into()) } else { Ok(()) }
}

/// Checks the messages, files and stored output of a job that has completed.
fn judge_completed(
    world: &World,
    job: &JobRecord,
    compares_text: bool,
) -> Result<Vec<Transcript>, String> {
    let finishers = &world.ledger.jobs[&job.id].finishers;
    let transcript = |rank| world.ledger.transcripts.get(finishers.get(&Rank(rank))?).cloned();
    let ranks = world.scenario.programs[&job.name].ops.len() as u32;
    let transcripts: Option<Vec<Transcript>> = (0..ranks).map(transcript).collect();
    let transcripts =
        transcripts.ok_or("the job completed, though a rank never reached its end")?;
    messages_agree(&transcripts)?;
    world.files[&job.id].agree_with(&transcripts)?;
    output_agrees(&world.database.whole_output(job.id), &transcripts, compares_text)?;
    Ok(transcripts)
}

/// For any job but the main one. Each task and each step has run once, and a script has read its steps' output.
fn judge_other(world: &World, job: &JobRecord) -> Result<(), String> {
    let all = || world.database.jobs.values();
    if job.exit_code() != Some(0) {
        return Err(format!("it has failed: {}", job.reason.as_deref().unwrap_or_default()));
    } else if let Some(tasks) = job.tasks() {
        let count = all().filter(|task| task.id.array() == Some(job.id)).count();
        return (count == tasks.total as usize)
            .then_some(())
            .ok_or(format!("it has had {count} tasks"));
    }
    let steps = all().filter(|other| other.step().is_some_and(|step| step.script == job.id));
    let printed = Vec::from_iter(steps.map(|step| world.database.whole_output(step.id)));
    let read = &judge_completed(world, job, true)?[0].step_outputs;
    (*read == printed)
        .then_some(())
        .ok_or("it has read other output than its steps have printed".into())
}

/// Judges jobs that have ended.
pub fn judge(mut world: World) -> Result<Outcome, String> {
    for job in world.database.jobs.values().filter(|job| job.id != MAIN_JOB) {
        judge_other(&world, job)
            .map_err(|cause| format!("job {} ({}): {cause}", job.id, job.name))?;
    }
    let job = world.database.main_job().ok_or("the job is gone")?.clone();
    let (program, policy) = (world.scenario.program.clone(), world.scenario.spec.on_divergence);
    world.marks.insert("savepoints".into(), job.savepoints.into());
    world.outsider_is_unharmed()?;
    let has_gone_back = world.ledger.jobs[&MAIN_JOB].has_gone_back;
    let excuse = match (world.ledger.exit_code, program.kind, &job.failure) {
        (Some(0), Kind::Deadlocked, _) => return Err("a program in deadlock has completed".into()),
        _ if job.has_strayed => Some("a divergence was ignored"),
        (Some(0), ..) => None,
        (.., Some(Failure::OutputFiles(_))) if world.scenario.has_outsider && has_gone_back => {
            Some("the file of -o could not be cut back")
        }
        (_, Kind::Deadlocked, Some(Failure::Deadlock(_))) => Some("a deadlock was reported"),
        (_, Kind::Flaky, Some(Failure::Diverged(_) | Failure::DivergedTooFar(_)))
            if policy != OnDivergence::Restart =>
        {
            Some("a divergence failed the job")
        }
        _ => return Err(format!("the job failed: {}", job.reason.unwrap_or_default())),
    };
    if let Some(excuse) = excuse {
        world.mark(excuse);
        return Ok(Outcome { transcripts: None, trace: world.into_trace() });
    }
    let is_waived = program.kind == Kind::Flaky && policy == OnDivergence::Ignore;
    let transcripts = judge_completed(&world, &job, !is_waived)?;
    world.judge_destinations(&world.database.whole_output(MAIN_JOB), has_gone_back)?;
    if transcripts[0].input != program.input {
        return Err("rank 0 read other input than it was given".into());
    }
    Ok(Outcome { transcripts: Some(transcripts), trace: world.into_trace() })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pair(sent: &[u64], received: &[u64]) -> [Transcript; 2] {
        let with =
            |peer, digests: &[u64]| digests.iter().map(|&digest| (Rank(peer), 0, digest)).collect();
        [
            Transcript { sent: with(1, sent), ..Transcript::default() },
            Transcript { received: with(0, received), ..Transcript::default() },
        ]
    }

    #[test]
    fn a_message_that_is_lost_doubled_changed_or_overtaken_is_caught() {
        assert_eq!(messages_agree(&pair(&[1, 2], &[1, 2])), Ok(()));
        for received in [&[1][..], &[1, 2, 2], &[1, 3], &[2, 1]] {
            assert!(messages_agree(&pair(&[1, 2], received)).is_err(), "{received:?}");
        }
    }

    #[test]
    fn a_line_that_is_lost_doubled_changed_or_overtaken_is_caught() {
        let own =
            [Transcript { lines: vec!["0 0 a".into(), "0 1 b".into()], ..Transcript::default() }];
        assert_eq!(output_agrees(b"0 0 a\n0 1 b\n", &own, true), Ok(()));
        for output in ["0 0 a\n", "0 0 a\n0 1 b\n0 1 b\n", "0 0 a\n0 1 c\n", "0 1 b\n0 0 a\n"] {
            assert!(output_agrees(output.as_bytes(), &own, true).is_err(), "{output:?}");
        }
    }
}
