//! A job that goes on under another kernel, and on a processor without XSAVE.

use nix::sys::signal::Signal;

use crate::support::namespace::CMDE;
use crate::support::ring::{SCENES, await_more_steps};
use crate::support::{Scratch, send_signal};
use crate::vm;

const COMMAND: &str = "run --state kept --cpu-level x86-64-v2 --scratch /tmp -n 2 ./scenes ring";

#[test]
#[ignore = "tests/outside/run --all runs it"]
fn a_job_that_was_saved_here_goes_on_under_debians_kernel_without_xsave() {
    let scratch = Scratch::with_program(SCENES);
    std::fs::copy(CMDE, scratch.path("cmde")).unwrap();
    let run = scratch.start(COMMAND);
    await_more_steps(&scratch, 0);
    send_signal(run.child.id(), Signal::SIGTERM);
    run.end().assert_failed(75, "the job is saved");
    let here = scratch.path("").display().to_string();
    let own = nix::sys::utsname::uname().unwrap().release().to_string_lossy().into_owned();
    // The guest's second call restores images that the guest itself has taken.
    let guest = format!(
        r#"export PATH=/usr/bin:/bin:/usr/sbin:/sbin HOME=/run/home
        cp -a '{here}' /run/copy; mount -t tmpfs none /tmp; mkdir -p '{here}' $HOME; mount --bind /run/copy '{here}'; cd '{here}'
        steps() {{ stat -c %s __pycache__/steps-0; }}
        printf '\nresult another kernel: %s\n' $([ "$(uname -r)" != '{own}' ] && echo yes)
        echo "result xsave: $(grep -c xsave /proc/cpuinfo)"
        before=$(steps); ./cmde {COMMAND} > /dev/null &
        while kill -0 $! && (($(steps) < before + 20)); do sleep 0.2; done
        kill $!; wait $!; echo "result paused: $?"
        touch go; ./cmde {COMMAND} > out; echo "result ended: $?"
        seq -f 'step %g' 0 $(($(steps) - 1)) | cmp - out; echo "result each step once: $?"
        echo "result starts: $(stat -c %s __pycache__/starts-0)""#
    );
    let wanted = [
        "another kernel: yes",
        "xsave: 0",
        "paused: 75",
        "ended: 0",
        "each step once: 0",
        "starts: 1",
    ];
    vm::assert_results(&scratch, &guest, &wanted);
}
