//! Giving a process the memory map of its image.

use std::ops::Range;
use std::os::unix::fs::FileExt;

use super::files::Supplies;
use super::injector::{ANONYMOUS, READ_WRITE, STAGE_BYTES, SyscallInjector};
use crate::description::{Backing, PAGE_BYTES, Program, Region, length};
use crate::procfs::{self, Area};
use crate::tracee::{SYSCALL_INSTRUCTION, registers_from_words};
use crate::vdso::{self, Vdso};
use crate::{Context, Error, ProcessTree, unsupported};

/// A page of code, and the stage.
const WORKSHOP_BYTES: u64 = PAGE_BYTES + STAGE_BYTES;
/// After the workshop, to set the kernel's own areas aside. Under another kernel they stay there.
const ASIDE_BYTES: u64 = 256 * PAGE_BYTES;
const USER_SPACE_END: u64 = 0x7fff_ffff_f000;

impl SyscallInjector {
    pub fn lay_out_memory(
        &mut self,
        tree: &mut ProcessTree,
        program: &Program,
    ) -> Result<(), Error> {
        let areas = procfs::areas(self.tracee.tid, "maps")?;
        let vdso = Vdso::of(self.tracee.tid, &areas)?;
        let workshop = free_address(program);
        self.map(tree, &(workshop..workshop + WORKSHOP_BYTES), READ_WRITE, ANONYMOUS, None)?;
        self.tracee.write(workshop, &SYSCALL_INSTRUCTION)?;
        self.protect(tree, &(workshop..workshop + PAGE_BYTES), libc::PROT_READ | libc::PROT_EXEC)?;
        (self.tracee.gadget, self.stage) = (workshop, workshop + PAGE_BYTES);
        // Its own stack is about to go, and the image's may be elsewhere.
        let rsp = workshop + WORKSHOP_BYTES;
        self.tracee.set_registers(libc::user_regs_struct { rsp, ..self.tracee.registers()? })?;

        let own: Vec<Area> = areas.into_iter().filter(Area::is_kernels).collect();
        let aside = |address: u64| workshop + WORKSHOP_BYTES + (address - own[0].range.start);
        own.iter().try_for_each(|area| {
            self.move_area(tree, &area.range, area.range.start, aside(area.range.start))
        })?;
        for range in [0..workshop, workshop + WORKSHOP_BYTES + ASIDE_BYTES..USER_SPACE_END] {
            let arguments = [range.start, length(&range)];
            self.call(tree, "emptying the new process", libc::SYS_munmap, &arguments)?;
        }
        let old_place = |area: &Area| {
            let is_it = |region: &&Region| {
                matches!(&region.backing, Backing::Kernel(name) if area.name == **name)
                    && length(&region.range) == length(&area.range)
            };
            Some(program.regions.iter().find(is_it)?.range.start)
        };
        let [(new, blank), (old, restorer)] =
            [&vdso.text, &program.vdso].map(|text| vdso::split(text));
        if new == old && blank != restorer {
            let memory =
                std::fs::File::options().write(true).open(format!("/proc/{}/mem", self.tracee.tid));
            let address = aside(vdso::kernels_part(&vdso.range).end);
            memory
                .and_then(|memory| memory.write_all_at(restorer, address))
                .doing("writing to the vdso")?;
        }
        match own.iter().map(old_place).collect::<Option<Vec<_>>>().filter(|_| new == old) {
            Some(places) => own.iter().zip(places).try_for_each(|(area, to)| {
                self.move_area(tree, &area.range, aside(area.range.start), to)
            })?,
            None => self.redirect_vdso(tree, program, &vdso.text, aside(vdso.range.start))?,
        }
        let name = self.stage_text(b"restored")?;
        self.copies = self.call(tree, "mapping memory", libc::SYS_memfd_create, &[name])?;
        let mut copied = 0;
        for region in &program.regions {
            match region.backing {
                Backing::Copy => {
                    let file = Some((self.copies, copied));
                    copied += length(&region.range);
                    self.call(tree, "mapping memory", libc::SYS_ftruncate, &[self.copies, copied])?;
                    self.map(tree, &region.range, READ_WRITE, libc::MAP_SHARED, file)?;
                    continue;
                }
                Backing::Private => self.map(tree, &region.range, READ_WRITE, ANONYMOUS, None)?,
                Backing::Stack => {
                    let flags = ANONYMOUS | libc::MAP_GROWSDOWN;
                    self.map(tree, &region.range, READ_WRITE, flags, None)?
                }
                _ => continue,
            }
            self.advise(tree, region)?;
        }
        Ok(())
    }

    fn redirect_vdso(
        &self,
        tree: &mut ProcessTree,
        program: &Program,
        new: &[u8],
        address: u64,
    ) -> Result<(), Error> {
        let is_vdso = |region: &&Region| region.backing == Backing::Kernel("[vdso]".into());
        let old = program.regions.iter().find(is_vdso);
        let Some(Region { range, protection, .. }) = old else { return Ok(()) };
        if program.threads.iter().any(|thread| {
            vdso::kernels_part(range).contains(&registers_from_words(thread.registers).rip)
        }) {
            return unsupported(
                "it was taken under another kernel, with a thread inside that one's vdso",
            );
        }
        self.map(tree, range, READ_WRITE, ANONYMOUS, None)?;
        self.tracee.write(range.start, &vdso::redirected(&program.vdso, new, address)?)?;
        self.protect(tree, range, *protection)
    }

    /// The contents are in place.
    pub fn finish_memory(
        &self,
        tree: &mut ProcessTree,
        program: &Program,
        supplies: &mut Supplies,
    ) -> Result<(), Error> {
        let mut copied = 0;
        for region @ Region { range, protection, backing, .. } in &program.regions {
            match backing {
                Backing::Shared { object, offset, access } => {
                    let file = supplies.lend(tree, self, object, *access)?;
                    self.map(tree, range, *protection, libc::MAP_SHARED, Some((file, *offset)))?;
                    self.call(tree, "closing a file", libc::SYS_close, &[file])?;
                    self.advise(tree, region)?;
                }
                Backing::Copy => {
                    let arguments = [range.start, length(range)];
                    self.call(tree, "mapping memory", libc::SYS_munmap, &arguments)?;
                    let file = Some((self.copies, copied));
                    self.map(tree, range, *protection, libc::MAP_PRIVATE, file)?;
                    copied += length(range);
                    self.advise(tree, region)?;
                }
                Backing::Private | Backing::Stack if *protection != READ_WRITE => {
                    self.protect(tree, range, *protection)?
                }
                _ => {}
            }
        }
        const MAP_BYTES: u64 = 13 * 8;
        // An `exe_fd` of -1 leaves the executable alone, and so needs no privilege.
        let tail = [self.stage + MAP_BYTES, program.auxv.len() as u64 | u64::from(u32::MAX) << 32];
        let words = [&program.bounds[..], &tail].concat();
        let map = self.stage(&[bytemuck::cast_slice(&words), &program.auxv[..]].concat())?;
        let arguments = [libc::PR_SET_MM as u64, libc::PR_SET_MM_MAP as u64, map, MAP_BYTES];
        self.call(tree, "setting the heap's bounds", libc::SYS_prctl, &arguments).map(drop)
    }

    /// The thread stops on its way out of the call, and so never returns to the missing page.
    pub fn remove_workshop(&self, tree: &mut ProcessTree) -> Result<(), Error> {
        let arguments = [self.tracee.gadget, WORKSHOP_BYTES];
        self.call(tree, "removing the workshop", libc::SYS_munmap, &arguments).map(drop)
    }

    fn map(
        &self,
        tree: &mut ProcessTree,
        range: &Range<u64>,
        protection: i32,
        flags: i32,
        file: Option<(u64, u64)>,
    ) -> Result<(), Error> {
        let ((file, offset), flags) =
            (file.unwrap_or((u64::MAX, 0)), flags | libc::MAP_FIXED_NOREPLACE);
        let arguments = [range.start, length(range), protection as u64, flags as u64, file, offset];
        self.call(tree, "mapping memory", libc::SYS_mmap, &arguments).map(drop)
    }

    fn protect(
        &self,
        tree: &mut ProcessTree,
        range: &Range<u64>,
        protection: i32,
    ) -> Result<(), Error> {
        let arguments = [range.start, length(range), protection as u64];
        self.call(tree, "protecting memory", libc::SYS_mprotect, &arguments).map(drop)
    }

    fn advise(&self, tree: &mut ProcessTree, region: &Region) -> Result<(), Error> {
        let Region { range, advice, .. } = region;
        for &advice in advice {
            let arguments = [range.start, length(range), advice as u64];
            let outcome = self.call(tree, "advising on memory", libc::SYS_madvise, &arguments);
            // Not every kernel has huge pages.
            if ![libc::MADV_HUGEPAGE, libc::MADV_NOHUGEPAGE].contains(&advice) {
                outcome?;
            }
        }
        Ok(())
    }

    fn move_area(
        &self,
        tree: &mut ProcessTree,
        size_of: &Range<u64>,
        from: u64,
        to: u64,
    ) -> Result<(), Error> {
        let (len, flags) = (length(size_of), (libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED) as u64);
        self.call(tree, "moving the vdso", libc::SYS_mremap, &[from, len, len, flags, to]).map(drop)
    }
}

/// A place for the workshop that neither the image nor a fresh process uses.
fn free_address(program: &Program) -> u64 {
    let mut address = 0x1000_0000_0000;
    for region in &program.regions {
        if region.range.start < address + WORKSHOP_BYTES + ASIDE_BYTES && address < region.range.end
        {
            address = region.range.end;
        }
    }
    address
}
