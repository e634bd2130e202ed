//! The program's memory. Only a C caller can make an [`Address`] that is not null, and its promise
//! under the MPI standard is what makes the methods safe.

#[derive(Clone, Copy, PartialEq)]
#[repr(transparent)]
pub struct Address(*mut u8);

impl Address {
    pub const NULL: Self = Self(std::ptr::null_mut());
    /// Stands for `MPI_IN_PLACE`. No memory has a negative address, and faces convert their own marks.
    pub const IN_PLACE: Self = Self(-1isize as *mut u8);
    /// Stands for `MPI_BUFFER_AUTOMATIC`.
    pub const AUTOMATIC: Self = Self(-2isize as *mut u8);

    #[inline]
    pub fn value(self) -> i64 {
        self.0 as i64
    }

    pub fn is_in_place(self) -> bool {
        self == Self::IN_PLACE
    }

    /// Linux maps nothing in the first page, and no program's memory has a negative address.
    #[inline]
    pub fn is_near_null(self) -> bool {
        self.value() < 4096
    }

    /// Works from null too, since displacements from `MPI_BOTTOM` are whole addresses.
    #[inline]
    pub fn offset(self, bytes: i64) -> Self {
        Self(self.value().wrapping_add(bytes) as *mut u8)
    }

    #[inline]
    pub fn bytes<'a>(self, len: usize) -> &'a [u8] {
        // SAFETY: the program gave this memory, and leaves it alone until the operation is complete.
        if len == 0 { &[] } else { unsafe { std::slice::from_raw_parts(self.0, len) } }
    }

    #[inline]
    pub fn change(self, len: usize, work: impl FnOnce(&mut [u8])) {
        work(if len == 0 {
            &mut []
        } else {
            // SAFETY: as above. The program gave it to be written, so no other buffer of the call overlaps it.
            unsafe { std::slice::from_raw_parts_mut(self.0, len) }
        })
    }

    #[inline]
    pub fn write(self, bytes: &[u8]) {
        if !bytes.is_empty() {
            // SAFETY: as above, and it gave it to be written. A rank that sends to itself may overlap.
            unsafe { std::ptr::copy(bytes.as_ptr(), self.0, bytes.len()) };
        }
    }
}

/// Allocates from the program's own heap, whose addresses are the same in a replay.
pub fn allocate(size: usize, is_zeroed: bool) -> Option<Address> {
    let bytes = size.max(1);
    // SAFETY: any size may be asked for.
    let base = unsafe { if is_zeroed { libc::calloc(bytes, 1) } else { libc::malloc(bytes) } };
    (!base.is_null()).then_some(Address(base.cast()))
}

pub fn free(base: Address) {
    // SAFETY: it came from `allocate`, by the standard's rule or by the caller's.
    unsafe { libc::free(base.0.cast()) };
}
