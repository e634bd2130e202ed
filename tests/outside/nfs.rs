//! Files and a kept run on a real NFS 4.2.

use crate::support::namespace::CMDE;
use crate::support::{Running, Scratch, source};
use crate::{installed, vm};

/// The last two give a job's status, then any difference in its files, then how many kills struck.
const RESULTS: [&str; 7] = [
    "mounts: nfs nfs",
    "halves: 10 whole",
    "halves with no journal: 10 whole",
    "unlinked file: ready read back 1",
    "state: 2 75 137 0 0 1 no log",
    "appends to one file: 0 2",
    "files of each rank: 0 2",
];

/// One test has all the cases, since they share the machine's start.
#[test]
#[ignore = "tests/outside/run --all runs it"]
fn files_on_nfs_end_as_with_no_fault() {
    let scratch = Scratch::new();
    for name in ["nfs", "patterns", "ledger", "scenes"] {
        let file = source(&format!("tests/programs/{name}.c"));
        Running::start(&mut scratch.cmde("cc -O2 -o", &[name, &file])).end().output();
    }
    // A copy, because the binary may be built again while the guest reads it.
    std::fs::copy(CMDE, scratch.path("cmde")).unwrap();
    let guest = format!(
        "programs='{}' unpacked='{}'\n. '{}'\n",
        scratch.path("").display(),
        installed("vm/root"),
        source("tests/outside/inputs/nfs.sh")
    );
    vm::assert_results(&scratch, &guest, &RESULTS);
}
