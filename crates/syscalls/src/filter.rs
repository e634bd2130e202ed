//! The table as a seccomp program, and installing it.

use std::collections::BTreeMap;
use std::io::{self, IoSlice};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};

use libc::*;
use nix::errno::Errno;
use nix::sys::socket::{ControlMessage, MsgFlags, sendmsg};
use serde::{Deserialize, Serialize};

use crate::table::{self, Action, Row, Scope, Test};

pub(crate) const AUDIT_ARCH_X86_64: u32 = 0xc000_003e;
const X32_CALLS: u32 = 0x4000_0000;
/// Offsets in `seccomp_data`.
const NUMBER: u32 = 0;
const ARCH: u32 = 4;
const ARGUMENTS: u32 = 16;

/// So few are compared one after another.
const CALLS_IN_A_ROW: usize = 6;

/// The fields of a `sock_filter`.
type Instruction = (u16, u8, u8, u32);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Filter {
    program: Vec<Instruction>,
    /// Whether it is worth `no_new_privs`, under which set-uid programs gain nothing.
    is_needed: bool,
}

fn load(offset: u32) -> Instruction {
    ((BPF_LD | BPF_W | BPF_ABS) as u16, 0, 0, offset)
}

fn jump(test: u32, value: u32, if_so: usize, if_not: usize) -> Instruction {
    let [if_so, if_not] =
        [if_so, if_not].map(|by| u8::try_from(by).expect("the table is too long for a jump"));
    ((BPF_JMP | test | BPF_K) as u16, if_so, if_not, value)
}

fn give(action: u32) -> Instruction {
    ((BPF_RET | BPF_K) as u16, 0, 0, action)
}

/// The first of one call's rows whose tests hold decides.
fn decide(rows: &[&Row]) -> Vec<Instruction> {
    let mut program = Vec::new();
    for row in rows {
        let mut left = 3 * row.tests.len() + 1;
        for test in row.tests {
            left -= 3;
            let (place, mask, comparison) = match *test {
                Test::Is(place, mask, value) => (place, mask, jump(BPF_JEQ, value, 0, left)),
                Test::IsNot(place, mask, value) => (place, mask, jump(BPF_JEQ, value, left, 0)),
            };
            let masking = ((BPF_ALU | BPF_AND | BPF_K) as u16, 0, 0, mask);
            program.extend([load(ARGUMENTS + 8 * place as u32), masking, comparison]);
        }
        program.push(give(match row.action {
            Action::Watch(_) => SECCOMP_RET_USER_NOTIF,
            Action::Refuse(errno) => SECCOMP_RET_ERRNO | errno as u32,
        }));
        if row.tests.is_empty() {
            return program;
        }
    }
    [program, vec![give(SECCOMP_RET_ALLOW)]].concat()
}

/// Finds the loaded number among `calls` by halving, since the kernel tries every number at each installation.
fn search(calls: &[(u32, Vec<&Row>)]) -> Vec<Instruction> {
    if calls.len() > CALLS_IN_A_ROW {
        let (lower, higher) = calls.split_at(calls.len() / 2);
        let lower = search(lower);
        return [vec![jump(BPF_JGE, higher[0].0, lower.len(), 0)], lower, search(higher)].concat();
    }
    let one = |(number, rows): &(u32, Vec<&Row>)| {
        let decision = decide(rows);
        [vec![jump(BPF_JEQ, *number, 0, decision.len())], decision].concat()
    };
    calls.iter().flat_map(one).chain([give(SECCOMP_RET_ALLOW)]).collect()
}

impl Filter {
    /// The kernel remembers which calls pass whatever their arguments, so the program's length costs
    /// those nothing.
    pub fn new(scope: Scope) -> Self {
        let foreign =
            give(if scope >= Scope::Files { SECCOMP_RET_USER_NOTIF } else { SECCOMP_RET_ALLOW });
        let mut program = vec![load(ARCH), jump(BPF_JEQ, AUDIT_ARCH_X86_64, 1, 0), foreign];
        program.extend([load(NUMBER), jump(BPF_JGE, X32_CALLS, 0, 1), foreign]);
        let mut calls = BTreeMap::<_, Vec<_>>::new();
        for row in table::rows().filter(|row| row.scope <= scope) {
            calls.entry(row.number as u32).or_default().push(row);
        }
        program.extend(search(&Vec::from_iter(calls)));
        Self { program, is_needed: scope >= Scope::Devices }
    }

    /// Puts this thread and its descendants under the filter, and sends the listener or the error
    /// over `socket`, for [`crate::Listener::receive`].
    pub fn install(&self, socket: &OwnedFd) -> io::Result<()> {
        let listener = self.listen().or_else(|errno| match errno {
            Errno::EACCES if self.is_needed => {
                nix::sys::prctl::set_no_new_privs().and_then(|()| self.listen())
            }
            errno => Err(errno),
        });
        let errno = listener.as_ref().map_or_else(|&errno| errno as i32, |_| 0).to_ne_bytes();
        let numbers = Vec::from_iter(listener.iter().map(AsRawFd::as_raw_fd));
        let rights = Vec::from_iter(listener.iter().map(|_| ControlMessage::ScmRights(&numbers)));
        let message = [IoSlice::new(&errno)];
        sendmsg::<()>(socket.as_raw_fd(), &message, &rights, MsgFlags::MSG_NOSIGNAL, None)?;
        Ok(())
    }

    fn listen(&self) -> Result<OwnedFd, Errno> {
        let instruction = |&(code, jt, jf, k): &Instruction| sock_filter { code, jt, jf, k };
        let mut instructions = Vec::from_iter(self.program.iter().map(instruction));
        let program =
            sock_fprog { len: instructions.len() as u16, filter: instructions.as_mut_ptr() };
        // Before Linux 5.16, a filter would otherwise turn on costly guards against speculation.
        let flags = SECCOMP_FILTER_FLAG_NEW_LISTENER | SECCOMP_FILTER_FLAG_SPEC_ALLOW;
        // SAFETY: the program is as long as is said, and the result is a new descriptor.
        let install = |flags: c_ulong| unsafe {
            let number = syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, flags, &program);
            Errno::result(number).map(|number| OwnedFd::from_raw_fd(number as RawFd))
        };
        // From Linux 5.19, no signal interrupts a call that the listener has begun to work on.
        install(flags | SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV).or_else(|_| install(flags))
    }
}
