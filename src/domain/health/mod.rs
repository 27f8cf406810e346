//! Whether a target, or a component that a check reads, is healthy.

mod conditions;
mod incident;
mod instances;

pub use self::{
    conditions::{CheckReading, Condition, ConditionStatus, ConditionType, component_conditions},
    incident::{Incident, PROBATION_PERIOD, TargetHealth},
    instances::{Instance, InstanceState, InstanceTracker},
};
