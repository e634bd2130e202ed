//! What a rank's supervisor and transfers do: take, store, fetch and restore its images. Each
//! returns the notice that the real one would send.

use std::rc::Rc;
use std::sync::mpsc;

use cmde_executor::process::Notice;
use cmde_executor::rank::{ImageFailure, StoredImage};
use cmde_protocol::store::{ChunkHash, ImageKey};
use cmde_protocol::{ImageId, Incarnation, SavepointId};
use rand::Rng;

use crate::executor::{Executor, Hosted, Task};
use crate::store::{Chunk, Missing};
use crate::world::{Event, NodeId, World};

/// A kill ends the process's transfers too.
fn living(executor: &mut Executor, incarnation: Incarnation) -> Option<&mut Hosted> {
    executor.process(incarnation).filter(|hosted| hosted.exit.is_none())
}

fn failure(cause: &str, passing: bool) -> Option<Notice<()>> {
    Some(Notice::ImageStored(Err(ImageFailure { cause: cause.into(), passing })))
}

impl World {
    fn notice_of(&mut self, missing: Missing) -> Notice<()> {
        match missing {
            Missing::OutOfReach(server) => {
                let reason = "its image is out of reach".into();
                match server {
                    Some(server) => Notice::Unreached(server, reason),
                    None => Notice::Delayed(reason),
                }
            }
            Missing::Everywhere => {
                self.mark("an image was unusable");
                Notice::DamagedImage("it is missing or damaged".into())
            }
        }
    }

    pub fn fetch_in_flight(
        &mut self,
        node: NodeId,
        executor: &Executor,
        hash: ChunkHash,
    ) -> Notice<()> {
        match self.download(node, &executor.host.stores, hash) {
            Ok(Chunk::Fragments(fragments)) => {
                self.mark("messages in flight came back from a savepoint");
                Notice::Chunk(fragments)
            }
            Ok(Chunk::Image(_) | Chunk::Damaged) => unreachable!("the chunk holds no messages"),
            Err(missing) => self.notice_of(missing),
        }
    }

    pub fn launch(
        &mut self,
        node: NodeId,
        executor: &mut Executor,
        incarnation: Incarnation,
        image: Option<ChunkHash>,
    ) -> Option<Notice<()>> {
        let stores = executor.host.stores.clone();
        let start = executor.host.ranks.get(&incarnation)?.start.clone();
        let Hosted { process, .. } = living(executor, incarnation)?;
        match image.map(|hash| self.download(node, &stores, hash)) {
            None => {}
            Some(Ok(Chunk::Image(image))) => process.restore(&image),
            Some(Ok(Chunk::Fragments(_) | Chunk::Damaged)) => unreachable!("the chunk is no image"),
            Some(Err(missing)) => return Some(self.notice_of(missing)),
        }
        let launched =
            Notice::Launched { pid: incarnation.number.0, handle: (), has_first_library: false };
        Some(self.take_files_over(&start, process.point).unwrap_or(launched))
    }

    pub fn capture(
        &mut self,
        node: NodeId,
        executor: &mut Executor,
        incarnation: Incarnation,
        id: ImageId,
    ) -> Option<Notice<()>> {
        let hosted = living(executor, incarnation)?;
        if hosted.is_stopped {
            return failure("it is stopped", true);
        }
        if !self.files_of(hosted.job).allows_image(incarnation) {
            return failure("it is fenced, or waits for a file", true);
        }
        hosted.process.pause();
        let (answer, is_wanted) = mpsc::channel();
        executor.handle_notice(incarnation, Notice::Paused(answer), self.now_ms);
        let hosted = living(executor, incarnation)?;
        hosted.wake();
        if is_wanted.try_recv() != Ok(true) {
            return failure("it has not taken up its replay", true);
        }
        let (process, now_ms) = (&mut hosted.process, self.now_ms);
        process.point = self.files_of(hosted.job).cut(
            incarnation,
            hosted.savepoint,
            process.mailbox().requests,
            now_ms,
        );
        hosted.is_stopped = hosted.is_braked;
        hosted.chunks = vec![(self.random.random(), Chunk::Image(Rc::new(process.image())))];
        self.soon(40, node, Event::Rank(incarnation, Task::Upload(id)));
        None
    }

    pub fn upload_image(
        &mut self,
        node: NodeId,
        executor: &mut Executor,
        incarnation: Incarnation,
        id: ImageId,
    ) -> Option<Notice<()>> {
        let stores = executor.host.stores.clone();
        let Hosted { chunks, failed_uploads, .. } = living(executor, incarnation)?;
        let key = ImageKey::Image { attempt: incarnation.attempt, rank: incarnation.rank, id };
        if !self.upload(node, &stores, incarnation.rank.index() + *failed_uploads, key, chunks) {
            return failure("no server took it", false);
        }
        Some(Notice::ImageStored(Ok(StoredImage { manifest: vec![chunks[0].0], bytes: 0 })))
    }

    pub fn upload_in_flight(
        &mut self,
        node: NodeId,
        executor: &mut Executor,
        incarnation: Incarnation,
        savepoint: SavepointId,
        is_last: bool,
    ) -> Option<Notice<()>> {
        let stores = executor.host.stores.clone();
        let Hosted { chunks, failed_uploads, .. } =
            living(executor, incarnation).filter(|hosted| hosted.savepoint == Some(savepoint))?;
        let key = ImageKey::Saved { savepoint, rank: incarnation.rank };
        let is_stored = !is_last
            || self.upload(node, &stores, incarnation.rank.index() + *failed_uploads, key, chunks);
        let outcome = is_stored.then_some(()).ok_or("no server took them".into());
        Some(Notice::InFlightStored(savepoint, outcome))
    }
}
