//! Effects: the changes that a driver asks for, to a cluster or to anything else.

use std::fmt::Debug;

use async_trait::async_trait;
use serde_json::Value;

use crate::{
    clients::Clients,
    k8s::{error::ApiError, write::Write},
};

/// One change that a driver asks for, such as a patch, a silence or a commit.
///
/// The Upgrader stores the description, checks the Lease, the window and the pauses, and only then calls `send`.
#[async_trait(?Send)]
pub trait Effect: Debug {
    /// What the effect does, for the history and the status. The text must hold no secret.
    fn description(&self) -> &str;

    /// Equal for two effects only if sending the second would repeat the first. A driver may ask for an effect again
    /// before its observation shows the change, and the Upgrader then waits instead of sending. The key is not stored.
    fn idempotency_key(&self) -> String;

    /// Makes the change. A crash can lose the result, so the effect needs a precondition that makes a repeat harmless.
    /// Sending is cancelled after [`crate::k8s::client::CALL_DEADLINE`]. Longer work needs [`super::Action::Launch`].
    ///
    /// [`ApiError::refused`] fails a preparing or starting effect. Any later effect is retried until the deadline.
    /// [`ApiError::unavailable`] stops the attempt's clocks, and the effect is retried.
    async fn send(&self, clients: &Clients<'_>) -> Result<Value, ApiError>;

    /// The key under which the result of `send` is stored with the attempt, such as `pullRequest`. The driver gets the
    /// result back in [`super::AttemptContext::results`], also after a restart. `None` stores nothing.
    fn result_key(&self) -> Option<&str> {
        None
    }

    /// Whether the same change has just been refused, and nothing has been read since that could change the answer.
    fn is_too_soon(&self) -> bool {
        false
    }

    /// `Some` for a write to an API server, which a watch can show and a dry run can test.
    fn as_kubernetes_write(&self) -> Option<&Write> {
        None
    }
}

#[async_trait(?Send)]
impl Effect for Write {
    fn description(&self) -> &str {
        &self.description
    }

    /// The whole request, which includes its precondition.
    fn idempotency_key(&self) -> String {
        format!("{self:?}")
    }

    async fn send(&self, clients: &Clients<'_>) -> Result<Value, ApiError> {
        Write::send(self, clients.kubernetes.client()).await
    }

    fn as_kubernetes_write(&self) -> Option<&Write> {
        Some(self)
    }
}
