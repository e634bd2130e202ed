//! The one table of the system calls that name or change a file, or that give chance.
//!
//! Reads are left out, since a filter sees only a descriptor's number.

use cmde_protocol::{IDENTIFY, UNWATCHED};
use libc::*;

use crate::StatusBuffer;

/// The descriptors for what stands in for a device. Programs expect to seek in that, and at these
/// numbers the listener can say that they have.
pub const STAND_INS: std::ops::Range<i32> = 960..992;
const STAND_IN: Test = Test::Is(0, !31, STAND_INS.start as u32);

/// As the loader opens a library.
pub const LOADERS_FLAGS: i32 = O_RDONLY | O_CLOEXEC;

/// How much is watched. Each scope includes those before it.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub enum Scope {
    /// `getrandom`, and the start of each program.
    Random,
    /// The opens by which the loader brings libraries in, and others with their flags.
    Libraries,
    /// Every open, for the random devices.
    Devices,
    Files,
    /// Also the calls that ask an open file's length.
    Lengths,
}

/// A path at `address`, from `directory`. With a null or empty path, that descriptor's own file.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Name {
    pub directory: i32,
    pub address: u64,
    /// Whether a symbolic link at its end is followed.
    pub follows: bool,
}

impl Name {
    /// The descriptor's own file.
    pub fn of(descriptor: i32) -> Self {
        Self { directory: descriptor, address: 0, follows: true }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Data {
    Buffer { address: u64, len: u64 },
    Vector { address: u64, count: u64 },
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Call {
    Open {
        name: Name,
        flags: i32,
    },
    /// `openat2`, whose flags are in memory.
    OpenHow {
        name: Name,
        how: u64,
    },
    Execute(Name),
    /// Learns whether the name is there, and no more of its contents.
    Look(Name),
    Status {
        name: Name,
        into: StatusBuffer,
    },
    /// `into` is `None` for the old `getdents`, whose entries have another layout.
    List {
        descriptor: i32,
        into: Option<(u64, u64)>,
    },
    /// Makes a symbolic link or a special file.
    Make(Name),
    MakeDirectory(Name),
    Bind {
        address: u64,
        len: u64,
    },
    Remove(Name),
    Rename {
        old: Name,
        new: Name,
        flags: u32,
    },
    Link {
        old: Name,
        new: Name,
    },
    ChangeMode(Name),
    ChangeOwners(Name),
    /// With the address of the extended attribute's name.
    ChangeAttribute(Name, u64),
    ChangeTimes(Name),
    Truncate {
        name: Name,
        len: u64,
    },
    Allocate {
        descriptor: i32,
        mode: i32,
        offset: u64,
        len: u64,
    },
    /// libmp may overwrite these bytes unwatched until the next image. With none, it reads the file so.
    Announce {
        descriptor: i32,
        offset: u64,
        len: u64,
    },
    /// libmp asks for the file's token, and may have one already.
    Identify {
        descriptor: i32,
        token: u64,
    },
    /// With no offset, at the descriptor's position. `flags` are those of `pwritev2`.
    Write {
        descriptor: i32,
        data: Data,
        offset: Option<u64>,
        flags: i32,
    },
    /// Each end is a descriptor and the address of its offset, or zero.
    Copy {
        from: (i32, u64),
        to: (i32, u64),
        len: u64,
    },
    MapShared {
        descriptor: i32,
        offset: u64,
        len: u64,
    },
    Remap {
        address: u64,
        len: u64,
    },
    SeekFromEnd {
        descriptor: i32,
        offset: i64,
    },
    Random {
        into: u64,
        len: u64,
        flags: u32,
    },
    Usage {
        is_of_the_thread: bool,
        into: u64,
    },
    Times {
        into: u64,
    },
    FreeSpace {
        name: Name,
        into: u64,
    },
    SignalAction {
        signal: i32,
        action: u64,
    },
    /// On one of the [`STAND_INS`].
    Seek(i32),
    Duplicate {
        descriptor: i32,
        closes_on_exec: bool,
    },
    /// A call of a 32-bit program, whose numbers this table does not have.
    Foreign,
}

/// A test of the low half of an argument, by its place.
#[derive(Clone, Copy)]
pub(crate) enum Test {
    /// Under this mask, it has this value.
    Is(usize, u32, u32),
    IsNot(usize, u32, u32),
}

pub(crate) enum Action {
    Watch(fn([u64; 6]) -> Call),
    /// What cannot be followed is refused with an error for which programs have another way.
    Refuse(i32),
}

pub(crate) struct Row {
    pub number: i64,
    pub scope: Scope,
    pub tests: &'static [Test],
    pub action: Action,
}

const ALL: u32 = u32::MAX;
const CWD: u64 = AT_FDCWD as u64;
const EMPTY: u32 = AT_EMPTY_PATH as u32;
const MAP_TYPE: u32 = 0xf;
const SYS_SETXATTRAT: i64 = 463;
const SYS_GETXATTRAT: i64 = 464;
const SYS_LISTXATTRAT: i64 = 465;
const SYS_REMOVEXATTRAT: i64 = 466;

fn target(directory: u64, address: u64) -> Name {
    Name { directory: directory as i32, address, follows: true }
}

fn link(directory: u64, address: u64) -> Name {
    Name { follows: false, ..target(directory, address) }
}

fn by_flags(directory: u64, address: u64, flags: u64) -> Name {
    Name { follows: flags as i32 & AT_SYMLINK_NOFOLLOW == 0, ..target(directory, address) }
}

fn open_file(descriptor: u64) -> Name {
    Name::of(descriptor as i32)
}

fn open(directory: u64, address: u64, flags: u64) -> Call {
    Call::Open { name: target(directory, address), flags: flags as i32 }
}

fn stat(name: Name, into: u64) -> Call {
    Call::Status { name, into: StatusBuffer::Stat(into) }
}

fn stat_at([directory, address, into, flags, ..]: [u64; 6]) -> Call {
    stat(by_flags(directory, address, flags), into)
}

fn statx([directory, address, flags, _, into, _]: [u64; 6]) -> Call {
    Call::Status { name: by_flags(directory, address, flags), into: StatusBuffer::Statx(into) }
}

fn seek([descriptor, offset, whence, ..]: [u64; 6]) -> Call {
    match whence as i32 {
        SEEK_END => Call::SeekFromEnd { descriptor: descriptor as i32, offset: offset as i64 },
        _ => Call::Seek(descriptor as i32),
    }
}

fn duplicate(descriptor: u64, command: i32) -> Call {
    Call::Duplicate { descriptor: descriptor as i32, closes_on_exec: command == F_DUPFD_CLOEXEC }
}

fn write(descriptor: u64, data: Data, offset: u64, flags: u64) -> Call {
    let offset = (offset != u64::MAX).then_some(offset);
    Call::Write { descriptor: descriptor as i32, data, offset, flags: flags as i32 }
}

fn allocate([descriptor, mode, offset, len, ..]: [u64; 6]) -> Call {
    let descriptor = descriptor as i32;
    match mode as u32 {
        UNWATCHED => Call::Announce { descriptor, offset, len },
        IDENTIFY => Call::Identify { descriptor, token: offset },
        mode => Call::Allocate { descriptor, mode: mode as i32, offset, len },
    }
}

fn buffer(address: u64, len: u64) -> Data {
    Data::Buffer { address, len }
}

fn vector(address: u64, count: u64) -> Data {
    Data::Vector { address, count }
}

fn copy([from, from_offset, to, to_offset, len, _]: [u64; 6]) -> Call {
    Call::Copy { from: (from as i32, from_offset), to: (to as i32, to_offset), len }
}

macro_rules! table {
    ($($scope:ident { $($($number:ident)|+ $([$($test:expr),+])? => $kind:ident($action:expr),)* })*) => {
        &[$($(table!(@rows $scope, &[$($($test),+)?], Action::$kind($action), $($number)+),)*)*]
    };
    (@rows $scope:ident, $tests:expr, $action:expr, $($number:ident)+) => {
        &[$(Row { number: $number, scope: Scope::$scope, tests: $tests, action: $action }),+]
    };
}

/// The first row that fits a call applies.
#[rustfmt::skip]
const TABLE: &[&[Row]] = {
    use Call::*;
    use Test::*;
    table! {
        Random {
            // Without such memory, the vDSO's `getrandom` is not used and the real call is made.
            SYS_mmap [Is(3, MAP_TYPE, MAP_DROPPABLE as u32)] => Refuse(EINVAL),
            SYS_getrandom => Watch(|a| Random { into: a[0], len: a[1], flags: a[2] as u32 }),
            SYS_rt_sigaction [IsNot(1, ALL, 0)] => Watch(|a| SignalAction { signal: a[0] as i32, action: a[1] }),
            SYS_execve => Watch(|a| Execute(target(CWD, a[0]))),
            SYS_execveat => Watch(|a| Execute(by_flags(a[0], a[1], a[4]))),
        }
        Libraries {
            SYS_openat [Is(2, ALL, LOADERS_FLAGS as u32), IsNot(3, ALL, UNWATCHED)] => Watch(|a| open(a[0], a[1], a[2])),
        }
        Devices {
            SYS_lseek [STAND_IN] => Watch(seek),
            SYS_dup [STAND_IN] => Watch(|a| duplicate(a[0], F_DUPFD)),
            SYS_fcntl [STAND_IN, Is(1, ALL, F_DUPFD_CLOEXEC as u32)] => Watch(|a| duplicate(a[0], a[1] as i32)),
            SYS_open => Watch(|a| open(CWD, a[0], a[1])),
            SYS_openat [IsNot(3, ALL, UNWATCHED)] => Watch(|a| open(a[0], a[1], a[2])),
            SYS_openat2 => Watch(|a| OpenHow { name: target(a[0], a[1]), how: a[2] }),
        }
        Files {
            SYS_mmap [Is(3, (MAP_SHARED | MAP_ANONYMOUS) as u32, MAP_SHARED as u32)]
                => Watch(|a| MapShared { descriptor: a[4] as i32, offset: a[5], len: a[1] }),
            SYS_mremap => Watch(|a| Remap { address: a[0], len: a[2] }),
            SYS_write => Watch(|a| write(a[0], buffer(a[1], a[2]), u64::MAX, 0)),
            SYS_pwrite64 => Watch(|a| write(a[0], buffer(a[1], a[2]), a[3], 0)),
            SYS_writev => Watch(|a| write(a[0], vector(a[1], a[2]), u64::MAX, 0)),
            SYS_pwritev => Watch(|a| write(a[0], vector(a[1], a[2]), a[3], 0)),
            SYS_pwritev2 [IsNot(4, ALL, UNWATCHED)] => Watch(|a| write(a[0], vector(a[1], a[2]), a[3], a[5])),
            SYS_sendfile => Watch(|a| copy([a[1], a[2], a[0], 0, a[3], 0])),
            SYS_splice | SYS_copy_file_range => Watch(copy),
            SYS_fallocate => Watch(allocate),
            SYS_truncate => Watch(|a| Truncate { name: target(CWD, a[0]), len: a[1] }),
            SYS_ftruncate => Watch(|a| Truncate { name: open_file(a[0]), len: a[1] }),

            SYS_creat => Watch(|a| open(CWD, a[0], (O_WRONLY | O_CREAT | O_TRUNC) as u64)),
            SYS_mkdir => Watch(|a| MakeDirectory(link(CWD, a[0]))),
            SYS_mkdirat => Watch(|a| MakeDirectory(link(a[0], a[1]))),
            SYS_mknod => Watch(|a| Make(link(CWD, a[0]))),
            SYS_mknodat => Watch(|a| Make(link(a[0], a[1]))),
            SYS_symlink => Watch(|a| Make(link(CWD, a[1]))),
            SYS_symlinkat => Watch(|a| Make(link(a[1], a[2]))),
            SYS_bind => Watch(|a| Bind { address: a[1], len: a[2] }),
            SYS_link => Watch(|a| Link { old: link(CWD, a[0]), new: link(CWD, a[1]) }),
            SYS_linkat => Watch(|a| {
                let follows = a[4] as i32 & AT_SYMLINK_FOLLOW != 0;
                Link { old: Name { follows, ..link(a[0], a[1]) }, new: link(a[2], a[3]) }
            }),
            SYS_unlink | SYS_rmdir => Watch(|a| Remove(link(CWD, a[0]))),
            SYS_unlinkat => Watch(|a| Remove(link(a[0], a[1]))),
            SYS_rename => Watch(|a| Rename { old: link(CWD, a[0]), new: link(CWD, a[1]), flags: 0 }),
            SYS_renameat => Watch(|a| Rename { old: link(a[0], a[1]), new: link(a[2], a[3]), flags: 0 }),
            SYS_renameat2 => Watch(|a| Rename { old: link(a[0], a[1]), new: link(a[2], a[3]), flags: a[4] as u32 }),
            SYS_chmod => Watch(|a| ChangeMode(target(CWD, a[0]))),
            SYS_fchmod => Watch(|a| ChangeMode(open_file(a[0]))),
            SYS_fchmodat => Watch(|a| ChangeMode(target(a[0], a[1]))),
            SYS_fchmodat2 => Watch(|a| ChangeMode(by_flags(a[0], a[1], a[3]))),
            SYS_chown => Watch(|a| ChangeOwners(target(CWD, a[0]))),
            SYS_lchown => Watch(|a| ChangeOwners(link(CWD, a[0]))),
            SYS_fchown => Watch(|a| ChangeOwners(open_file(a[0]))),
            SYS_fchownat => Watch(|a| ChangeOwners(by_flags(a[0], a[1], a[4]))),
            SYS_setxattr | SYS_removexattr => Watch(|a| ChangeAttribute(target(CWD, a[0]), a[1])),
            SYS_lsetxattr | SYS_lremovexattr => Watch(|a| ChangeAttribute(link(CWD, a[0]), a[1])),
            SYS_fsetxattr | SYS_fremovexattr => Watch(|a| ChangeAttribute(open_file(a[0]), a[1])),
            SYS_SETXATTRAT | SYS_REMOVEXATTRAT => Watch(|a| ChangeAttribute(by_flags(a[0], a[1], a[2]), a[3])),
            SYS_utime | SYS_utimes => Watch(|a| ChangeTimes(target(CWD, a[0]))),
            SYS_futimesat => Watch(|a| ChangeTimes(target(a[0], a[1]))),
            SYS_utimensat => Watch(|a| ChangeTimes(by_flags(a[0], a[1], a[3]))),

            SYS_stat => Watch(|a| stat(target(CWD, a[0]), a[1])),
            SYS_lstat => Watch(|a| stat(link(CWD, a[0]), a[1])),
            // With a descriptor and that flag, these are libc's `fstat`. An open file is in use already.
            SYS_newfstatat [Is(3, EMPTY, 0)] => Watch(stat_at),
            SYS_newfstatat [Is(0, ALL, CWD as u32)] => Watch(stat_at),
            SYS_statx [Is(2, EMPTY, 0)] => Watch(statx),
            SYS_statx [Is(0, ALL, CWD as u32)] => Watch(statx),
            SYS_getdents => Watch(|a| List { descriptor: a[0] as i32, into: None }),
            SYS_getdents64 => Watch(|a| List { descriptor: a[0] as i32, into: Some((a[1], a[2] as u32 as u64)) }),
            SYS_access | SYS_chdir | SYS_chroot | SYS_getxattr | SYS_listxattr => Watch(|a| Look(target(CWD, a[0]))),
            SYS_readlink | SYS_lgetxattr | SYS_llistxattr => Watch(|a| Look(link(CWD, a[0]))),
            SYS_faccessat => Watch(|a| Look(target(a[0], a[1]))),
            SYS_readlinkat | SYS_name_to_handle_at => Watch(|a| Look(link(a[0], a[1]))),
            SYS_faccessat2 => Watch(|a| Look(by_flags(a[0], a[1], a[3]))),
            SYS_GETXATTRAT | SYS_LISTXATTRAT => Watch(|a| Look(by_flags(a[0], a[1], a[2]))),
            SYS_inotify_add_watch => Watch(|a| Look(target(CWD, a[1]))),

            SYS_statfs => Watch(|a| FreeSpace { name: target(CWD, a[0]), into: a[1] }),
            SYS_fstatfs => Watch(|a| FreeSpace { name: open_file(a[0]), into: a[1] }),
            SYS_getrusage [IsNot(0, ALL, RUSAGE_CHILDREN as u32)]
                => Watch(|a| Usage { is_of_the_thread: a[0] as i32 == RUSAGE_THREAD, into: a[1] }),
            SYS_times => Watch(|a| Times { into: a[0] }),

            SYS_io_uring_setup | SYS_io_setup | SYS_open_by_handle_at => Refuse(ENOSYS),
            SYS_ioctl [Is(1, ALL, FICLONE as u32)] => Refuse(EOPNOTSUPP),
            SYS_ioctl [Is(1, ALL, FICLONERANGE as u32)] => Refuse(EOPNOTSUPP),
        }
        Lengths {
            SYS_fstat => Watch(|a| stat(open_file(a[0]), a[1])),
            SYS_newfstatat => Watch(stat_at),
            SYS_statx => Watch(statx),
            SYS_lseek [Is(2, ALL, SEEK_END as u32)] => Watch(seek),
        }
    }
};

pub(crate) fn rows() -> impl Iterator<Item = &'static Row> {
    TABLE.iter().copied().flatten()
}

/// The rows of one call that are watched all decode it alike.
pub(crate) fn decode(number: i64, arguments: [u64; 6]) -> Call {
    let decoded = |row: &Row| match row.action {
        Action::Watch(decode) if row.number == number => Some(decode(arguments)),
        _ => None,
    };
    rows().find_map(decoded).unwrap_or(Call::Foreign)
}
