//! The congestion control of a TCP connection, chosen by its round trip.

use std::time::Duration;

use nix::libc::{self, IPPROTO_TCP, TCP_INFO, tcp_info};
use nix::sys::socket::getsockopt;
use nix::sys::socket::sockopt::GetStruct;
use socket2::{Domain, SockRef, Socket, Type};
use tokio::net::TcpStream;

/// A peer that answers within this is on the same network.
const NEARBY: Duration = Duration::from_millis(5);

#[derive(Clone, Copy)]
struct Information;

nix::getsockopt_impl!(Information, IPPROTO_TCP, TCP_INFO, tcp_info, GetStruct<tcp_info>);

/// Whether this host lets the user choose BBR.
pub fn has_bbr() -> bool {
    Socket::new(Domain::IPV4, Type::STREAM, None)
        .and_then(|socket| socket.set_tcp_congestion(b"bbr"))
        .is_ok()
}

/// Far away, BBR keeps its rate through stray losses, where the others give most of theirs up. Nearby, the
/// timers by which it paces a burst cost more than the bytes. The host may allow neither choice.
pub fn suit_distance(stream: &TcpStream) {
    let (socket, Ok(information)) = (SockRef::from(stream), getsockopt(stream, Information)) else {
        return;
    };
    if Duration::from_micros(information.tcpi_rtt.into()) > NEARBY {
        let _ = socket.set_tcp_congestion(b"bbr");
    } else if socket.tcp_congestion().is_ok_and(|name| name.starts_with(b"bbr")) {
        let _ = socket.set_tcp_congestion(b"cubic").or_else(|_| socket.set_tcp_congestion(b"reno"));
    }
}
