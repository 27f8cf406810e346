//! Faults around the daemon, which may delay an upgrade but must not break it.

mod campaign;
mod churn;
mod latency;
