//! Reading `/proc`.

use std::ffi::OsString;
use std::ops::Range;

use nix::errno::Errno;
use nix::unistd::Pid;

use crate::process::FileId;
use crate::{Context, Error};

/// One entry of `smaps`.
#[derive(Clone, Debug, Default)]
pub struct Area {
    pub range: Range<u64>,
    pub protection: i32,
    pub shared: bool,
    pub offset: u64,
    pub file: FileId,
    pub name: String,
    /// Whether any page is the process's own, and not just a file's.
    pub has_own_pages: bool,
    flags: String,
}

impl Area {
    pub fn has_flag(&self, flag: &str) -> bool {
        self.flags.split(' ').any(|present| present == flag)
    }

    pub fn is_kernels(&self) -> bool {
        self.name == "[vdso]" || self.name.starts_with("[vvar")
    }

    fn parse(line: &str) -> Option<Self> {
        let hex = |text| u64::from_str_radix(text, 16).ok();
        let mut fields = line.splitn(6, ' ');
        let (start, end) = fields.next()?.split_once('-')?;
        let permissions = fields.next()?;
        let offset = hex(fields.next()?)?;
        let (major, minor) = fields.next()?.split_once(':')?;
        let bits = [('r', libc::PROT_READ), ('w', libc::PROT_WRITE), ('x', libc::PROT_EXEC)];
        Some(Self {
            range: hex(start)?..hex(end)?,
            protection: bits
                .iter()
                .filter(|(letter, _)| permissions.contains(*letter))
                .map(|(_, bit)| bit)
                .sum(),
            shared: permissions.ends_with('s'),
            offset,
            file: (
                libc::makedev(hex(major)? as u32, hex(minor)? as u32),
                fields.next()?.parse().ok()?,
            ),
            name: fields.next().unwrap_or("").trim_start().into(),
            ..Self::default()
        })
    }
}

pub fn bytes(pid: Pid, file: &str) -> Result<Vec<u8>, Error> {
    std::fs::read(format!("/proc/{pid}/{file}")).doing(&format!("reading /proc/{pid}/{file}"))
}

pub fn text(pid: Pid, file: &str) -> Result<String, Error> {
    Ok(String::from_utf8_lossy(&bytes(pid, file)?).into_owned())
}

pub fn link(pid: Pid, file: &str) -> Result<OsString, Error> {
    let target = std::fs::read_link(format!("/proc/{pid}/{file}"));
    Ok(target.doing(&format!("reading /proc/{pid}/{file}"))?.into())
}

pub fn thread_name(pid: Pid, tid: Pid) -> Result<Vec<u8>, Error> {
    Ok(bytes(pid, &format!("task/{tid}/comm"))?.trim_ascii_end().to_vec())
}

/// The numbered entries of a directory, in order.
pub fn numbers(pid: Pid, directory: &str) -> Result<Vec<i32>, Error> {
    let entries = std::fs::read_dir(format!("/proc/{pid}/{directory}")).doing("listing /proc")?;
    let mut numbers: Vec<i32> =
        entries.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok()).collect();
    numbers.sort_unstable();
    Ok(numbers)
}

/// The number after `key` in a file of `key: value` lines.
pub fn field(text: &str, key: &str, radix: u32) -> Result<u64, Error> {
    let value = text.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix(':'));
    value
        .and_then(|value| u64::from_str_radix(value.trim(), radix).ok())
        .ok_or(Errno::EINVAL)
        .doing(&format!("finding {key} in /proc"))
}

/// `file` is `maps`, or the slower `smaps` if flags and page counts are wanted.
pub fn areas(pid: Pid, file: &str) -> Result<Vec<Area>, Error> {
    let mut areas: Vec<Area> = Vec::new();
    for line in text(pid, file)?.lines() {
        if !line.starts_with(|first: char| first.is_ascii_uppercase()) {
            areas.push(Area::parse(line).ok_or(Errno::EINVAL).doing("parsing the memory map")?);
            continue;
        }
        match (line.split_once(':'), areas.last_mut()) {
            (Some(("Anonymous" | "Swap", size)), Some(area)) => {
                area.has_own_pages |= size.trim() != "0 kB"
            }
            (Some(("VmFlags", flags)), Some(area)) => area.flags = flags.into(),
            _ => {}
        }
    }
    areas.retain(|area| area.name != "[vsyscall]");
    Ok(areas)
}

/// The bounds of [`crate::Description`], but for the end of the heap, which `stat` lacks.
pub fn bounds(pid: Pid, heap_end: u64) -> Result<[u64; 11], Error> {
    let stat = text(pid, "stat")?;
    // The name may hold anything, so fields are counted from its end. The next one is the third.
    let fields: Vec<&str> = stat.rsplit(')').next().unwrap_or("").split_whitespace().collect();
    let mut bounds = [heap_end; 11];
    for (bound, number) in bounds.iter_mut().zip([26, 27, 45, 46, 47, 0, 28, 48, 49, 50, 51]) {
        if number != 0 {
            let field = fields.get(number - 3).and_then(|field| field.parse().ok());
            *bound = field.ok_or(Errno::EINVAL).doing("parsing the process's stat")?;
        }
    }
    Ok(bounds)
}
