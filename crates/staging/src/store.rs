//! A link to the staging store. Its methods read and write files on the caller's thread.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs::{self, Permissions};
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use bytes::Bytes;
use cmde_protocol::staging::Kind;
use cmde_protocol::staging::{self, CHUNK_BYTES, Delivery, File, Reply, Request};
use cmde_protocol::store::ChunkHash;
use cmde_protocol::{Address, Frame, Incarnation, JobId, Message, Role};
use cmde_transport::{Link, Network};

use crate::bundle::Archive;
use crate::{Cache, Error, at, chunks_of};

const ANSWER_TIMEOUT: Duration = Duration::from_secs(120);
/// So many chunks, or so many bytes of them, are offered at once.
const BATCH_CHUNKS: usize = 1024;
const BATCH_BYTES: usize = 8 * CHUNK_BYTES;

/// What it has sent is kept for as long as it lives, and then only if a job has taken it up.
pub struct StagingStore {
    link: Link,
    pub cache: Option<Cache>,
    /// Told of each chunk: its file, the bytes that are done, and all that there are to do.
    pub watcher: fn(&Path, u64, u64),
}

#[derive(Default)]
struct Batch {
    chunks: BTreeMap<ChunkHash, Bytes>,
    bytes: usize,
}

async fn in_time<T>(
    work: impl Future<Output = Result<T, cmde_transport::Error>>,
) -> Result<T, Error> {
    let outcome = tokio::time::timeout(ANSWER_TIMEOUT, work).await;
    let outcome = outcome.unwrap_or(Err(cmde_transport::Error::TimedOut));
    outcome.map_err(|error| Error::StagingStore(error.to_string()))
}

fn strange() -> Error {
    Error::StagingStore("it gave a strange answer".into())
}

impl StagingStore {
    pub async fn connect(network: &Network, dispatcher: &Address) -> Result<Self, Error> {
        let link = in_time(network.connect(dispatcher, Role::Dispatcher)).await?;
        Ok(Self { link, cache: None, watcher: |_, _, _| {} })
    }

    async fn call(&mut self, request: Request, payload: Bytes) -> Result<(Reply, Bytes), Error> {
        let Frame { message, payload } =
            in_time(self.link.call(Frame::carrying(request, payload))).await?;
        match message {
            Message::StagingReply(Reply::Failed(cause)) => Err(Error::StagingStore(cause)),
            Message::StagingReply(reply) => Ok((reply, payload)),
            _ => Err(strange()),
        }
    }

    async fn offer(&mut self, mut batch: BTreeMap<ChunkHash, Bytes>) -> Result<(), Error> {
        let lease = Request::Lease(batch.keys().copied().collect());
        let (Reply::Missing(missing), _) = self.call(lease, Bytes::new()).await? else {
            return Err(strange());
        };
        for hash in missing {
            self.call(Request::Put(hash), batch.remove(&hash).ok_or_else(strange)?).await?;
        }
        Ok(())
    }

    /// Takes each file's name, with the path that it is read from.
    pub async fn send(&mut self, named: Vec<(PathBuf, PathBuf)>) -> Result<Vec<File>, Error> {
        let sizes = named.iter().filter_map(|(_, path)| Some(path.metadata().ok()?.len()));
        let (mut done, total) = (0, sizes.fold(0, u64::saturating_add));
        staging::check_size(named.len(), total).map_err(Error::Refused)?;
        let (mut files, mut batch) = (Vec::new(), Batch::default());
        for (name, path) in named {
            let opened = fs::File::open(&path).map_err(at(&path))?;
            let is_executable =
                opened.metadata().map_err(at(&path))?.permissions().mode() & 0o100 != 0;
            let mut file =
                File { is_executable, ..File::without_contents(name.into(), Kind::Plain) };
            for chunk in chunks_of(opened) {
                done += self.add(&mut file, chunk.map_err(at(&path))?, &mut batch).await?;
                (self.watcher)(file.path.as_ref(), done, total);
            }
            files.push(file);
        }
        self.offer(batch.chunks).await.map(|()| files)
    }

    pub async fn send_archive(&mut self, name: OsString, archive: Archive) -> Result<File, Error> {
        let (mut file, mut batch) = (File::without_contents(name, Kind::Plain), Batch::default());
        for chunk in archive.chunks() {
            let chunk = chunk.map_err(at(file.path.as_ref()))?;
            self.add(&mut file, chunk, &mut batch).await?;
            (self.watcher)(file.path.as_ref(), file.bytes, archive.bytes());
        }
        self.offer(batch.chunks).await.map(|()| file)
    }

    /// Returns the chunk's size.
    async fn add(
        &mut self,
        file: &mut File,
        (hash, chunk): (ChunkHash, Bytes),
        batch: &mut Batch,
    ) -> Result<u64, Error> {
        let bytes = chunk.len();
        file.chunks.push(hash);
        file.bytes += bytes as u64;
        batch.bytes += bytes;
        batch.chunks.insert(hash, chunk);
        if batch.chunks.len() == BATCH_CHUNKS || batch.bytes >= BATCH_BYTES {
            self.offer(std::mem::take(batch).chunks).await?;
        }
        Ok(bytes as u64)
    }

    pub async fn deliver(&mut self, from: Incarnation, files: Vec<File>) -> Result<(), Error> {
        self.call(Request::Deliver(from, files), Bytes::new()).await.map(drop)
    }

    /// The next outputs of a job or its tasks. None, at their end.
    pub async fn deliveries(
        &mut self,
        of: JobId,
        after: Option<&Delivery>,
    ) -> Result<Vec<Delivery>, Error> {
        let after = after.map(|last| (last.job, last.rank));
        let request = Request::Deliveries { of, after };
        let (Reply::Deliveries(deliveries), _) = self.call(request, Bytes::new()).await? else {
            return Err(strange());
        };
        let sound = deliveries.iter().try_for_each(|delivery| staging::check(&delivery.files));
        sound.map(|()| deliveries).map_err(Error::Refused)
    }

    pub async fn inputs(&mut self, of: JobId) -> Result<Vec<File>, Error> {
        match self.call(Request::Inputs(of), Bytes::new()).await? {
            (Reply::Inputs(files), _) => Ok(files),
            _ => Err(strange()),
        }
    }

    async fn chunk(&mut self, hash: ChunkHash, of: &File) -> Result<Bytes, Error> {
        if let Some(chunk) = self.cache.as_ref().and_then(|cache| cache.get(hash)) {
            return Ok(chunk);
        }
        match self.call(Request::Get(hash), Bytes::new()).await? {
            (Reply::Chunk, chunk) if blake3::hash(&chunk) == hash => {
                // Without it, the next task only takes longer.
                let _ = self.cache.as_ref().map(|cache| cache.put(hash, &chunk));
                Ok(chunk)
            }
            _ => Err(Error::Refused(format!(
                "the dispatcher's copy of {} is damaged or gone: submit its job again",
                of.path.display()
            ))),
        }
    }

    /// The file gets its name only when it is whole.
    pub async fn fetch(&mut self, file: &File, path: &Path) -> Result<(), Error> {
        match file.kind {
            Kind::Plain => {}
            Kind::Directory => return fs::create_dir_all(path).map_err(at(path)),
            // It may have gone already, and a directory may have been filled by another rank.
            Kind::Removed => {
                return fs::remove_file(path).or_else(|_| fs::remove_dir(path)).or(Ok(()));
            }
        }
        let directory = path.parent().unwrap_or(path);
        fs::create_dir_all(directory).map_err(at(directory))?;
        let mode = Permissions::from_mode(if file.is_executable { 0o777 } else { 0o666 });
        let draft =
            tempfile::Builder::new().prefix(".cmde-").permissions(mode).tempfile_in(directory);
        let mut draft = draft.map_err(at(path))?;
        let mut done = 0;
        for &hash in &file.chunks {
            let chunk = self.chunk(hash, file).await?;
            draft.write_all(&chunk).map_err(at(path))?;
            done += chunk.len() as u64;
            (self.watcher)(file.path.as_ref(), done, file.bytes);
        }
        draft.persist(path).map(drop).map_err(|failure| at(path)(failure.error))
    }
}
