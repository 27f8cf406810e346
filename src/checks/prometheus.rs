//! Which Prometheus a check asks: the one at its `url`, or else the cluster's own.

use crate::{
    config::text::Text,
    k8s::{access::Permission, reader::Reader},
    web::{Web, route},
};

pub fn permissions(url: Option<&Text>) -> Vec<Permission> {
    if url.is_some() { Vec::new() } else { route::permissions(route::PROMETHEUS) }
}

pub async fn locate<'a>(url: Option<&Text>, web: Web<'a>, reader: &mut Reader) -> Result<Web<'a>, String> {
    if url.is_some() {
        return Ok(web);
    }
    let entrance = route::find(reader, route::PROMETHEUS).await.map_err(|why| format!("it has no `url`, and {why}"))?;
    entrance.open(web, reader.client())
}
