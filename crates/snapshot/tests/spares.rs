//! A reaper that holds one program after another passes nothing of one on to the next.

use std::io::{self, Read};

use cmde_protocol::job::{Launch, Usage};
use cmde_snapshot::{Exit, ProcessTree, Setting, SpareReaper};
use rustix::event::{PollFd, PollFlags, poll};

struct Turn {
    reaper: i32,
    exit: Exit,
    output: String,
    usage: Usage,
}

fn run(spare: &mut Option<SpareReaper>, has_namespaces: bool, code: &str) -> Turn {
    let launch = Launch {
        program: "/bin/sh".into(),
        name: "sh".into(),
        arguments: vec!["-c".into(), code.into()],
        environment: vec![("PATH".into(), "/usr/bin:/bin".into())],
        directory: "/".into(),
    };
    let (mut printed, prints) = io::pipe().unwrap();
    let (given, setting) =
        (vec![(1, prints.into())], Setting { has_namespaces, ..Setting::default() });
    let mut tree = ProcessTree::spawn_in_turn(spare.take(), launch, &given, setting, 700).unwrap();
    drop(given);
    poll(&mut [PollFd::new(&tree.pidfd().unwrap(), PollFlags::IN)], None).unwrap();
    let (exit, mut output);
    ((exit, *spare), output) = (tree.end_and_spare(), String::new());
    // This ends only if neither the reaper nor anything that was left running has the pipe.
    printed.read_to_string(&mut output).unwrap();
    Turn { reaper: tree.reaper_id(), exit, output, usage: tree.usage() }
}

#[test]
fn each_program_has_its_own_descriptors_status_id_and_usage() {
    for has_namespaces in [false, Setting::try_namespaces().is_ok()] {
        let (spare, large) = (&mut None, "dd if=/dev/zero of=/dev/null bs=64M count=1 status=none");
        let first =
            run(spare, has_namespaces, &format!("setsid sleep 1000 & {large}; echo $$; exit 3"));
        let second = run(spare, has_namespaces, "echo $$");
        assert_eq!((first.exit, second.exit), (Exit::Code(3), Exit::Code(0)));
        assert_eq!(first.reaper, second.reaper);
        assert_eq!(first.output == "700\n" && second.output == "700\n", has_namespaces);
        assert!(first.usage.peak_bytes > 64 << 20 && second.usage.peak_bytes < 32 << 20);
    }
}

#[test]
fn a_reaper_that_was_killed_is_replaced_and_so_is_one_whose_mounts_have_changed() {
    let (spare, has_namespaces) = (&mut None, Setting::try_namespaces().is_ok());
    let first = run(spare, has_namespaces, "true");
    let reaper = rustix::process::Pid::from_raw(first.reaper).unwrap();
    let pidfd = rustix::process::pidfd_open(reaper, rustix::process::PidfdFlags::empty()).unwrap();
    rustix::process::pidfd_send_signal(&pidfd, rustix::process::Signal::KILL).unwrap();
    poll(&mut [PollFd::new(&pidfd, PollFlags::IN)], None).unwrap();
    assert_eq!(run(spare, has_namespaces, "echo again").output, "again\n");

    // Only root can mount there.
    let mounts = if has_namespaces { "mount -t tmpfs none /mnt 2>&-" } else { "false" };
    let has_mounted = run(spare, has_namespaces, mounts).exit == Exit::Code(0);
    assert_eq!(spare.is_none(), has_mounted);
}
