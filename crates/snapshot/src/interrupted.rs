//! System calls that a stop has interrupted. The kernel makes most of them again by itself. The
//! others would fail with EINTR, which a program with no signal handlers has no reason to expect.

use std::time::{Duration, Instant};

use libc::user_regs_struct;
use nix::unistd::Pid;
use rustix::net::sockopt::{Timeout, socket_timeout};

use crate::freeze::Frozen;
use crate::tracee::Tracee;
use crate::{Error, ProcessTree, procfs};

/// The kernel's own result for a call that is made again, unless a signal's handler runs first.
const AGAIN_UNLESS_HANDLED: i64 = -514;
/// For one that resumes with state which only the kernel has.
const RESUME: i64 = -516;

#[derive(Clone, Copy)]
pub struct Interrupted {
    place: u64,
    call: u64,
    /// When a pause first found the thread in it.
    since: Instant,
    /// How often the thread had gone to sleep when it was let go.
    sleeps: u64,
}

pub fn is_to_be_made_again(registers: &user_regs_struct) -> bool {
    registers.orig_rax as i64 >= 0 && matches!(registers.rax as i64, -514..=-512 | RESUME)
}

fn sleeps(tid: Pid) -> u64 {
    let status = procfs::text(tid, &format!("task/{tid}/status")).unwrap_or_default();
    procfs::field(&status, "voluntary_ctxt_switches", 10).unwrap_or(0)
}

/// For a call that a stop fails: how long it waits at most, and what it returns then.
fn patience(process: Pid, tracee: Tracee, registers: &user_regs_struct) -> Option<(Duration, i64)> {
    let at = |address| match tracee.read::<[u64; 2]>(address) {
        Ok([seconds, nanoseconds]) => {
            Duration::from_secs(seconds).saturating_add(Duration::from_nanos(nanoseconds))
        }
        Err(_) => Duration::MAX,
    };
    let again = -i64::from(libc::EAGAIN);
    // A call on a socket fails only if the socket has a time limit.
    let of_socket = |direction| {
        let socket = crate::sockets::borrow(process, registers.rdi as i32).ok()?;
        Some((socket_timeout(socket, direction).ok()??, again))
    };
    Some(match registers.orig_rax as i64 {
        libc::SYS_epoll_wait | libc::SYS_epoll_pwait => {
            (u64::try_from(registers.r10 as i32).map_or(Duration::MAX, Duration::from_millis), 0)
        }
        libc::SYS_epoll_pwait2 => (at(registers.r10), 0),
        libc::SYS_rt_sigtimedwait => (at(registers.rdx), again),
        libc::SYS_semtimedop => (at(registers.r10), again),
        libc::SYS_semop => (Duration::MAX, again),
        libc::SYS_read
        | libc::SYS_readv
        | libc::SYS_recvfrom
        | libc::SYS_recvmsg
        | libc::SYS_recvmmsg
        | libc::SYS_accept
        | libc::SYS_accept4 => of_socket(Timeout::Recv)?,
        libc::SYS_write
        | libc::SYS_writev
        | libc::SYS_sendto
        | libc::SYS_sendmsg
        | libc::SYS_sendmmsg
        | libc::SYS_sendfile
        | libc::SYS_connect => of_socket(Timeout::Send)?,
        _ => return None,
    })
}

impl Frozen<'_> {
    pub fn mend_interrupted_calls(&mut self) -> Result<(), Error> {
        let earlier = std::mem::take(&mut self.tree.interrupted);
        for thread in &mut self.threads {
            let (tid, tracee) = (thread.tid, Tracee::bare(thread.tid));
            let registers =
                thread.saved.map_or_else(|| tracee.registers(), |(saved, _)| Ok(saved))?;
            let known = earlier.get(&tid).filter(|known| known.place == registers.rip);
            let mut now = Interrupted {
                place: registers.rip,
                call: registers.orig_rax,
                since: Instant::now(),
                sleeps: 0,
            };
            if now.call == libc::SYS_restart_syscall as u64 {
                // If no pause of ours turned the call into this one, a restore has it fail with EINTR.
                now.call = known.map_or(now.call, |known| known.call);
            } else if registers.rax as i64 == -i64::from(libc::EINTR)
                && let Some((patience, timed_out)) = patience(thread.process, tracee, &registers)
            {
                // Its time starts over at each pause, so it is ended here once that has run out. It is
                // the same call if the thread has only gone back to sleep, and been stopped.
                let same =
                    known.filter(|known| known.call == now.call && sleeps(tid) <= known.sleeps + 2);
                now.since = same.map_or(now.since, |known| known.since);
                let is_over = same.is_some() && now.since.elapsed() >= patience;
                thread.take_over()?.0.rax =
                    if is_over { timed_out } else { AGAIN_UNLESS_HANDLED } as u64;
                if is_over {
                    continue;
                }
            } else if !is_to_be_made_again(&registers) {
                // It may not have run since the last pause, and be about to resume its call.
                let resumes = registers.rax == libc::SYS_restart_syscall as u64;
                let Some(known) = earlier.get(&tid).filter(|_| resumes) else { continue };
                now = *known;
            }
            self.tree.interrupted.insert(tid, now);
        }
        Ok(())
    }
}

impl ProcessTree {
    pub(crate) fn note_thaw(&mut self, tid: Pid) {
        if let Some(interrupted) = self.interrupted.get_mut(&tid) {
            interrupted.sleeps = sleeps(tid);
        }
    }

    /// The registers for an image, in which a call that would resume is made afresh.
    pub(crate) fn restartable(
        &self,
        tid: Pid,
        mut registers: user_regs_struct,
    ) -> user_regs_struct {
        let interrupted = self.interrupted.get(&tid);
        if is_to_be_made_again(&registers) && registers.rax as i64 == RESUME {
            registers.rax = AGAIN_UNLESS_HANDLED as u64;
            registers.orig_rax = interrupted.map_or(registers.orig_rax, |known| known.call);
            // The kernel has told a sleep that asked for it how much is left.
            match registers.orig_rax as i64 {
                libc::SYS_nanosleep if registers.rsi != 0 => registers.rdi = registers.rsi,
                libc::SYS_clock_nanosleep if registers.r10 != 0 => registers.rdx = registers.r10,
                _ => {}
            }
        } else if let Some(known) = interrupted
            && (registers.rax, registers.rip + 2) == (libc::SYS_restart_syscall as u64, known.place)
        {
            registers.rax = known.call;
        }
        registers
    }
}
