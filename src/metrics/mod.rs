//! Prometheus metrics. Metrics about the fleet are computed from stored state at each scrape, so none can go stale.

pub mod daemon;
pub mod encoder;
pub mod fleet;
pub mod inventory;
pub mod results;
