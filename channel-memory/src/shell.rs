//! Joins the state machine to the network.

use std::collections::{BTreeSet, HashMap};
use std::path::PathBuf;

use cmde_protocol::access::Peer;
use cmde_protocol::{AttemptId, Frame, LinkId, Message, Role};
use cmde_transport::{Enrolment, Event, Listener, Member, MemberEvent};

use crate::machine::{Action, ChannelMemory};
use crate::spill::Disk;

struct Shell {
    member: Member,
    machine: ChannelMemory,
    /// Those who have called, with the attempts that they have shown passes for.
    callers: HashMap<LinkId, (Peer, BTreeSet<AttemptId>)>,
}

/// Runs a channel memory that spills to `directory`, until it has been drained.
pub async fn serve(enrolment: Enrolment, listener: Listener, directory: PathBuf) {
    let mut shell = Shell {
        member: Member::new(enrolment, listener.address.clone(), Some(listener)),
        machine: ChannelMemory::new(Box::new(Disk::new(directory))),
        callers: HashMap::new(),
    };
    while !shell.member.may_end(shell.machine.holds_nothing()) {
        let event = shell.member.next().await;
        shell.handle(event);
        while let Some(event) = shell.member.try_next() {
            // What was meant for a link that has broken must not go out on the next.
            if !matches!(event, MemberEvent::Peer(Event::Frame(..))) {
                shell.act();
            }
            shell.handle(event);
        }
        shell.act();
    }
}

impl Shell {
    fn handle(&mut self, event: MemberEvent) {
        match event {
            MemberEvent::Connected => self.member.join(Vec::new()),
            MemberEvent::Order(order) => {
                self.machine.handle_order(order);
                self.member.channel_memories.keep(&mut self.member.hub, self.machine.peers());
            }
            MemberEvent::Disconnected => {}
            MemberEvent::Peer(Event::Up(link, peer)) => {
                match self.member.channel_memories.behind(link) {
                    Some(server) => self.machine.handle_connected(server),
                    None => drop(self.callers.insert(link, (peer, BTreeSet::new()))),
                }
            }
            MemberEvent::Peer(Event::Down(link)) => {
                self.callers.remove(&link);
                self.machine.handle_link_down(link);
            }
            MemberEvent::Peer(Event::Frame(link, frame)) => self.handle_frame(link, frame),
        }
    }

    fn handle_frame(&mut self, link: LinkId, frame: Frame) {
        let (machine, server) = (&mut self.machine, self.member.channel_memories.behind(link));
        match (&frame.message, server, self.callers.get_mut(&link)) {
            (Message::Mirror(answer), Some(from), _) => machine.handle_answer(from, answer.clone()),
            (Message::Mirror(_), _, Some((peer, _))) if peer.may_be(Role::ChannelMemory) => {
                machine.handle_frame(link, frame)
            }
            (Message::ChannelRequest(request), _, Some((peer, passed)))
                if peer.may_be(Role::Dispatcher) || passed.contains(&request.channel.attempt) =>
            {
                machine.handle_frame(link, frame)
            }
            // Its pass may have been forgotten.
            (Message::ChannelRequest(request), ..)
                if machine.has_ended(request.channel.attempt) => {}
            (Message::Pass(_), _, Some((Peer::Local, _))) => {}
            (Message::Pass(pass), _, Some((peer, passed)))
                if self.member.network.honours(*peer, pass) =>
            {
                passed.retain(|&attempt| !machine.has_ended(attempt));
                passed.insert(pass.attempt);
            }
            _ => self.member.hub.reset(link),
        }
    }

    fn act(&mut self) {
        for action in self.machine.take_actions() {
            match action {
                Action::Send(link, frame) => self.member.hub.send(link, frame),
                Action::ToMirror(server, frame) => {
                    self.member.channel_memories.send(&mut self.member.hub, server, frame)
                }
                Action::Report(report) => self.member.report(report),
                Action::Close(link) => self.member.hub.reset(link),
            }
        }
    }
}
