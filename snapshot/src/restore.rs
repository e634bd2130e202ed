//! Bringing an image back. A new process is stopped at its `exec`, emptied, and rebuilt by system
//! calls made in its name.

use std::ffi::OsStr;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;

use libc::c_long;
use nix::sys::ptrace;
use rustix::process::{Resource, Rlimit};

use crate::capture::LIMITS;
use crate::description::{Backing, Description, Extent, Origin, PAGE_BYTES, Region, Thread};
use crate::tracee::{self, SYSCALL_INSTRUCTION, Tracee};
use crate::{Context, Error, Given, Launch, Process, files, memory, procfs};

/// A page of code, pages for arguments, and room to set the vdso aside.
const WORKSHOP_BYTES: u64 = 256 * PAGE_BYTES;
const ARGUMENTS_OFFSET: u64 = PAGE_BYTES;
const VDSO_OFFSET: u64 = 16 * PAGE_BYTES;
const USER_SPACE_END: u64 = 0x7fff_ffff_f000;
const READ_WRITE: i32 = libc::PROT_READ | libc::PROT_WRITE;
const ANONYMOUS: i32 = libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;

/// A process that has its memory map and waits for the contents.
pub struct Restoring<'a> {
    description: &'a Description,
    process: Process,
    leader: Tracee,
    workshop: u64,
    given_numbers: Vec<i32>,
}

impl<'a> Restoring<'a> {
    pub fn begin(description: &'a Description, given: &Given) -> Result<Self, Error> {
        let mut process = start_stub(description, given)?;
        let pid = process.pid;
        process.next_stop(pid)?;
        ptrace::setoptions(pid, tracee::OPTIONS).doing("tracing the new process")?;
        let areas = procfs::areas(pid, "maps")?;
        let (vdso, gadget) = memory::vdso(pid, &areas)?;
        if vdso != description.vdso {
            return Err(Error::Unsupported("it was taken under another kernel".into()));
        }
        let leader = Tracee { tid: pid, gadget };
        leader.set_blocked_signals(u64::MAX)?;
        let given_numbers = given.iter().map(|(number, _)| *number).collect();
        let mut restoring = Self {
            description,
            process,
            leader,
            workshop: free_address(description),
            given_numbers,
        };
        restoring.set_up_workshop()?;
        restoring.clear_memory(areas)?;
        for region in &description.regions {
            restoring.map(region)?;
        }
        Ok(restoring)
    }

    /// Puts a chunk in its place.
    pub fn fill(&mut self, extent: &Extent, mut chunk: &[u8]) -> Result<(), Error> {
        if chunk.len() != extent.bytes() {
            return Err(Error::Unsupported("a chunk has the wrong size".into()));
        }
        for stretch in extent.stretches() {
            let (pages, rest) = chunk.split_at(length(&stretch) as usize);
            self.leader.write(stretch.start, pages)?;
            chunk = rest;
        }
        Ok(())
    }

    /// Lets the process run.
    pub fn finish(mut self) -> Result<Process, Error> {
        let description = self.description;
        for region in &description.regions {
            self.protect(region)?;
        }
        self.set_bounds()?;
        self.open_files()?;
        self.set_process_state()?;
        let mut tracees = vec![self.leader];
        for _ in 1..description.threads.len() {
            let flags = libc::CLONE_VM
                | libc::CLONE_FS
                | libc::CLONE_FILES
                | libc::CLONE_SIGHAND
                | libc::CLONE_THREAD
                | libc::CLONE_SYSVSEM;
            tracees.push(self.leader.clone_with(&mut self.process, "starting a thread", flags)?);
        }
        for (&tracee, thread) in tracees.iter().zip(&description.threads) {
            self.register_thread(tracee, thread)?;
            thread.deadline.iter().try_for_each(|deadline| deadline.renew(tracee))?;
        }
        // The thread stops on its way out of the call, and so never returns to the missing page.
        self.call("removing the workshop", libc::SYS_munmap, &[self.workshop, WORKSHOP_BYTES])?;
        for (tracee, thread) in tracees.iter().zip(&description.threads) {
            tracee.set_extended_state(&thread.extended_state)?;
            tracee.set_registers(tracee::registers_from_words(thread.registers))?;
            tracee.set_blocked_signals(thread.blocked_signals)?;
        }
        for tracee in tracees.iter().rev() {
            // A thread that is let go may end the whole process at once, which is no failure of ours.
            if ptrace::detach(tracee.tid, None).is_err() {
                self.process.end();
            }
        }
        Ok(self.process)
    }

    fn call(&mut self, action: &str, number: c_long, arguments: &[u64]) -> Result<u64, Error> {
        self.leader.call(&mut self.process, action, number, arguments)
    }

    /// Copies an argument into the process, over the previous one.
    fn stage(&self, bytes: &[u8]) -> Result<u64, Error> {
        let address = self.workshop + ARGUMENTS_OFFSET;
        self.leader.write(address, bytes)?;
        Ok(address)
    }

    fn stage_text(&self, text: &[u8]) -> Result<u64, Error> {
        self.stage(&[text, &[0]].concat())
    }

    fn mmap(
        &mut self,
        range: &Range<u64>,
        protection: i32,
        flags: i32,
        file: (i32, u64),
    ) -> Result<u64, Error> {
        let flags = flags | libc::MAP_FIXED_NOREPLACE;
        let arguments =
            [range.start, length(range), protection as u64, flags as u64, file.0 as u64, file.1];
        self.call("mapping memory", libc::SYS_mmap, &arguments)
    }

    fn set_up_workshop(&mut self) -> Result<(), Error> {
        let start = self.workshop;
        self.mmap(
            &(start..start + VDSO_OFFSET),
            READ_WRITE,
            libc::MAP_PRIVATE | ANONYMOUS,
            (-1, 0),
        )?;
        self.leader.write(start, &SYSCALL_INSTRUCTION)?;
        let executable = (libc::PROT_READ | libc::PROT_EXEC) as u64;
        self.call("making code executable", libc::SYS_mprotect, &[start, PAGE_BYTES, executable])?;
        self.leader.gadget = start;
        Ok(())
    }

    /// Unmaps all that `exec` mapped, but for the kernel's own areas, which move to where they were.
    fn clear_memory(&mut self, areas: Vec<procfs::Area>) -> Result<(), Error> {
        let mut aside = self.workshop + VDSO_OFFSET;
        let mut moves = Vec::new();
        for area in areas.into_iter().filter(procfs::Area::is_kernels) {
            let (backing, len) = (Backing::Kernel(area.name), length(&area.range));
            let region = self
                .description
                .regions
                .iter()
                .find(|region| region.backing == backing && length(&region.range) == len);
            let region =
                region.ok_or(Error::Unsupported("it was taken under another kernel".into()))?;
            self.move_area(area.range.start, len, aside)?;
            moves.push((aside, len, region.range.start));
            aside += len;
        }
        for range in [0..self.workshop, self.workshop + WORKSHOP_BYTES..USER_SPACE_END] {
            self.call(
                "emptying the new process",
                libc::SYS_munmap,
                &[range.start, length(&range)],
            )?;
        }
        moves.into_iter().try_for_each(|(from, len, to)| self.move_area(from, len, to))
    }

    fn move_area(&mut self, from: u64, len: u64, to: u64) -> Result<(), Error> {
        let flags = (libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED) as u64;
        self.call("moving the vdso", libc::SYS_mremap, &[from, len, len, flags, to]).map(drop)
    }

    fn map(&mut self, region: &Region) -> Result<(), Error> {
        let (flags, file) = match region.backing {
            Backing::Kernel(_) => return Ok(()),
            Backing::Given { number, offset } => (libc::MAP_SHARED, (number, offset)),
            Backing::Private => (libc::MAP_PRIVATE | ANONYMOUS, (-1, 0)),
            Backing::Stack => (libc::MAP_PRIVATE | libc::MAP_GROWSDOWN | ANONYMOUS, (-1, 0)),
            Backing::SharedAnonymous => (libc::MAP_SHARED | ANONYMOUS, (-1, 0)),
        };
        self.mmap(&region.range, READ_WRITE, flags, file)?;
        for &advice in &region.advice {
            self.call(
                "advising on memory",
                libc::SYS_madvise,
                &[region.range.start, length(&region.range), advice as u64],
            )?;
        }
        Ok(())
    }

    fn protect(&mut self, region: &Region) -> Result<(), Error> {
        if region.protection != READ_WRITE && !matches!(region.backing, Backing::Kernel(_)) {
            let arguments = [region.range.start, length(&region.range), region.protection as u64];
            self.call("protecting memory", libc::SYS_mprotect, &arguments)?;
        }
        Ok(())
    }

    fn set_bounds(&mut self) -> Result<(), Error> {
        const MAP_BYTES: u64 = 13 * 8;
        let Description { bounds, auxv, .. } = self.description;
        let auxv_address = self.workshop + ARGUMENTS_OFFSET + MAP_BYTES;
        // An `exe_fd` of -1 leaves the executable alone, and so needs no privilege.
        let tail = [auxv_address, auxv.len() as u64 | u64::from(u32::MAX) << 32];
        let map = self.stage(
            &[bytemuck::cast_slice(bounds), bytemuck::cast_slice(&tail), &auxv[..]].concat(),
        )?;
        let arguments = [libc::PR_SET_MM as u64, libc::PR_SET_MM_MAP as u64, map, MAP_BYTES];
        self.call("setting the heap's bounds", libc::SYS_prctl, &arguments).map(drop)
    }

    fn set_soft_limit(&self, resource: Resource, wanted: u64) -> Result<(), Error> {
        let maximum = rustix::process::getrlimit(resource).maximum;
        let current = Some(wanted.min(maximum.unwrap_or(u64::MAX)));
        let pid = rustix::process::Pid::from_raw(self.process.pid.as_raw());
        rustix::process::prlimit(pid, resource, Rlimit { current, maximum })
            .map(drop)
            .doing("setting a limit")
    }

    fn open_files(&mut self) -> Result<(), Error> {
        self.set_soft_limit(Resource::Nofile, u64::MAX)?;
        let files = &self.description.files;
        // The process may have moved the given files about, so they are set aside first.
        let numbers = files.iter().map(|file| file.number).chain(self.given_numbers.clone());
        let floor = numbers.max().unwrap_or(0) as u64 + 1;
        let mut aside = Vec::new();
        for number in self.given_numbers.clone() {
            let arguments = [number as u64, libc::F_DUPFD as u64, floor];
            aside.push((number, self.call("setting a file aside", libc::SYS_fcntl, &arguments)?));
            self.close(number as u64)?;
        }
        for file in files {
            let number = file.number as u64;
            let from = match &file.origin {
                Origin::Given(given) => {
                    let found = aside.iter().find(|(number, _)| number == given);
                    found.ok_or(Error::Unsupported(format!("descriptor {given} was not given")))?.1
                }
                Origin::DuplicateOf(original) => *original as u64,
                Origin::Path { path, flags, offset, fingerprint } => {
                    let opened = self.reopen(path, *flags, *offset)?;
                    if let Some(known) = *fingerprint
                        && files::fingerprint(self.process.pid, opened as i32, *offset)? != known
                    {
                        return Err(Error::Unsupported(format!(
                            "{} is no longer the file that it was writing",
                            path.display()
                        )));
                    }
                    opened
                }
            };
            if from != number {
                self.call("placing a file", libc::SYS_dup2, &[from, number])?;
                if matches!(file.origin, Origin::Path { .. }) {
                    self.close(from)?;
                }
            }
            self.call(
                "marking a file",
                libc::SYS_fcntl,
                &[number, libc::F_SETFD as u64, file.close_on_exec.into()],
            )?;
        }
        aside.into_iter().try_for_each(|(_, copy)| self.close(copy))
    }

    fn close(&mut self, number: u64) -> Result<(), Error> {
        self.call("closing a file", libc::SYS_close, &[number]).map(drop)
    }

    fn reopen(&mut self, path: &OsStr, flags: i32, offset: u64) -> Result<u64, Error> {
        let action = format!("opening {} again", path.display());
        let flags = flags & !(libc::O_CREAT | libc::O_EXCL | libc::O_TRUNC);
        let number =
            self.call(&action, libc::SYS_open, &[self.stage_text(path.as_bytes())?, flags as u64])?;
        if offset != 0 {
            self.call(&action, libc::SYS_lseek, &[number, offset, libc::SEEK_SET as u64])?;
        }
        Ok(number)
    }

    fn set_process_state(&mut self) -> Result<(), Error> {
        let description = self.description;
        let action = format!("entering {}", description.directory.display());
        self.call(&action, libc::SYS_chdir, &[self.stage_text(description.directory.as_bytes())?])?;
        self.call("setting the umask", libc::SYS_umask, &[description.umask.into()])?;
        for (resource, &limit) in LIMITS.into_iter().zip(&description.limits) {
            self.set_soft_limit(resource, limit)?;
        }
        for (signal, action) in &description.signal_actions {
            let arguments = [*signal as u64, self.stage(bytemuck::bytes_of(action))?, 0, 8];
            self.call("setting a signal's action", libc::SYS_rt_sigaction, &arguments)?;
        }
        for (which, timer) in (0..).zip(&description.timers) {
            self.call(
                "setting a timer",
                libc::SYS_setitimer,
                &[which, self.stage(bytemuck::bytes_of(timer))?],
            )?;
        }
        Ok(())
    }

    /// Tells the kernel what libc told it when the thread first started.
    fn register_thread(&mut self, tracee: Tracee, thread: &Thread) -> Result<(), Error> {
        const ACTION: &str = "setting a thread up";
        let name = self.stage_text(&thread.name)?;
        tracee.call(
            &mut self.process,
            ACTION,
            libc::SYS_prctl,
            &[libc::PR_SET_NAME as u64, name],
        )?;
        let [base, flags, size] = thread.signal_stack;
        if size != 0 {
            let flags = u64::from(flags as u32 & !(libc::SS_ONSTACK as u32));
            let stack = self.stage(bytemuck::bytes_of(&[base, flags, size]))?;
            tracee.call(&mut self.process, ACTION, libc::SYS_sigaltstack, &[stack])?;
        }
        tracee.call(&mut self.process, ACTION, libc::SYS_set_tid_address, &[thread.tid_address])?;
        tracee.call(&mut self.process, ACTION, libc::SYS_set_robust_list, &thread.robust_list)?;
        let [address, len, signature] = thread.rseq;
        if address != 0 {
            tracee.call(
                &mut self.process,
                ACTION,
                libc::SYS_rseq,
                &[address, len, 0, signature],
            )?;
        }
        Ok(())
    }
}

/// Any program will do, as none of it runs. The image's own keeps `/proc/self/exe` true.
fn start_stub(description: &Description, given: &Given) -> Result<Process, Error> {
    let start = |program: &OsStr| {
        let launch = Launch {
            program: program.into(),
            name: description.executable.clone(),
            arguments: Vec::new(),
            environment: Vec::new(),
            directory: "/".into(),
        };
        Process::start(&launch, given, true)
    };
    start(&description.executable)
        .or_else(|_| start("/proc/self/exe".as_ref()))
        .doing("starting a process to restore into")
}

/// A place for the workshop that neither the image nor a fresh process uses.
fn free_address(description: &Description) -> u64 {
    let mut address = 0x1000_0000_0000;
    for region in &description.regions {
        if region.range.start < address + WORKSHOP_BYTES && address < region.range.end {
            address = region.range.end;
        }
    }
    address
}

fn length(range: &Range<u64>) -> u64 {
    range.end.saturating_sub(range.start)
}
