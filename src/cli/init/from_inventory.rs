//! `fleetup init --from-inventory`: a paused rollout for each workload that the clusters have.

use std::{
    collections::{BTreeMap, BTreeSet, HashSet},
    io::Write,
    path::Path,
};

use anyhow::{Context, bail};

use super::yaml_scalar;
use crate::{
    api::inventory::{Inventory, InventoryComponent},
    cli::{inventory::read_in_order, output},
    config::{load_context::LoadContext, settings::Settings},
    domain::types::{
        names::{ClusterName, is_object_name, short_hash, short_list, to_label_value},
        version::Version,
        wait::one_line,
    },
    drivers::common::image,
    inventory::{EarlierInventory, EndOfLifeDates},
    schema::scalars::FromText,
};

/// The workloads in namespaces that start like this belong to the distribution.
const SYSTEM_NAMESPACES: [&str; 4] = ["kube-", "openshift", "gke-", "gmp-"];
/// Further components are only named, because nobody reviews a longer file.
const MAX_ROLLOUTS: usize = 200;

/// Reads the clusters of `fleet_file`, which is to be written to `path`.
pub async fn read(settings: &Settings, path: &Path, fleet_file: &str) -> anyhow::Result<Inventory> {
    // The file has paths that are relative to its folder, so its draft has to be in that folder.
    let absolute = std::path::absolute(path)?;
    let draft =
        tempfile::Builder::new().prefix(".fleet-").suffix(".yaml").tempfile_in(absolute.parent().unwrap_or(path));
    let mut draft = draft.with_context(|| format!("cannot write {}", path.display()))?;
    draft.write_all(fleet_file.as_bytes())?;
    let mut settings = settings.clone();
    settings.fleet = draft.path().to_owned();
    let fleet = settings.loader().load(LoadContext::default()).await?;
    let records = read_in_order(&fleet.clusters, &mut EarlierInventory::default(), &EndOfLifeDates::built_in()).await?;
    let inventory = Inventory::new(records.into_iter().map(|record| record.inventory).collect());
    if let Some(first) =
        inventory.clusters.first().filter(|_| inventory.clusters.iter().all(|cluster| !cluster.reachable))
    {
        bail!("no cluster answers, so nothing was written; {}: {}", first.name, first.message);
    }
    for gap in gaps(&inventory) {
        output::note(format_args!("warning: {gap}"));
    }
    Ok(inventory)
}

/// What the inventory lacks.
fn gaps(inventory: &Inventory) -> Vec<String> {
    let mut gaps = Vec::new();
    for cluster in &inventory.clusters {
        if !cluster.reachable {
            gaps.push(one_line(&format!("{} was not read: {}", cluster.name, cluster.message)));
        } else if !cluster.unread.is_empty() {
            let kinds = short_list(cluster.unread.iter().map(|unread| &unread.kind));
            gaps.push(one_line(&format!("in {}, these could not be read: {kinds}", cluster.name)));
        }
    }
    gaps
}

/// The items of `rollouts`.
pub fn rollouts(inventory: &Inventory) -> String {
    let mut found = BTreeMap::<_, Vec<_>>::new();
    for cluster in &inventory.clusters {
        for component in &cluster.components {
            let (kind, namespace, name, _) = component.key();
            found.entry((kind, namespace, name)).or_default().push((&cluster.name, component));
        }
    }
    let mut blocks = vec![
        "  # Each rollout names the highest version that was found, and is paused: nothing is written to any cluster until\n  \
         # you set `paused: false`. Before that, label the clusters and add waves, such as\n  \
         #   waves: [{name: canary, selector: env=dev, soak: 1h}, {name: prod, approval: true}]"
            .to_owned(),
    ];
    let mut left_out = gaps(inventory);
    let mut names = HashSet::new();
    for ((kind, namespace, name), instances) in found {
        let highest = instances.iter().map(|(_, component)| *component).filter(|own| own.lags_behind.is_none());
        let Some(newest) = highest.min_by_key(|own| Version::from(own.version.as_str()).is_prerelease()) else {
            continue;
        };
        if SYSTEM_NAMESPACES.iter().any(|start| namespace.starts_with(start)) && kind != "HelmRelease" {
            continue;
        }
        let software: BTreeSet<_> = instances.iter().map(|(_, component)| &component.software).collect();
        if software.len() > 1 {
            let found = short_list(software);
            left_out.push(one_line(&format!("{kind} {namespace}/{name}: it runs several things ({found})")));
            continue;
        }
        let driver =
            if names.len() < MAX_ROLLOUTS { driver(newest) } else { Err("there are too many components".into()) };
        let driver = match driver {
            Ok(driver) => driver,
            Err(reason) => {
                left_out.push(one_line(&format!("{kind} {namespace}/{name}, on {}: {reason}", newest.version)));
                continue;
            }
        };
        let key = format!("{namespace}-{name}-{}", short_hash(&format!("{kind}/{namespace}/{name}")));
        let candidates = [name.to_owned(), format!("{namespace}-{name}"), key].map(|text| to_label_value(&text));
        let rollout = candidates.into_iter().find(|candidate| names.insert(candidate.clone()));
        let Some(rollout) = rollout else { continue };
        blocks.push(block(&rollout, newest, &driver, &instances, inventory.clusters.len()));
    }
    if !left_out.is_empty() {
        blocks.push(format!("  # Left out:\n  #   {}", left_out.join("\n  #   ")));
    }
    blocks.join("\n\n")
}

/// The component's `driver`, or why the component gets no rollout.
fn driver(component: &InventoryComponent) -> Result<String, String> {
    let InventoryComponent { kind, namespace, name, version, container, managed_by, chart, .. } = component;
    if let Some(manager) = managed_by {
        return Err(format!("{manager} manages it"));
    }
    let is_version = Version::from_text(version).is_ok_and(|version| version.numbers().is_some());
    if !is_version || (kind != "HelmRelease" && !image::is_tag(version)) {
        return Err("that is not a version number".into());
    }
    if ![namespace, name].into_iter().chain(container).all(|name| is_object_name(name)) {
        return Err("see the driver for this kind".into());
    }
    let [namespace, name] = [namespace, name].map(|text| yaml_scalar(text));
    let container = container.as_ref().map(|name| format!(", container: {}", yaml_scalar(name))).unwrap_or_default();
    let target = format!("namespace: {namespace}, name: {name}{container}");
    match kind.as_str() {
        "Deployment" => Ok(format!("deployment: {{{target}}}")),
        "StatefulSet" => Ok(format!("statefulSet: {{{target}}}")),
        "DaemonSet" => Ok(format!("daemonSet: {{{target}}}")),
        "HelmRelease" => {
            let chart = yaml_scalar(chart.as_deref().unwrap_or_default());
            Ok(format!(
                "helm: {{namespace: {namespace}, release: {name}, chart: {chart}, repo: \"https://charts.example.com\"}}"
            ))
        }
        _ => Err("see the driver for this kind".into()),
    }
}

fn block(
    rollout: &str,
    newest: &InventoryComponent,
    driver: &str,
    instances: &[(&ClusterName, &InventoryComponent)],
    cluster_count: usize,
) -> String {
    let mut clusters_by_version = BTreeMap::<_, Vec<_>>::new();
    for (cluster, component) in instances {
        clusters_by_version.entry(&component.version).or_default().push(*cluster);
    }
    let mut lines = Vec::new();
    for (version, clusters) in clusters_by_version {
        lines.push(one_line(&format!("# Found {version} in {}.", short_list(clusters))));
    }
    let mut keys = vec![format!("- name: {}", yaml_scalar(rollout)), "  paused: true".into()];
    keys.push(format!("  version: {}", yaml_scalar(&newest.version)));
    if let Some(((major, minor), image)) =
        Version::from(newest.version.as_str()).major_minor().zip(newest.images.first())
    {
        let repository = yaml_scalar(image::repository(image));
        keys.push(format!(
            "  # follow: {{image: {repository}, range: \"~{major}.{minor}\", minAge: 3d}}   # in place of `version`"
        ));
    }
    if instances.len() < cluster_count {
        let clusters: Vec<_> = instances.iter().map(|(cluster, _)| cluster.as_str()).collect();
        keys.push(format!("  selector: \"name in ({})\"", clusters.join(", ")));
    }
    keys.extend(["  driver:".into(), format!("    {driver}")]);
    if newest.chart.is_some() {
        lines.push("# A release does not record its repository. Fill in `repo`, and uncomment these lines.".into());
        lines.extend(keys.into_iter().map(|line| format!("# {line}")));
    } else {
        lines.extend(keys);
    }
    lines.iter().map(|line| format!("  {line}")).collect::<Vec<_>>().join("\n")
}
