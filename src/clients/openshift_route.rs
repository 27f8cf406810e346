//! OpenShift's own monitoring, as its routes show it to the outside.

use k8s_openapi::api::core::v1::ConfigMap;

use super::Web;
use crate::k8s::{
    client::Client,
    rbac::Permission,
    read::Reader,
    resources::custom::{custom_resource, parts},
};

const MONITORING: &str = "openshift-monitoring";
const AUTHORITY: (&str, &str) = ("openshift-config-managed", "default-ingress-cert");
pub const PROMETHEUS: &[&str] = &["thanos-querier", "prometheus-k8s"];
pub const ALERTMANAGER: &[&str] = &["alertmanager-main"];

custom_resource!(Route("route.openshift.io", "v1", "routes") { spec: Host, status: RouteStatus });

parts! {
    Host { host: String }
    RouteStatus { ingress: Vec<Host> }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Entrance {
    host: String,
    /// The router's certificate need not chain to the kubeconfig's authority.
    authority: Option<String>,
}

pub fn permissions(routes: &[&str]) -> Vec<Permission> {
    let route = Permission::each(&["get"], "route.openshift.io", "routes", MONITORING);
    let authority = Permission::each(&["get"], "", "configmaps", AUTHORITY.0);
    // The proxy behind the route asks for these.
    let (verbs, resource, name) = match routes == ALERTMANAGER {
        true => (&["get", "create", "delete"][..], "alertmanagers/api", "main"),
        false => (&["get"][..], "prometheuses/api", "k8s"),
    };
    let behind = Permission::on(name, Permission::each(verbs, "monitoring.coreos.com", resource, MONITORING));
    let others = routes[1..].iter().flat_map(|name| Permission::on(name, route.clone()));
    let optional = Permission::optional(behind.chain(others));
    Permission::on(routes[0], route).chain(Permission::on(AUTHORITY.1, authority)).chain(optional).collect()
}

/// By the first of these routes that exists.
pub async fn find(reader: &mut Reader, routes: &[&str]) -> Result<Entrance, String> {
    for name in routes {
        let Some(route) = reader.fetch::<Route>(MONITORING, name).await.map_err(|error| error.to_string())? else {
            continue;
        };
        let host = &route.status.ingress.iter().find(|it| !it.host.is_empty()).unwrap_or(&route.spec).host;
        if host.is_empty() || !host.chars().all(|c| c.is_ascii_alphanumeric() || ".-:".contains(c)) {
            return Err(format!("route {MONITORING}/{name} has the host {host:?}, which is none"));
        }
        let bundle = reader.fetch::<ConfigMap>(AUTHORITY.0, AUTHORITY.1).await.map_err(|error| error.to_string())?;
        let authority = bundle.and_then(|map| map.data.as_ref()?.get("ca-bundle.crt").cloned());
        return Ok(Entrance { host: host.clone(), authority });
    }
    Err(format!("this cluster has no OpenShift route {MONITORING}/{}", routes[0]))
}

impl Entrance {
    /// Points `web` at the route.
    pub fn open<'a>(&self, web: Web<'a>, client: &Client) -> Result<Web<'a>, String> {
        if client.token().is_none() && !web.has_credentials() {
            return Err(format!(
                "{} takes only a bearer token, and the kubeconfig has none; use a ServiceAccount's",
                self.host
            ));
        }
        let url = format!("https://{}", self.host).into();
        Ok(Web { url, cluster_token: client.token().cloned(), cluster_authority: self.authority.clone(), ..web })
    }
}
