//! Gauges for the inventory. They are computed once for each reading of the clusters.

use std::collections::BTreeMap;

use jiff::tz::TimeZone;

use super::encoder::{Family, unix_seconds};
use crate::api::inventory::Inventory;

/// A fleet whose workloads have a name of their own in each cluster must not flood Prometheus.
const MAX_COMPONENT_SERIES: usize = 10_000;

pub fn families(inventory: &Inventory) -> Vec<Family> {
    let by_cluster = |name, more: &[&'static str], help| Family::gauge(name, &[&["cluster"], more].concat(), help);
    let mut info = by_cluster("cluster_info", &["kubernetes", "distribution"], "1, with the cluster's Kubernetes.");
    let mut end_of_life = by_cluster(
        "cluster_end_of_life_timestamp_seconds",
        &[],
        "When the vendor's standard support for the cluster's Kubernetes ends. Absent if that is not known.",
    );
    let mut last_seen =
        by_cluster("inventory_last_seen_timestamp_seconds", &[], "When the inventory last read the cluster.");
    let mut lagging =
        by_cluster("inventory_lagging_components", &[], "Components of which another cluster has a later version.");
    let mut unread = by_cluster("inventory_unread_kinds", &[], "Kinds of objects that the inventory could not read.");
    let mut cluster_counts = BTreeMap::<_, u32>::new();
    for cluster in &inventory.clusters {
        let Some((kubernetes, seen_at)) = cluster.kubernetes.as_ref().zip(cluster.last_seen) else { continue };
        let name = cluster.name.as_str();
        info.set(&[name, kubernetes, &cluster.distribution], 1);
        last_seen.set(&[name], unix_seconds(seen_at));
        if let Some(Ok(end)) = cluster.end_of_life.map(|date| date.to_zoned(TimeZone::UTC)) {
            end_of_life.set(&[name], unix_seconds(end.timestamp()));
        }
        let lagging_components = cluster.components.iter().filter(|component| component.lags_behind.is_some());
        lagging.set(&[name], lagging_components.count() as f64);
        unread.set(&[name], cluster.unread.len() as f64);
        for component in &cluster.components {
            *cluster_counts
                .entry((component.key(), &component.version, component.lags_behind.is_some()))
                .or_default() += 1;
        }
    }

    let labels = ["kind", "namespace", "name", "software", "version", "lagging"];
    let mut components =
        Family::gauge("inventory_clusters", &labels, "Clusters that have this version of the component.");
    let mut cluster_counts = Vec::from_iter(cluster_counts);
    cluster_counts.sort_by_key(|((.., is_lagging), count)| std::cmp::Reverse((*is_lagging, *count)));
    for (((kind, namespace, name, software), version, is_lagging), count) in
        cluster_counts.into_iter().take(MAX_COMPONENT_SERIES)
    {
        components.set(&[kind, namespace, name, software, version, &is_lagging.to_string()], count);
    }
    vec![info, end_of_life, last_seen, lagging, unread, components]
}
