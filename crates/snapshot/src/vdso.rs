//! The kernel's own library, which libc keeps pointers into.

use std::ops::Range;

use cmde_syscalls::RESTORER_BYTES;
use elf::ElfBytes;
use elf::endian::LittleEndian;
use nix::unistd::Pid;

use crate::procfs::Area;
use crate::tracee::{SYSCALL_INSTRUCTION, Tracee};
use crate::{Error, unsupported};

pub struct Vdso {
    pub range: Range<u64>,
    pub text: Vec<u8>,
    /// The address of a `syscall` instruction in it.
    pub gadget: u64,
}

impl Vdso {
    pub fn of(pid: Pid, areas: &[Area]) -> Result<Self, Error> {
        let missing = || Error::Unsupported("this kernel gives processes no vdso".into());
        let range =
            areas.iter().find(|area| area.name == "[vdso]").ok_or_else(missing)?.range.clone();
        let mut text = vec![0; (range.end - range.start) as usize];
        Tracee::bare(pid).read_into(range.start, &mut text)?;
        let offset =
            text.windows(2).position(|pair| pair == SYSCALL_INSTRUCTION).ok_or_else(missing)?;
        Ok(Self { gadget: range.start + offset as u64, range, text })
    }
}

/// The part of a vdso that is the kernel's own. Its end may hold a restorer for signal handlers.
pub fn kernels_part(range: &Range<u64>) -> Range<u64> {
    range.start..range.end.saturating_sub(RESTORER_BYTES as u64)
}

/// A vdso's text, and that end of it.
pub fn split(text: &[u8]) -> (&[u8], &[u8]) {
    text.split_at(text.len().saturating_sub(RESTORER_BYTES))
}

fn entry_points(text: &[u8]) -> Option<Vec<(&str, usize)>> {
    let (symbols, names) =
        ElfBytes::<LittleEndian>::minimal_parse(text).ok()?.dynamic_symbol_table().ok()??;
    let functions = symbols.iter().filter(|symbol| symbol.st_symtype() == elf::abi::STT_FUNC);
    let named = |symbol: elf::symbol::Symbol| {
        let name = names.get(symbol.st_name as usize).ok()?;
        Some((name.strip_prefix("__vdso_")?, symbol.st_value as usize))
    };
    Some(functions.filter_map(named).collect())
}

/// Another kernel's vdso, with its entry points led on to this kernel's `new` one at `address`.
pub fn redirected(old: &[u8], new: &[u8], address: u64) -> Result<Vec<u8>, Error> {
    const REFUSAL: &str =
        "it was taken under another kernel, whose vdso cannot be led on to this one's";
    let (Some(entries), Some(targets)) = (entry_points(old), entry_points(new)) else {
        return unsupported(REFUSAL);
    };
    let mut text = old.to_vec();
    for &(name, offset) in &entries {
        let target = targets.iter().find(|(other, _)| *other == name);
        let target = target.map(|(_, offset)| address + *offset as u64);
        let system_call = |number: i64| {
            [&[0xb8][..], &(number as u32).to_le_bytes(), &SYSCALL_INSTRUCTION, &[0xc3]].concat()
        };
        let code = match (name, target) {
            // Its state is in the program's memory, in a form that only the old kernel knows.
            ("getrandom", _) => system_call(libc::SYS_getrandom),
            // movabs rax, target; jmp rax
            (_, Some(target)) => [&[0x48, 0xb8][..], &target.to_le_bytes(), &[0xff, 0xe0]].concat(),
            ("clock_getres", None) => system_call(libc::SYS_clock_getres),
            // libc uses no other that some kernels lack.
            (_, None) => continue,
        };
        let place = offset..offset + code.len();
        let is_crowded = entries.iter().any(|(_, other)| *other != offset && place.contains(other));
        match text.get_mut(place) {
            Some(place) if !is_crowded => place.copy_from_slice(&code),
            _ => return unsupported(REFUSAL),
        }
    }
    Ok(text)
}
