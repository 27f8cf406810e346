//! The text of `fleetup inventory`.

use std::collections::BTreeMap;

use jiff::{Timestamp, tz::TimeZone};

use super::{count, format_time, join_nonempty, or_empty, table};
use crate::{
    api::inventory::{ClusterInventory, Inventory},
    domain::types::{names::short_list, wait::one_line},
};

fn end_of_life(cluster: &ClusterInventory, now: Timestamp) -> String {
    match cluster.end_of_life {
        None => "unknown".into(),
        Some(date) if date <= now.to_zoned(TimeZone::UTC).date() => format!("{date} (ended)"),
        Some(date) => date.to_string(),
    }
}

fn clusters(inventory: &Inventory, now: Timestamp) -> String {
    let rows = inventory.clusters.iter().map(|cluster| {
        let kubelets = cluster.kubelets.iter().map(|(version, nodes)| format!("{version} ({nodes})"));
        let last_seen = cluster.last_seen.map_or("never".into(), format_time);
        [
            cluster.name.to_string(),
            or_empty(cluster.kubernetes.as_ref()),
            join_nonempty([&cluster.distribution, &or_empty(cluster.distribution_version.as_ref())], " "),
            kubelets.collect::<Vec<_>>().join(", "),
            end_of_life(cluster, now),
            if cluster.reachable { last_seen } else { format!("{last_seen} (unreachable)") },
        ]
    });
    table(["CLUSTER", "KUBERNETES", "DISTRIBUTION", "KUBELETS", "END OF LIFE", "LAST SEEN"], rows)
}

/// A row for each version of each component.
fn components(inventory: &Inventory) -> Option<String> {
    let mut clusters_by_version = BTreeMap::<_, Vec<_>>::new();
    for cluster in &inventory.clusters {
        for component in &cluster.components {
            let version = match component.status.as_ref().filter(|status| *status != "deployed") {
                Some(status) => format!("{} ({status})", component.version),
                None => component.version.clone(),
            };
            let key = (component.key(), &component.lags_behind, version);
            clusters_by_version.entry(key).or_default().push(&cluster.name);
        }
    }
    if clusters_by_version.is_empty() {
        return None;
    }
    let rows = clusters_by_version.into_iter().map(|((key, lags_behind, version), clusters)| {
        let (kind, namespace, name, software) = key;
        let is_everywhere = clusters.len() == inventory.clusters.len() && clusters.len() > 1;
        let clusters = if is_everywhere { format!("all {}", clusters.len()) } else { short_list(clusters) };
        [kind.into(), namespace.into(), name.into(), software.into(), version, or_empty(lags_behind.as_ref()), clusters]
    });
    Some(table(["KIND", "NAMESPACE", "NAME", "IMAGE OR CHART", "VERSION", "LAGS BEHIND", "CLUSTERS"], rows))
}

fn notes(inventory: &Inventory) -> Option<String> {
    let mut lines = Vec::new();
    let mut forbidden = BTreeMap::<_, Vec<_>>::new();
    for cluster in &inventory.clusters {
        if !cluster.reachable {
            lines.push(format!("{} is unreachable: {}", cluster.name, cluster.message));
        }
        for unread in &cluster.unread {
            if unread.forbidden {
                forbidden.entry(&unread.kind).or_default().push(&cluster.name);
            } else {
                lines.push(format!("{} were not read in {}: {}", unread.kind, cluster.name, unread.message));
            }
        }
    }
    for (kind, clusters) in &forbidden {
        lines.push(format!(
            "Not allowed to read {kind} in {}: {}",
            count(clusters.len(), "cluster"),
            short_list(clusters)
        ));
    }
    if !forbidden.is_empty() {
        let advice = "`fleetup rbac --inventory` prints the role that the inventory needs. Helm releases also need its \
                      flag --read-all-secrets.";
        lines.push(advice.into());
    }
    if let Some(known_on) = inventory.clusters.iter().filter_map(|cluster| cluster.end_of_life_known_on).min() {
        lines.push(format!("End of life is the end of the vendor's standard support, as known on {known_on}."));
    }
    (!lines.is_empty()).then(|| lines.iter().map(|line| one_line(line)).collect::<Vec<_>>().join("\n"))
}

pub fn inventory(inventory: &Inventory, now: Timestamp) -> String {
    let blocks = [Some(clusters(inventory, now)), components(inventory), notes(inventory)];
    blocks.into_iter().flatten().collect::<Vec<_>>().join("\n\n")
}
