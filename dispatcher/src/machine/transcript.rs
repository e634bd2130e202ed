//! Copying a job's stored output to the files that it has named. An executor writes them, a page at a
//! time, since it has the job's directory and rights. The job ends only when they are whole.
//!
//! A page that appends is stored as unanswered before it is sent. If no answer comes, the next page
//! looks for its text, so that nothing is appended twice. A page that cuts is repeated as it was.

use std::path::Path;

use cmde_protocol::limits::KIB;
use cmde_protocol::output::{Bookmark, LEASE_MS, Page, PageError, PageTask};
use cmde_protocol::status::EventKind;
use cmde_protocol::{ComponentId, JobId, LinkId};

use super::{Dispatcher, Job, Send};

/// Less than this waits for the next tick.
const FULL_PAGE_BYTES: u64 = 256 * KIB as u64;

#[derive(Default)]
pub(super) struct Transcript {
    /// The page that is being written: its serial and its link.
    under_way: Option<(u64, LinkId)>,
    scribe: Option<ComponentId>,
    /// The link of the last answer, and the executor's time in it.
    lease: Option<(LinkId, u64)>,
    /// Until then, an earlier scribe may write without looking whether the files have changed.
    leased_until_ms: u64,
    /// The last page only reported, and the next has to follow within its lease.
    is_unconfirmed: bool,
    has_failed: bool,
}

impl Job {
    /// What runs in a private directory gets its files from `cmde fetch`.
    pub(super) fn has_files_to_write(&self) -> bool {
        let is_wanted = self.spec.transcript.is_some() && self.spec.inputs.is_none();
        is_wanted && self.array.is_none() && self.record.files.failure.is_none()
    }

    fn next_page_task(&self) -> PageTask {
        let (files, output) = (&self.record.files, &self.record.output);
        let withdrawal = output.withdrawal_for(u64::MAX, files.bookmark.rollbacks);
        match files.cutting.or(withdrawal.map(|to| (to, output.rollbacks))) {
            _ if !files.bookmark.is_open => PageTask::Open,
            _ if files.unanswered.is_some() => PageTask::Find,
            Some((to, rollbacks)) => PageTask::Withdraw { to, rollbacks },
            None => PageTask::Append { is_last: self.record.closing.is_some() },
        }
    }
}

impl Dispatcher {
    fn link_of(&self, component: ComponentId) -> Option<LinkId> {
        self.presence.get(&component)?.link
    }

    /// The job has begun, under this dispatcher or an earlier one.
    pub(super) fn open_transcript(&mut self, id: JobId) {
        if self.jobs[&id].has_files_to_write() {
            let leased_until_ms = self.now_ms + LEASE_MS;
            let fresh = Transcript { leased_until_ms, ..Transcript::default() };
            self.transcripts.entry(id).or_insert(fresh);
        }
    }

    pub(super) fn serve_transcripts(&mut self, is_tick: bool) {
        for id in Vec::from_iter(self.transcripts.keys().copied()) {
            let (job, transcript) = (&self.jobs[&id], &self.transcripts[&id]);
            let link = transcript.scribe.and_then(|scribe| self.link_of(scribe));
            if transcript.under_way.is_some_and(|(_, sent_on)| Some(sent_on) == link)
                || (transcript.has_failed && !is_tick)
            {
                continue;
            }
            let (task, output) = (job.next_page_task(), &job.record.output);
            let offset = job.record.files.bookmark.offset;
            let is_due = match task {
                PageTask::Append { .. } if offset < output.start.offset => {
                    let cause = "lacks output that is no longer stored";
                    self.abandon_transcript(id, None, cause);
                    continue;
                }
                PageTask::Append { is_last: false } => {
                    let is_hurried = is_tick || transcript.is_unconfirmed;
                    output.end.offset - offset >= if is_hurried { 1 } else { FULL_PAGE_BYTES }
                }
                PageTask::Find => transcript.leased_until_ms <= self.now_ms,
                _ => true,
            };
            if is_due {
                self.send_page(id, task);
            }
        }
    }

    fn send_page(&mut self, id: JobId, task: PageTask) {
        let (Job { record, spec, .. }, transcript) = (&self.jobs[&id], &self.transcripts[&id]);
        let own = record.ranks.first().and_then(|rank| rank.executor);
        let linked = |executor| Some((executor, self.link_of(executor)?));
        let scribe = own.into_iter().chain(transcript.scribe).find_map(linked);
        let scribe = scribe.or_else(|| self.demand(id).executors.into_iter().find_map(linked));
        let (Some((scribe, link)), Some(names)) = (scribe, spec.transcript_names(id)) else {
            return;
        };
        let bookmark = record.files.bookmark.clone();
        let output = match task {
            PageTask::Append { .. } => bookmark.offset..record.output.end.offset,
            PageTask::Find => record.files.unanswered.clone().unwrap_or_default(),
            PageTask::Open | PageTask::Withdraw { .. } => 0..0,
        };
        self.last_page += 1;
        let serial = self.last_page;
        let page = Page {
            job: id,
            serial,
            paths: names.map(|name| Path::new(&spec.directory).join(name).into()),
            bookmark,
            task,
            output: Vec::new(),
            next_offset: output.end,
            lease_from_ms: transcript.lease.filter(|(on, _)| *on == link).map(|(_, at_ms)| at_ms),
        };
        match task {
            PageTask::Append { .. } if !output.is_empty() => {
                self.job(id).edit().files.unanswered = Some(output.clone())
            }
            PageTask::Withdraw { to, rollbacks } => {
                self.job(id).edit().files.cutting = Some((to, rollbacks))
            }
            _ => {}
        }
        self.ready.sends.push(Send::Page { link, output, page: Box::new(page) });
        self.transcripts.entry(id).and_modify(|transcript| {
            (transcript.under_way, transcript.scribe) = (Some((serial, link)), Some(scribe));
        });
    }

    /// The one that last had the job's first rank is known to see its directory.
    pub(super) fn note_scribe(&mut self, id: JobId, executor: ComponentId) {
        self.transcripts
            .entry(id)
            .and_modify(|transcript| _ = transcript.scribe.get_or_insert(executor));
    }

    pub(super) fn handle_transcribed(
        &mut self,
        link: LinkId,
        id: JobId,
        serial: u64,
        outcome: Result<Box<Bookmark>, PageError>,
        at_ms: u64,
    ) {
        let Some(transcript) = self.transcripts.get_mut(&id) else { return };
        if transcript.under_way.take_if(|page| *page == (serial, link)).is_none() {
            return;
        }
        let record = &self.jobs[&id].record;
        (transcript.lease, transcript.leased_until_ms) =
            (Some((link, at_ms)), self.now_ms + LEASE_MS);
        let is_news = !std::mem::replace(&mut transcript.has_failed, outcome.is_err());
        match outcome {
            Ok(bookmark) => {
                transcript.is_unconfirmed = bookmark.offset <= record.files.bookmark.offset;
                self.note_bookmark(id, *bookmark);
            }
            Err(PageError::Contradicted(name)) => {
                let cause = "cannot be put right, since another program has written to it after lines that must go";
                self.abandon_transcript(id, Some(name), cause);
            }
            Err(PageError::Failed(cause)) => {
                let message = format!(
                    "its output cannot be written to {cause}; `cmde logs {id}` has all of it"
                );
                if record.closing.is_some() {
                    self.fail_transcript(id, message);
                } else if is_news {
                    let now_ms = self.now_ms;
                    self.job(id).note(now_ms, EventKind::Warning, message);
                }
            }
        }
    }

    fn note_bookmark(&mut self, id: JobId, bookmark: Bookmark) {
        let (is_whole, record) = (bookmark.is_whole, self.job(id).edit());
        record.files.cutting.take_if(|(_, rollbacks)| *rollbacks <= bookmark.rollbacks);
        (record.files.bookmark, record.files.unanswered) = (bookmark, None);
        let (hidden, closing) = (std::mem::take(&mut record.output.hidden), record.closing);
        self.drop_output(id, hidden);
        if let Some((state, exit_code)) = closing.filter(|_| is_whole) {
            self.retire(id, state, exit_code);
        }
    }

    /// A file can never be right, so no more is written. The job goes on, and fails at its end.
    /// With no `name`, it may be either of them.
    pub(super) fn abandon_transcript(&mut self, id: JobId, name: Option<String>, cause: &str) {
        let name = name.unwrap_or_else(|| {
            let mut names =
                Vec::from_iter(self.jobs[&id].spec.transcript_names(id).into_iter().flatten());
            names.retain(|name| name != "/dev/null");
            names.dedup();
            names.join(" or ".as_ref()).display().to_string()
        });
        self.fail_transcript(
            id,
            format!("{name} {cause}: `cmde logs {id}` prints the job's output"),
        );
    }

    /// The text of the job's last page could not be read.
    pub fn handle_lost_output(&mut self, id: JobId, cause: String) {
        if self.transcripts.contains_key(&id) {
            self.fail_transcript(id, cause);
        }
    }

    fn fail_transcript(&mut self, id: JobId, message: String) {
        self.transcripts.remove(&id);
        let (now_ms, job) = (self.now_ms, self.job(id));
        job.edit().files.failure = Some(message.clone());
        match job.record.closing {
            Some((state, exit_code)) => self.close_without_files(id, state, exit_code),
            None => _ = job.note(now_ms, EventKind::Warning, message),
        }
    }
}
