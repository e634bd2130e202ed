//! Taking an image. The process is stopped only while it is described and forked; its memory is
//! read from the copy, which never runs.

use libc::user_regs_struct;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use rustix::process::Resource;

use crate::deadlines::Deadline;
use crate::description::{CHUNK_BYTES, Description, Extent, Thread};
use crate::freeze::Frozen;
use crate::memory::{self, Reader, Source};
use crate::tracee::{self, SYSCALL_INSTRUCTION, Tracee};
use crate::{Context, Error, Process, files, procfs};

/// The kernel's own results for a call that is to be made again. The last resumes with state that
/// only the kernel has, so the image repeats the first call in its place.
const RESTART_CODES: [i64; 4] = [-512, -513, -514, -516];

/// The limits that shape what a process can do with its memory and files.
pub(crate) const LIMITS: [Resource; 3] = [Resource::Stack, Resource::Nofile, Resource::Core];

/// An image being read.
pub struct Capture<'a> {
    pub description: Description,
    /// What had to be read during the pause.
    early_chunks: Vec<(Extent, Vec<u8>)>,
    reader: Reader,
    _copy: ForkedCopy<'a>,
}

struct ForkedCopy<'a> {
    process: &'a mut Process,
    tracee: Tracee,
}

impl Drop for ForkedCopy<'_> {
    fn drop(&mut self) {
        let copy = self.tracee.tid;
        if self.process.is_unreaped(copy) && kill(copy, Signal::SIGKILL).is_ok() {
            while self.process.next_stop(copy).is_ok() {}
        }
    }
}

impl Process {
    /// Takes an image. `at_pause` is called while every thread is stopped, and may refuse the moment.
    /// `at_thaw` is called just before they are let go: a SIGSTOP from there keeps the process as
    /// the image has it.
    pub fn capture<T>(
        &mut self,
        at_pause: impl FnOnce() -> Result<T, Error>,
        at_thaw: impl FnOnce(),
    ) -> Result<(Capture<'_>, T), Error> {
        // A stop can cut short a call on a socket or the like, so such a process is never stopped.
        // Other errors here come from its changing meanwhile.
        if let Err(refusal @ Error::Unsupported(_)) =
            refuse_what_cannot_be_saved(self).and_then(|()| files::describe(self))
        {
            return Err(refusal);
        }
        let mut frozen = self.freeze()?;
        frozen.finish_writes()?;
        let noted = at_pause()?;
        let Paused { mut description, early_chunks, sources, copy } = frozen.describe_and_fork()?;
        at_thaw();
        drop(frozen);
        let copy = ForkedCopy { process: self, tracee: copy };
        for signal in (1..=64).filter(|&signal| signal != libc::SIGKILL && signal != libc::SIGSTOP)
        {
            let action =
                copy.tracee.ask(copy.process, libc::SYS_rt_sigaction, &[signal as u64, 0, 8], 2)?;
            description.signal_actions.push((signal, action));
        }
        let reader = Reader::new(copy.tracee, sources)?;
        Ok((Capture { description, early_chunks, reader, _copy: copy }, noted))
    }
}

impl Capture<'_> {
    /// Fills the front of `chunk` with the next [`Extent::bytes`] of memory. While the capture
    /// lives, each page that the process writes has to be copied, so read it quickly.
    pub fn next_chunk(&mut self, chunk: &mut [u8; CHUNK_BYTES]) -> Result<Option<Extent>, Error> {
        let Some((extent, bytes)) = self.early_chunks.pop() else {
            return self.reader.next_chunk(chunk);
        };
        chunk[..bytes.len()].copy_from_slice(&bytes);
        Ok(Some(extent))
    }
}

struct Paused {
    description: Description,
    early_chunks: Vec<(Extent, Vec<u8>)>,
    sources: Vec<Source>,
    copy: Tracee,
}

impl Frozen<'_> {
    fn describe_and_fork(&mut self) -> Result<Paused, Error> {
        let pid = self.process.pid;
        refuse_what_cannot_be_saved(self.process)?;
        let files = files::describe(self.process)?;
        let areas = procfs::areas(pid, "smaps")?;
        let (vdso, gadget) = memory::vdso(pid, &areas)?;
        let classified = areas.iter().map(|area| memory::classify(self.process, area));
        let (regions, sources): (Vec<_>, Vec<_>) = classified.collect::<Result<_, _>>()?;
        let (early, sources) =
            sources.into_iter().flatten().partition(|source| source.needs_the_pause);
        let leader = Tracee { tid: pid, gadget };
        let early_chunks = read_all(Reader::new(leader, early)?)?;

        let threads = (0..self.threads.len()).map(|index| self.describe_thread(index, gadget));
        let threads = threads.collect::<Result<_, _>>()?;
        let mut timers = [[0; 4]; 3];
        for (which, timer) in (0..).zip(&mut timers) {
            *timer = leader.ask(self.process, libc::SYS_getitimer, &[which], 1)?;
        }
        // After the timers, so that one which has just run out is not lost.
        self.refuse_pending_signals()?;
        let heap_end = leader.call(self.process, "finding the heap's end", libc::SYS_brk, &[0])?;
        let mut limits = Vec::new();
        for resource in LIMITS {
            let [soft, _hard] =
                leader.ask::<[u64; 2]>(self.process, libc::SYS_getrlimit, &[resource as u64], 1)?;
            limits.push(soft);
        }
        let description = Description {
            executable: procfs::link(pid, "exe")?,
            directory: procfs::link(pid, "cwd")?,
            umask: procfs::field(&procfs::text(pid, "status")?, "Umask", 8)? as u32,
            limits,
            bounds: procfs::bounds(pid, heap_end)?,
            auxv: procfs::bytes(pid, "auxv")?,
            signal_actions: Vec::new(),
            timers,
            regions,
            vdso,
            files,
            threads,
        };
        // A raw clone runs none of libc's fork handlers, which would stop a BLAS's threads. The copy
        // is our child, so the process never hears of it, and it holds no descriptor of its own.
        let flags = libc::CLONE_PARENT | libc::CLONE_FILES | libc::SIGCHLD;
        let copy = leader.clone_with(self.process, "forking a copy", flags)?;
        Ok(Paused { description, early_chunks, sources, copy })
    }

    fn refuse_pending_signals(&self) -> Result<(), Error> {
        for thread in &self.threads {
            let status = procfs::text(self.process.pid, &format!("task/{}/status", thread.tid))?;
            if procfs::field(&status, "SigPnd", 16)? | procfs::field(&status, "ShdPnd", 16)? != 0 {
                return Err(Error::NotNow("it has a signal pending"));
            }
        }
        Ok(())
    }

    fn describe_thread(&mut self, index: usize, gadget: u64) -> Result<Thread, Error> {
        let tracee = Tracee { tid: self.threads[index].tid, gadget };
        let (stopped, blocked_signals) = *self.threads[index].take_over()?;
        let process = &mut *self.process;
        let registers = wind_back(process, tracee.tid, stopped);
        let is_in_a_call = registers.rip != stopped.rip;
        Ok(Thread {
            deadline: if is_in_a_call { Deadline::of(tracee, &registers)? } else { None },
            name: procfs::thread_name(process.pid, tracee.tid)?,
            registers: tracee::registers_to_words(registers),
            extended_state: tracee.extended_state()?,
            blocked_signals,
            signal_stack: tracee.ask(process, libc::SYS_sigaltstack, &[0], 1)?,
            tid_address: tracee.ask(
                process,
                libc::SYS_prctl,
                &[libc::PR_GET_TID_ADDRESS as u64],
                1,
            )?,
            robust_list: tracee.robust_list()?,
            rseq: tracee.rseq()?,
        })
    }
}

fn refuse_what_cannot_be_saved(process: &Process) -> Result<(), Error> {
    let pid = process.pid;
    for tid in procfs::numbers(pid, "task")? {
        let children = procfs::text(pid, &format!("task/{tid}/children"))?;
        if !children.trim().is_empty() {
            return Err(Error::Unsupported("it has a child process".into()));
        }
    }
    if !procfs::bytes(pid, "timers")?.is_empty() {
        return Err(Error::Unsupported("it has a POSIX timer".into()));
    }
    let directory =
        std::fs::metadata(format!("/proc/{pid}/cwd")).doing("examining its directory")?;
    if std::os::unix::fs::MetadataExt::nlink(&directory) == 0 {
        return Err(Error::Unsupported("its directory has been removed".into()));
    }
    Ok(())
}

/// Registers with which a thread that was stopped in a system call makes that call again.
fn wind_back(process: &mut Process, tid: Pid, mut registers: user_regs_struct) -> user_regs_struct {
    let mut call = std::mem::replace(&mut registers.orig_rax, u64::MAX);
    if (call as i64) < 0 || !RESTART_CODES.contains(&(registers.rax as i64)) {
        return registers;
    }
    // An earlier pause turned the call into this one. If it was not ours the call is unknown, and
    // a restored `restart_syscall` fails with EINTR, as after a signal.
    if call == libc::SYS_restart_syscall as u64
        && let Some(&(place, original)) = process.interrupted.get(&tid)
        && place == registers.rip
    {
        call = original;
    }
    process.interrupted.insert(tid, (registers.rip, call));
    registers.rax = call;
    registers.rip -= SYSCALL_INSTRUCTION.len() as u64;
    registers
}

fn read_all(mut reader: Reader) -> Result<Vec<(Extent, Vec<u8>)>, Error> {
    let mut chunk = bytemuck::zeroed_box::<[u8; CHUNK_BYTES]>();
    let mut chunks = Vec::new();
    while let Some(extent) = reader.next_chunk(&mut chunk)? {
        chunks.push((extent, chunk[..extent.bytes()].to_vec()));
    }
    Ok(chunks)
}
