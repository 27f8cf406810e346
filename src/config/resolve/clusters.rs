//! The fleet's clusters: those listed, then those discovered.

use std::{
    collections::{HashMap, HashSet},
    path::Path,
    sync::Arc,
};

use super::{Document, Findings, Place, discovered::Discovered, entries};
use crate::{
    config::{
        file::{ClusterEntry, DiscoveryEntry},
        fleet::Cluster,
        known::LoadContext,
    },
    discovery::{hub::HubKind, kubeconfig_files},
    domain::types::names::{Labels, is_label_key, is_label_value, to_label_value},
    k8s::connect::kubeconfig::{self, Endpoint, Kubeconfigs},
    schema::diagnostic::{MAX_DIAGNOSTICS, suggest},
};

pub(super) const LABEL_RULE: &str = "up to 63 letters, digits, `-`, `_` and `.`, with a letter or digit at each end";

pub(super) fn resolve(
    documents: &[Document<'_>],
    known: &LoadContext,
    plugins: &[String],
    findings: &mut Findings,
) -> (Vec<Arc<Cluster>>, Discovered) {
    let (mut clusters, mut names) = (Vec::new(), HashMap::new());
    for (place, entry) in entries(documents, "clusters", |file| &file.clusters) {
        if findings.is_full() {
            break;
        }
        let cluster = listed(&place, entry, findings);
        if let Some(first) = names.insert(cluster.name.clone(), place.at("name")) {
            let message =
                format!("duplicate name: cluster {} is also at {}; rename one of them", cluster.name, first.address());
            findings.refuse(&place.at("name"), message);
        } else if cluster.name.as_str().is_empty() {
            findings.refuse(&place.at("name"), "the cluster has an empty name");
        }
        clusters.push(cluster);
    }

    let (mut discovered, mut found) = (Discovered::default(), Vec::new());
    let mut endpoints: HashSet<_> = clusters.iter().map(|cluster| cluster.endpoint.clone()).collect();
    for (place, entry) in entries(documents, "discovery", |file| &file.discovery) {
        let place = place.at(<&str>::from(entry));
        let new = match entry {
            DiscoveryEntry::Kubeconfig(entry) => discovered.in_kubeconfigs(&place, entry, known, findings),
            DiscoveryEntry::ClusterApi(hub) => {
                discovered.in_hub(&place, (HubKind::ClusterApi, hub), known, plugins, findings)
            }
            DiscoveryEntry::ArgoCd(hub) => discovered.in_hub(&place, (HubKind::ArgoCd, hub), known, plugins, findings),
        };
        for cluster in new {
            // An earlier entry for the same cluster wins, which is how one cluster gets labels of its own.
            let is_listed = cluster.endpoint.secret.is_some() && names.contains_key(&cluster.name);
            if !is_listed && endpoints.insert(cluster.endpoint.clone()) {
                found.push((place.clone(), cluster));
            }
        }
    }

    // Whoever can add a cluster to a hub or a folder must not be able to take another's place, or to stop the fleet.
    let mut counts: HashMap<_, usize> = names.into_keys().map(|name| (name, 1)).collect();
    for (_, cluster) in &found {
        *counts.entry(cluster.name.clone()).or_default() += 1;
    }
    for (place, cluster) in found {
        let name = cluster.name.as_str();
        if counts[name] == 1 && !name.is_empty() {
            clusters.push(cluster);
            continue;
        }
        let why = if name.is_empty() { "an empty name".into() } else { format!("the duplicate name {name:?}") };
        match &cluster.endpoint.secret {
            Some(it) => findings
                .warn(&place, format!("the cluster of Secret {}/{} is left out: it has {why}", it.namespace, it.name)),
            None => findings.refuse_in_check(
                &place,
                format!("the context {:?} is left out: it has {why}", cluster.endpoint.context),
            ),
        }
    }
    (clusters.into_iter().map(Arc::new).collect(), discovered)
}

fn listed(place: &Place<'_>, entry: &ClusterEntry, findings: &mut Findings) -> Cluster {
    let name = &entry.name;
    if !is_label_value(name) {
        let fix = format!("write `name: {}`, and give the context under `context`", to_label_value(name));
        findings.refuse(&place.at("name"), format!("a cluster's name has {LABEL_RULE}; {fix}"));
    }
    check_labels(place, &entry.labels, findings);
    let mut labels = entry.labels.clone();
    labels.insert("name".into(), name.clone());

    let (key, context) = entry.context.as_ref().map_or(("name", name), |context| ("context", context));
    let endpoint = endpoint(place, entry.kubeconfig.as_deref(), context, key, findings);
    Cluster { name: name.as_str().into(), endpoint, labels, is_ephemeral: entry.ephemeral, hold: None }
}

/// `key` is the one that names the context.
pub(super) fn endpoint(
    place: &Place<'_>,
    file: Option<&Path>,
    context: &str,
    key: &str,
    findings: &mut Findings,
) -> Endpoint {
    let own = file.map(|path| vec![kubeconfig_files::resolve(&place.document.folder, path)]);
    let endpoint = Endpoint::new(own.unwrap_or_else(kubeconfig::default_paths), context);
    let context_key = place.at(key);
    match Kubeconfigs::read(&endpoint.kubeconfigs) {
        Err(why) => findings.refuse_in_check(&place.at("kubeconfig"), why),
        Ok(kubeconfigs) if !kubeconfigs.has_context(&endpoint.context) => {
            // A suggestion takes a pass over all contexts.
            if !findings.is_check && findings.warnings.len() >= MAX_DIAGNOSTICS {
                return endpoint;
            }
            let files: Vec<_> = endpoint.kubeconfigs.iter().map(|path| path.to_string_lossy()).collect();
            let fix = suggest(&endpoint.context, &kubeconfigs.context_names());
            findings.refuse_in_check(
                &context_key,
                format!("there is no context {:?} in {}; {fix}", endpoint.context, files.join(" or ")),
            );
        }
        Ok(kubeconfigs) => {
            if let Err(why) = kubeconfigs.select(&endpoint.context) {
                findings.refuse_in_check(&context_key, why);
            }
        }
    }
    endpoint
}

pub(super) fn check_labels(place: &Place<'_>, labels: &Labels, findings: &mut Findings) {
    for (key, value) in labels {
        let message = if key == "name" {
            "the label `name` is always the cluster's name; use another key".to_owned()
        } else if !is_label_key(key) {
            format!("{key:?} is not a label key, which has {LABEL_RULE}, and perhaps a `domain/` before that")
        } else if !is_label_value(value) {
            format!("{value:?} is not a label value, which has {LABEL_RULE}; try {}", to_label_value(value))
        } else {
            continue;
        };
        findings.refuse(&place.at("labels").at(key), message);
    }
}
