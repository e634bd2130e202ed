//! Starting a rank inside an Apptainer image.

use std::ffi::{OsStr, OsString};
use std::path::Path;

use cmde_protocol::job::Launch;

/// `bound` are the host's directories that the rank needs, beside its own.
pub fn enter(inner: Launch, apptainer: &Path, image: &OsStr, bound: &[&Path]) -> Launch {
    let Launch { name, arguments, mut environment, directory, .. } = inner;
    let image = Path::new(&directory).join(image);
    // A restore traces the runtime, which a set-uid one does not allow. A mounted file would need a
    // FUSE helper, which no image can hold.
    let mut words = Vec::from(["--silent", "exec", "--userns"].map(OsString::from));
    words.extend((!image.is_dir()).then(|| "--unsquash".into()));
    for path in bound.iter().copied().chain([directory.as_ref()]).filter(|path| path.exists()) {
        words.extend(["--bind".into(), path.into()]);
    }
    words.extend(
        ["--pwd".into(), directory.clone(), image.into(), name].into_iter().chain(arguments),
    );
    // Apptainer passes on all others. The submitter's own are of no use inside.
    let library = bound.first().map(|path| ("APPTAINERENV_LD_LIBRARY_PATH".into(), path.into()));
    environment.extend(library);
    Launch {
        program: apptainer.into(),
        name: "apptainer".into(),
        arguments: words,
        environment,
        directory,
    }
}
