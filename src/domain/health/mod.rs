//! Whether a target, or a component that a check reads, is healthy.

mod conditions;
mod parts;

pub use self::{
    conditions::{Condition, ConditionType, Reading, Truth, conditions},
    parts::{Part, PartState, PartTracker},
};
