//! Resolves the fleet's clusters: first the listed clusters, then the discovered clusters.

use std::{
    collections::{HashMap, HashSet},
    path::Path,
    sync::Arc,
};

use super::{
    FleetDocument,
    diagnostics::{DiagnosticCollector, FieldPath, LABEL_SYNTAX, duplicate_name_message},
    discovery::DiscoveryOutcome,
    entries,
};
use crate::{
    config::{
        file::{ClusterEntry, discovery::DiscoveryEntry},
        fleet::Cluster,
        load_context::LoadContext,
    },
    domain::types::names::{ClusterName, Labels, is_label_key, is_label_value, to_label_value},
    k8s::connect::{
        hub_secret::HubKind,
        kubeconfig::{self, Endpoint, Kubeconfigs},
    },
    schema::{
        diagnostic::{MAX_DIAGNOSTICS, suggest},
        paths::resolve_path,
    },
};

pub(super) fn resolve(
    documents: &[FleetDocument<'_>],
    context: &LoadContext,
    exec_plugins: &[String],
    diagnostics: &mut DiagnosticCollector,
) -> (Vec<Arc<Cluster>>, DiscoveryOutcome) {
    let mut clusters = resolve_listed(documents, diagnostics);
    let listed_names: HashSet<_> = clusters.iter().map(|cluster| cluster.name.clone()).collect();
    let mut endpoints: HashSet<_> = clusters.iter().map(|cluster| cluster.endpoint.clone()).collect();

    let mut outcome = DiscoveryOutcome::default();
    let mut discovered = Vec::new();
    for (field, entry) in entries(documents, "discovery", |file| &file.discovery) {
        let field = field.child(<&str>::from(entry));
        let found = match entry {
            DiscoveryEntry::Kubeconfig(entry) => outcome.discover_in_kubeconfigs(&field, entry, context, diagnostics),
            DiscoveryEntry::ClusterApi(entry) => {
                outcome.discover_in_hub(&field, HubKind::ClusterApi, entry, context, exec_plugins, diagnostics)
            }
            DiscoveryEntry::ArgoCd(entry) => {
                outcome.discover_in_hub(&field, HubKind::ArgoCd, entry, context, exec_plugins, diagnostics)
            }
        };
        for cluster in found {
            // An earlier entry for the same cluster wins. That lets a user give one cluster labels of its own.
            let is_listed_hub_cluster = cluster.endpoint.secret.is_some() && listed_names.contains(&cluster.name);
            if !is_listed_hub_cluster && endpoints.insert(cluster.endpoint.clone()) {
                discovered.push((field.clone(), cluster));
            }
        }
    }
    clusters.extend(keep_uniquely_named(discovered, listed_names, diagnostics));
    (reuse_unchanged(clusters, &context.known_clusters), outcome)
}

/// The stored record of a cluster shares its labels with the fleet in force, so a new copy would double their memory.
fn reuse_unchanged(clusters: Vec<Cluster>, known: &[Arc<Cluster>]) -> Vec<Arc<Cluster>> {
    let by_name: HashMap<_, _> = known.iter().map(|cluster| (&cluster.name, cluster)).collect();
    let reuse = |cluster: Cluster| match by_name.get(&cluster.name) {
        Some(&known) if **known == cluster => known.clone(),
        Some(_) | None => Arc::new(cluster),
    };
    clusters.into_iter().map(reuse).collect()
}

fn resolve_listed(documents: &[FleetDocument<'_>], diagnostics: &mut DiagnosticCollector) -> Vec<Cluster> {
    let mut clusters = Vec::new();
    let mut name_fields = HashMap::new();
    for (field, entry) in entries(documents, "clusters", |file| &file.clusters) {
        if diagnostics.is_full() {
            break;
        }
        clusters.push(resolve_cluster(&field, entry, diagnostics));
        if let Some(other) = name_fields.insert(&entry.name, field.child("name")) {
            diagnostics.error(&field.child("name"), duplicate_name_message("cluster", &entry.name, &other));
        } else if entry.name.is_empty() {
            diagnostics.error(&field.child("name"), "the cluster has an empty name; give it a name");
        }
    }
    clusters
}

/// Leaves out each discovered cluster whose name is empty or not unique, without failing the load.
///
/// Someone who can add a cluster to a hub or a folder must not be able to replace another cluster, or stop the fleet.
fn keep_uniquely_named(
    discovered: Vec<(FieldPath<'_>, Cluster)>,
    listed_names: HashSet<ClusterName>,
    diagnostics: &mut DiagnosticCollector,
) -> Vec<Cluster> {
    let mut name_counts: HashMap<_, usize> = listed_names.into_iter().map(|name| (name, 1)).collect();
    for (_, cluster) in &discovered {
        *name_counts.entry(cluster.name.clone()).or_default() += 1;
    }
    let mut kept = Vec::new();
    for (field, cluster) in discovered {
        let name = cluster.name.as_str();
        if name_counts[name] == 1 && !name.is_empty() {
            kept.push(cluster);
            continue;
        }
        let reason =
            if name.is_empty() { "empty cluster name".into() } else { format!("duplicate cluster name {name:?}") };
        if let Some(secret) = &cluster.endpoint.secret {
            let message = format!("the cluster of Secret {}/{} is left out: {reason}", secret.namespace, secret.name);
            diagnostics.warn(&field, message);
        } else {
            let message = format!("the context {:?} is left out: {reason}", cluster.endpoint.context);
            diagnostics.error_if_strict(&field, message);
        }
    }
    kept
}

fn resolve_cluster(field: &FieldPath<'_>, entry: &ClusterEntry, diagnostics: &mut DiagnosticCollector) -> Cluster {
    let name = &entry.name;
    if !is_label_value(name) {
        let fix = format!("write `name: {}`, and give the context under `context`", to_label_value(name));
        diagnostics.error(&field.child("name"), format!("a cluster's name must have {LABEL_SYNTAX}; {fix}"));
    }
    validate_labels(field, &entry.labels, diagnostics);
    let mut labels = entry.labels.clone();
    labels.insert("name".into(), name.clone());

    let kubeconfig = entry.kubeconfig.as_deref();
    let endpoint = match &entry.context {
        Some(context) => resolve_endpoint(field, kubeconfig, context, "context", diagnostics),
        None => resolve_endpoint(field, kubeconfig, name, "name", diagnostics),
    };
    Cluster { name: name.as_str().into(), endpoint, labels: labels.into(), is_ephemeral: entry.ephemeral, hold: None }
}

/// Builds an endpoint, and checks that its context is usable. `context_key` is the key that gave the context's name.
pub(super) fn resolve_endpoint(
    field: &FieldPath<'_>,
    kubeconfig: Option<&Path>,
    context: &str,
    context_key: &str,
    diagnostics: &mut DiagnosticCollector,
) -> Endpoint {
    let files = match kubeconfig {
        Some(path) => vec![resolve_path(&field.document.folder, path)],
        None => kubeconfig::default_paths(),
    };
    let endpoint = Endpoint::new(files, context);
    if diagnostics.is_offline {
        return endpoint;
    }
    let context_field = field.child(context_key);
    match Kubeconfigs::read(&endpoint.kubeconfigs) {
        Err(error) => diagnostics.error_if_strict(&field.child("kubeconfig"), error),
        Ok(kubeconfigs) if !kubeconfigs.has_context(context) => {
            // A suggestion costs a pass over all contexts, so none is made for a warning that would be dropped.
            if !diagnostics.is_strict && diagnostics.warnings.len() >= MAX_DIAGNOSTICS {
                return endpoint;
            }
            let files: Vec<_> = endpoint.kubeconfigs.iter().map(|path| path.to_string_lossy()).collect();
            let fix = suggest(context, &kubeconfigs.context_names());
            let message = format!("there is no context {context:?} in {}; {fix}", files.join(" or "));
            diagnostics.error_if_strict(&context_field, message);
        }
        Ok(kubeconfigs) => {
            if let Err(error) = kubeconfigs.select(context) {
                diagnostics.error_if_strict(&context_field, error);
            }
        }
    }
    endpoint
}

pub(super) fn validate_labels(field: &FieldPath<'_>, labels: &Labels, diagnostics: &mut DiagnosticCollector) {
    for (key, value) in labels {
        let message = if key == "name" {
            "the label `name` is always the cluster's name; use another key".to_owned()
        } else if !is_label_key(key) {
            format!("{key:?} is not a label key; use {LABEL_SYNTAX}, after an optional `domain/` prefix")
        } else if !is_label_value(value) {
            format!("{value:?} is not a label value, which has {LABEL_SYNTAX}; try {}", to_label_value(value))
        } else {
            continue;
        };
        diagnostics.error(&field.child("labels").child(key), message);
    }
}
