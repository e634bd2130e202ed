//! This process's control page, on which the executor learns when no image may be taken and tells of ids
//! that a restore has changed.

use std::ffi::c_int;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release, SeqCst};
use std::time::Duration;

use cmde_protocol::control_page::{ADDRESS, Alias, ControlPage, MAGIC};

/// If the executor does not come back for its image, the gate opens by itself.
const GATE_POLLS: u32 = 500;
const GATE_POLL: Duration = Duration::from_micros(100);

static IS_MAPPED: AtomicBool = AtomicBool::new(false);

/// Maps the control page on first use, since another library's constructor may need it before ours has run.
pub fn control_page() -> &'static ControlPage {
    // SAFETY: the call never touches an existing mapping, and zeros are a valid control page.
    unsafe {
        let control_page = ADDRESS as *const ControlPage;
        if !IS_MAPPED.load(Acquire) {
            let access = libc::PROT_READ | libc::PROT_WRITE;
            let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED_NOREPLACE;
            let mapped =
                libc::mmap(ADDRESS as *mut _, size_of::<ControlPage>(), access, flags, -1, 0);
            assert!(
                mapped != libc::MAP_FAILED || *libc::__errno_location() == libc::EEXIST,
                "there is no room for the control page"
            );
            (*control_page).magic.store(MAGIC, SeqCst);
            IS_MAPPED.store(true, Release);
        }
        &*control_page
    }
}

/// Clears the control page in a child of `fork`, whose other threads and children stayed behind.
pub fn start_afresh() {
    for word in [&control_page().busy, &control_page().gate, &control_page().hidden_children] {
        word.store(0, SeqCst);
    }
}

/// While this lives, no image is taken, and so no id changes. No signal handler runs either, which
/// might never return, and the thread is not cancelled.
pub struct Busy {
    unblocked: libc::sigset_t,
    cancellation: c_int,
}

const PTHREAD_CANCEL_DISABLE: c_int = 1;

unsafe extern "C" {
    fn pthread_setcancelstate(state: c_int, old: *mut c_int) -> c_int;
}

impl Busy {
    pub fn begin() -> Self {
        let (control_page, mut cancellation) = (control_page(), 0);
        // SAFETY: the pointer is writable.
        unsafe { pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &mut cancellation) };
        if (0..GATE_POLLS).all(|_| {
            (control_page.gate.load(SeqCst) != 0).then(|| std::thread::sleep(GATE_POLL)).is_some()
        }) {
            control_page.gate.store(0, SeqCst);
        }
        // SAFETY: zeros are a valid set, and both are ours.
        let unblocked = unsafe {
            let (mut all, mut unblocked) = (std::mem::zeroed(), std::mem::zeroed());
            libc::sigfillset(&mut all);
            // A signal that is blocked is not ignored, and would cut short a call of another thread.
            let mut on_child: libc::sigaction = std::mem::zeroed();
            libc::sigaction(libc::SIGCHLD, std::ptr::null(), &mut on_child);
            let child = (on_child.sa_sigaction <= libc::SIG_IGN).then_some(libc::SIGCHLD);
            for signal in [libc::SIGCONT, libc::SIGURG, libc::SIGWINCH].into_iter().chain(child) {
                libc::sigdelset(&mut all, signal);
            }
            libc::pthread_sigmask(libc::SIG_BLOCK, &all, &mut unblocked);
            unblocked
        };
        control_page.busy.fetch_add(1, SeqCst);
        Self { unblocked, cancellation }
    }

    pub fn aliases(&self) -> impl Iterator<Item = (usize, Alias)> {
        let count = control_page().alias_count.load(SeqCst) as usize;
        // SAFETY: they are within the control page, and change only by `forget` and while nobody is busy.
        (0..count).map(|index| (index, unsafe { Self::alias(index).read_volatile() }))
    }

    /// The process has been reaped, so its ids may be given to others.
    pub fn forget(&self, real: i32) {
        for (index, _) in self.aliases().filter(|(_, alias)| alias.real == real) {
            // SAFETY: it is within the control page.
            unsafe { Self::alias(index).write_volatile(bytemuck::Zeroable::zeroed()) };
        }
    }

    fn alias(index: usize) -> *mut Alias {
        (ADDRESS as usize + std::mem::offset_of!(ControlPage, aliases) + index * size_of::<Alias>())
            as *mut Alias
    }
}

impl Drop for Busy {
    fn drop(&mut self) {
        control_page().busy.fetch_sub(1, SeqCst);
        // SAFETY: the set is ours. The calls leave `errno` alone.
        unsafe {
            libc::pthread_sigmask(libc::SIG_SETMASK, &self.unblocked, std::ptr::null_mut());
            pthread_setcancelstate(self.cancellation, &mut self.cancellation);
        }
    }
}
