//! Serves uploads and downloads, copies images from other servers when told to, and frees what the
//! dispatcher no longer lists.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;

use bytes::Bytes;
use cmde_protocol::access::{Pass, Peer};
use cmde_protocol::chaos::Way;
use cmde_protocol::control::{Order, Report};
use cmde_protocol::store::{ImageKey, Reply, Request};
use cmde_protocol::{Frame, Message, Role, Server};
use cmde_transport::{Enrolment, Link, Listener, Member, MemberEvent, Network, Stores};
use tokio::sync::{Semaphore, watch};
use tokio::task::JoinHandle;

use crate::bucket::TAKEN_OVER;
use crate::medium::Place;
use crate::store::{Lease, Store};

const COPIES_AT_ONCE: usize = 4;

/// Runs a checkpoint server until it has been drained.
pub async fn serve(enrolment: Enrolment, mut listener: Listener, place: Place) -> io::Result<()> {
    let cluster_name = enrolment.credentials.cluster_name();
    let store = tokio::task::spawn_blocking(move || Store::open(place, &cluster_name)).await??;
    let mut member = Member::new(enrolment, listener.address.clone(), None);
    let (list, listed) = watch::channel(Default::default());
    let peers = Stores { network: member.network.clone(), passes: Default::default(), listed };
    let turns = Arc::new(Semaphore::new(COPIES_AT_ONCE));
    let mut copies: BTreeMap<ImageKey, JoinHandle<()>> = BTreeMap::new();
    let mut trouble = store.trouble.subscribe();
    while !member.may_end(store.catalogue().is_empty()) {
        tokio::select! {
            link = listener.accept() => drop(tokio::spawn(serve_link(store.clone(), peers.network.clone(), link))),
            () = store.changed.notified() => {}
            _ = trouble.changed() => match trouble.borrow().clone() {
                Some(cause) if cause == TAKEN_OVER => return Err(io::Error::new(io::ErrorKind::ResourceBusy, cause)),
                cause => member.report(Report::DiskTrouble(cause)),
            },
            event = member.next() => match event {
                MemberEvent::Connected => {
                    member.join(Vec::new());
                    store.catalogue().tell_afresh();
                    trouble.mark_changed();
                }
                MemberEvent::Order(Order::LiveImages(live)) => store.collect(&live),
                MemberEvent::Order(Order::DamageChunk(hash)) => store.damage(hash).await,
                MemberEvent::Order(Order::Stores(stores)) => drop(list.send(stores)),
                MemberEvent::Order(Order::CopyImage { key, from }) => {
                    copies.retain(|_, copy| !copy.is_finished());
                    let (store, peers, turns) = (store.clone(), peers.clone(), turns.clone());
                    copies.entry(key).or_insert_with(|| tokio::spawn(async move {
                        let _turn = turns.acquire().await;
                        // The dispatcher asks again for as long as the copy is needed.
                        if let Err(cause) = copy(&store, &peers, key, &from).await {
                            tracing::info!("cannot copy an image from {}: {cause}", from.id);
                        }
                    }));
                }
                _ => {}
            },
        }
        store.catalogue().take_news().into_iter().for_each(|news| member.report(news));
    }
    Ok(())
}

async fn copy(store: &Store, peers: &Stores, key: ImageKey, from: &Server) -> Result<(), String> {
    let mut peer = peers.connect(from).await?;
    let (Reply::Listing(chunks), _) = peer.call(Request::List(key)).await? else {
        return Err("it has been freed there".into());
    };
    let mut lease = store.lease();
    for hash in lease.extend(chunks) {
        let (Reply::Chunk, chunk) = peer.call(Request::Get(hash)).await? else {
            return Err("a chunk of it is missing or damaged there".into());
        };
        lease.put(hash, chunk).await.map_err(|error| error.to_string())?;
    }
    lease.commit(key).await.map_err(|error| error.to_string())
}

/// A chunk's name is its hash, so only one who has been told that can ask for it.
fn is_allowed(peer: Peer, pass: Option<Pass>, request: &Request) -> bool {
    match (peer, request) {
        (Peer::Member(Role::Executor, _), &Request::Commit(key)) => {
            pass.is_some_and(|pass| pass.covers(key))
        }
        (Peer::Member(Role::Executor, _), Request::Put(_)) => true,
        (
            Peer::Member(Role::Executor | Role::Client, _),
            Request::Lease(_) | Request::Get(_) | Request::Locate,
        ) => true,
        _ => peer.may_be(Role::CheckpointServer),
    }
}

async fn serve_link(store: Store, network: Network, mut link: Link) {
    let (mut lease, mut pass) = (store.lease(), None);
    loop {
        let (request, payload) = match link.reader.receive().await {
            Ok(Frame { message: Message::StoreRequest(request), payload }) => (request, payload),
            Ok(Frame { message: Message::Pass(shown), .. }) => {
                pass = Some(shown).filter(|shown| network.honours(link.peer, shown));
                continue;
            }
            Err(cmde_transport::Error::Frame(error)) => {
                tracing::warn!("closing a link: {error}");
                break;
            }
            _ => break,
        };
        network.emulation.pass(Way::In).await;
        let reply = match is_allowed(link.peer, pass, &request) {
            true => answer(&store, &mut lease, request, payload, link.peer == Peer::Local).await,
            false => Err(io::Error::other("that image is not this caller's, or no longer is")),
        };
        if let Some(reply) =
            reply.unwrap_or_else(|error| Some(Reply::Failed(error.to_string()).into()))
        {
            network.emulation.pass(Way::Out).await;
            if link.writer.send(reply).await.is_err() {
                break;
            }
        }
    }
}

async fn answer(
    store: &Store,
    lease: &mut Lease,
    request: Request,
    payload: Bytes,
    is_local: bool,
) -> io::Result<Option<Frame>> {
    Ok(Some(match request {
        Request::Lease(hashes) => Reply::Missing(lease.extend(hashes)).into(),
        Request::Put(hash) => return lease.put(hash, payload).await.map(|()| None),
        Request::Commit(key) => lease.commit(key).await.map(|()| Reply::Durable)?.into(),
        Request::Locate => {
            store.shelf().filter(|_| is_local).map_or(Reply::Absent, Reply::Shelf).into()
        }
        Request::List(key) => {
            let chunks =
                store.catalogue().listing(key).map(|chunks| chunks.iter().copied().collect());
            chunks.map_or(Reply::Absent, Reply::Listing).into()
        }
        Request::Get(hash) => store
            .get(hash)
            .await?
            .map_or(Reply::Absent.into(), |chunk| Frame::carrying(Reply::Chunk, chunk)),
    }))
}
