//! Errors of calls to an API server. Each is worth a retry, sooner or later; `ErrorKind` says what must change first.

use super::connect::Throttled;
use crate::{
    domain::types::wait::{Reason, Wait},
    util::{http::root_cause, redact},
};

/// A failed call to an API server. It holds its cause as text, because credentials are removed from that text.
#[derive(Clone, Debug, thiserror::Error)]
#[error("cannot {operation}: {cause}")]
pub struct ApiError {
    pub kind: ErrorKind,
    /// A 404 that names no object. It comes from a proxy, unless discovery shows that the kind is not served.
    pub(super) is_bare_404: bool,
    /// The server has asked for fewer requests, so new credentials would not help.
    pub(super) is_overloaded: bool,
    operation: String,
    cause: String,
}

/// How a call to an API server failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorKind {
    /// No usable response. A write may have been applied all the same.
    Unavailable,
    Unauthorized,
    Forbidden,
    NotFound,
    /// The object is no longer the one that was read.
    Conflict,
    DisruptionBudget,
    /// Validation or an admission webhook denied the request.
    Refused,
    /// The API server could not call an admission webhook, so the write was not applied.
    WebhookDown,
}

impl ApiError {
    pub fn unavailable(operation: &str, cause: impl ToString) -> Self {
        let cause = redact::scrub(truncate(&cause.to_string())).into();
        Self {
            kind: ErrorKind::Unavailable,
            is_bare_404: false,
            is_overloaded: false,
            operation: operation.to_owned(),
            cause,
        }
    }

    /// Removes a credential from the message, because a proxy or a webhook may quote the request's headers.
    pub fn hide_secret(self, secret: Option<&str>) -> Self {
        Self { cause: redact::hide_secrets(&self.cause, secret), ..self }
    }

    /// Says that the call went to a management cluster, and not to the cluster whose upgrade shows the error.
    pub fn in_management_cluster(self, name: &str) -> Self {
        Self { operation: format!("{} in management cluster {name}", self.operation), ..self }
    }

    pub fn refused(operation: &str, cause: impl ToString) -> Self {
        Self { kind: ErrorKind::Refused, ..Self::unavailable(operation, cause) }
    }

    pub fn conflict(operation: &str, cause: impl ToString) -> Self {
        Self { kind: ErrorKind::Conflict, ..Self::unavailable(operation, cause) }
    }

    pub fn new(operation: &str, error: &kube::Error) -> Self {
        match error {
            kube::Error::Api(status) => Self::from_status(operation, status),
            kube::Error::Service(cause) if cause.is::<Throttled>() => {
                Self { is_overloaded: true, ..Self::unavailable(operation, cause) }
            }
            other => Self::unavailable(operation, root_cause(other)),
        }
    }

    pub fn from_status(operation: &str, status: &kube::core::Status) -> Self {
        let causes = || status.details.iter().flat_map(|details| &details.causes);
        // A webhook or a policy may refuse with any code.
        let is_denied =
            ["\" denied the request", "' denied request"].iter().any(|words| status.message.contains(words));
        let kind = match status.code {
            _ if is_denied => ErrorKind::Refused,
            401 => ErrorKind::Unauthorized,
            403 => ErrorKind::Forbidden,
            404 if names_an_object(status) => ErrorKind::NotFound,
            409 => ErrorKind::Conflict,
            400 | 422 => ErrorKind::Refused,
            429 if causes().any(|cause| cause.reason == "DisruptionBudget") => ErrorKind::DisruptionBudget,
            500 if status.message.contains("more than one PodDisruptionBudget") => ErrorKind::DisruptionBudget,
            500 if status.message.contains("failed calling webhook") => ErrorKind::WebhookDown,
            _ => ErrorKind::Unavailable,
        };
        let cause = match kind {
            ErrorKind::Unauthorized => "the server rejects the kubeconfig's credentials (401)".to_owned(),
            ErrorKind::DisruptionBudget => {
                let messages = [&status.message].into_iter().chain(causes().map(|cause| &cause.message));
                format!(
                    "{} ({})",
                    truncate(messages.map(|message| message.trim()).collect::<Vec<_>>().join(" ").trim()),
                    status.code
                )
            }
            _ => format!("{} ({})", truncate(status.message.trim()), status.code),
        };
        let is_bare_404 = status.code == 404 && kind != ErrorKind::NotFound;
        Self { kind, is_bare_404, is_overloaded: status.code == 429, operation: operation.to_owned(), cause }
    }

    /// The error as a reason for an upgrade to wait.
    pub fn wait(&self) -> Wait {
        let reason = match self.kind {
            ErrorKind::Unavailable | ErrorKind::Unauthorized => Reason::Unreachable,
            ErrorKind::Forbidden => Reason::Forbidden,
            ErrorKind::NotFound => Reason::Invalid,
            ErrorKind::Conflict => Reason::InProgress,
            ErrorKind::DisruptionBudget => Reason::DisruptionBudget,
            ErrorKind::Refused => Reason::Refused,
            ErrorKind::WebhookDown => Reason::Unhealthy,
        };
        Wait::new(reason, self.to_string())
    }
}

/// More is kept than is shown, so that no secret is cut in two before it is hidden.
fn truncate(text: &str) -> &str {
    &text[..text.floor_char_boundary(64 << 10)]
}

/// Whether this is an API server's `Status` such as `pods "cart-0" not found`.
fn names_an_object(status: &kube::core::Status) -> bool {
    let has_name = status.details.as_ref().is_some_and(|details| !details.name.is_empty());
    status.reason == "NotFound" && (has_name || status.message.ends_with("\" not found"))
}
