//! Limits how many tasks run at once, without letting tasks that hang block the others.

use std::{pin::pin, sync::Arc, time::Duration};

use tokio::{
    sync::{Mutex, OwnedSemaphorePermit, Semaphore},
    task::yield_now,
    time::Instant,
};

/// However busy the thread is, each priority starts a task about this often.
const MAX_IDLE_WAIT: Duration = Duration::from_millis(25);

/// Each priority has its own permits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Priority {
    /// A person or an upgrade waits for the task.
    Urgent,
    Normal,
    /// The task failed last time, and may hang. It keeps its permit until it ends.
    FailedBefore,
}

/// Limits how many tasks of each priority run at once.
pub struct ConcurrencyLimiter {
    /// For each priority, the permits and a lock that makes tasks start one at a time.
    priorities: [(Arc<Semaphore>, Arc<Mutex<()>>); 3],
    release_after: Duration,
}

/// The right to run one task.
pub struct Permit {
    permit: Option<OwnedSemaphorePermit>,
    release_after: Duration,
}

impl ConcurrencyLimiter {
    /// A task that takes longer than `release_after` continues, and gives its permit to the next task.
    pub fn new(permits: usize, release_after: Duration) -> Self {
        Self { priorities: std::array::from_fn(|_| (Arc::new(Semaphore::new(permits)), Arc::default())), release_after }
    }

    pub fn acquire(&self, priority: Priority) -> impl Future<Output = Permit> + use<> {
        let (permits, start_lock) = self.priorities[priority as usize].clone();
        let release_after = if priority == Priority::FailedBefore { Duration::MAX } else { self.release_after };
        async move {
            let permit = permits.acquire_owned().await.ok();
            let _starting = start_lock.lock().await;
            wait_until_idle(Duration::from_millis(if priority == Priority::Urgent { 10 } else { 2 })).await;
            Permit { permit, release_after }
        }
    }
}

/// Waits until the other ready tasks on this thread take less than `short` in all, so that running tasks come first.
/// Otherwise a burst of probes would slow each upgrade until its reads were too old to act on, and had to be repeated.
async fn wait_until_idle(short: Duration) {
    let began = Instant::now();
    loop {
        let round = Instant::now();
        yield_now().await;
        if round.elapsed() < short || began.elapsed() > MAX_IDLE_WAIT {
            return;
        }
    }
}

impl Permit {
    pub async fn run<T>(self, work: impl Future<Output = T>) -> T {
        let mut work = pin!(work);
        if let Ok(done) = tokio::time::timeout(self.release_after, &mut work).await {
            return done;
        }
        drop(self.permit);
        work.await
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::sleep;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_task_that_hangs_blocks_others_only_if_all_have_failed_before() {
        let limiter = ConcurrencyLimiter::new(1, Duration::from_secs(2));
        let began = Instant::now();
        let pass = async |priority, seconds| {
            limiter.acquire(priority).await.run(sleep(Duration::from_secs(seconds))).await;
            began.elapsed().as_secs()
        };
        let jobs = [
            (Priority::Normal, 30),
            (Priority::Normal, 1),
            (Priority::FailedBefore, 30),
            (Priority::FailedBefore, 1),
            (Priority::Urgent, 1),
        ];
        assert_eq!(
            futures::future::join_all(jobs.map(|(priority, seconds)| pass(priority, seconds))).await,
            [30, 3, 30, 31, 1]
        );
    }
}
