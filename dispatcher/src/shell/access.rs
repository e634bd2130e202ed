//! What each caller may ask, by its role and its key.

use anyhow::Result;
use bytes::Bytes;
use cmde_protocol::access::{Admission, KeyId, Peer};
use cmde_protocol::client::{Reply, Request};
use cmde_protocol::control::{Join, Order, Report};
use cmde_protocol::{LinkId, Message, Role, staging};

use super::Shell;
use crate::requests;

impl Shell {
    pub(super) fn handle_call(
        &mut self,
        link: LinkId,
        peer: Peer,
        message: Message,
        payload: Bytes,
    ) {
        match message {
            Message::Admission(Admission::Apply { token, public_key, name })
                if peer == Peer::Guest =>
            {
                let now_ms = self.machine.now_ms();
                let answer =
                    self.registry.admit(&mut self.database, token, public_key, &name, now_ms);
                if answer.is_ok() {
                    self.announce_keys();
                }
                let refusal = |error: anyhow::Error| Admission::Refused(error.to_string());
                self.hub.send(link, answer.unwrap_or_else(refusal))
            }
            _ if peer == Peer::Guest => {
                let cause = "this caller has no certificate: join with a token from `cmde invite`";
                self.hub.send(link, Admission::Refused(cause.into()))
            }
            Message::Report(Report::Join(join)) if peer.may_be(join.role) => {
                if join.role != Role::Executor && join.role != Role::Client {
                    self.servers.insert(link);
                    self.hub.send(link, Order::Keys(self.registry.valid_keys()));
                }
                let key = peer.key().or(Some(KeyId::FOUNDER));
                self.machine.handle_report(link, Report::Join(Box::new(Join { key, ..*join })))
            }
            Message::Report(report) if !matches!(report, Report::Join(_)) => {
                self.machine.handle_report(link, report)
            }
            Message::ClientRequest(request) if peer.may_be(Role::Client) => {
                if let Some(reply) = self.handle_request(link, peer, request, payload) {
                    self.hub.send(link, reply)
                }
            }
            Message::ClientRequest(_) => {
                let cause = "these credentials are a component's, and not a user's: `cmde login` gives those";
                self.hub.send(link, Reply::refused(cause))
            }
            Message::StagingRequest(request) => {
                let reply = if self.may_use_staging(peer, &request) {
                    let call = (link, request, payload);
                    self.database.answer_staging(call, &mut self.leases, &self.machine)
                } else {
                    Err(anyhow::anyhow!("that job is not this caller's, or no longer is"))
                };
                let failure = |error: anyhow::Error| staging::Reply::Failed(error.to_string());
                self.hub.send(link, reply.unwrap_or_else(|error| failure(error).into()))
            }
            _ => self.hub.reset(link),
        }
    }

    /// `None` if the machine answers.
    fn handle_request(
        &mut self,
        link: LinkId,
        peer: Peer,
        mut request: Request,
        payload: Bytes,
    ) -> Option<Reply> {
        let account = peer.key().and_then(|key| self.registry.account(key));
        let (account, now_ms) = (account.as_deref(), self.machine.now_ms());
        if let Err(cause) = requests::authorise(&self.machine, &mut request, account) {
            return Some(Reply::refused(cause));
        }
        let outcome = match &request {
            Request::Invite(invitation) => {
                self.registry.invite(&mut self.database, invitation, now_ms)
            }
            Request::Members => Ok(Reply::Members(self.registry.list(now_ms))),
            Request::Revoke { id, with_members } => {
                self.revoke(id, *with_members).map(|()| Reply::Done)
            }
            _ => {
                let reply = requests::prepare(&self.database, &mut self.machine, &request, account);
                if reply.is_none() {
                    self.machine.handle_request(link, request, payload);
                }
                return reply;
            }
        };
        Some(outcome.unwrap_or_else(|error| Reply::refused(error.to_string())))
    }

    /// A chunk's name is its hash, so only one who has been told that can ask for it.
    fn may_use_staging(&self, peer: Peer, request: &staging::Request) -> bool {
        use staging::Request::{Deliver, Deliveries, Inputs};
        match (peer, request) {
            (Peer::Member(Role::Executor, key), Deliver(incarnation, _)) => {
                self.machine.is_held_by(*incarnation, key)
            }
            (Peer::Member(Role::Executor, key), Deliveries { of, .. } | Inputs(of)) => {
                self.machine.is_needed_by(*of, key)
            }
            (Peer::Member(Role::Client, _), Deliver(..)) => false,
            (Peer::Member(Role::Client, key), Deliveries { of, .. } | Inputs(of)) => self
                .registry
                .account(key)
                .is_none_or(|account| self.machine.is_owned_by(*of, &account)),
            _ => peer.may_be(Role::Executor) || peer.may_be(Role::Client),
        }
    }

    fn announce_keys(&mut self) {
        let keys = self.registry.valid_keys();
        self.servers.iter().for_each(|&link| self.hub.send(link, Order::Keys(keys.clone())));
        self.network.admit_only(keys);
    }

    fn revoke(&mut self, id: &str, with_members: bool) -> Result<()> {
        let of_a_component = id.parse().ok().and_then(|component| self.machine.key_of(component));
        let id = of_a_component.map_or(id.into(), |key| key.to_string());
        let revoked =
            self.registry.revoke(&mut self.database, &id, with_members, self.machine.now_ms())?;
        self.announce_keys();
        for key in revoked {
            tracing::info!("{key} has been revoked");
            self.machine.handle_revoked(key);
            let links = self.callers.iter().filter(|(_, peer)| peer.key() == Some(key));
            links.for_each(|(&link, _)| self.hub.reset(link));
        }
        Ok(())
    }

    /// An order that will take an executor to the servers comes after the pass for that.
    pub(super) fn send_pass_for(&mut self, link: LinkId, message: &Message) {
        let (attempt, savepoint) = match message {
            Message::Order(Order::Start(start)) => (start.incarnation.attempt, None),
            Message::Order(Order::Savepoint(incarnation, savepoint, _)) => {
                (incarnation.attempt, Some(*savepoint))
            }
            _ => return,
        };
        let holder = self.callers.get(&link).and_then(|peer| peer.key()).unwrap_or(KeyId::FOUNDER);
        if let Some(pass) =
            self.registry.keys.as_ref().and_then(|keys| keys.pass(holder, attempt, savepoint))
        {
            self.hub.send(link, pass);
        }
    }
}
