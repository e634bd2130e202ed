//! How `srun` in a batch script asks its executor about a step. [`cmde_protocol::step`] tells how they talk.
//!
//! This process is part of the script's images. So it has no thread or socket, and its calls go to Linux
//! directly, past libmp's log of clocks.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use anyhow::{Context, Result, bail};
use cmde_protocol::client::Update;
use cmde_protocol::codec;
use cmde_protocol::job::exit_status;
use cmde_protocol::limits::{BODY_BYTES, MIB};
use cmde_protocol::status::EventKind;
use cmde_protocol::step::{
    Answer, BELL_FD, Command, FORMAT, Question, STEP_CHANNEL_FD, Ticket, VARIABLE,
};
use cmde_protocol::terminal::Stream;
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;
use rustix::thread::Timespec;

use crate::outcome::{Outcome, failure, say};

const LONGEST_PAUSE_MS: i64 = 50;
const RING_EVERY_MS: i64 = 500;
/// In this time, an executor whose machine is signalling all its processes has heard too.
const SHUTDOWN: Timespec = Timespec { tv_sec: 0, tv_nsec: 500_000_000 };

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
fn read_note<T: serde::de::DeserializeOwned>(step_channel: &OwnedFd, place: u64) -> Option<T> {
    let mut len = [0; 4];
    rustix::io::pread(step_channel, &mut len, place).ok()?;
    let mut sealed = vec![0; (u32::from_le_bytes(len) as usize).min(BODY_BYTES)];
    rustix::io::pread(step_channel, &mut sealed[..], place + 4).ok()?;
    codec::unseal(FORMAT, &sealed).ok().map(|(note, _)| note)
}

struct Asker {
    command: Command,
    question: Question,
    is_posted: bool,
    unrung_ms: i64,
    /// These signals are blocked, and so stay pending until they are looked for.
    endings: SigSet,
    ended_by: Option<Signal>,
}

impl Asker {
    fn pose(&mut self, question: Question) {
        (self.question, self.is_posted) = (question, false);
    }

    /// A restore brings a blank step channel and perhaps another executor, so the question is put there afresh.
    fn remind(&mut self, waited_ms: i64) -> Result<()> {
        let (step_channel, places) = (open(STEP_CHANNEL_FD)?, self.question.ticket.places());
        let [is_unasked, is_unanswered] = places.map(|place| {
            let mut len = [0; 4];
            rustix::io::pread(&step_channel, &mut len, place).is_err() || len == [0; 4]
        });
        self.unrung_ms += waited_ms;
        if !std::mem::replace(&mut self.is_posted, true) || is_unasked {
            let command = is_unanswered.then(|| Box::new(self.command.clone()));
            let sealed = codec::seal(FORMAT, &Question { command, ..self.question.clone() }, &[]);
            let note = [&(sealed.len() as u32).to_le_bytes(), &sealed[..]].concat();
            if note.len() > BODY_BYTES - MIB
                || rustix::io::pwrite(&step_channel, &note, places[0])? < note.len()
            {
                bail!(
                    "the run's arguments, environment and input are too large together: pass some in a file"
                );
            }
            self.unrung_ms = RING_EVERY_MS;
        }
        drop(step_channel);
        if self.unrung_ms >= RING_EVERY_MS {
            let _ = rustix::io::write(open(BELL_FD)?, &self.question.ticket.0.to_le_bytes());
            self.unrung_ms = 0;
        }
        Ok(())
    }

    fn give_up(&mut self, signal: Signal) {
        self.ended_by.get_or_insert(signal);
        let serial = self.question.serial + 1;
        self.pose(Question { gives_up: true, serial, ..self.question.clone() });
    }

    /// Waits for so long, or until there is room in `stream`, and returns whether there is.
    fn pause(&mut self, ms: i64, stream: Option<BorrowedFd>) -> Result<bool> {
        self.remind(ms)?;
        let mut watched =
            Vec::from_iter(stream.iter().map(|stream| PollFd::new(stream, PollFlags::OUT)));
        let has_room =
            poll(&mut watched, Some(&Timespec { tv_sec: 0, tv_nsec: ms * 1_000_000 })) == Ok(1);
        let signals =
            SignalFd::with_flags(&self.endings, SfdFlags::SFD_NONBLOCK | SfdFlags::SFD_CLOEXEC)?;
        if let Some(signal) = signals.read_signal()? {
            let _ = rustix::thread::nanosleep(&SHUTDOWN);
            self.give_up(Signal::try_from(signal.ssi_signo as i32)?);
        }
        Ok(has_room)
    }

    fn answer(&mut self) -> Result<Answer> {
        let mut pause_ms = 0;
        loop {
            let Question { ticket, serial, .. } = self.question;
            let answer = read_note::<Answer>(&open(STEP_CHANNEL_FD)?, ticket.places()[1]);
            if let Some(answer) =
                answer.filter(|answer| (answer.ticket, answer.serial) == (ticket, serial))
            {
                return Ok(answer);
            }
            pause_ms = LONGEST_PAUSE_MS.min(pause_ms + 1);
            self.pause(pause_ms, None)?;
        }
    }

    /// Writes in pieces that never block, so that a slow reader does not make this command seem gone.
    fn print(&mut self, stream: BorrowedFd, mut text: &[u8]) -> Result<()> {
        while !text.is_empty() && self.ended_by.is_none() {
            let mut watched = [PollFd::new(&stream, PollFlags::OUT)];
            if poll(&mut watched, Some(&Timespec::default())) != Ok(1)
                && !self.pause(LONGEST_PAUSE_MS, Some(stream))?
            {
                continue;
            }
            match rustix::io::write(stream, &text[..text.len().min(nix::libc::PIPE_BUF)]) {
                Ok(written) => text = &text[written..],
                Err(Errno::INTR | Errno::AGAIN) => {}
                Err(Errno::PIPE) => self.give_up(Signal::SIGPIPE),
                Err(error) => bail!("cannot write the output: {error}"),
            }
        }
        Ok(())
    }
}

/// The ticket is drawn from the kernel, and so is the same in a replay.
fn draw_ticket() -> Result<Ticket> {
    let mut drawn = [0; 8];
    rustix::rand::getrandom(&mut drawn, rustix::rand::GetRandomFlags::empty())?;
    Ok(Ticket(u64::from_le_bytes(drawn)))
}

/// Starts the step, or finds it again, and passes its output and status on.
pub fn run(command: Command) -> Outcome {
    let ticket = draw_ticket()?;
    let question =
        Question { ticket, serial: 1, command: None, output: 0, event: 0, gives_up: false };
    let endings = SigSet::from_iter([Signal::SIGINT, Signal::SIGTERM]);
    endings.thread_block()?;
    let mut asker =
        Asker { command, question, is_posted: false, unrung_ms: 0, endings, ended_by: None };
    let mut last_words = Vec::new();
    loop {
        let mut update =
            asker.answer()?.outcome.map_err(|cause| failure(exit_status::GAVE_UP, cause))?;
        last_words.extend(update.events.extract_if(.., |event| {
            matches!(event.kind, EventKind::Failed | EventKind::Cancelled)
        }));
        update.events.retain(|event| {
            matches!(
                event.kind,
                EventKind::NewAttempt | EventKind::ReplayDiffers | EventKind::Warning
            )
        });
        let Update { exit_code, next_output: output, next_event: event, .. } = update;
        crate::follow::tell_events(&update);
        for (stream, text) in update.output {
            match stream {
                Stream::Stdout => asker.print(std::io::stdout().as_fd(), &text)?,
                Stream::Stderr => asker.print(std::io::stderr().as_fd(), &text)?,
            }
        }
        match (exit_code, asker.ended_by) {
            (Some(_), Some(signal)) => return Ok(exit_status::SIGNAL + signal as i32),
            (Some(status), None) => {
                last_words.iter().for_each(|event| say(&event.message));
                return Ok(status);
            }
            (None, _) => {
                let serial = asker.question.serial + 1;
                asker.pose(Question { serial, output, event, ..asker.question.clone() })
            }
        }
    }
}
