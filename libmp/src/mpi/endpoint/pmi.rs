//! Asking the dispatcher. Its reply is a determinant.

use cmde_mailbox::RankSide;
use cmde_protocol::codec;
use cmde_protocol::outbound::Outbound;
use cmde_protocol::pmi::{Call, Reply, Request};
use xxhash_rust::xxh3::xxh3_64;

use super::{Endpoint, Interrupted, Payload, post};
use crate::engine::Sink;

#[derive(Clone)]
pub struct Asking {
    serial: u32,
    encoded: Vec<u8>,
    /// The endpoint's count of reminders when it was last posted.
    posted_at: Option<u64>,
}

impl<S: Sink + Payload, M: RankSide> Endpoint<S, M> {
    pub fn begin_asking(&mut self, call: Call) -> Asking {
        // By this the journal knows that the rank may have peers from now on.
        self.engine.count_request();
        self.mailbox.set_requests(self.engine.requests_made());
        self.pmi_requests += 1;
        let serial = self.pmi_requests;
        Asking { serial, encoded: codec::encode(&Request { serial, call }), posted_at: None }
    }

    /// Makes the request, or repeats it, if there is no reply yet.
    pub fn look_for_reply(&mut self, asking: &mut Asking) -> Option<Reply> {
        let (log, hash) = (&mut self.engine.determinant_log, xxh3_64(&asking.encoded));
        let reply = log.recall_reply(hash).or_else(|| {
            let (serial, reply) = self.mailbox.reply();
            (serial == asking.serial).then_some(reply).inspect(|reply| log.log_reply(hash, *reply))
        });
        self.flush();
        if reply.is_none() && asking.posted_at.replace(self.reminders) != Some(self.reminders) {
            post(&mut self.mailbox, &Outbound::Request(&asking.encoded));
        }
        reply
    }
}

impl Endpoint {
    pub fn await_reply(&mut self, asking: &mut Asking) -> Result<Reply, Interrupted> {
        self.block(|endpoint| endpoint.look_for_reply(asking), Self::take_in)
    }
}
