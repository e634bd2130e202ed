//! A stop ends a blocked write to a pipe or a stream socket, a receive with `MSG_WAITALL`, or a long
//! read of zeros or random bytes, with what has been done so far. A program with no signal handlers
//! has no reason to expect that, and would lose the rest.

use std::os::unix::fs::{FileTypeExt, MetadataExt};

use cmde_protocol::control_page::RANDOM_FD;
use libc::user_regs_struct;
use rustix::net::SocketType;
use rustix::net::sockopt::socket_type;

use crate::description::PAGE_BYTES;
use crate::freeze::Frozen;
use crate::tracee::{SYSCALL_INSTRUCTION, Tracee};
use crate::{Error, procfs};

/// Where a process gets [`SEQUEL`], clear of the control page.
const SEQUEL_ADDRESS: u64 = 0x2002_8000_0000;
/// Makes a call, adds what had been done to its result, and returns as the first call would have.
#[rustfmt::skip]
const SEQUEL: [u8; 19] = [
    0x0f, 0x05,             // syscall
    0x48, 0x85, 0xc0,       // test rax, rax
    0x79, 0x02, 0x31, 0xc0, // jns 1f; xor eax, eax
    0x59, 0x48, 0x01, 0xc8, // 1: pop rcx; add rax, rcx
    0x5e, 0x5a, 0x59, 0x5c, // pop rsi; pop rdx; pop rcx; pop rsp
    0xff, 0xe1,             // jmp rcx
];
const RED_ZONE_BYTES: u64 = 128;

/// The call that does the rest of one that was cut short.
#[derive(Clone, Copy)]
enum Rest {
    Writev,
    /// `sendmsg` or `recvmsg`, with its flags.
    Message(i64, i32),
}

/// For a call on a stream socket that was to wait until it had moved all its bytes.
fn rest_on_a_socket(tracee: Tracee, registers: &user_regs_struct) -> Option<Rest> {
    let (call, flags) = match registers.orig_rax as i64 {
        libc::SYS_write | libc::SYS_writev => (libc::SYS_sendmsg, 0),
        libc::SYS_sendto => (libc::SYS_sendmsg, registers.r10 as i32),
        libc::SYS_sendmsg => (libc::SYS_sendmsg, registers.rdx as i32),
        libc::SYS_recvfrom => (libc::SYS_recvmsg, registers.r10 as i32),
        // With room for ancillary data it may be short anyway, and the rest would lose such data.
        libc::SYS_recvmsg if tracee.read::<[u64; 5]>(registers.rsi).ok()?[4] == 0 => {
            (libc::SYS_recvmsg, registers.rdx as i32)
        }
        _ => return None,
    };
    if flags & (libc::MSG_DONTWAIT | libc::MSG_PEEK) != 0 {
        None
    } else if call == libc::SYS_sendmsg {
        // A send that has moved some bytes raises no SIGPIPE.
        Some(Rest::Message(call, flags & !libc::MSG_FASTOPEN | libc::MSG_NOSIGNAL))
    } else {
        (flags & libc::MSG_WAITALL != 0).then_some(Rest::Message(call, flags))
    }
}

/// The address and length of each buffer that a call has not got through.
fn buffers_left(tracee: Tracee, registers: &user_regs_struct) -> Result<Vec<[u64; 2]>, Error> {
    let vector = |address: u64, count| -> Result<Vec<[u64; 2]>, Error> {
        (0..count).map(|part| tracee.read(address + 16 * part)).collect()
    };
    let mut buffers = match registers.orig_rax as i64 {
        libc::SYS_writev => vector(registers.rsi, registers.rdx)?,
        libc::SYS_sendmsg | libc::SYS_recvmsg => {
            let [_, _, address, count] = tracee.read::<[u64; 4]>(registers.rsi)?;
            vector(address, count)?
        }
        _ => vec![[registers.rsi, registers.rdx]],
    };
    let mut skipped = registers.rax;
    buffers.retain_mut(|[address, len]| {
        let moved = skipped.min(*len);
        (*address, *len, skipped) = (*address + moved, *len - moved, skipped - moved);
        *len > 0
    });
    Ok(buffers)
}

impl Frozen<'_> {
    pub fn finish_writes(&mut self) -> Result<(), Error> {
        for index in 0..self.threads.len() {
            let tid = self.threads[index].tid;
            let registers = Tracee::bare(tid).registers()?;
            let (call, file, done) = (registers.orig_rax as i64, registers.rdi, registers.rax);
            if done as i64 <= 0 {
                continue;
            } else if matches!(call, libc::SYS_read | libc::SYS_getrandom) {
                self.finish_read(index, registers)?;
            }
            // It has just come through a `syscall` instruction.
            let gadget = registers.rip.wrapping_sub(SYSCALL_INSTRUCTION.len() as u64);
            let tracee = Tracee { tid, gadget };
            let Some(on_a_socket) = rest_on_a_socket(tracee, &registers) else { continue };
            let Ok(metadata) = std::fs::metadata(format!("/proc/{tid}/fd/{file}")) else {
                continue;
            };
            let flags = procfs::field(&procfs::text(tid, &format!("fdinfo/{file}"))?, "flags", 8)?;
            let is_given = self.tree.given.contains_key(&(metadata.dev(), metadata.ino()));
            let is_stream = || {
                let socket = crate::sockets::borrow(self.threads[index].process, file as i32);
                socket.is_ok_and(|socket| socket_type(socket) == Ok(SocketType::STREAM))
            };
            let rest = match metadata.file_type() {
                _ if flags as i32 & libc::O_NONBLOCK != 0 => continue,
                kind if kind.is_fifo() => Rest::Writev,
                kind if kind.is_socket() && !is_given && is_stream() => on_a_socket,
                _ => continue,
            };
            match buffers_left(tracee, &registers)? {
                buffers if buffers.is_empty() => {}
                buffers if is_given => self.write_now(index, tracee, file, buffers)?,
                buffers => self.finish_later(index, tracee, rest, &buffers)?,
            }
        }
        Ok(())
    }

    fn finish_read(&mut self, index: usize, registers: user_regs_struct) -> Result<(), Error> {
        /// `/dev/zero`, `/dev/urandom` and their like have this major number.
        const MEMORY_DEVICES: u32 = 1;
        /// Linux does no more in one call.
        const MOST_BYTES: u64 = 0x7fff_f000;
        let user_regs_struct { orig_rax: call, rdi, rsi, rdx, rip, rax: done, .. } = registers;
        let tracee =
            Tracee { tid: self.threads[index].tid, gadget: rip - SYSCALL_INSTRUCTION.len() as u64 };
        let is_read = call == libc::SYS_read as u64;
        let len = MOST_BYTES.min(if is_read { rdx } else { rsi });
        let is_endless = || {
            let file = std::fs::metadata(format!("/proc/{}/fd/{rdi}", tracee.tid));
            file.is_ok_and(|file| {
                (file.file_type().is_char_device() && libc::major(file.rdev()) == MEMORY_DEVICES)
                    || self.tree.given.get(&(file.dev(), file.ino())) == Some(&RANDOM_FD)
            })
        };
        if done >= len || (is_read && !is_endless()) {
            return Ok(());
        }
        let (saved, _) = self.threads[index].take_over()?;
        while saved.rax < len {
            let (done, left) = (saved.rax, len - saved.rax);
            let arguments = if is_read { [rdi, rsi + done, left] } else { [rdi + done, left, rdx] };
            let outcome = tracee.call(self.tree, "finishing a read", call as i64, &arguments);
            let Ok(more @ 1..) = outcome else { break };
            saved.rax += more;
        }
        Ok(())
    }

    /// The starter goes on reading its pipes meanwhile.
    fn write_now(
        &mut self,
        index: usize,
        tracee: Tracee,
        file: u64,
        rest: Vec<[u64; 2]>,
    ) -> Result<(), Error> {
        let (saved, _) = self.threads[index].take_over()?;
        for [mut address, mut len] in rest {
            while len > 0 {
                let arguments = [file, address, len];
                let done =
                    tracee.call(self.tree, "finishing a write", libc::SYS_write, &arguments)?;
                (address, len, saved.rax) = (address + done, len - done, saved.rax + done);
            }
        }
        Ok(())
    }

    /// The other end is stopped too, so the thread is sent to do the rest when it runs again.
    fn finish_later(
        &mut self,
        index: usize,
        tracee: Tracee,
        rest: Rest,
        buffers: &[[u64; 2]],
    ) -> Result<(), Error> {
        const ACTION: &str = "finishing a write";
        let (saved, _) = self.threads[index].take_over()?;
        if tracee.read::<[u8; SEQUEL.len()]>(SEQUEL_ADDRESS).ok() != Some(SEQUEL) {
            let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED_NOREPLACE;
            let page =
                [SEQUEL_ADDRESS, PAGE_BYTES, libc::PROT_WRITE as u64, flags as u64, u64::MAX];
            tracee.call(self.tree, ACTION, libc::SYS_mmap, &page)?;
            tracee.write(SEQUEL_ADDRESS, &SEQUEL)?;
            let executable = (libc::PROT_READ | libc::PROT_EXEC) as u64;
            let arguments = [SEQUEL_ADDRESS, PAGE_BYTES, executable];
            tracee.call(self.tree, ACTION, libc::SYS_mprotect, &arguments)?;
        }
        // What the sequel pops. One that is cut short in its turn keeps its way back.
        let mut frame = [0, saved.rsi, saved.rdx, saved.rip, saved.rsp];
        if tracee.gadget == SEQUEL_ADDRESS {
            frame = tracee.read(saved.rsp)?;
        }
        frame[0] += saved.rax;
        // Above the frame lie a `msghdr` and the buffers that it names.
        const HEADER_BYTES: u64 = size_of::<libc::msghdr>() as u64;
        let vector = frame[4] - RED_ZONE_BYTES - size_of_val(buffers) as u64;
        let (header, count) = (vector - HEADER_BYTES, buffers.len() as u64);
        let top = header - size_of_val(&frame) as u64;
        let words = [&frame[..], &[0, 0, vector, count, 0, 0, 0], buffers.as_flattened()].concat();
        tracee.write(top, bytemuck::cast_slice(&words))?;
        (saved.rip, saved.rsp, saved.orig_rax) = (SEQUEL_ADDRESS, top, u64::MAX);
        (saved.rax, saved.rsi, saved.rdx) = match rest {
            Rest::Writev => (libc::SYS_writev as u64, vector, count),
            Rest::Message(call, flags) => (call as u64, header, flags as u64),
        };
        Ok(())
    }
}
