//! `fleetup rbac`: the Roles and bindings that a fleet file needs in a cluster.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, anyhow, bail};
use serde_json::{Value, json};

use super::{CliError, CliResult, args::RbacArgs, output};
use crate::{
    config::{
        attempt_spec::{AttemptSpec, render_check, render_driver},
        fleet::{Fleet, UpgradeMethod},
        settings::Settings,
    },
    domain::{
        forecast::completion::Completion,
        hooks::template::HookValues,
        types::{
            names::{is_object_name, short_hash, short_list},
            wait::Wait,
        },
    },
    drivers::ManagementAccess,
    hooks::LoadedHooks,
    k8s::{SYSTEM_NAMESPACE, rbac::Permission},
    schema::diagnostic::suggest,
};

const RBAC_GROUP: &str = "rbac.authorization.k8s.io";

/// The permissions needed in each cluster. A management cluster also needs those for the clusters that it manages.
fn permissions_by_cluster(fleet: &Fleet) -> Result<BTreeMap<String, BTreeSet<Permission>>, Wait> {
    let mut needed = BTreeMap::<_, BTreeSet<_>>::new();
    let clusters: BTreeMap<_, _> = fleet.clusters.iter().map(|cluster| (&cluster.name, cluster)).collect();
    for rollout in &fleet.rollouts {
        for cluster in rollout.members.iter().filter_map(|member| clusters.get(&member.id.cluster)) {
            let UpgradeMethod { spec: rollout_spec, driver, checks, hooks, .. } = rollout.method(cluster);
            let values = cluster.template_values(Some(&rollout_spec.version), &rollout_spec.version);
            let checks = checks.iter().map(|check| render_check(check, values)).collect::<Result<_, _>>()?;
            let driver = render_driver(driver, values)?;
            if let Some(ManagementAccess { cluster, permissions }) = driver.driver().management() {
                needed
                    .entry(cluster.to_owned())
                    .or_default()
                    .extend(permissions.into_iter().chain(Permission::identity()));
            }
            let hooks = LoadedHooks::load(hooks, &driver.driver().target().namespace, &cluster.labels)?;
            let for_hooks = hooks.permissions(HookValues::before_start(values))?;
            needed.entry(cluster.name.to_string()).or_default().extend(for_hooks);
            let spec = AttemptSpec {
                endpoint: cluster.endpoint.clone(),
                identity: None,
                management: None,
                driver,
                checks,
                hooks,
            };
            needed.entry(cluster.name.to_string()).or_default().extend(spec.permissions(None));
        }
    }
    Ok(needed)
}

/// The permissions of the named cluster, or, without a name, of all clusters if they need the same.
fn select_permissions(fleet: &Fleet, name: Option<&str>) -> anyhow::Result<BTreeSet<Permission>> {
    let mut by_cluster = permissions_by_cluster(fleet).map_err(|wait| anyhow!(wait.message))?;
    let mut clusters_by_permissions = BTreeMap::<_, Vec<_>>::new();
    for cluster in fleet.clusters.iter().filter(|cluster| name.is_none_or(|name| cluster.name.as_str() == name)) {
        let permissions = by_cluster.remove(cluster.name.as_str()).unwrap_or_default();
        clusters_by_permissions.entry(permissions).or_default().push(&cluster.name);
    }
    if clusters_by_permissions.is_empty() {
        let name = name.unwrap_or_default();
        let known: Vec<_> = fleet.clusters.iter().map(|cluster| cluster.name.as_str()).collect();
        bail!("there is no cluster {name:?}; {}", suggest(name, &known));
    }
    clusters_by_permissions.retain(|permissions, _| !permissions.is_empty());
    if clusters_by_permissions.len() > 1 {
        let examples = short_list(clusters_by_permissions.values().filter_map(|clusters| clusters.first()));
        bail!("the clusters need different permissions, so give --cluster; these differ: {examples}");
    }
    clusters_by_permissions.into_keys().next().context("no rollout selects the cluster, so it needs no permissions")
}

/// The RBAC rules for each namespace. The empty namespace stands for cluster-wide rules.
fn rules_by_namespace(needed: &BTreeSet<Permission>) -> BTreeMap<&str, Vec<Value>> {
    let mut verbs = BTreeMap::<_, BTreeSet<_>>::new();
    for permission in needed.iter().filter(|permission| !needed.iter().any(|other| other.is_wider_than(permission))) {
        verbs
            .entry((permission.namespace.as_str(), &permission.group, &permission.resource, &permission.name))
            .or_default()
            .insert(permission.verb);
    }
    let mut rules = BTreeMap::<_, Vec<_>>::new();
    for ((namespace, group, resource, name), verbs) in verbs {
        let mut rule = if resource.starts_with('/') {
            json!({"nonResourceURLs": [resource], "verbs": verbs})
        } else {
            json!({"apiGroups": [group], "resources": [resource], "verbs": verbs})
        };
        if let Some(name) = name {
            rule["resourceNames"] = json!([name]);
        }
        rules.entry(namespace).or_default().push(rule);
    }
    rules
}

fn manifest(api_version: &str, kind: &str, namespace: &str, name: &str, mut body: Value) -> Value {
    // The merge patch leaves out a namespace that is null.
    let namespace = if namespace.is_empty() { None } else { Some(namespace) };
    let metadata = json!({"name": name, "namespace": namespace});
    json_patch::merge(&mut body, &json!({"apiVersion": api_version, "kind": kind, "metadata": metadata}));
    body
}

fn build_manifests(needed: &BTreeSet<Permission>, args: &RbacArgs) -> anyhow::Result<Vec<Value>> {
    let account = args
        .service_account
        .split_once(':')
        .filter(|(namespace, name)| is_object_name(namespace) && is_object_name(name));
    let (account_namespace, name) =
        account.context("--service-account must be NAMESPACE:NAME, such as kube-system:fleetup")?;
    let (subject, mut manifests) = match &args.user {
        Some(user) => (json!({"apiGroup": RBAC_GROUP, "kind": "User", "name": user}), Vec::new()),
        None => (
            json!({"kind": "ServiceAccount", "namespace": account_namespace, "name": name}),
            vec![manifest("v1", "ServiceAccount", account_namespace, name, json!({}))],
        ),
    };
    // Each identity has its own Roles, so that applying one identity's manifests does not remove another's permissions.
    let name = &match &args.user {
        Some(user) => format!("fleetup-user-{}", short_hash(user)),
        None if account_namespace == SYSTEM_NAMESPACE => name.to_owned(),
        None => format!("{account_namespace}.{name}"),
    };
    for (namespace, rules) in rules_by_namespace(needed) {
        let kind = if namespace.is_empty() { "ClusterRole" } else { "Role" };
        let version = format!("{RBAC_GROUP}/v1");
        let binding = json!({"roleRef": {"apiGroup": RBAC_GROUP, "kind": kind, "name": name}, "subjects": [subject]});
        manifests.push(manifest(&version, kind, namespace, name, json!({"rules": rules})));
        manifests.push(manifest(&version, &format!("{kind}Binding"), namespace, name, binding));
    }
    Ok(manifests)
}

pub async fn rbac(settings: &Settings, args: &RbacArgs) -> CliResult {
    let fleet = settings.discover_fleet().await.map_err(CliError::usage)?;
    let manifests = select_permissions(&fleet, args.cluster.as_deref())
        .and_then(|needed| build_manifests(&needed, args))
        .map_err(CliError::usage)?;
    output::print(serde_saphyr::to_string_multiple(&manifests)?.trim_end())?;
    Ok(Completion::Done)
}
