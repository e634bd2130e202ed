//! Putting a question on the step channel until it is answered, and hearing signals and input meanwhile.

use std::os::fd::{BorrowedFd, OwnedFd};

use anyhow::{Context, Result, bail};
use cmde_protocol::codec;
use cmde_protocol::conduct;
use cmde_protocol::limits::{BODY_BYTES, MIB, SIGNALS};
use cmde_protocol::step::{Answer, BELL_FD, FORMAT, Question, STEP_CHANNEL_FD, VARIABLE};
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::{FallocateFlags, Mode, OFlags};
use rustix::io::Errno;
use rustix::thread::Timespec;

use super::input::Input;

const LONGEST_PAUSE_MS: i64 = 50;
const RING_EVERY_MS: i64 = 500;
/// In this time, an executor whose machine is signalling all its processes has heard too.
const SHUTDOWN: Timespec = Timespec { tv_sec: 0, tv_nsec: 500_000_000 };
const ENDINGS: [Signal; 4] = [Signal::SIGINT, Signal::SIGTERM, Signal::SIGHUP, Signal::SIGQUIT];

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
fn read_answer(step_channel: &OwnedFd, place: u64) -> Option<Answer> {
    let mut len = [0; 4];
    rustix::io::pread(step_channel, &mut len, place).ok()?;
    let mut sealed = vec![0; (u32::from_le_bytes(len) as usize).min(BODY_BYTES)];
    rustix::io::pread(step_channel, &mut sealed[..], place + 4).ok()?;
    Answer::open(&sealed).ok()
}

pub struct Asker {
    /// Has the command and its options, which go with the first question on each step channel.
    first: Question,
    pub question: Question,
    pub input: Option<Input>,
    is_posted: bool,
    unrung_ms: i64,
    /// These signals are blocked, and so stay pending until they are looked for.
    heeded: SigSet,
    pub ended_by: Option<Signal>,
    has_a_reader: bool,
}

impl Asker {
    pub fn new(first: Question, input: Option<Input>) -> Result<Self> {
        let passed_on = conduct::Signal::PASSED_ON.into_iter().flat_map(Signal::try_from);
        let heeded =
            SigSet::from_iter(passed_on.chain(ENDINGS).filter(|_| first.command.is_some()));
        heeded.thread_block()?;
        let mut question = Question::first(first.ticket);
        question.more.errand = first.more.errand.clone();
        Ok(Self {
            first,
            question,
            input,
            is_posted: false,
            unrung_ms: 0,
            heeded,
            ended_by: None,
            has_a_reader: true,
        })
    }

    /// For when the question has changed.
    pub fn ask_anew(&mut self) {
        self.question.serial += 1;
        self.is_posted = false;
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
            let mut question = self.question.clone();
            self.input.iter().for_each(|input| input.tell(&mut question.more));
            if is_unanswered {
                (question.command, question.more.options) =
                    (self.first.command.clone(), self.first.more.options.clone());
            }
            let sealed = codec::seal(FORMAT, &question, &[]);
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
        self.question.gives_up = true;
        self.ask_anew();
    }

    /// Ends the step, whose output has nowhere to go.
    pub fn lose_reader(&mut self) {
        self.has_a_reader = false;
        self.give_up(Signal::SIGPIPE);
    }

    /// Waits for so long, or until there is room in `stream`, and returns whether there is.
    fn pause(&mut self, ms: i64, stream: Option<BorrowedFd>) -> Result<bool> {
        if self.input.as_mut().map(Input::read).transpose()? == Some(true) {
            self.ask_anew();
        }
        self.remind(ms)?;
        let mut watched =
            Vec::from_iter(stream.iter().map(|stream| PollFd::new(stream, PollFlags::OUT)));
        let has_room =
            poll(&mut watched, Some(&Timespec { tv_sec: 0, tv_nsec: ms * 1_000_000 })) == Ok(1);
        let signals =
            SignalFd::with_flags(&self.heeded, SfdFlags::SFD_NONBLOCK | SfdFlags::SFD_CLOEXEC)?;
        match signals
            .read_signal()?
            .map(|heard| Signal::try_from(heard.ssi_signo as i32))
            .transpose()?
        {
            Some(signal) if ENDINGS.contains(&signal) => {
                let _ = rustix::thread::nanosleep(&SHUTDOWN);
                self.give_up(signal);
            }
            Some(signal) if self.question.more.signals.len() < SIGNALS => {
                self.question.more.signals.push(signal as i32);
                self.ask_anew();
            }
            Some(_) => bail!("the run has been sent over its limit of {SIGNALS} signals"),
            None => {}
        }
        Ok(has_room)
    }

    pub fn answer(&mut self) -> Result<Answer> {
        let mut pause_ms = 0;
        loop {
            let Question { ticket, serial, .. } = self.question;
            let answer = read_answer(&open(STEP_CHANNEL_FD)?, ticket.places()[1]);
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
    pub fn print(&mut self, stream: BorrowedFd, mut text: &[u8]) -> Result<()> {
        while !text.is_empty() && self.has_a_reader {
            let mut watched = [PollFd::new(&stream, PollFlags::OUT)];
            if poll(&mut watched, Some(&Timespec::default())) != Ok(1)
                && !self.pause(LONGEST_PAUSE_MS, Some(stream))?
            {
                // A command that has been told to end waits for no reader.
                self.has_a_reader = self.ended_by.is_none();
                continue;
            }
            match rustix::io::write(stream, &text[..text.len().min(nix::libc::PIPE_BUF)]) {
                Ok(written) => text = &text[written..],
                Err(Errno::INTR | Errno::AGAIN) => {}
                Err(Errno::PIPE) => self.lose_reader(),
                Err(error) => bail!("cannot write the output: {error}"),
            }
        }
        Ok(())
    }
}

impl Drop for Asker {
    /// The step channel is memory, and a script may ask without end.
    fn drop(&mut self) {
        let (flags, [first, _]) =
            (FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE, self.question.ticket.places());
        let _ = open(STEP_CHANNEL_FD)
            .map(|file| rustix::fs::fallocate(file, flags, first, 2 * BODY_BYTES as u64));
    }
}
