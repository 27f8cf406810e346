//! The outbox, and how far each receiver has come through it.

use jiff::Timestamp;
use sqlx::{query, query_as, query_scalar};

use super::{Store, StoreError};
use crate::domain::notice::Notice;

impl Store {
    /// Keeps these receivers and no others. One that is new is not told of what happened before `since`.
    pub async fn enlist(&mut self, names: Vec<String>, since: Timestamp) -> Result<(), StoreError> {
        let known: Vec<String> = query_scalar("SELECT name FROM receivers").fetch_all(&mut self.connection).await?;
        for name in known.iter().filter(|name| !names.contains(name)) {
            query("DELETE FROM receivers WHERE name = $1").bind(name).execute(&mut self.connection).await?;
        }
        for name in names.iter().filter(|name| !known.contains(name)) {
            let earlier = self.notices(0, u32::MAX).await?.into_iter().take_while(|(_, notice)| notice.at < since);
            let seq = earlier.last().map_or(0, |(seq, _)| seq);
            query("INSERT INTO receivers VALUES ($1, $2)").bind(name).bind(seq).execute(&mut self.connection).await?;
        }
        Ok(())
    }

    async fn notices(&mut self, after: i64, limit: u32) -> Result<Vec<(i64, Notice)>, StoreError> {
        let select = query_as("SELECT seq, body FROM outbox WHERE seq > $1 ORDER BY seq LIMIT $2")
            .bind(after)
            .bind(i64::from(limit));
        let rows: Vec<(i64, String)> = select.fetch_all(&mut self.connection).await?;
        rows.into_iter().map(|(seq, body)| Ok((seq, serde_json::from_str(&body)?))).collect()
    }

    /// The oldest first.
    pub async fn undelivered(&mut self, receiver: &str, limit: u32) -> Result<Vec<(i64, Notice)>, StoreError> {
        let select = query_scalar("SELECT seq FROM receivers WHERE name = $1").bind(receiver);
        let seq = select.fetch_one(&mut self.connection).await?;
        self.notices(seq, limit).await
    }

    pub async fn delivered(&mut self, receiver: &str, seq: i64) -> Result<(), StoreError> {
        query("UPDATE receivers SET seq = $2 WHERE name = $1")
            .bind(receiver)
            .bind(seq)
            .execute(&mut self.connection)
            .await?;
        Ok(())
    }

    /// Drops what every receiver has had, and returns how many notices one or more of them have not.
    pub async fn sweep_outbox(&mut self) -> Result<i64, StoreError> {
        let ends = query_as("SELECT (SELECT MIN(seq) FROM receivers), (SELECT COALESCE(MAX(seq), 0) FROM outbox)");
        let (slowest, last): (Option<i64>, i64) = ends.fetch_one(&mut self.connection).await?;
        let slowest = slowest.unwrap_or(last);
        query("DELETE FROM outbox WHERE seq < $1").bind(slowest).execute(&mut self.connection).await?;
        Ok(last - slowest)
    }
}
