//! What can go wrong in a call to a cluster. Any of it is worth another try, sooner or later.

use std::error::Error;

use super::connect::Throttled;
use crate::{
    domain::types::wait::{Reason, Wait},
    util::redact,
};

#[derive(Clone, Debug, thiserror::Error)]
#[error("cannot {doing}: {cause}")]
pub struct ApiError {
    pub kind: ErrorKind,
    /// A 404 that names no object. It is a proxy's, unless discovery shows that the kind is not served.
    pub(super) is_bare_404: bool,
    /// The server has asked for fewer requests, so new credentials would not help.
    pub(super) is_overloaded: bool,
    doing: String,
    cause: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorKind {
    /// No usable answer. A write may have landed all the same.
    Unavailable,
    Unauthorized,
    Forbidden,
    NotFound,
    /// The object is no longer the one that was read.
    Conflict,
    DisruptionBudget,
    /// Validation or an admission webhook said no.
    Refused,
    /// The API server could not call an admission webhook, so the write has not landed.
    WebhookDown,
}

impl ApiError {
    pub fn unavailable(doing: &str, cause: impl ToString) -> Self {
        let cause = redact::scrub(cut(&cause.to_string())).into();
        Self { kind: ErrorKind::Unavailable, is_bare_404: false, is_overloaded: false, doing: doing.to_owned(), cause }
    }

    /// A proxy or a webhook may quote the request's headers.
    pub fn without(self, secret: Option<&str>) -> Self {
        Self { cause: redact::without(&self.cause, secret), ..self }
    }

    pub fn refused(doing: &str, cause: impl ToString) -> Self {
        Self { kind: ErrorKind::Refused, ..Self::unavailable(doing, cause) }
    }

    pub fn new(doing: &str, error: &kube::Error) -> Self {
        match error {
            kube::Error::Api(status) => Self::from_status(doing, status),
            kube::Error::Service(cause) if cause.is::<Throttled>() => {
                Self { is_overloaded: true, ..Self::unavailable(doing, cause) }
            }
            other => Self::unavailable(doing, root_cause(other)),
        }
    }

    pub fn from_status(doing: &str, status: &kube::core::Status) -> Self {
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
                let said = [&status.message].into_iter().chain(causes().map(|cause| &cause.message));
                format!("{} ({})", cut(said.map(|it| it.trim()).collect::<Vec<_>>().join(" ").trim()), status.code)
            }
            _ => format!("{} ({})", cut(status.message.trim()), status.code),
        };
        let is_bare_404 = status.code == 404 && kind != ErrorKind::NotFound;
        Self { kind, is_bare_404, is_overloaded: status.code == 429, doing: doing.to_owned(), cause }
    }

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
fn cut(text: &str) -> &str {
    &text[..text.floor_char_boundary(64 << 10)]
}

/// Whether it is an API server's `Status` such as `pods "cart-0" not found`.
fn names_an_object(status: &kube::core::Status) -> bool {
    let has_name = status.details.as_ref().is_some_and(|details| !details.name.is_empty());
    status.reason == "NotFound" && (has_name || status.message.ends_with("\" not found"))
}

/// The outer layers say only "client error (Connect)".
pub fn root_cause(error: &(dyn Error + 'static)) -> String {
    let cause = std::iter::successors(Some(error), |&error| error.source()).last().unwrap_or(error);
    let is_cut_off =
        cause.downcast_ref::<std::io::Error>().is_some_and(|it| it.kind() == std::io::ErrorKind::UnexpectedEof);
    if is_cut_off { "the server closed the connection".into() } else { cause.to_string() }
}
