//! Whole scenarios, from the fleet file to the verdict.

mod churn;
mod holding;
