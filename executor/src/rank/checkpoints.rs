//! What an image or a cut asks of the whole rank: when it may begin, what is noted at the pause, and
//! when the rank runs on. `images` and `savepoint` have the phases.

use cmde_protocol::SavepointId;
use cmde_protocol::channel::Cut;
use cmde_protocol::clause::Clause;
use cmde_protocol::job::Recovery;
use cmde_protocol::limits::PRESUMED_LIFE_MS;
use cmde_protocol::pmi::Sharers;
use cmde_protocol::savepoint::{Instruction, Progress};

use super::actions::Actions;
use super::member::Member;
use super::savepoint::Savepoint;
use super::{ImageFailure, Pause, ProcessCommand, RankMachine, StoredImage};

impl RankMachine {
    pub fn want_a_fresh_image(&mut self) {
        self.images.want_a_fresh_one();
    }

    pub fn want_image(&mut self) {
        self.images.want(1);
    }

    /// Takes what the schedule of images depends on.
    pub fn set_conditions(&mut self, mean_life_ms: Option<u64>, ranks_to_a_core: u64) {
        let mean_life_ms = mean_life_ms.unwrap_or(PRESUMED_LIFE_MS) / self.group_size();
        self.images.schedule().set_conditions(mean_life_ms, ranks_to_a_core);
    }

    pub(super) fn take_image_if_due(&mut self, now_ms: u64) {
        let is_paused = self.is_cut_off || self.chaos.is_paused();
        if !self.images.is_idle() || self.savepoint.is_some() || is_paused {
            return;
        }
        if self.is_leaving && self.images.is_past_the_last(self.is_member(), now_ms) {
            self.actions.ask(ProcessCommand::Kill);
        } else if self.images.is_due(self.is_leaving, now_ms)
            && (!self.terminal_is_full || self.is_leaving)
            && !self.ask_for_cut(now_ms)
        {
            self.take_image(now_ms);
        }
    }

    fn take_image(&mut self, now_ms: u64) {
        let is_of_a_cut = self.is_member() && self.savepoint.is_some();
        let id = self.images.begin(self.is_leaving, is_of_a_cut, now_ms);
        let savepoint = self.savepoint.as_ref().map(Savepoint::id);
        let then_stop = savepoint.is_some() || self.is_leaving;
        self.is_held |= then_stop;
        self.actions.ask(ProcessCommand::TakeImage { id, savepoint, then_stop });
    }

    /// The rank is stopped, and its outbox and pipes are drained. Says whether the moment will do.
    pub fn handle_pause(&mut self, pause: Pause, now_ms: u64) -> bool {
        // An image that began before a join might have unlogged messages by now.
        let may_count =
            !self.is_member() || self.images.is_of_a_cut() || !Clause::ImageInCut.holds();
        let is_wanted = self.is_running() && self.images.is_pausing() && may_count;
        let determinants = self.determinants.resume_point(self.origin.1);
        let Some(determinants) = determinants.filter(|_| is_wanted) else { return false };
        // A savepoint keeps no determinants, and one in an image could hold every later attempt to a
        // past that the rank has strayed from.
        let is_cutting =
            self.savepoint.as_ref().is_some_and(|cut| cut.is_cutting() && !cut.is_partial);
        if is_cutting && (pause.is_replaying || determinants < self.determinants.end()) {
            return false;
        }
        // A cut reads from the channels what is on its way.
        self.sent.kept.log(|_| true, &mut self.outgoing, &mut self.actions);
        let input = self.input.as_ref().map(|input| input.position(pause.unread_input));
        let cut = Cut {
            consumed: pause.consumed,
            sent: self.sent.ends().collect(),
            parked: self.parked.ranges(),
            determinants,
            input: input.unwrap_or_default(),
            output: self.output.positions(),
            unfinished_lines: self.output.unfinished_lines(),
            carried: pause.carried,
        };
        if let Some(savepoint) = &mut self.savepoint {
            savepoint.handle_cut(&cut, self.start.ranks, now_ms, &mut self.actions);
        }
        self.images.handle_cut(cut, self.outgoing.frontier());
        self.chaos.handle_upload(&mut self.actions);
        self.want_round();
        true
    }

    pub fn follows_a_record(&self) -> bool {
        self.images.follows_a_record()
    }

    pub fn handle_image_stored(&mut self, outcome: Result<StoredImage, ImageFailure>, now_ms: u64) {
        match outcome {
            Ok(stored) => {
                self.images.handle_stored(stored);
                self.record_image_if_stable();
                self.is_member().then(|| self.advance_savepoint(now_ms));
            }
            Err(failure) if self.is_running() => {
                self.images.abandon();
                self.with_savepoint(|savepoint, _| savepoint.handle_image(Err(&failure.cause)));
                self.release_if_free();
                self.images.retry(failure, self.is_leaving, now_ms, &mut self.actions);
            }
            Err(_) => self.images.abandon(),
        }
    }

    pub(super) fn record_image_if_stable(&mut self) {
        if !self.is_running() || self.chaos.holds_the_upload() {
            return;
        }
        let Some(held) = self.images.record_if_stable(&self.outgoing, &mut self.actions) else {
            return;
        };
        if self.savepoint.as_ref().is_some_and(Savepoint::awaits_image) {
            self.with_savepoint(|savepoint, _| savepoint.handle_image(Ok(held)));
        } else {
            self.images.abandon();
            self.release_if_free();
        }
    }

    pub fn sharers(&self) -> Option<Sharers> {
        self.sharers
    }

    pub fn kept_savepoints(&self) -> Option<Vec<SavepointId>> {
        self.kept_savepoints.clone()
    }

    pub fn handle_savepoint(&mut self, id: SavepointId, instruction: Instruction, now_ms: u64) {
        match (instruction, self.savepoint.as_mut().filter(|savepoint| savepoint.id() == id)) {
            (Instruction::Prepare { kept, is_partial, sharers }, _) => {
                self.sharers = sharers;
                self.kept_savepoints = Some([&kept[..], &[id]].concat());
                self.abandon_savepoint();
                self.candidate.forget_vetting();
                self.savepoint = Some(Savepoint::new(
                    id,
                    !self.ignores_divergence(),
                    is_partial,
                    self.is_member(),
                ));
            }
            (_, None) => return,
            (Instruction::Cut, Some(savepoint)) => {
                if savepoint.handle_cut_order() {
                    self.take_image(now_ms);
                }
            }
            (Instruction::Store { arriving, stay }, Some(savepoint)) => {
                if savepoint.handle_store_order(arriving, stay, &mut self.actions) {
                    self.has_passed_a_savepoint |= !savepoint.is_partial;
                    self.release_if_free();
                }
            }
            (Instruction::Commit, Some(savepoint)) => {
                if !savepoint.is_partial {
                    self.member.iter_mut().for_each(Member::note_cut_of_all_ranks);
                }
                self.images.record_held(&mut self.actions);
                self.abandon_savepoint();
            }
            (Instruction::Abandon, Some(_)) => self.abandon_savepoint(),
        }
        self.advance_savepoint(now_ms);
    }

    pub fn handle_unread(&mut self, unread: std::io::Result<Vec<u8>>, now_ms: u64) {
        self.with_savepoint(|savepoint, _| savepoint.handle_unread(unread));
        self.advance_savepoint(now_ms);
    }

    pub fn handle_in_flight_stored(&mut self, id: SavepointId, outcome: Result<(), String>) {
        self.with_savepoint(|savepoint, actions| savepoint.handle_stored(id, outcome, actions));
    }

    pub(super) fn advance_savepoint(&mut self, now_ms: u64) {
        // A member's last image is a part of a cut.
        let is_leaving = self.is_leaving && !self.is_member();
        let (is_running, is_idle) = (self.is_running(), self.images.is_idle());
        // Members keep no image of a cut that fails, so a rank that is known to fail is tried before any is taken.
        let is_preparing = self.savepoint.as_ref().is_some_and(|cut| !cut.awaits_image());
        let may_have_groups = self.start.spec.recovery != Recovery::Rank;
        let doubt =
            self.images.lasting_failure().filter(|_| is_preparing && is_running && may_have_groups);
        let is_fit = if doubt.is_some() { self.vet(now_ms) } else { Some(true) };
        self.with_savepoint(|savepoint, actions| match (is_running, is_leaving, is_fit) {
            (false, ..) => Err("has no process".into()),
            (_, true, _) => Err("is being handed over".into()),
            (.., None) => Ok(()),
            (.., Some(false)) => {
                Err(format!("cannot be checkpointed: {}", doubt.unwrap_or_default()))
            }
            (.., Some(true)) => savepoint.advance(is_idle, now_ms, actions),
        });
    }

    /// Works on the savepoint if there is one, and ends it if it then has failed or is done.
    pub(super) fn with_savepoint(
        &mut self,
        work: impl FnOnce(&mut Savepoint, &mut Actions) -> Result<(), String>,
    ) {
        let Some(savepoint) = &mut self.savepoint else { return };
        if let Err(cause) = work(savepoint, &mut self.actions) {
            let failed = Progress::Failed(format!("rank {} {cause}", self.start.incarnation.rank));
            savepoint.tell(failed, &mut self.actions);
        } else if !savepoint.is_done() {
            return;
        }
        self.abandon_savepoint();
    }

    pub fn abandon_savepoint(&mut self) {
        if self.savepoint.take().is_some() {
            self.actions.ask(ProcessCommand::EndSavepoint);
            self.images.abandon_held();
            self.release_if_free();
        }
    }
}
