//! The libc functions that write to an open file, or choose where that happens.
//!
//! What a stream writes cannot be seen from here, so all from its position on is kept for an undo.
//! That would copy every large file that Fortran or HDF5 opens to read and write. Such a descriptor
//! is *watched* instead, for as long as no stream has it: only what is written is kept. Its mark is
//! `O_NONBLOCK`, which means nothing to a regular file and which the executor can see.

use std::ffi::{c_char, c_int, c_uint, c_void};

use libc::{FILE, O_ACCMODE, O_APPEND, O_NONBLOCK, O_RDONLY, O_RDWR, iovec, off_t};

use super::board::pthread_testcancel;
use super::interpose::{errno, next, stand_ins};
use super::undo::{self, before_change};

/// `None` if the descriptor writes nothing that is followed.
fn flags_of(descriptor: c_int) -> Option<c_int> {
    let error = undo::is_followed().then(errno::get)?;
    // SAFETY: the call takes no pointers.
    let flags = unsafe { libc::fcntl(descriptor, libc::F_GETFL) };
    errno::set(error);
    (flags >= 0 && flags & O_ACCMODE != O_RDONLY).then_some(flags)
}

fn position(descriptor: c_int) -> u64 {
    // SAFETY: the call takes no pointers.
    unsafe { libc::syscall(libc::SYS_lseek, descriptor, 0, libc::SEEK_CUR) }.max(0) as u64
}

pub fn is_to_be_watched(flags: c_int) -> bool {
    flags & (O_ACCMODE | O_APPEND) == O_RDWR
}

pub fn watch(descriptor: c_int) {
    if let (Some(flags), Some(_)) = (flags_of(descriptor), undo::status(descriptor)) {
        // SAFETY: the call takes no pointers.
        unsafe { libc::fcntl(descriptor, libc::F_SETFL, flags | O_NONBLOCK) };
    }
}

/// From here on, something that cannot be seen may write through it.
fn stop_watching(descriptor: c_int) {
    if let Some(flags) =
        flags_of(descriptor).filter(|&flags| is_to_be_watched(flags) && flags & O_NONBLOCK != 0)
        && let Some(_busy) = undo::status(descriptor)
            .and_then(|_| before_change(descriptor, position(descriptor)..u64::MAX, false))
    {
        // SAFETY: the call takes no pointers.
        unsafe { libc::fcntl(descriptor, libc::F_SETFL, flags & !O_NONBLOCK) };
    }
}

/// Makes a call that writes up to `len` bytes, at `offset` or else at the file's position.
fn writing<T>(
    descriptor: c_int,
    offset: Option<off_t>,
    len: impl FnOnce() -> usize,
    call: impl FnOnce() -> T,
) -> T {
    let is_unforeseen =
        flags_of(descriptor).is_some_and(|flags| offset.is_some() || is_to_be_watched(flags));
    let _busy = (is_unforeseen && undo::status(descriptor).is_some()).then(|| {
        pthread_testcancel();
        let start = offset
            .filter(|&offset| offset >= 0)
            .map_or_else(|| position(descriptor), |offset| offset as u64);
        before_change(descriptor, start..start.saturating_add(len() as u64), false)
    });
    call()
}

unsafe fn total(parts: *const iovec, count: c_int) -> usize {
    // SAFETY: the caller gives so many.
    (0..count.max(0) as usize)
        .fold(0, |sum: usize, part| sum.saturating_add(unsafe { (*parts.add(part)).iov_len }))
}

fn after_seek(descriptor: c_int) {
    let is_unwatched = |flags: &c_int| {
        flags & O_APPEND == 0 && !(is_to_be_watched(*flags) && flags & O_NONBLOCK != 0)
    };
    if flags_of(descriptor).filter(is_unwatched).is_some() && undo::status(descriptor).is_some() {
        before_change(descriptor, position(descriptor)..u64::MAX, false);
    }
}

/// Returns `outcome`, which is zero if the stream has moved.
unsafe fn after_stream_seek(stream: *mut FILE, outcome: c_int) -> c_int {
    // SAFETY: the stream is the caller's.
    unsafe {
        let error = errno::get();
        let descriptor = libc::fileno(stream);
        if outcome == 0 && flags_of(descriptor).is_some() {
            // It gives up what it has read ahead, so that it writes at the descriptor's position.
            libc::fflush(stream);
            after_seek(descriptor);
        }
        errno::set(error);
    }
    outcome
}

type Data = *const c_void;

stand_ins! {
    [write](file: c_int, data: Data, len: usize) -> isize, |real| writing(file, None, || len, || real(file, data, len));
    [pwrite pwrite64](file: c_int, data: Data, len: usize, at: off_t) -> isize,
        |real| writing(file, Some(at), || len, || real(file, data, len, at));
    [writev](file: c_int, parts: *const iovec, count: c_int) -> isize,
        |real| writing(file, None, || total(parts, count), || real(file, parts, count));
    [pwritev pwritev64](file: c_int, parts: *const iovec, count: c_int, at: off_t) -> isize,
        |real| writing(file, Some(at), || total(parts, count), || real(file, parts, count, at));
    [pwritev2 pwritev64v2](file: c_int, parts: *const iovec, count: c_int, at: off_t, flags: c_int) -> isize,
        |real| writing(file, Some(at), || total(parts, count), || real(file, parts, count, at, flags));
    [sendfile sendfile64](file: c_int, from: c_int, offset: Data, len: usize) -> isize,
        |real| writing(file, None, || len, || real(file, from, offset, len));
    [copy_file_range](from: c_int, offset: Data, file: c_int, at: *const off_t, len: usize, flags: c_uint) -> isize,
        |real| writing(file, at.as_ref().copied(), || len, || real(from, offset, file, at, len, flags));
    // Some of its modes move all that follows.
    [fallocate fallocate64](file: c_int, mode: c_int, at: off_t, len: off_t) -> c_int,
        |real| writing(file, Some(at), || if mode > libc::FALLOC_FL_KEEP_SIZE { usize::MAX } else { 0 }, || real(file, mode, at, len));
    [posix_fallocate posix_fallocate64](file: c_int, at: off_t, len: off_t) -> c_int,
        |real| writing(file, Some(at), || 0, || real(file, at, len));
    [aio_write aio_write64](request: *const libc::aiocb) -> c_int, |real| {
        let libc::aiocb { aio_fildes, aio_offset, aio_nbytes, .. } = *request;
        writing(aio_fildes, Some(aio_offset), || aio_nbytes, || real(request))
    };
    [lseek lseek64](file: c_int, offset: off_t, whence: c_int) -> off_t, |real| {
        let position = real(file, offset, whence);
        if position >= 0 && (whence == libc::SEEK_SET || offset < 0) {
            after_seek(file);
        }
        position
    };
    [fseek fseeko fseeko64](stream: *mut FILE, offset: off_t, whence: c_int) -> c_int,
        |real| after_stream_seek(stream, real(stream, offset, whence));
    [fsetpos fsetpos64](stream: *mut FILE, place: Data) -> c_int, |real| after_stream_seek(stream, real(stream, place));
    [rewind](stream: *mut FILE) -> (), |real| {
        real(stream);
        after_stream_seek(stream, 0);
    };
    [fdopen](file: c_int, mode: *const c_char) -> *mut FILE, |real| {
        stop_watching(file);
        real(file, mode)
    };
    [dup2](file: c_int, to: c_int) -> c_int, |real| {
        (to <= libc::STDERR_FILENO).then(|| stop_watching(file));
        real(file, to)
    };
    [dup3](file: c_int, to: c_int, flags: c_int) -> c_int, |real| {
        (to <= libc::STDERR_FILENO).then(|| stop_watching(file));
        real(file, to, flags)
    };
    [fcntl fcntl64](file: c_int, command: c_int, data: Data) -> c_int, |real| {
        matches!(command, libc::F_SETLK | libc::F_SETLKW).then(undo::note_lock);
        real(file, command, data)
    };
    [lockf lockf64](file: c_int, command: c_int, len: off_t) -> c_int, |real| {
        undo::note_lock();
        real(file, command, len)
    };
    // An allocator may call it while `dlsym` allocates, so it asks the kernel itself.
    [mmap mmap64](address: Data, len: usize, access: c_int, flags: c_int, file: c_int, at: off_t) -> Data, |_real| {
        let map = || libc::syscall(libc::SYS_mmap, address, len, access, flags, file, at) as Data;
        if flags & (libc::MAP_SHARED | libc::MAP_ANONYMOUS) == libc::MAP_SHARED { writing(file, Some(at), || len, map) } else { map() }
    };
}
