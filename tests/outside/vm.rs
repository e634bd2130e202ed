//! A machine with Debian's own kernel. QEMU emulates it, which takes no privilege. It has no network
//! card, and sees this machine's root read-only.

use crate::installed;
use crate::support::{Running, Scratch};

/// Runs a script of Bash, and checks the lines of the console that begin with `result`.
#[track_caller]
pub fn assert_results(scratch: &Scratch, script: &str, wanted: &[&str]) {
    scratch.write("guest", script);
    let vm = |path: &str| installed(&format!("vm/{path}"));
    let machine = "-accel tcg -cpu Nehalem -smp 2 -m 1500 -no-reboot \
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
    let console = Running::start(&mut qemu).end_slowly().output();
    let results = console.lines().filter_map(|line| line.trim().strip_prefix("result "));
    assert_eq!(Vec::from_iter(results), wanted, "{console}");
}
