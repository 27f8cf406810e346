//! Whether a target, or a component that a check reads, is healthy.

mod conditions;
mod incident;
mod parts;

pub use self::{
    conditions::{Condition, Reading, Truth, conditions},
    incident::{Health, Incident, PROBATION},
    parts::{Part, PartState, PartTracker},
};
