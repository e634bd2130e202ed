//! Bringing an image back. New processes are stopped at their `exec`, emptied, and rebuilt by system
//! calls made in their names. Nothing of the image runs until all of it is in place.

mod container;
mod files;
mod injector;
mod inotify;
mod memory;
mod program;
mod sockets;
mod tree;

use std::collections::BTreeMap;
use std::os::unix::fs::FileExt;

use cmde_protocol::control_page::Alias;

use crate::control_page::RemoteControlPage;
use crate::deadlines::Clocks;
use crate::description::Description;
use crate::freeze::{Frozen, Stopped};
use crate::pages::Space;
use crate::reaper::Request;
use crate::{Context, Error, Given, Layer, ProcessTree, Setting, unsupported};
use files::Supplies;
use injector::SyscallInjector;
pub(crate) use program::{KEPT_LIMITS, rearmed};

/// A process tree that has its memory maps and waits for the contents.
pub struct Restoring<'a> {
    description: &'a Description,
    tree: ProcessTree,
    supplies: Supplies<'a>,
    /// The processes that run, by their places in the description.
    injectors: BTreeMap<usize, SyscallInjector>,
    /// For the id of each process and group in the image, the one that it has now.
    ids: BTreeMap<i32, i32>,
    /// Where its part of the common memory goes.
    pub common: Option<crate::Common>,
}

impl<'a> Restoring<'a> {
    pub fn begin(
        description: &'a Description,
        given: &Given,
        setting: Setting,
    ) -> Result<Self, Error> {
        const ACTION: &str = "starting a process to restore into";
        description.check()?;
        let (supplies, given) = Supplies::new(description, given, &setting).doing(ACTION)?;
        let mut tree = ProcessTree::found(&given, setting).doing(ACTION)?;
        if tree.setting.has_namespaces {
            tree.ask(&Request::SetClocks(description.clocks)).doing("setting its clocks")?;
        }
        let mut restoring = Self {
            description,
            tree,
            supplies,
            injectors: BTreeMap::new(),
            ids: BTreeMap::new(),
            common: None,
        };
        restoring.grow_tree()?;
        for (index, program) in description.programs() {
            let injector = restoring.injectors.get_mut(&index).ok_or(Error::Ended)?;
            injector.lay_out_memory(&mut restoring.tree, program)?;
        }
        restoring.supplies.make_blobs(restoring.tree.first)?;
        Ok(restoring)
    }

    /// Puts a chunk in its place.
    pub fn fill(&mut self, layer: &Layer, chunk: &[u8]) -> Result<(), Error> {
        for (place, bytes) in layer.parts(chunk)? {
            match layer.window.space {
                Space::Blob(blob) => self.supplies.fill_blob(blob, place, bytes)?,
                Space::Common => match &self.common {
                    Some((file, part))
                        if place.saturating_add(bytes.len() as u64) <= part.end - part.start =>
                    {
                        file.write_all_at(bytes, part.start + place)
                            .doing("filling shared windows")?
                    }
                    _ => {
                        return unsupported(
                            "there is no room for its shared windows: lift the executor's `ulimit -f`",
                        );
                    }
                },
                Space::Process(index) => match self.injectors.get(&index) {
                    Some(injector) => injector.tracee.write(place, bytes)?,
                    None => return unsupported("a chunk belongs to no process"),
                },
            }
        }
        Ok(())
    }

    /// Lets the process tree run.
    pub fn finish(self) -> Result<ProcessTree, Error> {
        let Self { description, mut tree, mut supplies, injectors, ids, .. } = self;
        let alias = |(&known, &real)| Alias { known, real, tid_address: 0 };
        let process_aliases: Vec<Alias> = ids.iter().map(alias).collect();
        supplies.make_sockets()?;
        let mut stopped = Vec::new();
        for (index, program) in description.programs() {
            let injector = &injectors[&index];
            injector.finish_memory(&mut tree, program, &mut supplies)?;
            supplies.furnish(&mut tree, injector, index)?;
            let threads = injector.start_threads(&mut tree, program)?;
            let mut aliases = process_aliases.clone();
            let now = Clocks::of(injector.tracee, &mut tree)?;
            for (&(tracee, real), thread) in threads.iter().zip(&program.threads) {
                thread.deadline.iter().try_for_each(|deadline| deadline.renew(tracee, &now))?;
                let alias = Alias { known: thread.id, real, tid_address: thread.tid_address };
                aliases.extend((thread.tid_address != 0).then_some(alias));
            }
            RemoteControlPage::of(injector.tracee.tid)
                .map_or(Ok(()), |control_page| control_page.add_aliases(&aliases))?;
            injector.set_state(&mut tree, program, &threads)?;
            injector.remove_workshop(&mut tree)?;
            for ((tracee, _), thread) in threads.into_iter().zip(&program.threads) {
                tracee
                    .set_extended_state(thread.extended_state.lay_out(tracee.extended_state()?)?)?;
                let registers = crate::tracee::registers_from_words(thread.registers);
                let saved = Some((registers, thread.blocked_signals));
                stopped.push(Stopped { process: injector.tracee.tid, tid: tracee.tid, saved });
            }
        }
        supplies.finish()?;
        tree.wish_for_id(description.next_id).doing("letting it run")?;
        tree.keep().doing("letting it run")?;
        drop(Frozen { tree: &mut tree, members: Vec::new(), threads: stopped });
        Ok(tree)
    }
}
