//! Lets only so much work run at once, without letting work that hangs keep the rest out.

use std::{pin::pin, sync::Arc, time::Duration};

use tokio::{
    sync::{Mutex, OwnedSemaphorePermit, Semaphore},
    task::yield_now,
    time::Instant,
};

/// However busy the thread is, each lane lets one in about this often.
const LONGEST_WAIT: Duration = Duration::from_millis(25);

/// Each has places of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lane {
    /// Something waits for it.
    Urgent,
    Usual,
    /// It failed last time, and may well hang. It keeps its place for as long as it takes.
    Suspect,
}

pub struct Turnstile {
    /// The places, and the door through which they are taken one by one.
    lanes: [(Arc<Semaphore>, Arc<Mutex<()>>); 3],
    patience: Duration,
}

pub struct Ticket {
    place: Option<OwnedSemaphorePermit>,
    patience: Duration,
}

impl Turnstile {
    /// Work that takes longer than `patience` goes on, and gives its place to the next.
    pub fn new(places: usize, patience: Duration) -> Self {
        Self { lanes: std::array::from_fn(|_| (Arc::new(Semaphore::new(places)), Arc::default())), patience }
    }

    pub fn enter(&self, lane: Lane) -> impl Future<Output = Ticket> + use<> {
        let ((places, door), patience) = (self.lanes[lane as usize].clone(), self.patience);
        let patience = if lane == Lane::Suspect { Duration::MAX } else { patience };
        async move {
            let (place, _door) = (places.acquire_owned().await.ok(), door.lock().await);
            lull(Duration::from_millis(if lane == Lane::Urgent { 10 } else { 2 })).await;
            Ticket { place, patience }
        }
    }
}

/// Waits until all else that is ready on this thread takes less than `short`. Work that has begun thus comes first.
/// Otherwise a crowd of looks would slow each upgrade until its reads were too old to act on, and had to be repeated.
async fn lull(short: Duration) {
    let began = Instant::now();
    loop {
        let round = Instant::now();
        yield_now().await;
        if round.elapsed() < short || began.elapsed() > LONGEST_WAIT {
            return;
        }
    }
}

impl Ticket {
    pub async fn carry<T>(self, work: impl Future<Output = T>) -> T {
        let mut work = pin!(work);
        if let Ok(done) = tokio::time::timeout(self.patience, &mut work).await {
            return done;
        }
        drop(self.place);
        work.await
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::sleep;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn work_that_hangs_holds_only_its_own_kind_up_for_long() {
        let (turnstile, began) = (Turnstile::new(1, Duration::from_secs(2)), Instant::now());
        let pass = async |lane, seconds| {
            turnstile.enter(lane).await.carry(sleep(Duration::from_secs(seconds))).await;
            began.elapsed().as_secs()
        };
        let jobs = [(Lane::Usual, 30), (Lane::Usual, 1), (Lane::Suspect, 30), (Lane::Suspect, 1), (Lane::Urgent, 1)];
        assert_eq!(
            futures::future::join_all(jobs.map(|(lane, seconds)| pass(lane, seconds))).await,
            [30, 3, 30, 31, 1]
        );
    }
}
