//! The rules of fleetup, as plain functions of state, observations and time. The domain does no I/O, and uses neither kube nor actix.

pub mod admission;
pub mod events;
pub mod follow;
pub mod forecast;
pub mod health;
pub mod hooks;
pub mod reconcile;
pub mod run;
pub mod schedule;
pub mod spec;
pub mod steering;
pub mod types;
pub mod upgrade;
