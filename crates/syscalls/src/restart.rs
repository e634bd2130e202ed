//! Keeps a watched call from failing with `EINTR`.
//!
//! A call that waits for the listener is interrupted by any signal, and fails unless the handler has
//! `SA_RESTART`. No program expects that of a write to a file, and stdio would drop its buffer. So
//! every handler is given `SA_RESTART`. One that did not ask for it also gets our *restorer*, which
//! runs when the handler returns, and gives `EINTR` back to the unwatched calls that block.
//!
//! The restorer is kept in the unused end of the vDSO, the one place that a static program has too.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use libc::*;
use nix::errno::Errno;

use crate::Caller;
use crate::caller::range_of;

/// The end of the vDSO that the restorer may take.
pub const RESTORER_BYTES: usize = 256;
const SA_RESTORER: u64 = 0x0400_0000;
/// These come from the instruction that runs, never in a call. Their handlers print backtraces,
/// which would end at a restorer that the unwinder does not know.
const FAULTS: [i32; 7] = [SIGILL, SIGTRAP, SIGABRT, SIGBUS, SIGFPE, SIGSEGV, SIGSYS];

// The stack holds a `ucontext_t`. In a call that is to be made again, `rip` is at its `syscall`
// instruction, `rcx` just after that, and `rax` has its number.
std::arch::global_asm!(
    ".pushsection .rodata",
    ".globl cmde_restorer",
    ".hidden cmde_restorer",
    "cmde_restorer:",
    "   lea rbp, [rsp + {rdi}]", // for short offsets
    "   mov rbx, [rbp + {rip} - {rdi}]",
    "   add rbx, 2",
    "   cmp rbx, [rbp + {rcx} - {rdi}]",
    "   jne 7f",
    "   mov eax, [rbp + {rax} - {rdi}]",
    "   mov edi, [rbp]",
    "   mov rsi, [rbp + {rsi} - {rdi}]",
    "   cmp eax, {openat}",
    "   jne 8f",
    // An open blocks if it is of a named pipe.
    "   lea rdx, [rsp - {status_bytes}]",
    "   xor r10d, r10d",
    "   mov [rdx + {mode}], r10d",
    "   mov eax, {fstatat}",
    "   syscall",
    "   mov al, [rdx + {mode} + 1]",
    "   and al, {kind}",
    "   cmp al, {pipe}",
    "   je 4f",
    "7: jmp 5f",
    "8: lea ecx, [rax - {readv}]",
    "   cmp ecx, 1", // or `writev`
    "   jbe 2f",
    "   mov ecx, eax",
    "   cmp ecx, 1", // `read` or `write`
    "   jbe 2f",
    "   cmp eax, {futex}",
    "   je 3f",
    "   cmp eax, {fcntl}",
    "   jne 6f",
    "   cmp esi, {lock}",
    "   je 4f",
    "   cmp esi, {ofd_lock}",
    "   je 4f",
    "6: lea ecx, [rax - {connect}]", // from `connect` to `recvmsg`
    "   cmp ecx, 5",
    "   jbe 4f",
    ".irp call, {wait4}, {flock}, {mq_send}, {mq_receive}, {waitid}, {accept4}, {recvmmsg}",
    "   cmp eax, \\call",
    "   je 4f",
    ".endr",
    "   jmp 5f",
    // A read or a write is made again unless it would block.
    "2: lea ecx, [2 * rcx + 32]",
    "   bts rdi, rcx", // a `pollfd` for POLLIN or POLLOUT
    "   push rdi",
    "   mov rdi, rsp",
    "   mov esi, 1",
    "   xor edx, edx",
    "   mov eax, {poll}",
    "   syscall",
    "   pop rdx",
    "   test eax, eax",
    "   jg 5f",
    "   jmp 4f",
    "3: and esi, 0x7f",
    "   je 4f", // FUTEX_WAIT
    "   cmp esi, {wait_bitset}",
    "   jne 5f",
    "4: mov [rbp + {rip} - {rdi}], rbx",
    "   mov qword ptr [rbp + {rax} - {rdi}], -{interrupted}",
    "5: mov eax, {sigreturn}",
    "   syscall",
    ".org cmde_restorer + {bytes}",
    ".popsection",
    rdi = const saved(REG_RDI),
    rsi = const saved(REG_RSI),
    rax = const saved(REG_RAX),
    rcx = const saved(REG_RCX),
    rip = const saved(REG_RIP),
    openat = const SYS_openat,
    fstatat = const SYS_newfstatat,
    status_bytes = const size_of::<stat>(),
    mode = const std::mem::offset_of!(stat, st_mode),
    kind = const S_IFMT >> 8,
    pipe = const S_IFIFO >> 8,
    readv = const SYS_readv,
    futex = const SYS_futex,
    fcntl = const SYS_fcntl,
    connect = const SYS_connect,
    wait4 = const SYS_wait4,
    flock = const SYS_flock,
    mq_send = const SYS_mq_timedsend,
    mq_receive = const SYS_mq_timedreceive,
    waitid = const SYS_waitid,
    accept4 = const SYS_accept4,
    recvmmsg = const SYS_recvmmsg,
    poll = const SYS_poll,
    sigreturn = const SYS_rt_sigreturn,
    lock = const F_SETLKW,
    ofd_lock = const F_OFD_SETLKW,
    wait_bitset = const FUTEX_WAIT_BITSET,
    interrupted = const EINTR,
    bytes = const RESTORER_BYTES,
);

const fn saved(register: i32) -> usize {
    std::mem::offset_of!(ucontext_t, uc_mcontext) + 8 * register as usize
}

unsafe extern "C" {
    safe static cmde_restorer: [u8; RESTORER_BYTES];
}

impl Caller {
    /// Changes the kernel's `sigaction` at `address`, before the call that sets it continues.
    /// Where the vDSO cannot be written, blocking calls too are made again after the handler.
    pub fn make_handler_restart(self, signal: i32, address: u64) -> io::Result<()> {
        let [handler, flags, restorer] = self.read::<[u64; 3]>(address)?;
        if handler <= SIG_IGN as u64 || flags & SA_RESTART as u64 != 0 || FAULTS.contains(&signal) {
            return Ok(());
        }
        let restorer = self.place_restorer().unwrap_or(restorer);
        let action = [handler, flags | SA_RESTART as u64 | SA_RESTORER, restorer];
        self.write(address, bytemuck::bytes_of(&action))
    }

    fn place_restorer(self) -> io::Result<u64> {
        let maps = self.text("maps")?;
        let vdso = maps.lines().rfind(|line| line.ends_with("[vdso]")).and_then(range_of);
        let address = vdso.ok_or(Errno::ENOENT)?.end - RESTORER_BYTES as u64;
        match self.read::<[u8; RESTORER_BYTES]>(address)? {
            there if there == cmde_restorer => {}
            there if there == [0; RESTORER_BYTES] => File::options()
                .write(true)
                .open(self.path("mem"))?
                .write_all_at(&cmde_restorer, address)?,
            _ => return Err(Errno::ENOSPC.into()),
        }
        Ok(address)
    }
}
