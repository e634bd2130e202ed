//! Reading `/proc`.

use std::ffi::{OsStr, OsString};
use std::io::Read;
use std::ops::Range;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::PathBuf;

use nix::errno::Errno;
use nix::unistd::Pid;

use crate::process_tree::FileId;
use crate::{Context, Error};

/// One entry of `smaps`.
#[derive(Clone, Debug, Default)]
pub struct Area {
    pub range: Range<u64>,
    pub protection: i32,
    pub shared: bool,
    pub offset: u64,
    pub file: FileId,
    pub name: OsString,
    /// Whether any page is the process's own, and not just a file's.
    pub has_own_pages: bool,
    flags: String,
}

impl Area {
    pub fn has_flag(&self, flag: &str) -> bool {
        self.flags.split(' ').any(|present| present == flag)
    }

    pub fn is_kernels(&self) -> bool {
        self.name == "[vdso]" || self.name.as_bytes().starts_with(b"[vvar")
    }

    /// Whether the two say the same in `maps`.
    pub fn is_like(&self, other: &Self) -> bool {
        (&self.range, self.protection, self.shared, self.file)
            == (&other.range, other.protection, other.shared, other.file)
            && (self.offset, &self.name) == (other.offset, &other.name)
    }

    fn parse(bytes: &[u8]) -> Option<Self> {
        let name = bytes.splitn(6, |&byte| byte == b' ').nth(5).unwrap_or(&[]).trim_ascii_start();
        let line = String::from_utf8_lossy(bytes);
        let hex = |text| u64::from_str_radix(text, 16).ok();
        let mut fields = line.splitn(6, ' ');
        let (start, end) = fields.next()?.split_once('-')?;
        let permissions = fields.next()?;
        let offset = hex(fields.next()?)?;
        let (major, minor) = fields.next()?.split_once(':')?;
        let bits = [('r', libc::PROT_READ), ('w', libc::PROT_WRITE), ('x', libc::PROT_EXEC)];
        let granted = bits.iter().filter(|(letter, _)| permissions.contains(*letter));
        let device = libc::makedev(hex(major)? as u32, hex(minor)? as u32);
        Some(Self {
            range: hex(start)?..hex(end)?,
            protection: granted.map(|(_, bit)| bit).sum(),
            shared: permissions.ends_with('s'),
            offset,
            file: (device, fields.next()?.parse().ok()?),
            name: OsString::from_vec(name.into()),
            ..Self::default()
        })
    }
}

pub fn bytes(pid: Pid, file: &str) -> Result<Vec<u8>, Error> {
    // These files tell no size, and most fit in a page.
    let (path, mut bytes) = (format!("/proc/{pid}/{file}"), Vec::with_capacity(4096));
    let read = std::fs::File::open(&path).and_then(|mut file| file.read_to_end(&mut bytes));
    read.map(|_| bytes).doing(&format!("reading {path}"))
}

pub fn text(pid: Pid, file: &str) -> Result<String, Error> {
    Ok(String::from_utf8_lossy(&bytes(pid, file)?).into_owned())
}

pub fn link(pid: Pid, file: &str) -> Result<OsString, Error> {
    let target = std::fs::read_link(format!("/proc/{pid}/{file}"));
    Ok(target.doing(&format!("reading /proc/{pid}/{file}"))?.into())
}

/// Where a path leads for a process, which may be in a container.
pub fn inside(pid: Pid, path: &OsStr) -> PathBuf {
    OsString::from_iter([format!("/proc/{pid}/root").as_ref(), path]).into()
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

/// What follows each `key` in a file of `key: value` lines.
pub fn values<'a>(text: &'a str, key: &'a str) -> impl Iterator<Item = &'a str> {
    text.lines().filter_map(move |line| Some(line.strip_prefix(key)?.strip_prefix(':')?.trim()))
}

pub fn value<'a>(text: &'a str, key: &'a str) -> Option<&'a str> {
    values(text, key).next()
}

pub fn field(text: &str, key: &str, radix: u32) -> Result<u64, Error> {
    let number = value(text, key).and_then(|value| u64::from_str_radix(value, radix).ok());
    number.ok_or(Errno::EINVAL).doing(&format!("finding {key} in /proc"))
}

/// `file` is `maps`, or the slower `smaps` if flags and page counts are wanted.
pub fn areas(pid: Pid, file: &str) -> Result<Vec<Area>, Error> {
    let mut areas: Vec<Area> = Vec::new();
    for line in bytes(pid, file)?.split(|&byte| byte == b'\n').filter(|line| !line.is_empty()) {
        if !line[0].is_ascii_uppercase() {
            areas.push(Area::parse(line).ok_or(Errno::EINVAL).doing("parsing the memory map")?);
            continue;
        }
        match (String::from_utf8_lossy(line).split_once(':'), areas.last_mut()) {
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

/// The fields of `stat`, each at the number that the kernel's manual gives it.
fn stat(pid: Pid) -> Result<Vec<String>, Error> {
    let stat = text(pid, "stat")?;
    // The name may hold anything, so fields are counted from its end. The next one is the third.
    let fields = stat.rsplit(')').next().unwrap_or("").split_whitespace();
    Ok([""; 3].into_iter().chain(fields).map(String::from).collect())
}

fn stat_number(stat: &[String], number: usize) -> Result<u64, Error> {
    let field = stat.get(number).and_then(|field| field.parse().ok());
    field.ok_or(Errno::EINVAL).doing("parsing the process's stat")
}

/// The bounds of a [`crate::description::Program`], but for the end of the heap, which `stat` lacks.
pub fn bounds(pid: Pid, heap_end: u64) -> Result<[u64; 11], Error> {
    let (stat, mut bounds) = (stat(pid)?, [heap_end; 11]);
    for (bound, number) in bounds.iter_mut().zip([26, 27, 45, 46, 47, 0, 28, 48, 49, 50, 51]) {
        if number != 0 {
            *bound = stat_number(&stat, number)?;
        }
    }
    Ok(bounds)
}

pub fn is_ending(tid: Pid) -> bool {
    stat(tid).map_or(true, |stat| stat.get(3).is_none_or(|state| state == "Z" || state == "X"))
}

/// A leader may end before its threads.
pub fn has_ended(pid: Pid) -> bool {
    is_ending(pid) && numbers(pid, "task").map_or(true, |threads| threads.len() <= 1)
}

/// Of a zombie, as `waitpid` would give it. `None` while any of its threads is left.
pub fn exit_status(pid: Pid) -> Result<Option<i32>, Error> {
    let Ok(stat) = stat(pid) else { return Ok(None) };
    Ok((stat_number(&stat, 20)? == 1).then_some(stat_number(&stat, 52)? as i32))
}

/// Of all of a process's threads.
pub fn children(pid: Pid) -> Result<Vec<Pid>, Error> {
    let mut children = Vec::new();
    for tid in numbers(pid, "task")? {
        // A thread that has just ended has given its children to another.
        let list = text(pid, &format!("task/{tid}/children")).unwrap_or_default();
        children
            .extend(list.split_whitespace().filter_map(|id| id.parse().ok()).map(Pid::from_raw));
    }
    Ok(children)
}

/// A row of `/proc/net/tcp` or its like.
pub struct SocketRow {
    pub port: u16,
    pub has_peer: bool,
    /// Zero if no process has it open.
    pub inode: u32,
}

/// All sockets of the process's network that are in `table`, such as `tcp6`.
pub fn sockets(pid: Pid, table: &str) -> Result<Vec<SocketRow>, Error> {
    let parse = |line: &str| {
        let words = Vec::from_iter(line.split_whitespace());
        let port = |at: usize| u16::from_str_radix(words.get(at)?.split_once(':')?.1, 16).ok();
        let inode = words.get(9)?.parse().ok()?;
        Some(SocketRow { port: port(1)?, has_peer: port(2)? != 0, inode })
    };
    Ok(text(pid, &format!("net/{table}"))?.lines().filter_map(parse).collect())
}

/// An id in a `status`, such as `NSpid`, as the process itself sees it.
pub fn inner_id(status: &str, key: &str) -> Result<i32, Error> {
    let id = value(status, key).and_then(|ids| ids.split_whitespace().next_back()?.parse().ok());
    id.ok_or(Errno::EINVAL).doing(&format!("finding {key} in /proc"))
}
