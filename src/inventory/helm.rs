//! Helm releases, from their Secrets. Only the chart's name and versions are kept, and no value.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::Secret;
use kube::{ResourceExt, api::ListParams};

use super::list;
use crate::{
    api::inventory::InventoryComponent,
    domain::types::wait::one_line,
    drivers::workload::helm::chart_in_secret,
    k8s::{client::Client, error::ApiError},
};

/// Each Secret may hold 1 MiB.
const PAGE_SIZE: u32 = 20;

/// One revision of a release.
struct ListedRevision {
    number: u32,
    status: String,
    component: InventoryComponent,
}

pub async fn read(client: &Client) -> Result<Vec<InventoryComponent>, ApiError> {
    let parameters = ListParams::default().labels("owner=helm,status!=superseded").limit(PAGE_SIZE);
    let mut releases = BTreeMap::<_, Vec<_>>::new();
    list::for_each(client, "/api/v1/secrets", parameters, |secret: Secret| {
        if let Some(revision) = revision(&secret) {
            let key = (revision.component.namespace.clone(), revision.component.name.clone());
            releases.entry(key).or_default().push(revision);
        }
    })
    .await?;
    Ok(releases.into_values().filter_map(release).collect())
}

fn revision(secret: &Secret) -> Option<ListedRevision> {
    let label = |key: &str| secret.labels().get(key).map(|value| one_line(value));
    let mut component = InventoryComponent {
        kind: "HelmRelease".into(),
        namespace: one_line(&secret.namespace()?),
        name: label("name")?,
        version: "unknown".into(),
        ..InventoryComponent::default()
    };
    if let Some(chart) = chart_in_secret(secret) {
        component.version = one_line(&chart.version);
        component.software = one_line(&chart.name);
        component.chart = Some(one_line(&chart.name));
        component.app_version = chart.app_version.as_deref().map(one_line);
    }
    Some(ListedRevision { number: label("version")?.parse().ok()?, status: label("status")?, component })
}

/// A release has the version of its deployed revision, and the status of its latest one.
fn release(mut revisions: Vec<ListedRevision>) -> Option<InventoryComponent> {
    revisions.sort_by_key(|revision| revision.number);
    let latest = revisions.last().filter(|latest| latest.status != "uninstalled")?;
    let component = match revisions.iter().rfind(|revision| revision.status == "deployed") {
        Some(deployed) => deployed.component.clone(),
        None => InventoryComponent { version: "none".into(), app_version: None, ..latest.component.clone() },
    };
    Some(InventoryComponent { status: Some(latest.status.clone()), ..component })
}
