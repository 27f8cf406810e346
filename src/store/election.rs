//! Who may write. For a folder, its lock decides. For a shared store, one row does, which expires on the database's clock.
//!
//! A lock in the database would not do: a frozen process keeps its connection, and so would keep the lock.

use std::time::Duration;

use tokio::time::Instant;

use super::{
    FORMAT, Store, StoreError,
    sql::{BEGIN_SHARED, Sql},
};

/// The format that brought the row.
pub(super) const SINCE_FORMAT: i64 = 4;

const TERM: Duration = Duration::from_secs(10);
const RENEW_EVERY: Duration = Duration::from_secs(2);

/// A leader stops this long before its row expires, in case its clock runs slow.
const MARGIN: Duration = Duration::from_secs(1);

/// In milliseconds. Only a shared store is asked.
pub(super) const NOW: &str = "(EXTRACT(EPOCH FROM clock_timestamp()) * 1000)::BIGINT";

/// Who asks for the lead.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum CandidateKind {
    /// A daemon. It also takes the lead from one that is behind.
    Current,
    /// A daemon with an older fleet file. It lets the others go first.
    Behind,
    /// The CLI, for a moment.
    Cli,
}

#[derive(Clone, Copy)]
pub(super) struct Tenure {
    epoch: i64,
    /// When the last renewal that landed was sent.
    renewed: Instant,
    /// When the open transaction was, whose renewal lands with it.
    begun: Instant,
}

impl Store {
    /// True if this store may write now.
    pub async fn try_acquire_leadership(&mut self, bid: CandidateKind) -> Result<bool, StoreError> {
        if !self.database.is_shared() {
            return Ok(true);
        }
        let (format, sent) = (self.format().await?, Instant::now());
        let is_free = match bid {
            CandidateKind::Current => format!("expires <= {NOW} OR behind = 1"),
            CandidateKind::Behind => format!("expires + 2000 <= {NOW}"),
            CandidateKind::Cli => format!("expires <= {NOW}"),
        };
        let (term, behind) = (TERM.as_millis(), u8::from(bid == CandidateKind::Behind));
        let claim = format!(
            "UPDATE leader SET epoch = epoch + 1, expires = {NOW} + {term}, behind = {behind} WHERE {is_free} RETURNING epoch"
        );
        let Some(epoch) = self.database.value(Sql::new(claim)).await? else { return Ok(false) };
        self.tenure = Some(Tenure { epoch, renewed: sent, begun: sent });
        if format.max(self.format().await?) < FORMAT {
            self.migrate().await?;
        }
        Ok(true)
    }

    /// The leader's fleet file is in force, so nobody may take the lead from it any more.
    pub async fn mark_leader_current(&mut self) -> Result<(), StoreError> {
        self.write(vec![Sql::new("UPDATE leader SET behind = 0")]).await.map(drop)
    }

    /// Until when nobody else can lead. `None` is for ever.
    pub(super) fn leads_until(&self) -> Option<Instant> {
        self.tenure.map(|tenure| tenure.renewed + TERM - MARGIN)
    }

    pub(super) fn renewal_due(&self) -> Option<Instant> {
        self.tenure.map(|tenure| tenure.renewed + RENEW_EVERY)
    }

    pub(super) async fn resign(&mut self) -> Result<(), StoreError> {
        let Some(Tenure { epoch, .. }) = self.tenure.take() else { return Ok(()) };
        let resign = Sql::new(format!("UPDATE leader SET expires = LEAST(expires, {NOW}) WHERE epoch = $1"));
        self.database.execute(resign.bind(epoch)).await.map(drop)
    }

    /// Every write begins here. Renewing the row also locks it, so no other epoch can begin before the commit.
    pub(super) async fn begin(&mut self) -> Result<(), StoreError> {
        if !self.database.is_shared() {
            return self.database.begin("BEGIN IMMEDIATE").await.map(drop);
        }
        let tenure = self.tenure.as_mut().ok_or(StoreError::NotLeader)?;
        let (epoch, term) = (tenure.epoch, TERM.as_millis());
        tenure.begun = Instant::now();
        let renew = format!("UPDATE leader SET expires = {NOW} + {term} WHERE epoch = {epoch} AND expires > {NOW}");
        if self.database.begin(format!("{BEGIN_SHARED}; {renew}")).await? == 0 {
            self.tenure = None;
            self.database.roll_back().await?;
            return Err(StoreError::NotLeader);
        }
        Ok(())
    }

    pub(super) async fn end(&mut self) -> Result<(), StoreError> {
        self.database.commit().await?;
        self.tenure.iter_mut().for_each(|tenure| tenure.renewed = tenure.begun);
        Ok(())
    }

    /// Runs the statements as one transaction, and returns how many rows they changed.
    pub(super) async fn write(&mut self, statements: Vec<Sql>) -> Result<u64, StoreError> {
        self.begin().await?;
        let mut changed = 0;
        for statement in statements {
            changed += self.database.execute(statement).await?;
        }
        self.end().await.map(|()| changed)
    }

    /// After a failure: a disk with room for one more page is still full.
    pub async fn check_free_space(&mut self) -> Result<(), StoreError> {
        let filler: String = std::iter::repeat_with(fastrand::alphanumeric).take(256 << 10).collect();
        let fill = "INSERT INTO meta VALUES ('room', $1) ON CONFLICT (name) DO UPDATE SET value = excluded.value";
        self.write(vec![Sql::new(fill).bind(filler)]).await?;
        self.write(vec![Sql::new("DELETE FROM meta WHERE name = 'room'")]).await.map(drop)
    }
}
