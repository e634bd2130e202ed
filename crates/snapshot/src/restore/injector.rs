//! A stopped process that makes the system calls that it is told to.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use libc::c_long;
use nix::unistd::Pid;

use crate::description::PAGE_BYTES;
use crate::tracee::Tracee;
use crate::vdso::Vdso;
use crate::{Error, ProcessTree, procfs};

pub const READ_WRITE: i32 = libc::PROT_READ | libc::PROT_WRITE;
pub const ANONYMOUS: i32 = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
/// Linux allows a command line and environment 6 MiB.
pub const STAGE_BYTES: u64 = 2048 * PAGE_BYTES;

#[derive(Clone, Copy)]
pub struct SyscallInjector {
    pub tracee: Tracee,
    /// Its id as it sees it.
    pub id: i32,
    /// Where the arguments of its calls are put.
    pub stage: u64,
    /// Its descriptor of a file with the pages of its copied files, end to end.
    pub copies: u64,
}

impl SyscallInjector {
    /// Takes over a tracee that has the memory of whatever it last ran.
    pub fn new(tree: &mut ProcessTree, pid: Pid) -> Result<Self, Error> {
        let tracee =
            Tracee { tid: pid, gadget: Vdso::of(pid, &procfs::areas(pid, "maps")?)?.gadget };
        tracee.set_blocked_signals(u64::MAX)?;
        let arguments = [0, STAGE_BYTES, READ_WRITE as u64, ANONYMOUS as u64, u64::MAX];
        let stage = tracee.call(tree, "mapping memory", libc::SYS_mmap, &arguments)?;
        let id = procfs::inner_id(&procfs::text(pid, "status")?, "NSpid")?;
        Ok(Self { tracee, id, stage, copies: 0 })
    }

    pub fn call(
        &self,
        tree: &mut ProcessTree,
        action: &str,
        number: c_long,
        arguments: &[u64],
    ) -> Result<u64, Error> {
        self.tracee.call(tree, action, number, arguments)
    }

    /// Copies an argument into the process, over the previous one.
    pub fn stage(&self, bytes: &[u8]) -> Result<u64, Error> {
        self.tracee.write(self.stage, bytes).map(|()| self.stage)
    }

    pub fn stage_words(&self, words: &[u64]) -> Result<u64, Error> {
        self.stage(bytemuck::cast_slice(words))
    }

    pub fn stage_text(&self, text: &[u8]) -> Result<u64, Error> {
        self.stage(&[text, &[0]].concat())
    }

    pub fn enter(&self, tree: &mut ProcessTree, directory: &OsStr) -> Result<(), Error> {
        let action = format!("entering {}", directory.display());
        self.call(tree, &action, libc::SYS_chdir, &[self.stage_text(directory.as_bytes())?])
            .map(drop)
    }

    /// Leaves it stopped before the program's first instruction, and no injector.
    pub fn exec(
        &self,
        tree: &mut ProcessTree,
        program: &OsStr,
        words: &[&[u8]],
        environment: &[&[u8]],
    ) -> Result<(), Error> {
        let table_bytes = 8 * (words.len() + environment.len() + 2) as u64;
        let (mut table, mut texts) = (Vec::new(), [program.as_bytes(), &[0]].concat());
        for list in [words, environment] {
            for text in list {
                table.push(self.stage + table_bytes + texts.len() as u64);
                texts.extend([text, &[0][..]].concat());
            }
            table.push(0);
        }
        let stage = self.stage(&[bytemuck::cast_slice(&table), &texts[..]].concat())?;
        let arguments = [stage + table_bytes, stage, stage + 8 * (words.len() as u64 + 1)];
        self.call(tree, &format!("starting {}", program.display()), libc::SYS_execve, &arguments)
            .map(drop)
    }
}
