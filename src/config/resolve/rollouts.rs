//! Resolves the fleet's rollouts: fills in defaults, and assigns each selected cluster to a wave and a schedule.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
    time::Duration,
};

use serde_json::json;

use super::{
    FleetDocument, after,
    calendar::ResolvedCalendar,
    checks::CheckResolver,
    diagnostics::{DiagnosticCollector, FieldPath, UniqueNames},
    discovery::PendingDiscovery,
    empty_guards::EmptyGuardCheck,
    entries,
    exempt::{self, Exemption},
    follow::{RolloutVersions, VersionResolver},
    methods::MethodResolver,
    parse_selector,
    shared_values::block_shared_values,
    validate_max_concurrent, waivers, warnings,
};
use crate::{
    config::{
        file::rollout::{RollbackMode, RolloutEntry},
        fleet::{Cluster, Rollout, upgrade_id},
    },
    domain::{
        run::ApproverRule,
        spec::rollout::{
            AttemptPolicy, DEFAULT_DEFER_AFTER, DEFAULT_FAILURE_LIMIT, DEFAULT_RESTART_TOLERANCE, DEFAULT_WAVE_NAME,
            Member, RolloutSpec, WaveSpec,
        },
        types::{int_or_percent::IntOrPercent, names::short_hash, selector::Selector},
    },
    schema::scalars::Parsed,
};

const DEFAULT_STABLE_FOR: Duration = Duration::from_secs(30);
/// The kubelet retries an image pull or a container start after 10 s, so this is long enough to see two failures.
const DEFAULT_FAULTY_FOR: Duration = Duration::from_secs(20);
pub(super) const DEFAULT_MAX_CONCURRENT: IntOrPercent = IntOrPercent::Count(1);
pub(super) const DEFAULT_MAX_FAILURES: IntOrPercent = IntOrPercent::Count(0);
pub(super) const DEFAULT_MAX_DEFERRED: IntOrPercent = IntOrPercent::Count(0);

pub(super) fn value_or<T>(written: Option<Parsed<T>>, default: T) -> T {
    written.map_or(default, |Parsed(value)| value)
}

/// Returns the rollouts in the order in which they get slots: by priority, and then as in the files.
pub(super) fn resolve(
    documents: &[FleetDocument<'_>],
    empty_guards: &EmptyGuardCheck<'_>,
    pending_discovery: &[PendingDiscovery],
    calendar: &mut ResolvedCalendar,
    version_resolver: &mut VersionResolver<'_>,
    diagnostics: &mut DiagnosticCollector,
) -> Vec<Arc<Rollout>> {
    let clusters = empty_guards.clusters;
    let all_entries: Vec<_> = entries(documents, "rollouts", |file| &file.rollouts).collect();
    let mut names = UniqueNames::new("rollout");
    let mut checks = CheckResolver::default();
    let mut rollout_by_target = HashMap::new();
    let mut rollouts = Vec::new();
    for (field, entry) in &all_entries {
        names.insert(&entry.name, field, diagnostics);
        after::validate(field, entry, &all_entries, diagnostics);
        let selector = parse_selector(field, entry.selector.as_ref(), diagnostics);
        let selected: Vec<_> = clusters.iter().filter(|cluster| selector.matches(&cluster.labels)).collect();

        let (waves, wave_selectors): (Vec<_>, Vec<_>) = resolve_waves(field, entry, diagnostics).into_iter().unzip();
        validate_deadlines(field, entry, diagnostics);
        let versions = version_resolver.resolve(field, entry, diagnostics);
        versions.validate_blocked(field, entry, diagnostics);
        let mut spec = rollout_spec(entry, &versions, waves);
        if let Some(pending) = pending_discovery.iter().find(|pending| selector.may_match(&pending.labels)) {
            spec.pending_discovery = Some(pending.wait.clone());
        }
        for (index, wave) in entry.waves.iter().flatten().enumerate() {
            if !wave.allow_empty {
                empty_guards.check_wave(&field.item("waves", index), &wave_selectors[..=index], &selected, diagnostics);
            }
        }
        let exemption = exempt::resolve(field, entry, &versions, calendar, diagnostics);
        let schedule_indexes = apply_calendar(&mut spec, entry, &versions, exemption.as_ref(), &selected, calendar);

        let resolver = MethodResolver {
            field,
            entry,
            versions: &versions,
            clusters,
            selected: &selected,
            checks: &mut checks,
            diagnostics,
        };
        let (spec, default_method, overrides) = resolver.resolve(spec);
        validate_max_concurrent_per_cluster(field, &spec, diagnostics);
        let waivers = waivers::resolve(field, entry, &versions, &selected, diagnostics);
        let mut rollout =
            Rollout { spec, default_method, overrides, waivers, members: [].into(), blockers: BTreeMap::new() };
        rollout.members = members(&rollout, &selected, &wave_selectors, schedule_indexes);
        if diagnostics.errors.is_empty() {
            warnings::warn_of_unused_or_blocked(field, &rollout, &selected, diagnostics);
            warnings::warn_of_shared_targets(field, &rollout, &mut rollout_by_target, diagnostics);
        }
        rollouts.push((field.clone(), rollout));
    }
    if diagnostics.errors.is_empty() {
        block_shared_values(&mut rollouts, clusters, &calendar.limits, diagnostics);
    }
    let mut rollouts: Vec<_> = all_entries.iter().map(|(_, entry)| entry.priority.unwrap_or(0)).zip(rollouts).collect();
    rollouts.sort_by_key(|(priority, _)| std::cmp::Reverse(*priority));
    rollouts.into_iter().map(|(_, (_, rollout))| Arc::new(rollout)).collect()
}

fn members(
    rollout: &Rollout,
    selected: &[&Arc<Cluster>],
    wave_selectors: &[Selector],
    schedule_indexes: Vec<usize>,
) -> Arc<[Member]> {
    let members = selected.iter().zip(schedule_indexes).map(|(cluster, schedule)| {
        let method = rollout.method(cluster);
        Member {
            id: upgrade_id(&method.spec, &method.driver, cluster),
            wave: wave_selectors.iter().position(|selector| selector.matches(&cluster.labels)),
            schedule,
            variant: rollout.spec.variants.iter().position(|variant| Arc::ptr_eq(variant, &method.spec)).unwrap_or(0),
        }
    });
    members.collect()
}

/// Sets the spec's schedules, and applies the exemption to windows, freezes, limits and soaks.
///
/// Returns the index of each selected cluster's schedule.
fn apply_calendar(
    spec: &mut RolloutSpec,
    entry: &RolloutEntry,
    versions: &RolloutVersions,
    exemption: Option<&Exemption>,
    selected: &[&Arc<Cluster>],
    calendar: &mut ResolvedCalendar,
) -> Vec<usize> {
    let overrides = entry.overrides.iter().flatten().zip(&versions.overrides);
    let overrides: Vec<_> =
        overrides.filter_map(|(written, method)| Some((written.selector.selector().ok()?, written, method))).collect();
    let override_of = |cluster: &Cluster| overrides.iter().find(|(selector, ..)| selector.matches(&cluster.labels));
    // An override may give a cluster a version that the exemption is not for.
    let exemption_of = |cluster: &Cluster| {
        let version = override_of(cluster).map_or(&versions.own.version, |(.., method)| &method.version);
        exemption.filter(|exemption| exemption.version.matches_build(version))
    };
    let sync_delay_of = |cluster: &Cluster| {
        let driver = override_of(cluster).and_then(|(_, written, _)| written.driver.as_ref());
        driver.unwrap_or(&entry.driver).driver().sync_delay()
    };
    let clusters = selected.iter().map(|cluster| (cluster.as_ref(), exemption_of(cluster), sync_delay_of(cluster)));
    let (schedules, schedule_indexes) = calendar.schedules(&spec.name, clusters);
    spec.schedules = schedules;

    let Some(exemption) = exemption else { return schedule_indexes };
    spec.exempt = Some(exemption.description.clone());
    let exempt_clusters: Vec<_> = selected.iter().filter(|cluster| exemption_of(cluster).is_some()).collect();
    for limit in calendar.limits.iter_mut().filter(|limit| exemption.limits.contains(&limit.name)) {
        limit.exempt.extend(exempt_clusters.iter().map(|cluster| (spec.name.clone(), cluster.name.clone())));
    }
    // All clusters of a wave soak together, so soaks are shortened only if every cluster is exempt.
    if let Some(max_soak) = exemption.soak
        && exempt_clusters.len() == selected.len()
    {
        for wave in &mut spec.waves {
            wave.soak = wave.soak.min(max_soak);
        }
    }
    schedule_indexes
}

/// A rollout without `waves` has one wave with all its clusters.
fn resolve_waves(
    rollout: &FieldPath<'_>,
    entry: &RolloutEntry,
    diagnostics: &mut DiagnosticCollector,
) -> Vec<(WaveSpec, Selector)> {
    validate_max_concurrent(rollout, entry.max_concurrent, diagnostics);
    let default = WaveSpec {
        name: DEFAULT_WAVE_NAME.into(),
        max_concurrent: value_or(entry.max_concurrent, DEFAULT_MAX_CONCURRENT),
        max_failures: value_or(entry.max_failures, DEFAULT_MAX_FAILURES),
        max_deferred: value_or(entry.max_deferred, DEFAULT_MAX_DEFERRED),
        approval: false,
        approvers: ApproverRule::default(),
        soak: Duration::ZERO,
    };
    let mut names = UniqueNames::new("wave");
    let mut waves = Vec::new();
    for (index, wave) in entry.waves.iter().flatten().enumerate() {
        let field = rollout.item("waves", index);
        names.insert(&wave.name, &field, diagnostics);
        validate_max_concurrent(&field, wave.max_concurrent, diagnostics);
        let approvers = wave.approval.as_ref().and_then(|approval| approval.0.clone());
        let spec = WaveSpec {
            name: wave.name.as_str().into(),
            max_concurrent: value_or(wave.max_concurrent, default.max_concurrent),
            max_failures: value_or(wave.max_failures, default.max_failures),
            max_deferred: value_or(wave.max_deferred, default.max_deferred),
            approval: approvers.is_some(),
            approvers: approvers.unwrap_or_default(),
            soak: value_or(wave.soak, default.soak),
        };
        waves.push((spec, parse_selector(&field, wave.selector.as_ref(), diagnostics)));
    }
    if waves.is_empty() {
        waves.push((default, Selector::default()));
    }
    waves
}

fn validate_max_concurrent_per_cluster(
    rollout: &FieldPath<'_>,
    spec: &RolloutSpec,
    diagnostics: &mut DiagnosticCollector,
) {
    let field = rollout.child("maxConcurrentPerCluster");
    let count = spec.max_concurrent_per_cluster;
    if count == 0 {
        diagnostics.error(&field, "with 0 no upgrade would start; to stop a rollout, write `paused: true`");
    } else if count > 1 && spec.policy.capabilities.whole_cluster {
        diagnostics.error(&field, "an upgrade of the cluster itself always runs alone, so remove this key");
    } else if count > 1
        && spec.has_target_selector
        && spec.waves.iter().all(|wave| wave.max_concurrent == DEFAULT_MAX_CONCURRENT)
    {
        diagnostics
            .warn(&field, "`maxConcurrent` counts targets too, and lets only one move at a time; raise it as well");
    }
}

fn validate_deadlines(field: &FieldPath<'_>, entry: &RolloutEntry, diagnostics: &mut DiagnosticCollector) {
    let deadlines = [
        ("progressDeadline", entry.progress_deadline),
        ("startWithin", entry.start_within),
        ("failAfter", entry.fail_after),
    ];
    for (key, duration) in deadlines {
        if duration == Some(Parsed(Duration::ZERO)) {
            let message = format!("a `{key}` of 0 would fail every upgrade; give a longer time, or remove the key");
            diagnostics.error(&field.child(key), message);
        }
    }
}

/// The rollout's spec, before the calendar, its exemption and its overrides are applied.
fn rollout_spec(entry: &RolloutEntry, versions: &RolloutVersions, waves: Vec<WaveSpec>) -> RolloutSpec {
    let driver = entry.driver.driver();
    RolloutSpec {
        name: entry.name.as_str().into(),
        version: versions.own.version.clone(),
        is_followed: versions.own.example.is_some(),
        follows: versions.follows.clone(),
        blocked: entry.blocked.iter().flatten().map(|Parsed(range)| range.clone()).collect(),
        via: versions.own.via.clone(),
        from: entry.from.clone().map(|Parsed(from)| from),
        after: after::resolve(entry),
        upgrade_at: entry.upgrade_at.map(|Parsed(at)| at),
        start_within: entry.start_within.map(|Parsed(within)| within),
        paused: entry.paused.unwrap_or(false),
        allow_downgrade: entry.allow_downgrade.unwrap_or(false),
        defer_after: value_or(entry.defer_after, DEFAULT_DEFER_AFTER),
        failure_limit: entry.failure_limit.unwrap_or(DEFAULT_FAILURE_LIMIT),
        max_concurrent_per_cluster: entry.max_concurrent_per_cluster.unwrap_or(1),
        policy: AttemptPolicy {
            driver: <&str>::from(&entry.driver).to_owned(),
            capabilities: driver.capabilities(),
            progress_deadline: value_or(entry.progress_deadline, driver.default_deadline()),
            stable_for: value_or(entry.stable_for, DEFAULT_STABLE_FOR),
            faulty_for: value_or(entry.faulty_for, DEFAULT_FAULTY_FOR),
            auto_rollback: entry.rollback == Some(RollbackMode::Auto),
            fail_after: entry.fail_after.map(|Parsed(after)| after),
            restart_tolerance: value_or(entry.restart_tolerance, DEFAULT_RESTART_TOLERANCE),
        },
        settings_hash: short_hash(&entry.driver.identity().to_string()),
        all_settings_hash: Some(short_hash(&json!(entry.driver).to_string())),
        run_key: driver.run_key(),
        has_target_selector: entry.driver.selector().is_some(),
        waves,
        schedules: Vec::new(),
        exempt: None,
        pending_discovery: None,
        value_groups: Vec::new(),
        variants: Vec::new(),
    }
}
