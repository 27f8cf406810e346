//! The fleet's rollouts, with their defaults and their members.

use std::{collections::HashMap, sync::Arc, time::Duration};

use serde_json::json;

use super::{Document, Findings, Place, clusters::LABEL_RULE, entries};
use crate::{
    checks::CheckSpec,
    config::{
        file::{Rollback, RolloutEntry},
        fleet::{Cluster, Rollout},
        job::{render_check, render_driver},
        scalars::Parsed,
        text::SelectorText,
    },
    domain::{
        names::is_label_value,
        quota::Quota,
        rollout::{Member, Rules, Terms, Wave},
        selector::Selector,
        template,
    },
};

const STABLE_FOR: Duration = Duration::from_secs(30);
/// The kubelet tries a pull or a start again after 10 s, so this sees it fail twice.
const FAULTY_FOR: Duration = Duration::from_secs(20);
pub const DEFER_AFTER: Duration = Duration::from_mins(30);

pub(super) fn resolve(
    documents: &[Document<'_>],
    clusters: &[Arc<Cluster>],
    findings: &mut Findings,
) -> Vec<Arc<Rollout>> {
    let mut names = HashMap::new();
    let mut components = HashMap::new();
    let mut targets = HashMap::new();
    let mut rollouts = Vec::new();
    for (place, entry) in entries(documents, "rollouts", |file| &file.rollouts) {
        if entry.name.is_empty() || !is_label_value(&entry.name) {
            findings.refuse(&place.at("name"), format!("a rollout's name has {LABEL_RULE}"));
        }
        if let Some(first) = names.insert(&entry.name, place.at("name")) {
            let message =
                format!("duplicate name: rollout {} is also at {}; rename one of them", entry.name, first.address());
            findings.refuse(&place.at("name"), message);
        }
        check_driver(&place, entry, findings);
        check_checks(&place, &entry.checks, &mut components, findings);
        let mut rollout = Rollout {
            rules: Arc::new(rules(&place, entry, findings)),
            selector: selector(&place, entry.selector.as_ref(), findings),
            driver: entry.driver.clone(),
            checks: entry.checks.clone(),
            members: Arc::default(),
        };
        let selected: Vec<_> = clusters.iter().filter(|cluster| rollout.selector.matches(&cluster.labels)).collect();
        rollout.members = selected.iter().map(|cluster| Member { id: rollout.upgrade_id(cluster), wave: 0 }).collect();
        if findings.problems.is_empty() {
            warn_of_slips(&place, &rollout, &selected, findings);
            let shared = rollout.members.iter().filter_map(|Member { id, .. }| {
                let other = targets.insert((id.cluster.clone(), id.target.clone()), id.rollout.clone())?;
                Some(format!(
                    "rollout {other} also moves {} in cluster {}; give each its own part of it",
                    id.target, id.cluster
                ))
            });
            shared
                .collect::<Vec<_>>()
                .first()
                .into_iter()
                .for_each(|message| findings.warn(&place.at("driver"), message));
        }
        rollouts.push(Arc::new(rollout));
    }
    rollouts
}

fn selector(place: &Place<'_>, text: Option<&SelectorText>, findings: &mut Findings) -> Selector {
    let parsed = text.map_or(Ok(Selector::default()), SelectorText::selector);
    parsed.inspect_err(|why| findings.refuse(&place.at("selector"), why)).unwrap_or_default()
}

fn rules(place: &Place<'_>, entry: &RolloutEntry, findings: &mut Findings) -> Rules {
    fn or<T>(value: Option<Parsed<T>>, default: T) -> T {
        value.map_or(default, |Parsed(value)| value)
    }
    for (key, duration) in [("progressDeadline", entry.progress_deadline), ("startWithin", entry.start_within)] {
        if duration == Some(Parsed(Duration::ZERO)) {
            findings.refuse(&place.at(key), "0 would fail every upgrade; give a longer time, or take the key out");
        }
    }
    if matches!(entry.max_concurrent, Some(Parsed(Quota::Count(0) | Quota::Percent(0)))) {
        findings.refuse(&place.at("maxConcurrent"), "it is at least 1; to let nothing start, set `paused: true`");
    }
    Rules {
        name: entry.name.as_str().into(),
        version: entry.version.0.clone(),
        upgrade_at: entry.upgrade_at.map(|Parsed(at)| at),
        start_within: entry.start_within.map(|Parsed(within)| within),
        paused: entry.paused.unwrap_or(false),
        allow_downgrade: entry.allow_downgrade.unwrap_or(false),
        defer_after: or(entry.defer_after, DEFER_AFTER),
        terms: Terms {
            driver: <&str>::from(&entry.driver).to_owned(),
            progress_deadline: or(entry.progress_deadline, entry.driver.driver().default_deadline()),
            stable_for: or(entry.stable_for, STABLE_FOR),
            faulty_for: or(entry.faulty_for, FAULTY_FOR),
            auto_rollback: entry.rollback == Some(Rollback::Auto),
        },
        waves: vec![Wave {
            name: "all".into(),
            max_concurrent: or(entry.max_concurrent, Quota::Count(1)),
            max_failures: or(entry.max_failures, Quota::Count(0)),
        }],
    }
}

fn check_driver(place: &Place<'_>, entry: &RolloutEntry, findings: &mut Findings) {
    let kind: &str = (&entry.driver).into();
    let settings = place.at("driver").at(kind);
    if let Err(mistake) = entry.driver.driver().validate(&entry.version.0) {
        findings.refuse(&mistake.key.map_or(place.at("version"), |key| settings.at(key)), mistake.message);
    }
    for (key, value) in json!(entry.driver)[kind].as_object().into_iter().flatten() {
        if value.as_str().is_some_and(template::uses_from) {
            findings
                .refuse(&settings.at(key), "`{{ from }}` cannot be used here, since it is read through these settings");
        }
    }
}

/// A component has one set of conditions per cluster, so its name must mean one thing.
fn check_checks<'a>(
    place: &Place<'a>,
    checks: &'a [CheckSpec],
    components: &mut HashMap<&'a str, (&'a CheckSpec, Place<'a>)>,
    findings: &mut Findings,
) {
    for (index, spec) in checks.iter().enumerate() {
        let place = place.at(format_args!("checks[{index}]")).at(<&str>::from(spec));
        let check = spec.check();
        if let Err(mistake) = check.validate() {
            findings.refuse(&place.at(mistake.key.unwrap_or_default()), mistake.message);
        }
        if check.when().is_some_and(<[_]>::is_empty) {
            findings.refuse(&place.at("when"), "this check would never apply; list when it does, or take the key out");
        }
        let (first, first_place) = components.entry(check.name()).or_insert((spec, place.clone()));
        if *first != spec {
            let message = format!(
                "duplicate name: a different check at {} is also called {}; set another `name`",
                first_place.address(),
                check.name()
            );
            findings.refuse(&place.at("name"), message);
        }
    }
}

fn warn_of_slips(place: &Place<'_>, rollout: &Rollout, selected: &[&Arc<Cluster>], findings: &mut Findings) {
    if selected.is_empty() {
        findings.warn(&place.at("selector"), "this selects no cluster");
    }
    let version = &rollout.rules.version;
    let invalid = selected.iter().find_map(|cluster| {
        let values = cluster.values(Some(version), version);
        let of_checks = || rollout.checks.iter().find_map(|check| render_check(check, values).err());
        render_driver(&rollout.driver, values).err().or_else(of_checks).map(|wait| (&cluster.name, wait))
    });
    if let Some((cluster, wait)) = invalid {
        findings.warn(place, format!("cluster {cluster} will wait as {wait}"));
    }
}
