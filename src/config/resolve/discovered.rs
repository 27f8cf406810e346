//! The clusters that `discovery` adds. A source that cannot be read keeps those that it last had.

use super::{
    Findings, Place,
    clusters::{check_labels, endpoint},
    selector,
};
use crate::{
    config::{
        file::{KubeconfigDiscovery, mixed::HubDiscovery},
        fleet::Cluster,
        known::{DiscoveryCache, LoadContext},
    },
    discovery::{
        hub::{HubCluster, HubKind, HubQuery, HubSecret},
        kubeconfig_files::{self, Search},
    },
    domain::types::{
        names::{Labels, is_object_name, to_label_value},
        wait::{Reason, Wait},
    },
    k8s::connect::kubeconfig::Endpoint,
};

/// What the discovery entries have come to, beside their clusters.
#[derive(Default)]
pub(super) struct Discovered {
    pub queries: Vec<HubQuery>,
    pub listings: DiscoveryCache,
    /// The entries that have never been listed: the labels that their clusters will have, and why there are none yet.
    pub unlisted: Vec<(Labels, Wait)>,
}

impl Discovered {
    pub fn in_kubeconfigs(
        &mut self,
        place: &Place<'_>,
        entry: &KubeconfigDiscovery,
        known: &LoadContext,
        findings: &mut Findings,
    ) -> Vec<Cluster> {
        check_labels(place, &entry.labels, findings);
        let search = match Search::new(entry, &place.document.folder) {
            Ok(search) => search,
            Err(mistake) => {
                findings.refuse(&place.at(mistake.key.unwrap_or_default()), mistake.message);
                return Vec::new();
            }
        };
        let last = known.discovery_cache.kubeconfigs.get(&search.key());
        let kubeconfig_files::Found { contexts, problems, is_complete } = search.run(last.map(Vec::as_slice));
        for problem in &problems {
            findings.refuse_in_check(&place.at("path"), problem);
        }
        if let (false, Some(problem)) = (is_complete, problems.first()) {
            let message = format!("clusters may be missing from the discovery: {problem}");
            self.unlisted.push((entry.labels.clone(), Wait::new(Reason::Unreachable, message)));
        }
        let clusters = search.clusters(&contexts);
        if clusters.is_empty() && problems.is_empty() {
            findings.warn(&place.at("contexts"), "no context matches");
        }
        if !contexts.is_empty() {
            self.listings.kubeconfigs.insert(search.key(), contexts);
        }
        clusters
    }

    pub fn in_hub(
        &mut self,
        place: &Place<'_>,
        (kind, entry): (HubKind, &HubDiscovery),
        known: &LoadContext,
        plugins: &[String],
        findings: &mut Findings,
    ) -> Vec<Cluster> {
        check_labels(place, &entry.labels, findings);
        if let Some(namespace) = entry.namespace.as_ref().filter(|namespace| !is_object_name(namespace)) {
            findings.refuse(&place.at("namespace"), format!("{namespace:?} is not a namespace's name"));
        }
        let wanted = selector(place, entry.selector.as_ref(), findings);
        let hub = endpoint(place, entry.kubeconfig.as_deref(), &entry.context, "context", findings);
        let query = HubQuery { kind, hub: hub.clone(), namespace: entry.namespace.clone() };
        let key = query.key();
        if !self.queries.contains(&query) {
            self.queries.push(query);
        }

        let last = known.discovery_cache.hubs.get(&key);
        let (listing, hold) = match known.hub_results.get(&key) {
            Some(Ok(listing)) => (Some(listing), None),
            Some(Err(why)) => {
                let message = format!("the hub {} cannot be asked for its clusters: {why}", entry.context);
                findings.warn(place, &message);
                (last, Some(Wait::new(Reason::Unreachable, message)))
            }
            None => (last, Some(Wait::new(Reason::InProgress, format!("the hub {} is being asked", entry.context)))),
        };
        let Some(listing) = listing else {
            if findings.is_check {
                findings
                    .warn(place, "the hub is not asked here, so its clusters are left out; `fleetup plan` shows them");
            }
            self.unlisted.extend(hold.map(|wait| (entry.labels.clone(), wait)));
            return Vec::new();
        };
        self.listings.hubs.insert(key, listing.clone());
        let cluster = |HubCluster { name, mut labels, secret }| {
            let name = to_label_value(&name);
            labels.extend(entry.labels.clone().into_iter().chain([("name".into(), name.clone())]));
            let secret = Some(HubSecret { plugins: plugins.to_vec(), ..secret });
            Cluster {
                name: name.as_str().into(),
                labels,
                endpoint: Endpoint { secret, ..hub.clone() },
                is_ephemeral: entry.ephemeral,
                hold: hold.clone().map(Box::new),
            }
        };
        let clusters: Vec<_> = listing.iter().filter(|it| wanted.matches(&it.labels)).cloned().map(cluster).collect();
        if clusters.is_empty() {
            findings.warn(place, "the hub has no such cluster");
        }
        clusters
    }
}
