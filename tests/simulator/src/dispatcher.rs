//! The dispatcher's shell, and a database that outlives it.

use std::collections::BTreeMap;
use std::ops::Range;

use bytes::Bytes;
use cmde_dispatcher::Settings;
use cmde_dispatcher::machine::{Change, Dispatcher, Send, Stored};
use cmde_dispatcher::records::{Cluster, JobRecord, Savepoint};
use cmde_protocol::channel::{Entry, Request, RequestBody, Source};
use cmde_protocol::control::Order;
use cmde_protocol::job::JobSpec;
use cmde_protocol::output::PageTask;
use cmde_protocol::step::Answer;
use cmde_protocol::terminal::Stream;
use cmde_protocol::timeline::What;
use cmde_protocol::{Frame, IncarnationNumber, JobId, Message, client};

use crate::checkers;
use crate::client::MAIN_JOB;
use crate::network::{Peer, Signal, Target, targets};
use crate::scenario::TIMEOUT_MS;
use crate::world::{Machine, NodeId, World};

#[derive(Default)]
pub struct Database {
    pub cluster: Cluster,
    pub jobs: BTreeMap<JobId, JobRecord>,
    pub savepoints: Vec<Savepoint>,
    specs: BTreeMap<JobId, JobSpec>,
    /// By the offset of its end.
    output: BTreeMap<(JobId, u64), Bytes>,
    input: BTreeMap<(JobId, u64), Bytes>,
}

impl Database {
    pub fn main_job(&self) -> Option<&JobRecord> {
        self.jobs.get(&MAIN_JOB)
    }

    pub fn whole_output(&self, job: JobId) -> Vec<u8> {
        self.output(job, 0..u64::MAX, 0..0).into_iter().flat_map(|(_, text)| text).collect()
    }

    fn output(&self, job: JobId, offsets: Range<u64>, hidden: Range<u64>) -> Vec<(Stream, Bytes)> {
        let is_wanted = |last: u64| offsets.contains(&last) && !hidden.contains(&last);
        let rows = self.output.range((job, offsets.start)..=(job, u64::MAX));
        rows.filter(|((_, end), _)| is_wanted(end - 1))
            .map(|(_, text)| (Stream::Stdout, text.clone()))
            .collect()
    }

    fn load(&self) -> Stored {
        let loaded = self.jobs.values().filter(|job| job.id.task.is_none() || !job.has_ended());
        let spec = |job: &JobRecord| self.specs.get(&job.id).filter(|_| !job.has_ended()).cloned();
        let jobs = loaded.map(|job| (job.clone(), spec(job))).collect();
        Stored { cluster: self.cluster.clone(), jobs, savepoints: self.savepoints.clone() }
    }

    fn apply(&mut self, change: Change) {
        match change {
            Change::Cluster(cluster) => self.cluster = cluster,
            Change::Submit(job, spec) => {
                assert!(
                    self.specs.values().all(|known| known.name != spec.name),
                    "a job was queued twice"
                );
                self.specs.insert(job, *spec);
            }
            Change::Job(record) => drop(self.jobs.insert(record.id, *record)),
            Change::Output { job, offset, text, .. } => {
                drop(self.output.insert((job, offset + text.len() as u64), text))
            }
            Change::DropOutput { job, offsets } => {
                self.output.retain(|&(of, end), _| of != job || !offsets.contains(&(end - 1)))
            }
            Change::Savepoint(savepoint) => self.savepoints.push(*savepoint),
            Change::DropSavepoint(id) => self.savepoints.retain(|savepoint| savepoint.id != id),
            Change::Input { job, fragment, run } => drop(self.input.insert((job, fragment), run)),
            Change::DropInput(job) => self.input.retain(|&(of, _), _| of != job),
            Change::TimelineEvents { .. } => {}
            Change::Purge(_)
            | Change::Key(_)
            | Change::DropKey(_)
            | Change::Chunk(..)
            | Change::DropChunk(_)
            | Change::Delivery(..) => unreachable!("the client never asks for that"),
        }
    }
}

impl World {
    pub fn start_dispatcher(&mut self, node: NodeId) {
        let settings = Settings { allows_chaos: false, timeout_ms: TIMEOUT_MS };
        let dispatcher = Dispatcher::new(
            self.database.load(),
            self.join(node, Vec::new()),
            settings,
            self.now_ms,
        );
        (self.dispatcher, self.nodes[node].machine) =
            (node, Machine::Dispatcher(Box::new(dispatcher)));
        self.tick_by(node, self.now_ms);
    }

    /// What arrives within one millisecond shares a transaction.
    pub fn dispatcher_hears(
        &mut self,
        node: NodeId,
        dispatcher: &mut Dispatcher,
        heard: Option<(Peer, Signal)>,
    ) {
        dispatcher.handle_time(self.now_ms);
        let Some(heard) = heard else { return self.store_and_send(node, dispatcher) };
        match heard {
            (Peer::Dialled(Target::Server(server, _)), Signal::Up) => {
                dispatcher.handle_channel_memory_connected(server)
            }
            (Peer::Accepted(link), Signal::Down { is_local }) => {
                dispatcher.handle_link_down(link, is_local)
            }
            (peer, Signal::Frame(Frame { message, payload })) => match (peer, message) {
                (Peer::Accepted(link), Message::Report(report)) => {
                    dispatcher.handle_report(link, report)
                }
                (Peer::Accepted(link), Message::ClientRequest(request)) => {
                    dispatcher.handle_request(link, request, payload)
                }
                (Peer::Dialled(_), Message::ChannelReply(reply)) => {
                    dispatcher.handle_channel_reply(reply, payload)
                }
                other => unreachable!("the dispatcher was sent {other:?}"),
            },
            // A caller is known by its first message, and a dialled link is made again.
            (Peer::Accepted(_), Signal::Up) | (Peer::Dialled(_), Signal::Down { .. }) => {}
            (Peer::Dialled(Target::Dispatcher), Signal::Up) => {
                unreachable!("it has dialled itself")
            }
        }
        self.tick_by(node, self.now_ms);
    }

    fn store_and_send(&mut self, node: NodeId, dispatcher: &mut Dispatcher) {
        let ready = dispatcher.ready();
        dispatcher.check_invariants();
        let mut setbacks = Vec::new();
        let unplaced = checkers::jobs_with_unplaced_ranks(self);
        for change in ready.changes {
            if let Change::TimelineEvents { job, timeline_events, .. } = &change {
                for event in timeline_events {
                    if let What::WentBack { cause: Some(cause), .. } = &event.what {
                        setbacks.push((*job, cause.clone(), unplaced.contains(job)));
                    }
                }
            } else if let Change::Job(record) = &change {
                checkers::read_record(self, record);
            }
            self.database.apply(change);
        }
        setbacks.into_iter().for_each(|(job, cause, was_unplaced)| {
            checkers::setback_is_excused(self, job, &cause, was_unplaced)
        });
        if self.database.cluster.members.iter().any(|member| dispatcher.is_avoided(member.id)) {
            self.mark_once("a channel memory was avoided");
        }
        self.keep_links(node, targets(dispatcher.channel_memories()));
        for send in ready.sends {
            match send {
                Send::Link(link, frame) => self.send(node, Peer::Accepted(link), frame),
                Send::ChannelMemory(server, frame) => self.send_to_server(node, server, frame),
                Send::Close(link) => self.close(node, link),
                Send::Suffer(_) => unreachable!("the simulator injects its own faults"),
                Send::Update { link, job, output, hidden, mut update, revision, step } => {
                    update.output = self.database.output(job, output, hidden);
                    let frame: Frame = match step {
                        None => client::Reply::Update(update, revision).into(),
                        Some((script, ticket, serial, _)) => Order::Step(
                            script,
                            Box::new(Answer { ticket, serial, outcome: Ok(update), step: None }),
                        )
                        .into(),
                    };
                    self.send(node, Peer::Accepted(link), frame);
                }
                Send::Page { link, output, mut page } => {
                    if page.task == PageTask::Find {
                        self.mark("an unanswered page was looked for");
                    }
                    page.output = self.database.output(page.job, output, 0..0);
                    self.send(node, Peer::Accepted(link), Order::Transcribe(page));
                }
                Send::Input { server, channel, term, job, fragments } => {
                    for run in self
                        .database
                        .input
                        .range((job, fragments.start)..(job, fragments.end))
                        .map(|(_, run)| run.clone())
                        .collect::<Vec<_>>()
                    {
                        let body = RequestBody::Log(Entry::Append {
                            source: Source::Input,
                            delivered: None,
                        });
                        let request =
                            Request { channel, term, incarnation: IncarnationNumber(0), body };
                        self.send_to_server(node, server, Frame::carrying(request, run));
                    }
                }
            }
        }
        self.tick_by(node, dispatcher.wake_at_ms());
    }
}
