//! Taking an image. The process tree is stopped only while it is described and forked; its private memory
//! is read from the copies, which never run.

mod copy;
mod files;
mod inotify;
mod memory;
mod objects;
mod program;
mod sockets;
mod watched_paths;

use std::collections::HashMap;
use std::fs::File;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use bytes::Bytes;
use cmde_protocol::codec;
use cmde_protocol::control_page::CONTAINER_FD;
use nix::unistd::Pid;

pub(crate) use files::PLAIN_DEVICES;
pub use files::{UsedFile, fingerprint, is_removed};
pub(crate) use watched_paths::WatchedPaths;

use crate::control_page::RemoteControlPage;
use crate::deadlines::Clocks;
use crate::description::{Description, Process, State};
use crate::freeze::Frozen;
use crate::members::{Member, Role};
use crate::pages::Space;
use crate::tracee::Tracee;
use crate::{Error, History, Layer, ProcessTree, procfs};
use files::Inventory;
use memory::Source;

/// A call that no image may cut takes microseconds.
const BUSY_PATIENCE: Duration = Duration::from_secs(2);
/// A script's short commands start and end all the time.
const CHANGE_PATIENCE: Duration = Duration::from_millis(50);
const BUSY_POLL: Duration = Duration::from_micros(300);

/// Bytes of a given file that other process trees map too. Each image has one such part of it.
pub type Common = (File, Range<u64>);

/// The one for whom an image is taken.
pub trait Witness {
    /// Every thread is stopped. It may refuse the moment.
    fn at_pause(&mut self, used: Vec<UsedFile>) -> Result<(), Error>;
    /// Its part of the common memory, once nobody changes that any more.
    fn common(&mut self) -> Result<Option<Common>, Error> {
        Ok(None)
    }
    /// They are about to be let go. A SIGSTOP from here keeps the processes as the image has them.
    fn at_thaw(&mut self, pidfds: Vec<OwnedFd>);
    /// Memory is about to be read into a buffer. It may have that wait.
    fn before_reading(&mut self) -> Result<(), Error> {
        Ok(())
    }
    /// Takes a layer, with its chunk unless the last image had that. Until the last is taken, each
    /// page that the process tree writes has to be copied, so it should be quick.
    fn take(&mut self, layer: Layer, chunk: Option<Bytes>) -> Result<(), Error>;
}

/// A running process, and what is left to read of it.
struct Unread {
    process: usize,
    tracee: Tracee,
    sources: Vec<Source>,
}

impl ProcessTree {
    /// Whether nothing is open that no image can hold. The processes run on meanwhile.
    pub fn could_be_captured(&mut self) -> bool {
        self.vet(|_| {}).is_ok()
    }

    /// Refuses what can be seen without a stop. `visit` is given each running process.
    fn vet(&mut self, mut visit: impl FnMut(Pid)) -> Result<(), Error> {
        let suspects = self.sockets_leading_out(&mut visit)?;
        if suspects.is_empty() {
            return Ok(());
        }
        // A socket may have been closed, or its peer accepted, during the first look.
        let mut again = self.sockets_leading_out(&mut |_| {})?.into_iter();
        let lasting = again.find(|(held, _)| suspects.iter().any(|(suspect, _)| suspect == held));
        lasting.map_or(Ok(()), |(_, refusal)| Err(refusal))
    }

    fn sockets_leading_out(
        &mut self,
        visit: &mut impl FnMut(Pid),
    ) -> Result<Vec<(sockets::Held, Error)>, Error> {
        let mut all = Vec::new();
        let walked = self.walk(|tree, pid| {
            visit(pid);
            files::vet(tree, pid, &mut all)
        });
        match walked {
            Ok(_) => Ok(sockets::leading_out(&all)),
            Err(refusal @ Error::Unsupported(_)) => Err(refusal),
            // Other errors come from its changing meanwhile.
            Err(_) => Ok(Vec::new()),
        }
    }

    pub fn capture(
        &mut self,
        history: &mut History,
        witness: &mut impl Witness,
    ) -> Result<Description, Error> {
        // A stop can cut short a call on a device or the like, so such a process is never stopped.
        let mut foreseen = HashMap::new();
        self.vet(|pid| {
            foreseen.extend(procfs::areas(pid, "smaps").ok().map(|areas| (pid, areas)))
        })?;
        history.begin_image();
        let mut copies = Vec::new();
        let inventory = Inventory::new(self.setting.journal.is_some(), foreseen);
        let paused = self.pause(inventory, history, witness, &mut copies);
        let outcome = paused.and_then(|mut description| {
            copies.iter().try_for_each(|copy| self.let_go_of_files(copy.tracee))?;
            for Unread { process, tracee, sources } in &copies {
                if let State::Running(program) = &mut description.processes[*process].state {
                    program.signal_actions = program::signal_actions(self, *tracee)?;
                }
                memory::read(*tracee, Space::Process(*process), sources, history, witness)?;
                self.kill_tracee(tracee.tid);
            }
            Ok(description)
        });
        copies.iter().for_each(|copy| self.kill_tracee(copy.tracee.tid));
        match outcome {
            Err(_) if procfs::has_ended(self.first) => Err(Error::Ended),
            Err(Error::Ended) => Err(Error::NotNow("one of its processes was killed")),
            outcome => outcome,
        }
    }

    fn pause(
        &mut self,
        mut inventory: Inventory,
        history: &mut History,
        witness: &mut impl Witness,
        copies: &mut Vec<Unread>,
    ) -> Result<Description, Error> {
        let began = Instant::now();
        loop {
            let mut frozen = match self.freeze() {
                Err(Error::NotNow(_)) if began.elapsed() < CHANGE_PATIENCE => {
                    std::thread::sleep(BUSY_POLL);
                    continue;
                }
                frozen => frozen?,
            };
            let control_pages: Vec<_> =
                frozen.running().filter_map(RemoteControlPage::of).collect();
            let is_busy =
                control_pages.iter().any(|control_page| control_page.is_busy().unwrap_or(true));
            let tries_again = is_busy && began.elapsed() < BUSY_PATIENCE;
            control_pages.iter().try_for_each(|control_page| control_page.set_gate(tries_again))?;
            if tries_again {
                drop(frozen);
                std::thread::sleep(BUSY_POLL);
                continue;
            } else if is_busy {
                return Err(Error::NotNow("it is in a call that names a process"));
            }
            let (mut description, unread) = frozen.describe(&mut inventory)?;
            control_pages.iter().try_for_each(|control_page| control_page.count_pause())?;
            witness.at_pause(std::mem::take(&mut inventory.used))?;
            // A copy would share these with the process.
            for (index, blob) in inventory.blobs.iter().enumerate() {
                memory::read_blob(frozen.tree, Space::Blob(index), blob, history, witness)?;
            }
            if let Some(common) = witness.common()? {
                memory::read_common(common, history, witness)?;
            }
            frozen.tree.fork_copies(&mut description, unread, copies)?;
            witness.at_thaw(frozen.pidfds());
            return Ok(description);
        }
    }
}

impl Frozen<'_> {
    fn describe(&mut self, inventory: &mut Inventory) -> Result<(Description, Vec<Unread>), Error> {
        let members = self.members.clone();
        // Before anything reads a file, which may raise an event.
        inventory.inotifies = self.describe_inotifies()?;
        // Descriptors before memory: they tell what the mappings are of.
        let mut tables = Vec::new();
        for member in &members {
            tables.push(match member.role {
                Role::Running => inventory.descriptors(self.tree, member.pid)?,
                _ => Vec::new(),
            });
        }
        inventory.describe_sockets(self.tree)?;
        let (mut processes, mut unread, mut clocks) = (Vec::new(), Vec::new(), None);
        for (index, (member, descriptors)) in members.iter().zip(tables).enumerate() {
            let status = procfs::text(member.pid, "status")?;
            let state = match member.role {
                Role::Exited(code) => State::Exited(code),
                Role::Container => State::Container(launch_of(member.pid)?),
                Role::Running => {
                    let (program, tracee, sources) =
                        self.describe_program(member.pid, &status, inventory, &mut clocks)?;
                    unread.push(Unread { process: index, tracee, sources });
                    State::Running(Box::new(program))
                }
            };
            let id = |key| procfs::inner_id(&status, key);
            let (id, group, session) = (id("NSpid")?, id("NSpgid")?, id("NSsid")?);
            let parent = member.parent;
            processes.push(Process { id, group, session, parent, descriptors, state });
        }
        let parents = members.iter().filter_map(|member| Some(members[member.parent?]));
        let needs_its_ids = parents.into_iter().any(waits_by_real_ids);
        if needs_its_ids && !self.tree.setting.has_namespaces {
            return Err(Error::NotNow(
                "it waits for a child through system, popen or a static program, which needs namespaces",
            ));
        }
        let kernel = std::fs::read_to_string("/proc/sys/kernel/osrelease").unwrap_or_default();
        let description = Description {
            kernel: kernel.trim().into(),
            clocks: clocks.unwrap_or_else(Clocks::now),
            needs_its_ids,
            next_id: 0,
            processes,
            files: std::mem::take(&mut inventory.files),
            pipes: std::mem::take(&mut inventory.pipes),
            blobs: inventory.blobs.iter().map(|source| source.blob.clone()).collect(),
        };
        Ok((description, unread))
    }
}

fn waits_by_real_ids(parent: Member) -> bool {
    parent.role == Role::Running
        && RemoteControlPage::of(parent.pid)
            .is_none_or(|control_page| control_page.has_hidden_children().unwrap_or(true))
}

fn launch_of(runtime: Pid) -> Result<Box<cmde_protocol::job::Launch>, Error> {
    codec::decode(&procfs::bytes(runtime, &format!("fd/{CONTAINER_FD}"))?)
        .map_err(|_| Error::Unsupported("it is not known how its container was started".into()))
}
