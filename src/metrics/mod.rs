//! Prometheus metrics. Those about the fleet are made from stored state at each scrape, so none can go stale.

pub mod daemon;
mod family;
pub mod fleet;
pub(crate) mod gauge;
pub mod results;
