//! Copying a job's stored output to the files that it has named. An executor writes them, a page at a
//! time, since it has the job's directory and rights. The job ends only when they are whole.
//!
//! A page that appends is stored as unanswered before it is sent. If no answer comes, the next page
//! looks for its text, so that nothing is appended twice. A page that cuts is repeated as it was.

use std::collections::BTreeMap;
use std::path::Path;

use cmde_protocol::limits::KIB;
use cmde_protocol::output::{LEASE_MS, Page, PageTask};
use cmde_protocol::{ComponentId, JobId, LinkId};

use crate::machine::{Job, Membership, Send};

/// Less than this waits for the next tick.
const FULL_PAGE_BYTES: u64 = 256 * KIB as u64;

#[derive(Default)]
struct Transcript {
    /// The page that is being written: its serial and its link.
    under_way: Option<(u64, LinkId)>,
    /// The executor that writes the pages.
    writer: Option<ComponentId>,
    /// The link of the last answer, and the executor's time in it.
    lease: Option<(LinkId, u64)>,
    /// Until then, an earlier writer may write without looking whether the files have changed.
    leased_until_ms: u64,
    /// The last page only reported, and the next has to follow within its lease.
    is_unconfirmed: bool,
    has_failed: bool,
}

impl Job {
    /// What runs in a private directory gets its files from `cmde fetch`.
    pub fn has_files_to_write(&self) -> bool {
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
            None => PageTask::Append { is_last: self.record.closing().is_some() },
        }
    }
}

pub struct Transcripts {
    by_job: BTreeMap<JobId, Transcript>,
    last_serial: u64,
}

impl Transcripts {
    pub fn new(now_ms: u64) -> Self {
        // The serials are above all that an earlier dispatcher has sent.
        Self { by_job: BTreeMap::new(), last_serial: now_ms << 16 }
    }

    /// The job has begun, under this dispatcher or an earlier one.
    pub fn open(&mut self, job: &Job, now_ms: u64) {
        if job.has_files_to_write() {
            let fresh = Transcript { leased_until_ms: now_ms + LEASE_MS, ..Transcript::default() };
            self.by_job.entry(job.id()).or_insert(fresh);
        }
    }

    pub fn close(&mut self, id: JobId) {
        self.by_job.remove(&id);
    }

    pub fn is_open(&self, id: JobId) -> bool {
        self.by_job.contains_key(&id)
    }

    pub fn jobs(&self) -> Vec<JobId> {
        self.by_job.keys().copied().collect()
    }

    /// An executor on which a rank has ended is known to see the job's directory.
    pub fn note_writer(&mut self, id: JobId, executor: ComponentId) {
        if let Some(transcript) = self.by_job.get_mut(&id) {
            transcript.writer.get_or_insert(executor);
        }
    }

    /// What the job's next page is to do, if one is due. Fails with the cause if its files can never be whole.
    pub fn due_task(
        &self,
        job: &Job,
        members: &Membership,
        now_ms: u64,
        is_tick: bool,
    ) -> Result<Option<PageTask>, &'static str> {
        let transcript = &self.by_job[&job.id()];
        let link = transcript.writer.and_then(|writer| members.link_of(writer));
        if transcript.under_way.is_some_and(|(_, sent_on)| Some(sent_on) == link)
            || (transcript.has_failed && !is_tick)
        {
            return Ok(None);
        }
        let (task, output, offset) =
            (job.next_page_task(), &job.record.output, job.record.files.bookmark.offset);
        let is_due = match task {
            PageTask::Append { .. } if offset < output.start.offset => {
                return Err("lacks output that is no longer stored");
            }
            PageTask::Append { is_last: false } => {
                let is_hurried = is_tick || transcript.is_unconfirmed;
                output.end.offset - offset >= if is_hurried { 1 } else { FULL_PAGE_BYTES }
            }
            PageTask::Find => transcript.leased_until_ms <= now_ms,
            _ => true,
        };
        Ok(is_due.then_some(task))
    }

    /// `able` are the executors that could run the job. `None` if no writer has a link.
    pub fn page(
        &mut self,
        job: &mut Job,
        task: PageTask,
        able: Vec<ComponentId>,
        members: &Membership,
    ) -> Option<Send> {
        let (id, record, transcript) = (job.id(), &job.record, self.by_job.get_mut(&job.id())?);
        let own = record.ranks.first().and_then(|rank| rank.executor);
        let mut writers = own.into_iter().chain(transcript.writer).chain(able);
        let (writer, link) = writers.find_map(|writer| Some((writer, members.link_of(writer)?)))?;
        let names = job.spec.transcript_names(id)?;
        let bookmark = record.files.bookmark.clone();
        let output = match task {
            PageTask::Append { .. } => bookmark.offset..record.output.end.offset,
            PageTask::Find => record.files.unanswered.clone().unwrap_or_default(),
            PageTask::Open | PageTask::Withdraw { .. } => 0..0,
        };
        self.last_serial += 1;
        let serial = self.last_serial;
        let page = Page {
            job: id,
            serial,
            paths: names.map(|name| Path::new(&job.spec.directory).join(name).into()),
            bookmark,
            task,
            appends: job.spec.conduct.appends,
            output: Vec::new(),
            next_offset: output.end,
            lease_from_ms: transcript.lease.filter(|(on, _)| *on == link).map(|(_, at_ms)| at_ms),
        };
        match task {
            PageTask::Append { .. } if !output.is_empty() => {
                job.edit().files.unanswered = Some(output.clone())
            }
            PageTask::Withdraw { to, rollbacks } => {
                job.edit().files.cutting = Some((to, rollbacks))
            }
            _ => {}
        }
        (transcript.under_way, transcript.writer) = (Some((serial, link)), Some(writer));
        Some(Send::Page { link, output, page: Box::new(page) })
    }

    /// `reached` is the offset up to which the page has written, unless it has failed, and `at_ms` the
    /// writer's time. If the answer is to the page that is under way, returns whether the one before had failed.
    pub fn note_answer(
        &mut self,
        job: &Job,
        page: (u64, LinkId),
        reached: Option<u64>,
        at_ms: u64,
        now_ms: u64,
    ) -> Option<bool> {
        let transcript = self.by_job.get_mut(&job.id())?;
        let (_, link) = transcript.under_way.take_if(|under_way| *under_way == page)?;
        (transcript.lease, transcript.leased_until_ms) = (Some((link, at_ms)), now_ms + LEASE_MS);
        if let Some(offset) = reached {
            transcript.is_unconfirmed = offset <= job.record.files.bookmark.offset;
        }
        Some(std::mem::replace(&mut transcript.has_failed, reached.is_none()))
    }
}
