//! The outbox, and how far each receiver has come through it.

use jiff::Timestamp;

use super::{Store, StoreError, sql::Sql};
use crate::domain::events::notification::Notification;

impl Store {
    /// Keeps these receivers and no others. One that is new is not told of what happened before `since`.
    pub async fn set_receivers(&mut self, names: Vec<String>, since: Timestamp) -> Result<(), StoreError> {
        let known: Vec<(String,)> = self.database.rows(Sql::new("SELECT name FROM receivers")).await?;
        let gone = known.iter().filter(|(name,)| !names.contains(name));
        let mut statements: Vec<_> =
            gone.map(|(name,)| Sql::new("DELETE FROM receivers WHERE name = $1").bind(&**name)).collect();
        for name in names.into_iter().filter(|name| known.iter().all(|(known,)| known != name)) {
            let earlier = self.notices(0, u32::MAX).await?.into_iter().take_while(|(_, notice)| notice.at < since);
            let seq = earlier.last().map_or(0, |(seq, _)| seq);
            statements.push(Sql::new("INSERT INTO receivers VALUES ($1, $2)").bind(name).bind(seq));
        }
        self.write(statements).await.map(drop)
    }

    async fn notices(&mut self, after: i64, limit: u32) -> Result<Vec<(i64, Notification)>, StoreError> {
        self.rows(Sql::new("SELECT seq, body FROM outbox WHERE seq > $1 ORDER BY seq LIMIT $2").bind(after).bind(limit))
            .await
    }

    /// The oldest first.
    pub async fn undelivered(&mut self, receiver: &str, limit: u32) -> Result<Vec<(i64, Notification)>, StoreError> {
        let seq = self.database.value(Sql::new("SELECT seq FROM receivers WHERE name = $1").bind(receiver)).await?;
        self.notices(seq.unwrap_or(i64::MAX), limit).await
    }

    pub async fn mark_delivered(&mut self, receiver: &str, seq: i64) -> Result<(), StoreError> {
        let update = Sql::new("UPDATE receivers SET seq = $2 WHERE name = $1").bind(receiver).bind(seq);
        self.write(vec![update]).await.map(drop)
    }

    /// Drops what every receiver has had, and returns how many notices one or more of them have not.
    pub async fn prune_outbox(&mut self) -> Result<i64, StoreError> {
        let last = self.database.value(Sql::new("SELECT MAX(seq) FROM outbox")).await?.unwrap_or(0);
        let slowest = self.database.value(Sql::new("SELECT MIN(seq) FROM receivers")).await?.unwrap_or(last);
        self.write(vec![Sql::new("DELETE FROM outbox WHERE seq < $1").bind(slowest)]).await?;
        Ok(last - slowest)
    }
}
