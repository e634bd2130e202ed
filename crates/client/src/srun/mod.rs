//! How `srun` and Slurm's other commands in a batch script ask their executor. [`cmde_protocol::step`] tells how they talk.
//!
//! This process is part of the script's images. So it has no thread or socket, and its calls go to Linux
//! directly, past libmp's log of clocks.

mod asker;
mod input;

use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::Result;
use asker::Asker;
use cmde_protocol::codec;
use cmde_protocol::job::exit_status;
use cmde_protocol::status::EventKind;
use cmde_protocol::step::{Answer, Command, Errand, Options, Question, Ticket, VARIABLE};
use input::Input;
pub use input::start_of_input;

use crate::outcome::{Outcome, failure, say};

pub fn is_in_a_script() -> bool {
    std::env::var_os(VARIABLE).is_some()
}

/// A process's first ticket is drawn from the kernel, and so is the same in a replay. The rest are counted, since a
/// replay may poll more or less often, which must not change what later processes draw.
pub fn draw_ticket() -> Result<Ticket> {
    static LAST: AtomicU64 = AtomicU64::new(0);
    if LAST.load(Relaxed) == 0 {
        let mut drawn = [0; 8];
        rustix::rand::getrandom(&mut drawn, rustix::rand::GetRandomFlags::empty())?;
        LAST.store(u64::from_le_bytes(drawn), Relaxed);
    }
    Ok(Ticket(LAST.fetch_add(1, Relaxed)))
}

pub fn ask<T: serde::de::DeserializeOwned>(errand: Errand) -> Result<T> {
    let mut question = Question::first(draw_ticket()?);
    question.more.errand = Some(errand);
    let update =
        Asker::new(question, None)?.answer()?.outcome.map_err(|cause| failure(1, cause))?;
    Ok(codec::decode(&Vec::from_iter(update.output.into_iter().flat_map(|(_, bytes)| bytes)))?)
}

/// Starts the step, or finds it again, and passes its output and status on. `open` takes the step's number, and gives
/// any files that stand in for this command's standard output and error.
pub fn run(
    command: Command,
    options: Options,
    open: impl FnOnce(u32) -> Result<[Option<File>; 2]>,
) -> Outcome {
    let input = Input::after(&command.input);
    let mut first =
        Question { command: Some(Box::new(command)), ..Question::first(draw_ticket()?) };
    first.more.options = Some(Box::new(Options { has_more_input: input.is_some(), ..options }));
    let mut asker = Asker::new(first, input)?;
    let (stdout, stderr) = (io::stdout(), io::stderr());
    let (mut open, mut files, mut last_words) = (Some(open), Ok([None, None]), Vec::new());
    loop {
        let Answer { outcome, step, .. } = asker.answer()?;
        let mut update = outcome.map_err(|cause| failure(exit_status::GAVE_UP, cause))?;
        if let Some(open) = open.take() {
            files = open(step.map_or(0, |(_, number)| number)).inspect_err(|_| asker.lose_reader());
        }
        asker.input.iter_mut().for_each(|input| input.hear(&update));
        last_words.extend(update.events.extract_if(.., |event| {
            matches!(event.kind, EventKind::Failed | EventKind::Cancelled)
        }));
        update.events.retain(|event| {
            matches!(
                event.kind,
                EventKind::NewAttempt | EventKind::ReplayDiffers | EventKind::Warning
            )
        });
        crate::follow::tell_events(&update);
        for (stream, text) in update.output {
            let file = files.as_ref().ok().and_then(|files| files[stream as usize].as_ref());
            asker.print(
                file.map_or([stdout.as_fd(), stderr.as_fd()][stream as usize], AsFd::as_fd),
                &text,
            )?;
        }
        match (update.exit_code, asker.ended_by) {
            (Some(_), Some(signal)) => return files.map(|_| exit_status::SIGNAL + signal as i32),
            (Some(status), None) => {
                asker.input.iter_mut().try_for_each(Input::catch_up)?;
                last_words.iter().for_each(|event| say(&event.message));
                return Ok(status);
            }
            (None, _) => {
                (asker.question.output, asker.question.event) =
                    (update.next_output, update.next_event);
                asker.ask_anew();
            }
        }
    }
}
