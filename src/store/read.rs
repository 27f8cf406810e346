//! Reads the current state: the latest runs and upgrades, the clusters, and the totals behind the metrics.

use std::{sync::Arc, time::Duration};

use serde::de::DeserializeOwned;

use super::{
    FIRST_FORMAT_WITH_SOURCES, Store, StoreError,
    error::Corruption,
    records::{RunRecord, UpgradeRecord},
    statement::Statement,
};
use crate::domain::{
    events::{
        change::{Change, ResultCount, ResultKind},
        state::State,
    },
    follow::Choices,
    spec::{config_revision::ConfigRevisionHistory, edit::GuardBaselines},
};

type TotalsRow = (String, String, String, String, i64, i64, i64, String);

fn parse_totals_row(row: TotalsRow) -> Option<ResultCount> {
    let (rollout, driver, stream, result, bucket, count, milliseconds, step) = row;
    Some(ResultCount {
        kind: ResultKind {
            rollout: rollout.as_str().into(),
            driver,
            stream: stream.parse().ok()?,
            result: result.parse().ok()?,
            step: if step.is_empty() { None } else { Some(step.parse().ok()?) },
        },
        bucket: bucket.try_into().ok()?,
        count: count.try_into().ok()?,
        total: Duration::from_millis(milliseconds.try_into().ok()?),
    })
}

impl Store {
    /// Begins a transaction in which all reads see the same snapshot.
    pub(super) async fn begin_snapshot(&mut self) -> Result<(), StoreError> {
        let begin = if self.database.is_shared() { "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY" } else { "BEGIN" };
        self.database.begin(begin).await?;
        Ok(())
    }

    pub async fn state(&mut self) -> Result<State, StoreError> {
        self.begin_snapshot().await?;
        let state = self.state_in_transaction().await?;
        self.database.commit().await?;
        Ok(state)
    }

    pub(super) async fn state_in_transaction(&mut self) -> Result<State, StoreError> {
        let mut state = State {
            paused: self.read_meta("paused").await?,
            trust: self.read_meta("trust").await?,
            config_revisions: self.config_revisions().await?,
            baselines: Arc::new(self.baselines().await?),
            ..State::default()
        };
        self.apply_runs(&mut state).await?;
        if self.format().await? >= FIRST_FORMAT_WITH_SOURCES {
            self.apply_rows(&mut state, "SELECT body FROM sources", |source| Change::Source(Arc::new(source))).await?;
        }
        self.apply_rows(&mut state, "SELECT body FROM clusters", |cluster| Change::Cluster(Arc::new(cluster))).await?;
        let upgrades = "SELECT body FROM upgrades u WHERE run =
             (SELECT MAX(run) FROM upgrades WHERE cluster = u.cluster AND rollout = u.rollout AND target = u.target)";
        self.apply_rows(&mut state, upgrades, |record: UpgradeRecord| Change::Upgrade(Arc::new(record.into()))).await?;
        Ok(state)
    }

    async fn apply_runs(&mut self, state: &mut State) -> Result<(), StoreError> {
        let runs = "SELECT body FROM runs r WHERE run = (SELECT MAX(run) FROM runs WHERE rollout = r.rollout)";
        self.apply_rows(state, runs, |record: RunRecord| Change::Run(Box::new(record.into()))).await
    }

    /// The versions that `follow` has chosen.
    pub async fn choices(&mut self) -> Result<Choices, StoreError> {
        let mut state = State::default();
        self.apply_runs(&mut state).await?;
        let mut choices = Choices::new();
        for run in state.runs.into_values() {
            for follow in run.follows {
                choices.extend(follow.chosen.map(|choice| ((run.rollout.clone(), follow.selector), choice)));
            }
        }
        Ok(choices)
    }

    pub async fn config_revisions(&mut self) -> Result<ConfigRevisionHistory, StoreError> {
        self.read_meta("editions").await
    }

    pub async fn baselines(&mut self) -> Result<GuardBaselines, StoreError> {
        self.read_meta("baselines").await
    }

    /// The stored results of discovery. The type is generic, because discovery is in a later layer than the store.
    pub async fn discovery_cache<T: DeserializeOwned + Default>(&mut self) -> Result<T, StoreError> {
        self.read_meta("listings").await
    }

    /// The JSON value of one row of the table `meta`, or the default if the row is missing.
    async fn read_meta<T: DeserializeOwned + Default>(&mut self, name: &str) -> Result<T, StoreError> {
        let select = Statement::new("SELECT value FROM meta WHERE name = $1").bind(name);
        match self.database.fetch_scalar::<String>(select).await? {
            Some(json) => Ok(serde_json::from_str(&json)?),
            None => Ok(T::default()),
        }
    }

    /// Parses each JSON body that `select` returns, and applies it to `state`.
    async fn apply_rows<T: DeserializeOwned>(
        &mut self,
        state: &mut State,
        select: &str,
        to_change: fn(T) -> Change,
    ) -> Result<(), StoreError> {
        for (body,) in self.database.fetch_all::<(String,)>(Statement::new(select)).await? {
            state.apply(&to_change(serde_json::from_str(&body)?));
        }
        Ok(())
    }

    pub async fn totals(&mut self) -> Result<Vec<ResultCount>, StoreError> {
        let select = "SELECT rollout, driver, stream, result, bucket, count, milliseconds, step FROM totals";
        let rows: Vec<TotalsRow> = self.database.fetch_all(Statement::new(select)).await?;
        rows.into_iter().map(|row| parse_totals_row(row).ok_or(Corruption::TotalsRow.into())).collect()
    }
}
