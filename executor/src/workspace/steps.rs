//! The steps of a script in a private directory. Each rank of a step begins with a copy of that directory, and what the
//! ranks have changed is put into it before `srun` returns.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use cmde_protocol::staging::File;
use cmde_protocol::step::{Answer, Question, Ticket};
use cmde_staging::{Error, StagingStore};

use super::private_directory;
use crate::process::Notice;
use crate::step_channel::Answers;
use crate::supervisor::Supervisor;

/// A dispatcher that has been started again has forgotten the lease, so an `srun` that still asks has its files sent anew.
const FRESH: Duration = Duration::from_secs(3);

#[derive(Default)]
pub struct Parcels {
    /// The link keeps the files' chunks until the step has taken them up.
    sent: BTreeMap<Ticket, (Vec<File>, StagingStore, Instant)>,
    /// An answer may come twice, and the script may have changed the step's files by then.
    unpacked: BTreeSet<Ticket>,
}

impl Supervisor {
    /// After a failure that may pass, nothing is answered, and `srun` asks again.
    pub fn pack_step(&mut self, mut question: Box<Question>, answers: &Answers) {
        let (ticket, serial) = (question.ticket, question.serial);
        let Some(directory) = private_directory(&self.start) else { return };
        if self.parcels.sent.get(&ticket).is_none_or(|(.., at)| at.elapsed() > FRESH) {
            match self.courier.send_directory(&self.start, &directory, self.confinement.as_ref()) {
                Ok((files, link)) => {
                    _ = self.parcels.sent.insert(ticket, (files, link, Instant::now()))
                }
                Err(Error::StagingStore(_)) => return,
                Err(Error::File { cause, .. }) if cause.kind() == std::io::ErrorKind::NotFound => {
                    return;
                }
                Err(error) => {
                    let outcome =
                        Err(format!("the script's directory cannot be sent to its run: {error}"));
                    return answers.put(&Answer { ticket, serial, outcome, step: None });
                }
            }
        }
        question.more.options.get_or_insert_default().files =
            Some(self.parcels.sent[&ticket].0.clone());
        self.notices.send(Notice::Asked(question));
    }

    /// For a step's last answer. Fails, with the cause, if the script must not go on with these files.
    pub fn unpack_step(&mut self, mut answer: Answer, answers: &Answers) -> Result<(), String> {
        if let Some(((step, _), directory)) = answer.step.zip(private_directory(&self.start))
            && !self.parcels.unpacked.contains(&answer.ticket)
        {
            match self.courier.bring_outputs(step, &directory, self.confinement.as_ref()) {
                Ok(conflicts) => {
                    if let Some(name) = conflicts.first() {
                        return Err(format!(
                            "run {step} has changed {0} in one private directory, and its script or another rank or run in another; the versions are {0} and {0}.{step}*: give each rank and run its own files, or write with MPI-IO",
                            name.display()
                        ));
                    }
                    self.parcels.unpacked.insert(answer.ticket);
                }
                Err(Error::StagingStore(_)) => return Ok(()),
                Err(error) => {
                    answer.outcome =
                        Err(format!("the run's files cannot be brought to its script: {error}"))
                }
            }
        }
        self.parcels.sent.remove(&answer.ticket);
        answers.put(&answer);
        Ok(())
    }
}
