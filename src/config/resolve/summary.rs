//! The resolved fleet, reduced to what an edit is judged by.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use jiff::civil::Time;
use serde_json::{Value, json};

use super::{Document, Findings, Place, calendar::Calendar, entries};
use crate::{
    checks::CheckSpec,
    config::{
        file::{
            DiscoveryEntry, RolloutEntry, WaveEntry,
            calendar::{END_OF_DAY, WindowEntry},
            notifications::Receiver,
        },
        fleet::{Cluster, Rollout, UpgradeMethod},
    },
    domain::{
        spec::{
            edit::{
                CheckSpecSummary, ClusterSpecSummary, FleetSpecSummary, FreezeSpecSummary, GUARD_KINDS,
                LimitSpecSummary, MethodSpecSummary, RolloutSpecSummary, SettingSummary, WaveSpecSummary,
                WindowSpecSummary,
            },
            rollout::{RolloutSpec, WaveSpec},
        },
        types::{int_or_percent::IntOrPercent, names::short_hash, selector::Selector},
    },
    schema::{diagnostic::suggest, scalars::Parsed, text::SelectorText},
};

pub(super) fn of(
    documents: &[Document<'_>],
    digest: &str,
    clusters: &[Arc<Cluster>],
    calendar: &Calendar,
    rollouts: &[Arc<Rollout>],
    receivers: &[Receiver],
) -> FleetSpecSummary {
    let cluster = |it: &Arc<Cluster>| {
        (it.name.clone(), ClusterSpecSummary { address: it.endpoint.address(), labels: it.labels.clone() })
    };
    let windows = entries(documents, "windows", |file| file.windows.as_deref().unwrap_or_default());
    let windows = windows.zip(&calendar.windows).map(|((_, entry), window)| WindowSpecSummary {
        name: window.name.clone(),
        scope: window.scope.clone(),
        keys: window_keys(entry),
    });
    let freezes = entries(documents, "freezes", |file| file.freezes.as_deref().unwrap_or_default());
    let freezes = freezes.zip(&calendar.freezes).map(|((_, entry), freeze)| FreezeSpecSummary {
        name: freeze.name.clone(),
        scope: freeze.scope.clone(),
        start: freeze.span.start,
        end: freeze.span.end,
        has_timezone: entry.timezone.is_some(),
    });
    let limits = calendar.limits.iter().map(|limit| LimitSpecSummary {
        name: limit.name.clone(),
        scope: limit.scope.clone(),
        per: limit.per.clone(),
        max_concurrent: limit.max_concurrent,
    });
    let summaries = entries(documents, "rollouts", |file| &file.rollouts).filter_map(|(_, entry)| {
        let resolved = rollouts.iter().find(|rollout| rollout.spec.name.as_str() == entry.name)?;
        Some((resolved.spec.name.clone(), rollout(entry, resolved)))
    });
    FleetSpecSummary {
        digest: digest.to_owned(),
        clusters: clusters.iter().map(cluster).collect(),
        discovery: entries(documents, "discovery", |file| &file.discovery).map(|(_, it)| discovery(it)).collect(),
        windows: windows.collect(),
        freezes: freezes.collect(),
        limits: limits.collect(),
        rollouts: summaries.collect(),
        receivers: receivers.iter().map(|it| (it.name.clone(), short_hash(&format!("{it:?}")))).collect(),
        removed: removed(documents),
    }
}

pub(super) fn check_removed(documents: &[Document<'_>], findings: &mut Findings) {
    let mut lists: Vec<(Place<'_>, &String)> = entries(documents, "removed", |file| &file.removed).collect();
    for (place, entry) in entries(documents, "rollouts", |file| &file.rollouts) {
        lists.extend(entry.removed.iter().map(|item| (place.at("removed"), item)));
    }
    for (place, item) in lists {
        let kind = item.split('/').next().unwrap_or_default();
        if !GUARD_KINDS.contains(&kind) {
            let message = format!("write a guard as KIND/NAME, such as freeze/sale; {}", suggest(kind, &GUARD_KINDS));
            findings.refuse(&place, message);
        }
    }
}

fn is_written_empty<T>(list: &Option<Vec<T>>) -> bool {
    list.as_ref().is_some_and(Vec::is_empty)
}

fn removed(documents: &[Document<'_>]) -> BTreeSet<String> {
    let mut removed = BTreeSet::new();
    let kinds = |lists: &[(&str, bool)]| -> Vec<String> {
        lists.iter().filter(|(_, is_empty)| *is_empty).map(|(kind, _)| (*kind).to_owned()).collect()
    };
    for Document { content: file, .. } in documents {
        removed.extend(file.removed.iter().cloned());
        removed.extend(kinds(&[
            ("window", is_written_empty(&file.windows)),
            ("freeze", is_written_empty(&file.freezes)),
            ("limit", is_written_empty(&file.limits)),
        ]));
        for rollout in &file.rollouts {
            let empty = kinds(&[
                ("wave", is_written_empty(&rollout.waves)),
                ("after", is_written_empty(&rollout.after)),
                ("via", is_written_empty(&rollout.via)),
                ("override", is_written_empty(&rollout.overrides)),
            ]);
            removed.extend(rollout.removed.iter().chain(&empty).map(|item| format!("{}:{item}", rollout.name)));
        }
    }
    removed
}

fn discovery(entry: &DiscoveryEntry) -> (String, Value) {
    let keys = match entry {
        DiscoveryEntry::Kubeconfig(it) => json!({"path": it.path, "contexts": it.contexts}),
        DiscoveryEntry::ClusterApi(it) | DiscoveryEntry::ArgoCd(it) => {
            json!({"context": it.context, "namespace": it.namespace, "selector": it.selector})
        }
    };
    (<&str>::from(entry).to_owned(), keys)
}

fn window_keys(entry: &WindowEntry) -> BTreeMap<String, String> {
    let days = entry.days.as_ref().map(|days| days.iter().map(|day| format!("{:?}", day.0)).collect::<Vec<_>>());
    let keys = [
        ("always", entry.always.map(|it| it.to_string())),
        ("days", days.map(|days| days.join(", "))),
        ("from", entry.from.map(|it| time_of_day(it.0))),
        ("to", entry.to.map(|it| time_of_day(it.0))),
        ("cron", entry.cron.as_ref().map(|it| it.0.to_string())),
        ("duration", entry.duration.map(|it| text_of(it.0))),
        ("timezone", entry.timezone.as_ref().map(|it| it.0.iana_name().unwrap_or("UTC").to_owned())),
        ("minRemaining", entry.min_remaining.map(|it| text_of(it.0))),
    ];
    keys.into_iter().filter_map(|(key, value)| Some((key.to_owned(), value?))).collect()
}

fn time_of_day(time: Time) -> String {
    if time == END_OF_DAY { "24:00".into() } else { time.strftime("%H:%M").to_string() }
}

fn text_of(duration: Duration) -> String {
    humantime::format_duration(duration).to_string()
}

fn parsed(selector: Option<&SelectorText>) -> Selector {
    selector.and_then(|text| text.selector().ok()).unwrap_or_default()
}

fn rollout(entry: &RolloutEntry, rollout: &Rollout) -> RolloutSpecSummary {
    let rules = &rollout.default_method.spec;
    let waves = entry.waves.iter().flatten().zip(&rules.waves).enumerate().map(|(index, (entry, wave))| {
        let size = rollout.members.iter().filter(|member| member.wave == Some(index)).count();
        WaveSpecSummary {
            name: wave.name.clone(),
            selector: parsed(entry.selector.as_ref()),
            settings: wave_settings(entry, wave, size),
        }
    });
    let overrides = entry.overrides.iter().flatten().zip(&rollout.overrides).map(|(written, (selector, resolved))| {
        let own_keys = [("version", written.version.is_some()), ("driver", written.driver.is_some())];
        let own_keys = own_keys.into_iter().filter(|(_, is_own)| *is_own).map(|(key, _)| key.to_owned()).collect();
        let checks = if written.checks.is_some() { &written.checks } else { &entry.checks };
        (selector.clone(), MethodSpecSummary { own_keys, ..method(resolved, checks) })
    });
    let waivers = entry.waive.iter().map(|it| {
        let version = it.version.as_ref().map(|version| &version.0);
        let only = it.only.as_ref().map(|only| only.join(" "));
        json!({"finding": it.finding.0.to_string(), "selector": it.selector, "only": only, "version": version})
    });
    RolloutSpecSummary {
        selector: parsed(entry.selector.as_ref()),
        from: rules.from.clone(),
        after: rules.after.clone(),
        upgrade_at: rules.upgrade_at,
        exempt: rules.exempt.clone(),
        waivers: waivers.collect(),
        settings: rollout_settings(entry, rules, rollout.members.len()),
        waves: waves.collect(),
        own: method(&rollout.default_method, &entry.checks),
        overrides: overrides.collect(),
    }
}

fn method(method: &UpgradeMethod, written_checks: &Option<Vec<CheckSpec>>) -> MethodSpecSummary {
    MethodSpecSummary {
        version: method.spec.version.clone(),
        via: method.spec.via.clone(),
        target: method.driver.driver().target().id().to_string(),
        driver: json!(method.driver),
        checks: method.checks.iter().map(check).collect(),
        says_no_checks: is_written_empty(written_checks),
        own_keys: BTreeSet::new(),
    }
}

fn check(spec: &CheckSpec) -> CheckSpecSummary {
    let mut settings = json!(spec);
    if let Some(keys) = settings[<&str>::from(spec)].as_object_mut() {
        // To lose one of these weakens no check.
        for key in ["name", "timeout", "ignore"] {
            keys.remove(key);
        }
        // These mean all when they are left out.
        for key in ["when", "severities", "namespaces", "only", "components"] {
            if let Some(list) = keys.get_mut(key).filter(|list| list.as_array().is_none_or(Vec::is_empty)) {
                *list = "all".into();
            }
        }
    }
    CheckSpecSummary { name: spec.check().name().to_owned(), settings }
}

fn milliseconds(duration: Duration) -> i64 {
    duration.as_millis().try_into().unwrap_or(i64::MAX)
}

fn setting<T>(key: &str, written: &Option<T>, text: impl ToString, strictness: i64) -> (String, SettingSummary) {
    (key.to_owned(), SettingSummary { text: text.to_string(), strictness, is_written: written.is_some() })
}

/// For a count or a share of `size`, where less is stricter.
fn quota<T>(key: &str, written: &Option<T>, value: IntOrPercent, size: usize) -> (String, SettingSummary) {
    setting(key, written, value, -value.resolve(size).try_into().unwrap_or(i64::MAX))
}

fn rollout_settings(entry: &RolloutEntry, rules: &RolloutSpec, size: usize) -> BTreeMap<String, SettingSummary> {
    let RolloutSpec { policy: terms, start_within, .. } = rules;
    let or = |written: Option<Parsed<IntOrPercent>>, count| written.map_or(IntOrPercent::Count(count), |it| it.0);
    BTreeMap::from([
        setting("paused", &entry.paused, rules.paused, rules.paused.into()),
        setting("allowDowngrade", &entry.allow_downgrade, rules.allow_downgrade, -i64::from(rules.allow_downgrade)),
        setting("stableFor", &entry.stable_for, text_of(terms.stable_for), milliseconds(terms.stable_for)),
        setting("deferAfter", &entry.defer_after, text_of(rules.defer_after), milliseconds(rules.defer_after)),
        setting("failAfter", &entry.fail_after, text_of(terms.fail_after()), -milliseconds(terms.fail_after())),
        setting("failureLimit", &entry.failure_limit, rules.failure_limit, -i64::from(rules.failure_limit)),
        setting(
            "startWithin",
            &entry.start_within,
            start_within.map(text_of).unwrap_or_default(),
            -milliseconds(start_within.unwrap_or(Duration::MAX)),
        ),
        quota("restartTolerance", &entry.restart_tolerance, terms.restart_tolerance, 100),
        quota("maxConcurrent", &entry.max_concurrent, or(entry.max_concurrent, 1), size),
        quota("maxFailures", &entry.max_failures, or(entry.max_failures, 0), size),
        quota("maxDeferred", &entry.max_deferred, or(entry.max_deferred, 0), size),
        // No value of these lets an upgrade start sooner, or pass more easily.
        setting("progressDeadline", &entry.progress_deadline, text_of(terms.progress_deadline), 0),
        setting("faultyFor", &entry.faulty_for, text_of(terms.faulty_for), 0),
        setting("rollback", &entry.rollback, if terms.auto_rollback { "auto" } else { "manual" }, 0),
        setting("priority", &entry.priority, entry.priority.unwrap_or(0), 0),
    ])
}

fn wave_settings(entry: &WaveEntry, wave: &WaveSpec, size: usize) -> BTreeMap<String, SettingSummary> {
    // As it is written, since an exemption shortens it for one version only.
    let soak = entry.soak.map_or(Duration::ZERO, |soak| soak.0);
    BTreeMap::from([
        setting("approval", &entry.approval, wave.approval, wave.approval.into()),
        setting("soak", &entry.soak, text_of(soak), milliseconds(soak)),
        quota("maxConcurrent", &entry.max_concurrent, wave.max_concurrent, size),
        quota("maxFailures", &entry.max_failures, wave.max_failures, size),
        quota("maxDeferred", &entry.max_deferred, wave.max_deferred, size),
    ])
}
