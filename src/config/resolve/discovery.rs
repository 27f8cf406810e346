//! Resolves the entries of `discovery` into clusters. A source that cannot be read keeps its cached clusters.

use super::{
    clusters::{resolve_endpoint, validate_labels},
    diagnostics::{DiagnosticCollector, FieldPath},
    parse_selector,
};
use crate::{
    config::{
        file::discovery::{HubDiscovery, KubeconfigDiscovery},
        fleet::Cluster,
        load_context::LoadContext,
    },
    discovery::{
        cache::DiscoveryCache,
        hub::{HubCluster, HubQuery},
        kubeconfig_files::{KubeconfigListing, KubeconfigSearch, MatchedContext},
    },
    domain::types::{
        names::{Labels, is_object_name, to_label_value},
        wait::{Reason, Wait},
    },
    k8s::connect::{
        hub_secret::{HubKind, HubSecret},
        kubeconfig::Endpoint,
    },
};

const UNDISCOVERED: &str = "no store has the clusters of this entry, so they are left out";

/// The results of all discovery entries, other than their clusters.
#[derive(Default)]
pub(super) struct DiscoveryOutcome {
    pub hub_queries: Vec<HubQuery>,
    /// The cache for the next load.
    pub cache: DiscoveryCache,
    pub pending: Vec<PendingDiscovery>,
}

/// A discovery entry whose clusters have never been listed in full.
pub(super) struct PendingDiscovery {
    /// The labels that the entry will give its clusters.
    pub labels: Labels,
    /// Why the clusters are not known yet.
    pub wait: Wait,
}

impl DiscoveryOutcome {
    pub fn discover_in_kubeconfigs(
        &mut self,
        field: &FieldPath<'_>,
        entry: &KubeconfigDiscovery,
        context: &LoadContext,
        diagnostics: &mut DiagnosticCollector,
    ) -> Vec<Cluster> {
        validate_labels(field, &entry.labels, diagnostics);
        let search =
            match KubeconfigSearch::new(entry.path.as_deref(), entry.contexts.as_deref(), &field.document.folder) {
                Ok(search) => search,
                Err(error) => {
                    diagnostics.error(&field.child(error.key.unwrap_or_default()), error.message);
                    return Vec::new();
                }
            };
        let cached = context.discovery_cache.kubeconfigs.get(&search.key());
        let KubeconfigListing { contexts, errors, is_complete } = if diagnostics.is_offline {
            KubeconfigListing { contexts: cached.cloned().unwrap_or_default(), errors: Vec::new(), is_complete: true }
        } else {
            search.list_contexts(cached.map(Vec::as_slice))
        };
        if diagnostics.is_offline && cached.is_none() {
            diagnostics.warn(field, UNDISCOVERED);
            self.pending.push(PendingDiscovery {
                labels: entry.labels.clone(),
                wait: Wait::new(Reason::CheckUnknown, UNDISCOVERED),
            });
            return Vec::new();
        }
        for error in &errors {
            diagnostics.error_if_strict(&field.child("path"), error);
        }
        if !is_complete && let Some(error) = errors.first() {
            let wait = Wait::new(Reason::Unreachable, format!("clusters may be missing from the discovery: {error}"));
            self.pending.push(PendingDiscovery { labels: entry.labels.clone(), wait });
        }
        let matches = search.matching_contexts(&contexts);
        if matches.is_empty() && errors.is_empty() {
            diagnostics.warn(&field.child("contexts"), "no context matches, so this entry adds no cluster");
        }
        if !contexts.is_empty() {
            self.cache.kubeconfigs.insert(search.key(), contexts);
        }
        matches.into_iter().map(|matched| cluster_from_context(matched, entry)).collect()
    }

    pub fn discover_in_hub(
        &mut self,
        field: &FieldPath<'_>,
        kind: HubKind,
        entry: &HubDiscovery,
        context: &LoadContext,
        exec_plugins: &[String],
        diagnostics: &mut DiagnosticCollector,
    ) -> Vec<Cluster> {
        validate_labels(field, &entry.labels, diagnostics);
        if let Some(namespace) = &entry.namespace
            && !is_object_name(namespace)
        {
            diagnostics.error(&field.child("namespace"), format!("{namespace:?} is not a valid namespace name"));
        }
        let selector = parse_selector(field, entry.selector.as_ref(), diagnostics);
        let hub = resolve_endpoint(field, entry.kubeconfig.as_deref(), &entry.context, "context", diagnostics);
        let query = HubQuery { kind, hub: hub.clone(), namespace: entry.namespace.clone() };
        let key = query.key();
        if !self.hub_queries.contains(&query) {
            self.hub_queries.push(query);
        }

        // Cached clusters stay in the fleet, but no upgrade starts in them until the hub confirms them.
        let cached = context.discovery_cache.hubs.get(&key);
        let (hub_clusters, hold) = match context.hub_results.get(&key) {
            Some(Ok(hub_clusters)) => (Some(hub_clusters), None),
            Some(Err(error)) => {
                let message = format!("the hub {} cannot be asked for its clusters: {error}", entry.context);
                diagnostics.warn(field, &message);
                (cached, Some(Wait::new(Reason::Unreachable, message)))
            }
            None if diagnostics.is_offline && cached.is_some() => (cached, None),
            None => {
                let message = format!("the hub {} is being asked for its clusters", entry.context);
                (cached, Some(Wait::new(Reason::InProgress, message)))
            }
        };
        let Some(hub_clusters) = hub_clusters else {
            if diagnostics.is_offline {
                diagnostics.warn(field, UNDISCOVERED);
            } else if diagnostics.is_strict {
                let message =
                    "the hub is not asked by `fleetup check`, so its clusters are left out; `fleetup plan` shows them";
                diagnostics.warn(field, message);
            }
            if let Some(wait) = hold {
                self.pending.push(PendingDiscovery { labels: entry.labels.clone(), wait });
            }
            return Vec::new();
        };
        self.cache.hubs.insert(key, hub_clusters.clone());

        let mut clusters = Vec::new();
        for hub_cluster in hub_clusters.iter().filter(|cluster| selector.matches(&cluster.labels)) {
            let HubCluster { name, mut labels, secret } = hub_cluster.clone();
            let name = to_label_value(&name);
            labels.extend(entry.labels.clone());
            labels.insert("name".into(), name.clone());
            let secret = Some(HubSecret { plugins: exec_plugins.to_vec(), ..secret });
            clusters.push(Cluster {
                name: name.as_str().into(),
                labels: labels.into(),
                endpoint: Endpoint { secret, ..hub.clone() },
                is_ephemeral: entry.ephemeral,
                hold: hold.clone().map(Box::new),
            });
        }
        if clusters.is_empty() {
            diagnostics.warn(field, format!("the hub {} has no cluster that matches this entry", entry.context));
        }
        clusters
    }
}

/// The cluster is named after its context, unless the regular expression has a group `name`.
fn cluster_from_context(matched: MatchedContext, entry: &KubeconfigDiscovery) -> Cluster {
    let mut labels = entry.labels.clone();
    labels.extend(matched.labels);
    let name = labels.entry("name".into()).or_insert_with(|| to_label_value(&matched.endpoint.context)).as_str().into();
    Cluster { name, labels: labels.into(), endpoint: matched.endpoint, is_ephemeral: entry.ephemeral, hold: None }
}
