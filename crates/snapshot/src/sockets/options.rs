//! The socket options that an image holds.

use std::os::fd::{AsRawFd, OwnedFd};

use libc::*;
use nix::errno::Errno;
use serde::{Deserialize, Serialize};

use crate::{Context, Error, unsupported};

/// More than any of [`KEPT`] takes.
const VALUE_BYTES: usize = 256;
/// These are newer than the `libc` crate's lists.
const SO_PASSPIDFD: c_int = 76;
const SO_PASSRIGHTS: c_int = 83;
const IP_LOCAL_PORT_RANGE: c_int = 51;

/// In the order in which they are set. `IP_TOS` changes `SO_PRIORITY`, so it comes before that.
#[rustfmt::skip]
const KEPT: [(c_int, &[c_int]); 5] = [
    (IPPROTO_IP, &[
        IP_TOS, IP_TTL, IP_PKTINFO, IP_RECVTOS, IP_RECVTTL, IP_RECVOPTS, IP_RECVERR,
        IP_RECVORIGDSTADDR, IP_MTU_DISCOVER, IP_FREEBIND, IP_TRANSPARENT, IP_MINTTL,
        IP_BIND_ADDRESS_NO_PORT, IP_LOCAL_PORT_RANGE, IP_UNICAST_IF, IP_MULTICAST_IF,
        IP_MULTICAST_TTL, IP_MULTICAST_LOOP, IP_MULTICAST_ALL,
    ]),
    (IPPROTO_IPV6, &[
        IPV6_V6ONLY, IPV6_TCLASS, IPV6_UNICAST_HOPS, IPV6_RECVPKTINFO, IPV6_RECVTCLASS,
        IPV6_RECVHOPLIMIT, IPV6_RECVERR, IPV6_RECVORIGDSTADDR, IPV6_MTU_DISCOVER, IPV6_DONTFRAG,
        IPV6_UNICAST_IF, IPV6_MULTICAST_IF, IPV6_MULTICAST_HOPS, IPV6_MULTICAST_LOOP,
    ]),
    (IPPROTO_TCP, &[
        TCP_NODELAY, TCP_CORK, TCP_MAXSEG, TCP_KEEPIDLE, TCP_KEEPINTVL, TCP_KEEPCNT, TCP_SYNCNT,
        TCP_LINGER2, TCP_DEFER_ACCEPT, TCP_WINDOW_CLAMP, TCP_USER_TIMEOUT, TCP_FASTOPEN,
        TCP_FASTOPEN_CONNECT, TCP_NOTSENT_LOWAT, TCP_CONGESTION, TCP_INQ,
    ]),
    (IPPROTO_UDP, &[UDP_CORK, UDP_SEGMENT, UDP_GRO]),
    (SOL_SOCKET, &[
        SO_SNDBUF, SO_RCVBUF, SO_REUSEADDR, SO_REUSEPORT, SO_KEEPALIVE, SO_BROADCAST, SO_DONTROUTE,
        SO_OOBINLINE, SO_LINGER, SO_PRIORITY, SO_MARK, SO_RCVLOWAT, SO_RCVTIMEO, SO_SNDTIMEO,
        SO_BINDTODEVICE, SO_PASSCRED, SO_PASSSEC, SO_PASSPIDFD, SO_PASSRIGHTS, SO_PEEK_OFF,
        SO_TIMESTAMP, SO_TIMESTAMPNS, SO_TIMESTAMPING, SO_RXQ_OVFL, SO_NO_CHECK, SO_ZEROCOPY,
        SO_BUSY_POLL, SO_MAX_PACING_RATE,
    ]),
];

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SocketOption {
    level: i32,
    name: i32,
    /// As `getsockopt` gives it.
    value: Vec<u8>,
}

pub fn get(socket: &OwnedFd, level: c_int, name: c_int) -> nix::Result<Vec<u8>> {
    let (mut value, mut len) = (vec![0; VALUE_BYTES], VALUE_BYTES as socklen_t);
    // SAFETY: `value` is as long as is said.
    Errno::result(unsafe {
        getsockopt(socket.as_raw_fd(), level, name, value.as_mut_ptr().cast(), &mut len)
    })?;
    value.truncate(len as usize);
    Ok(value)
}

fn set(socket: &OwnedFd, level: c_int, name: c_int, value: &[u8]) -> nix::Result<()> {
    let len = value.len() as socklen_t;
    // SAFETY: `value` is as long as is said.
    let outcome =
        unsafe { setsockopt(socket.as_raw_fd(), level, name, value.as_ptr().cast(), len) };
    Errno::result(outcome).map(drop)
}

/// The 32-bit field at `index` of an option's value.
pub fn field(value: &[u8], index: usize) -> nix::Result<i32> {
    value.as_chunks().0.get(index).copied().map(i32::from_ne_bytes).ok_or(Errno::EINVAL)
}

/// Of the level `SOL_SOCKET`.
pub fn number(socket: &OwnedFd, name: c_int) -> nix::Result<i32> {
    field(&get(socket, SOL_SOCKET, name)?, 0)
}

/// Of the level `SOL_SOCKET`.
pub fn set_number(socket: &OwnedFd, name: c_int, value: i32) -> nix::Result<()> {
    set(socket, SOL_SOCKET, name, &value.to_ne_bytes())
}

/// One of the kernel's counts of the memory that a socket takes, by its `SK_MEMINFO_` constant.
pub fn memory(socket: &OwnedFd, count: c_int) -> nix::Result<i32> {
    field(&get(socket, SOL_SOCKET, SO_MEMINFO)?, count as usize)
}

/// The options in which `socket` differs from `blank`, a new one of its kind. The others are left to
/// the next host, since setting a TCP buffer's size at all stops the kernel from tuning it.
pub fn changed(socket: &OwnedFd, blank: &OwnedFd) -> Vec<SocketOption> {
    let all = KEPT.iter().flat_map(|&(level, names)| names.iter().map(move |&name| (level, name)));
    let differing = all.filter_map(|(level, name)| {
        // An option that cannot be read does not exist for this kind of socket.
        let value = get(socket, level, name).ok()?;
        // Hosts differ in this option's default, and it decides who can connect.
        let is_kept = (level, name) == (IPPROTO_IPV6, IPV6_V6ONLY)
            || get(blank, level, name).as_ref() != Ok(&value);
        is_kept.then_some(SocketOption { level, name, value })
    });
    differing.collect()
}

/// An image may come from anyone, so only the options of [`KEPT`] are set.
pub fn apply(socket: &OwnedFd, options: &[SocketOption]) -> Result<(), Error> {
    options.iter().try_for_each(|&SocketOption { level, name, ref value }| {
        if !KEPT.iter().any(|(known, names)| *known == level && names.contains(&name)) {
            return unsupported(format!(
                "cmde does not know option {name} of socket level {level}"
            ));
        }
        let outcome = match (level, name) {
            // The kernel doubles the size that it is given.
            (SOL_SOCKET, SO_SNDBUF | SO_RCVBUF) => {
                field(value, 0).and_then(|bytes| set_number(socket, name, bytes / 2))
            }
            _ => set(socket, level, name, value),
        };
        outcome.doing(&format!("setting option {name} of socket level {level}"))
    })
}
