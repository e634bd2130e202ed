//! Signs that somebody is using this machine.

use std::path::PathBuf;
use std::process::Stdio;
use std::time::{Instant, SystemTime};

/// Linux counts a hundred ticks a second for each core. Jobs run at a lower priority, and are counted apart.
const BUSY_TICKS_PER_SECOND: f64 = 50.0;

pub struct Signs {
    /// The time that ordinary programs had taken at the last look.
    ticks: (Instant, u64),
    was_busy: bool,
}

fn ordinary_ticks() -> u64 {
    let text = std::fs::read_to_string("/proc/stat").unwrap_or_default();
    text.split_whitespace().nth(1).and_then(|ticks| ticks.parse().ok()).unwrap_or(0)
}

/// Linux notes each read of a terminal, to within eight seconds.
fn last_keystroke(terminals: impl Iterator<Item = PathBuf>) -> Option<SystemTime> {
    terminals.filter_map(|path| path.metadata().ok()?.accessed().ok()).max()
}

fn terminals() -> impl Iterator<Item = PathBuf> {
    let windows =
        std::fs::read_dir("/dev/pts").into_iter().flatten().flatten().map(|entry| entry.path());
    windows
        .filter(|path| !path.ends_with("ptmx"))
        .chain((1..=12).map(|number| format!("/dev/tty{number}").into()))
}

/// From what `loginctl show-seat` prints.
fn is_at_the_desk(properties: &str) -> bool {
    let value = |name| properties.lines().find_map(|line| line.strip_prefix(name));
    value("ActiveSession=").is_some_and(|session| !session.is_empty())
        && value("IdleHint=") == Some("no")
}

impl Signs {
    pub fn new() -> Self {
        Self { ticks: (Instant::now(), ordinary_ticks()), was_busy: false }
    }

    /// When the machine was last used, as far as can be told now.
    pub async fn latest(&mut self) -> Option<SystemTime> {
        let (then, before) = std::mem::replace(&mut self.ticks, (Instant::now(), ordinary_ticks()));
        let is_busy = self.ticks.1.saturating_sub(before) as f64
            > BUSY_TICKS_PER_SECOND * then.elapsed().as_secs_f64().max(1.0);
        // The machine must be busy twice in a row, so that a chore of the system's moves no ranks.
        let stays_busy = std::mem::replace(&mut self.was_busy, is_busy) && is_busy;
        let seat = super::times::output("loginctl", &["show-seat", "seat0"], Stdio::null()).await;
        let is_seated =
            seat.is_ok_and(|seat| is_at_the_desk(&String::from_utf8_lossy(&seat.stdout)));
        if stays_busy || is_seated { Some(SystemTime::now()) } else { last_keystroke(terminals()) }
    }
}

#[cfg(test)]
mod tests {
    use std::fs::{File, FileTimes};
    use std::io::{Read, Write};

    use super::*;

    #[test]
    fn typing_at_a_terminal_is_seen() {
        let pair = nix::pty::openpty(None, None).unwrap();
        let path = nix::unistd::ttyname(&pair.slave).unwrap();
        let (mut keyboard, mut terminal) = (File::from(pair.master), File::from(pair.slave));
        terminal.set_times(FileTimes::new().set_accessed(SystemTime::UNIX_EPOCH)).unwrap();
        let seen = || last_keystroke(terminals().filter(|found| *found == path)).unwrap();
        assert_eq!(seen(), SystemTime::UNIX_EPOCH);
        keyboard.write_all(b"\n").unwrap();
        terminal.read_exact(&mut [0]).unwrap();
        assert!(seen().elapsed().unwrap_or_default().as_secs() < 600);
    }

    #[test]
    fn a_seat_with_no_session_is_empty() {
        assert!(is_at_the_desk("Id=seat0\nActiveSession=2\nIdleHint=no\n"));
        assert!(
            !is_at_the_desk("ActiveSession=2\nIdleHint=yes\n")
                && !is_at_the_desk("ActiveSession=\nIdleHint=no\n")
        );
    }
}
