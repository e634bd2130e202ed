//! What a rank exposes, and the commands by which others reach it. Serving one is a logged step, and
//! is done whole before the next, which makes every access atomic.

use std::cell::{Cell, OnceCell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::rc::Rc;

use bytemuck::{Pod, Zeroable};
use cmde_protocol::Rank;
use cmde_protocol::fragment::Purpose;
use rustc_hash::FxHashMap;

use super::lock::Lock;
use crate::engine::{ArrivalId, Pattern, RequestId};
use crate::mpi::communicator::WORLD;
use crate::mpi::datatype::named::NAMED;
use crate::mpi::endpoint::{Destination, Route};
use crate::mpi::file::home;
use crate::mpi::operation::Operator;
use crate::mpi::operation::kernels::Predefined;
use crate::mpi::progress;
use crate::mpi::request::status::Status;
use crate::mpi::{Mpi, Result};
use crate::sys::memory::Address;

/// The context of commands. All windows share it, so that one look finds a command for any.
const COMMANDS: u64 = Purpose::OneSided.context(WORLD);
/// The tag of an answer, in its window's context. An empty answer is a refusal.
pub const ANSWER: i32 = 0;
pub const CONSENT: [u8; 1] = [1];

/// A command is followed by its runs, each an offset and a length, and then by its data.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Command {
    pub window: u64,
    pub verb: u16,
    pub wants_answer: u16,
    /// An [`Operator`], counted from [`FIRST_OPERATOR`].
    pub operation: i32,
    /// One more than the index of the element in [`NAMED`], or zero for a mixture.
    pub element: u64,
    pub runs: u64,
    pub amount: i64,
}

/// Logs hold commands, and a replay must send the same bytes, so this number is fixed.
pub const FIRST_OPERATOR: i32 = 0x5800_0001;

/// Combines the data with the memory, by `operation`. The answer is what was there before.
pub const ACCESS: u16 = 0;
/// The data are what to compare with, and then what to store.
pub const SWAP_IF_EQUAL: u16 = 1;
pub const CONFIRM: u16 = 2;
pub const LOCK_EXCLUSIVE: u16 = 3;
pub const LOCK_SHARED: u16 = 4;

pub const LOCK_WITH_ALL: u16 = 5;
pub const UNLOCK: u16 = 6;
pub const COMPLETE: u16 = 7;
/// Adds `amount` to the counter. The answer is what it was before.
pub const ADVANCE: u16 = 8;
/// For a file that has its home here.
pub const FILE_SIZE: u16 = 9;
pub const FILE_READ: u16 = 10;
pub const FILE_WRITE: u16 = 11;

#[derive(Default)]
pub struct Exposure {
    /// The exposed memory, by the offset at which other ranks reach each region.
    regions: RefCell<BTreeMap<i64, (Address, usize)>>,
    /// A file's shared pointer.
    pub counter: Cell<i64>,
    pub file: OnceCell<PathBuf>,
    lock: RefCell<Lock>,
    /// The ranks that have reached outside the regions, and have not been told.
    refused: RefCell<BTreeSet<Rank>>,
    epoch: RefCell<Option<Epoch>>,
}

/// An exposure epoch, which `MPI_Win_post` begins.
struct Epoch {
    origins_left: usize,
    request: RequestId,
    has_refused: bool,
}

#[derive(Default)]
pub struct Exposures(RefCell<FxHashMap<u64, Rc<Exposure>>>);

/// Must come before any other rank can know of `window`'s existence.
pub fn expose(mpi: Mpi, window: u64, exposure: Option<Rc<Exposure>>) {
    let mut all = mpi.exposures.0.borrow_mut();
    match exposure {
        Some(exposure) => all.insert(window, exposure),
        None => all.remove(&window),
    };
    let served = Pattern { context: COMMANDS, source: None, tag: None };
    mpi.endpoint().engine.serve((!all.is_empty()).then_some(served));
}

pub fn route(destination: Rank) -> Route {
    Route { destination, context: COMMANDS, tag: 0 }
}

pub fn serve(mpi: Mpi, arrival: ArrivalId) {
    let mut endpoint = mpi.endpoint();
    let envelope = endpoint.engine.envelope(arrival);
    endpoint.engine.set_aside(arrival);
    let room = Destination::Own(vec![0; envelope.message_bytes as usize]);
    let request = endpoint.engine.post_probed(arrival, room);
    // Its sender hands over the rest without waiting for anyone.
    let (_, Some(Destination::Own(message))) = endpoint.finish(request) else { return };
    let (origin, command) = (Rank(envelope.source), Command::of(&message));
    // An unlock that wants no answer may come after its window is gone.
    let Some(exposure) = mpi.exposures.0.borrow().get(&command.window).cloned() else { return };
    let context = Purpose::OneSided.context(command.window);

    let mut lock = exposure.lock.borrow_mut();
    match command.verb {
        LOCK_EXCLUSIVE | LOCK_SHARED => lock.ask(origin, command.verb == LOCK_EXCLUSIVE),
        LOCK_WITH_ALL => lock.ask_with_all(origin),
        COMPLETE => {
            if let Some(epoch) = &mut *exposure.epoch.borrow_mut() {
                epoch.has_refused |= exposure.refused.borrow_mut().remove(&origin);
                epoch.origins_left -= 1;
                if epoch.origins_left == 0 {
                    endpoint.engine.complete_own(epoch.request);
                }
            }
        }
        _ => {
            (command.verb == UNLOCK).then(|| lock.release());
            let answer = exposure.carry_out(origin, &message);
            if command.wants_answer != 0 {
                endpoint.send_and_forget(
                    Route { destination: origin, context, tag: ANSWER },
                    &answer[..],
                );
            }
        }
    }
    drop((endpoint, lock));
    admit(mpi, &exposure, context);
    if exposure.lock.borrow_mut().wants_timer() {
        let timer = mpi.endpoint().engine.timer();
        let (task, _) = progress::spawn(
            mpi,
            Box::pin(async move {
                progress::settle(mpi, &[timer]).await;
                mpi.endpoint().engine.release(timer);
                exposure.lock.borrow_mut().handle_timer();
                admit(mpi, &exposure, context);
                Ok(Status::EMPTY)
            }),
        );
        mpi.endpoint().engine.release(task);
    }
}

/// Gives the lock to those who may have it now.
fn admit(mpi: Mpi, exposure: &Exposure, context: u64) {
    while let Some(destination) = exposure.lock.borrow_mut().admit_next() {
        mpi.endpoint().send_and_forget(Route { destination, context, tag: ANSWER }, &CONSENT[..]);
    }
}

impl Command {
    fn of(message: &[u8]) -> Self {
        bytemuck::pod_read_unaligned(&message[..size_of::<Self>()])
    }
}

impl Exposure {
    /// Exposes `bytes` from `base`, at offset 0.
    pub fn of(base: Address, bytes: usize) -> Self {
        let regions = RefCell::new((bytes > 0).then_some((0, (base, bytes))).into_iter().collect());
        Self { regions, ..Self::default() }
    }

    /// Exposes more memory, whose offset is its address.
    pub fn attach(&self, base: Address, bytes: usize) -> Result {
        let mut regions = self.regions.borrow_mut();
        let before = regions.range(..base.value().saturating_add(bytes as i64)).next_back();
        let is_clear = before.is_none_or(|(start, (_, len))| start + *len as i64 <= base.value());
        let is_free = bytes == 0 || (!base.is_near_null() && is_clear);
        ensure!(is_free, RmaAttach, "the memory is null, or overlaps some that is attached");
        regions.entry(base.value()).or_insert((base, 0)).1 += bytes;
        Ok(())
    }

    pub fn detach(&self, base: Address) -> Result {
        let removed = self.regions.borrow_mut().remove(&base.value());
        ensure!(removed.is_some(), Base, "no memory is attached at this address");
        Ok(())
    }

    /// Begins an epoch, whose `request` is complete when so many `origins` have completed theirs.
    pub fn begin_epoch(&self, origins: usize, request: RequestId) {
        self.epoch.replace(Some(Epoch { origins_left: origins, request, has_refused: false }));
    }

    /// The request of the epoch that is open.
    pub fn epoch(&self) -> Option<RequestId> {
        self.epoch.borrow().as_ref().map(|epoch| epoch.request)
    }

    /// Ends the epoch if all its origins have completed. Then tells whether an access was refused.
    pub fn end_epoch(&self) -> Option<bool> {
        let epoch = self.epoch.borrow_mut().take_if(|epoch| epoch.origins_left == 0)?;
        Some(epoch.has_refused)
    }

    /// Adds the memory of a run, which may go on from one region into the next.
    fn locate(&self, [mut offset, len]: [i64; 2], found: &mut Vec<(Address, usize)>) -> Option<()> {
        let (regions, end) = (self.regions.borrow(), offset + len);
        while offset < end {
            let (start, (base, size)) =
                regions.range(..=offset).rfind(|(_, (_, size))| *size > 0)?;
            let part = Some(end.min(start + *size as i64) - offset).filter(|&part| part > 0)?;
            found.push((base.offset(offset - start), part as usize));
            offset += part;
        }
        Some(())
    }

    /// Returns the answer.
    pub fn carry_out(&self, origin: Rank, message: &[u8]) -> Vec<u8> {
        let command = Command::of(message);
        match command.verb {
            ADVANCE => {
                self.counter.replace(self.counter.get() + command.amount).to_ne_bytes().into()
            }
            FILE_SIZE | FILE_READ | FILE_WRITE => home::serve(
                self.file.get().expect("only a file is asked so"),
                &command,
                &message[size_of::<Command>()..],
            ),
            ACCESS | SWAP_IF_EQUAL => {
                self.access(&command, &message[size_of::<Command>()..]).unwrap_or_else(|| {
                    self.refused.borrow_mut().extend((command.wants_answer == 0).then_some(origin));
                    Vec::new()
                })
            }
            _ if command.wants_answer != 0 && self.refused.borrow_mut().remove(&origin) => {
                Vec::new()
            }
            _ => CONSENT.into(),
        }
    }

    /// `None`, with nothing done, if the access reaches outside the regions.
    fn access(&self, command: &Command, rest: &[u8]) -> Option<Vec<u8>> {
        let (runs, data) = rest.split_at(command.runs as usize * size_of::<[i64; 2]>());
        let (wanted, mut runs) = (bytemuck::pod_collect_to_vec(runs), Vec::new());
        wanted.into_iter().try_for_each(|run| self.locate(run, &mut runs))?;
        let element = command.element.checked_sub(1).map(|place| NAMED[place as usize].1);
        let operator = Operator::ALL[(command.operation - FIRST_OPERATOR) as usize];
        let mut before = Vec::new();
        if command.wants_answer != 0 || operator != Operator::Replace {
            runs.iter().for_each(|(start, len)| before.extend_from_slice(start.bytes(*len)));
            element.inspect(|element| element.clear_padding(&mut before, 0));
        }
        let mut combined;
        let mut after = match (command.verb, operator) {
            (SWAP_IF_EQUAL, _) => data.strip_prefix(&before[..]).unwrap_or_default(),
            (_, Operator::Replace | Operator::Keep) => data,
            (_, operation) => {
                combined = data.to_vec();
                Predefined::new(operation, element?)?.combine(&before, &mut combined);
                &combined
            }
        };
        for (start, len) in runs {
            let part;
            (part, after) = after.split_at(len.min(after.len()));
            start.write(part);
        }
        Some(before)
    }
}
