//! Runs the real binary in a directory of the test's own.

// Each test program uses its own part of this.
#![allow(dead_code, unused_imports)]

pub mod appender;
mod cluster;
pub mod faults;
pub mod grid;
pub mod metadata;
pub mod namespace;
pub mod ring;
pub mod scenes;

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::io::Write;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

pub use cluster::{Cluster, Job};
use nix::sys::signal::{self, Signal};
use nix::unistd::Pid;
use tempfile::TempDir;

/// Far beyond what anything takes. It only turns a hang into a failure.
const PATIENCE: Duration = Duration::from_secs(180);

pub fn wait_for<T>(what: &str, look: impl FnMut() -> Option<T>) -> T {
    wait_at_most(PATIENCE, what, look)
}

fn wait_at_most<T>(patience: Duration, what: &str, mut look: impl FnMut() -> Option<T>) -> T {
    let began = Instant::now();
    loop {
        if let Some(found) = look() {
            return found;
        }
        assert!(began.elapsed() < patience, "gave up waiting for {what}");
        std::thread::sleep(Duration::from_millis(10));
    }
}

pub fn wait_until(what: &str, mut is_so: impl FnMut() -> bool) {
    wait_for(what, || is_so().then_some(()));
}

pub fn send_signal(pid: u32, signal: Signal) {
    signal::kill(Pid::from_raw(pid as i32), signal).unwrap();
}

pub fn kill(pid: u32) {
    send_signal(pid, Signal::SIGKILL);
}

/// A field of a process's `/proc` status, such as `VmHWM`, in bytes.
pub fn memory(pid: u32, field: &str) -> u64 {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    let line = status.lines().find(|line| line.starts_with(field)).unwrap();
    1024 * line.split_whitespace().nth(1).unwrap().parse::<u64>().unwrap()
}

pub fn source(path: &str) -> String {
    format!("{}/{path}", env!("CARGO_MANIFEST_DIR"))
}

#[derive(Debug)]
pub struct Ended {
    pub status: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Ended {
    /// The standard output of a command that must have succeeded.
    #[track_caller]
    pub fn output(self) -> String {
        assert_eq!(self.status, Some(0), "{self:?}");
        self.stdout
    }

    #[track_caller]
    pub fn assert_failed(&self, status: i32, words: &str) {
        assert!(
            self.status == Some(status) && self.stderr.contains(words),
            "wanted {status} and {words:?}: {self:?}"
        );
    }
}

/// A command whose output goes to files, so that it can be looked at meanwhile.
pub struct Running {
    pub child: Child,
    outputs: [tempfile::NamedTempFile; 2],
}

impl Running {
    pub fn start(command: &mut Command) -> Self {
        let outputs = [(); 2].map(|()| tempfile::NamedTempFile::new().unwrap());
        let child = command
            .stdout(outputs[0].reopen().unwrap())
            .stderr(outputs[1].reopen().unwrap())
            .spawn();
        Self {
            child: child
                .unwrap_or_else(|error| panic!("cannot run {:?}: {error}", command.get_program())),
            outputs,
        }
    }

    pub fn stdout(&self) -> String {
        std::fs::read_to_string(&self.outputs[0]).unwrap()
    }

    pub fn stderr(&self) -> String {
        std::fs::read_to_string(&self.outputs[1]).unwrap()
    }

    pub fn end(self) -> Ended {
        self.end_within(PATIENCE)
    }

    /// For what takes minutes.
    pub fn end_slowly(self) -> Ended {
        self.end_within(5 * PATIENCE)
    }

    pub fn end_within(mut self, patience: Duration) -> Ended {
        let status =
            wait_at_most(patience, "a command to end", || self.child.try_wait().unwrap()).code();
        Ended { status, stdout: self.stdout(), stderr: self.stderr() }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// The directory that commands run in. It is their `TMPDIR` too, which marks their processes.
pub struct Scratch {
    directory: TempDir,
    binary: PathBuf,
    /// Whom its commands run as, if not the tests' own user.
    user: Option<u32>,
    pub variables: Vec<(&'static str, OsString)>,
}

impl Scratch {
    pub fn new() -> Self {
        let variables = vec![("XDG_CACHE_HOME", env!("CARGO_TARGET_TMPDIR").into())];
        Self {
            directory: TempDir::new().unwrap(),
            binary: env!("CARGO_BIN_EXE_cmde").into(),
            user: None,
            variables,
        }
    }

    /// If the tests run as root, its commands from now on do not.
    pub fn for_ordinary_user(mut self) -> Self {
        const NOBODY: u32 = 65534;
        if nix::unistd::geteuid().is_root() {
            // The build may be where only root can go.
            let binary = self.path("cmde");
            std::fs::hard_link(&self.binary, &binary)
                .or_else(|_| std::fs::copy(&self.binary, &binary).map(drop))
                .unwrap();
            std::os::unix::fs::chown(&self.directory, Some(NOBODY), Some(NOBODY)).unwrap();
            self.variables =
                vec![("XDG_CACHE_HOME", self.path("cache").into()), ("HOME", self.path("").into())];
            (self.binary, self.user) = (binary, Some(NOBODY));
        }
        self
    }

    /// Gives a file to the user whom its commands run as.
    pub fn hand_over(&self, name: &str) {
        std::os::unix::fs::chown(self.path(name), self.user, self.user).unwrap();
    }

    /// Whether ranks get namespaces here. Where they do not, the tests of both ways test one.
    pub fn has_namespaces(&self) -> bool {
        let report: serde_json::Value =
            serde_json::from_str(&self.run("doctor --json").output()).unwrap();
        let check = report["checks"]
            .as_array()
            .unwrap()
            .iter()
            .find(|check| check["name"] == "namespaces")
            .unwrap();
        if check["works"] == false {
            // Past the capture of a test's output.
            let _ = writeln!(std::io::stderr(), "NOT TESTED with namespaces: {}", check["detail"]);
        }
        check["works"] == true
    }

    /// Leaves the directory behind, for someone to look at.
    pub fn keep(self) -> PathBuf {
        self.directory.keep()
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    pub fn command(&self, program: impl AsRef<OsStr>, arguments: &[&str]) -> Command {
        let mut command = Command::new(program);
        command.args(arguments).current_dir(self.directory.path()).stdin(Stdio::null());
        command
            .env_remove("CMDE_CLUSTER")
            .env_remove("CMDE_TOKEN")
            .env_remove("SLURM_JOB_ID")
            .env_remove("SLURM_JOB_NODELIST")
            .env_remove("PBS_NODEFILE")
            .env("XDG_CONFIG_HOME", self.path("config"))
            .env("XDG_STATE_HOME", self.path("state"))
            .env("TMPDIR", self.directory.path())
            .env("CMDE_SCRATCH", self.directory.path())
            .envs(self.variables.iter().cloned());
        if let Some(user) = self.user {
            command.uid(user).gid(user);
        }
        command
    }

    /// `words` are split at spaces, and `more` are not.
    pub fn cmde(&self, words: &str, more: &[&str]) -> Command {
        self.command(&self.binary, &[&words.split_whitespace().collect::<Vec<_>>(), more].concat())
    }

    pub fn start(&self, words: &str) -> Running {
        Running::start(&mut self.cmde(words, &[]))
    }

    pub fn run(&self, words: &str) -> Ended {
        self.start(words).end()
    }

    /// Builds a C file of the repository with `cmde cc`, as a program named after it.
    pub fn with_program(path: &str) -> Self {
        let scratch = Self::new();
        let name = Path::new(path).file_stem().unwrap().to_str().unwrap();
        Running::start(
            &mut scratch.cmde("cc -O2 -Wall -Wextra -Werror -o", &[name, &source(path)]),
        )
        .end()
        .output();
        scratch
    }

    /// Builds a C file of the repository without MPI, as the program `name`.
    pub fn compile(&self, path: &str, name: &str, options: &[&str]) {
        let mut command = self.command("cc", &["-O2", "-Wall", "-Wextra", "-Werror", "-o", name]);
        Running::start(command.arg(source(path)).args(options)).end().output();
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        std::fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        std::fs::write(self.path(name), contents).unwrap();
    }

    #[track_caller]
    pub fn read(&self, name: &str) -> String {
        std::fs::read_to_string(self.path(name)).unwrap_or_else(|error| panic!("{name}: {error}"))
    }

    /// Lets a program that waits for this go on.
    pub fn go(&self) {
        std::fs::write(self.path("go"), "").unwrap();
    }

    /// All that is under a directory: each file's bytes, and each link's target.
    pub fn contents(&self, name: &str) -> BTreeMap<PathBuf, Vec<u8>> {
        let (mut contents, mut unread) = (BTreeMap::new(), vec![self.path(name)]);
        while let Some(path) = unread.pop() {
            let bytes = std::fs::read_link(&path)
                .map(|target| target.into_os_string().into_encoded_bytes())
                .or_else(|_| std::fs::read(&path));
            if bytes.is_err() {
                unread.extend(path.read_dir().unwrap().map(|entry| entry.unwrap().path()));
            }
            contents.insert(
                path.strip_prefix(self.path(name)).unwrap().into(),
                bytes.unwrap_or_default(),
            );
        }
        contents
    }

    /// The directories of private clusters.
    pub fn private_clusters(&self) -> Vec<PathBuf> {
        let paths =
            std::fs::read_dir(self.directory.path()).unwrap().map(|entry| entry.unwrap().path());
        paths
            .filter(|path| path.file_name().unwrap().to_string_lossy().starts_with("cmde-run-"))
            .collect()
    }

    /// The living processes that were started from here, however indirectly.
    pub fn processes(&self) -> Vec<u32> {
        let mark = format!("TMPDIR={}\0", self.directory.path().display());
        let pids = std::fs::read_dir("/proc")
            .unwrap()
            .filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
        pids.filter(|pid| {
            std::fs::read(format!("/proc/{pid}/environ"))
                .is_ok_and(|bytes| String::from_utf8_lossy(&bytes).contains(&mark))
        })
        .collect()
    }
}
