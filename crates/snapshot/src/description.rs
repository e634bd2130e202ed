//! Everything about a process tree but the contents of its memory. Ids are those that the
//! processes themselves see.

use std::ffi::OsString;
use std::ops::Range;

use cmde_protocol::job::Launch;
use serde::{Deserialize, Serialize};

use crate::deadlines::{Clocks, Deadline};
use crate::extended_state::ExtendedState;
use crate::inotify::InotifyWatch;
use crate::sockets::{InternetSocket, UnixSocket};

pub const PAGE_BYTES: u64 = 4096;
/// How many kinds of resource limit Linux has.
pub const LIMITS: u32 = 16;
/// A timer gets its id back by making and deleting all before it.
pub const TIMER_IDS: i32 = 65_536;
/// Of processes below one another. A restore goes down them on one stack.
const GENERATIONS: usize = 512;
const ADDRESS_END: u64 = 1 << 57;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Description {
    pub(crate) kernel: String,
    pub(crate) clocks: Clocks,
    /// Whether a parent waits for its child by an id that cannot be translated.
    pub(crate) needs_its_ids: bool,
    /// Goes on from here, so that no id is given twice.
    pub(crate) next_id: i32,
    /// The one that was started is first, and a parent comes before its children.
    pub(crate) processes: Vec<Process>,
    /// Each is one opening, which several descriptors may share.
    pub(crate) files: Vec<OpenFile>,
    pub(crate) pipes: Vec<Pipe>,
    pub(crate) blobs: Vec<Blob>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Process {
    pub id: i32,
    pub group: i32,
    pub session: i32,
    /// `None` for the first, and for orphans.
    pub parent: Option<usize>,
    pub descriptors: Vec<Descriptor>,
    pub state: State,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum State {
    Running(Box<Program>),
    /// With this status, which its parent has yet to ask for.
    Exited(i32),
    /// A container's runtime, which is started afresh. Its one child is what runs inside.
    Container(Box<Launch>),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Program {
    pub executable: OsString,
    pub directory: OsString,
    pub umask: u32,
    pub personality: u32,
    pub parent_death_signal: i32,
    pub adopts_orphans: bool,
    pub gains_no_privileges: bool,
    /// The soft limit of each resource, by its number.
    pub limits: Vec<u64>,
    /// The first eleven fields of the kernel's `prctl_mm_map`: code, data, heap, stack, arguments.
    pub bounds: [u64; 11],
    pub auxv: Vec<u8>,
    /// The kernel's `sigaction` for each signal that has one.
    pub signal_actions: Vec<(i32, [u64; 4])>,
    pub pending_signals: Vec<SignalInfo>,
    /// `itimerval` of the three interval timers.
    pub interval_timers: [[u64; 4]; 3],
    /// In the order of their ids.
    pub timers: Vec<Timer>,
    pub regions: Vec<Region>,
    /// libc keeps pointers into it.
    pub vdso: Vec<u8>,
    /// The leader first.
    pub threads: Vec<Thread>,
}

/// `siginfo_t`.
pub(crate) type SignalInfo = [u64; 16];

pub(crate) fn signal_number(info: &SignalInfo) -> i32 {
    info[0] as i32
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Timer {
    pub id: i32,
    pub clock: i32,
    pub signal: i32,
    pub value: u64,
    /// `sigev_notify`, and the thread that it names or else the leader.
    pub notify: i32,
    pub thread: usize,
    /// `itimerspec`.
    pub times: [u64; 4],
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Region {
    pub range: Range<u64>,
    pub protection: i32,
    pub backing: Backing,
    /// `madvise` settings to repeat.
    pub advice: Vec<i32>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Backing {
    /// Anonymous memory or a library's pages. The image holds the contents of this and the next two.
    Private,
    /// Another file's pages, which `MADV_DONTNEED` must not turn into zeros.
    Copy,
    Stack,
    Shared {
        object: Object,
        offset: u64,
        /// What the object is opened for.
        access: i32,
    },
    /// `[vdso]` or one of its data pages.
    Kernel(String),
}

/// What a descriptor or a shared mapping leads to. Stored images number the variants, so a new one
/// goes last.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Object {
    /// What the starter gave under this number, and gives anew at a restore.
    Given(i32),
    Path(OsString),
    Blob(usize),
    Pipe(usize),
    Counter {
        count: u64,
        is_semaphore: bool,
    },
    Timer {
        clock: i32,
        expirations: u64,
        times: [u64; 4],
    },
    Signals {
        mask: u64,
    },
    Poll(Vec<Watch>),
    /// An inotify instance in an image of an older release.
    Notifier(Vec<FileWatch>),
    Inotify(Vec<InotifyWatch>),
    UnixSocket(Box<UnixSocket>),
    InternetSocket(Box<InternetSocket>),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct FileWatch {
    pub number: u16,
    pub mask: u32,
    pub path: OsString,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Watch {
    pub descriptor: i32,
    pub events: u32,
    pub data: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Descriptor {
    pub number: i32,
    pub close_on_exec: bool,
    pub file: usize,
    pub locks: Vec<Lock>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Lock {
    /// The command of `fcntl` that takes it, or `None` for `flock`.
    pub command: Option<i32>,
    pub is_exclusive: bool,
    pub start: u64,
    /// Zero reaches to the end.
    pub len: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct OpenFile {
    pub object: Object,
    pub flags: i32,
    pub offset: u64,
    /// For a file that is being written, which another may have replaced by the time of a restore.
    pub fingerprint: Option<Fingerprint>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Fingerprint {
    pub inode: u64,
    pub sample: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Pipe {
    pub capacity: u64,
    pub unread: Vec<u8>,
}

/// A file with no name, or shared memory. The image holds its contents.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Blob {
    pub bytes: u64,
    /// Where it takes its room, if that is on a disk.
    pub directory: Option<OsString>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Thread {
    pub id: i32,
    pub name: Vec<u8>,
    /// `user_regs_struct`. An interrupted system call shows as it does to the kernel's signal code.
    pub registers: [u64; 27],
    pub extended_state: ExtendedState,
    pub blocked_signals: u64,
    pub pending_signals: Vec<SignalInfo>,
    /// `stack_t`.
    pub signal_stack: [u64; 3],
    /// What the kernel clears when the thread exits. `pthread_join` waits on it.
    pub tid_address: u64,
    /// Head and length.
    pub robust_list: [u64; 2],
    /// Address, length and signature.
    pub rseq: [u64; 3],
    pub deadline: Option<Deadline>,
}

impl Process {
    pub fn program(&self) -> Option<&Program> {
        if let State::Running(program) = &self.state { Some(program) } else { None }
    }
}

impl Description {
    /// An image may come from a host that is not trusted, so what a restore counts on is checked first.
    pub(crate) fn check(&self) -> Result<(), crate::Error> {
        let has_object = |object: &Object| match *object {
            Object::Blob(blob) => blob < self.blobs.len(),
            Object::Pipe(pipe) => pipe < self.pipes.len(),
            _ => true,
        };
        let is_sound_region = |Region { range, backing, .. }: &Region| {
            let has_backing = match backing {
                Backing::Shared { object, .. } => {
                    matches!(object, Object::Given(_) | Object::Path(_) | Object::Blob(_))
                        && has_object(object)
                }
                _ => true,
            };
            range.start < range.end && range.end <= ADDRESS_END && has_backing
        };
        let is_sound_program = |program: &Program| {
            let is_sound_timer = |timer: &Timer| {
                (0..TIMER_IDS).contains(&timer.id) && timer.thread < program.threads.len()
            };
            !program.threads.is_empty()
                && program.threads.iter().all(|thread| thread.extended_state.is_sound())
                && program.timers.iter().all(is_sound_timer)
                && program.regions.iter().all(is_sound_region)
                && program.regions.is_sorted_by(|one, next| one.range.end <= next.range.start)
        };
        let mut depths = Vec::new();
        let is_sound_process = |process: &Process| {
            let depth =
                process.parent.map_or(Some(0), |parent| depths.get(parent).map(|depth| depth + 1));
            depths.extend(depth);
            let parent = process.parent.and_then(|parent| self.processes.get(parent));
            let has_a_dead_parent = matches!(parent, Some(Process { state: State::Exited(_), .. }));
            depth.is_some_and(|depth| depth < GENERATIONS)
                && !has_a_dead_parent
                && process.descriptors.iter().all(|descriptor| descriptor.file < self.files.len())
                && process.program().is_none_or(is_sound_program)
        };
        let is_sound = self.processes.len() <= crate::members::PROCESSES
            && self.processes.iter().all(is_sound_process)
            && self.files.iter().all(|file| has_object(&file.object));
        if is_sound { Ok(()) } else { crate::unsupported("its description contradicts itself") }
    }

    /// The processes that run, each with its place.
    pub(crate) fn programs(&self) -> impl Iterator<Item = (usize, &Program)> {
        let processes = self.processes.iter().enumerate();
        processes.filter_map(|(index, process)| Some((index, process.program()?)))
    }
}

pub(crate) fn length(range: &Range<u64>) -> u64 {
    range.end.saturating_sub(range.start)
}
