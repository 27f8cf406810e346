//! What happens after a version fails: halts, incidents and rollbacks.

mod halts;
mod incidents;
mod mid_upgrade_stops;
mod no_rollback;
mod rollbacks;
