//! `fleetup rbac`: the Roles and bindings that a fleet file needs in a cluster.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, anyhow, ensure};
use serde_json::{Value, json};

use super::{CliError, CliResult, args::RbacArgs, output};
use crate::{
    config::{
        fleet::{Fleet, UpgradeMethod},
        job::{AttemptSpec, render_check, render_driver},
        settings::Settings,
    },
    domain::{
        forecast::completion::Completion,
        types::{
            names::{is_object_name, short_hash, short_list},
            wait::Wait,
        },
    },
    drivers::ManagementAccess,
    k8s::{SYSTEM_NAMESPACE, rbac::Permission},
    schema::diagnostic::suggest,
};

const GROUP: &str = "rbac.authorization.k8s.io";

/// By cluster. A management cluster also needs what is done there for others.
fn needs(fleet: &Fleet) -> Result<BTreeMap<String, BTreeSet<Permission>>, Wait> {
    let mut needed = BTreeMap::<_, BTreeSet<_>>::new();
    let clusters: BTreeMap<_, _> = fleet.clusters.iter().map(|cluster| (&cluster.name, cluster)).collect();
    for rollout in &fleet.rollouts {
        for cluster in rollout.members.iter().filter_map(|member| clusters.get(&member.id.cluster)) {
            let UpgradeMethod { spec: rules, driver, checks, .. } = rollout.method(cluster);
            let values = cluster.template_values(Some(&rules.version), &rules.version);
            let checks = checks.iter().map(|check| render_check(check, values)).collect::<Result<_, _>>()?;
            let driver = render_driver(driver, values)?;
            if let Some(ManagementAccess { cluster, permissions }) = driver.driver().management() {
                needed
                    .entry(cluster.to_owned())
                    .or_default()
                    .extend(permissions.into_iter().chain(Permission::identity()));
            }
            let job =
                AttemptSpec { endpoint: cluster.endpoint.clone(), identity: None, management: None, driver, checks };
            needed.entry(cluster.name.to_string()).or_default().extend(job.permissions(None));
        }
    }
    Ok(needed)
}

fn choose(fleet: &Fleet, name: Option<&str>) -> anyhow::Result<BTreeSet<Permission>> {
    let (mut kinds, mut needs) = (BTreeMap::<_, Vec<_>>::new(), needs(fleet).map_err(|wait| anyhow!(wait.message))?);
    for cluster in fleet.clusters.iter().filter(|cluster| name.is_none_or(|name| cluster.name.as_str() == name)) {
        kinds.entry(needs.remove(cluster.name.as_str()).unwrap_or_default()).or_default().push(&cluster.name);
    }
    let known: Vec<_> = fleet.clusters.iter().map(|cluster| cluster.name.as_str()).collect();
    ensure!(
        !kinds.is_empty(),
        "there is no cluster {:?}; {}",
        name.unwrap_or_default(),
        suggest(name.unwrap_or_default(), &known)
    );
    kinds.retain(|needed, _| !needed.is_empty());
    let examples = short_list(kinds.values().filter_map(|clusters| clusters.first()));
    ensure!(kinds.len() <= 1, "the clusters do not all need the same, so give --cluster; these differ: {examples}");
    kinds.into_keys().next().context("no rollout selects it, so it needs nothing")
}

/// By namespace, where the empty one is the whole cluster.
fn rules(needed: &BTreeSet<Permission>) -> BTreeMap<&str, Vec<Value>> {
    let mut verbs = BTreeMap::<_, BTreeSet<_>>::new();
    for it in needed.iter().filter(|it| !needed.iter().any(|other| other.is_wider_than(it))) {
        verbs.entry((it.namespace.as_str(), &it.group, &it.resource, &it.name)).or_default().insert(it.verb);
    }
    let mut rules = BTreeMap::<_, Vec<_>>::new();
    for ((namespace, group, resource, name), verbs) in verbs {
        let mut rule = match resource.starts_with('/') {
            true => json!({"nonResourceURLs": [resource], "verbs": verbs}),
            false => json!({"apiGroups": [group], "resources": [resource], "verbs": verbs}),
        };
        json_patch::merge(&mut rule, &json!({"resourceNames": name.as_ref().map(|name| [name])}));
        rules.entry(namespace).or_default().push(rule);
    }
    rules
}

fn manifest(api_version: &str, kind: &str, namespace: &str, name: &str, mut body: Value) -> Value {
    let metadata = json!({"name": name, "namespace": Some(namespace).filter(|it| !it.is_empty())});
    json_patch::merge(&mut body, &json!({"apiVersion": api_version, "kind": kind, "metadata": metadata}));
    body
}

fn manifests(needed: &BTreeSet<Permission>, args: &RbacArgs) -> anyhow::Result<Vec<Value>> {
    let account = args
        .service_account
        .split_once(':')
        .filter(|(namespace, name)| is_object_name(namespace) && is_object_name(name));
    let (home, name) = account.context("--service-account is NAMESPACE:NAME, such as kube-system:fleetup")?;
    let (subject, mut all) = match &args.user {
        Some(user) => (json!({"apiGroup": GROUP, "kind": "User", "name": user}), Vec::new()),
        None => (
            json!({"kind": "ServiceAccount", "namespace": home, "name": name}),
            vec![manifest("v1", "ServiceAccount", home, name, json!({}))],
        ),
    };
    // Each identity has Roles of its own, so that applying those of one takes nothing from another.
    let name = &match &args.user {
        Some(user) => format!("fleetup-user-{}", short_hash(user)),
        None if home == SYSTEM_NAMESPACE => name.to_owned(),
        None => format!("{home}.{name}"),
    };
    for (namespace, rules) in rules(needed) {
        let (kind, version) = (if namespace.is_empty() { "ClusterRole" } else { "Role" }, format!("{GROUP}/v1"));
        let binding = json!({"roleRef": {"apiGroup": GROUP, "kind": kind, "name": name}, "subjects": [subject]});
        all.push(manifest(&version, kind, namespace, name, json!({"rules": rules})));
        all.push(manifest(&version, &format!("{kind}Binding"), namespace, name, binding));
    }
    Ok(all)
}

pub async fn rbac(settings: &Settings, args: &RbacArgs) -> CliResult {
    let fleet = settings.discover_fleet().await.map_err(CliError::usage)?;
    let all =
        choose(&fleet, args.cluster.as_deref()).and_then(|needed| manifests(&needed, args)).map_err(CliError::usage)?;
    output::print(serde_saphyr::to_string_multiple(&all)?.trim_end())?;
    Ok(Completion::Done)
}
