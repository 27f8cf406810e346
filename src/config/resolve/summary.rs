//! Builds the fleet's summary. The summaries before and after an edit are compared to find removed guards.
//!
//! The summary is stored, so a change to its keys or texts would look like an edit of the fleet file.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use jiff::civil::Time;
use serde_json::{Value, json};

use super::{
    FleetDocument,
    calendar::ResolvedCalendar,
    diagnostics::{DiagnosticCollector, FieldPath},
    entries,
    rollouts::{DEFAULT_MAX_CONCURRENT, DEFAULT_MAX_DEFERRED, DEFAULT_MAX_FAILURES, value_or},
};
use crate::{
    checks::CheckSpec,
    config::{
        file::{
            calendar::{END_OF_DAY, WindowEntry},
            discovery::DiscoveryEntry,
            follow::FollowEntry,
            hooks::HookLists,
            notifications::Receiver,
            rollout::{RolloutEntry, WaveEntry},
        },
        fleet::{Cluster, Rollout, UpgradeMethod},
    },
    domain::{
        follow::FollowSpec,
        spec::{
            after::{AfterScope, names_with_scope},
            edit::{
                CheckSpecSummary, ClusterSpecSummary, FleetSpecSummary, FollowSpecSummary, FreezeSpecSummary,
                GUARD_KINDS, HookSpecSummary, LimitSpecSummary, MethodSpecSummary, RolloutSpecSummary, SettingSummary,
                WaveSpecSummary, WindowSpecSummary,
            },
            rollout::{RolloutSpec, WaveSpec},
        },
        types::{int_or_percent::IntOrPercent, names::short_hash, selector::Selector, version::Version},
    },
    schema::{diagnostic::suggest, text::SelectorText},
};

pub(super) fn summarize(
    documents: &[FleetDocument<'_>],
    digest: &str,
    clusters: &[Arc<Cluster>],
    calendar: &ResolvedCalendar,
    rollouts: &[Arc<Rollout>],
    receivers: &[Receiver],
) -> FleetSpecSummary {
    let clusters = clusters.iter().map(|cluster| {
        (
            cluster.name.clone(),
            ClusterSpecSummary { address: cluster.endpoint.address(), labels: cluster.labels.clone() },
        )
    });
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
    let rollout_summaries = entries(documents, "rollouts", |file| &file.rollouts).filter_map(|(field, entry)| {
        let resolved = rollouts.iter().find(|rollout| rollout.spec.name.as_str() == entry.name)?;
        Some((resolved.spec.name.clone(), summarize_rollout(entry, resolved, field.document.file.text())))
    });
    FleetSpecSummary {
        digest: digest.to_owned(),
        clusters: clusters.collect(),
        discovery: entries(documents, "discovery", |file| &file.discovery)
            .map(|(_, entry)| summarize_discovery(entry))
            .collect(),
        windows: windows.collect(),
        freezes: freezes.collect(),
        limits: limits.collect(),
        rollouts: rollout_summaries.collect(),
        receivers: receivers
            .iter()
            .map(|receiver| (receiver.name.clone(), short_hash(&format!("{receiver:?}"))))
            .collect(),
        removed: declared_removals(documents),
    }
}

/// Checks that each item of a `removed` list names a kind of guard.
pub(super) fn validate_removed(documents: &[FleetDocument<'_>], diagnostics: &mut DiagnosticCollector) {
    let mut items: Vec<(FieldPath<'_>, &String)> = entries(documents, "removed", |file| &file.removed).collect();
    for (field, entry) in entries(documents, "rollouts", |file| &file.rollouts) {
        items.extend(entry.removed.iter().map(|item| (field.child("removed"), item)));
    }
    for (field, item) in items {
        let kind = item.split('/').next().unwrap_or_default();
        if !GUARD_KINDS.contains(&kind) {
            let message = format!("write a guard as KIND/NAME, such as freeze/sale; {}", suggest(kind, &GUARD_KINDS));
            diagnostics.error(&field, message);
        }
    }
}

/// Whether a list is written as `[]`, rather than left out.
fn is_written_empty<T>(list: &Option<Vec<T>>) -> bool {
    list.as_ref().is_some_and(Vec::is_empty)
}

/// The names whose condition is true.
fn names_where<const N: usize>(names: [(&'static str, bool); N]) -> impl Iterator<Item = String> {
    names.into_iter().filter(|(_, condition)| *condition).map(|(name, _)| name.to_owned())
}

/// The guards that the files remove on purpose: the items of `removed`, and each kind whose list is written as `[]`.
///
/// A rollout's own items have the prefix `ROLLOUT:`.
fn declared_removals(documents: &[FleetDocument<'_>]) -> BTreeSet<String> {
    let mut removed = BTreeSet::new();
    for FleetDocument { content: file, .. } in documents {
        removed.extend(file.removed.iter().cloned());
        removed.extend(names_where([
            ("window", is_written_empty(&file.windows)),
            ("freeze", is_written_empty(&file.freezes)),
            ("limit", is_written_empty(&file.limits)),
        ]));
        for rollout in &file.rollouts {
            let emptied_kinds = names_where([
                ("wave", is_written_empty(&rollout.waves)),
                ("after", is_written_empty(&rollout.after)),
                ("via", is_written_empty(&rollout.via)),
                ("blocked", is_written_empty(&rollout.blocked)),
                ("override", is_written_empty(&rollout.overrides)),
            ]);
            for item in rollout.removed.iter().cloned().chain(emptied_kinds) {
                removed.insert(format!("{}:{item}", rollout.name));
            }
        }
    }
    removed
}

fn summarize_discovery(entry: &DiscoveryEntry) -> (String, Value) {
    let keys = match entry {
        DiscoveryEntry::Kubeconfig(files) => json!({"path": files.path, "contexts": files.contexts}),
        DiscoveryEntry::ClusterApi(hub) | DiscoveryEntry::ArgoCd(hub) => {
            json!({"context": hub.context, "namespace": hub.namespace, "selector": hub.selector})
        }
    };
    (<&str>::from(entry).to_owned(), keys)
}

fn window_keys(entry: &WindowEntry) -> BTreeMap<String, String> {
    let days = entry.days.as_ref().map(|days| days.iter().map(|day| format!("{:?}", day.0)).collect::<Vec<_>>());
    let keys = [
        ("always", entry.always.map(|always| always.to_string())),
        ("days", days.map(|days| days.join(", "))),
        ("from", entry.from.map(|time| format_time_of_day(time.0))),
        ("to", entry.to.map(|time| format_time_of_day(time.0))),
        ("cron", entry.cron.as_ref().map(|cron| cron.0.to_string())),
        ("duration", entry.duration.map(|duration| format_duration(duration.0))),
        ("timezone", entry.timezone.as_ref().map(|zone| zone.0.iana_name().unwrap_or("UTC").to_owned())),
        ("minRemaining", entry.min_remaining.map(|duration| format_duration(duration.0))),
    ];
    keys.into_iter().filter_map(|(key, value)| Some((key.to_owned(), value?))).collect()
}

fn format_time_of_day(time: Time) -> String {
    if time == END_OF_DAY { "24:00".into() } else { time.strftime("%H:%M").to_string() }
}

fn format_duration(duration: Duration) -> String {
    humantime::format_duration(duration).to_string()
}

fn selector_or_default(selector: Option<&SelectorText>) -> Selector {
    selector.and_then(|text| text.selector().ok()).unwrap_or_default()
}

fn summarize_rollout(entry: &RolloutEntry, rollout: &Rollout, file_text: &str) -> RolloutSpecSummary {
    let spec = &rollout.default_method.spec;
    let with_follow = |summary: MethodSpecSummary, variant: usize, written: Option<&FollowEntry>| {
        let follow = spec.follows.iter().find(|follow| follow.variants.contains(&variant));
        let Some((follow, written)) = follow.zip(written.or(entry.follow.as_ref())) else { return summary };
        let follow_summary = Some(summarize_follow(follow, written, file_text));
        MethodSpecSummary {
            version: Version::unchosen(),
            via: follow.written_via.clone(),
            follow: follow_summary,
            ..summary
        }
    };
    let waves = entry.waves.iter().flatten().zip(&spec.waves).enumerate().map(|(index, (entry, wave))| {
        let size = rollout.members.iter().filter(|member| member.wave == Some(index)).count();
        WaveSpecSummary {
            name: wave.name.clone(),
            selector: selector_or_default(entry.selector.as_ref()),
            settings: wave_settings(entry, wave, size),
        }
    });
    let overrides = entry.overrides.iter().flatten().zip(&rollout.overrides).enumerate();
    let overrides = overrides.map(|(variant, (written, (selector, resolved)))| {
        let has_version = written.version.is_some() || written.follow.is_some();
        let own_keys = names_where([("version", has_version), ("driver", written.driver.is_some())]).collect();
        let checks = if written.checks.is_some() { &written.checks } else { &entry.checks };
        let hooks = written.hooks.as_ref().or(entry.hooks.as_ref());
        let summary = MethodSpecSummary { own_keys, ..summarize_method(resolved, checks, hooks) };
        (selector.clone(), with_follow(summary, variant, written.follow.as_ref()))
    });
    let waivers = entry.waive.iter().map(|waiver| {
        let version = waiver.version.as_ref().map(|version| &version.0);
        let only = waiver.only.as_ref().map(|only| only.join(" "));
        json!({"finding": waiver.finding.0.to_string(), "selector": waiver.selector, "only": only, "version": version})
    });
    let own = summarize_method(&rollout.default_method, &entry.checks, entry.hooks.as_ref());
    RolloutSpecSummary {
        selector: selector_or_default(entry.selector.as_ref()),
        from: spec.from.clone(),
        after: spec.after.iter().map(|earlier| earlier.name.clone()).collect(),
        after_in_cluster: names_with_scope(&spec.after, AfterScope::Cluster).cloned().collect(),
        upgrade_at: spec.upgrade_at,
        blocked: spec.blocked.clone(),
        exempt: spec.exempt.clone(),
        waivers: waivers.collect(),
        settings: rollout_settings(entry, spec, rollout.members.len()),
        waves: waves.collect(),
        own: with_follow(own, rollout.overrides.len(), None),
        overrides: overrides.collect(),
    }
}

fn summarize_method(
    method: &UpgradeMethod,
    written_checks: &Option<Vec<CheckSpec>>,
    written_hooks: Option<&HookLists>,
) -> MethodSpecSummary {
    let mut hooks = Vec::new();
    let mut says_no_hooks = BTreeSet::new();
    for (moment, entries) in written_hooks.into_iter().flat_map(HookLists::by_moment) {
        if entries.is_some_and(<[_]>::is_empty) {
            says_no_hooks.insert(moment);
        }
        for entry in entries.unwrap_or_default() {
            let settings = json!({"run": entry.run, "job": entry.job});
            hooks.push(HookSpecSummary { name: entry.name.clone(), moment, settings });
        }
    }
    MethodSpecSummary {
        version: method.spec.version.clone(),
        via: method.spec.via.clone(),
        follow: None,
        target: method.driver.driver().target().id().to_string(),
        driver: json!(method.driver),
        checks: method.checks.iter().map(summarize_check).collect(),
        says_no_checks: is_written_empty(written_checks),
        hooks,
        says_no_hooks,
        own_keys: BTreeSet::new(),
    }
}

fn summarize_follow(follow: &FollowSpec, written: &FollowEntry, file_text: &str) -> FollowSpecSummary {
    let allows_prereleases = follow.filter.allows_prereleases;
    FollowSpecSummary {
        source: follow.source_name.clone(),
        range: follow.filter.range.clone(),
        ends_file: file_text.ends_with(&follow.filter.range.to_string()),
        affixes: json!({"prefix": written.prefix, "suffix": written.suffix}),
        settings: BTreeMap::from([
            setting("minAge", &written.min_age, format_duration(follow.min_age), milliseconds(follow.min_age)),
            setting("prereleases", &written.prereleases, allows_prereleases, -i64::from(allows_prereleases)),
            setting("every", &written.every, format_duration(follow.every), 0),
        ]),
    }
}

fn summarize_check(spec: &CheckSpec) -> CheckSpecSummary {
    let mut settings = json!(spec);
    if let Some(keys) = settings[<&str>::from(spec)].as_object_mut() {
        // Removing one of these keys does not weaken a check.
        for key in ["name", "timeout", "ignore"] {
            keys.remove(key);
        }
        // Each of these lists means "all" when it is missing or empty.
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

/// An edit that lowers a setting's `strictness` weakens that guard.
fn setting<T>(key: &str, written: &Option<T>, text: impl ToString, strictness: i64) -> (String, SettingSummary) {
    (key.to_owned(), SettingSummary { text: text.to_string(), strictness, is_written: written.is_some() })
}

/// A setting that is a count or a percentage of `size`, and is stricter the lower it is.
fn count_setting<T>(key: &str, written: &Option<T>, value: IntOrPercent, size: usize) -> (String, SettingSummary) {
    setting(key, written, value, -value.resolve(size).try_into().unwrap_or(i64::MAX))
}

fn rollout_settings(entry: &RolloutEntry, spec: &RolloutSpec, size: usize) -> BTreeMap<String, SettingSummary> {
    let RolloutSpec { policy, start_within, .. } = spec;

    BTreeMap::from([
        setting("paused", &entry.paused, spec.paused, spec.paused.into()),
        setting("allowDowngrade", &entry.allow_downgrade, spec.allow_downgrade, -i64::from(spec.allow_downgrade)),
        setting("stableFor", &entry.stable_for, format_duration(policy.stable_for), milliseconds(policy.stable_for)),
        setting("deferAfter", &entry.defer_after, format_duration(spec.defer_after), milliseconds(spec.defer_after)),
        setting(
            "failAfter",
            &entry.fail_after,
            format_duration(policy.fail_after()),
            -milliseconds(policy.fail_after()),
        ),
        setting("failureLimit", &entry.failure_limit, spec.failure_limit, -i64::from(spec.failure_limit)),
        setting(
            "startWithin",
            &entry.start_within,
            start_within.map(format_duration).unwrap_or_default(),
            -milliseconds(start_within.unwrap_or(Duration::MAX)),
        ),
        count_setting("restartTolerance", &entry.restart_tolerance, policy.restart_tolerance, 100),
        count_setting(
            "maxConcurrent",
            &entry.max_concurrent,
            value_or(entry.max_concurrent, DEFAULT_MAX_CONCURRENT),
            size,
        ),
        setting(
            "maxConcurrentPerCluster",
            &entry.max_concurrent_per_cluster,
            spec.max_concurrent_per_cluster,
            -i64::try_from(spec.max_concurrent_per_cluster).unwrap_or(i64::MAX),
        ),
        count_setting("maxFailures", &entry.max_failures, value_or(entry.max_failures, DEFAULT_MAX_FAILURES), size),
        count_setting("maxDeferred", &entry.max_deferred, value_or(entry.max_deferred, DEFAULT_MAX_DEFERRED), size),
        // No value of the following settings lets an upgrade start sooner, or pass more easily.
        setting("progressDeadline", &entry.progress_deadline, format_duration(policy.progress_deadline), 0),
        setting("faultyFor", &entry.faulty_for, format_duration(policy.faulty_for), 0),
        setting("rollback", &entry.rollback, if policy.auto_rollback { "auto" } else { "manual" }, 0),
        setting("priority", &entry.priority, entry.priority.unwrap_or(0), 0),
    ])
}

fn wave_settings(entry: &WaveEntry, wave: &WaveSpec, size: usize) -> BTreeMap<String, SettingSummary> {
    // The summary has the soak as written, because an exemption shortens it for one version only.
    let soak = entry.soak.map_or(Duration::ZERO, |soak| soak.0);
    let count = if wave.approval { wave.approvers.count } else { 0 };
    let approval =
        if wave.approvers.needs_people() { format!("{{count: {count}}}") } else { wave.approval.to_string() };
    // Each further group lets more people approve. `approval: false` says that the groups go too.
    let groups = &wave.approvers.groups;
    let strictness = if groups.is_empty() { 0 } else { i64::MAX - i64::try_from(groups.len()).unwrap_or(0) };
    let written_groups = entry.approval.as_ref().filter(|_| !groups.is_empty() || !wave.approval);
    BTreeMap::from([
        setting("approval", &entry.approval, approval, count.into()),
        setting("groups", &written_groups, groups.join(", "), strictness),
        setting("soak", &entry.soak, format_duration(soak), milliseconds(soak)),
        count_setting("maxConcurrent", &entry.max_concurrent, wave.max_concurrent, size),
        count_setting("maxFailures", &entry.max_failures, wave.max_failures, size),
        count_setting("maxDeferred", &entry.max_deferred, wave.max_deferred, size),
    ])
}
