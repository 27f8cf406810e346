//! The fleet's clusters: those listed, then those discovered.

use std::{
    collections::{HashMap, HashSet},
    path::Path,
    sync::Arc,
};

use super::{Answers, Document, Findings, Place, entries, selector};
use crate::{
    config::{
        discovery::{self, discover},
        file::{ClusterEntry, DiscoveryEntry, mixed::HubDiscovery},
        fleet::Cluster,
        problem::suggest,
    },
    domain::names::{Labels, is_label_key, is_label_value, is_object_name, label_safe},
    k8s::{
        hub::{Hub, HubSecret, Query, Registered},
        kubeconfig::{self, Endpoint, Kubeconfigs},
    },
};

pub(super) const LABEL_RULE: &str = "up to 63 letters, digits, `-`, `_` and `.`, with a letter or digit at each end";

pub(super) fn resolve(
    documents: &[Document<'_>],
    answers: Option<&Answers>,
    findings: &mut Findings,
) -> (Vec<Arc<Cluster>>, Vec<Query>) {
    let (mut found, mut queries) = (Vec::new(), Vec::new());
    for (place, entry) in entries(documents, "clusters", |file| &file.clusters) {
        if !findings.is_full() {
            found.push((place.at("name"), listed(&place, entry, findings)));
        }
    }
    let mut known: HashSet<_> = found.iter().map(|(_, cluster)| cluster.endpoint.clone()).collect();
    let listed: HashSet<_> = found.iter().map(|(_, cluster)| cluster.name.clone()).collect();
    for (place, entry) in entries(documents, "discovery", |file| &file.discovery) {
        let place = place.at(<&str>::from(entry));
        let entry = match entry {
            DiscoveryEntry::Kubeconfig(entry) => entry,
            DiscoveryEntry::ClusterApi(hub) | DiscoveryEntry::ArgoCd(hub) => {
                let is_argo = matches!(entry, DiscoveryEntry::ArgoCd(_));
                let query = query(&place, hub, if is_argo { Hub::ArgoCd } else { Hub::ClusterApi }, findings);
                let new = registered(&place, hub, &query, answers, findings).into_iter();
                found.extend(new.filter(|it| !listed.contains(&it.name)).map(|cluster| (place.clone(), cluster)));
                queries.push(query);
                continue;
            }
        };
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

    // Whoever can add a cluster to a hub must not be able to take another's place, or to stop the fleet.
    let mut counts = HashMap::<_, usize>::new();
    found.iter().for_each(|(_, cluster)| *counts.entry(cluster.name.clone()).or_default() += 1);
    found.retain(|(place, Cluster { name, endpoint, .. })| {
        let Some(secret) = endpoint.secret.as_ref().filter(|_| counts[name] > 1 || name.as_str().is_empty()) else {
            return true;
        };
        findings.warn(
            place,
            format!(
                "the cluster of Secret {}/{} is left out: the name {:?} is not its alone",
                secret.namespace,
                secret.name,
                name.as_str()
            ),
        );
        false
    });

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
    (found.into_iter().map(|(_, cluster)| Arc::new(cluster)).collect(), queries)
}

fn query(place: &Place<'_>, entry: &HubDiscovery, kind: Hub, findings: &mut Findings) -> Query {
    check_labels(place, &entry.labels, findings);
    if let Some(namespace) = entry.namespace.as_ref().filter(|namespace| !is_object_name(namespace)) {
        findings.refuse(&place.at("namespace"), format!("{namespace:?} is not a namespace's name"));
    }
    let hub = endpoint(place, entry.kubeconfig.as_deref(), &entry.context, "context", findings);
    Query { kind, hub, namespace: entry.namespace.clone() }
}

fn registered(
    place: &Place<'_>,
    entry: &HubDiscovery,
    query: &Query,
    answers: Option<&Answers>,
    findings: &mut Findings,
) -> Vec<Cluster> {
    let wanted = selector(place, entry.selector.as_ref(), findings);
    let Some(Answers { found, plugins }) = answers else {
        findings.warn(place, "the hub is not asked here, so its clusters are left out; `fleetup plan` shows them");
        return Vec::new();
    };
    let found = found.get(query).cloned().unwrap_or_else(|| Err("the fleet file changed while it was read".into()));
    let found = found.inspect_err(|why| findings.refuse(place, why)).unwrap_or_default();
    let cluster = |Registered { name, mut labels, secret }| {
        let name = label_safe(&name);
        labels.extend(entry.labels.clone().into_iter().chain([("name".into(), name.clone())]));
        let secret = Some(HubSecret { plugins: plugins.clone(), ..secret });
        Cluster { name: name.as_str().into(), labels, endpoint: Endpoint { secret, ..query.hub.clone() } }
    };
    let clusters: Vec<_> = found.into_iter().filter(|it| wanted.matches(&it.labels)).map(cluster).collect();
    if clusters.is_empty() {
        findings.warn(place, "the hub has no such cluster");
    }
    clusters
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

    let (key, context) = entry.context.as_ref().map_or(("name", name), |context| ("context", context));
    let endpoint = endpoint(place, entry.kubeconfig.as_deref(), context, key, findings);
    Cluster { name: name.as_str().into(), endpoint, labels }
}

/// `key` is the one that names the context.
fn endpoint(place: &Place<'_>, file: Option<&Path>, context: &str, key: &str, findings: &mut Findings) -> Endpoint {
    let own = file.map(|path| vec![discovery::resolve(&place.document.folder, path)]);
    let endpoint = Endpoint::new(own.unwrap_or_else(kubeconfig::default_paths), context);
    let context_key = place.at(key);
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
    endpoint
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
