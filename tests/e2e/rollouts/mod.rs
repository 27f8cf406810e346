//! How a rollout moves through a fleet: waves, schedules, concurrency, upgrade paths and steering.

mod cluster_order;
mod completion;
mod concurrency;
mod lost_canaries;
mod many_targets;
mod quarter;
mod readme;
mod schedule;
mod steering;
mod target_selectors;
mod upgrade_paths;
mod waves;
