//! A ring of records with one writer and one reader. Each side's whole state is one shared word,
//! so a new process can take over from a dead one.

use std::arch::asm;
use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
use std::sync::Arc;
use std::sync::atomic::Ordering;

use crate::mapping::{Line, Mapping};
use crate::sys::AtomicU64;

/// A header holds a record's length, kind and word. Records start at multiples of its size.
const HEADER_BYTES: usize = 16;
const CACHE_LINE_BYTES: usize = 64;
pub const PAGE_BYTES: usize = 4096;
/// How far the reader prefetches. Each header tells where the next is, so without a prefetch they
/// would come from memory one by one.
const READ_AHEAD_BYTES: u64 = 1024;
/// The kind of the record that fills the end of the ring when the next does not fit there.
const PADDING: u32 = u32::MAX;

/// The writer's and the reader's counts of bytes.
pub type Cursors = [Line<AtomicU64>; 2];

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the memory that the rank shares with its executor was overwritten")]
pub struct Corrupt;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Record<'a> {
    pub kind: u32,
    pub word: u64,
    pub bytes: &'a [u8],
}

pub struct RingBuffer {
    _mapping: Arc<Mapping>,
    cursors: *const Cursors,
    data: *mut u8,
    capacity: usize,
    alignment: usize,
    /// From this offset on, the writer goes back to the start if the reader has kept up.
    wrap_from: usize,
}

// SAFETY: the pointers are into the mapping, which may be sent.
unsafe impl Send for RingBuffer {}

impl RingBuffer {
    /// `cursors` and `data` are offsets. A record may be up to half of `capacity`.
    pub fn new(mapping: Arc<Mapping>, cursors: usize, data: usize, capacity: usize) -> Self {
        assert!(capacity.is_power_of_two() && data.is_multiple_of(CACHE_LINE_BYTES));
        let (cursors, data) =
            (std::ptr::from_ref(mapping.view(cursors)), mapping.bytes(data, capacity));
        Self {
            _mapping: mapping,
            cursors,
            data,
            capacity,
            alignment: HEADER_BYTES,
            wrap_from: capacity,
        }
    }

    /// Keeps records off one another's cache lines, for a ring that is read while it is written.
    pub fn spaced(self) -> Self {
        Self { alignment: CACHE_LINE_BYTES, ..self }
    }

    /// Leaves the pages beyond `bytes` untouched, as far as the records' sizes and the reader allow.
    pub fn preferring(self, bytes: usize) -> Self {
        Self { wrap_from: bytes, ..self }
    }

    #[inline]
    fn cursors(&self) -> &Cursors {
        // SAFETY: `cursors` was a view of the mapping, which this ring keeps.
        unsafe { &*self.cursors }
    }

    #[inline]
    fn written(&self) -> &AtomicU64 {
        &self.cursors()[0].0
    }

    #[inline]
    fn read(&self) -> &AtomicU64 {
        &self.cursors()[1].0
    }

    #[inline]
    fn offset(&self, position: u64) -> usize {
        position as usize & (self.capacity - self.alignment)
    }

    #[inline]
    fn at(&self, position: u64, len: usize) -> *mut u8 {
        assert!(len <= self.capacity - self.offset(position), "outside the ring");
        self.data.wrapping_add(self.offset(position))
    }

    #[inline]
    fn footprint(&self, len: usize) -> usize {
        (HEADER_BYTES + len + self.alignment - 1) & !(self.alignment - 1)
    }

    #[inline]
    fn prefetch(&self, position: u64) {
        // SAFETY: a prefetch changes nothing and never faults.
        unsafe { _mm_prefetch(self.at(position, 0).cast(), _MM_HINT_T0) };
    }
}

pub struct Writer {
    ring: RingBuffer,
    written: u64,
    /// A copy of the reader's cursor. It is refreshed only when the ring seems full, since the
    /// reader owns that cache line.
    read: u64,
    /// No record is added while more than this waits.
    allowance: usize,
}

impl Writer {
    pub fn new(ring: RingBuffer) -> Self {
        let (written, read) =
            (ring.written().load(Ordering::Acquire), ring.read().load(Ordering::Acquire));
        Self { allowance: ring.capacity, ring, written, read }
    }

    pub fn allowing(self, bytes: usize) -> Self {
        Self { allowance: self.allowance.min(bytes), ..self }
    }

    /// Whether more than one in so many `parts` of the allowance is waiting to be read.
    #[inline(always)]
    pub fn is_filled_over(&mut self, parts: usize) -> bool {
        self.holds_more_than(self.allowance / parts)
    }

    /// Whether more than `bytes` are waiting to be read.
    #[inline]
    pub fn holds_more_than(&mut self, bytes: usize) -> bool {
        let over = |read: u64| self.written.wrapping_sub(read) > bytes as u64;
        over(self.read) && {
            self.read = self.ring.read().load(Ordering::Acquire);
            over(self.read)
        }
    }

    /// Whether the reader has moved on since this writer last found too little room.
    #[inline]
    pub fn has_been_read(&self) -> bool {
        self.ring.read().load(Ordering::Acquire) != self.read
    }

    #[inline]
    fn padding_before(&self, len: usize) -> usize {
        let to_end = self.ring.capacity - self.ring.offset(self.written);
        if self.ring.footprint(len) > to_end { to_end } else { 0 }
    }

    #[inline(always)]
    pub fn has_room(&mut self, len: usize) -> bool {
        let footprint = self.ring.footprint(len);
        assert!(footprint <= self.ring.capacity / 2, "a record is too large for its ring");
        let others = self.ring.capacity - self.padding_before(len) - footprint;
        !self.holds_more_than(others.min(self.allowance))
    }

    /// Whether most of what lies before `offset` would still be free after a record at the start. The
    /// reader's cursor is looked at only once for each page.
    #[inline(never)]
    fn may_wrap_early(&mut self, offset: usize, len: usize) -> bool {
        let footprint = self.ring.footprint(len);
        let enters_a_page = offset % PAGE_BYTES + footprint >= PAGE_BYTES;
        enters_a_page && footprint <= offset / 2 && !self.holds_more_than(offset / 4)
    }

    /// Writes the two parts as one record, or nothing if there is no room.
    #[inline(always)]
    pub fn push(&mut self, kind: u32, word: u64, parts: [&[u8]; 2]) -> bool {
        let len = parts[0].len() + parts[1].len();
        if !self.has_room(len) {
            return false;
        }
        let offset = self.ring.offset(self.written);
        let padding = match offset >= self.ring.wrap_from && self.may_wrap_early(offset, len) {
            true => self.ring.capacity - offset,
            false => self.padding_before(len),
        };
        if padding > 0 {
            self.put(PADDING, 0, padding - HEADER_BYTES, [&[], &[]]);
        }
        self.put(kind, word, len, parts);
        self.ring.written().store(self.written, Ordering::Release);
        true
    }

    /// Takes the cache lines of the next small record from the reader, before they are needed.
    #[inline]
    pub fn warm(&self) {
        let next = self.ring.at(self.written, 0);
        // SAFETY: a prefetch changes nothing and never faults.
        unsafe {
            asm!("prefetchw [{0}]", "prefetchw [{0} + 64]", in(reg) next, options(nostack, readonly, preserves_flags));
        }
    }

    #[inline(always)]
    fn put(&mut self, kind: u32, word: u64, len: usize, [first, second]: [&[u8]; 2]) {
        let record = self.ring.at(self.written, self.ring.footprint(len));
        // SAFETY: `at` checked the bounds, and the reader is done with this space and not yet told of it.
        unsafe {
            record.cast::<[u64; 2]>().write([len as u64 | u64::from(kind) << 32, word]);
            let bytes = record.add(HEADER_BYTES);
            bytes.copy_from_nonoverlapping(first.as_ptr(), first.len());
            bytes.add(first.len()).copy_from_nonoverlapping(second.as_ptr(), second.len());
        }
        self.written = self.written.wrapping_add(self.ring.footprint(len) as u64);
    }
}

pub struct Reader {
    ring: RingBuffer,
    read: u64,
}

/// The records that were in a ring at one moment.
pub struct Batch<'a> {
    ring: &'a RingBuffer,
    position: u64,
    end: u64,
    corrupt: bool,
}

impl Reader {
    pub fn new(ring: RingBuffer) -> Self {
        Self { read: ring.read().load(Ordering::Acquire), ring }
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.ring.written().load(Ordering::Acquire) == self.read
    }

    /// Whether there is a record, for a reader that spins. A small one then comes along with the cursor.
    #[inline]
    pub fn look_out(&self) -> bool {
        self.ring.prefetch(self.read);
        self.ring.prefetch(self.read.wrapping_add(CACHE_LINE_BYTES as u64));
        !self.is_empty()
    }

    /// The unread records, which stay unread.
    #[inline(always)]
    pub fn peek(&self) -> Result<Batch<'_>, Corrupt> {
        let end = self.ring.written().load(Ordering::Acquire);
        if end.wrapping_sub(self.read) > self.ring.capacity as u64 {
            return Err(Corrupt);
        }
        // A small record's second line then comes with its first.
        self.ring.prefetch(self.read.wrapping_add(CACHE_LINE_BYTES as u64));
        Ok(Batch { ring: &self.ring, position: self.read, end, corrupt: false })
    }

    /// Lends out the unread records, and frees those that `consume` took.
    #[inline]
    pub fn read<T>(&mut self, consume: impl FnOnce(&mut Batch<'_>) -> T) -> Result<T, Corrupt> {
        let mut batch = self.peek()?;
        let result = consume(&mut batch);
        let Batch { position, corrupt, .. } = batch;
        self.read = position;
        self.ring.read().store(self.read, Ordering::Release);
        if corrupt { Err(Corrupt) } else { Ok(result) }
    }

    /// Frees each record as soon as `take` has it, so that the writer can go on, and stops at one that
    /// it leaves. Returns whether there was so much that the writer may be waiting for room.
    #[inline(always)]
    pub fn read_each(
        &mut self,
        mut take: impl FnMut(Record<'_>) -> Result<bool, Corrupt>,
    ) -> Result<bool, Corrupt> {
        let (mut batch, mut read) = (self.peek()?, self.read);
        let was_filling = batch.end.wrapping_sub(read) > self.ring.capacity as u64 / 4;
        while let Some(record) = batch.next()
            && take(record)?
        {
            read = batch.position;
            self.ring.read().store(read, Ordering::Release);
        }
        let corrupt = batch.corrupt;
        self.read = read;
        if corrupt { Err(Corrupt) } else { Ok(was_filling) }
    }
}

impl Batch<'_> {
    pub fn reject(&mut self) {
        self.corrupt = true;
    }
}

impl<'a> Iterator for Batch<'a> {
    type Item = Record<'a>;

    #[inline(always)]
    fn next(&mut self) -> Option<Record<'a>> {
        while self.position != self.end && !self.corrupt {
            // SAFETY: `at` checked the bounds, records are aligned, and any bits are two integers.
            let [first, word] = unsafe {
                self.ring.at(self.position, HEADER_BYTES).cast::<[u64; 2]>().read_volatile()
            };
            let (len, kind) = (first as u32 as usize, (first >> 32) as u32);
            let to_end = self.ring.capacity - self.ring.offset(self.position);
            if self.ring.footprint(len) > to_end.min(self.end.wrapping_sub(self.position) as usize)
            {
                self.reject();
                break;
            }
            let record = self.ring.at(self.position, self.ring.footprint(len));
            self.position = self.position.wrapping_add(self.ring.footprint(len) as u64);
            if self.end.wrapping_sub(self.position) > READ_AHEAD_BYTES {
                self.ring.prefetch(self.position.wrapping_add(READ_AHEAD_BYTES));
            }
            if kind != PADDING {
                // SAFETY: in bounds, and the writer keeps off until `Reader::read` frees it.
                let bytes = unsafe { std::slice::from_raw_parts(record.add(HEADER_BYTES), len) };
                return Some(Record { kind, word, bytes });
            }
        }
        None
    }
}
