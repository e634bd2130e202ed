//! Joins the state machine to the network.

use std::collections::HashMap;
use std::convert::Infallible;
use std::path::PathBuf;

use cmde_protocol::{Frame, LinkId, Message, Role};
use cmde_transport::{Credentials, Event, Listener, Member, MemberEvent, Servers};

use crate::machine::{Action, ChannelMemory};
use crate::spill::Disk;

struct Shell {
    member: Member,
    machine: ChannelMemory,
    mirrors: Servers,
    roles: HashMap<LinkId, Role>,
}

/// Runs a channel memory that spills to `directory`.
pub async fn serve(credentials: Credentials, listener: Listener, directory: PathBuf) -> Infallible {
    let mut shell = Shell {
        member: Member::new(credentials, listener.address.clone(), Some(listener), 0),
        machine: ChannelMemory::new(Box::new(Disk::new(directory))),
        mirrors: Servers::default(),
        roles: HashMap::new(),
    };
    loop {
        let event = shell.member.next().await;
        shell.handle(event);
        shell.act();
    }
}

impl Shell {
    fn handle(&mut self, event: MemberEvent) {
        match event {
            MemberEvent::Connected => self.member.join(Vec::new()),
            MemberEvent::Order(order) => {
                self.machine.handle_order(order);
                self.mirrors.keep(&mut self.member.hub, self.machine.mirror_servers());
            }
            MemberEvent::Peer(Event::Up(link, role)) => match self.mirrors.behind(link) {
                Some(server) => self.machine.handle_mirror_connected(server),
                None => self.roles.extend(role.map(|role| (link, role))),
            },
            MemberEvent::Peer(Event::Down(link)) => drop(self.roles.remove(&link)),
            MemberEvent::Peer(Event::Frame(link, Frame { message, payload })) => {
                match (message, self.roles.get(&link)) {
                    (
                        Message::ChannelRequest(request),
                        None | Some(Role::Executor | Role::Dispatcher),
                    ) => {
                        self.machine.handle_request(link, request, payload);
                    }
                    (Message::Mirror(message), None | Some(Role::ChannelMemory)) => {
                        self.machine.handle_mirror(link, message, payload)
                    }
                    _ => self.member.hub.reset(link),
                }
            }
        }
    }

    fn act(&mut self) {
        for action in self.machine.take_actions() {
            match action {
                Action::Send(link, frame) => self.member.hub.send(link, frame),
                Action::ToMirror(server, frame) => {
                    self.mirrors.send(&mut self.member.hub, server, frame)
                }
                Action::Report(report) => self.member.report(report),
                Action::Close(link) => self.member.hub.reset(link),
            }
        }
    }
}
