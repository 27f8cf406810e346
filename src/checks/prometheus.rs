//! Which Prometheus a check asks: the one at its `url`, or else the cluster's own.

use crate::{
    clients::{HttpEndpoint, openshift_route},
    k8s::{rbac::Permission, read::Reader},
    schema::text::Text,
};

pub fn permissions(url: Option<&Text>) -> Vec<Permission> {
    if url.is_some() { Vec::new() } else { openshift_route::permissions(openshift_route::PROMETHEUS) }
}

pub async fn locate<'a>(
    url: Option<&Text>,
    web: HttpEndpoint<'a>,
    reader: &mut Reader,
) -> Result<HttpEndpoint<'a>, String> {
    if url.is_some() {
        return Ok(web);
    }
    let entrance = openshift_route::find(reader, openshift_route::PROMETHEUS)
        .await
        .map_err(|why| format!("it has no `url`, and {why}"))?;
    entrance.endpoint(web, reader.client()).map_err(|error| error.to_string())
}
