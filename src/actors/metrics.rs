//! The metrics actors. Each follows the journal, so a scrape shows what is stored and never waits for a cluster.

use actix::{Actor, Addr, Context, Handler, Message, MessageResult};

use crate::{
    domain::events::{change::Change, state::State},
    metrics::results::ResultTotals,
    store::{
        StoreError,
        writer::{Committed, StoreWriter},
    },
};

/// Counts results, and their durations, by stream.
pub struct ResultMetrics(ResultTotals);

#[derive(Message)]
#[rtype("ResultTotals")]
pub struct GetResults;

impl ResultMetrics {
    pub async fn restore(journal: &StoreWriter, address: Addr<Self>) -> Result<Self, StoreError> {
        let (state, totals) = journal.subscribe_with_totals(address.recipient()).await?;
        let mut results = ResultTotals::default();
        let changes =
            state.runs.into_values().map(Box::new).map(Change::Run).chain(totals.into_iter().map(Change::Count));
        changes.for_each(|change| results.apply(&change));
        Ok(Self(results))
    }
}

impl Actor for ResultMetrics {
    type Context = Context<Self>;
}

impl Handler<Committed> for ResultMetrics {
    type Result = ();

    fn handle(&mut self, Committed(changes): Committed, _: &mut Context<Self>) {
        fail::fail_point!("result_metrics");
        changes.iter().for_each(|change| self.0.apply(change));
    }
}

impl Handler<GetResults> for ResultMetrics {
    type Result = MessageResult<GetResults>;

    fn handle(&mut self, _: GetResults, _: &mut Context<Self>) -> Self::Result {
        MessageResult(self.0.clone())
    }
}

/// Keeps the fleet's present, from which gauges and the status are drawn.
pub struct FleetMetrics(State);

/// The records are shared, so the copy is cheap, and the asker does the formatting on its own thread.
#[derive(Message)]
#[rtype("State")]
pub struct GetState;

impl FleetMetrics {
    pub async fn restore(journal: &StoreWriter, address: Addr<Self>) -> Result<Self, StoreError> {
        Ok(Self(journal.subscribe(address.recipient()).await?))
    }
}

impl Actor for FleetMetrics {
    type Context = Context<Self>;
}

impl Handler<Committed> for FleetMetrics {
    type Result = ();

    fn handle(&mut self, Committed(changes): Committed, _: &mut Context<Self>) {
        fail::fail_point!("fleet_metrics");
        changes.iter().for_each(|change| self.0.apply(change));
    }
}

impl Handler<GetState> for FleetMetrics {
    type Result = MessageResult<GetState>;

    fn handle(&mut self, _: GetState, _: &mut Context<Self>) -> Self::Result {
        MessageResult(self.0.clone())
    }
}
