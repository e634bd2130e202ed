//! Faults as a user gives them: in options, or in a scenario file with one on each line.

use std::path::{Path, PathBuf};

use anyhow::Result;
use clap::Args;
use cmde_client::outcome::{Failure, usage};
use cmde_client::text;
use cmde_protocol::chaos::Fault;
use cmde_protocol::limits::{FAULTS, MIB};

/// For `--help`. The parser is in `cmde_protocol::chaos`, since faults are sent and stored as text.
pub const GRAMMAR: &str = "A fault is KIND:TARGET[+TARGET...][@TIME|@message=N][/OPTION=VALUE...]
  Kinds:    kill, pause, drain, partition, delay, loss, damage, full-disk
  Targets:  rank=N, an id such as ex-2, dispatcher, host=NAME; or one that is drawn:
            rank, executor, channel-memory, checkpoint-server, host
  Options:  /every=T, /mtbf=T, /times=N, /during=upload|replay|filling, /of=RANK;
            /for=T, /way=in|out, a delay's /by=T, and a loss's /share=5%
  As in:    kill:rank=1@2s  partition:executor/mtbf=1m/for=8s  kill:rank/during=replay";
const VERSION: &str = "1";
const SCENARIO_BYTES: usize = 4 * MIB;

#[derive(Args)]
pub struct ScenarioOption {
    /// A file of faults, one on each line, as a report that is named *.scenario has them
    #[arg(long, value_name = "FILE")]
    scenario: Option<PathBuf>,
}

impl ScenarioOption {
    pub fn is_given(&self) -> bool {
        self.scenario.is_some()
    }

    pub fn with(&self, others: &[Fault]) -> Result<Vec<Fault>> {
        let own = self.scenario.as_deref().map(read).transpose()?.unwrap_or_default();
        Ok(own.into_iter().map(|(_, fault)| fault).chain(others.iter().cloned()).collect())
    }

    /// Adds the line to a refusal of one of the file's faults.
    pub fn locate(&self, error: anyhow::Error) -> anyhow::Error {
        let refused = error.downcast_ref::<Failure>().and_then(|failure| failure.fault.as_deref());
        let Some((path, refused)) = self.scenario.as_ref().zip(refused) else { return error };
        match read(path).into_iter().flatten().find(|(_, fault)| fault == refused) {
            Some((line, _)) => text::mistake(path, line, error.to_string()),
            None => error,
        }
    }
}

fn read(path: &Path) -> Result<Vec<(usize, Fault)>> {
    let (whole, mut faults) = (text::read(path, SCENARIO_BYTES)?, Vec::new());
    if whole.trim().is_empty() {
        let cause = "the file is empty: put a fault on each line, such as kill:rank=1@2s";
        return Err(text::mistake(path, 1, cause));
    }
    for (line, words) in (1..).zip(whole.lines()) {
        let words = words.split('#').next().unwrap_or_default();
        match words.split_once('=').map(|(key, value)| (key.trim(), value.trim())) {
            Some(("version", VERSION)) => continue,
            Some(("version", other)) => {
                let cause = format!("this cmde reads version {VERSION}, not {other}: upgrade it");
                return Err(text::mistake(path, line, cause));
            }
            _ => {}
        }
        for spec in words.split(',').map(str::trim).filter(|spec| !spec.is_empty()) {
            let mistake =
                |cause| text::mistake(path, line, format!("`{spec:.80}` is not a fault: {cause}"));
            faults.push((line, spec.parse().map_err(mistake)?));
        }
        if faults.len() > FAULTS {
            return Err(usage(format!(
                "{} has over the limit of {FAULTS} faults: use /every or /mtbf",
                path.display()
            )));
        }
    }
    Ok(faults)
}

pub fn scenario<'a>(faults: impl Iterator<Item = &'a Fault>) -> String {
    faults.fold(format!("version = {VERSION}\n"), |text, fault| text + &format!("{fault}\n"))
}
