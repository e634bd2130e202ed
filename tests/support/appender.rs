//! A program outside the job that appends numbered lines to one of the job's files.

use std::fs::OpenOptions;
use std::io::Write;
use std::path::PathBuf;
use std::sync::mpsc::{RecvTimeoutError, Sender, channel};
use std::thread::JoinHandle;
use std::time::Duration;

/// The first word of its lines.
pub const OUTSIDER: &str = "outside";
const PERIOD: Duration = Duration::from_millis(8);

pub struct Appender {
    path: PathBuf,
    /// Dropping it stops the thread.
    running: Sender<()>,
    thread: JoinHandle<usize>,
}

impl Appender {
    /// One that `stays_open` keeps its descriptor, as a shell's `>>` does.
    pub fn start(path: PathBuf, delay: Duration, stays_open: bool) -> Self {
        let ((running, stop), log) = (channel(), path.clone());
        let thread = std::thread::spawn(move || {
            let open = || OpenOptions::new().create(true).append(true).open(&log).unwrap();
            let (mut lines, mut held, mut pause) = (0, None, delay);
            while stop.recv_timeout(pause) == Err(RecvTimeoutError::Timeout) {
                let mut file = held.take().unwrap_or_else(open);
                file.write_all(format!("{OUTSIDER} {lines}\n").as_bytes()).unwrap();
                (lines, held, pause) = (lines + 1, stays_open.then_some(file), PERIOD);
            }
            lines
        });
        Self { path, running, thread }
    }

    /// Fails unless the file holds each of its lines once, and in order.
    pub fn stop(self) -> Result<(), String> {
        drop(self.running);
        let written = self.thread.join().unwrap();
        let bytes = std::fs::read(&self.path).unwrap_or_default();
        let text = String::from_utf8_lossy(&bytes);
        let found = Vec::from_iter(text.lines().filter(|line| line.starts_with(OUTSIDER)));
        let expected = Vec::from_iter((0..written).map(|line| format!("{OUTSIDER} {line}")));
        if found == expected {
            return Ok(());
        }
        let right = found.iter().zip(&expected).take_while(|(found, line)| found == line).count();
        Err(format!(
            "the outside appender wrote {written} lines; {} are there, and the first {right} are right",
            found.len()
        ))
    }
}
