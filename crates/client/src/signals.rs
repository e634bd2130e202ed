//! The signals by which a user ends a command, and their way to its job's ranks.

use std::io;
use std::pin::pin;
use std::task::Poll;
use std::time::Duration;

use anyhow::Result;
use cmde_protocol::JobId;
use cmde_protocol::client::Request;
use cmde_protocol::conduct::{Reach, Signal};
use cmde_protocol::job::exit_status;
use nix::libc::{SIGINT, SIGTERM};
use tokio::signal::unix::{self, SignalKind};
use tokio::time::{sleep, timeout};

use crate::Client;
use crate::follow::Following;
use crate::outcome::{Outcome, say};
use crate::printing::Printing;

const ENDINGS: [i32; 2] = [SIGINT, SIGTERM];
/// For the dispatcher's answer to an interrupted command, and for the reader of its last lines.
const PATIENCE: Duration = Duration::from_secs(2);
/// A second interruption within this time is the first again: `timeout` signals both its child and that one's group.
const ECHO: Duration = Duration::from_secs(1);

/// Catches SIGINT and SIGTERM from now on. The result completes at the first, with its exit status.
pub fn interruption() -> io::Result<impl Future<Output = i32>> {
    let mut relay = Relay::of(&ENDINGS)?;
    Ok(async move { relay.interruption().await })
}

pub struct Relay {
    caught: Vec<(unix::Signal, i32)>,
    pub has_been_interrupted: bool,
}

pub enum Attended {
    /// The job has ended, and this is the command's status.
    Ended(i32),
    /// The command was interrupted, and has not seen its job end.
    Left(i32),
}

impl Relay {
    /// Catches from now on the signals that a launcher passes on.
    pub fn catch() -> io::Result<Self> {
        Self::of(&[&ENDINGS[..], &Signal::PASSED_ON].concat())
    }

    fn of(numbers: &[i32]) -> io::Result<Self> {
        let catch = |&number| Ok((unix::signal(SignalKind::from_raw(number))?, number));
        numbers
            .iter()
            .map(catch)
            .collect::<io::Result<_>>()
            .map(|caught| Self { caught, has_been_interrupted: false })
    }

    async fn next(&mut self) -> i32 {
        std::future::poll_fn(|context| {
            let heard = self.caught.iter_mut().find_map(|(signal, number)| {
                signal.poll_recv(context).is_ready().then_some(*number)
            });
            heard.map_or(Poll::Pending, Poll::Ready)
        })
        .await
    }

    /// Returns its exit status, and passes other signals over.
    pub async fn interruption(&mut self) -> i32 {
        loop {
            if let number @ (SIGINT | SIGTERM) = self.next().await {
                return exit_status::SIGNAL + number;
            }
        }
    }

    async fn pass_echoes_over(&mut self) {
        let echoes = async {
            loop {
                self.next().await;
            }
        };
        let _ = timeout(ECHO, echoes).await;
    }

    pub async fn second_interruption(&mut self) {
        self.pass_echoes_over().await;
        self.interruption().await;
    }

    /// Passes signals on to the job until SIGINT or SIGTERM comes, and returns that one.
    pub async fn pass_on(&mut self, link: impl AsyncFn() -> Result<Client>, job: JobId) -> i32 {
        let (mut sending, mut owed) = (None, std::collections::VecDeque::new());
        loop {
            if sending.is_none()
                && let Some(number) = owed.pop_front()
            {
                let (link, ticket) = (link(), cmde_transport::random());
                let signal = Signal { number, reach: Reach::All, is_last: false, ticket };
                sending = Some(Box::pin(async move {
                    link.await?.command(Request::Signal(job, signal)).await
                }));
            }
            tokio::select! {
                number = self.next() => match number {
                    SIGINT | SIGTERM => return number,
                    _ => owed.extend((!owed.contains(&number)).then_some(number)),
                },
                Some(sent) = async { Some(sending.as_mut()?.await) } => {
                    sending = None;
                    sent.unwrap_or_else(|error| say(format_args!("a signal is not passed on: {error:#}")));
                }
            }
        }
    }

    /// Has the job end, by `signal` and at a second interruption by force. Returns whether it has been seen to end.
    async fn end(
        &mut self,
        link: impl Future<Output = Result<Client>>,
        job: JobId,
        signal: i32,
    ) -> bool {
        let ask = async {
            let mut client = link.await?;
            client.command(Request::Signal(job, Signal::last(signal))).await.map(|()| client)
        };
        let Ok(Ok(mut client)) = timeout(PATIENCE, ask).await else { return false };
        let following = Following::new(job, |_| false);
        let again = async {
            self.pass_echoes_over().await;
            say(
                "the ranks have been told to end, and have not yet: another interruption kills them",
            );
            self.interruption().await
        };
        tokio::select! {
            ended = following.run(&mut client) => return ended.is_ok(),
            _ = again => {}
        }
        let kill = async {
            client.command(Request::Signal(job, Signal::last(Signal::KILL))).await?;
            following.run(&mut client).await
        };
        matches!(timeout(PATIENCE, kill).await, Ok(Ok(_)))
    }

    /// Follows a job by `work`, and passes signals on meanwhile. What its ranks print in their grace is still shown.
    pub async fn attend(
        &mut self,
        client: &mut Client,
        job: JobId,
        is_a_script: bool,
        printing: &Printing,
        work: impl AsyncFnOnce(&mut Client) -> Outcome,
    ) -> Result<Attended> {
        let link = client.links();
        let (mut work, mut status) = (pin!(work(client)), None);
        let relay = async {
            let last = self.pass_on(&link, job).await;
            status = Some(exit_status::SIGNAL + last);
            // What a shell runs in the background ignores SIGINT.
            if self.end(link(), job, if is_a_script { SIGTERM } else { last }).await {
                sleep(PATIENCE).await;
                return Attended::Ended(exit_status::SIGNAL + last);
            }
            Attended::Left(exit_status::SIGNAL + last)
        };
        let attended = tokio::select! {
            ended = &mut work => ended.map(Attended::Ended),
            attended = relay => Ok(attended),
        };
        self.has_been_interrupted = status.is_some();
        if status.is_some() || attended.is_err() {
            printing.let_go().await;
        }
        attended.map(|attended| match attended {
            Attended::Ended(own) => Attended::Ended(status.unwrap_or(own)),
            left => left,
        })
    }
}
