//! The control page of a stopped process, if it has one.

use std::collections::HashMap;
use std::mem::offset_of;

use cmde_protocol::control_page::{ADDRESS, ALIASES, Alias, ControlPage, MAGIC};
use nix::unistd::Pid;

use crate::tracee::Tracee;
use crate::{Error, unsupported};

/// Besides its first, a process answers to so many of its latest ids.
const LATER_IDS: usize = 3;

#[derive(Clone, Copy)]
pub struct RemoteControlPage(Tracee);

macro_rules! field {
    ($name:ident) => {
        ADDRESS + offset_of!(ControlPage, $name) as u64
    };
}

impl RemoteControlPage {
    pub fn of(pid: Pid) -> Option<Self> {
        let tracee = Tracee::bare(pid);
        (tracee.read::<u64>(field!(magic)).ok()? == MAGIC).then_some(Self(tracee))
    }

    pub fn is_busy(self) -> Result<bool, Error> {
        Ok(self.0.read::<u32>(field!(busy))? != 0)
    }

    pub fn has_hidden_children(self) -> Result<bool, Error> {
        Ok(self.0.read::<u32>(field!(hidden_children))? != 0)
    }

    pub fn set_gate(self, is_closed: bool) -> Result<(), Error> {
        self.0.write(field!(gate), &u32::from(is_closed).to_ne_bytes())
    }

    pub fn count_pause(self) -> Result<(), Error> {
        self.0.write(field!(pauses), &(self.0.read::<u64>(field!(pauses))? + 1).to_ne_bytes())
    }

    /// Adds the ids that processes and threads had in the image to those that they had before.
    pub fn add_aliases(self, fresh: &[Alias]) -> Result<(), Error> {
        let count = self.0.read::<u32>(field!(alias_count))? as usize;
        let mut aliases: Vec<Alias> = bytemuck::zeroed_vec(count.min(ALIASES));
        self.0.read_into(field!(aliases), bytemuck::cast_slice_mut(&mut aliases))?;
        if aliases.is_empty() && fresh.iter().all(|alias| alias.known == alias.real) {
            return Ok(());
        }
        let mut by_owner: HashMap<(i32, u64), Vec<i32>> = HashMap::new();
        for alias in aliases {
            by_owner.entry((alias.real, alias.tid_address)).or_default().push(alias.known);
        }
        let mut aliases = Vec::new();
        for alias in fresh {
            let mut ids = by_owner.remove(&(alias.known, alias.tid_address)).unwrap_or_default();
            ids.push(alias.known);
            ids.dedup();
            ids.drain(1..ids.len().saturating_sub(LATER_IDS).max(1));
            aliases.extend(ids.into_iter().map(|known| Alias { known, ..*alias }));
        }
        if aliases.len() > ALIASES {
            return unsupported("it has too many threads to be restored without namespaces");
        }
        self.0.write(field!(aliases), bytemuck::cast_slice(&aliases))?;
        self.0.write(field!(alias_count), &(aliases.len() as u32).to_ne_bytes())
    }
}
