//! What a launcher says of its ranks beyond the options of `cmde run`: their nodes, streams and environment.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::fs::File;

use anyhow::Result;
use cmde_client::outcome::{failure, usage};
use cmde_protocol::conduct::{Conduct, Readers};
use cmde_protocol::job::JobSpec;
use cmde_protocol::template::output_name;
use cmde_protocol::{JobId, Rank};

use super::layout::{Held, Layout};
use crate::job::{JobOptions, setting};

#[derive(Clone, Default)]
pub struct Tasking {
    pub(crate) conduct: Conduct,
    pub(super) layout: Layout,
    /// Lists as for `--export`.
    pub(crate) exports: Vec<String>,
    /// Patterns for the three streams. A file that all ranks have in common is opened by the launcher.
    pub(super) files: [Option<OsString>; 3],
    /// More ranks than the script has cores for may run.
    pub(super) oversubscribes: bool,
    pub(crate) is_a_step: bool,
    /// The caller's `OMP_NUM_THREADS` goes before the ranks' cores.
    pub(crate) keeps_own_threads: bool,
}

impl JobOptions {
    /// What is not given is then as the script has it.
    pub fn make_a_step(&mut self) -> Result<()> {
        self.tasking.is_a_step = true;
        if self.ranks.is_none() && crate::job::several::split(&self.command).len() == 1 {
            self.ranks =
                self.tasking.layout.ranks(Held::around().as_ref(), self.resources.cpus_per_task)?;
        }
        Ok(())
    }
}

fn name(pattern: &OsString, spec: &JobSpec, rank: u32) -> Result<OsString> {
    let id = std::env::var("SLURM_JOB_ID").ok().and_then(|id| id.parse::<JobId>().ok());
    output_name(pattern, id.map_or(JobId::new(1), JobId::as_task), spec, Some(Rank(rank))).map_err(|letter| {
        usage(format!("%{letter} in {} stands for nothing: use %t, %j, %s or %x, or %% for a percent sign", pattern.display()))
    })
}

/// Whether the pattern gives each rank a file of its own, and not all the same.
fn is_for_each_rank(pattern: &OsString, spec: &JobSpec) -> Result<bool> {
    let ranks = spec.ranks.max(2);
    match (0..ranks).map(|rank| name(pattern, spec, rank)).collect::<Result<BTreeSet<_>>>()?.len() {
        1 => Ok(false),
        names if names == ranks as usize => Ok(true),
        _ => Err(usage(format!(
            "some ranks would share the file {}, and some not: put %t in its name",
            pattern.display()
        ))),
    }
}

impl Tasking {
    pub(crate) fn apply(&self, spec: &mut JobSpec, options: &JobOptions) -> Result<()> {
        setting::export(&self.exports, &mut spec.environment, &options.set_env);
        spec.conduct =
            Conduct { inheritance: Some(setting::inheritance()), ..self.conduct.clone() };
        spec.conduct.overlaps &= self.is_a_step;
        if !self.is_a_step {
            self.layout.tell_of_other_hosts();
        } else if let Some(held) =
            Held::around().filter(|_| (1..=cmde_protocol::limits::RANKS).contains(&spec.ranks))
        {
            let nodes = self.layout.place(spec.ranks, &held)?;
            let used = BTreeSet::from_iter(&nodes).len() as u32;
            spec.resources.devices = options.resources.devices(used, spec.ranks.div_ceil(used));
            spec.conduct.overlaps |=
                self.oversubscribes && spec.ranks * spec.resources.cores_per_rank > held.cores();
            spec.conduct.nodes = nodes;
        }
        for (stream, pattern) in self.files.iter().enumerate() {
            let Some(pattern) =
                pattern.as_ref().filter(|_| spec.ranks <= cmde_protocol::limits::RANKS)
            else {
                continue;
            };
            if !is_for_each_rank(pattern, spec)? {
                continue;
            } else if stream > 0 && !self.conduct.labels[stream - 1].is_empty() {
                return Err(usage(format!(
                    "the lines in a rank's own file {} cannot be labelled: drop the labels",
                    pattern.display()
                )));
            }
            match stream == 2 && self.files[1] == self.files[2] {
                true => spec.conduct.merges_errors = true,
                false => spec.conduct.streams[stream] = Some(pattern.clone()),
            }
        }
        if spec.conduct.streams[0].is_some() {
            spec.conduct.readers = Readers::None;
        }
        Ok(())
    }

    fn common_name(&self, stream: usize, spec: &JobSpec) -> Result<Option<OsString>> {
        let Some(pattern) = &self.files[stream] else { return Ok(None) };
        (!is_for_each_rank(pattern, spec)?).then(|| name(pattern, spec, 0)).transpose()
    }

    /// Makes the file that all ranks read this process's standard input.
    pub fn open_input(&self, spec: &JobSpec) -> Result<()> {
        let Some(name) = self.common_name(0, spec)? else { return Ok(()) };
        let file = File::open(&name)
            .map_err(|error| failure(1, format!("cannot read {}: {error}", name.display())))?;
        Ok(nix::unistd::dup2_stdin(file)?)
    }

    /// The files that all ranks have in place of standard output and error.
    pub fn open_outputs(&self, spec: &JobSpec) -> Result<[Option<File>; 2]> {
        let open = |name: &OsString| {
            let file = File::options()
                .write(true)
                .create(true)
                .append(self.conduct.appends)
                .truncate(!self.conduct.appends)
                .open(name);
            file.map_err(|error| {
                failure(1, format!("cannot write {}: {error}; check the path", name.display()))
            })
        };
        let names = [self.common_name(1, spec)?, self.common_name(2, spec)?];
        let output = names[0].as_ref().map(open).transpose()?;
        let error = match names[0] == names[1] {
            true => output.as_ref().map(File::try_clone).transpose()?,
            false => names[1].as_ref().map(open).transpose()?,
        };
        Ok([output, error])
    }

    /// For a run that is no step, which prints to this process's own streams.
    pub fn redirect(&self, spec: &JobSpec) -> Result<()> {
        self.open_input(spec)?;
        let [output, error] = self.open_outputs(spec)?;
        output.map(nix::unistd::dup2_stdout).transpose()?;
        error.map(nix::unistd::dup2_stderr).transpose()?;
        Ok(())
    }
}
