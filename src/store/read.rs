//! Reading the present.

use std::{sync::Arc, time::Duration};

use serde::de::DeserializeOwned;

use super::{
    Store, StoreError,
    records::{RunRecord, UpgradeRecord},
    sql::Sql,
};
use crate::domain::{
    events::{
        change::{Change, ResultCount, ResultKind},
        state::State,
    },
    spec::{config_revision::ConfigRevisionHistory, edit::GuardBaselines},
};

type TotalsRow = (String, String, String, String, i64, i64, i64, String);

impl Store {
    /// What is read until the next `COMMIT` is of one moment.
    pub(super) async fn begin_snapshot(&mut self) -> Result<(), StoreError> {
        let begin = if self.database.is_shared() { "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY" } else { "BEGIN" };
        self.database.begin(begin).await.map(drop)
    }

    pub async fn state(&mut self) -> Result<State, StoreError> {
        self.begin_snapshot().await?;
        let state = self.state_within().await?;
        self.database.commit().await.map(|()| state)
    }

    /// Inside a transaction.
    pub(super) async fn state_within(&mut self) -> Result<State, StoreError> {
        let mut state = State {
            paused: self.meta("paused").await?,
            trust: self.meta("trust").await?,
            config_revisions: self.config_revisions().await?,
            baselines: Arc::new(self.baselines().await?),
            ..State::default()
        };
        let runs = "SELECT body FROM runs r WHERE run = (SELECT MAX(run) FROM runs WHERE rollout = r.rollout)";
        self.load(&mut state, runs, |it: RunRecord| Change::Run(Box::new(it.into()))).await?;
        self.load(&mut state, "SELECT body FROM clusters", |it| Change::Cluster(Arc::new(it))).await?;
        let upgrades = "SELECT body FROM upgrades u WHERE run =
             (SELECT MAX(run) FROM upgrades WHERE cluster = u.cluster AND rollout = u.rollout AND target = u.target)";
        self.load(&mut state, upgrades, |it: UpgradeRecord| Change::Upgrade(Arc::new(it.into()))).await?;
        Ok(state)
    }

    pub async fn config_revisions(&mut self) -> Result<ConfigRevisionHistory, StoreError> {
        self.meta("editions").await
    }

    pub async fn baselines(&mut self) -> Result<GuardBaselines, StoreError> {
        self.meta("baselines").await
    }

    /// What discovery last found.
    pub async fn discovery_cache<T: DeserializeOwned + Default>(&mut self) -> Result<T, StoreError> {
        self.meta("listings").await
    }

    async fn meta<T: DeserializeOwned + Default>(&mut self, name: &str) -> Result<T, StoreError> {
        let select = Sql::new("SELECT value FROM meta WHERE name = $1").bind(name);
        let value: Option<String> = self.database.value(select).await?;
        Ok(value.map(|value| serde_json::from_str(&value)).transpose()?.unwrap_or_default())
    }

    async fn load<T: DeserializeOwned>(
        &mut self,
        state: &mut State,
        select: &str,
        change: fn(T) -> Change,
    ) -> Result<(), StoreError> {
        for (body,) in self.database.rows::<(String,)>(Sql::new(select)).await? {
            state.apply(&change(serde_json::from_str(&body)?));
        }
        Ok(())
    }

    pub async fn totals(&mut self) -> Result<Vec<ResultCount>, StoreError> {
        let select = "SELECT rollout, driver, stream, result, bucket, count, milliseconds, step FROM totals";
        let rows: Vec<TotalsRow> = self.database.rows(Sql::new(select)).await?;
        let tallies = rows.into_iter().map(|(rollout, driver, stream, result, bucket, count, milliseconds, step)| {
            Some(ResultCount {
                kind: ResultKind {
                    rollout: rollout.as_str().into(),
                    driver,
                    stream: stream.parse().ok()?,
                    result: result.parse().ok()?,
                    step: (!step.is_empty()).then(|| step.parse()).transpose().ok()?,
                },
                bucket: bucket.try_into().ok()?,
                count: count.try_into().ok()?,
                total: Duration::from_millis(milliseconds.try_into().ok()?),
            })
        });
        tallies.collect::<Option<_>>().ok_or_else(|| StoreError::Corrupt("a row of totals".into()))
    }
}
