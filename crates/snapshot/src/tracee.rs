//! One stopped thread: its registers, its memory, and system calls made in its name.

use std::io::{IoSlice, IoSliceMut};

use bytemuck::Pod;
use libc::{c_long, c_uint, user_regs_struct};
use nix::errno::Errno;
use nix::sys::ptrace;
use nix::sys::uio::{RemoteIoVec, process_vm_readv, process_vm_writev};
use nix::unistd::Pid;

use crate::description::SignalInfo;
use crate::{Context, Error, ProcessTree};

pub const SYSCALL_INSTRUCTION: [u8; 2] = [0x0f, 0x05];
const NT_PRFPREG: usize = 2;
const NT_X86_XSTATE: usize = 0x202;
/// More than any processor has, AMX included.
const EXTENDED_STATE_BYTES: usize = 32 * 1024;

pub const OPTIONS: ptrace::Options = ptrace::Options::PTRACE_O_TRACESYSGOOD
    .union(ptrace::Options::PTRACE_O_EXITKILL)
    .union(ptrace::Options::PTRACE_O_TRACECLONE)
    .union(ptrace::Options::PTRACE_O_TRACEFORK)
    .union(ptrace::Options::PTRACE_O_TRACEVFORK)
    .union(ptrace::Options::PTRACE_O_TRACEEXEC);

/// Lets a tracee go on from the stop with this status, and passes on the signal that stopped it.
pub fn resume(tid: Pid, status: i32) {
    leave_stop(libc::PTRACE_CONT, tid, status);
}

/// Likewise, and for good. It fails if the tracee is being killed.
pub fn detach(tid: Pid, status: i32) -> bool {
    leave_stop(libc::PTRACE_DETACH, tid, status)
}

fn leave_stop(request: c_uint, tid: Pid, status: i32) -> bool {
    let signal = if status >> 16 == 0 { libc::WSTOPSIG(status) } else { 0 };
    // SAFETY: the request takes no pointers. nix cannot name real-time signals.
    unsafe { libc::ptrace(request, tid.as_raw(), 0, c_long::from(signal)) == 0 }
}

pub fn registers_to_words(registers: user_regs_struct) -> [u64; 27] {
    // SAFETY: the struct is 27 integers of that size.
    unsafe { std::mem::transmute(registers) }
}

pub fn registers_from_words(words: [u64; 27]) -> user_regs_struct {
    // SAFETY: the struct is 27 integers of that size.
    unsafe { std::mem::transmute(words) }
}

#[derive(Clone, Copy)]
pub struct Tracee {
    pub tid: Pid,
    /// The address of a `syscall` instruction in its memory.
    pub gadget: u64,
}

impl Tracee {
    /// For all but system calls.
    pub fn bare(tid: Pid) -> Self {
        Self { tid, gadget: 0 }
    }

    /// For the requests that nix lacks, all of which read or write `data` and nothing else of ours.
    fn request<T>(self, request: c_uint, address: usize, data: &mut T) -> Result<(), Error> {
        // SAFETY: each caller passes the type, or the size, that its request works on.
        let result =
            unsafe { libc::ptrace(request, self.tid.as_raw(), address, std::ptr::from_mut(data)) };
        Errno::result(result).map(drop).doing("reaching a thread's state")
    }

    pub fn registers(self) -> Result<user_regs_struct, Error> {
        ptrace::getregs(self.tid).doing("reading registers")
    }

    pub fn set_registers(self, registers: user_regs_struct) -> Result<(), Error> {
        ptrace::setregs(self.tid, registers).doing("setting registers")
    }

    fn transfer_extended_state(self, request: c_uint, state: &mut Vec<u8>) -> Result<(), Error> {
        let mut vector = libc::iovec { iov_base: state.as_mut_ptr().cast(), iov_len: state.len() };
        let kind = if is_x86_feature_detected!("xsave") { NT_X86_XSTATE } else { NT_PRFPREG };
        self.request(request, kind, &mut vector)?;
        state.truncate(vector.iov_len);
        Ok(())
    }

    pub fn extended_state(self) -> Result<Vec<u8>, Error> {
        let mut state = vec![0; EXTENDED_STATE_BYTES];
        self.transfer_extended_state(libc::PTRACE_GETREGSET, &mut state)?;
        Ok(state)
    }

    pub fn set_extended_state(self, mut state: Vec<u8>) -> Result<(), Error> {
        self.transfer_extended_state(libc::PTRACE_SETREGSET, &mut state)
    }

    /// The thread's own, or those that wait for any thread of its process.
    pub fn pending_signals(self, are_shared: bool) -> Result<Vec<SignalInfo>, Error> {
        let mut pending = Vec::new();
        loop {
            let flags = if are_shared { libc::PTRACE_PEEKSIGINFO_SHARED } else { 0 };
            let which = libc::ptrace_peeksiginfo_args { off: pending.len() as u64, flags, nr: 1 };
            let mut info: SignalInfo = [0; _];
            self.request(libc::PTRACE_PEEKSIGINFO, &raw const which as usize, &mut info)?;
            if info[0] == 0 {
                return Ok(pending);
            }
            pending.push(info);
        }
    }

    /// Does what the kernel would do to a thread that was stopped in a restartable sequence. After an
    /// injected call, the kernel can no longer tell that it was.
    pub fn abort_rseq(self, mut registers: user_regs_struct) -> Result<user_regs_struct, Error> {
        let [area, ..] = self.rseq()?;
        if area != 0
            && let Ok([_, start, len, abort]) =
                self.read(area + 8).and_then(|at| self.read::<[u64; 4]>(at))
            && registers.rip.wrapping_sub(start) < len
        {
            registers.rip = abort;
        }
        Ok(registers)
    }

    pub fn blocked_signals(self) -> Result<u64, Error> {
        let mut mask = 0u64;
        self.request(libc::PTRACE_GETSIGMASK, size_of::<u64>(), &mut mask)?;
        Ok(mask)
    }

    pub fn set_blocked_signals(self, mut mask: u64) -> Result<(), Error> {
        self.request(libc::PTRACE_SETSIGMASK, size_of::<u64>(), &mut mask)
    }

    /// Address, length and signature.
    pub fn rseq(self) -> Result<[u64; 3], Error> {
        let mut configuration = [0u64; 3];
        let size = size_of_val(&configuration);
        self.request(libc::PTRACE_GET_RSEQ_CONFIGURATION, size, &mut configuration)?;
        Ok([configuration[0], configuration[1] & u64::from(u32::MAX), configuration[1] >> 32])
    }

    pub fn robust_list(self) -> Result<[u64; 2], Error> {
        let (mut head, mut length) = (0u64, 0u64);
        // SAFETY: the call writes one word through each pointer.
        let result = unsafe {
            libc::syscall(libc::SYS_get_robust_list, self.tid.as_raw(), &mut head, &mut length)
        };
        Errno::result(result).doing("reading a thread's robust list")?;
        Ok([head, length])
    }

    pub fn read_into(self, address: u64, bytes: &mut [u8]) -> Result<(), Error> {
        let remote = [RemoteIoVec { base: address as usize, len: bytes.len() }];
        let read = process_vm_readv(self.tid, &mut [IoSliceMut::new(bytes)], &remote);
        read.and_then(|len| whole(len, remote[0].len)).doing("reading memory")
    }

    pub fn read<T: Pod>(self, address: u64) -> Result<T, Error> {
        let mut value = T::zeroed();
        self.read_into(address, bytemuck::bytes_of_mut(&mut value))?;
        Ok(value)
    }

    pub fn write(self, address: u64, bytes: &[u8]) -> Result<(), Error> {
        let remote = [RemoteIoVec { base: address as usize, len: bytes.len() }];
        let written = process_vm_writev(self.tid, &[IoSlice::new(bytes)], &remote);
        written.and_then(|len| whole(len, bytes.len())).doing("writing memory")
    }

    /// Makes a system call in the thread, and leaves its registers spoilt. It must have its
    /// signals blocked.
    pub fn call(
        self,
        tree: &mut ProcessTree,
        action: &str,
        number: c_long,
        arguments: &[u64],
    ) -> Result<u64, Error> {
        self.inject(tree, action, number, arguments).map(|(result, _)| result)
    }

    /// Returns the call's result, and the process or thread that it made.
    fn inject(
        self,
        tree: &mut ProcessTree,
        action: &str,
        number: c_long,
        arguments: &[u64],
    ) -> Result<(u64, Option<Pid>), Error> {
        let mut registers = self.registers()?;
        (registers.rip, registers.rax, registers.orig_rax) = (self.gadget, number as u64, u64::MAX);
        let user_regs_struct { rdi, rsi, rdx, r10, r8, r9, .. } = &mut registers;
        for (index, register) in [rdi, rsi, rdx, r10, r8, r9].into_iter().enumerate() {
            *register = arguments.get(index).copied().unwrap_or(0);
        }
        self.set_registers(registers)?;
        // One stop on the way in and one on the way out.
        let (mut stops, mut signal, mut made) = (0, None, None);
        while stops < 2 {
            ptrace::syscall(self.tid, signal.take()).doing(action)?;
            let status = tree.next_stop(self.tid)?;
            match libc::WSTOPSIG(status) {
                stop if stop == libc::SIGTRAP | 0x80 => stops += 1,
                _ if matches!(status >> 16, libc::PTRACE_EVENT_STOP | libc::PTRACE_EVENT_EXEC) => {}
                _ if status >> 16 != 0 => {
                    made = Some(Pid::from_raw(ptrace::getevent(self.tid).doing(action)? as i32))
                }
                // It cannot be blocked. Passed on, it takes effect when the thread is let go.
                libc::SIGSTOP => signal = Some(nix::sys::signal::SIGSTOP),
                _ => return Err(Errno::EFAULT).doing(action),
            }
        }
        match self.registers()?.rax as i64 {
            error @ -4095..0 => Err(Error::System {
                action: action.into(),
                cause: Errno::from_raw(-error as i32).into(),
            }),
            result => Ok((result as u64, made)),
        }
    }

    /// Makes a call whose argument at `place` points to a `T` that it fills in. The top of the
    /// thread's stack serves, and is put back.
    pub fn ask<T: Pod>(
        self,
        tree: &mut ProcessTree,
        number: c_long,
        arguments: &[u64],
        place: usize,
    ) -> Result<T, Error> {
        let scratch = self.registers()?.rsp - 64;
        let saved: T = self.read(scratch)?;
        let mut arguments = arguments.to_vec();
        arguments.insert(place, scratch);
        let answer = self
            .call(tree, "asking for a thread's state", number, &arguments)
            .and_then(|_| self.read(scratch));
        self.write(scratch, bytemuck::bytes_of(&saved))?;
        answer
    }

    /// Kills and reaps a clone of this thread's that has no exit signal, and so leaves no trace.
    pub fn end_clone(
        self,
        tree: &mut ProcessTree,
        action: &str,
        clone: Tracee,
        id: i32,
    ) -> Result<(), Error> {
        tree.kill_tracee(clone.tid);
        self.call(tree, action, libc::SYS_wait4, &[id as u64, 0, libc::__WCLONE as u32 as u64])
            .map(drop)
    }

    /// Clones the thread. The new one is traced, and stopped before its first instruction. Returns
    /// it, and its id as the thread sees it.
    pub fn clone_with(
        self,
        tree: &mut ProcessTree,
        action: &str,
        flags: i32,
    ) -> Result<(Tracee, i32), Error> {
        let (id, made) = self.inject(tree, action, libc::SYS_clone, &[flags as u64])?;
        let tid = made.ok_or(Error::Ended)?;
        tree.next_stop(tid)?;
        Ok((Tracee { tid, ..self }, id as i32))
    }
}

fn whole(done: usize, wanted: usize) -> nix::Result<()> {
    if done == wanted { Ok(()) } else { Err(Errno::EFAULT) }
}
