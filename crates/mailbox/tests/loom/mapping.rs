//! Shared memory whose atomics are loom's. Those are no plain bytes, so each view is an object of
//! its own, made at its first use. Loom requires that to be before a second thread begins.

use std::any::Any;
use std::cell::RefCell;
use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::RawFd;
use std::rc::Rc;

use crate::sys::{AtomicU32, AtomicU64};
use crate::{NODE_SEGMENT_FD, RANK_SEGMENT_FD};

/// # Safety
/// As the real one's.
pub unsafe trait Shared: Default + 'static {}

// SAFETY: an atomic.
unsafe impl Shared for AtomicU32 {}
// SAFETY: an atomic.
unsafe impl Shared for AtomicU64 {}
// SAFETY: an array has nothing but its elements.
unsafe impl<T: Shared, const N: usize> Shared for [T; N] where Self: Default {}
// SAFETY: it has nothing but its field.
unsafe impl<T: Shared> Shared for Line<T> {}

#[derive(Default)]
pub struct Line<T>(pub T);

struct Memory {
    /// Of `u64`, since a ring's headers must be aligned.
    words: RefCell<Vec<u64>>,
    views: RefCell<BTreeMap<usize, Box<dyn Any>>>,
}

#[derive(Clone)]
pub struct Mapping(Rc<Memory>);

// SAFETY: loom runs all its threads on one of the system's.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

thread_local! {
    /// The newest mapping of each kind, which the next rank inherits.
    static INHERITED: RefCell<BTreeMap<RawFd, Mapping>> = RefCell::default();
    /// The queues of the newest queue segment, by their offsets.
    static QUEUES: RefCell<BTreeMap<usize, Mapping>> = RefCell::default();
    /// Fresh pages would cost more than all else, and a ring's bytes need not begin as zeros.
    static SPARE: RefCell<Vec<Vec<u64>>> = RefCell::default();
}

impl Drop for Memory {
    fn drop(&mut self) {
        let _ = SPARE.try_with(|spare| spare.borrow_mut().push(self.words.take()));
    }
}

pub fn sealed_file(_name: &str, _len: usize) -> io::Result<File> {
    QUEUES.with_borrow_mut(BTreeMap::clear);
    File::open("/dev/null")
}

pub fn grow(_file: &File, _len: usize) -> io::Result<()> {
    Ok(())
}

impl Mapping {
    fn new(len: usize) -> Self {
        let fits = |words: &mut Vec<u64>| words.len() == len.div_ceil(8);
        let spare = SPARE.with_borrow_mut(|spare| spare.extract_if(.., fits).next());
        let words = RefCell::new(spare.unwrap_or_else(|| vec![0; len.div_ceil(8)]));
        Self(Rc::new(Memory { words, views: RefCell::default() }))
    }

    pub fn part(_fd: RawFd, bytes: Range<usize>, _address: Option<usize>) -> io::Result<Self> {
        let fresh = || Self::new(bytes.len());
        Ok(QUEUES.with_borrow_mut(|all| all.entry(bytes.start).or_insert_with(fresh).clone()))
    }

    pub fn create(name: &str, len: usize) -> io::Result<(Self, File)> {
        let mapping = Self::new(len);
        let fd = if name == "cmde-rank-segment" { RANK_SEGMENT_FD } else { NODE_SEGMENT_FD };
        INHERITED.with_borrow_mut(|all| all.insert(fd, mapping.clone()));
        Ok((mapping, File::open("/dev/null")?))
    }

    pub fn inherit(fd: RawFd, _address: usize) -> io::Result<Self> {
        Ok(INHERITED.with_borrow(|all| all[&fd].clone()))
    }

    pub fn bytes(&self, offset: usize, len: usize) -> *mut u8 {
        let mut words = self.0.words.borrow_mut();
        assert!(offset + len <= 8 * words.len());
        words.as_mut_ptr().cast::<u8>().wrapping_add(offset)
    }

    pub fn view<T: Shared>(&self, offset: usize) -> &T {
        let mut views = self.0.views.borrow_mut();
        let view = views.entry(offset).or_insert_with(|| Box::new(T::default()));
        // SAFETY: a box is never moved from or dropped while the mapping lives.
        unsafe { &*std::ptr::from_ref(view.downcast_ref().expect("one type at each offset")) }
    }
}
