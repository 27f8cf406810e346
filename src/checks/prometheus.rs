//! Queries the Prometheus of a check: the server at the check's `url`, or else OpenShift's own.

use jiff::Timestamp;

use crate::{
    clients::{
        HttpEndpoint,
        openshift_route::{self, RouteError},
        prometheus::{self, QueryError, Sample},
    },
    k8s::{rbac::Permission, read::Reader},
    schema::text::Text,
};

/// Why a check has no samples from Prometheus.
#[derive(Debug, thiserror::Error)]
pub enum PrometheusError {
    #[error("the check has no `url`, and {0}")]
    FindRoute(RouteError),
    #[error(transparent)]
    UseRoute(RouteError),
    #[error(transparent)]
    Query(#[from] QueryError),
}

pub fn permissions(url: Option<&Text>) -> Vec<Permission> {
    if url.is_some() { Vec::new() } else { openshift_route::permissions(openshift_route::PROMETHEUS) }
}

/// Evaluates `query` at the time `at`, or now. With no `url`, `endpoint` is pointed at the cluster's monitoring route.
pub async fn query(
    url: Option<&Text>,
    mut endpoint: HttpEndpoint<'_>,
    query: &str,
    at: Option<Timestamp>,
    reader: &mut Reader,
) -> Result<Vec<Sample>, PrometheusError> {
    if url.is_none() {
        let route =
            openshift_route::find(reader, openshift_route::PROMETHEUS).await.map_err(PrometheusError::FindRoute)?;
        endpoint = route.endpoint(endpoint, reader.client()).map_err(PrometheusError::UseRoute)?;
    }
    Ok(prometheus::query(&endpoint, query, at).await?)
}
