//! This command's standard input, on its way to a job.

use std::collections::VecDeque;
use std::io::{self, IsTerminal, Read};
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Context, Result};
use bytes::Bytes;
use cmde_protocol::client::Request;
use cmde_protocol::limits::FRAGMENT_BYTES;
use cmde_protocol::{Frame, JobId};
use rustix::fs::FileType;
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep_until};

use crate::outcome::{say, usage};
use crate::{Client, progress};

/// What ends a pipeline signals its processes one by one.
const SIGNALS_SPREAD: Duration = Duration::from_millis(500);

/// For a job that outlives this command. A pipe also ends when its writer is interrupted along with the
/// command, and the job must not take that for the end of its input.
#[derive(Clone, Default)]
pub struct Interruption(Arc<AtomicBool>);

impl Interruption {
    pub fn note(&self) {
        self.0.store(true, Ordering::SeqCst);
    }
}

#[derive(Clone, Copy, Default)]
pub enum Feed {
    #[default]
    AsItComes,
    /// Standard input is a file, which earlier runs have read.
    FromItsStart,
    /// An earlier command has given the job so many fragments.
    After { fragments: u64, has_ended: bool },
}

impl Feed {
    /// Reads past what the job has already been given, and refuses input that is not the same.
    /// A terminal is taken to go on where it stopped, and input that the job has had whole may be left out.
    pub async fn after_stored(client: &mut Client, job: JobId) -> Result<Self> {
        let (mut fragments, mut has_ended) = (0, false);
        let (mut is_same, mut is_empty) = (true, true);
        while let Some(stored) = client.stored_input(job, fragments).await? {
            (fragments, has_ended) = (fragments + 1, stored.is_empty());
            if is_same && !io::stdin().is_terminal() {
                let (mut given, most) = (Vec::new(), stored.len().max(1) as u64);
                let read = move || io::stdin().take(most).read_to_end(&mut given).map(|_| given);
                let given = tokio::task::spawn_blocking(read)
                    .await?
                    .context("cannot read standard input")?;
                (is_same, is_empty) = (given == stored, is_empty && given.is_empty());
            }
        }
        match is_same || (is_empty && has_ended) {
            true => Ok(Self::After { fragments, has_ended }),
            false => Err(usage(
                "the job has read another standard input: give it the same again, or choose another --state",
            )),
        }
    }
}

/// Standard input, read only as far as rank 0 is about to want it.
pub(crate) struct Input {
    feed: Feed,
    reader: Option<mpsc::Receiver<Bytes>>,
    /// Input that has been sent is kept until the dispatcher has stored it.
    unstored: VecDeque<(u64, Bytes)>,
    next: u64,
    has_ended: bool,
    interruption: Option<Interruption>,
    /// When the end of a pipe is believed.
    sure_at: Option<Instant>,
}

impl Input {
    pub fn new(feed: Feed, interruption: Option<Interruption>) -> Self {
        let (next, has_ended) = match feed {
            Feed::After { fragments, has_ended } => (fragments, has_ended),
            Feed::AsItComes | Feed::FromItsStart => (0, false),
        };
        let kind = rustix::fs::fstat(io::stdin().as_fd())
            .map(|stat| FileType::from_raw_mode(stat.st_mode));
        let interruption =
            interruption.filter(|_| matches!(kind, Ok(FileType::Fifo | FileType::Socket)));
        Self {
            feed,
            reader: None,
            unstored: VecDeque::new(),
            next,
            has_ended,
            interruption,
            sure_at: None,
        }
    }

    /// Whether it has more to give to a job that wants so many fragments.
    pub fn is_wanted(&self, wanted: Option<u64>) -> bool {
        !self.has_ended && Some(self.next) < wanted
    }

    pub fn note_stored(&mut self, stored: u64) {
        self.unstored.retain(|(fragment, _)| *fragment >= stored);
    }

    /// Cancel-safe. An empty fragment is the last.
    pub async fn read(&mut self) -> (u64, Bytes) {
        let reader = self.reader.get_or_insert_with(|| read_standard_input(self.feed));
        let bytes = reader.recv().await.unwrap_or_default();
        if let Some(Interruption(has_come)) =
            self.interruption.as_ref().filter(|_| bytes.is_empty())
        {
            sleep_until(*self.sure_at.get_or_insert(Instant::now() + SIGNALS_SPREAD)).await;
            if has_come.load(Ordering::SeqCst) {
                return std::future::pending().await;
            }
        }
        self.has_ended = bytes.is_empty();
        self.unstored.push_back((self.next, bytes.clone()));
        self.next += 1;
        (self.next - 1, bytes)
    }

    pub fn send_again(&self, client: &mut Client, job: JobId) {
        self.unstored.iter().for_each(|fragment| send_input(client, job, fragment.clone()));
    }
}

pub(crate) fn send_input(client: &mut Client, job: JobId, (fragment, bytes): (u64, Bytes)) {
    client.send(Frame::carrying(Request::Input { job, fragment }, bytes));
}

fn read_standard_input(feed: Feed) -> mpsc::Receiver<Bytes> {
    let (fragments, reader) = mpsc::channel(1);
    std::thread::spawn(move || {
        let (mut buffer, mut offset) = (vec![0; FRAGMENT_BYTES], 0);
        loop {
            // Reading its terminal from the background would stop the whole command.
            while nix::unistd::tcgetpgrp(io::stdin())
                .is_ok_and(|group| group != nix::unistd::getpgrp())
            {
                std::thread::sleep(std::time::Duration::from_millis(250));
            }
            let read = match feed {
                Feed::AsItComes | Feed::After { .. } => io::stdin().read(&mut buffer),
                Feed::FromItsStart => {
                    rustix::io::pread(io::stdin(), &mut buffer[..], offset).map_err(Into::into)
                }
            };
            match read.inspect(|&len| offset += len as u64) {
                Ok(len @ 1..)
                    if fragments.blocking_send(Bytes::copy_from_slice(&buffer[..len])).is_ok() =>
                {
                    progress::note_input()
                }
                Ok(_) => break,
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    std::thread::sleep(std::time::Duration::from_millis(10))
                }
                Err(error) => {
                    break say(format_args!(
                        "cannot read standard input, so rank 0 finds its end: {error}"
                    ));
                }
            }
        }
    });
    reader
}
