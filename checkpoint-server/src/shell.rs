//! Serves uploads and downloads, and frees what the dispatcher no longer lists.

use std::convert::Infallible;
use std::io;
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use bytes::Bytes;
use cmde_protocol::control::Order;
use cmde_protocol::store::{Reply, Request};
use cmde_protocol::{Frame, Message, Role};
use cmde_transport::{Credentials, Link, Listener, Member, MemberEvent};

use crate::catalogue::{Catalogue, Chunks};
use crate::files::Files;

/// Files are removed only under the catalogue's lock, so that a lease is never given on one that
/// is about to go.
#[derive(Clone)]
struct Store {
    files: Files,
    catalogue: Arc<Mutex<Catalogue>>,
}

impl Store {
    fn catalogue(&self) -> MutexGuard<'_, Catalogue> {
        self.catalogue.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Keeps the wait for the disk away from the heartbeats.
    async fn on_disk<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Files) -> io::Result<T> + Send + 'static,
    ) -> io::Result<T> {
        let files = self.files.clone();
        tokio::task::spawn_blocking(move || work(&files)).await?
    }
}

/// Runs a checkpoint server on `directory`. Without `sync`, images do not outlive a loss of power.
pub async fn serve(
    credentials: Credentials,
    mut listener: Listener,
    directory: &Path,
    sync: bool,
) -> io::Result<Infallible> {
    let files = Files::open(directory, sync)?;
    let mut catalogue = Catalogue::default();
    for (key, chunks) in files.listings()? {
        let mut lease = Chunks::new();
        chunks.into_iter().for_each(|hash| catalogue.lease(&mut lease, hash));
        catalogue.commit(key, lease);
    }
    files.sweep(|hash| catalogue.is_held(hash))?;
    let store = Store { files, catalogue: Arc::new(Mutex::new(catalogue)) };
    let mut member = Member::new(credentials, listener.address.clone(), None, 0);
    loop {
        tokio::select! {
            link = listener.accept() => drop(tokio::spawn(serve_link(store.clone(), link))),
            event = member.next() => match event {
                MemberEvent::Connected => member.join(Vec::new()),
                MemberEvent::Order(Order::LiveImages(live)) => {
                    let mut catalogue = store.catalogue();
                    let (images, chunks) = catalogue.collect(&live);
                    store.files.remove(&images, &chunks);
                }
                MemberEvent::Order(_) | MemberEvent::Peer(_) => {}
            },
        }
    }
}

async fn serve_link(store: Store, mut link: Link) {
    let mut lease = Chunks::new();
    while link.role.is_none_or(|role| role == Role::Executor) {
        let (request, payload) = match link.reader.receive().await {
            Ok(Frame { message: Message::StoreRequest(request), payload }) => (request, payload),
            Err(cmde_transport::Error::Frame(error)) => {
                tracing::warn!("closing a link: {error}");
                break;
            }
            _ => break,
        };
        let reply = answer(&store, &mut lease, request, payload).await.unwrap_or_else(|error| {
            tracing::warn!("cannot store an image: {error}");
            Some(Reply::Failed(error.to_string()).into())
        });
        if let Some(reply) = reply
            && link.writer.send(reply).await.is_err()
        {
            break;
        }
    }
    let mut catalogue = store.catalogue();
    store.files.remove(&[], &catalogue.release(lease));
}

async fn answer(
    store: &Store,
    lease: &mut Chunks,
    request: Request,
    payload: Bytes,
) -> io::Result<Option<Frame>> {
    Ok(Some(match request {
        Request::Lease(mut hashes) => {
            let mut catalogue = store.catalogue();
            hashes.iter().for_each(|&hash| catalogue.lease(lease, hash));
            hashes.retain(|hash| !store.files.has_chunk(hash));
            Reply::Missing(hashes).into()
        }
        Request::Put(hash) if lease.contains(&hash) => {
            store.on_disk(move |files| files.put_chunk(&hash, &payload)).await?;
            return Ok(None);
        }
        Request::Put(_) => return Err(io::Error::other("a chunk came without a lease")),
        Request::Commit(key) => {
            let chunks = lease.clone();
            store.on_disk(move |files| files.commit(key, &chunks)).await?;
            let mut catalogue = store.catalogue();
            store.files.remove(&[], &catalogue.commit(key, std::mem::take(lease)));
            Reply::Durable.into()
        }
        Request::Get(hash) => match store.on_disk(move |files| files.chunk(&hash)).await {
            Ok(chunk) => Frame::carrying(Reply::Chunk, chunk),
            Err(error) => {
                tracing::info!("cannot give a chunk: {error}");
                Reply::Absent.into()
            }
        },
    }))
}
