//! Joins the state machine to the network.

use std::collections::HashMap;
use std::path::PathBuf;

use cmde_protocol::{Frame, LinkId, Message, Role};
use cmde_transport::{Enrolment, Event, Listener, Member, MemberEvent};

use crate::machine::{Action, ChannelMemory};
use crate::spill::Disk;

struct Shell {
    member: Member,
    machine: ChannelMemory,
    roles: HashMap<LinkId, Role>,
}

/// Runs a channel memory that spills to `directory`, until it has been drained.
pub async fn serve(enrolment: Enrolment, listener: Listener, directory: PathBuf) {
    let mut shell = Shell {
        member: Member::new(enrolment, listener.address.clone(), Some(listener), 0),
        machine: ChannelMemory::new(Box::new(Disk::new(directory))),
        roles: HashMap::new(),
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
            MemberEvent::Peer(Event::Up(link, role)) => {
                match self.member.channel_memories.behind(link) {
                    Some(server) => self.machine.handle_connected(server),
                    None => self.roles.extend(role.map(|role| (link, role))),
                }
            }
            MemberEvent::Peer(Event::Down(link)) => {
                self.roles.remove(&link);
                self.machine.handle_link_down(link);
            }
            MemberEvent::Peer(Event::Frame(link, frame)) => self.handle_frame(link, frame),
        }
    }

    fn handle_frame(&mut self, link: LinkId, frame: Frame) {
        match (&frame.message, self.member.channel_memories.behind(link), self.roles.get(&link)) {
            (Message::Mirror(answer), Some(from), _) => {
                self.machine.handle_answer(from, answer.clone())
            }
            (Message::ChannelRequest(_), None, None | Some(Role::Executor | Role::Dispatcher))
            | (Message::Mirror(_), None, None | Some(Role::ChannelMemory)) => {
                self.machine.handle_frame(link, frame)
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
