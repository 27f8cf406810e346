//! The outbox of notifications, and each receiver's position in it.

use jiff::Timestamp;

use super::{Store, StoreError, statement::Statement};
use crate::domain::events::notification::Notification;

impl Store {
    /// Replaces the set of receivers. A new receiver gets no notification from before `since`.
    pub async fn set_receivers(&mut self, names: Vec<String>, since: Timestamp) -> Result<(), StoreError> {
        let rows: Vec<(String,)> = self.database.fetch_all(Statement::new("SELECT name FROM receivers")).await?;
        let stored: Vec<String> = rows.into_iter().map(|(name,)| name).collect();
        let mut statements = Vec::new();
        for name in &stored {
            if !names.contains(name) {
                statements.push(Statement::new("DELETE FROM receivers WHERE name = $1").bind(name.as_str()));
            }
        }
        for name in names {
            if !stored.contains(&name) {
                let notifications = self.notifications_after(0, u32::MAX).await?;
                let skipped = notifications.into_iter().take_while(|(_, notification)| notification.at < since);
                let position = skipped.last().map_or(0, |(seq, _)| seq);
                statements.push(Statement::new("INSERT INTO receivers VALUES ($1, $2)").bind(name).bind(position));
            }
        }
        self.write(statements).await?;
        Ok(())
    }

    async fn notifications_after(&mut self, seq: i64, limit: u32) -> Result<Vec<(i64, Notification)>, StoreError> {
        let select = Statement::new("SELECT seq, body FROM outbox WHERE seq > $1 ORDER BY seq LIMIT $2");
        self.fetch_log_rows(select.bind(seq).bind(limit)).await
    }

    /// The notifications that `receiver` has not been sent, oldest first, each with its `seq`.
    pub async fn undelivered(&mut self, receiver: &str, limit: u32) -> Result<Vec<(i64, Notification)>, StoreError> {
        let select = Statement::new("SELECT seq FROM receivers WHERE name = $1").bind(receiver);
        let position = self.database.fetch_scalar(select).await?;
        self.notifications_after(position.unwrap_or(i64::MAX), limit).await
    }

    /// Records that `receiver` has been sent every notification up to and including `seq`.
    pub async fn mark_delivered(&mut self, receiver: &str, seq: i64) -> Result<(), StoreError> {
        let update = Statement::new("UPDATE receivers SET seq = $2 WHERE name = $1").bind(receiver).bind(seq);
        self.write(vec![update]).await?;
        Ok(())
    }

    /// Deletes the notifications that every receiver has been sent. Returns how many the slowest receiver still lacks.
    pub async fn prune_outbox(&mut self) -> Result<i64, StoreError> {
        let last = self.database.fetch_scalar(Statement::new("SELECT MAX(seq) FROM outbox")).await?.unwrap_or(0);
        let slowest =
            self.database.fetch_scalar(Statement::new("SELECT MIN(seq) FROM receivers")).await?.unwrap_or(last);
        self.write(vec![Statement::new("DELETE FROM outbox WHERE seq < $1").bind(slowest)]).await?;
        Ok(last - slowest)
    }
}
