//! Copying a job's stored output to the files that it has named. An executor writes them, a page at a
//! time, since it has the job's directory and rights. The job ends only when they are whole.

use std::path::Path;

use cmde_protocol::job::exit_status;
use cmde_protocol::status::{EventKind, JobState};
use cmde_protocol::terminal::{Bookmark, Page};
use cmde_protocol::{ComponentId, JobId, LinkId};

use super::{Dispatcher, Job, Send};

#[derive(Default)]
pub(super) struct Transcript {
    /// The page that is being written: its serial, its link, and the end of the output if the job was over.
    under_way: Option<(u64, LinkId, Option<u64>)>,
    scribe: Option<ComponentId>,
    has_files: bool,
    has_failed: bool,
}

impl Job {
    /// What runs in a private directory gets its files from `cmde fetch`.
    pub(super) fn transcript(&self) -> Option<(JobId, Transcript)> {
        let is_wanted = self.spec.transcript.is_some() && self.spec.inputs.is_none();
        (is_wanted && self.array.is_none()).then(|| (self.record.id, Transcript::default()))
    }
}

impl Dispatcher {
    fn link_of(&self, component: ComponentId) -> Option<LinkId> {
        self.presence.get(&component)?.link
    }

    /// While a job runs, its files are brought up to date at each tick.
    pub(super) fn serve_transcripts(&mut self, is_tick: bool) {
        for id in Vec::from_iter(self.transcripts.keys().copied()) {
            let (Job { record, spec, .. }, transcript) = (&self.jobs[&id], &self.transcripts[&id]);
            let link = transcript.scribe.and_then(|scribe| self.link_of(scribe));
            let (Bookmark { offset, lengths }, is_last) =
                (record.transcribed, record.closing.is_some());
            let has_news = offset < record.output_end || !transcript.has_files;
            if transcript.under_way.is_some_and(|(_, sent_on, _)| Some(sent_on) == link)
                || !(is_last || (is_tick && has_news))
            {
                continue;
            }
            let own = record.ranks.first().and_then(|rank| rank.executor);
            let any = self.demand(id).executors;
            let able = own.into_iter().chain(transcript.scribe).chain(any);
            let scribe =
                able.filter_map(|executor| Some((executor, self.link_of(executor)?))).next();
            let (Some((scribe, link)), Some(names)) = (scribe, spec.transcript_names(id)) else {
                continue;
            };
            self.last_page += 1;
            let (serial, end) = (self.last_page, record.output_end);
            let paths = names.map(|name| Path::new(&spec.directory).join(name).into());
            let page = Page {
                job: id,
                serial,
                paths,
                lengths,
                output: Vec::new(),
                next_offset: end,
                is_last,
            };
            let output = offset.max(record.output_start)..end;
            self.ready.sends.push(Send::Page { link, output, page: Box::new(page) });
            self.transcripts.entry(id).and_modify(|transcript| {
                transcript.under_way = Some((serial, link, is_last.then_some(end)));
                transcript.scribe = Some(scribe);
            });
        }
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
        outcome: Result<Bookmark, String>,
    ) {
        let Some(transcript) = self.transcripts.get_mut(&id) else { return };
        let Some((.., end)) =
            transcript.under_way.take_if(|&mut (sent, on, _)| (sent, on) == (serial, link))
        else {
            return;
        };
        transcript.has_files = outcome.is_ok();
        let is_news = !std::mem::replace(&mut transcript.has_failed, outcome.is_err());
        let (now_ms, job) = (self.now_ms, self.job(id));
        match (outcome, job.record.closing.filter(|_| end.is_some())) {
            (Ok(bookmark), Some((state, exit_code))) if Some(bookmark.offset) >= end => {
                self.retire(id, state, exit_code)
            }
            // Stored with the job's next change, since an older one would do as well.
            (Ok(bookmark), _) => job.record.transcribed = bookmark,
            (Err(cause), closing) => {
                let message = format!(
                    "its output cannot be written to {cause}; `cmde logs {id}` has all of it"
                );
                match closing {
                    None if is_news => _ = job.note(now_ms, EventKind::Warning, message),
                    None => {}
                    Some((state, exit_code)) => {
                        job.note(now_ms, EventKind::Failed, message.clone());
                        job.edit().reason.get_or_insert(message);
                        match state {
                            JobState::Completed => {
                                self.retire(id, JobState::Failed, exit_status::GAVE_UP)
                            }
                            state => self.retire(id, state, exit_code),
                        }
                    }
                }
            }
        }
    }

    /// The stored output has been cut back, so the files are compared with it from their start.
    pub(super) fn restart_transcript(&mut self, id: JobId) {
        self.transcripts.entry(id).and_modify(|transcript| transcript.under_way = None);
        self.job(id).edit().transcribed = Bookmark::default();
    }
}
