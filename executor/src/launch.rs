//! The command line and environment that a rank starts with.

use std::ffi::OsString;
use std::path::Path;

use cmde_protocol::control::Start;
use cmde_protocol::cpu::Features;
use cmde_protocol::job::{Launch, Program};
use cmde_rollback::Place;

use crate::processor;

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
    let joined_by = |mark: &str, parts: &[Option<OsString>]| {
        parts.iter().flatten().cloned().collect::<Vec<_>>().join(mark.as_ref())
    };
    let joined = |parts: [Option<OsString>; 2]| joined_by(":", &parts);
    // Both are needed: a program with RPATH ignores the path, and a mere preload has the real
    // library loaded beside ours. The user's preloads go first, so that profilers can wrap MPI.
    let mut ours = vec![
        ("LD_LIBRARY_PATH", joined([Some(library_directory.into()), take("LD_LIBRARY_PATH")])),
        (
            "LD_PRELOAD",
            joined([take("LD_PRELOAD"), Some(library_directory.join("libmpi.so.12").into())]),
        ),
        ("CMDE_JOB_ID", start.job.to_string().into()),
        ("CMDE_RANK", start.life.rank.to_string().into()),
    ];
    let journal = spec.journal.as_deref().map(Path::new);
    ours.extend(journal.map(|journal| {
        (cmde_rollback::VARIABLE, Place::new(journal, start.life.rank.0).directory().into())
    }));
    // Apptainer fails on a path that is missing, or that has one of its separators.
    let can_bind = |path: &&Path| {
        path.is_dir()
            && !path.as_os_str().as_encoded_bytes().iter().any(|byte| b",:".contains(byte))
    };
    let [library, journals] = [Some(library_directory), journal.and_then(Path::parent)]
        .map(|path| path.filter(can_bind).map(OsString::from));
    ours.push(("APPTAINER_BIND", joined_by(",", &[take("APPTAINER_BIND"), library, journals])));
    for (name, mask) in processor::masks(Features::of_this_host(), start.cpu) {
        // What the user has chosen stands.
        ours.push((
            name,
            if name == "GLIBC_TUNABLES" {
                joined([Some(mask.into()), take(name)])
            } else {
                take(name).unwrap_or(mask.into())
            },
        ));
    }
    environment.retain(|(name, _)| {
        name != cmde_rollback::VARIABLE && ours.iter().all(|(our_name, _)| name != our_name)
    });
    environment.extend(ours.into_iter().map(|(name, value)| (name.into(), value)));
    Launch { program, name, arguments, environment, directory: spec.directory.clone() }
}

/// The rank's process id in its namespace. Programs name files and seed generators by it, so it is
/// the same in each life, and another for each rank.
pub fn process_id(start: &Start) -> i32 {
    // Linux gives no id below 300 twice, and many hosts none above 32767.
    const IDS: std::ops::Range<u64> = 300..32_300;
    const ROOM_FOR_THREADS: u64 = 31;
    let job = blake3::hash(format!("{} {:?}", start.job, start.spec.journal).as_bytes());
    let offset = u64::from(u16::from_le_bytes([job.as_bytes()[0], job.as_bytes()[1]]));
    (IDS.start + (offset + ROOM_FOR_THREADS * u64::from(start.life.rank.0)) % (IDS.end - IDS.start))
        as i32
}
