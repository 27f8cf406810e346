//! How a rollout moves its clusters: its driver and its stops, what `overrides` put in their place, and its waivers.

use std::{collections::HashSet, sync::Arc};

use serde_json::json;

use super::{Findings, Place, checks::Components, exempt, selector};
use crate::{
    config::{
        file::{RolloutEntry, mixed::Override},
        fleet::{Cluster, UpgradeMethod},
        job::render_driver,
        waiver::Waiver,
    },
    discovery::kubeconfig_files,
    domain::{
        spec::rollout::{Capabilities, RolloutSpec},
        types::{names::short_hash, selector::Selector, template, version::Version},
    },
    drivers::DriverSpec,
    schema::{scalars::Parsed, text::FieldError},
};

pub(super) struct Resolver<'a, 'b> {
    pub place: &'b Place<'a>,
    pub entry: &'b RolloutEntry,
    pub clusters: &'b [Arc<Cluster>],
    pub components: &'b mut Components<'a>,
    pub findings: &'b mut Findings,
}

impl<'a> Resolver<'a, '_> {
    /// The rules for the rollout as a whole, its own method, and those of its overrides.
    pub fn methods(
        &mut self,
        mut rules: RolloutSpec,
        selected: &[&Arc<Cluster>],
    ) -> (Arc<RolloutSpec>, UpgradeMethod, Vec<(Selector, UpgradeMethod)>) {
        let (place, entry) = (self.place, self.entry);
        let written = entry.overrides.as_deref().unwrap_or_default();
        if !written.is_empty() {
            let drivers: Vec<_> = written.iter().map(|it| json!([it.selector, it.driver])).collect();
            let edition = |it: &Override| {
                (
                    it.version.as_ref().map(|it| it.0.clone()),
                    it.driver.as_ref().map(|it| it.driver().run_key()).filter(|it| !it.is_empty()),
                )
            };
            let editions: Vec<_> = written.iter().map(edition).filter(|it| *it != (None, None)).collect();
            let identities: Vec<_> =
                written.iter().map(|it| json!([it.selector, it.driver.as_ref().map(DriverSpec::identity)])).collect();
            rules.settings_hash = short_hash(&json!([rules.settings_hash, identities]).to_string());
            rules.all_settings_hash = Some(short_hash(&json!([rules.all_settings_hash, drivers]).to_string()));
            rules.run_key.extend((!editions.is_empty()).then(|| short_hash(&json!(editions).to_string())));
        }
        let checks = self.components.resolve(place, entry.checks.as_deref().unwrap_or_default(), self.findings);
        let own = UpgradeMethod { checks, ..self.method(place, &entry.driver, rules.clone(), selected) };
        let mut overrides = Vec::new();
        for (index, it) in written.iter().enumerate() {
            let place = place.at(format_args!("overrides[{index}]"));
            let method =
                self.method(&place, it.driver.as_ref().unwrap_or(&entry.driver), self.overridden(&rules, it), selected);
            if method.driver.selector().is_some() != rules.has_target_selector {
                let message = "a rollout's drivers all have a `selector`, or none has; use a second rollout";
                self.findings.refuse(&place.at("driver"), message);
            }
            let checks = it.checks.as_ref().map(|checks| self.components.resolve(&place, checks, self.findings));
            let method = UpgradeMethod { checks: checks.unwrap_or_else(|| own.checks.clone()), ..method };
            overrides.push((selector(&place, Some(&it.selector), self.findings), method));
        }
        if overrides.is_empty() {
            return (own.spec.clone(), own, overrides);
        }
        let variants = overrides.iter().map(|(_, method)| method).chain([&own]).map(|it| it.spec.clone());
        (Arc::new(merged(rules, variants.collect())), own, overrides)
    }

    fn overridden(&self, rules: &RolloutSpec, it: &Override) -> RolloutSpec {
        let mut rules = rules.clone();
        rules.version = it.version.as_ref().map_or(rules.version, |Parsed(version)| version.clone());
        rules.via = it.via.as_ref().map_or(rules.via, |via| via.iter().map(|Parsed(stop)| stop.clone()).collect());
        if let Some(spec) = &it.driver {
            (rules.policy.driver, rules.policy.nature) = (<&str>::from(spec).to_owned(), spec.driver().capabilities());
            rules.policy.progress_deadline =
                self.entry.progress_deadline.map_or(spec.driver().default_deadline(), |Parsed(own)| own);
        }
        rules
    }

    /// It has no checks yet.
    fn method(
        &mut self,
        place: &Place<'a>,
        driver: &DriverSpec,
        rules: RolloutSpec,
        selected: &[&Arc<Cluster>],
    ) -> UpgradeMethod {
        self.check_driver(place, driver, &rules);
        check_stops(place, driver, &rules, self.findings);
        let mut driver = driver.clone();
        driver.driver_mut().resolve_paths(&|path| kubeconfig_files::resolve(&place.document.folder, path));
        let manager = |cluster: &&Arc<Cluster>| {
            let rendered = render_driver(&driver, cluster.template_values(None, &rules.version)).ok()?;
            Some(rendered.driver().management()?.cluster.to_owned())
        };
        let named: HashSet<_> =
            selected.iter().take_while(|_| driver.driver().management().is_some()).filter_map(manager).collect();
        let managers = self.clusters.iter().filter(|cluster| named.contains(cluster.name.as_str()));
        let managers = managers.map(|cluster| (cluster.name.to_string(), cluster.endpoint.clone())).collect();
        UpgradeMethod { spec: Arc::new(rules), driver, checks: Vec::new(), management_clusters: managers }
    }

    fn check_driver(&mut self, place: &Place<'_>, spec: &DriverSpec, rules: &RolloutSpec) {
        let kind: &str = spec.into();
        let settings = place.at("driver").at(kind);
        if let Err(mistake) = spec.validate(&rules.version) {
            self.findings.refuse(&mistake.key.map_or(place.at("version"), |key| settings.at(key)), mistake.message);
        }
        let ways_back = [("rollback", rules.policy.auto_rollback), ("allowDowngrade", rules.allow_downgrade)];
        for (key, _) in ways_back.into_iter().filter(|(_, is_asked)| *is_asked && !rules.policy.nature.reversible) {
            let lack =
                spec.driver().rollback_key().map(|key| format!(" without a `{key}` of its own")).unwrap_or_default();
            let message = format!("the driver {kind} cannot go back to an earlier version{lack}; take the key out");
            self.findings.refuse(&self.place.at(key), message);
        }
        for (key, value) in json!(spec)[kind].as_object().into_iter().flatten() {
            if value.as_str().is_some_and(template::uses_from) {
                let message = "`{{ from }}` cannot be used here, since it is read through these settings";
                self.findings.refuse(&settings.at(key), message);
            }
        }
    }
}

/// A wave goes through the stops of all its members, so each variant's keep their order among the others'.
fn merged(mut rules: RolloutSpec, variants: Vec<Arc<RolloutSpec>>) -> RolloutSpec {
    let mut ways: Vec<_> = variants.iter().map(|variant| variant.via.as_slice()).collect();
    rules.via.clear();
    while let Some(next) = ways.iter().filter_map(|way| way.first()).reduce(|a, b| if a.is_after(b) { b } else { a }) {
        ways.iter_mut().filter(|way| way.first() == Some(next)).for_each(|way| *way = &way[1..]);
        rules.via.push(next.clone());
    }
    let natures = || variants.iter().map(|variant| variant.policy.nature);
    rules.policy.nature = Capabilities {
        reversible: natures().all(|it| it.reversible),
        pausable: natures().all(|it| it.pausable),
        whole_cluster: natures().any(|it| it.whole_cluster),
    };
    RolloutSpec { variants, ..rules }
}

fn check_stops(place: &Place<'_>, spec: &DriverSpec, rules: &RolloutSpec, findings: &mut Findings) {
    let way: Vec<&Version> = rules.via.iter().chain([&rules.version]).collect();
    for (index, hop) in way.windows(2).enumerate() {
        let (place, stop, next) = (place.at(format_args!("via[{index}]")), hop[0], hop[1]);
        if !next.is_after(stop) {
            let fix = "list versions in rising order, and leave the rollout's own out";
            findings.refuse(&place, format!("{stop} does not come before {next}; {fix}"));
        } else if rules.policy.nature.whole_cluster && stop.skips_minor_to(next) {
            findings.refuse(&place, format!("from {stop} to {next} leaves out a minor version; add a stop on it"));
        } else if let Err(FieldError { key: None, message }) = spec.validate(stop) {
            findings.refuse(&place, message);
        }
    }
}

pub(super) fn waivers(
    place: &Place<'_>,
    entry: &RolloutEntry,
    selected: &[&Arc<Cluster>],
    findings: &mut Findings,
) -> Vec<Waiver> {
    let mut drivers = entry.overrides.iter().flatten().filter_map(|it| it.driver.as_ref()).chain([&entry.driver]);
    if !entry.waive.is_empty() && !drivers.any(|spec| spec.driver().capabilities().whole_cluster) {
        findings
            .refuse(&place.at("waive"), "only an upgrade of Kubernetes itself has these findings; take the key out");
    }
    let waivers = entry.waive.iter().enumerate().map(|(index, it)| {
        let place = place.at(format_args!("waive[{index}]"));
        let selector = selector(&place, it.selector.as_ref(), findings);
        if it.reason.trim().is_empty() {
            findings.refuse(&place.at("reason"), "say why, for the history");
        }
        if it.only.as_ref().is_some_and(Vec::is_empty) {
            findings.refuse(&place.at("only"), "this list is empty; fill it, or take the key out for any");
        }
        if !selected.iter().any(|cluster| selector.matches(&cluster.labels)) {
            findings.warn(&place.at("selector"), "this selects none of the rollout's clusters");
        }
        let version = it.version.as_ref().map(|Parsed(version)| version.clone());
        if version.is_none() && it.only.is_none() {
            let line = format!("version: {}", entry.version.0);
            findings.refuse(
                &place,
                format!("it would waive every such finding in every later release; add `{line}`, or `only`"),
            );
        }
        if version.as_ref().is_some_and(|version| !exempt::has_version(entry, version)) {
            findings.warn(&place, "this is for another version, and does not apply; take it out");
        }
        Waiver { concern: it.finding.0, selector, only: it.only.clone(), version, reason: it.reason.clone() }
    });
    waivers.collect()
}
