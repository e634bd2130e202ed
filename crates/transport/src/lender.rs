//! Writing to a Unix socket without a copy: the kernel is lent the pages, and the peer reads from them.

use std::collections::VecDeque;
use std::io::{self, IoSlice};
use std::os::fd::OwnedFd;

use bytes::{Buf, Bytes};
use cmde_protocol::limits::KIB;
use nix::fcntl::{FcntlArg, OFlag, SpliceFFlags, fcntl, splice, vmsplice};
use nix::sys::socket::{getsockopt, sockopt};

use crate::unix::Socket;

/// Pipes count against a quota of the user's, of 64 MiB unless it has been changed.
const PIPE_BYTES: usize = 128 * KIB;

/// If it is dropped before the peer has read all, the last payloads may change. Their checksums, which
/// are never lent, then end a link that had ended anyway.
pub struct Lender {
    pipe: (OwnedFd, OwnedFd),
    /// Kept unchanged while the socket may still hold them.
    lent: VecDeque<Bytes>,
    lent_bytes: usize,
    /// More than the socket and the pipe can hold.
    unread_bytes: usize,
}

impl Lender {
    /// Fails where the kernel, or a sandbox, does not allow it.
    pub fn new(socket: &Socket) -> nix::Result<Self> {
        let pipe = nix::unistd::pipe2(OFlag::O_CLOEXEC | OFlag::O_NONBLOCK)?;
        fcntl(&pipe.0, FcntlArg::F_SETPIPE_SZ(PIPE_BYTES as i32))?;
        vmsplice(&pipe.1, &[IoSlice::new(b"?")], SpliceFFlags::SPLICE_F_NONBLOCK)?;
        nix::unistd::read(&pipe.0, &mut [0])?;
        let unread_bytes = getsockopt(socket, sockopt::SndBuf)? + 2 * PIPE_BYTES;
        Ok(Self { pipe, lent: VecDeque::new(), lent_bytes: 0, unread_bytes })
    }

    pub async fn write(&mut self, socket: &Socket, payload: Bytes) -> io::Result<()> {
        const FLAGS: SpliceFFlags = SpliceFFlags::SPLICE_F_NONBLOCK;
        let mut rest = &payload[..];
        while !rest.is_empty() {
            let mut piped = vmsplice(&self.pipe.1, &[IoSlice::new(rest)], FLAGS)?;
            rest.advance(piped);
            while piped > 0 {
                let pass_on = || Ok(splice(&self.pipe.0, None, socket, None, piped, FLAGS)?);
                piped -= socket.when_there_is_room(pass_on).await?;
            }
        }
        self.lent_bytes += payload.len();
        self.lent.push_back(payload);
        while let Some(oldest) = self.lent.front()
            && self.lent_bytes - oldest.len() >= self.unread_bytes
        {
            self.lent_bytes -= oldest.len();
            self.lent.pop_front();
        }
        Ok(())
    }
}
