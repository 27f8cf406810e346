//! Whole scenarios, from the fleet file to the verdict.

mod churn;
mod completion;
mod fleet;
mod going_back;
mod halts;
mod holding;
mod incidents;
mod readme;
mod stopping;
