//! What a terminal shows below the output while a command works.

use std::io::{self, IsTerminal, Write};
use std::path::Path;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use cmde_protocol::JobId;
use rustix::fs::FileType;

use crate::Client;
use crate::summary;
use crate::table::printable;

pub const PERIOD: Duration = Duration::from_millis(500);
const TRANSFER_PERIOD: Duration = Duration::from_millis(100);

struct Screen {
    text: String,
    lines_shown: usize,
    /// The program has printed a prompt, or half a line.
    is_mid_line: bool,
    /// The user types for the program.
    is_for_input: bool,
    changed_at: Option<Instant>,
}

static SCREEN: Mutex<Screen> = Mutex::new(Screen {
    text: String::new(),
    lines_shown: 0,
    is_mid_line: false,
    is_for_input: false,
    changed_at: None,
});

fn screen() -> MutexGuard<'static, Screen> {
    SCREEN.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Screen {
    fn wiper(&mut self) -> String {
        match std::mem::take(&mut self.lines_shown) {
            0 => String::new(),
            1 => "\r\x1b[J".into(),
            lines => format!("\r\x1b[{}A\x1b[J", lines - 1),
        }
    }

    fn draw(&mut self) {
        let mut drawing = self.wiper();
        let is_in_front = || nix::unistd::tcgetpgrp(io::stderr()) == Ok(nix::unistd::getpgrp());
        if !(self.text.is_empty() || self.is_mid_line || self.is_for_input) && is_in_front() {
            let size =
                rustix::termios::tcgetwinsize(io::stderr()).ok().filter(|size| size.ws_row > 0);
            let lines =
                Vec::from_iter(self.text.lines().take(size.map_or(24, |size| size.ws_row).into()));
            // With wrapping off, each line takes one row however wide its letters are.
            drawing += &format!("\x1b[?7l{}\x1b[?7h", lines.join("\n"));
            self.lines_shown = lines.len();
        }
        let _ = io::stderr().write_all(drawing.as_bytes());
    }
}

/// Has `print` put `bytes` on the terminal, above what is shown.
pub fn make_way<T>(bytes: &[u8], print: impl FnOnce() -> T) -> T {
    let mut screen = screen();
    let _ = io::stderr().write_all(screen.wiper().as_bytes());
    let outcome = print();
    screen.is_mid_line = bytes.last().map_or(screen.is_mid_line, |&last| last != b'\n');
    screen.draw();
    outcome
}

pub fn note_input() {
    screen().is_for_input = io::stdin().is_terminal();
}

/// Progress is not shown if the output goes down a pipe, whose reader may print on the same terminal.
pub fn is_possible() -> bool {
    let kind = rustix::fs::fstat(io::stdout()).map(|stat| FileType::from_raw_mode(stat.st_mode));
    io::stderr().is_terminal()
        && kind.is_ok_and(|kind| matches!(kind, FileType::CharacterDevice | FileType::RegularFile))
        && std::env::var_os("TERM").is_none_or(|name| name != "dumb")
}

/// Puts `text` in the place of what was shown, cut to the terminal's size.
pub fn show(text: &str) {
    // The lock's holder may be waiting for a stalled terminal, and that must not hold up Ctrl-C.
    if let Ok(mut screen) = SCREEN.try_lock()
        && screen.text != text
        && is_possible()
    {
        (screen.text, screen.changed_at) = (text.into(), Some(Instant::now()));
        screen.draw();
    }
}

/// Like `show("")`, but waits for the lock.
pub fn clear() {
    let mut screen = screen();
    screen.text.clear();
    screen.draw();
}

pub fn show_transfer(name: &Path, done: u64, total: u64) {
    let is_due = SCREEN
        .try_lock()
        .is_ok_and(|screen| screen.changed_at.is_none_or(|at| at.elapsed() > TRANSFER_PERIOD));
    if done >= total {
        show("");
    } else if is_due {
        let name = printable(&name.to_string_lossy());
        let bar = summary::bar(done, total);
        show(&format!("{bar} {} of {} MiB: {name}", done >> 20, total >> 20));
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
        show("");
    }
}
