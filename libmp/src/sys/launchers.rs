//! Inside a script, a site's own launcher gives way to cmde's, however it was found. Its ranks would be no part of the job.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use cmde_protocol::job::exit_status;
use cmde_protocol::step::{LAUNCHERS, LAUNCHERS_VARIABLE};

/// For when the library is loaded. Returns only in a process that is no other launcher.
pub fn give_way() {
    let Some(directory) = std::env::var_os(LAUNCHERS_VARIABLE) else { return };
    // Debian's and Intel's are called `mpiexec.hydra` and the like.
    let name = std::fs::read_link("/proc/self/exe")
        .ok()
        .and_then(|program| Some(program.file_stem()?.to_owned()));
    let Some(name) = name.filter(|name| LAUNCHERS.iter().any(|known| name == known)) else {
        return;
    };
    let ours = Path::new(&directory).join(name);
    let identity = |path: &Path| path.metadata().map(|file| (file.dev(), file.ino())).ok();
    if identity(&ours) == identity("/proc/self/exe".as_ref()) {
        return;
    }
    let line = std::fs::read("/proc/self/cmdline").unwrap_or_default();
    let words = line.strip_suffix(&[0]).unwrap_or(&line).split(|&byte| byte == 0).skip(1);
    let error = Command::new(&ours).args(words.map(|word| OsString::from_vec(word.into()))).exec();
    eprintln!("cmde: cannot run {}: {error}", ours.display());
    super::system::exit_at_once(exit_status::NOT_EXECUTABLE)
}
