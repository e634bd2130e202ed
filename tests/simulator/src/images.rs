//! Taking, storing, fetching and restoring the images of modelled processes.

use std::rc::Rc;

use cmde_executor::host::Host;
use cmde_executor::rank::{ImageFailure, Pause, StoredImage};
use cmde_protocol::Life;
use cmde_protocol::channel::ImageRecord;
use cmde_protocol::store::{ChunkHash, ImageKey};
use rand::Rng;

use crate::executor::{Executor, Hosted, Task};
use crate::process::Process;
use crate::store::{Chunk, Missing};
use crate::world::{Event, NodeId, World};

impl World {
    pub fn fetch(
        &mut self,
        node: NodeId,
        host: &mut Host,
        life: Life,
        hash: ChunkHash,
    ) -> Option<Chunk> {
        let rank = host.ranks.get_mut(&life)?;
        match self.download(node, &host.stores, hash) {
            Ok(chunk) => return Some(chunk),
            Err(Missing::OutOfReach) => {
                rank.handle_launch_delayed("its image is out of reach".into(), self.now_ms)
            }
            Err(Missing::Everywhere) => {
                rank.handle_unusable_image("it is missing or damaged", true);
                self.mark("an image was unusable");
            }
        }
        None
    }

    pub fn launch(
        &mut self,
        node: NodeId,
        executor: &mut Executor,
        life: Life,
        image: Option<&ImageRecord>,
        replay: &[u8],
    ) {
        let image = match image
            .map(|record| (self.fetch(node, &mut executor.host, life, record.manifest[0]), record))
        {
            Some((Some(Chunk::Image(memory)), record)) => Some(((*memory).clone(), &record.cut)),
            Some(_) => return,
            None => None,
        };
        let Some(rank) = executor.host.ranks.get_mut(&life).filter(|rank| !rank.is_over()) else {
            return;
        };
        let origin = image.as_ref().map(|(memory, _)| memory.point);
        if !self.take_files_over(rank, origin.unwrap_or_default()) {
            return;
        }
        let process = Process::new(&rank.start, image, replay, self.scenario.budget_bytes);
        rank.handle_launched(life.incarnation.0, self.now_ms);
        let hosted = Hosted {
            process,
            is_due: true,
            is_braked: false,
            is_stopped: false,
            is_rung: false,
            exit: None,
            savepoint: None,
            chunks: Vec::new(),
        };
        executor.processes.insert(life, hosted);
        self.soon(30, node, Event::Rank(life, Task::Step));
    }

    pub fn save(&mut self, node: NodeId, executor: &mut Executor, life: Life, task: Task) {
        let Host { ranks, stores, .. } = &mut executor.host;
        let hosted = executor.processes.get_mut(&life).filter(|hosted| hosted.exit.is_none());
        let (Some(rank), Some(hosted), now_ms) = (ranks.get_mut(&life), hosted, self.now_ms) else {
            return;
        };
        let failure = |cause: &str, passing| Err(ImageFailure { cause: cause.into(), passing });
        match task {
            Task::Capture(_) if hosted.is_stopped => {
                rank.handle_image_stored(failure("it is stopped", true), now_ms)
            }
            Task::Capture(_) if !self.files.allows_image(life) => {
                rank.handle_image_stored(failure("it is fenced, or waits for a file", true), now_ms)
            }
            Task::Capture(id) => {
                hosted.collect(rank, true, now_ms);
                self.wake(node, life, hosted);
                let seat = &hosted.process.seat;
                rank.close_polls(seat.polls);
                if !rank.handle_pause(
                    Pause {
                        consumed: hosted.consumed(),
                        carried: [0; 5],
                        is_replaying: hosted.process.memory.engine.is_replaying(),
                        unread_input: seat.input.len(),
                    },
                    now_ms,
                ) {
                    return rank.handle_image_stored(
                        failure("it has not taken up its replay", true),
                        now_ms,
                    );
                }
                hosted.process.memory.point =
                    self.files.cut(life, hosted.savepoint, seat.requests, now_ms);
                hosted.is_stopped = hosted.is_braked;
                hosted.chunks = vec![(
                    self.random.random(),
                    Chunk::Image(Rc::new(hosted.process.memory.clone())),
                )];
                self.soon(40, node, Event::Rank(life, Task::Upload(id)));
            }
            Task::Upload(id) => {
                let key = ImageKey::Image { attempt: life.attempt, rank: life.rank, id };
                let stored = StoredImage { manifest: vec![hosted.chunks[0].0], bytes: 0 };
                let is_stored = self.upload(node, stores, life.rank, key, &hosted.chunks);
                rank.handle_image_stored(
                    if is_stored { Ok(stored) } else { failure("no server took it", false) },
                    now_ms,
                );
            }
            Task::StoreInFlight(savepoint, is_last) if hosted.savepoint == Some(savepoint) => {
                let key = ImageKey::Saved { savepoint, rank: life.rank };
                let is_stored =
                    !is_last || self.upload(node, stores, life.rank, key, &hosted.chunks);
                rank.handle_in_flight_stored(
                    savepoint,
                    is_stored.then_some(()).ok_or("no server took them".into()),
                );
            }
            _ => {}
        }
    }
}
