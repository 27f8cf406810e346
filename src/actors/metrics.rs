//! The metrics actors. Each follows the store's commits, so a scrape shows stored state and never waits for a cluster.

use actix::{Actor, Addr, Context, Handler, Message, MessageResult};

use crate::{
    domain::events::{change::Change, state::State},
    metrics::results::ResultTotals,
    store::{
        StoreError,
        writer::{Committed, StoreWriter},
    },
};

/// The actor that counts the results of attempts, and their durations, by stream.
pub struct ResultMetrics(ResultTotals);

/// Asks for a copy of the result counters.
#[derive(Message)]
#[rtype("ResultTotals")]
pub struct GetResults;

impl ResultMetrics {
    pub async fn restore(writer: &StoreWriter, address: Addr<Self>) -> Result<Self, StoreError> {
        let (state, totals) = writer.subscribe_with_totals(address.recipient()).await?;
        let mut results = ResultTotals::default();
        for run in state.runs.into_values() {
            results.apply(&Change::Run(Box::new(run)));
        }
        for count in totals {
            results.apply(&Change::Count(count));
        }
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
        for change in changes.iter() {
            self.0.apply(change);
        }
    }
}

impl Handler<GetResults> for ResultMetrics {
    type Result = MessageResult<GetResults>;

    fn handle(&mut self, _: GetResults, _: &mut Context<Self>) -> Self::Result {
        MessageResult(self.0.clone())
    }
}

/// The actor that keeps the fleet's current state, from which the gauges and the status are computed.
pub struct FleetMetrics(State);

/// Asks for a copy of the state. Records are shared, so the copy is cheap; the caller formats it on its own thread.
#[derive(Message)]
#[rtype("State")]
pub struct GetState;

impl FleetMetrics {
    pub async fn restore(writer: &StoreWriter, address: Addr<Self>) -> Result<Self, StoreError> {
        Ok(Self(writer.subscribe(address.recipient()).await?))
    }
}

impl Actor for FleetMetrics {
    type Context = Context<Self>;
}

impl Handler<Committed> for FleetMetrics {
    type Result = ();

    fn handle(&mut self, Committed(changes): Committed, _: &mut Context<Self>) {
        fail::fail_point!("fleet_metrics");
        for change in changes.iter() {
            self.0.apply(change);
        }
    }
}

impl Handler<GetState> for FleetMetrics {
    type Result = MessageResult<GetState>;

    fn handle(&mut self, _: GetState, _: &mut Context<Self>) -> Self::Result {
        MessageResult(self.0.clone())
    }
}
