//! A cluster on loopback that machines join with tokens.

use std::process::Command;

use cmde_protocol::access::Listed;
use cmde_protocol::status::ComponentStatus;
use tempfile::TempDir;

use super::{Cluster, Ended, Running, Scratch, wait_for};

pub struct Token {
    pub id: String,
    pub text: String,
}

/// A component or a user, with a home that is outside the test's directory.
pub struct Machine<'a> {
    cluster: &'a Cluster<'a>,
    pub home: TempDir,
}

pub struct Joined<'a> {
    pub process: Running,
    pub status: ComponentStatus,
    pub machine: Machine<'a>,
}

impl<'a> Cluster<'a> {
    /// It has no Unix sockets, on which every caller would count as its founder.
    pub fn open(scratch: &'a Scratch, options: &str) -> Self {
        let links = "--listen 127.0.0.1:0 --transport auto --timeout 5s";
        Self::start(scratch, &format!("{links} {options}"))
    }

    pub fn invite(&self, words: &str) -> Token {
        let ended = self.run(&format!("invite {words}"));
        let id = ended.stderr.split([' ', ';']).find(|word| word.starts_with("token-"));
        Token {
            id: id.unwrap_or_else(|| panic!("{ended:?}")).into(),
            text: ended.output().trim().into(),
        }
    }

    pub fn members(&self) -> Vec<Listed> {
        let text = self.run("members --json").output();
        let mut all: serde_json::Value = serde_json::from_str(&text).unwrap();
        serde_json::from_value(all["members"].take()).unwrap()
    }

    pub fn machine(&'a self) -> Machine<'a> {
        Machine { cluster: self, home: TempDir::new().unwrap() }
    }

    /// `words` begin with the role.
    pub fn join(&'a self, words: &str) -> Joined<'a> {
        let token = self.invite(words.split(' ').next().unwrap());
        self.machine().start(&format!("{words} --join {}", token.text))
    }

    /// `options` are those of its invitation.
    pub fn user(&'a self, options: &str) -> Machine<'a> {
        let machine = self.machine();
        machine.run(&format!("login {}", self.invite(&format!("client {options}")).text)).output();
        machine
    }

    /// Fails at once if the process ends.
    pub fn await_member(&self, process: &mut Running) -> ComponentStatus {
        wait_for("it has joined", || {
            assert!(process.child.try_wait().unwrap().is_none(), "{}", process.stderr());
            self.up().into_iter().find(|one| one.pid == process.child.id())
        })
    }
}

impl<'a> Machine<'a> {
    pub fn command(&self, words: &str) -> Command {
        let mut command = self.cluster.scratch.cmde(words, &[]);
        command
            .env("HOME", self.home.path())
            .env_remove("XDG_STATE_HOME")
            .env_remove("XDG_CONFIG_HOME");
        command
    }

    pub fn run(&self, words: &str) -> Ended {
        Running::start(&mut self.command(words)).end()
    }

    pub fn start(self, words: &str) -> Joined<'a> {
        let command = self.command(words);
        self.start_with(command)
    }

    pub fn start_with(self, mut command: Command) -> Joined<'a> {
        let mut process = Running::start(&mut command);
        Joined { status: self.cluster.await_member(&mut process), process, machine: self }
    }
}
