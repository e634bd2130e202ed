//! The libc functions that name a process or a thread. Without namespaces a restore gives each a new
//! id, and the program and libc go on with the old ones.

use std::ffi::{c_char, c_int, c_void};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use cmde_mailbox::RankMailbox;
use libc::{FILE, id_t, idtype_t, pid_t, pthread_t, rusage, siginfo_t};

use super::{errno, next, stand_ins};
use crate::sys::control_page::{Busy, control_page};
use crate::sys::system;

/// glibc's own signal for `pthread_cancel`.
const SIGCANCEL: c_int = 32;
/// Of glibc's `struct pthread`, in every version since 2.5, and room for what later ones add.
const THREAD_BYTES: usize = 2304;
const THREAD_ROOM: usize = 4096;

/// Whether this process has sent SIGKILL to any.
static HAS_KILLED: AtomicBool = AtomicBool::new(false);

fn real_id(busy: &Busy, known: pid_t, is_plausible: impl Fn(pid_t) -> bool) -> pid_t {
    let mut aliases = busy.aliases().map(|(_, alias)| alias);
    let found = aliases.find(|alias| {
        alias.known == known && known != 0 && alias.tid_address == 0 && is_plausible(alias.real)
    });
    found.map_or(known, |alias| alias.real)
}

/// The id that a process had when it was made, by which its parent knows it.
fn first_id(busy: &Busy, real: pid_t) -> pid_t {
    busy.aliases()
        .find(|(_, alias)| alias.real == real && alias.tid_address == 0)
        .map_or(real, |(_, alias)| alias.known)
}

unsafe fn libc_waitid(kind: idtype_t, id: id_t, info: *mut siginfo_t, options: c_int) -> c_int {
    // SAFETY: that is its type, and the caller vouches for the pointer.
    unsafe { next!(waitid(kind, id, info, options): fn(idtype_t, id_t, *mut siginfo_t, c_int)) }
}

/// Waits without taking the news, which an image could come between. Then has `take` do that for the
/// child with this real id, and gives its known one. As `waitpid`, it returns 0 or -1 without.
fn await_child(
    kind: idtype_t,
    id: pid_t,
    options: c_int,
    mut take: impl FnMut(pid_t, pid_t) -> bool,
) -> pid_t {
    // SAFETY: zeros are a valid `siginfo_t`, and a wait fills in the fields that are read.
    let peek = |kind, id: pid_t, options| unsafe {
        let mut info: siginfo_t = std::mem::zeroed();
        let outcome = libc_waitid(kind, id as id_t, &mut info, options | libc::WNOWAIT);
        (if outcome < 0 { -1 } else { info.si_pid() }, info.si_code, info.si_status())
    };
    let is_ours = |real| peek(kind, real, libc::WEXITED | libc::WNOHANG).0 >= 0;
    loop {
        let pauses = control_page().pauses.load(SeqCst);
        let has_aliases = || control_page().alias_count.load(SeqCst) != 0;
        let is_named = matches!(kind, libc::P_PID | libc::P_PGID) && has_aliases();
        let (child, how, status) =
            peek(kind, if is_named { real_id(&Busy::begin(), id, is_ours) } else { id }, options);
        let (error, busy) = (errno::get(), Busy::begin());
        if control_page().pauses.load(SeqCst) != pauses
            && has_aliases()
            && (child >= 0 || error != libc::EINTR)
        {
            continue;
        } else if child <= 0 {
            errno::set(error);
            return child;
        } else if (how, status) == (libc::CLD_KILLED, libc::SIGKILL) && is_killed_from_outside() {
            // That is a fault, and passes up to the process that the executor watches.
            system::kill_this_process();
        }
        let known = first_id(&busy, child);
        if take(child, known) {
            if options & libc::WNOWAIT == 0
                && matches!(how, libc::CLD_EXITED | libc::CLD_KILLED | libc::CLD_DUMPED)
            {
                busy.forget(child);
            }
            return known;
        }
    }
}

fn is_killed_from_outside() -> bool {
    !HAS_KILLED.load(SeqCst) && RankMailbox::open().is_ok_and(|mailbox| !mailbox.has_killed())
}

unsafe fn wait_for(id: pid_t, status: *mut c_int, options: c_int, usage: *mut rusage) -> pid_t {
    let (kind, id) = match id {
        -1 => (libc::P_ALL, 0),
        1.. => (libc::P_PID, id),
        _ => (libc::P_PGID, id.saturating_neg()),
    };
    // SAFETY: the kernel checks the pointers.
    let take = |child: pid_t, _| unsafe { libc::syscall(libc::SYS_wait4, child, status, options | libc::WNOHANG, usage) } != 0;
    await_child(kind, id, options | libc::WEXITED, take)
}

unsafe fn wait_with_info(kind: idtype_t, id: id_t, info: *mut siginfo_t, options: c_int) -> c_int {
    // SAFETY: the pointer is the caller's, and a `siginfo_t` has the id as its fifth integer.
    unsafe {
        let mut found: siginfo_t = std::mem::zeroed();
        let take = |child: pid_t, known| {
            let is_taken =
                libc_waitid(libc::P_PID, child as id_t, &mut found, options | libc::WNOHANG) == 0
                    && found.si_pid() != 0;
            (&raw mut found).cast::<pid_t>().add(4).write(if is_taken { known } else { 0 });
            is_taken
        };
        let outcome = await_child(kind, id as pid_t, options, take).min(0);
        if let Some(info) = info.as_mut().filter(|_| outcome == 0) {
            *info = found;
        }
        outcome
    }
}

/// Calls `signal` with the real id of a process, or minus that of a group.
fn signal_process(id: pid_t, number: c_int, signal: impl FnOnce(pid_t) -> c_int) -> c_int {
    let busy = Busy::begin();
    if number == libc::SIGKILL {
        HAS_KILLED.store(true, SeqCst);
        RankMailbox::open().inspect(RankMailbox::note_kill).ok();
    }
    signal(id.signum() * real_id(&busy, id.saturating_abs(), |_| true))
}

/// Programs tell by their id whether they have been forked, so the id must stay the same.
fn known_id(ask: impl Fn() -> pid_t) -> pid_t {
    let real = ask();
    if control_page().alias_count.load(SeqCst) == 0 {
        return real;
    }
    let busy = Busy::begin();
    first_id(&busy, ask())
}

fn with_real_ids<T, const N: usize>(ids: [pid_t; N], call: impl FnOnce([pid_t; N]) -> T) -> T {
    let busy = Busy::begin();
    call(ids.map(|id| real_id(&busy, id, |_| true)))
}

/// Where libc keeps a thread's id, and the real one, if that is another.
fn stale_id(busy: &Busy, thread: pthread_t) -> Option<(usize, pid_t)> {
    busy.aliases().find_map(|(_, alias)| {
        let offset = usize::try_from(alias.tid_address.checked_sub(thread)?)
            .ok()
            .filter(|&offset| offset < THREAD_BYTES)?;
        // SAFETY: it is within the thread that the caller has named.
        let cached = unsafe { (alias.tid_address as *const pid_t).read_volatile() };
        (cached == alias.known && cached != alias.real).then_some((offset, alias.real))
    })
}

/// libc's copy of the id stays as it is, since held locks name their owner by it. So `call` is given
/// a copy of the whole thread, with the real id.
unsafe fn with_real_thread(thread: pthread_t, call: impl FnOnce(pthread_t) -> c_int) -> c_int {
    #[repr(align(64))]
    struct Copy([u8; THREAD_ROOM]);
    let busy = Busy::begin();
    let Some((offset, real)) = stale_id(&busy, thread) else { return call(thread) };
    let mut copy = Copy([0; _]);
    // SAFETY: the caller has named a thread.
    unsafe { copy.0.as_mut_ptr().copy_from(thread as *const u8, THREAD_BYTES) };
    copy.0[offset..][..size_of::<pid_t>()].copy_from_slice(&real.to_ne_bytes());
    call(copy.0.as_mut_ptr() as pthread_t)
}

/// Signals a thread by its real id, and returns the number of the error. `None` if libc has the right id.
fn signal_stale_thread(busy: &Busy, thread: pthread_t, signal: c_int) -> Option<c_int> {
    let (_, real) = stale_id(busy, thread)?;
    // SAFETY: the call takes no pointers.
    let outcome = unsafe { libc::syscall(libc::SYS_tgkill, system::real_pid(), real, signal) };
    Some(if outcome == 0 || errno::get() == libc::ESRCH { 0 } else { errno::get() })
}

fn with_hidden_child<T>(call: impl FnOnce() -> T, is_left: impl FnOnce(&T) -> bool) -> T {
    control_page().hidden_children.fetch_add(1, SeqCst);
    let result = call();
    control_page().hidden_children.fetch_sub((!is_left(&result)).into(), SeqCst);
    result
}

type Any = *mut c_void;

stand_ins! {
    [wait](status: *mut c_int) -> pid_t, |_real| wait_for(-1, status, 0, std::ptr::null_mut());
    [waitpid](id: pid_t, status: *mut c_int, options: c_int) -> pid_t, |_real| wait_for(id, status, options, std::ptr::null_mut());
    [wait3](status: *mut c_int, options: c_int, usage: *mut rusage) -> pid_t, |_real| wait_for(-1, status, options, usage);
    [wait4](id: pid_t, status: *mut c_int, options: c_int, usage: *mut rusage) -> pid_t, |_real| wait_for(id, status, options, usage);
    [waitid](kind: idtype_t, id: id_t, info: *mut siginfo_t, options: c_int) -> c_int, |_real| wait_with_info(kind, id, info, options);
    // Allocators call `getpid` while `dlsym` allocates.
    [getpid]() -> pid_t, |_real| known_id(system::real_pid);
    [getppid getpgrp]() -> pid_t, |real| known_id(real);
    [getpgid getsid](id: pid_t) -> pid_t, |real| known_id(|| with_real_ids([id], |[id]| real(id)));
    [setpgid](id: pid_t, group: pid_t) -> c_int, |real| with_real_ids([id, group], |[id, group]| real(id, group));
    [sched_getaffinity sched_setaffinity](id: pid_t, size: usize, set: Any) -> c_int, |real| with_real_ids([id], |[id]| real(id, size, set));
    [kill](id: pid_t, signal: c_int) -> c_int, |real| signal_process(id, signal, |id| real(id, signal));
    [killpg](id: pid_t, signal: c_int) -> c_int, |real| signal_process(id, signal, |id| real(id, signal));
    [sigqueue](id: pid_t, signal: c_int, value: Any) -> c_int, |real| signal_process(id, signal, |id| real(id, signal, value));
    [system](command: *const c_char) -> c_int, |real| with_hidden_child(|| real(command), |_| false);
    [popen](command: *const c_char, mode: *const c_char) -> *mut FILE,
        |real| with_hidden_child(|| real(command, mode), |stream| !stream.is_null());
    [pclose](stream: *mut FILE) -> c_int, |real| {
        let status = real(stream);
        let _ = control_page().hidden_children.fetch_update(SeqCst, SeqCst, |count| count.checked_sub(1));
        status
    };
    [pthread_kill](thread: pthread_t, signal: c_int) -> c_int, |real| {
        let busy = Busy::begin();
        signal_stale_thread(&busy, thread, signal).unwrap_or_else(|| real(thread, signal))
    };
    // libc's own function marks the thread, and its signal goes to no one.
    [pthread_cancel](thread: pthread_t) -> c_int, |real| match thread == system::this_thread() {
        true => real(thread),
        false => {
            let busy = Busy::begin();
            let outcome = real(thread);
            signal_stale_thread(&busy, thread, SIGCANCEL).unwrap_or(outcome)
        }
    };
    [pthread_setname_np pthread_getattr_np pthread_getcpuclockid](thread: pthread_t, data: Any) -> c_int,
        |real| with_real_thread(thread, |thread| real(thread, data));
    [pthread_getname_np pthread_setaffinity_np pthread_getaffinity_np pthread_setschedparam pthread_getschedparam pthread_sigqueue]
        (thread: pthread_t, first: Any, second: Any) -> c_int, |real| with_real_thread(thread, |thread| real(thread, first, second));
}
