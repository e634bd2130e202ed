//! The user: submits the jobs, follows the main one, feeds its input, and now and then gives a command.

use bytes::Bytes;
use cmde_protocol::client::{Follow, Reply, Request, Update};
use cmde_protocol::job::JobSpec;
use cmde_protocol::output::Revision;
use cmde_protocol::{Frame, JobId, Message};

use crate::network::{Peer, Signal, Target};
use crate::world::{Event, NodeId, World};

pub const MAIN_JOB: JobId = JobId::new(1);
const DISPATCHER: Peer = Peer::Dialled(Target::Dispatcher);
const INPUT_FRAGMENT_BYTES: usize = 16;

#[derive(Default)]
pub struct Client {
    follow: Option<Follow>,
    /// Repeated on each new link, until it is answered.
    pub command: Option<Request>,
    owes_resume: Option<JobId>,
    input_stored: u64,
    input_sent: u64,
}

impl Client {
    pub fn is_free(&self) -> bool {
        self.follow.is_some() && self.command.is_none() && self.owes_resume.is_none()
    }
}

impl World {
    pub fn give_command(&mut self, client: &mut Client, command: Request) {
        self.send(self.client, DISPATCHER, client.command.insert(command).clone());
    }

    pub fn client_hears(&mut self, node: NodeId, client: &mut Client, signal: Signal) {
        let reply = match signal {
            Signal::Frame(Frame { message: Message::ClientReply(reply), .. }) => reply,
            Signal::Up => return self.repeat_requests(node, client),
            Signal::Down { .. } => return,
            Signal::Frame(frame) => unreachable!("the client was sent {frame:?}"),
        };
        match reply {
            Reply::Submitted(job) if client.follow.is_none() => {
                let input_wanted = self.scenario.spec.attached.then_some(0);
                client.follow = Some(Follow {
                    job,
                    output: Some(0),
                    input_wanted,
                    wait: true,
                    ..Follow::default()
                });
                self.repeat_requests(node, client);
            }
            Reply::Update(update, revision) => self.take_update(node, client, update, revision),
            Reply::Done | Reply::Failed(_) | Reply::Refused(_) => {
                if let Some(Request::Suspend(job)) = client.command.take() {
                    client.owes_resume = Some(job);
                    self.nodes[node].tick_at_ms = 0;
                    self.soon(1_500, node, Event::Tick);
                }
            }
            Reply::Submitted(_) | Reply::Notice(_) => {}
            reply => unreachable!("the client has not asked for {reply:?}"),
        }
    }

    pub fn tick_client(&mut self, _: NodeId, client: &mut Client) {
        if let Some(job) = client.owes_resume.take() {
            self.give_command(client, Request::Resume(job));
        }
    }

    fn repeat_requests(&mut self, node: NodeId, client: &mut Client) {
        let submit = |(ticket, spec): (u64, &JobSpec)| Request::Submit {
            spec: Box::new(spec.clone()),
            ticket,
        };
        let mut requests = match client.follow.clone() {
            None => vec![submit((1, &self.scenario.spec))],
            Some(follow) => (2..)
                .zip(&self.scenario.others)
                .map(submit)
                .chain([Request::Follow(follow)])
                .collect(),
        };
        requests.extend(client.command.clone());
        requests.into_iter().for_each(|request| self.send(node, DISPATCHER, request));
        client.input_sent = client.input_stored;
        self.feed_input(node, client);
    }

    fn take_update(
        &mut self,
        node: NodeId,
        client: &mut Client,
        update: Update,
        revision: Revision,
    ) {
        let Some(follow) = &mut client.follow else { return };
        self.let_outsider_append();
        let printer = &mut self.destinations.printer;
        printer.print(&update.output, &revision).expect("memory takes all output");
        if update.exit_code == Some(0) {
            printer.finish().expect("memory takes all output");
        }
        follow.advance(&update, &revision);
        follow.holds_beyond = printer.holds_text().then_some(revision.released);
        (client.input_stored, self.ledger.exit_code) = (update.input_stored, update.exit_code);
        if update.exit_code.is_none() {
            self.send(node, DISPATCHER, Request::Follow(follow.clone()));
            self.feed_input(node, client);
        }
    }

    fn feed_input(&mut self, node: NodeId, client: &mut Client) {
        let program = self.scenario.program.clone();
        let wanted = client.follow.as_ref().and_then(|follow| follow.input_wanted).unwrap_or(0);
        let fragments = program.input.chunks(INPUT_FRAGMENT_BYTES).chain([&[][..]]);
        for (fragment, bytes) in (0..wanted).zip(fragments).skip(client.input_sent as usize) {
            self.send(
                node,
                DISPATCHER,
                Frame::carrying(
                    Request::Input { job: MAIN_JOB, fragment },
                    Bytes::copy_from_slice(bytes),
                ),
            );
            client.input_sent = fragment + 1;
        }
    }
}
