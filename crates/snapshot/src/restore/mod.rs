//! Bringing an image back. New processes are stopped at their `exec`, emptied, and rebuilt by system
//! calls made in their names. Nothing of the image runs until all of it is in place.

mod container;
mod files;
mod memory;
mod program;
mod puppet;
mod tree;

use std::collections::BTreeMap;

use cmde_protocol::board::Alias;

use crate::board::RemoteBoard;
use crate::deadlines::Clocks;
use crate::description::Description;
use crate::freeze::{Frozen, Stopped};
use crate::keeper::Request;
use crate::pages::Space;
use crate::{Context, Error, Family, Given, Layer, Setting, unsupported};
use files::Supplies;
pub(crate) use program::{KEPT_LIMITS, rearmed};
use puppet::Puppet;

/// A family that has its memory maps and waits for the contents.
pub struct Restoring<'a> {
    description: &'a Description,
    family: Family,
    supplies: Supplies<'a>,
    /// The processes that run, by their places in the description.
    puppets: BTreeMap<usize, Puppet>,
    /// For the id of each process and group in the image, the one that it has now.
    ids: BTreeMap<i32, i32>,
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
        let mut family = Family::found(&given, setting).doing(ACTION)?;
        if family.setting.has_namespaces {
            family.ask(&Request::SetClocks(description.clocks)).doing("setting its clocks")?;
        }
        let mut restoring =
            Self { description, family, supplies, puppets: BTreeMap::new(), ids: BTreeMap::new() };
        restoring.grow_tree()?;
        for (index, program) in description.programs() {
            let puppet = restoring.puppets.get_mut(&index).ok_or(Error::Ended)?;
            puppet.lay_out_memory(&mut restoring.family, program)?;
        }
        restoring.supplies.make_blobs(restoring.family.first)?;
        Ok(restoring)
    }

    /// Puts a chunk in its place.
    pub fn fill(&mut self, layer: &Layer, chunk: &[u8]) -> Result<(), Error> {
        for (place, bytes) in layer.parts(chunk)? {
            match layer.window.space {
                Space::Blob(blob) => self.supplies.fill_blob(blob, place, bytes)?,
                Space::Process(index) => match self.puppets.get(&index) {
                    Some(puppet) => puppet.tracee.write(place, bytes)?,
                    None => return unsupported("a chunk belongs to no process"),
                },
            }
        }
        Ok(())
    }

    /// Lets the family run.
    pub fn finish(self) -> Result<Family, Error> {
        let Self { description, mut family, mut supplies, puppets, ids } = self;
        let alias = |(&known, &real)| Alias { known, real, tid_address: 0 };
        let process_aliases: Vec<Alias> = ids.iter().map(alias).collect();
        let mut stopped = Vec::new();
        for (index, program) in description.programs() {
            let puppet = &puppets[&index];
            puppet.finish_memory(&mut family, program, &mut supplies)?;
            supplies.furnish(&mut family, puppet, index)?;
            let threads = puppet.start_threads(&mut family, program)?;
            let mut aliases = process_aliases.clone();
            let now = Clocks::of(puppet.tracee, &mut family)?;
            for (&(tracee, real), thread) in threads.iter().zip(&program.threads) {
                thread.deadline.iter().try_for_each(|deadline| deadline.renew(tracee, &now))?;
                aliases.extend((thread.tid_address != 0).then_some(Alias {
                    known: thread.id,
                    real,
                    tid_address: thread.tid_address,
                }));
            }
            RemoteBoard::of(puppet.tracee.tid)
                .map_or(Ok(()), |board| board.add_aliases(&aliases))?;
            puppet.set_state(&mut family, program, &threads)?;
            puppet.remove_workshop(&mut family)?;
            for ((tracee, _), thread) in threads.into_iter().zip(&program.threads) {
                tracee
                    .set_extended_state(thread.extended_state.lay_out(tracee.extended_state()?)?)?;
                let saved =
                    (crate::tracee::registers_from_words(thread.registers), thread.blocked_signals);
                stopped.push(Stopped {
                    process: puppet.tracee.tid,
                    tid: tracee.tid,
                    saved: Some(saved),
                });
            }
        }
        drop(supplies);
        family.wish_for_id(description.next_id).doing("letting it run")?;
        family.keep().doing("letting it run")?;
        drop(Frozen { family: &mut family, members: Vec::new(), threads: stopped });
        Ok(family)
    }
}
