//! `srun`, `mpiexec` and `cmde run` inside a batch script. [`cmde_protocol::step`] tells how they talk.
//!
//! This process is part of the script's images. So it has no thread or socket, and its calls go to Linux
//! directly, past libmp's journal and its log of clocks.

use std::io::Read;
use std::os::fd::OwnedFd;

use anyhow::{Context, Result, bail};
use cmde_protocol::codec;
use cmde_protocol::job::{JobSpec, exit_status};
use cmde_protocol::limits::{BODY_BYTES, MIB, STEP_INPUT_BYTES};
use cmde_protocol::status::EventKind;
use cmde_protocol::step::{Answer, BELL_FD, Command, DESK_FD, FORMAT, Question, Ticket, VARIABLE};
use rustix::fs::{Mode, OFlags};
use rustix::thread::Timespec;

use crate::job::{self, JobOptions};
use crate::outcome::{Outcome, say, usage};

const LONGEST_PAUSE_MS: i64 = 50;
const RING_EVERY_MS: i64 = 500;

pub fn is_in_a_script() -> bool {
    std::env::var_os(VARIABLE).is_some()
}

/// Opens one of the script's descriptors anew. A program between it and this one may have closed its own.
fn open(number: i32) -> Result<OwnedFd> {
    let mut process = "self".to_owned();
    loop {
        let flags = OFlags::RDWR | OFlags::NONBLOCK | OFlags::CLOEXEC;
        if let Ok(file) =
            rustix::fs::open(format!("/proc/{process}/fd/{number}"), flags, Mode::empty())
        {
            return Ok(file);
        }
        let status = std::fs::read_to_string(format!("/proc/{process}/status")).unwrap_or_default();
        let parent = status.lines().find_map(|line| line.strip_prefix("PPid:"));
        process = parent.with_context(|| format!("the script's executor cannot be reached: leave descriptor {number} open, or unset {VARIABLE} for a run of its own"))?.trim().into();
    }
}

/// `None` for a place that is blank, or is being written.
fn read_note<T: serde::de::DeserializeOwned>(desk: &OwnedFd, place: u64) -> Option<T> {
    let mut len = [0; 4];
    rustix::io::pread(desk, &mut len, place).ok()?;
    let mut sealed = vec![0; (u32::from_le_bytes(len) as usize).min(BODY_BYTES)];
    rustix::io::pread(desk, &mut sealed[..], place + 4).ok()?;
    codec::unseal(FORMAT, &sealed).ok().map(|(note, _)| note)
}

/// A restore brings a blank desk and perhaps another executor, so the question is put there afresh.
fn ask(question: &Question, command: &Command) -> Result<Answer> {
    let ([question_place, answer_place], mut pause_ms) = (question.ticket.places(), 0);
    let (mut is_new, mut unrung_ms) = (true, 0);
    loop {
        let desk = open(DESK_FD)?;
        let is_ours =
            |answer: &Answer| (answer.ticket, answer.serial) == (question.ticket, question.serial);
        if let Some(answer) = read_note(&desk, answer_place).filter(is_ours) {
            return Ok(answer);
        }
        let [is_unasked, is_unanswered] = [question_place, answer_place].map(|place| {
            let mut len = [0; 4];
            rustix::io::pread(&desk, &mut len, place).is_err() || len == [0; 4]
        });
        if is_new || is_unasked {
            let command = is_unanswered.then(|| Box::new(command.clone()));
            let sealed = codec::seal(FORMAT, &Question { command, ..question.clone() }, &[]);
            let note = [&(sealed.len() as u32).to_le_bytes(), &sealed[..]].concat();
            if note.len() > BODY_BYTES - MIB
                || rustix::io::pwrite(&desk, &note, question_place)? < note.len()
            {
                bail!(
                    "the run's arguments, environment and input are too large together: pass some in a file"
                );
            }
            (is_new, unrung_ms) = (false, RING_EVERY_MS);
        }
        drop(desk);
        if unrung_ms >= RING_EVERY_MS {
            let _ = rustix::io::write(open(BELL_FD)?, &question.ticket.0.to_le_bytes());
            unrung_ms = 0;
        }
        pause_ms = LONGEST_PAUSE_MS.min(pause_ms + 1);
        unrung_ms += pause_ms;
        let _ = rustix::thread::nanosleep(&Timespec { tv_sec: 0, tv_nsec: pause_ms * 1_000_000 });
    }
}

fn describe(options: &JobOptions) -> Result<Command> {
    let spec = options.spec(None)?;
    job::check(&spec)?;
    let plain = JobSpec::new(String::new(), spec.program.clone(), 1);
    let own = |spec: &JobSpec| {
        let JobSpec {
            route,
            checkpoint_every_ms,
            savepoint_every_ms,
            on_divergence,
            channel_copies,
            ..
        } = *spec;
        let limits = (
            spec.resources.time_ms,
            spec.resources.memory_bytes,
            spec.log_quota_bytes,
            spec.chaos.len(),
        );
        (route, checkpoint_every_ms, savepoint_every_ms, on_divergence, channel_copies, limits)
    };
    if own(&spec) != own(&plain) {
        say(
            "a run inside a script has the script's limits and options, and not these: give them to `cmde submit`",
        );
    }
    let mut input = Vec::new();
    let read = std::io::stdin().take(STEP_INPUT_BYTES as u64 + 1).read_to_end(&mut input);
    if read.context("cannot read standard input")? > STEP_INPUT_BYTES {
        let most = STEP_INPUT_BYTES / MIB;
        return Err(usage(format!(
            "a run inside a script takes {most} MiB of standard input: have the program open the file"
        )));
    }
    let JobSpec { name, program, arguments, directory, environment, .. } = spec;
    let (ranks, cores) = (options.ranks, options.resources.cpus_per_task);
    Ok(Command { name, program, arguments, directory, environment, ranks, cores, input })
}

pub fn run(options: &JobOptions) -> Outcome {
    let command = describe(options)?;
    let ticket = Ticket(cmde_transport::random());
    let mut question = Question { ticket, serial: 1, command: None, output: 0, event: 0 };
    let mut last_words = Vec::new();
    loop {
        let outcome = ask(&question, &command)?.outcome;
        let mut update =
            outcome.map_err(|cause| crate::outcome::failure(exit_status::GAVE_UP, cause))?;
        (question.serial, question.output, question.event) =
            (question.serial + 1, update.next_output, update.next_event);
        last_words.extend(update.events.extract_if(.., |event| {
            matches!(event.kind, EventKind::Failed | EventKind::Cancelled)
        }));
        update
            .events
            .retain(|event| matches!(event.kind, EventKind::NewAttempt | EventKind::ReplayDiffers));
        let exit_code = update.exit_code;
        crate::follow::show(update)?;
        if let Some(status) = exit_code {
            last_words.iter().for_each(|event| say(&event.message));
            return Ok(status);
        }
    }
}
