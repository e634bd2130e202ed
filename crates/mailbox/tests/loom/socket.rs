//! A courier whose sleeper has no timeout, and paths that bring nothing.

use std::io;
use std::os::fd::OwnedFd;
use std::time::Duration;

use cmde_protocol::path::Grant;
use loom::sync::{Condvar, Mutex};

loom::lazy_static! {
    /// Whether it holds a wake-up. Only one rank sleeps in any model.
    pub static ref COURIER: (Mutex<bool>, Condvar) = Default::default();
}

pub trait Wire {}

pub struct Socket;

impl Wire for Socket {}

pub fn courier() -> io::Result<(OwnedFd, OwnedFd)> {
    io::pipe().map(|(ours, theirs)| (ours.into(), theirs.into()))
}

pub fn wake(_: &OwnedFd) {
    *COURIER.0.lock().unwrap() = true;
    COURIER.1.notify_all();
}

pub fn sleep(_: impl Iterator<Item = (Socket, bool)>, _: Duration) -> bool {
    let mut has_mail = COURIER.0.lock().unwrap();
    while !std::mem::take(&mut *has_mail) {
        has_mail = COURIER.1.wait(has_mail).unwrap();
    }
    true
}

pub fn hand_over(_: &OwnedFd, _: &Grant, _: &OwnedFd) -> io::Result<()> {
    unreachable!("no model hands a path over")
}

pub fn take_over() -> Option<(Grant, Option<Socket>)> {
    None
}
