//! Files on a real NFS 4.2, under Debian's own kernel. QEMU emulates the machine, which takes no
//! privilege. The guest has no network card, and sees this machine's root read-only.

use crate::installed;
use crate::support::namespace::CMDE;
use crate::support::{Running, Scratch, source};

/// The last two give a job's status, then any difference in its files, then how many kills struck.
const RESULTS: [&str; 6] = [
    "mounts: nfs nfs",
    "halves: 10 whole",
    "halves with no journal: 10 whole",
    "unlinked file: ready read back 1",
    "appends to one file: 0 2",
    "files of each rank: 0 2",
];

/// Runs the script `guest` of the directory, and returns what the console showed.
fn boot(scratch: &Scratch) -> String {
    let vm = |path: &str| installed(&format!("vm/{path}"));
    let machine = "-accel tcg -cpu Nehalem,+xsave,+xsaveopt -smp 2 -m 1500 -no-reboot \
        -nic none -display none -vga none -serial stdio \
        -virtfs local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap";
    let options =
        format!("console=ttyS0 quiet panic=-1 script={}", scratch.path("guest").display());
    let libraries = ["root/usr/lib", "root/lib"].map(|path| vm(path) + "/x86_64-linux-gnu");
    let mut qemu = scratch.command(vm("root/usr/bin/qemu-system-x86_64"), &["-append", &options]);
    qemu.args(machine.split_whitespace())
        .args(["-kernel", &vm("kernel"), "-initrd", &vm("initrd")])
        .args(["-L", &vm("root/usr/share/qemu"), "-L", &vm("root/usr/share/seabios")])
        .env("LD_LIBRARY_PATH", libraries.join(":"))
        .env("QEMU_MODULE_DIR", format!("{}/qemu", libraries[0]));
    Running::start(&mut qemu).end_slowly().output()
}

/// One test has all the cases, since they share the machine's start.
#[test]
#[ignore = "tests/outside/run --all runs it"]
fn files_on_nfs_end_as_with_no_fault() {
    let scratch = Scratch::new();
    for name in ["nfs", "patterns", "ledger"] {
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
    scratch.write("guest", guest);
    let console = boot(&scratch);
    let results = console.lines().filter_map(|line| line.trim().strip_prefix("result "));
    assert_eq!(Vec::from_iter(results), RESULTS, "{console}");
}
