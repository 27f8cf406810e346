//! The rules: plain functions of state, observation and time. No kube, no actix, no I/O.

pub mod admission;
pub mod events;
pub mod forecast;
pub mod health;
pub mod reconcile;
pub mod run;
pub mod schedule;
pub mod spec;
pub mod steering;
pub mod types;
pub mod upgrade;
