//! Resolves how a rollout upgrades its clusters: its driver, hops and checks, and the `overrides` that replace them.

use std::{
    collections::{BTreeMap, HashSet},
    sync::Arc,
};

use serde_json::json;

use super::{
    checks::CheckResolver,
    diagnostics::{DiagnosticCollector, FieldPath},
    follow::{MethodVersion, RolloutVersions},
    hooks, parse_selector,
    rollouts::value_or,
};
use crate::{
    config::{
        attempt_spec::render_driver,
        file::rollout::{Override, RolloutEntry},
        fleet::{Cluster, UpgradeMethod},
    },
    domain::{
        spec::rollout::{Capabilities, RolloutSpec},
        types::{names::short_hash, selector::Selector, template, version::Version},
    },
    drivers::DriverSpec,
    k8s::connect::kubeconfig::Endpoint,
    schema::{paths::resolve_path, text::FieldError},
};

/// Resolves the upgrade methods of one rollout.
pub(super) struct MethodResolver<'a, 'b> {
    /// The rollout's field.
    pub field: &'b FieldPath<'a>,
    pub entry: &'b RolloutEntry,
    pub versions: &'b RolloutVersions,
    /// All clusters of the fleet.
    pub clusters: &'b [Arc<Cluster>],
    /// The clusters that the rollout selects.
    pub selected: &'b [&'b Arc<Cluster>],
    pub checks: &'b mut CheckResolver<'a>,
    pub diagnostics: &'b mut DiagnosticCollector,
}

impl<'a> MethodResolver<'a, '_> {
    /// Returns the spec of the rollout as a whole, its default method, and the method of each override.
    pub fn resolve(
        mut self,
        mut spec: RolloutSpec,
    ) -> (Arc<RolloutSpec>, UpgradeMethod, Vec<(Selector, UpgradeMethod)>) {
        let entry = self.entry;
        let written_overrides = entry.overrides.as_deref().unwrap_or_default();
        if !written_overrides.is_empty() {
            add_overrides_to_hashes(&mut spec, written_overrides, &self.versions.overrides);
        }
        let checks = self.checks.resolve(self.field, entry.checks.as_deref().unwrap_or_default(), self.diagnostics);
        let inheriting = written_overrides.iter().filter(|written| written.hooks.is_none());
        let drivers: Vec<_> = inheriting.filter_map(|written| written.driver.as_ref()).chain([&entry.driver]).collect();
        let hooks = hooks::resolve(self.field, entry.hooks.as_ref(), &drivers, self.diagnostics);
        let versions = self.versions;
        let own = self.method_without_checks(self.field, &entry.driver, &versions.own, spec.clone());
        let default_method = UpgradeMethod { checks, hooks, ..own };

        let mut overrides = Vec::new();
        for (index, (written, version)) in written_overrides.iter().zip(&versions.overrides).enumerate() {
            let field = self.field.item("overrides", index);
            let driver = written.driver.as_ref().unwrap_or(&entry.driver);
            let variant = apply_override(&spec, entry, written, version);
            let mut method = self.method_without_checks(&field, driver, version, variant);
            if method.driver.selector().is_some() != spec.has_target_selector {
                let message = "either all drivers of a rollout have a `selector`, or none has; use a second rollout";
                self.diagnostics.error(&field.child("driver"), message);
            }
            method.checks = match &written.checks {
                Some(checks) => self.checks.resolve(&field, checks, self.diagnostics),
                None => default_method.checks.clone(),
            };
            method.hooks = match &written.hooks {
                Some(lists) => hooks::resolve(&field, Some(lists), &[driver], self.diagnostics),
                None => default_method.hooks.clone(),
            };
            overrides.push((parse_selector(&field, Some(&written.selector), self.diagnostics), method));
        }
        if overrides.is_empty() {
            return (default_method.spec.clone(), default_method, overrides);
        }
        let methods = overrides.iter().map(|(_, method)| method).chain([&default_method]);
        let variants = methods.map(|method| method.spec.clone()).collect();
        (Arc::new(merge_variants(spec, variants)), default_method, overrides)
    }

    /// `field` is the rollout or the override that the method is for.
    fn method_without_checks(
        &mut self,
        field: &FieldPath<'a>,
        driver: &DriverSpec,
        version: &MethodVersion,
        spec: RolloutSpec,
    ) -> UpgradeMethod {
        self.validate_driver(field, driver, version.for_validation(), &spec);
        if !spec.is_followed {
            validate_hops(field, driver, &spec, self.diagnostics);
            if spec.is_blocked(&spec.version) {
                let message = format!("{} is among the versions in `blocked`, so its run is halted", spec.version);
                self.diagnostics.warn(&field.child("version"), message);
            }
        }
        let mut driver = driver.clone();
        driver.driver_mut().resolve_paths(&|path| resolve_path(&field.document.folder, path));
        let management_clusters = self.management_clusters(
            &driver,
            if spec.version.is_unchosen() { version.for_validation() } else { &spec.version },
        );
        UpgradeMethod { spec: Arc::new(spec), driver, checks: Vec::new(), hooks: Vec::new(), management_clusters }
    }

    /// The endpoints that the driver's `management` names. It may be a template, so it is rendered for each cluster.
    fn management_clusters(&self, driver: &DriverSpec, version: &Version) -> BTreeMap<String, Endpoint> {
        if driver.driver().management().is_none() {
            return BTreeMap::new();
        }
        let mut names = HashSet::new();
        for cluster in self.selected {
            if let Ok(rendered) = render_driver(driver, cluster.template_values(None, version))
                && let Some(management) = rendered.driver().management()
            {
                names.insert(management.cluster.to_owned());
            }
        }
        let named = self.clusters.iter().filter(|cluster| names.contains(cluster.name.as_str()));
        named.map(|cluster| (cluster.name.to_string(), cluster.endpoint.clone())).collect()
    }

    fn validate_driver(&mut self, field: &FieldPath<'_>, driver: &DriverSpec, version: &Version, spec: &RolloutSpec) {
        let kind: &str = driver.into();
        let settings_field = field.child("driver").child(kind);
        // The example that stands for a followed version need not have the form that the driver wants.
        if let Err(error) = driver.validate(version)
            && (error.key.is_some() || !spec.is_followed)
        {
            let invalid_field = error.key.map_or(field.child("version"), |key| settings_field.child(key));
            self.diagnostics.error(&invalid_field, error.message);
        }
        for (key, is_set) in [("rollback", spec.policy.auto_rollback), ("allowDowngrade", spec.allow_downgrade)] {
            if is_set && !spec.policy.capabilities.reversible {
                let condition = match driver.driver().rollback_key() {
                    Some(driver_key) => format!(" unless its own key `{driver_key}` is set"),
                    None => String::new(),
                };
                let message = format!(
                    "the driver `{kind}` cannot go back to an earlier version{condition}, so remove the rollout's `{key}`"
                );
                self.diagnostics.error(&self.field.child(key), message);
            }
        }
        for (key, value) in json!(driver)[kind].as_object().into_iter().flatten() {
            if value.as_str().is_some_and(template::uses_from) {
                let message =
                    "`{{ from }}` cannot be used here, because the driver needs this setting to read that version";
                self.diagnostics.error(&settings_field.child(key), message);
            }
        }
    }
}

/// Makes a change to an override count like a change to the rollout's own driver or version.
///
/// The hashes are stored, so their input must not change.
fn add_overrides_to_hashes(spec: &mut RolloutSpec, overrides: &[Override], versions: &[MethodVersion]) {
    let mut identities = Vec::new();
    let mut drivers = Vec::new();
    let mut run_keys = Vec::new();
    for (Override { selector, driver, version, follow, .. }, resolved) in overrides.iter().zip(versions) {
        identities.push(json!([selector, driver.as_ref().map(DriverSpec::identity)]));
        drivers.push(json!([selector, driver]));
        let version = (version.is_some() || follow.is_some()).then_some(&resolved.version);
        let run_key = driver.as_ref().map(|driver| driver.driver().run_key()).filter(|key| !key.is_empty());
        if version.is_some() || run_key.is_some() {
            run_keys.push((version, run_key));
        }
    }
    spec.settings_hash = short_hash(&json!([spec.settings_hash, identities]).to_string());
    spec.all_settings_hash = Some(short_hash(&json!([spec.all_settings_hash, drivers]).to_string()));
    if !run_keys.is_empty() {
        spec.run_key.push_str(&short_hash(&json!(run_keys).to_string()));
    }
}

fn apply_override(
    spec: &RolloutSpec,
    entry: &RolloutEntry,
    written: &Override,
    version: &MethodVersion,
) -> RolloutSpec {
    let mut spec = spec.clone();
    version.apply_to(&mut spec);
    if let Some(driver) = &written.driver {
        spec.policy.driver = <&str>::from(driver).to_owned();
        spec.policy.capabilities = driver.driver().capabilities();
        spec.policy.progress_deadline = value_or(entry.progress_deadline, driver.driver().default_deadline());
    }
    spec
}

/// Combines the specs of all methods into the spec of the rollout as a whole.
fn merge_variants(mut spec: RolloutSpec, variants: Vec<Arc<RolloutSpec>>) -> RolloutSpec {
    spec.via = merge_hops(variants.iter().map(|variant| variant.via.as_slice()).collect());
    spec.policy.capabilities = Capabilities {
        reversible: variants.iter().all(|variant| variant.policy.capabilities.reversible),
        pausable: variants.iter().all(|variant| variant.policy.capabilities.pausable),
        whole_cluster: variants.iter().any(|variant| variant.policy.capabilities.whole_cluster),
    };
    RolloutSpec { variants, ..spec }
}

/// A wave goes through the hops of all its members, so the paths are merged into one that keeps the order of each.
fn merge_hops(mut paths: Vec<&[Version]>) -> Vec<Version> {
    let mut merged = Vec::new();
    while let Some(lowest) =
        paths.iter().filter_map(|path| path.first()).reduce(|a, b| if a.is_after(b) { b } else { a })
    {
        for path in &mut paths {
            if path.first() == Some(lowest) {
                *path = &path[1..];
            }
        }
        merged.push(lowest.clone());
    }
    merged
}

fn validate_hops(
    parent: &FieldPath<'_>,
    driver: &DriverSpec,
    spec: &RolloutSpec,
    diagnostics: &mut DiagnosticCollector,
) {
    for (index, hop) in spec.via.iter().enumerate() {
        let field = parent.item("via", index);
        let next = spec.via.get(index + 1).unwrap_or(&spec.version);
        if !next.is_after(hop) {
            let fix = "list `via` in ascending order, without the rollout's own version";
            diagnostics.error(&field, format!("{hop} does not come before {next}; {fix}"));
        } else if spec.policy.capabilities.whole_cluster
            && let Some(minor) = skipped_minor(hop, next)
        {
            diagnostics.error(&field, format!("{hop} to {next} skips {minor}; add a {minor} release to `via`"));
        } else if let Err(FieldError { key: None, message }) = driver.validate(hop) {
            diagnostics.error(&field, message);
        }
    }
}

/// A minor version, such as `1.33`, that an upgrade from `from` to `to` would skip.
fn skipped_minor(from: &Version, to: &Version) -> Option<String> {
    if !from.skips_minor_to(to) {
        return None;
    }
    let (major, minor) = from.major_minor()?;
    let (to_major, _) = to.major_minor()?;
    if to_major == major {
        Some(format!("{major}.{}", minor.saturating_add(1)))
    } else {
        Some(format!("{}.0", major.saturating_add(1)))
    }
}
