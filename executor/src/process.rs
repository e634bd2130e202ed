//! What the [driver](crate::driver) needs of the world. `linux.rs` gives it real processes and
//! links, and the simulator gives it models.

use std::io;

use std::sync::mpsc::Sender;
use std::task::Context;

use bytes::Bytes;
use cmde_mailbox::ExecutorSide;
use cmde_protocol::channel::ImageRecord;
use cmde_protocol::conduct::Signal;
use cmde_protocol::control::Report;
use cmde_protocol::job::Usage;
use cmde_protocol::path::{Call, Contact, Grant};
use cmde_protocol::step::{Answer, Question};
use cmde_protocol::store::ChunkHash;
use cmde_protocol::{ComponentId, Frame, ImageId, Incarnation, SavepointId};
use cmde_snapshot::Exit;

use crate::rank::{ImageFailure, RankMachine, StoredImage};

/// The executor's links, and its means to start processes.
pub trait Platform {
    type Process: Process;

    /// The frame is dropped if the link to that channel memory is down.
    fn send(&mut self, server: ComponentId, frame: Frame);
    fn report(&mut self, report: Report);
    /// The outcome goes to [`crate::driver::Driver::handle_dialled`].
    fn dial(&mut self, call: Call, contact: Contact);
    /// Begins a launch, whose outcome comes as a notice. `None` if earlier ranks have yet to make room.
    fn launch(
        &mut self,
        rank: &RankMachine,
        image: Option<Box<ImageRecord>>,
        replay: &[u8],
    ) -> io::Result<Option<Self::Process>>;
    /// The outcome comes as [`Notice::Chunk`], or as the notice of a failed launch.
    fn fetch_chunk(&mut self, incarnation: Incarnation, hash: ChunkHash);
    /// Ends the incarnation's process and downloads.
    fn forget(&mut self, incarnation: Incarnation, process: Option<Self::Process>);
}

/// A rank's process with its mailbox and pipes, from the start of its launch. Dropping it kills it.
///
/// A `poll_` method that finds nothing has the task woken when that changes.
pub trait Process {
    /// What [`Notice::Launched`] brings, by which the process is watched.
    type Handle;
    /// One end of a direct path. Dropping it closes it.
    type Wire;

    fn mailbox(&mut self) -> &mut impl ExecutorSide;
    fn handle_launched(&mut self, handle: Self::Handle, has_first_library: bool);
    /// If the kill `is_final`, the job is ending, and the rank's output files are delivered.
    fn kill(&mut self, is_final: bool);
    fn stop(&mut self);
    fn resume(&mut self);
    /// Takes all that the rank has ever been sent.
    fn signal(&mut self, signals: &[Signal]);
    /// [`Notice::Paused`] may follow, and [`Notice::ImageStored`] always does.
    fn take_image(&mut self, id: ImageId, occasion: Occasion);
    fn store_in_flight(&mut self, chunk: Option<(ChunkHash, Bytes)>, is_last: bool);
    fn end_savepoint(&mut self);
    /// Lets other ranks use this one's files, once its replay is past its last file call.
    fn catch_up(&mut self, is_past_its_messages: bool);
    /// [`Notice::Vetted`] follows.
    fn vet(&mut self);
    fn hand_over(&mut self, grant: Grant, wire: Self::Wire) -> io::Result<()>;
    fn stage_out(&mut self);
    fn answer(&mut self, answer: Box<Answer>);
    /// Empties the pipes of standard output and standard error.
    fn read_output(&mut self) -> [Vec<u8>; 2];
    fn unread_input(&self) -> usize;
    fn close_input(&mut self);
    /// Whether the process has been launched, and has neither ended nor been killed.
    fn poll_is_alive(&mut self, context: &mut Context<'_>) -> bool;
    fn poll_write_input(&mut self, context: &mut Context<'_>, bytes: &[u8]) -> Option<usize>;
    fn poll_doorbell(&mut self, context: &mut Context<'_>) -> bool;
    fn poll_output(&mut self, context: &mut Context<'_>) -> bool;
    fn poll_questions(&mut self, context: &mut Context<'_>) -> Option<Vec<Question>>;
}

/// The circumstances in which an image is taken.
pub struct Occasion {
    pub savepoint: Option<SavepointId>,
    pub kept_savepoints: Option<Vec<SavepointId>>,
    pub sharers: Option<cmde_protocol::pmi::Sharers>,
    /// Whether the last try has ended in an image, which this one can build on.
    pub follows_an_image: bool,
    /// Whether that image counts too, which a member's does only if its cut has committed.
    pub follows_a_record: bool,
    /// Each failed upload moves the next one on to another checkpoint server.
    pub failed_uploads: usize,
    /// Whether the process stays stopped after the image, until it is resumed.
    pub then_stop: bool,
}

/// What the driver hears about a rank's process, its files and its images.
pub enum Notice<Handle = crate::linux::Handle> {
    Launched {
        pid: u32,
        handle: Handle,
        /// The process has the libmp of release 0.1.0 in it, which reads no queue of today's.
        has_first_library: bool,
    },
    NotStarted(io::Error),
    /// The rank is about to start a program that cmde cannot serve.
    Refused(String),
    /// Why the rank cannot start yet.
    Delayed(String),
    /// As `Delayed`, when this checkpoint server may have the rank's image and does not answer.
    Unreached(ComponentId, String),
    /// The rank's files cannot go back unless all ranks do.
    FileConflict(String),
    /// The rank's files may be wrong, whatever is done.
    FilesUnsure(String),
    /// The rank is about to change a file, for the first time in this incarnation.
    ChangesFiles,
    /// A later incarnation has taken the rank's files over.
    Fenced,
    /// The rank has begun, or ceased, to be blocked on its standard input.
    AwaitsInput(bool),
    /// A question about a step, with the private directory that goes with it.
    Asked(Box<Question>),
    /// A script has done something that a step may act on, or the rank has been given a signal.
    WantsImage,
    /// Whether the process has nothing open that would keep it from being imaged.
    Vetted(bool),
    Warning(String),
    DamagedImage(String),
    /// The image is whole, but does not fit what is on this host now.
    UnusableImage(String),
    KilledAtLaunch,
    /// Every thread is stopped, until the answer says whether to take the image.
    Paused(Sender<bool>),
    ImageStored(Result<StoredImage, ImageFailure>),
    InFlightStored(SavepointId, Result<(), String>),
    Chunk(Bytes),
    Usage(Usage),
    StagedOut(Result<(), String>),
    /// The rank's staged files cannot be moved, or it has overdrawn its executor's budget.
    Failed(String),
    Ended(Exit, Usage),
}
