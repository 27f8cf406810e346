//! The fleet's clusters: those listed, then those discovered.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use super::{Document, Findings, Place, entries};
use crate::{
    config::{
        discovery::{self, discover},
        file::{ClusterEntry, DiscoveryEntry},
        fleet::Cluster,
        problem::suggest,
    },
    domain::names::{Labels, is_label_key, is_label_value, label_safe},
    k8s::kubeconfig::{self, Endpoint, Kubeconfigs},
};

pub(super) const LABEL_RULE: &str = "up to 63 letters, digits, `-`, `_` and `.`, with a letter or digit at each end";

pub(super) fn resolve(documents: &[Document<'_>], findings: &mut Findings) -> Vec<Arc<Cluster>> {
    let mut found = Vec::new();
    for (place, entry) in entries(documents, "clusters", |file| &file.clusters) {
        if !findings.is_full() {
            found.push((place.at("name"), listed(&place, entry, findings)));
        }
    }
    let mut known: HashSet<_> = found.iter().map(|(_, cluster)| cluster.endpoint.clone()).collect();
    for (place, DiscoveryEntry::Kubeconfig(entry)) in entries(documents, "discovery", |file| &file.discovery) {
        let place = place.at("kubeconfig");
        check_labels(&place, &entry.labels, findings);
        match discover(entry, &place.document.folder) {
            Ok(clusters) if clusters.is_empty() => findings.warn(&place.at("contexts"), "no context matches"),
            // An earlier entry for the same context wins, which is how one cluster gets labels of its own.
            Ok(clusters) => {
                let new = clusters.into_iter().filter(|cluster| known.insert(cluster.endpoint.clone()));
                found.extend(new.map(|cluster| (place.clone(), cluster)));
            }
            Err(mistake) => findings.refuse(&place.at(mistake.key.unwrap_or_default()), mistake.message),
        }
    }

    let mut names = HashMap::new();
    for (place, cluster) in &found {
        if let Some(first) = names.insert(&cluster.name, place) {
            let message =
                format!("duplicate name: cluster {} is also at {}; rename one of them", cluster.name, first.address());
            findings.refuse(place, message);
        } else if cluster.name.as_str().is_empty() {
            findings
                .refuse(place, format!("the cluster with context {:?} has an empty name", cluster.endpoint.context));
        }
    }
    found.into_iter().map(|(_, cluster)| Arc::new(cluster)).collect()
}

fn listed(place: &Place<'_>, entry: &ClusterEntry, findings: &mut Findings) -> Cluster {
    let name = &entry.name;
    if !is_label_value(name) {
        let fix = format!("write `name: {}`, and give the context under `context`", label_safe(name));
        findings.refuse(&place.at("name"), format!("a cluster's name has {LABEL_RULE}; {fix}"));
    }
    check_labels(place, &entry.labels, findings);
    let mut labels = entry.labels.clone();
    labels.insert("name".into(), name.clone());

    let own = entry.kubeconfig.as_ref().map(|path| vec![discovery::resolve(&place.document.folder, path)]);
    let endpoint = Endpoint {
        kubeconfigs: own.unwrap_or_else(kubeconfig::default_paths),
        context: entry.context.as_ref().unwrap_or(name).clone(),
    };
    let context_key = place.at(if entry.context.is_some() { "context" } else { "name" });
    match Kubeconfigs::read(&endpoint.kubeconfigs) {
        Err(why) => findings.refuse(&place.at("kubeconfig"), why),
        Ok(kubeconfigs) if !kubeconfigs.has_context(&endpoint.context) => {
            let files: Vec<_> = endpoint.kubeconfigs.iter().map(|path| path.to_string_lossy()).collect();
            let fix = suggest(&endpoint.context, &kubeconfigs.context_names());
            findings.refuse(
                &context_key,
                format!("there is no context {:?} in {}; {fix}", endpoint.context, files.join(" or ")),
            );
        }
        Ok(kubeconfigs) => {
            if let Err(why) = kubeconfigs.select(&endpoint.context) {
                findings.refuse(&context_key, why);
            }
        }
    }
    Cluster { name: name.as_str().into(), endpoint, labels }
}

fn check_labels(place: &Place<'_>, labels: &Labels, findings: &mut Findings) {
    for (key, value) in labels {
        let message = if key == "name" {
            "the label `name` is always the cluster's name; use another key".to_owned()
        } else if !is_label_key(key) {
            format!("{key:?} is not a label key, which has {LABEL_RULE}, and perhaps a `domain/` before that")
        } else if !is_label_value(value) {
            format!("{value:?} is not a label value, which has {LABEL_RULE}; try {}", label_safe(value))
        } else {
            continue;
        };
        findings.refuse(&place.at("labels").at(key), message);
    }
}
