//! Waiting, and the background work that goes on meanwhile.
//!
//! An operation of several rounds is a future that awaits [`settle`] after each. A blocking call
//! [`run`]s it, which makes no determinant. A nonblocking one [`spawn`]s it, and the engine then
//! decides, logs and replays in which call each round is taken.

use std::cell::{Cell, OnceCell, RefCell};
use std::pin::{Pin, pin};
use std::rc::Rc;
use std::task::{Context, Poll, Waker};

use cmde_protocol::determinant::Answer;
use cmde_protocol::pmi::{Call, Reply};
use rustc_hash::FxHashMap;

use crate::engine::{Completion, Question, RequestId, TaskId, Turn};
use crate::mpi::endpoint::{Destination, Endpoint, Interrupted};
use crate::mpi::request::status::Status;
use crate::mpi::{Mpi, Result, one_sided, runtime};

pub type Work<T> = Pin<Box<dyn Future<Output = Result<T>>>>;

/// Set when its task has ended.
pub type Outcome = Rc<OnceCell<Result<Status>>>;

struct Task {
    work: Work<Status>,
    request: RequestId,
    awaited: Vec<RequestId>,
    outcome: Outcome,
}

#[derive(Default)]
pub struct Tasks {
    suspended: RefCell<FxHashMap<TaskId, Task>>,
    /// What the future that has just yielded waits for.
    yielded: Cell<Vec<RequestId>>,
    /// Whether the future that is being polled runs in the background.
    pub(super) is_in_background: Cell<bool>,
}

impl Tasks {
    #[inline]
    pub fn is_in_background(&self) -> bool {
        self.is_in_background.get()
    }
}

/// Awaits the requests. In the background it yields even if all are complete,
/// since whether they are depends on timing.
#[inline]
pub async fn settle(mpi: Mpi, requests: &[RequestId]) {
    if !mpi.tasks.is_in_background.get() {
        return requests.iter().for_each(|&id| _ = wait(mpi, id));
    }
    mpi.tasks.yielded.set(requests.to_vec());
    let mut has_yielded = false;
    std::future::poll_fn(|_| match std::mem::replace(&mut has_yielded, true) {
        true => Poll::Ready(()),
        false => Poll::Pending,
    })
    .await;
}

#[inline]
fn advance<T>(
    mpi: Mpi,
    work: Pin<&mut (impl Future<Output = T> + ?Sized)>,
    is_in_background: bool,
) -> Poll<T> {
    let outer = mpi.tasks.is_in_background.replace(is_in_background);
    let outcome = work.poll(&mut Context::from_waker(Waker::noop()));
    mpi.tasks.is_in_background.set(outer);
    outcome
}

#[inline]
pub fn run<T>(mpi: Mpi, work: impl Future<Output = T>) -> T {
    match advance(mpi, pin!(work), false) {
        Poll::Ready(result) => result,
        Poll::Pending => unreachable!("only `settle` yields, and only in the background"),
    }
}

/// Starts a task, and takes its first step now. The request is complete when the last has been taken.
pub fn spawn(mpi: Mpi, work: Work<Status>) -> (RequestId, Outcome) {
    let (request, outcome) = (mpi.endpoint().engine.own_request(), Outcome::default());
    step(mpi, Task { work, request, awaited: Vec::new(), outcome: outcome.clone() });
    (request, outcome)
}

fn step(mpi: Mpi, mut task: Task) {
    match advance(mpi, task.work.as_mut(), true) {
        Poll::Ready(result) => end(mpi, &task, result),
        Poll::Pending => {
            task.awaited = mpi.tasks.yielded.take();
            let engine = &mut mpi.endpoint().engine;
            let id = engine.task_of(task.request);
            engine.suspend(id, task.awaited.clone());
            mpi.tasks.suspended.borrow_mut().insert(id, task);
        }
    }
}

fn end(mpi: Mpi, task: &Task, result: Result<Status>) {
    task.outcome.get_or_init(|| result);
    mpi.endpoint().engine.complete_own(task.request);
}

/// Runs the rest of a task as a blocking call would, so that its rounds need not be logged.
pub fn finish_task(mpi: Mpi, request: RequestId) {
    let id = mpi.endpoint().engine.task_of(request);
    let Some(mut task) = mpi.tasks.suspended.borrow_mut().remove(&id) else { return };
    mpi.endpoint().engine.withdraw(id);
    task.awaited.iter().for_each(|&id| _ = wait(mpi, id));
    let result = run(mpi, task.work.as_mut());
    end(mpi, &task, result);
}

/// Takes background steps until `awaited` needs no more, or with none, until none is ready.
#[inline(always)]
pub fn serve(mpi: Mpi, awaited: Option<Question<'_>>) {
    if mpi.endpoint().engine.has_background() {
        take_steps(mpi, awaited);
    }
}

fn take_steps(mpi: Mpi, awaited: Option<Question<'_>>) {
    mpi.endpoint().take_in();
    while mpi.endpoint().engine.has_background() {
        let turn = mpi.endpoint().next_turn(awaited);
        match turn {
            Err(Interrupted) => runtime::give_way(mpi),
            Ok(Turn::Serve(message)) => one_sided::serve(mpi, message),
            Ok(Turn::Resume(id)) => {
                let task = mpi.tasks.suspended.borrow_mut().remove(&id);
                step(mpi, task.expect("the engine knows only of suspended tasks"));
            }
            Ok(Turn::Over | Turn::Wait) => return,
        }
    }
}

/// Waits, and lets other threads in meanwhile.
#[inline(always)]
pub fn block<T>(
    mpi: Mpi,
    mut attempt: impl FnMut(&mut Endpoint) -> std::result::Result<T, Interrupted>,
) -> T {
    loop {
        if let Ok(result) = attempt(&mut mpi.endpoint()) {
            return result;
        }
        runtime::give_way(mpi);
    }
}

/// As [`block`], after the background steps. Another thread may add some meanwhile.
#[inline(always)]
pub fn serve_and_block<T>(
    mpi: Mpi,
    awaited: Option<Question<'_>>,
    mut attempt: impl FnMut(&mut Endpoint) -> std::result::Result<T, Interrupted>,
) -> T {
    loop {
        serve(mpi, awaited);
        if let Ok(result) = attempt(&mut mpi.endpoint()) {
            return result;
        }
        runtime::give_way(mpi);
    }
}

#[inline(always)]
pub fn wait(mpi: Mpi, request: RequestId) -> Completion {
    serve_and_block(mpi, Some(Question::All(&[Some(request)])), |endpoint| endpoint.wait(request))
}

/// Waits until the copies that wait for room in queues take no more than so many `bytes`. No request stands for
/// a copy, so the program would not know that its receiver needs another call.
pub fn await_copies_within(mpi: Mpi, bytes: usize) {
    block(mpi, |endpoint| endpoint.await_copies_within(bytes));
}

/// Waits for a request, and releases it.
#[inline(always)]
pub fn finish(mpi: Mpi, request: RequestId) -> (Completion, Option<Destination>) {
    (wait(mpi, request), mpi.endpoint().engine.release(request))
}

/// Answers a test or a wait. `None` only if not `blocking`.
#[inline(always)]
pub fn poll(mpi: Mpi, question: Question<'_>, blocking: bool) -> Option<Answer> {
    serve_and_block(mpi, blocking.then_some(question), |endpoint| endpoint.poll(question, blocking))
}

/// Asks the dispatcher, and waits for its reply.
pub fn ask(mpi: Mpi, call: Call) -> Reply {
    if runtime::is_singleton() {
        return Err(cmde_protocol::pmi::Refusal::IsAScript);
    }
    let mut asking = mpi.endpoint().begin_asking(call);
    block(mpi, |endpoint| endpoint.await_reply(&mut asking))
}
