//! The dispatcher's shell, and a database that outlives it.

use std::collections::BTreeMap;
use std::ops::Range;

use bytes::Bytes;
use cmde_dispatcher::Settings;
use cmde_dispatcher::machine::{Change, Dispatcher, Send, Stored};
use cmde_dispatcher::records::JobRecord;
use cmde_protocol::channel::{Entry, Request, RequestBody, Source};
use cmde_protocol::control::Order;
use cmde_protocol::job::JobSpec;
use cmde_protocol::output::PageTask;
use cmde_protocol::terminal::Stream;
use cmde_protocol::timeline::What;
use cmde_protocol::{Frame, IncarnationNumber, Message, client};

use crate::checkers;
use crate::network::{Peer, Signal, Target, targets};
use crate::scenario::TIMEOUT_MS;
use crate::world::{Machine, NodeId, World};

/// For one job.
#[derive(Default)]
pub struct Database {
    pub stored: Stored,
    spec: Option<JobSpec>,
    /// By the offset of its end.
    pub output: BTreeMap<u64, Bytes>,
    input: BTreeMap<u64, Bytes>,
}

impl Database {
    pub fn job(&self) -> Option<&JobRecord> {
        self.stored.jobs.first().map(|(record, _)| record)
    }

    fn output(&self, offsets: Range<u64>, hidden: Range<u64>) -> Vec<(Stream, Bytes)> {
        let is_wanted = |last: u64| offsets.contains(&last) && !hidden.contains(&last);
        let rows = self.output.range(offsets.start..).filter(|(end, _)| is_wanted(*end - 1));
        rows.map(|(_, text)| (Stream::Stdout, text.clone())).collect()
    }

    fn apply(&mut self, change: Change) {
        match change {
            Change::Cluster(cluster) => self.stored.cluster = cluster,
            Change::Submit(_, spec) => {
                assert!(self.spec.replace(*spec).is_none(), "the job was queued twice")
            }
            Change::Job(record) => self.stored.jobs = vec![(*record, None)],
            Change::Output { offset, text, .. } => {
                drop(self.output.insert(offset + text.len() as u64, text))
            }
            Change::DropOutput { offsets, .. } => {
                self.output.retain(|&end, _| end <= offsets.start || end > offsets.end)
            }
            Change::Savepoint(savepoint) => self.stored.savepoints.push(*savepoint),
            Change::DropSavepoint(id) => {
                self.stored.savepoints.retain(|savepoint| savepoint.id != id)
            }
            Change::Input { fragment, run, .. } => drop(self.input.insert(fragment, run)),
            Change::DropInput(_) => self.input.clear(),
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
        let mut stored = self.database.stored.clone();
        for (record, spec) in &mut stored.jobs {
            *spec = self.database.spec.clone().filter(|_| !record.has_ended());
        }
        let settings = Settings { allows_chaos: false, timeout_ms: TIMEOUT_MS };
        let dispatcher =
            Dispatcher::new(stored, self.join(node, Vec::new()), settings, self.now_ms);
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
            _ => {}
        }
        self.tick_by(node, self.now_ms);
    }

    fn store_and_send(&mut self, node: NodeId, dispatcher: &mut Dispatcher) {
        let ready = dispatcher.ready();
        dispatcher.check_invariants();
        let has_changed = !ready.changes.is_empty();
        for change in ready.changes {
            if let Change::TimelineEvents { timeline_events, .. } = &change {
                for event in timeline_events {
                    if let What::WentBack { cause: Some(cause), .. } = &event.what {
                        checkers::setback_is_excused(self, cause);
                    }
                }
            }
            self.database.apply(change);
        }
        if has_changed {
            checkers::read_events(self);
        }
        self.keep_links(node, targets(dispatcher.rings()));
        for send in ready.sends {
            match send {
                Send::Link(link, frame) => self.send(node, Peer::Accepted(link), frame),
                Send::ChannelMemory(server, frame) => self.send_to_server(node, server, frame),
                Send::Close(link) => self.close(node, link),
                Send::Suffer(_) => unreachable!("the simulator injects its own faults"),
                Send::Update { link, output, hidden, mut update, revision, .. } => {
                    update.output = self.database.output(output, hidden);
                    self.send(node, Peer::Accepted(link), client::Reply::Update(update, revision));
                }
                Send::Page { link, output, mut page } => {
                    if page.task == PageTask::Find {
                        self.mark("an unanswered page was looked for");
                    }
                    page.output = self.database.output(output, 0..0);
                    self.send(node, Peer::Accepted(link), Order::Transcribe(page));
                }
                Send::Input { server, channel, term, fragments, .. } => {
                    for run in self
                        .database
                        .input
                        .range(fragments)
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
