//! `fleetup rbac`: the Roles and bindings that a fleet file needs in a cluster.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use anyhow::{Context, anyhow, bail};
use futures::{StreamExt, stream};
use jiff::Timestamp;
use serde_json::{Value, json};

use super::{CliError, CliResult, args::RbacArgs, choices::SourceReads, logging, output};
use crate::{
    config::{
        attempt_spec::{AttemptSpec, render_check, render_driver},
        fleet::{Cluster, Fleet, UpgradeMethod},
        settings::Settings,
    },
    domain::{
        events::state::State,
        forecast::completion::Completion,
        hooks::template::HookValues,
        schedule::time_after,
        types::{
            names::{is_object_name, short_hash, short_list},
            version::Version,
            wait::Wait,
        },
    },
    drivers::DriverSpec,
    hooks::LoadedHooks,
    inventory,
    k8s::{SYSTEM_NAMESPACE, connection::Connection, rbac::Permission, read::Reader},
    metrics::daemon::DaemonMetrics,
    schema::diagnostic::suggest,
};

const RBAC_GROUP: &str = "rbac.authorization.k8s.io";

/// The most clusters that are read at once.
const MAX_CONCURRENT_CLUSTERS: usize = 16;

/// The permissions needed in each cluster. A management cluster also needs those for the clusters that it manages.
/// With `only`, no chart is rendered for any other cluster.
async fn permissions_by_cluster(
    fleet: &Fleet,
    only: Option<&str>,
) -> anyhow::Result<BTreeMap<String, BTreeSet<Permission>>> {
    let mut needed = BTreeMap::<_, BTreeSet<_>>::new();
    let mut to_render = Vec::new();
    let invalid = |wait: Wait| anyhow!(wait.message);
    let clusters: BTreeMap<_, _> = fleet.clusters.iter().map(|cluster| (&cluster.name, cluster)).collect();
    for rollout in &fleet.rollouts {
        for cluster in rollout.members.iter().filter_map(|member| clusters.get(&member.id.cluster)) {
            let UpgradeMethod { spec: rollout_spec, driver, checks, hooks, .. } = rollout.method(cluster);
            if driver.driver().has_rendered_permissions() && only.is_none_or(|name| cluster.name.as_str() == name) {
                let versions = rollout_spec.via.iter().chain([&rollout_spec.version]);
                to_render.extend(versions.map(|version| (cluster.as_ref(), driver, version)));
            }
            let values = cluster.template_values(Some(&rollout_spec.version), &rollout_spec.version);
            let checks =
                checks.iter().map(|check| render_check(check, values)).collect::<Result<_, _>>().map_err(invalid)?;
            let driver = render_driver(driver, values).map_err(invalid)?;
            let hooks =
                LoadedHooks::load(hooks, &driver.driver().target().namespace, &cluster.labels).map_err(invalid)?;
            let for_hooks = hooks.permissions(HookValues::before_start(values)).map_err(invalid)?;
            needed.entry(cluster.name.to_string()).or_default().extend(for_hooks);
            let spec = AttemptSpec {
                endpoint: cluster.endpoint.clone(),
                identity: None,
                management: None,
                driver,
                checks,
                hooks,
                digests: None,
            };
            if let Some((management, permissions)) = spec.management_permissions(None) {
                needed.entry(management.to_owned()).or_default().extend(permissions);
            }
            needed.entry(cluster.name.to_string()).or_default().extend(spec.permissions(None));
        }
    }

    let metrics = DaemonMetrics::new()?;
    let render =
        async |(cluster, driver, version)| (cluster, rendered_permissions(cluster, driver, version, &metrics).await);
    let mut rendered = stream::iter(to_render).map(render).buffered(MAX_CONCURRENT_CLUSTERS);
    while let Some((Cluster { name, .. }, permissions)) = rendered.next().await {
        let permissions = permissions.map_err(|wait| anyhow!("cluster {name}: {}", wait.message))?;
        needed.entry(name.to_string()).or_default().extend(permissions);
    }
    Ok(needed)
}

async fn rendered_permissions(
    cluster: &Cluster,
    driver: &DriverSpec,
    version: &Version,
    metrics: &DaemonMetrics,
) -> Result<Vec<Permission>, Wait> {
    let driver = render_driver(driver, cluster.template_values(None, version))?;
    let client = Connection::new(cluster.endpoint.clone(), metrics.clone()).client().await;
    driver.driver().rendered_permissions(version, client.ok().map(Reader::new).as_mut()).await
}

/// The permissions of the named cluster, or, without a name, of all clusters if they need the same.
async fn select_permissions(fleet: &Fleet, name: Option<&str>) -> anyhow::Result<BTreeSet<Permission>> {
    let mut by_cluster = permissions_by_cluster(fleet, name).await?;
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
    let name = &match args {
        RbacArgs { inventory: true, .. } => format!("{name}-inventory"),
        RbacArgs { read_only: true, .. } if !name.ends_with("-read-only") => format!("{name}-read-only"),
        _ => name.clone(),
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

/// The permissions may depend on the version, so each `follow` gets the version that it would take next.
async fn fleet_with_versions(settings: &Settings) -> anyhow::Result<Fleet> {
    let (fleet, context) = settings.discover_fleet().await?;
    logging::init(settings.log_format, true);
    let reads = SourceReads::read(&fleet).await;
    let min_age = fleet.spec.follows().map(|(_, follow)| follow.min_age).max().unwrap_or_default();
    let once_old_enough = time_after(Timestamp::now(), min_age + Duration::from_mins(1));
    let (fleet, state) = reads.choose(settings, &context, fleet, State::default(), once_old_enough).await?;
    if let Some((rollout, _)) = fleet.spec.follows().find(|(_, follow)| follow.in_force.is_none()) {
        let wait =
            state.runs.get(&rollout.name).and_then(|run| run.follows.iter().find(|follow| follow.next.is_none()));
        bail!("rollout {} has no version: {}", rollout.name, wait.map_or("", |follow| &follow.message));
    }
    Ok(fleet)
}

pub async fn rbac(settings: &Settings, args: &RbacArgs) -> CliResult {
    let needed = if args.inventory {
        if !args.read_all_secrets {
            output::note("Helm releases are left out, because they are kept in Secrets; see --read-all-secrets.");
        }
        inventory::permissions(args.read_all_secrets).into_iter().collect()
    } else {
        let fleet = fleet_with_versions(settings).await.map_err(CliError::usage)?;
        let mut needed = select_permissions(&fleet, args.cluster.as_deref()).await.map_err(CliError::usage)?;
        needed.retain(|permission| !args.read_only || ["get", "list", "watch"].contains(&permission.verb));
        needed
    };
    let manifests = build_manifests(&needed, args).map_err(CliError::usage)?;
    output::print(serde_saphyr::to_string_multiple(&manifests)?.trim_end())?;
    Ok(Completion::Done)
}
