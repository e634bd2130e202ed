//! What must hold of the decoders for any bytes. A checksum would stop nearly all input at the
//! door, so each function also takes its bytes as a bare body. Each panics if something is amiss.

use std::io;

use bytes::Bytes;
use cmde_channel_memory::{Action, ChannelMemory, Spill, Spilled};
use cmde_executor::Manifest;
use cmde_protocol::channel::{Request, RequestBody};
use cmde_protocol::codec::{self, HEADER_BYTES, Header};
use cmde_protocol::control::{Order, Welcome};
use cmde_protocol::determinant::Determinant;
use cmde_protocol::fragment::{self, Envelope, Fragment, Gathering, Mark, Run};
use cmde_protocol::ring::{Copies, Holder, Opening, Plan};
use cmde_protocol::*;

pub fn read_frame(bytes: &[u8]) -> Result<Frame, codec::Error> {
    let (header, rest) = bytes.split_first_chunk::<HEADER_BYTES>().ok_or(codec::Error::Damaged)?;
    let header = Header::of_frame(header)?;
    let (body, payload) =
        rest.split_at_checked(header.body_bytes()).ok_or(codec::Error::Damaged)?;
    header.open_frame(body, Bytes::copy_from_slice(payload))
}

/// Whatever decodes is sent and read back the same. Returns it as it would be sent.
pub fn frame(mut bytes: &[u8]) -> Option<Vec<u8>> {
    let _ = read_frame(bytes);
    let message = codec::decode_next(&mut bytes).ok()?;
    let frame = Frame { message, payload: Bytes::copy_from_slice(bytes) };
    let sent = [&codec::seal_frame(&frame).ok()?, bytes].concat();
    assert_eq!(read_frame(&sent), Ok(frame));
    Some(sent)
}

/// Whatever decodes is stored and opened the same. Returns it as it would be stored.
pub fn image(mut bytes: &[u8]) -> Option<Vec<u8>> {
    let _ = Manifest::open(bytes);
    let manifest: Manifest = codec::decode_next(&mut bytes).ok()?;
    let stored = codec::seal(Manifest::FORMAT, &manifest, &[]);
    let opened = Manifest::open(&stored).expect("what was sealed opens");
    assert_eq!(codec::seal(Manifest::FORMAT, &opened, &[]), stored);
    Some(stored)
}

/// A request to a channel: who makes it, what it is, and its payload.
pub type Step = (u8, RequestBody, Payload);

/// Raw bytes, or else fragments of one of a few streams: its name, its first fragment, and their count.
pub type Payload = Result<Vec<u8>, (u8, u8, u8)>;

/// Reads runs, determinants, and steps. Returns the size of the log that the steps leave.
pub fn log(bytes: &[u8]) -> u64 {
    let raw = Bytes::copy_from_slice(bytes);
    if let Ok(runs) = fragment::runs(raw.clone()) {
        assert_eq!(runs.iter().flat_map(|run| run.bytes.to_vec()).collect::<Vec<_>>(), bytes);
    }
    if let Ok(run) = Run::parse(raw) {
        assert_eq!(run.select(run.numbers()), Some(run));
    }
    let (mut determinants, mut steps) = (bytes, bytes);
    while codec::decode_next::<Determinant>(&mut determinants).is_ok() {}
    apply(std::iter::from_fn(|| codec::decode_next(&mut steps).ok()).collect())
}

struct NoDisk;

impl Spill for NoDisk {
    fn store(&mut self, _: &[u8]) -> io::Result<Box<dyn Spilled>> {
        Err(io::ErrorKind::StorageFull.into())
    }
}

fn fragments((stream, first, count): (u8, u8, u8)) -> Bytes {
    let (mut mark, payload) = (Mark::default(), &[stream]);
    let envelope =
        Envelope { source: (stream % 4).into(), message_bytes: 1, ..Envelope::default() };
    let all =
        std::iter::repeat_with(|| Fragment { header: mark.extend(envelope, 0, payload), payload });
    let mut chosen = all.skip((first % 32).into()).take((count % 8).into());
    let Some(mut gathering) = chosen.next().map(Gathering::new) else { return Bytes::new() };
    chosen.for_each(|fragment| gathering.push(fragment));
    gathering.finish().bytes
}

/// Gives the steps to a primary, which gets a second mirror half-way. All copies must end alike.
pub fn apply(steps: Vec<Step>) -> u64 {
    let (attempt, id) = (AttemptId(1), |number| ComponentId { role: Role::ChannelMemory, number });
    let plan = |epoch: u64| {
        let holder = |number: u32| Holder {
            server: id(number),
            since: Epoch(number.max(1).into()),
            is_filled: true,
            is_leaving: false,
        };
        let copies = Copies {
            added: None,
            term: Epoch::FIRST,
            holders: (0..=epoch as u32).map(holder).collect(),
            opening: Opening::Empty,
        };
        Plan {
            attempt,
            epoch: Epoch(epoch),
            log_quota_bytes: 4 << 20,
            ignores_divergence: false,
            servers: Vec::new(),
            channels: vec![copies],
        }
    };
    let mut servers = [0, 1, 2].map(|number| {
        let mut server = ChannelMemory::new(Box::new(NoDisk));
        server.handle_order(Order::Welcome(Welcome {
            forgotten_jobs: 0..0,
            id: id(number),
            heartbeat_ms: 1,
            plans: vec![plan(1)],
            last_attempt: attempt,
        }));
        server
    });
    let half_way = steps.len() / 2;
    let requests = steps.into_iter().map(|(incarnation, body, payload)| {
        let channel = ChannelId { attempt, owner: Owner::Terminal };
        let request = Request {
            channel,
            term: Epoch::FIRST,
            incarnation: IncarnationNumber((incarnation % 4).into()),
            body,
        };
        Some(Frame::carrying(request, payload.map_or_else(fragments, Bytes::from)))
    });
    for (number, request) in requests.chain([None]).enumerate() {
        if number == half_way {
            servers.iter_mut().for_each(|server| server.handle_order(Order::Plan(plan(2))));
        }
        request.into_iter().for_each(|request| servers[0].handle_frame(LinkId(1), request));
        pass_copies(&mut servers);
    }
    let [primary, early, late] =
        servers.map(|server| server.footprints().map(|log| log.bytes).collect::<Vec<_>>());
    assert!(
        primary == early && primary == late,
        "copies of {primary:?}, {early:?} and {late:?} bytes"
    );
    primary[0]
}

fn pass_copies(servers: &mut [ChannelMemory; 3]) {
    loop {
        let actions = servers[0].take_actions();
        if actions.is_empty() {
            return;
        }
        for action in actions {
            let Action::ToMirror(id, copy) = action else { continue };
            let mirror = &mut servers[id.number as usize];
            mirror.handle_frame(LinkId(2), copy);
            for answer in mirror.take_actions() {
                if let Action::Send(_, Frame { message: Message::Mirror(answer), .. }) = answer {
                    servers[0].handle_answer(id, answer);
                }
            }
        }
    }
}
