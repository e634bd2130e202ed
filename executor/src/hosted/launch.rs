//! Making what a rank's process is given, and starting the thread that starts it.

use std::collections::btree_map::Entry;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::OwnedFd;

use cmde_mailbox::{Commons, Mailbox, REPLAY_FD, Settings};
use cmde_protocol::Life;
use cmde_protocol::channel::{Cut, ImageRecord};
use cmde_protocol::job::{Program, Route, exit_status};
use cmde_transport::Alarm;
use nix::errno::Errno;
use rustix::fs::{MemfdFlags, memfd_create};
use tokio::sync::mpsc;
use tokio::task::JoinSet;

use super::{Attached, Hosted, Surroundings};
use crate::brake::Brake;
use crate::desk::Desk;
use crate::image;
use crate::pipes::{self, Pipes};
use crate::rank::RankMachine;
use crate::supervisor::Supervisor;

/// A rank keeps this part of its log's quota in messages that no receive has asked for yet.
const UNEXPECTED_PART_OF_QUOTA: u64 = 16;

impl Hosted {
    pub(super) fn launch(
        &mut self,
        machine: &mut RankMachine,
        image: Option<Box<ImageRecord>>,
        replay: &[u8],
        around: &mut Surroundings,
        now_ms: u64,
    ) {
        match self.try_launch(machine, image, replay, around) {
            Ok(None) => machine.handle_launch_delayed(
                "its forerunner on this executor is still ending".into(),
                now_ms,
            ),
            Ok(process) => self.process = process,
            Err(error) => machine.fail(
                exit_status::GAVE_UP,
                format!(
                    "an executor cannot make room for rank {}: {error}",
                    self.notices.life.rank
                ),
            ),
        }
    }

    fn try_launch(
        &self,
        machine: &RankMachine,
        image: Option<Box<ImageRecord>>,
        replay: &[u8],
        around: &mut Surroundings,
    ) -> io::Result<Option<Attached>> {
        let start = &machine.start;
        let Life { attempt, rank, .. } = start.life;
        let ranks = start.spec.ranks;
        let commons = match around.commons.entry(attempt) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(place) => {
                place.insert(Commons::new(ranks, ranks.min(around.config.slots))?)
            }
        };
        let settings = Settings {
            life: start.life,
            use_lanes: start.spec.route == Route::Auto,
            hard_clocks: start.hard_clocks,
            ignores_divergence: machine.ignores_divergence(),
            unexpected_budget_bytes: start.spec.log_quota_bytes / UNEXPECTED_PART_OF_QUOTA,
        };
        let beginning = Cut::default();
        let Some((mailbox, mut given)) = Mailbox::new(
            commons,
            &settings,
            image.as_ref().map_or(&beginning, |image| &image.cut),
        )?
        else {
            return Ok(None);
        };
        mailbox.halt_after(machine.chaos.watch.message);
        let pipes = Pipes::new(&mut given)?;
        let desk = start.spec.script().map(|_| Desk::new(&mut given)).transpose()?;
        let mut log = File::from(memfd_create("cmde-replay", MemfdFlags::CLOEXEC)?);
        log.write_all(replay)?;
        given.push((REPLAY_FD, log.into()));
        let mut transfer = JoinSet::new();
        let fetched = image.map(|image| {
            let (sink, fetched) = mpsc::channel(image::CHUNKS_IN_FLIGHT);
            transfer.spawn(image::download(around.stores.clone(), rank, image.manifest, sink));
            fetched
        });
        let brake = Brake::default();
        let supervisor = Supervisor {
            start: start.clone(),
            config: around.config.clone(),
            gate: mailbox.gate(),
            brake: brake.clone(),
            notices: self.notices.clone(),
            courier: around.courier.clone(),
            confinement: around.config.confinement_of(start),
            budgets: around.budgets.clone(),
            workspace: None,
            known_files: Default::default(),
        };
        let supervisor = supervisor.spawn(fetched, given)?;
        Ok(Some(Attached {
            mailbox,
            pipes,
            desk,
            supervisor,
            brake,
            pidfd: None,
            ended: Alarm::default(),
            transfer,
            in_flight: None,
        }))
    }

    pub(super) fn handle_launched(
        &mut self,
        machine: &mut RankMachine,
        pid: u32,
        pidfd: OwnedFd,
        now_ms: u64,
    ) {
        let Some(process) = &mut self.process else { return };
        process.mailbox.announce();
        process.pidfd = pipes::watch(pidfd).ok();
        if process.pidfd.is_none() {
            process.kill(false);
        }
        machine.handle_launched(pid, now_ms);
    }

    pub(super) fn handle_not_started(&mut self, machine: &mut RankMachine, error: &io::Error) {
        let spec = &machine.start.spec;
        let program = match &spec.program {
            Program::File { path, .. } => path.display().to_string(),
            Program::Builtin(name) => format!("builtin:{name}"),
            Program::Script(script) => script.interpreter.display().to_string(),
        };
        let directory = std::path::Path::new(&spec.directory);
        let (status, reason) = match error.kind() {
            _ if spec.inputs.is_none() && !directory.is_dir() => (
                exit_status::GAVE_UP,
                format!("an executor cannot see the directory {}: share it, or submit the job with `--files private`", directory.display()),
            ),
            _ if [Errno::EMFILE, Errno::EINVAL].iter().any(|&errno| error.raw_os_error() == Some(errno as i32)) => {
                (exit_status::GAVE_UP, "an executor has too few descriptors: raise its `ulimit -n` to 1024, or 16 for each rank if that is more".into())
            }
            io::ErrorKind::NotFound => (
                exit_status::NO_PROGRAM,
                format!("an executor cannot find {program}, or the interpreter that it names"),
            ),
            _ => (exit_status::NOT_EXECUTABLE, format!("cannot execute {program}: {error}")),
        };
        machine.fail(status, reason);
    }
}
