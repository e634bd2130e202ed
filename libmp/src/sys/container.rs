//! A container's runtime is no part of an image. A restore starts it again as it was started first,
//! so its launcher leaves a note of that.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsRawFd, FromRawFd};
use std::os::unix::ffi::OsStringExt;

use cmde_protocol::codec;
use cmde_protocol::control_page::{CONTAINER_FD, is_container_launcher};
use cmde_protocol::job::Launch;

/// If the note cannot be left, the rank is named as one that cannot be checkpointed.
pub fn note_launch() -> io::Result<()> {
    let program = std::fs::read_link("/proc/self/exe")?;
    if !is_container_launcher(&program) {
        return Ok(());
    }
    let line = std::fs::read("/proc/self/cmdline")?;
    let line = line.strip_suffix(&[0]).unwrap_or(&line);
    let mut words = line.split(|&byte| byte == 0).map(|word| OsString::from_vec(word.into()));
    let launch = Launch {
        program: program.into(),
        name: words.next().unwrap_or_default(),
        arguments: words.collect(),
        environment: std::env::vars_os().collect(),
        directory: std::env::current_dir()?.into(),
    };
    // SAFETY: the name ends in zero, and the descriptor is ours.
    unsafe {
        let mut note = match libc::memfd_create(c"cmde-container".as_ptr(), libc::MFD_CLOEXEC) {
            ..0 => return Err(io::Error::last_os_error()),
            number => File::from_raw_fd(number),
        };
        note.write_all(&codec::encode(&launch))?;
        libc::dup2(note.as_raw_fd(), CONTAINER_FD);
    }
    Ok(())
}
