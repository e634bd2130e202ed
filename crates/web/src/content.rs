//! What each address of the page shows.

use std::collections::VecDeque;
use std::path::PathBuf;

use anyhow::{Context, Result};
use axum::http::{StatusCode, Uri, header};
use axum::response::{Html, IntoResponse, Response};
use cmde_client::Client;
use cmde_client::outcome::Failure;
use cmde_protocol::JobId;
use cmde_protocol::timeline::TimelineEvent;
use tokio::sync::{mpsc, oneshot};

use crate::access::parameter;
use crate::view::timeline::Timeline;
use crate::view::{cluster, job, metrics};

const OUTPUT_BYTES: usize = 8 << 10;
const OUTPUT_LINES: usize = 15;
const TIMELINES_KEPT: usize = 4;
/// A longer timeline is read afresh, without what the dispatcher has dropped.
const TIMELINE_EVENTS_KEPT: usize = 200_000;

#[derive(Clone, Copy)]
pub enum Page {
    Cluster,
    Job(JobId),
    Metrics,
    Unknown,
}

pub fn refusal(status: StatusCode, cause: impl std::fmt::Display) -> Response {
    (status, format!("{cause}\n")).into_response()
}

/// One task asks the dispatcher, so that a browser which hangs up leaves no reply for the next to take.
#[derive(Clone)]
pub struct Source(mpsc::Sender<(Page, Uri, oneshot::Sender<Response>)>);

struct Asker {
    state: PathBuf,
    client: Option<Client>,
    /// The timeline that was shown last comes last.
    timelines: VecDeque<(JobId, Vec<(u64, TimelineEvent)>)>,
}

impl Source {
    pub fn start(state: PathBuf) -> Self {
        let (sender, mut questions) = mpsc::channel::<(Page, Uri, oneshot::Sender<Response>)>(1);
        tokio::task::spawn_local(async move {
            let mut asker = Asker { state, client: None, timelines: VecDeque::new() };
            while let Some((page, uri, reply)) = questions.recv().await {
                let _ = reply.send(asker.answer(page, &uri).await.unwrap_or_else(|error| {
                    match error.is::<Failure>() {
                        true => refusal(StatusCode::NOT_FOUND, error),
                        false => refusal(StatusCode::SERVICE_UNAVAILABLE, error),
                    }
                }));
            }
        });
        Self(sender)
    }

    pub async fn answer(self, page: Page, uri: Uri) -> Response {
        let (reply, answer) = oneshot::channel();
        let _ = self.0.send((page, uri, reply)).await;
        answer.await.unwrap_or_else(|error| refusal(StatusCode::INTERNAL_SERVER_ERROR, error))
    }
}

impl Asker {
    /// The link is kept only if all goes well, since a reply may be left on it otherwise.
    async fn answer(&mut self, page: Page, uri: &Uri) -> Result<Response> {
        let mut client = match self.client.take() {
            Some(client) => client,
            None => Client::connect(&self.state)
                .await
                .ok()
                .context("the dispatcher does not answer yet")?,
        };
        let number =
            |key: &str| parameter(uri, key).and_then(|text| text.parse().ok()).unwrap_or(0);
        let answer = match page {
            Page::Cluster => Html(cluster::page(client.status(None).await?, number).into_string())
                .into_response(),
            Page::Job(id) => self.job(&mut client, id, number("from")).await?,
            Page::Metrics => {
                let text = metrics::text(&client.status(None).await?)?;
                ([(header::CONTENT_TYPE, metrics::CONTENT_TYPE)], text).into_response()
            }
            Page::Unknown => {
                refusal(StatusCode::NOT_FOUND, "the pages are /, /jobs/ID and /metrics")
            }
        };
        self.client = Some(client);
        Ok(answer)
    }

    async fn job(&mut self, client: &mut Client, id: JobId, first: usize) -> Result<Response> {
        let jobs = client.status(Some(id)).await?.jobs;
        let (status, tasks) = jobs.split_first().context("the dispatcher gave a strange answer")?;
        let known = self.timelines.iter().position(|(job, timeline_events)| {
            *job == id && timeline_events.len() < TIMELINE_EVENTS_KEPT
        });
        let (_, mut timeline_events) =
            known.and_then(|place| self.timelines.remove(place)).unwrap_or_default();
        client.extend_timeline(id, &mut timeline_events).await?;
        let timeline = Timeline::new(status, &timeline_events);
        let page = job::page(status, tasks, &timeline, &end_of_output(client, id).await?, first);
        self.timelines.push_back((id, timeline_events));
        self.timelines.drain(..self.timelines.len().saturating_sub(TIMELINES_KEPT));
        Ok(Html(page.into_string()).into_response())
    }
}

async fn end_of_output(client: &mut Client, id: JobId) -> Result<String> {
    let end = client.output(id, u64::MAX, u64::MAX).await?.0.next_output;
    let pieces =
        client.output(id, end.saturating_sub(OUTPUT_BYTES as u64), u64::MAX).await?.0.output;
    let bytes = Vec::from_iter(pieces.into_iter().flat_map(|(_, text)| text));
    let text = String::from_utf8_lossy(&bytes[bytes.len().saturating_sub(OUTPUT_BYTES)..]);
    let lines = Vec::from_iter(text.lines());
    Ok(lines[lines.len().saturating_sub(OUTPUT_LINES)..].join("\n"))
}
