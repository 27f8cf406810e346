//! The JSON of a hook in `status` and `plan`. Fields may be added, but never renamed or removed.

use serde::{Deserialize, Serialize};

use crate::domain::hooks::{Hook, HookState};

/// A hook of the latest attempt. In a plan, a hook that the next attempt would run.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, utoipa::ToSchema)]
pub struct HookStatus {
    pub name: String,
    /// `before`, `after` or `finally`.
    pub when: String,
    /// `pending`, `running`, `succeeded` or `failed`. A hook that an attempt never got to stays `pending`.
    pub state: String,
}

impl HookStatus {
    pub fn of(hook: &Hook) -> Self {
        let state = match &hook.state {
            HookState::Pending => "pending",
            HookState::Creating(_) | HookState::Running(_) => "running",
            HookState::Ended(end) if end.failure.is_none() => "succeeded",
            HookState::Ended(_) => "failed",
        };
        Self { name: hook.name.clone(), when: hook.moment.to_string(), state: state.into() }
    }
}
