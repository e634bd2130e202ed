//! Starting a rank inside an Apptainer image.

use std::ffi::{OsStr, OsString};
use std::path::Path;

use cmde_protocol::job::Launch;

/// `library` is the host's directory with libmp.
pub fn enter(inner: Launch, apptainer: &Path, image: &OsStr, library: &Path) -> Launch {
    let Launch { name, arguments, mut environment, directory, .. } = inner;
    let image = Path::new(&directory).join(image);
    // A restore traces the runtime, which a set-uid one does not allow. A mounted file would need a
    // FUSE helper, which no image can hold.
    let mut words = Vec::from(["--silent", "exec", "--userns"].map(OsString::from));
    words.extend((!image.is_dir()).then(|| "--unsquash".into()));
    for path in [library, directory.as_ref()].into_iter().filter(|path| path.exists()) {
        words.extend(["--bind".into(), path.into()]);
    }
    words.extend(["--pwd".into(), directory.clone(), image.into(), name]);
    words.extend(arguments);
    // Apptainer passes on all others. The submitter's own are of no use inside.
    environment.push(("APPTAINERENV_LD_LIBRARY_PATH".into(), library.into()));
    let name = "apptainer".into();
    Launch { program: apptainer.into(), name, arguments: words, environment, directory }
}
