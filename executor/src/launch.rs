//! The command line and environment that a rank starts with.

use std::ffi::OsString;
use std::path::Path;

use cmde_protocol::control::Start;
use cmde_protocol::job::Program;
use cmde_snapshot::Launch;

/// The hidden command of the `cmde` binary that runs a built-in workload.
pub const BUILTIN_COMMAND: &str = "builtin";

pub fn describe(start: &Start, library_directory: &Path) -> Launch {
    let spec = &start.spec;
    let (program, name, mut arguments) = match &spec.program {
        Program::File { path, name } => (path.clone(), name.clone(), Vec::new()),
        // Still this binary if its file has been replaced.
        Program::Builtin(workload) => {
            ("/proc/self/exe".into(), "cmde".into(), vec![BUILTIN_COMMAND.into(), workload.into()])
        }
    };
    arguments.extend(spec.arguments.iter().cloned());

    let mut environment = spec.environment.clone();
    let mut take = |name: &str| {
        let place = environment.iter().position(|(known, _)| known == name)?;
        Some(environment.remove(place).1).filter(|value| !value.is_empty())
    };
    let joined = |parts: [Option<OsString>; 2]| {
        parts.into_iter().flatten().collect::<Vec<_>>().join(":".as_ref())
    };
    // Both are needed: a program with RPATH ignores the path, and a mere preload has the real
    // library loaded beside ours. The user's preloads go first, so that profilers can wrap MPI.
    let ours = [
        ("LD_LIBRARY_PATH", joined([Some(library_directory.into()), take("LD_LIBRARY_PATH")])),
        (
            "LD_PRELOAD",
            joined([take("LD_PRELOAD"), Some(library_directory.join("libmpi.so.12").into())]),
        ),
        ("CMDE_JOB_ID", start.job.to_string().into()),
        ("CMDE_RANK", start.life.rank.to_string().into()),
    ];
    environment.retain(|(name, _)| ours.iter().all(|(our_name, _)| name != our_name));
    environment.extend(ours.map(|(name, value)| (name.into(), value)));
    Launch { program, name, arguments, environment, directory: spec.directory.clone() }
}
