//! The rules: plain functions of state, observation and time. No kube, no actix, no I/O.

pub mod agenda;
pub mod backoff;
pub mod calendar;
pub mod change;
pub mod edit;
pub mod edition;
pub mod finding;
pub mod forecast;
pub mod health;
pub mod history;
pub mod identity;
pub mod ladder;
pub mod ledger;
pub mod legacy;
pub mod matches;
pub mod names;
pub mod notice;
pub mod outlook;
pub mod quota;
pub mod reconcile;
pub mod redact;
pub mod referee;
pub mod rehearsal;
pub mod rollout;
pub mod run;
pub mod schedule;
pub mod segment;
pub mod selector;
pub mod state;
pub mod status;
pub mod steering;
pub mod stopwatch;
pub mod survey;
pub mod template;
pub mod upgrade;
pub mod version;
pub mod wait;
pub mod window;

#[cfg_attr(not(test), allow(dead_code, reason = "unit tests use the rest"))]
pub mod fixtures;
pub mod properties;
