//! What a terminal shows below the output while a command works, and wipes before more is printed.

use std::io::{self, IsTerminal, Write};
use std::path::Path;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use cmde_protocol::JobId;
use rustix::fs::FileType;

use crate::client::Client;
use crate::table::printable;
use crate::view::summary;

pub const PERIOD: Duration = Duration::from_millis(500);
const TRANSFER_PERIOD: Duration = Duration::from_millis(100);

pub struct Screen {
    lines_shown: usize,
    /// The program has printed a prompt, or half a line.
    is_mid_line: bool,
    /// The user types for the program.
    is_for_input: bool,
    shown_at: Option<Instant>,
}

static SCREEN: Mutex<Screen> =
    Mutex::new(Screen { lines_shown: 0, is_mid_line: false, is_for_input: false, shown_at: None });

/// Whoever prints holds this meanwhile.
pub fn wipe() -> MutexGuard<'static, Screen> {
    let mut screen = SCREEN.lock().unwrap_or_else(PoisonError::into_inner);
    let _ = io::stderr().write_all(screen.wiper().as_bytes());
    screen
}

impl Screen {
    fn wiper(&mut self) -> String {
        match std::mem::take(&mut self.lines_shown) {
            0 => String::new(),
            1 => "\r\x1b[J".into(),
            lines => format!("\r\x1b[{}A\x1b[J", lines - 1),
        }
    }

    pub fn note_printed(&mut self, bytes: &[u8]) {
        self.is_mid_line = bytes.last().map_or(self.is_mid_line, |&last| last != b'\n');
    }

    pub fn leave_to_input(&mut self) {
        self.is_for_input = io::stdin().is_terminal();
    }
}

/// Not if the output goes down a pipe, whose reader may print on the same terminal.
pub fn is_possible() -> bool {
    let kind = rustix::fs::fstat(io::stdout()).map(|stat| FileType::from_raw_mode(stat.st_mode));
    io::stderr().is_terminal()
        && kind.is_ok_and(|kind| matches!(kind, FileType::CharacterDevice | FileType::RegularFile))
        && std::env::var_os("TERM").is_none_or(|name| name != "dumb")
}

/// Puts this in the place of what was shown, cut to the terminal's size.
pub fn show(text: &str) {
    let is_in_front =
        nix::unistd::tcgetpgrp(io::stderr()).is_ok_and(|group| group == nix::unistd::getpgrp());
    // Whoever has it may be waiting for a slow reader.
    let Ok(mut screen) = SCREEN.try_lock() else { return };
    if !is_possible() || !is_in_front || screen.is_mid_line || screen.is_for_input {
        return;
    }
    let size = rustix::termios::tcgetwinsize(io::stderr()).ok().filter(|size| size.ws_row > 1);
    let lines = Vec::from_iter(text.lines().take(size.map_or(24, |size| size.ws_row).into()));
    // With wrapping off, each line takes one row however wide its letters are.
    let drawing = format!("{}\x1b[?7l{}\x1b[?7h", screen.wiper(), lines.join("\n"));
    let _ = io::stderr().write_all(drawing.as_bytes());
    (screen.lines_shown, screen.shown_at) = (lines.len(), Some(Instant::now()));
}

pub fn show_transfer(name: &Path, done: u64, total: u64) {
    let is_due = SCREEN
        .try_lock()
        .is_ok_and(|screen| screen.shown_at.is_none_or(|at| at.elapsed() > TRANSFER_PERIOD));
    if done >= total {
        drop(wipe());
    } else if is_due {
        let name = printable(&name.to_string_lossy());
        show(&format!(
            "{} {} of {} MiB: {name}",
            summary::bar(done, total),
            done >> 20,
            total >> 20
        ));
    }
}

/// Shows a job's summary until it is dropped.
pub struct JobProgress(tokio::task::JoinHandle<anyhow::Result<()>>);

impl JobProgress {
    pub fn begin(client: &Client, job: JobId) -> Option<Self> {
        let another = is_possible().then(|| client.another())?;
        Some(Self(tokio::task::spawn_local(async move {
            tokio::time::sleep(PERIOD).await;
            let mut client = another.await?;
            loop {
                if let Ok(status) = client.job(job).await {
                    show(&summary::live(&status));
                }
                tokio::time::sleep(PERIOD).await;
            }
        })))
    }
}

impl Drop for JobProgress {
    fn drop(&mut self) {
        self.0.abort();
        // A write to a stalled terminal must not hold up Ctrl-C.
        if let Ok(mut screen) = SCREEN.try_lock() {
            let _ = io::stderr().write_all(screen.wiper().as_bytes());
        }
    }
}
