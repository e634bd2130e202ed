//! A stop ends a blocked write to a pipe with whatever has been written so far. A program with no
//! signal handlers has no reason to expect that, and would lose the rest.

use std::os::unix::fs::{FileTypeExt, MetadataExt};

use crate::freeze::Frozen;
use crate::tracee::{SYSCALL_INSTRUCTION, Tracee};
use crate::{Error, procfs};

impl Frozen<'_> {
    /// Has each such thread write the rest. The pipe's reader must go on reading meanwhile.
    pub(crate) fn finish_writes(&mut self) -> Result<(), Error> {
        for index in 0..self.threads.len() {
            let tid = self.threads[index].tid;
            let registers = Tracee { tid, gadget: 0 }.registers()?;
            let (call, file, mut done) = (registers.orig_rax as i64, registers.rdi, registers.rax);
            if !matches!(call, libc::SYS_write | libc::SYS_writev)
                || done as i64 <= 0
                || !self.is_blocking_pipe(file)?
            {
                continue;
            }
            // It has just come through a `syscall` instruction.
            let tracee = Tracee { tid, gadget: registers.rip - SYSCALL_INSTRUCTION.len() as u64 };
            let parts: Vec<[u64; 2]> = match call {
                libc::SYS_write => vec![[registers.rsi, registers.rdx]],
                _ => (0..registers.rdx)
                    .map(|part| tracee.read(registers.rsi + 16 * part))
                    .collect::<Result<_, _>>()?,
            };
            let (saved, _) = self.threads[index].take_over()?;
            let mut start = 0;
            for [address, len] in parts {
                while done < start + len {
                    let rest = [file, address + (done - start), start + len - done];
                    done +=
                        tracee.call(self.process, "finishing a write", libc::SYS_write, &rest)?;
                    saved.rax = done;
                }
                start += len;
            }
        }
        Ok(())
    }

    fn is_blocking_pipe(&self, file: u64) -> Result<bool, Error> {
        let pid = self.process.pid;
        let Ok(metadata) = std::fs::metadata(format!("/proc/{pid}/fd/{file}")) else {
            return Ok(false);
        };
        let flags = procfs::field(&procfs::text(pid, &format!("fdinfo/{file}"))?, "flags", 8)?;
        let is_given = self.process.given.contains_key(&(metadata.dev(), metadata.ino()));
        Ok(is_given && metadata.file_type().is_fifo() && flags as i32 & libc::O_NONBLOCK == 0)
    }
}
