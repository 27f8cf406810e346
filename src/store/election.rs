//! Leader election, and the write transactions that it fences.
//!
//! In a state folder, the process that holds the folder's lock is the leader. In a shared store, the one row of the
//! table `leader` decides, and expires by the database's clock. A lock in the database would not work: a frozen process
//! keeps its connection, and so would keep the lock.

use std::time::Duration;

use tokio::time::Instant;

use super::{CURRENT_FORMAT, Store, StoreError, database::BEGIN_POSTGRES, statement::Statement, upsert_meta};

/// The format that added the table `leader`.
pub(super) const FIRST_FORMAT_WITH_LEADER: i64 = 4;

/// How long the leader row stays valid after a renewal. A failover takes about this long.
const SHORT_DURATION: Duration = Duration::from_secs(4);

/// Replaces [`SHORT_DURATION`] while a renewal could be late: during slow work, and on a slow database.
const LONG_DURATION: Duration = Duration::from_secs(10);

/// Loading the store takes about this many times the round trips of reading its format, with some to spare.
const FORMAT_READS_PER_LOAD: u32 = 6;

/// An idle leader renews this often within the time for which its row is valid.
const RENEWALS_PER_DURATION: u32 = 8;

/// After a transaction or a round trip that took this long, the database counts as slow for [`SLOW_PERIOD`]. A commit
/// takes up to 30 round trips.
const SLOW_TRANSACTION: Duration = Duration::from_secs(1);
const SLOW_ROUND_TRIP: Duration = Duration::from_millis(100);
const SLOW_PERIOD: Duration = Duration::from_mins(1);

/// A leader stops this long before its row expires, in case its clock runs slow.
const EXPIRY_MARGIN: Duration = Duration::from_millis(500);

/// How long a replica with an older fleet file leaves an expired row to the other replicas.
const BEHIND_DELAY: Duration = Duration::from_secs(2);

/// The size of the test write in [`Store::check_free_space`].
const FREE_SPACE_BYTES: usize = 256 << 10;

/// SQL for the database's clock, in milliseconds since the epoch. It works only on PostgreSQL.
pub(super) const NOW_MILLIS: &str = "(EXTRACT(EPOCH FROM clock_timestamp()) * 1000)::BIGINT";

/// The kind of process that asks to become the leader.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum CandidateKind {
    /// A daemon whose fleet file is current. It also takes over from a leader that is `Behind`.
    Current,
    /// A daemon with an older fleet file. It lets the other candidates go first.
    Behind,
    /// The CLI, which is the leader for one command.
    Cli,
}

/// One update of the leader row's expiry, by this machine's clock.
#[derive(Clone, Copy)]
struct Renewal {
    sent_at: Instant,
    expires_at: Instant,
}

/// This connection's claim on the leader row.
#[derive(Clone, Copy)]
pub(super) struct Leadership {
    /// The fencing token. Each change of leader increments it.
    epoch: i64,
    committed: Renewal,
    /// The renewal of the open transaction, which counts once the transaction commits.
    pending: Renewal,
    /// See [`Store::extend_leadership`].
    is_extended: bool,
    /// [`LONG_DURATION`], and more for a distant database.
    long_duration: Duration,
    slow_until: Instant,
}

impl Leadership {
    /// When a renewal that is sent at `now` should expire.
    fn next_expiry(&self, now: Instant) -> Instant {
        now + if self.is_extended || now < self.slow_until { self.long_duration } else { SHORT_DURATION }
    }
}

impl Store {
    /// Tries once to become the leader, and returns whether this connection may write now.
    ///
    /// A new leader has to migrate and load the store, so it starts as after [`Self::extend_leadership`].
    pub async fn try_acquire_leadership(&mut self, candidate: CandidateKind) -> Result<bool, StoreError> {
        if !self.database.is_shared() {
            return Ok(true);
        }
        let began_at = Instant::now();
        let format_before = self.format().await?;
        let sent_at = Instant::now();
        let is_available = match candidate {
            CandidateKind::Current => format!("expires <= {NOW_MILLIS} OR behind = 1"),
            CandidateKind::Behind => format!("expires + {} <= {NOW_MILLIS}", BEHIND_DELAY.as_millis()),
            CandidateKind::Cli => format!("expires <= {NOW_MILLIS}"),
        };
        let duration = LONG_DURATION.as_millis();
        let behind = u8::from(candidate == CandidateKind::Behind);
        let claim = format!(
            "UPDATE leader SET epoch = epoch + 1, expires = {NOW_MILLIS} + {duration}, behind = {behind}
             WHERE {is_available} RETURNING epoch"
        );
        let Some(epoch) = self.database.fetch_scalar(Statement::new(claim)).await? else { return Ok(false) };
        let renewal = Renewal { sent_at, expires_at: sent_at + LONG_DURATION };
        // The previous leader may have migrated the store since the format was first read.
        let claimed_at = Instant::now();
        let format = format_before.max(self.format().await?);
        // The quicker of the two reads shows the database's distance, because a stall delays only one.
        let read_time = claimed_at.elapsed().min(sent_at - began_at);
        self.leadership = Some(Leadership {
            epoch,
            committed: renewal,
            pending: renewal,
            is_extended: true,
            long_duration: LONG_DURATION + read_time * FORMAT_READS_PER_LOAD,
            slow_until: sent_at,
        });
        self.renew_leadership().await?;
        if format < CURRENT_FORMAT {
            self.migrate().await?;
        }
        Ok(true)
    }

    /// Records that the leader's fleet file is in force, so that no other replica takes over for having a newer file.
    pub async fn mark_leader_current(&mut self) -> Result<(), StoreError> {
        self.write(vec![Statement::new("UPDATE leader SET behind = 0")]).await?;
        Ok(())
    }

    /// The time until which no other replica can become the leader. `None` in a state folder, where there is no limit.
    pub(super) fn leadership_deadline(&self) -> Option<Instant> {
        self.leadership.map(|leadership| leadership.committed.expires_at - EXPIRY_MARGIN)
    }

    pub(super) fn next_renewal_at(&self) -> Option<Instant> {
        let Renewal { sent_at, expires_at } = self.leadership?.committed;
        Some(sent_at + (expires_at - sent_at) / RENEWALS_PER_DURATION)
    }

    /// Every write transaction renews the leader row, so an empty transaction is a renewal.
    pub(super) async fn renew_leadership(&mut self) -> Result<(), StoreError> {
        self.write(Vec::new()).await?;
        Ok(())
    }

    /// Makes the leader row last longer until [`Self::shorten_leadership`], for work that may delay the next renewal.
    pub(super) async fn extend_leadership(&mut self) -> Result<(), StoreError> {
        let Some(leadership) = &mut self.leadership else { return Ok(()) };
        leadership.is_extended = true;
        self.renew_leadership().await
    }

    /// Makes [`Self::leadership_deadline`] earlier. Whoever relies on the deadline has to learn of that before the next
    /// renewal, which shortens the leader row too.
    pub(super) fn shorten_leadership(&mut self) {
        let Some(leadership) = &mut self.leadership else { return };
        leadership.is_extended = false;
        leadership.committed.expires_at = leadership.committed.expires_at.min(leadership.next_expiry(Instant::now()));
    }

    pub(super) async fn resign(&mut self) -> Result<(), StoreError> {
        let Some(Leadership { epoch, .. }) = self.leadership.take() else { return Ok(()) };
        let expire = format!("UPDATE leader SET expires = LEAST(expires, {NOW_MILLIS}) WHERE epoch = $1");
        self.database.execute(Statement::new(expire).bind(epoch)).await?;
        Ok(())
    }

    /// Begins a transaction as the leader. Renewing the leader row also locks it, so the leader cannot change before
    /// the commit.
    pub(super) async fn begin_write(&mut self) -> Result<(), StoreError> {
        if !self.database.is_shared() {
            self.database.begin("BEGIN IMMEDIATE").await?;
            return Ok(());
        }
        let leadership = self.leadership.as_mut().ok_or(StoreError::NotLeader)?;
        let sent_at = Instant::now();
        // The actors rely on the committed expiry until this transaction commits.
        let expires_at = leadership.next_expiry(sent_at).max(leadership.committed.expires_at);
        leadership.pending = Renewal { sent_at, expires_at };
        let epoch = leadership.epoch;
        let duration = (expires_at - sent_at).as_millis();
        let renew = format!(
            "UPDATE leader SET expires = {NOW_MILLIS} + {duration} WHERE epoch = {epoch} AND expires > {NOW_MILLIS}"
        );
        let renewed_rows = self.database.begin(format!("{BEGIN_POSTGRES}; {renew}")).await?;
        if sent_at.elapsed() > SLOW_ROUND_TRIP {
            leadership.slow_until = Instant::now() + SLOW_PERIOD;
        }
        if renewed_rows == 0 {
            self.leadership = None;
            self.database.roll_back().await?;
            return Err(StoreError::NotLeader);
        }
        Ok(())
    }

    pub(super) async fn commit_write(&mut self) -> Result<(), StoreError> {
        self.database.commit().await?;
        if let Some(leadership) = &mut self.leadership {
            leadership.committed = leadership.pending;
            if leadership.pending.sent_at.elapsed() > SLOW_TRANSACTION {
                leadership.slow_until = Instant::now() + SLOW_PERIOD;
            }
        }
        Ok(())
    }

    /// Runs the statements as one transaction of the leader, and returns how many rows they changed.
    pub(super) async fn write(&mut self, statements: Vec<Statement>) -> Result<u64, StoreError> {
        self.begin_write().await?;
        let mut changed = 0;
        for statement in statements {
            changed += self.database.execute(statement).await?;
        }
        self.commit_write().await?;
        Ok(changed)
    }

    /// Writes and deletes a large row. After a failure, a small write could succeed on a disk that is still full.
    pub async fn check_free_space(&mut self) -> Result<(), StoreError> {
        let filler: String = std::iter::repeat_with(fastrand::alphanumeric).take(FREE_SPACE_BYTES).collect();
        self.write(vec![upsert_meta("room", filler)]).await?;
        self.write(vec![Statement::new("DELETE FROM meta WHERE name = 'room'")]).await?;
        Ok(())
    }
}
