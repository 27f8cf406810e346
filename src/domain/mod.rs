//! The rules: plain functions of state, observation and time. No kube, no actix, no I/O.

pub mod attempt;
pub mod backoff;
pub mod change;
pub mod docket;
pub mod health;
pub mod ledger;
pub mod names;
pub mod outlook;
pub mod quota;
pub mod referee;
pub mod rollout;
pub mod run;
pub mod schedule;
pub mod selector;
pub mod settle;
pub mod state;
pub mod status;
pub mod survey;
pub mod template;
pub mod upgrade;
pub mod version;
pub mod wait;

#[cfg(test)]
pub(crate) mod fixtures;
