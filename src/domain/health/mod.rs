//! Whether a target, or a component that a check reads, is healthy.

mod conditions;
mod incident;
mod instances;

pub use self::{
    conditions::{Condition, ConditionType, Reading, Truth, conditions},
    incident::{Health, Incident, PROBATION},
    instances::{Part, PartState, PartTracker},
};
