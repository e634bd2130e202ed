//! The ways to get the binary. Each is a whole release build.

use std::process::Command;

use crate::support::{Running, Scratch, source};
use crate::{PI, built_with_mpich};

/// In the checkout, and with the builder's own variables.
fn build(script: &str, scratch: &Scratch) -> String {
    let mut command = Command::new("sh");
    command.args(["-ec", script]).arg(scratch.path("")).current_dir(source(""));
    Running::start(&mut command).end_slowly().output()
}

#[test]
#[ignore = "it needs `tests/outside/run --all`"]
fn the_archive_and_an_install_from_git_work_outside_the_checkout() {
    let scratch = built_with_mpich("examples/pi.c");
    // The archive's binary is that of `cargo install --path .`
    build(r#"tar -xzf "$(deploy/archive)" -C "$0" --strip-components=1"#, &scratch);
    build(
        r#"cargo install --locked --git "file://$PWD" cmde --root "$0" --target-dir target"#,
        &scratch,
    );
    for binary in ["./cmde", "bin/cmde"] {
        let run = |words: &[&str]| {
            Running::start(
                scratch
                    .command(scratch.path(binary), words)
                    .env("XDG_CACHE_HOME", scratch.path("cache")),
            )
            .end()
        };
        run(&["demo"]).output();
        assert!(run(&["run", "-n", "3", "./program"]).output().ends_with(PI));
    }
    assert!(
        scratch.path("man/cmde-run.1").exists() && scratch.path("completions/cmde.zsh").exists()
    );
}

#[test]
#[ignore = "it needs `tests/outside/run --all`"]
fn the_packages_build_from_what_is_in_them() {
    let listed = build(
        // Cargo would take what it has unpacked for an earlier run in the same directory.
        r#"cargo package --workspace --locked --allow-dirty --target-dir "$0" && ls "$0/package""#,
        &Scratch::new(),
    );
    assert!(listed.contains(&format!("cmde-{}.crate", env!("CARGO_PKG_VERSION"))), "{listed}");
}
