//! One task waits for many things, of which few are ready at a time. An alarm tells which.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, Wake, Waker};

/// Polls something only if it has been woken since it was last pending.
#[derive(Default)]
pub struct Alarm(Option<(Arc<Bell>, Waker)>);

struct Bell {
    has_rung: AtomicBool,
    task: Waker,
}

impl Wake for Bell {
    fn wake(self: Arc<Self>) {
        self.has_rung.store(true, Ordering::Release);
        self.task.wake_by_ref();
    }
}

impl Alarm {
    /// `poll` must wait for the same things each time.
    pub fn poll<T>(
        &mut self,
        context: &mut Context<'_>,
        poll: impl FnOnce(&mut Context<'_>) -> Poll<T>,
    ) -> Poll<T> {
        self.0.take_if(|(bell, _)| !bell.task.will_wake(context.waker()));
        let (bell, waker) = self.0.get_or_insert_with(|| {
            let bell = Arc::new(Bell { has_rung: true.into(), task: context.waker().clone() });
            (bell.clone(), bell.into())
        });
        if !bell.has_rung.load(Ordering::Relaxed) || !bell.has_rung.swap(false, Ordering::Acquire) {
            return Poll::Pending;
        }
        let outcome = poll(&mut Context::from_waker(waker));
        if outcome.is_ready() {
            bell.has_rung.store(true, Ordering::Relaxed);
        }
        outcome
    }
}

/// For a future that shares its task with others, and should be polled only for its own sake.
pub async fn seldom<T>(future: impl Future<Output = T>) -> T {
    let (mut future, mut alarm) = (pin!(future), Alarm::default());
    std::future::poll_fn(|context| alarm.poll(context, |context| future.as_mut().poll(context)))
        .await
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_polls_after_a_wake_or_a_result_or_for_another_task() {
        let task = || Arc::new(Bell { has_rung: false.into(), task: Waker::noop().clone() });
        let (mut alarm, [first, second]) = (Alarm::default(), [task(), task()]);
        let wakers = [first.clone(), second].map(Waker::from);
        let mut poll = |task: usize, outcome| {
            let mut given = None;
            let _ = alarm.poll(&mut Context::from_waker(&wakers[task]), |context| {
                given = Some(context.waker().clone());
                outcome
            });
            given
        };
        let waker = poll(0, Poll::Pending).unwrap();
        assert!(poll(0, Poll::Pending).is_none());
        waker.wake();
        assert!(first.has_rung.load(Ordering::Relaxed));
        assert!(poll(0, Poll::Ready(())).is_some());
        assert!(poll(0, Poll::Pending).is_some());
        assert!(poll(0, Poll::Pending).is_none());
        assert!(poll(1, Poll::Pending).is_some());
    }
}
