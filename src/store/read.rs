//! Reading the present and the past.

use std::{sync::Arc, time::Duration};

use serde::de::DeserializeOwned;
use sqlx::{QueryBuilder, Sqlite};

use super::{Store, StoreError};
use crate::domain::{
    change::{Change, ResultKind, Tally},
    names::ClusterName,
    state::State,
};

type TotalsRow = (String, String, String, String, i64, i64, i64, String);

impl Store {
    async fn bodies<T: DeserializeOwned>(&mut self, mut query: QueryBuilder<Sqlite>) -> Result<Vec<T>, StoreError> {
        let rows: Vec<String> = query.build_query_scalar().fetch_all(&mut self.connection).await?;
        Ok(rows.iter().map(|body| serde_json::from_str(body)).collect::<Result<_, _>>()?)
    }

    /// The whole present, or one cluster's part of it.
    pub async fn state(&mut self, cluster: Option<&ClusterName>) -> Result<State, StoreError> {
        let mut clusters = QueryBuilder::new("SELECT body FROM clusters");
        let mut upgrades = QueryBuilder::new(
            "SELECT body FROM upgrades u WHERE run =
             (SELECT MAX(run) FROM upgrades WHERE cluster = u.cluster AND rollout = u.rollout AND target = u.target)",
        );
        let mut changes = Vec::new();
        if let Some(name) = cluster {
            clusters.push(" WHERE name = ").push_bind(name.as_str());
            upgrades.push(" AND cluster = ").push_bind(name.as_str());
        } else {
            let runs = QueryBuilder::new(
                "SELECT body FROM runs r WHERE run = (SELECT MAX(run) FROM runs WHERE rollout = r.rollout)",
            );
            let paused = QueryBuilder::new("SELECT value FROM meta WHERE name = 'paused'");
            changes.extend(self.bodies(paused).await?.into_iter().map(Change::PauseAll));
            changes.extend(self.bodies(runs).await?.into_iter().map(Change::Run));
        }
        changes.extend(self.bodies(clusters).await?.into_iter().map(Arc::new).map(Change::Cluster));
        changes.extend(self.bodies(upgrades).await?.into_iter().map(Arc::new).map(Change::Upgrade));
        let mut state = State::default();
        changes.iter().for_each(|change| state.apply(change));
        Ok(state)
    }

    pub async fn totals(&mut self) -> Result<Vec<Tally>, StoreError> {
        let rows: Vec<TotalsRow> =
            sqlx::query_as("SELECT rollout, driver, stream, result, bucket, count, milliseconds, step FROM totals")
                .fetch_all(&mut self.connection)
                .await?;
        let tallies = rows.into_iter().map(|(rollout, driver, stream, result, bucket, count, milliseconds, step)| {
            Some(Tally {
                kind: ResultKind {
                    rollout: rollout.as_str().into(),
                    driver,
                    stream: stream.parse().ok()?,
                    result: result.parse().ok()?,
                    segment: (!step.is_empty()).then(|| step.parse()).transpose().ok()?,
                },
                bucket: bucket.try_into().ok()?,
                count: count.try_into().ok()?,
                total: Duration::from_millis(milliseconds.try_into().ok()?),
            })
        });
        tallies.collect::<Option<_>>().ok_or_else(|| StoreError::Corrupt("a row of totals".into()))
    }
}
