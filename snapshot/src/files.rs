//! Which files a process has open, and whether they can be opened again.

use std::io::{Read, Seek, SeekFrom};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileTypeExt, MetadataExt};

use nix::unistd::Pid;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::description::{OpenFile, Origin};
use crate::{Context, Error, Process, procfs};

/// Devices with no state to lose.
const PLAIN_DEVICES: [&str; 5] =
    ["/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom"];

pub fn describe(process: &Process) -> Result<Vec<OpenFile>, Error> {
    let pid = process.pid;
    let mut files: Vec<OpenFile> = Vec::new();
    for number in procfs::numbers(pid, "fd")? {
        let metadata = std::fs::metadata(format!("/proc/{pid}/fd/{number}"))
            .doing("examining an open file")?;
        let info = procfs::text(pid, &format!("fdinfo/{number}"))?;
        let flags = procfs::field(&info, "flags", 8)? as i32;
        let path = procfs::link(pid, &format!("fd/{number}"))?;
        let kind = metadata.file_type();
        let reopenable = ((kind.is_file() || kind.is_dir())
            && metadata.nlink() > 0
            && path.as_bytes().starts_with(b"/"))
            || (kind.is_char_device() && PLAIN_DEVICES.iter().any(|device| path == *device));
        let original = files.iter().find(|other| {
            matches!(&other.origin, Origin::Path { path: known, .. } if *known == path)
                && share_an_offset(pid, other.number, number)
        });
        let origin = if let Some(&given) = process.given.get(&(metadata.dev(), metadata.ino())) {
            Origin::Given(given)
        } else if path.as_bytes().starts_with(format!("/proc/{pid}/").as_bytes()) {
            return Err(Error::NotNow("it is reading about itself in /proc"));
        } else if !reopenable {
            return Err(Error::Unsupported(format!(
                "it has {} open as descriptor {number}",
                path.display()
            )));
        } else if let Some(original) = original {
            Origin::DuplicateOf(original.number)
        } else {
            let offset = procfs::field(&info, "pos", 10)?;
            let is_written = kind.is_file() && flags & libc::O_ACCMODE != libc::O_RDONLY;
            let fingerprint = is_written.then(|| fingerprint(pid, number, offset)).transpose()?;
            Origin::Path { path, flags, offset, fingerprint }
        };
        files.push(OpenFile { number, close_on_exec: flags & libc::O_CLOEXEC != 0, origin });
    }
    Ok(files)
}

/// Tells a file from one that has since been given its name, or that has been written afresh: by
/// its inode, and by what stands at its start and just before `offset`.
pub fn fingerprint(pid: Pid, number: i32, offset: u64) -> Result<u64, Error> {
    const SAMPLE_BYTES: u64 = 64 * 1024;
    let sample = || -> std::io::Result<u64> {
        let mut file = std::fs::File::open(format!("/proc/{pid}/fd/{number}"))?;
        let (len, mut bytes) = (offset.min(SAMPLE_BYTES), Vec::new());
        for start in [0, offset - len] {
            file.seek(SeekFrom::Start(start))?;
            (&file).take(len).read_to_end(&mut bytes)?;
        }
        Ok(xxh3_64_with_seed(&bytes, file.metadata()?.ino()))
    };
    sample().doing("reading a file that it writes")
}

fn share_an_offset(pid: Pid, first: i32, second: i32) -> bool {
    const KCMP_FILE: i32 = 0;
    // SAFETY: the call takes no pointers.
    match unsafe {
        libc::syscall(
            libc::SYS_kcmp,
            pid.as_raw(),
            pid.as_raw(),
            KCMP_FILE,
            first as libc::c_long,
            second as libc::c_long,
        )
    } {
        // Where the call is forbidden, the same path, offset and flags are the best sign there is.
        -1 => {
            let info = |number| procfs::bytes(pid, &format!("fdinfo/{number}")).ok();
            info(first) == info(second)
        }
        order => order == 0,
    }
}
