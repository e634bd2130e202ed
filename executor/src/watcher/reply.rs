//! Turns the journal's verdict on a call into what its caller gets.

use std::io;
use std::os::unix::ffi::OsStrExt;

use cmde_file_undo::{Listed, Verdict};
use cmde_syscalls::{Call, Caller, Reply};
use nix::libc;
use rustix::fs::SeekFrom;

use super::chance::free_stand_in;

pub fn reply(caller: Caller, call: Call, verdict: Verdict) -> io::Result<Reply> {
    let seek = |descriptor, to| {
        Ok::<_, io::Error>(rustix::fs::seek(caller.borrow(descriptor)?, SeekFrom::Start(to))?)
    };
    Ok(match (verdict, call) {
        (Verdict::Refused(errno), _) => Reply::Fail(errno),
        (Verdict::Ticket(ticket), _) => Reply::Return(ticket as i64),
        (Verdict::Done, _) => Reply::Return(0),
        (Verdict::Instead(file), Call::Open { flags, .. }) => {
            let is_a_device = !file.metadata()?.is_file();
            let number = is_a_device.then(|| free_stand_in(caller)).flatten();
            let closes_on_exec = flags & libc::O_CLOEXEC != 0;
            Reply::Descriptor { file: file.into(), closes_on_exec, number }
        }
        (Verdict::PassedOver { len, end }, Call::Write { descriptor, offset, .. }) => {
            // Where the descriptor cannot be reached, only its position is wrong.
            let _ = offset.is_none().then(|| seek(descriptor, end));
            Reply::Return(len as i64)
        }
        (Verdict::Status { file, len, modified }, Call::Status { into, .. }) => {
            caller.give_status(into, file, len, modified).map(|()| Reply::Return(0))?
        }
        (Verdict::Status { len, .. }, Call::SeekFromEnd { descriptor, offset }) => {
            match len.checked_add_signed(offset) {
                Some(position) => Reply::Return(seek(descriptor, position)? as i64),
                None => Reply::Fail(libc::EINVAL),
            }
        }
        (Verdict::Listing(entries), Call::List { descriptor, into: Some((address, room)) }) => {
            let first = caller.opening(descriptor)?.position as usize;
            let (mut bytes, mut next) = (Vec::new(), first);
            for listed in entries.iter().skip(first) {
                let entry = directory_entry(listed, next + 1);
                if (bytes.len() + entry.len()) as u64 > room {
                    break;
                }
                bytes.extend(entry);
                next += 1;
            }
            if bytes.is_empty() && first < entries.len() {
                return Ok(Reply::Fail(libc::EINVAL));
            }
            caller.write(address, &bytes)?;
            seek(descriptor, next as u64).map(|_| Reply::Return(bytes.len() as i64))?
        }
        _ => Reply::Continue,
    })
}

/// A `linux_dirent64`. The position after it is its place in the listing.
fn directory_entry(Listed { name, inode, kind }: &Listed, next: usize) -> Vec<u8> {
    const HEAD_BYTES: usize = 19;
    let len = (HEAD_BYTES + name.len() + 1).next_multiple_of(8);
    let mut bytes = [
        &inode.to_ne_bytes()[..],
        &next.to_ne_bytes(),
        &(len as u16).to_ne_bytes(),
        &[*kind],
        name.as_bytes(),
    ]
    .concat();
    bytes.resize(len, 0);
    bytes
}
