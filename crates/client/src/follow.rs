//! Following a job: its output and events out, and standard input in.

use anyhow::Result;
use cmde_protocol::JobId;
use cmde_protocol::client::{Follow, Reply, Request, Update};
use cmde_protocol::job::exit_status;
use cmde_protocol::output::Revision;
use cmde_protocol::status::{Event, EventKind};

use crate::fetch;
use crate::input::{Feed, Input, Interruption, send_input};
use crate::outcome::{Outcome, say};
use crate::printing::Printing;
use crate::progress::{self, JobProgress};
use crate::{Client, Heard};

pub struct Following {
    pub job: JobId,
    /// `None` if the job's output is not wanted.
    pub printing: Option<Printing>,
    /// Which of the job's events are told on standard error.
    pub tells: fn(EventKind) -> bool,
    /// Earlier events have been told by an earlier command, and are left out unless they bear on the result.
    pub since_ms: u64,
    /// The same for waits.
    pub waits_since_ms: u64,
    pub input: Option<Feed>,
    pub interruption: Option<Interruption>,
    /// Go on until the job ends, and not just to what there is now.
    pub to_the_end: bool,
}

impl Following {
    /// Follows a job to its end, with neither output nor input.
    pub fn new(job: JobId, tells: fn(EventKind) -> bool) -> Self {
        Self {
            job,
            printing: None,
            tells,
            since_ms: 0,
            waits_since_ms: 0,
            input: None,
            interruption: None,
            to_the_end: true,
        }
    }

    /// Returns the job's exit status, if it has ended.
    pub async fn run(&self, client: &mut Client) -> Result<Option<i32>> {
        let job = self.job;
        let (output, input_wanted) = (self.printing.as_ref().map(|_| 0), self.input.map(|_| 0));
        let mut follow =
            Follow { job, output, input_wanted, wait: self.to_the_end, ..Follow::default() };
        let mut input = Input::new(self.input.unwrap_or_default(), self.interruption.clone());
        let shown = self.to_the_end.then(|| JobProgress::begin(client, job));
        // Why the job failed is told last, after the output that led up to it.
        let mut last_words = Vec::new();
        client.send(Request::Follow(follow.clone()));
        loop {
            let wants_input = input.is_wanted(follow.input_wanted);
            let heard = tokio::select! {
                heard = client.hear() => heard?,
                fragment = input.read(), if wants_input => {
                    send_input(client, job, fragment);
                    continue;
                }
            };
            let Heard::Reply(Reply::Update(mut update, revision)) = heard else {
                client.send(Request::Follow(follow.clone()));
                input.send_again(client, job);
                continue;
            };
            input.note_stored(update.input_stored);
            follow.advance(&update, &revision);
            update.events.retain(|event| (self.tells)(event.kind));
            last_words.extend(update.events.extract_if(.., |event| {
                matches!(event.kind, EventKind::Failed | EventKind::Cancelled)
            }));
            update.events.retain(|event| match event.kind {
                EventKind::ReplayDiffers => true,
                EventKind::Waiting => event.at_ms >= self.waits_since_ms,
                _ => event.at_ms >= self.since_ms,
            });
            let exit_code = update.exit_code;
            let is_last = exit_code.is_some() || (update.output.is_empty() && !self.to_the_end);
            if self.printing.is_some() || !update.events.is_empty() {
                let shown = self.show(update, revision, is_last, client).await?;
                follow.holds_beyond = shown.holds_text.then_some(revision.released);
                if shown.has_reconnected {
                    input.send_again(client, job);
                }
            }
            if is_last {
                drop(shown);
                progress::clear();
                last_words.iter().for_each(|Event { message, .. }| say(message));
                if let Some(printing) = &self.printing {
                    printing.close(client, job).await?;
                }
                return Ok(exit_code);
            }
            client.send(Request::Follow(follow.clone()));
        }
    }

    /// A pager may take its time, and meanwhile a new dispatcher must hear that the job's submitter
    /// is still there.
    async fn show(
        &self,
        update: Update,
        revision: Revision,
        is_last: bool,
        client: &mut Client,
    ) -> Result<Shown> {
        let (taken, mut has_reconnected) = (update.next_output, false);
        let (has_ended, printing) = (update.exit_code.is_some(), self.printing.clone());
        let mut showing = tokio::task::spawn_blocking(move || {
            tell_events(&update);
            let Some(printing) = printing else { return Ok(false) };
            printing.with_printer(|printer| {
                printer.print(&update.output, &revision)?;
                match update.exit_code {
                    Some(0) => printer.finish()?,
                    _ if is_last => printer.let_go()?,
                    _ => {}
                }
                Ok(printer.holds_text())
            })
        });
        loop {
            tokio::select! {
                holds_text = &mut showing => {
                    return Ok(Shown { holds_text: holds_text??, has_reconnected });
                }
                heard = client.hear(), if self.input.is_some() && !has_ended => {
                    heard?;
                    client.send(Request::Attend { job: self.job, taken });
                    has_reconnected = true;
                }
            }
        }
    }
}

struct Shown {
    holds_text: bool,
    /// The link was made again while the output was printed.
    has_reconnected: bool,
}

pub fn tell_events(update: &Update) {
    update.events.iter().for_each(|event| say(&event.message));
    if update.output_dropped {
        say("the job has printed more than is kept, so its oldest output is gone");
    }
}

/// An array's output is that of its tasks, in their order.
pub async fn show_output(
    client: &mut Client,
    id: JobId,
    follow: bool,
    printing: &Printing,
) -> Result<()> {
    let array = if id.task.is_none() { client.spec(id).await?.array } else { None };
    let Some(array) = array else { return show_one(client, id, follow, printing).await.map(drop) };
    let mut next = 0;
    for task in array.numbers.iter().take_while(|_| follow) {
        next = task + 1;
        let is_cancelled = show_one(client, id.with_task(task), true, printing).await?
            == Some(exit_status::CANCELLED);
        // Of an array that was cancelled, millions may never have begun.
        if is_cancelled && client.job(id).await?.state.has_ended() {
            break;
        }
    }
    for task in client.tasks(id).await?.split_off(&next).into_keys() {
        show_one(client, id.with_task(task), false, printing).await?;
    }
    Ok(())
}

async fn show_one(
    client: &mut Client,
    job: JobId,
    follow: bool,
    printing: &Printing,
) -> Result<Option<i32>> {
    let tells: fn(EventKind) -> bool = match follow {
        true => |kind| matches!(kind, EventKind::NewAttempt | EventKind::ReplayDiffers),
        false => |kind| kind == EventKind::ReplayDiffers,
    };
    let printing = Some(printing.clone());
    Following { printing, to_the_end: follow, ..Following::new(job, tells) }.run(client).await
}

/// Returns the job's exit status, once its files are fetched.
pub async fn until_ended(client: &mut Client, id: JobId, tells_all: bool) -> Outcome {
    let tells: fn(EventKind) -> bool = match tells_all {
        true => is_news,
        false => |kind| {
            matches!(kind, EventKind::Failed | EventKind::Cancelled | EventKind::ReplayDiffers)
        },
    };
    let status = Following::new(id, tells).run(client).await?.unwrap_or(exit_status::GAVE_UP);
    let spec = client.spec(id).await?;
    fetch::at_the_end(client, id, &spec).await?;
    Ok(status)
}

/// Whether one who follows a job is told of an event. A join changes only its speed, and a spawn is its own doing.
pub fn is_news(kind: EventKind) -> bool {
    !matches!(kind, EventKind::GroupJoined | EventKind::Spawned)
}
