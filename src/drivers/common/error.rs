//! The ways in which a driver can fail to read its target.

use std::error::Error;

use super::annotations::AnnotationError;
use crate::{
    drivers::{InvalidTarget, Observation},
    k8s::error::ApiError,
};

/// Why a driver could not observe its target.
#[derive(Debug, thiserror::Error)]
pub enum ObserveError {
    /// A request failed, so nothing is known about the target. A retry may succeed.
    #[error(transparent)]
    Api(#[from] ApiError),
    /// The cluster answered, and the target is missing or does not fit the driver. The cause is a [`TargetError`]
    /// or one of the driver's own errors.
    #[error(transparent)]
    InvalidTarget(Box<dyn Error + Send + Sync>),
}

impl ObserveError {
    pub fn invalid(cause: impl Error + Send + Sync + 'static) -> Self {
        Self::InvalidTarget(Box::new(cause))
    }
}

impl From<TargetError> for ObserveError {
    fn from(error: TargetError) -> Self {
        Self::invalid(error)
    }
}

/// Converts the result of a read into the result of `Driver::observe`. An invalid target is still an observation:
/// it reports the reason `Invalid`, and does not count as an unreachable cluster.
pub fn into_observation(
    result: Result<impl Observation + 'static, ObserveError>,
) -> Result<Box<dyn Observation>, ApiError> {
    match result {
        Ok(observation) => Ok(Box::new(observation)),
        Err(ObserveError::InvalidTarget(cause)) => Ok(Box::new(InvalidTarget(cause.to_string()))),
        Err(ObserveError::Api(error)) => Err(error),
    }
}

/// Why the object that a driver's settings name cannot be upgraded. A `title` is text such as `Deployment shop/cart`.
#[derive(Debug, thiserror::Error)]
pub enum TargetError {
    #[error("the cluster has no kind {kind} in {api_version}; install its CRD, or select other clusters")]
    KindNotServed { kind: String, api_version: String },
    #[error("the kind {kind} is namespaced; set `namespace`")]
    NamespaceRequired { kind: String },
    #[error("the kind {kind} is cluster-scoped; remove `namespace`")]
    NamespaceNotAllowed { kind: String },
    #[error("there is no {title}")]
    NotFound { title: String },
    /// Like `NotFound`, when the other objects of the kind could be listed. `scope` is `cluster` or `namespace`.
    #[error("there is no {title}; the {scope} has: {existing}")]
    NotFoundAmong { title: String, scope: &'static str, existing: String },
    #[error("{title} is being deleted")]
    BeingDeleted { title: String },
    #[error("{title}: {source}")]
    InvalidAnnotation { title: String, source: AnnotationError },
}

impl TargetError {
    pub fn kind_not_served(kind: &str, api_version: &str) -> Self {
        Self::KindNotServed { kind: kind.to_owned(), api_version: api_version.to_owned() }
    }
}
