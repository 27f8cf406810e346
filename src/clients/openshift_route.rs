//! Finds the routes that expose OpenShift's own Prometheus and Alertmanager.

use k8s_openapi::api::core::v1::ConfigMap;

use super::HttpEndpoint;
use crate::k8s::{
    client::Client,
    error::ApiError,
    rbac::Permission,
    read::Reader,
    resources::custom::{custom_resource, nested_objects},
};

const MONITORING: &str = "openshift-monitoring";
const AUTHORITY: (&str, &str) = ("openshift-config-managed", "default-ingress-cert");
pub const PROMETHEUS: &[&str] = &["thanos-querier", "prometheus-k8s"];
pub const ALERTMANAGER: &[&str] = &["alertmanager-main"];

custom_resource!(Route("route.openshift.io", "v1", "routes") { spec: Host, status: RouteStatus });

nested_objects! {
    Host { host: String }
    RouteStatus { ingress: Vec<Host> }
}

/// Why a monitoring route cannot be used.
#[derive(Debug, thiserror::Error)]
pub enum RouteError {
    #[error(transparent)]
    Api(#[from] ApiError),
    #[error("this cluster has no OpenShift route {MONITORING}/{0}")]
    NotFound(String),
    #[error("route {MONITORING}/{name} has the host {host:?}, which is not a host name")]
    InvalidHost { name: String, host: String },
    #[error("{host} takes only a bearer token, and the kubeconfig has none; use a ServiceAccount's")]
    NoToken { host: String },
}

/// The host of a monitoring route, and the CA of its router.
#[derive(Clone, Debug, PartialEq)]
pub struct MonitoringRoute {
    host: String,
    /// The router's certificate need not chain to the kubeconfig's authority.
    authority: Option<String>,
}

pub fn permissions(routes: &[&str]) -> Vec<Permission> {
    let route = Permission::for_verbs(&["get"], "route.openshift.io", "routes", MONITORING);
    let authority = Permission::for_verbs(&["get"], "", "configmaps", AUTHORITY.0);
    // The proxy behind the route checks these permissions.
    let (verbs, resource, name) = if routes == ALERTMANAGER {
        (&["get", "create", "delete"][..], "alertmanagers/api", "main")
    } else {
        (&["get"][..], "prometheuses/api", "k8s")
    };
    let behind =
        Permission::on_object(name, Permission::for_verbs(verbs, "monitoring.coreos.com", resource, MONITORING));
    let others = routes[1..].iter().flat_map(|name| Permission::on_object(name, route.clone()));
    let optional = Permission::optional(behind.chain(others));
    Permission::on_object(routes[0], route)
        .chain(Permission::on_object(AUTHORITY.1, authority))
        .chain(optional)
        .collect()
}

/// Reads the first of these routes that exists.
pub async fn find(reader: &mut Reader, routes: &[&str]) -> Result<MonitoringRoute, RouteError> {
    for name in routes {
        let Some(route) = reader.fetch::<Route>(MONITORING, name).await? else {
            continue;
        };
        let host = &route.status.ingress.iter().find(|ingress| !ingress.host.is_empty()).unwrap_or(&route.spec).host;
        if host.is_empty() || !host.chars().all(|c| c.is_ascii_alphanumeric() || ".-:".contains(c)) {
            return Err(RouteError::InvalidHost { name: name.to_string(), host: host.clone() });
        }
        let bundle = reader.fetch::<ConfigMap>(AUTHORITY.0, AUTHORITY.1).await?;
        let authority = bundle.and_then(|map| map.data.as_ref()?.get("ca-bundle.crt").cloned());
        return Ok(MonitoringRoute { host: host.clone(), authority });
    }
    Err(RouteError::NotFound(routes[0].to_owned()))
}

impl MonitoringRoute {
    /// Points `settings` at the route.
    pub fn endpoint<'a>(&self, settings: HttpEndpoint<'a>, client: &Client) -> Result<HttpEndpoint<'a>, RouteError> {
        if client.token().is_none() && !settings.has_credentials() {
            return Err(RouteError::NoToken { host: self.host.clone() });
        }
        let url = format!("https://{}", self.host).into();
        Ok(HttpEndpoint {
            url,
            cluster_token: client.token().cloned(),
            cluster_authority: self.authority.clone(),
            ..settings
        })
    }
}
