//! Everything about a process but the contents of its memory.

use std::ffi::OsString;
use std::ops::Range;

use serde::{Deserialize, Serialize};

pub const PAGE_BYTES: u64 = 4096;

/// Memory is stored in aligned windows of this size, so that equal libraries give equal chunks.
pub const CHUNK_BYTES: usize = 1 << 20;
pub const PAGES_PER_CHUNK: usize = CHUNK_BYTES / PAGE_BYTES as usize;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Description {
    pub(crate) executable: OsString,
    pub(crate) directory: OsString,
    pub(crate) umask: u32,
    /// The soft limit of each resource, by its number.
    pub(crate) limits: Vec<u64>,
    /// The first eleven fields of the kernel's `prctl_mm_map`: code, data, heap, stack, arguments.
    pub(crate) bounds: [u64; 11],
    pub(crate) auxv: Vec<u8>,
    /// The kernel's `sigaction` for each signal that has one.
    pub(crate) signal_actions: Vec<(i32, [u64; 4])>,
    /// `itimerval` of the three interval timers.
    pub(crate) timers: [[u64; 4]; 3],
    pub(crate) regions: Vec<Region>,
    /// libc keeps pointers into the vdso, so only a kernel with the same one will do.
    pub(crate) vdso: Vec<u8>,
    pub(crate) files: Vec<OpenFile>,
    /// The leader first.
    pub(crate) threads: Vec<Thread>,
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
    /// Anonymous memory or a file's pages: the image holds the contents of both.
    Private,
    Stack,
    SharedAnonymous,
    /// A file that the parent gave, and gives anew at a restore.
    Given {
        number: i32,
        offset: u64,
    },
    /// `[vdso]` or one of its data pages.
    Kernel(String),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct OpenFile {
    pub number: i32,
    pub close_on_exec: bool,
    pub origin: Origin,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Origin {
    Given(i32),
    /// Shares its offset with a lower descriptor.
    DuplicateOf(i32),
    Path {
        path: OsString,
        flags: i32,
        offset: u64,
        /// For a file that is being written, which another may have replaced by the time of a restore.
        fingerprint: Option<u64>,
    },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Thread {
    pub name: Vec<u8>,
    /// `user_regs_struct`, wound back if a system call has to be made again.
    pub registers: [u64; 27],
    pub extended_state: Vec<u8>,
    pub blocked_signals: u64,
    /// `stack_t`.
    pub signal_stack: [u64; 3],
    /// What the kernel clears when the thread exits. `pthread_join` waits on it.
    pub tid_address: u64,
    /// Head and length.
    pub robust_list: [u64; 2],
    /// Address, length and signature.
    pub rseq: [u64; 3],
    pub deadline: Option<crate::deadlines::Deadline>,
}

/// Where a chunk belongs: which pages of one window it holds, end to end. Zero pages are left out.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Extent {
    pub(crate) window: u64,
    pages: [u64; PAGES_PER_CHUNK / 64],
}

impl Extent {
    pub(crate) fn empty(window: u64) -> Self {
        Self { window, ..Self::default() }
    }

    pub(crate) fn add(&mut self, address: u64) {
        let page = ((address - self.window) / PAGE_BYTES) as usize;
        self.pages[page / 64] |= 1 << (page % 64);
    }

    pub fn bytes(&self) -> usize {
        self.pages.iter().map(|word| word.count_ones() as usize).sum::<usize>()
            * PAGE_BYTES as usize
    }

    /// The stretches of adjacent pages, in order.
    pub(crate) fn stretches(&self) -> Vec<Range<u64>> {
        let mut stretches: Vec<Range<u64>> = Vec::new();
        for page in
            (0..PAGES_PER_CHUNK).filter(|page| self.pages[page / 64] >> (page % 64) & 1 == 1)
        {
            let address = self.window + page as u64 * PAGE_BYTES;
            match stretches.last_mut() {
                Some(last) if last.end == address => last.end += PAGE_BYTES,
                _ => stretches.push(address..address + PAGE_BYTES),
            }
        }
        stretches
    }
}
